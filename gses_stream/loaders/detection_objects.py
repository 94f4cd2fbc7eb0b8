"""A batch's objects on their canvases: boxes for the whole batch at once, masks and keypoints a sample at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream.augment import masks, planar
from gses_stream.augment.boxes import BoxFilter, move_boxes, not_dropped
from gses_stream.augment.masks import Stencil
from gses_stream.augment.scene import Piece
from gses_stream.kernels.cpu import CPU
from gses_stream.loaders.annotations import annotations_in
from gses_stream.loaders.poses import Poses
from gses_stream.loaders.selection import Selection
from gses_stream.store.mixture import Mixture


class Labelling(NamedTuple):
    selection: Selection
    crowds: bool
    box_filter: BoxFilter | None
    masks: bool
    poses: Poses | None


class Objects(NamedTuple):
    """The objects of a whole batch, in the order of their samples."""

    boxes: NDArray[np.float32]  # xyxy, in the canvas's pixels
    labels: NDArray[np.int64]
    areas: NDArray[np.float32]
    crowds: NDArray[np.int64]
    owners: NDArray[np.intp]
    keypoints: NDArray[np.float32] | None

    def take(self, rows: NDArray[np.intp]) -> "Objects":
        columns: list[Any] = [None if column is None else column.take(rows, axis=0) for column in self]
        return Objects(*columns)


class Labeller:
    """Making one moves the boxes and reads what else is wanted. `shapes` does the heavy part, on any thread."""

    def __init__(
        self, data: Mixture, labelling: Labelling, pieces: Sequence[Piece], numbers: list[int], owners: list[int]
    ) -> None:
        """For each piece, `numbers` has its image's sample, and `owners` its place in the batch."""
        self._data, self._labelling, self._pieces, self._numbers = data, labelling, pieces, numbers
        selection, crowds, box_filter, with_masks, poses = labelling
        stored, holders, places = selection.objects_of(numbers, crowds)
        moved = move_boxes(stored["box"], holders, pieces)
        keeps = moved.remains & not_dropped(pieces, holders, places)
        kept = np.flatnonzero(keeps & box_filter.passes(moved.boxes, moved.visible) if box_filter else keeps)
        classes = selection.places[stored["label"][kept]]
        self.objects = Objects(
            moved.boxes.take(kept, axis=0),
            selection.yielded[classes],
            (stored["area"] * moved.growth)[kept].astype(np.float32),
            stored["crowd"][kept].astype(np.int64),
            np.array(owners, np.intp)[holders[kept]],
            np.zeros((len(kept), poses.most, 3), np.float32) if poses else None,
        )
        self.has_shapes = with_masks or poses is not None
        if self.has_shapes:
            self._classes, self._holders, self._places = classes, holders[kept], places[kept]
            self._visible, self._slanted = moved.visible[kept], moved.slanted[kept]
            wanted = list({numbers[holder] for holder in self._holders.tolist()})
            self._members = dict(zip(wanted, data.read_members(wanted, "labels") if wanted else (), strict=True))

    def shapes(self, owner: int) -> tuple[list[int], list[Stencil]]:
        """Fill in one sample's keypoints. Returns the rows of its objects that remain, and their masks."""
        start, end = self.objects.owners.searchsorted([owner, owner + 1]).tolist()
        stencils: dict[int, Stencil] = {}
        holders, poses = self._holders[start:end], self._labelling.poses
        for holder in dict.fromkeys(holders.tolist()):
            piece, number = self._pieces[holder], self._numbers[holder]
            rows, listed = start + np.flatnonzero(holders == holder), annotations_in(self._members[number])
            for row, place in zip(rows.tolist(), self._places[rows].tolist(), strict=True):
                try:
                    if poses and self.objects.keypoints is not None:
                        count = poses.counts[self._classes[row]]
                        self.objects.keypoints[row, :count] = listed[place].points(count)
                    if self._labelling.masks:
                        runs = listed[place].runs(*piece.source[1:])
                        stencils[row] = masks.stencil(CPU, runs, piece.source.height, piece.move, piece.outline)
                except ValueError as error:
                    raise self._data.fault(number, f"its annotation {place} is unusable: {error}") from error
            self._move_keypoints(rows, piece)
        if not self._labelling.masks:
            return list(range(start, end)), []
        remaining = [row for row, stencil in stencils.items() if self._fit_box(row, stencil)]
        return remaining, [stencils[row] for row in remaining]

    def _move_keypoints(self, rows: NDArray[np.intp], piece: Piece) -> None:
        if not self._labelling.poses or self.objects.keypoints is None:
            return
        points = self.objects.keypoints[rows].astype(float)
        if piece.move.growth < 0:
            points = np.take_along_axis(points, self._labelling.poses.mirrored[self._classes[rows], :, None], axis=1)
        points[..., :2] = piece.move.move_points(points[..., :2])
        shown = (points[..., 2] > 0) & planar.contains(piece.outline, points[..., :2], slack=1e-4)
        self.objects.keypoints[rows] = np.where(shown[..., None], np.maximum(points, 0), 0)

    def _fit_box(self, row: int, stencil: Stencil) -> bool:
        """After a cut or a turn, only the mask tells where the object is. False if too little of it is left."""
        is_cut = self._visible[row] < 1
        if not is_cut and not self._slanted[row]:
            return True
        if not (area := np.count_nonzero(stencil.values)):
            return not is_cut
        self.objects.boxes[row], self.objects.areas[row] = stencil.extent(), area
        box_filter, own = self._labelling.box_filter, slice(row, row + 1)
        return not box_filter or bool(box_filter.passes(self.objects.boxes[own], self._visible[own])[0])
