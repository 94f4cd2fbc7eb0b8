"""Moves boxes with their images, and decides which are worth keeping."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream import limits, options
from gses_stream.augment import planar
from gses_stream.augment.scene import Piece

_LEAST_CUT_SIDE = 1  # a thinner sliver shows nothing of its object


class Moved(NamedTuple):
    boxes: NDArray[np.float32]  # xyxy, round what is left of each box
    growth: NDArray[np.float64]  # of its area, the cut included
    visible: NDArray[np.float64]  # the share that is left; exactly 1 unless it is cut
    slanted: NDArray[np.bool_]
    remains: NDArray[np.bool_]


def move_boxes(boxes: NDArray[np.float32], owners: NDArray[np.intp], pieces: Sequence[Piece]) -> Moved:
    """`owners` are places in `pieces`, in rising order."""
    values = itertools.chain.from_iterable([piece.move + planar.bounds(piece.outline) for piece in pieces])
    table = np.fromiter(values, float).reshape(-1, 10).take(owners, axis=0)
    # Each side of a moved box comes from one of the corners, and x and y add their parts independently.
    from_x = table[:, 0:4:3, None] * boxes[:, None, ::2]
    from_y = table[:, 1:5:3, None] * boxes[:, None, 1::2]
    starts = np.minimum(from_x[..., 0], from_x[..., 1]) + np.minimum(from_y[..., 0], from_y[..., 1]) + table[:, 2:6:3]
    ends = np.maximum(from_x[..., 0], from_x[..., 1]) + np.maximum(from_y[..., 0], from_y[..., 1]) + table[:, 2:6:3]
    left = np.concatenate([np.maximum(starts, table[:, 6:8]), np.minimum(ends, table[:, 8:])], axis=1)
    shares = np.maximum(left[:, 2:] - left[:, :2], 0) / np.maximum(ends - starts, 1e-30)
    visible = shares[:, 0] * shares[:, 1]
    growth = np.abs(table[:, 0] * table[:, 4] - table[:, 1] * table[:, 3])
    slanted = np.zeros(len(boxes), bool)
    for place, piece in enumerate(pieces):
        xx, xy, _, yx, yy, _ = piece.move
        if (turned := bool((xy or yx) and (xx or yy))) or not planar.is_box(piece.outline):
            own = np.flatnonzero((owners == place) & (visible > 0))
            slanted[own] = turned
            for row, box in zip(own.tolist(), boxes[own].tolist(), strict=True):
                whole = piece.move.move(planar.corners(*box))
                part = planar.clipped(whole, piece.outline)
                left[row] = planar.bounds(part)
                visible[row] = abs(planar.signed_area(part)) / max(abs(planar.signed_area(whole)), 1e-30)
    visible[visible > 1 - 1e-6] = 1
    left[left < 1e-9] = 0  # a mirrored box that touches the edge can be a rounding error off it
    moved = left.astype(np.float32)
    sides = np.minimum(moved[:, 2] - moved[:, 0], moved[:, 3] - moved[:, 1])
    remains = np.where(visible < 1, sides >= _LEAST_CUT_SIDE, sides > 0)
    return Moved(moved, growth * visible, visible, slanted, remains)


def not_dropped(pieces: Sequence[Piece], owners: NDArray[np.intp], places: NDArray[np.intp]) -> NDArray[np.bool_]:
    """`places` are the objects' among those of their images."""
    if not any(piece.dropped for piece in pieces):
        return np.ones(len(owners), bool)
    pairs = zip(owners.tolist(), places.tolist(), strict=True)
    return np.array([place not in pieces[owner].dropped for owner, place in pairs], bool)


@dataclass(frozen=True, kw_only=True)
class BoxFilter:
    """Leaves out objects by their final boxes, wherever it stands in the list.

    Args:
        min_side: In the yielded image's pixels.
        min_visible: The least share of a box that crops must leave.
        max_aspect: The most that the longer side may be, in shorter sides.
    """

    min_side: float = 1.0
    min_visible: float = 0.0
    max_aspect: float | None = None

    def __post_init__(self) -> None:
        options.settle(
            self,
            min_side=options.number("min_side", self.min_side, 0, limits.MAX_SIDE),
            min_visible=options.number("min_visible", self.min_visible, 0, 1),
            max_aspect=None if self.max_aspect is None else options.number("max_aspect", self.max_aspect, 1, 1e9),
        )

    def passes(self, boxes: NDArray[np.float32], visible: NDArray[np.float64]) -> NDArray[np.bool_]:
        shorter, longer = np.sort(boxes[:, 2:] - boxes[:, :2], axis=1).T
        passing = (shorter >= self.min_side) & (visible >= self.min_visible)
        return np.asarray(passing if self.max_aspect is None else passing & (longer <= self.max_aspect * shorter))
