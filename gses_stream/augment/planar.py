"""Affine maps of the plane, and the convex outlines that they move. Pixel (x, y) covers [x, x + 1) x [y, y + 1)."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gses_stream.frames import Orientation, Window

Point = tuple[float, float]
Outline = list[Point]  # convex; empty once nothing is left of it
Box = tuple[float, float, float, float]  # left, top, right, bottom


class Map(NamedTuple):
    """(x, y) goes to (xx * x + xy * y + x0, yx * x + yy * y + y0)."""

    xx: float = 1.0
    xy: float = 0.0
    x0: float = 0.0
    yx: float = 0.0
    yy: float = 1.0
    y0: float = 0.0

    @classmethod
    def shift(cls, x: float, y: float) -> Self:
        return cls(1.0, 0.0, x, 0.0, 1.0, y)

    @classmethod
    def of_orientation(cls, orientation: Orientation, height: int, width: int) -> "Map":
        height, width = orientation.size(height, width)
        across = (-1.0, width) if orientation.mirrored else (1.0, 0)
        down = (-1.0, height) if orientation.upside_down else (1.0, 0)
        mirrors = Map(across[0], 0.0, across[1], 0.0, *down)
        return Map(0.0, 1.0, 0.0, 1.0, 0.0, 0.0).then(mirrors) if orientation.transposed else mirrors

    @property
    def growth(self) -> float:
        """The factor by which areas grow. It is negative for a mirror image."""
        return self.xx * self.yy - self.xy * self.yx

    @property
    def is_upright(self) -> bool:
        """Whether rows stay rows, and columns stay columns."""
        return not self.xy and not self.yx

    def then(self, later: "Map") -> "Map":
        xx, xy, x0, yx, yy, y0 = self
        a, b, c, d, e, f = later
        return Map(
            a * xx + b * yx, a * xy + b * yy, a * x0 + b * y0 + c, d * xx + e * yx, d * xy + e * yy, d * x0 + e * y0 + f
        )

    def inverse(self) -> "Map":
        xx, xy, x0, yx, yy, y0 = self
        growth = self.growth
        return Map(
            yy / growth,
            -xy / growth,
            (xy * y0 - yy * x0) / growth,
            -yx / growth,
            xx / growth,
            (yx * x0 - xx * y0) / growth,
        )

    def sources_of(self, window: Window) -> "Map":
        """From a pixel's column and row within the window, to the point that its centre came from."""
        return Map.shift(window.left + 0.5, window.top + 0.5).then(self.inverse())

    def move(self, outline: Outline) -> Outline:
        xx, xy, x0, yx, yy, y0 = self
        return [(xx * x + xy * y + x0, yx * x + yy * y + y0) for x, y in outline]

    def move_points(self, points: NDArray[np.floating]) -> NDArray[np.float64]:
        """The last axis holds x and y."""
        xx, xy, x0, yx, yy, y0 = self
        return np.asarray(points @ np.array([[xx, yx], [xy, yy]]) + (x0, y0))


def corners(left: float, top: float, right: float, bottom: float) -> Outline:
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def bounds(outline: Outline) -> Box:
    if not outline:
        return 0, 0, 0, 0
    if is_box(outline):
        (ax, ay), (cx, cy) = outline[::2]
        return (ax, ay, cx, cy) if ax <= cx and ay <= cy else (min(ax, cx), min(ay, cy), max(ax, cx), max(ay, cy))
    xs, ys = zip(*outline, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def pixels_in(box: Box) -> Window:
    """Those whose centres it holds, so boxes that touch share no pixel and leave none out."""
    left, top, right, bottom = (math.ceil(side - 0.500001) for side in box)
    return Window(top, left, max(bottom - top, 0), max(right - left, 0))


def overlap(first: Box, second: Box) -> Box:
    return max(first[0], second[0]), max(first[1], second[1]), min(first[2], second[2]), min(first[3], second[3])


def is_box(outline: Outline) -> bool:
    if len(outline) != 4:
        return False
    (ax, ay), (bx, by), (cx, cy), (dx, dy) = outline
    return (ay == by and bx == cx and cy == dy and dx == ax) or (ax == bx and by == cy and cx == dx and dy == ay)


def signed_area(outline: Outline) -> float:
    edges = zip(outline, outline[1:] + outline[:1], strict=True)
    return sum(ax * by - ay * bx for (ax, ay), (bx, by) in edges) / 2


def half_planes(outline: Outline) -> list[tuple[float, float, float]]:
    """For each edge (a, b, c), where a * x + b * y + c is the distance from it towards the inside."""
    edges, turn = zip(outline, outline[1:] + outline[:1], strict=True), math.copysign(1, signed_area(outline))
    return [
        ((ay - by) / length, (bx - ax) / length, (ax * by - ay * bx) / length)
        for (ax, ay), (bx, by) in edges
        if abs(length := turn * math.hypot(bx - ax, by - ay)) > 1e-6
    ]


def clipped(outline: Outline, border: Outline) -> Outline:
    """The part within `border` (Sutherland and Hodgman, 1974)."""
    if is_box(outline) and is_box(border):
        left, top, right, bottom = overlap(bounds(outline), bounds(border))
        return corners(left, top, right, bottom) if left < right and top < bottom else []
    for a, b, c in half_planes(border):
        depths = [a * x + b * y + c for x, y in outline]
        kept: Outline = []
        for place, (x, y) in enumerate(outline):
            before, depth = depths[place - 1], depths[place]
            if before * depth < 0:
                share, (last_x, last_y) = depth / (depth - before), outline[place - 1]
                kept.append((x + share * (last_x - x), y + share * (last_y - y)))
            if depth >= 0:
                kept.append((x, y))
        outline = kept
    return outline if len(outline) > 2 and border else []


def contains(outline: Outline, points: NDArray[np.floating], slack: float = 1e-6) -> NDArray[np.bool_]:
    planes = np.array(half_planes(outline)).reshape(-1, 3)
    return np.asarray((points @ planes[:, :2].T + planes[:, 2] >= -slack).all(axis=-1))


def row_spans(outline: Outline, window: Window) -> NDArray[np.int32]:
    """For each row of the window, its first column within the outline and the one after its last."""
    if is_box(outline):
        spans = np.zeros((window.height, 2), np.int32)
        spans[:, 1] = window.width
        return spans
    starts, ends = np.zeros(window.height), np.full(window.height, float(window.width))
    ys = window.top + 0.5 + np.arange(window.height)
    for a, b, c in half_planes(outline):
        if abs(a) > 1e-9:  # a level edge bounds the window itself
            crossings = np.ceil(-(b * ys + c) / a - window.left - 0.500001)
            starts, ends = (np.maximum(starts, crossings), ends) if a > 0 else (starts, np.minimum(ends, crossings))
    starts = np.minimum(starts, window.width)
    return np.stack([starts, np.maximum(ends, starts)], axis=1).astype(np.int32)
