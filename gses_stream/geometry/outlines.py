"""Convex outlines, each a box that some half-planes may cut. Unless something is turned, there are none of those."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream.columns import Integers
from gses_stream.geometry.maps import Map, Maps, then
from gses_stream.kernels.cpu import compiled

Reals = NDArray[np.float64]
PIXEL_CENTRE = 0.500001  # the nudge decides a centre that lies on a border, whatever the rounding error
_NO_EDGE = np.array([0.0, 0.0, 1.0])[:, None]
_SIDES = np.array([[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0], [0.0, -1.0]])[..., None]
_LEAST_CUT_SIDE = 1  # a thinner sliver shows nothing of its object


class Outlines(NamedTuple):
    boxes: Reals  # [2, 2, count]: the least x and y, then the greatest. An empty outline is a point.
    edges: Reals  # [edges, 3, count]: (a, b, c), where a * x + b * y + c is the distance from the edge, inwards

    @classmethod
    def of_boxes(cls, boxes: Reals) -> "Outlines":
        return cls(boxes, np.empty((0, 3, boxes.shape[-1])))

    @classmethod
    def of_sizes(cls, height: Integers, width: Integers) -> "Outlines":
        boxes = np.zeros((2, 2, len(height)))
        boxes[1, 0], boxes[1, 1] = width, height
        return cls.of_boxes(boxes)

    def moved(self, maps: Maps) -> "Outlines":
        """The box of a slanted one is too large until it is next `cut`."""
        # Each side of a moved box comes from one of the corners, and x and y add their parts independently.
        first, last = maps[:, :2] * self.boxes[:, None]
        parts, edges = np.array([np.minimum(first, last), np.maximum(first, last)]), self.edges
        if np.count_nonzero(maps[0, 1]) + np.count_nonzero(maps[1, 0]) and (slanted := Map.of(maps).is_slanted).any():
            sides = np.empty((4, 3, len(slanted)))
            sides[:, :2], sides[:2, 2], sides[2:, 2] = _SIDES, -self.boxes[0], self.boxes[1]
            edges = np.concatenate([edges, np.where(slanted, sides, _NO_EDGE)])
        if len(edges):
            edges = then(Map.of(maps).inverse().table(maps.shape[-1]), edges)
            lengths = np.hypot(edges[:, :1], edges[:, 1:2])
            edges /= np.where(lengths > 0, lengths, 1)
        return Outlines(parts[:, :, 0] + parts[:, :, 1] + maps[:, 2], edges)

    def cut(self, other: "Outlines") -> tuple["Outlines", Reals]:
        """The parts within the other outlines, and their areas."""
        boxes = np.minimum(self.boxes, other.boxes)
        np.maximum(self.boxes[0], other.boxes[0], out=boxes[0])
        across, down = np.maximum(boxes[1] - boxes[0], 0)
        areas, edges = across * down, np.concatenate([self.edges, other.edges]) if len(other.edges) else self.edges
        if len(edges):
            _tighten(boxes, edges, areas, np.empty((2, 2 * len(edges) + 4, 2)))
        np.copyto(boxes[1], boxes[0], where=areas == 0)
        return Outlines(boxes, edges), areas

    def pixels(self) -> Integers:
        """The bounds of those whose centres a box holds, so boxes that touch share no pixel and leave none out."""
        return np.ceil(self.boxes - PIXEL_CENTRE).astype(np.int64)

    def contain(self, points: Reals, slack: float) -> NDArray[np.bool_]:
        """`points` has the shape [count, points, 2]."""
        (least, most), (a, b, c) = self.boxes.swapaxes(1, 2)[:, :, None], self.edges.swapaxes(0, 1)[..., None]
        within = ((points >= least - slack) & (points <= most + slack)).all(axis=2)
        return np.asarray(within & (a * points[..., 0] + b * points[..., 1] + c >= -slack).all(axis=0))


def with_edges(edges: Reals, count: int) -> Reals:
    """Padded with half-planes that hold everything."""
    if len(edges) == count:
        return edges
    return np.concatenate([edges, np.broadcast_to(_NO_EDGE, (count - len(edges), *edges.shape[1:]))])


@compiled
def _tighten(boxes: Reals, edges: Reals, areas: Reals, room: Reals) -> None:
    """Cut each box by its edges (Sutherland and Hodgman, 1974), and take the box and the area of what is left."""
    for row in range(len(areas)):
        points, kept, count, is_cut = room[0], room[1], 4, False
        for corner in range(4):
            points[corner, 0], points[corner, 1] = boxes[(corner + 1) // 2 % 2, 0, row], boxes[corner // 2, 1, row]
        for edge in range(len(edges) if areas[row] else 0):
            a, b, c, left = edges[edge, 0, row], edges[edge, 1, row], edges[edge, 2, row], 0
            for place in range(count):
                x, y = points[place, 0], points[place, 1]
                last_x, last_y = points[(place - 1) % count, 0], points[(place - 1) % count, 1]
                depth, before = a * x + b * y + c, a * last_x + b * last_y + c
                if before * depth < 0 and left < len(kept):
                    share = depth / (depth - before)
                    kept[left, 0], kept[left, 1], left = x + share * (last_x - x), y + share * (last_y - y), left + 1
                if depth >= 0 and left < len(kept):
                    kept[left, 0], kept[left, 1], left = x, y, left + 1
                is_cut = is_cut or depth < 0
            points, kept, count = kept, points, left
        if is_cut:
            area = 0.0
            for place in range(count):
                after = (place + 1) % count
                area += (points[place, 0] * points[after, 1] - points[place, 1] * points[after, 0]) / 2
                for axis in range(2):
                    value = points[place, axis]
                    boxes[0, axis, row] = min(boxes[0, axis, row], value) if place else value
                    boxes[1, axis, row] = max(boxes[1, axis, row], value) if place else value
            areas[row] = area if area > 1e-9 else 0.0


class CutBoxes(NamedTuple):
    corners: NDArray[np.float32]  # [4, count]: xyxy, round what is left of each box
    growth: Reals  # of its area, the cut included
    visible: Reals  # the share that is left; exactly 1 unless it is cut
    remains: NDArray[np.bool_]


def cut_boxes(boxes: NDArray[np.float32], maps: Maps, outlines: Outlines) -> CutBoxes:
    """Objects' xyxy boxes, of the shape [count, 4], each moved and then cut to its outline."""
    stored = np.ascontiguousarray(boxes.T, float).reshape(2, 2, -1)
    left, areas = Outlines.of_boxes(stored).moved(maps).cut(outlines)
    growth, (across, down) = np.abs(Map.of(maps).growth), stored[1] - stored[0]
    visible = areas / np.maximum(across * down * growth, 1e-30)
    visible[visible > 1 - 1e-6] = 1
    corners = left.boxes.reshape(4, -1).astype(np.float32)
    corners[corners < 1e-9] = 0  # a mirrored box that touches the edge can be a rounding error off it
    sides = np.minimum(*(corners[2:] - corners[:2]))
    return CutBoxes(corners, growth * visible, visible, np.where(visible < 1, sides >= _LEAST_CUT_SIDE, sides > 0))
