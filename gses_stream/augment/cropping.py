"""Operators that cut the canvas down, or set it in a larger one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gses_stream import keys, limits, options
from gses_stream.augment.boxes import move_boxes, not_dropped
from gses_stream.augment.composing import SceneOperator, Turn, checked_colour, checked_size, colour, pair
from gses_stream.augment.planar import Map
from gses_stream.augment.regions import Colour
from gses_stream.augment.scene import Scene
from gses_stream.errors import OptionError
from gses_stream.frames import Window

_IOU_TRIES = 40  # for each threshold, as in torchvision
_IOU_ROUNDS = 100


def _cut(scene: Scene, window: Window, fill: Colour | None = None) -> Scene:
    return scene.framed(Map.shift(-window.left, -window.top), window.height, window.width, fill)


def _anywhere(scene: Scene, height: int, width: int, turn: Turn) -> Window:
    top, left = turn.whole(0, max(scene.height - height, 0)), turn.whole(0, max(scene.width - width, 0))
    return Window(top, left, height, width)


@dataclass(frozen=True, kw_only=True)
class FixedCrop(SceneOperator):
    """A window of `size` at a random place. Where the canvas is smaller, it is filled at the right and bottom."""

    size: int | tuple[int, int]
    fill: int | Colour = 0

    def __post_init__(self) -> None:
        options.settle(self, size=checked_size("size", self.size), fill=checked_colour(self.fill))

    def edit(self, scene: Scene, turn: Turn) -> Scene:
        height, width = pair(self.size)
        covered = height <= scene.height and width <= scene.width
        return _cut(scene, _anywhere(scene, height, width, turn), None if covered else colour(self.fill))


@dataclass(frozen=True, kw_only=True)
class RandomCrop(SceneOperator):
    """A window at a random place. Its height and width are each drawn from the range `sides`, up to the canvas's."""

    sides: int | tuple[int, int]

    def __post_init__(self) -> None:
        options.span("sides", sides := checked_size("sides", self.sides), 1, limits.MAX_LETTERBOX)
        options.settle(self, sides=sides)

    def edit(self, scene: Scene, turn: Turn) -> Scene:
        least, most = pair(self.sides)
        height, width = (turn.whole(min(least, side), min(most, side)) for side in scene[:2])
        return _cut(scene, _anywhere(scene, height, width, turn))


@dataclass(frozen=True, kw_only=True)
class PadCrop(SceneOperator):
    """CIFAR's augmentation: pads every side, and takes a random window of the old size."""

    padding: int = 4
    fill: int | Colour = 0

    def __post_init__(self) -> None:
        padding = options.whole("padding", self.padding, 0, limits.MAX_LETTERBOX)
        options.settle(self, padding=padding, fill=checked_colour(self.fill))

    def shift(self, key: keys.AnyKeys) -> tuple[Any, Any]:
        """How far the image moves down and to the right."""
        choices = 2 * self.padding + 1
        choice = np.int64(keys.below(keys.derive(key, keys.Use.PAD_CROP), choices**2))
        return choice // choices - self.padding, choice % choices - self.padding

    def edit(self, scene: Scene, turn: Turn) -> Scene:
        down, right = map(int, self.shift(turn.key()))
        return _cut(scene, Window(-down, -right, scene.height, scene.width), colour(self.fill))


@dataclass(frozen=True, kw_only=True)
class ZoomOut(SceneOperator):
    """With probability `p`, sets the canvas at a random place in one whose sides are `scale` times as long."""

    scale: float | tuple[float, float] = (1.0, 4.0)
    p: float = 0.5
    fill: int | Colour = 0

    def __post_init__(self) -> None:
        scale, p = options.span("scale", self.scale, 1, 100), options.number("p", self.p, 0, 1)
        options.settle(self, scale=scale, p=p, fill=checked_colour(self.fill))

    def edit(self, scene: Scene, turn: Turn) -> Scene:
        if not turn.chance(self.p):
            return scene
        factor = turn.uniform(*pair(self.scale))
        height, width = int(scene.height * factor), int(scene.width * factor)
        top, left = turn.whole(0, height - scene.height), turn.whole(0, width - scene.width)
        return _cut(scene, Window(-top, -left, height, width), colour(self.fill))


@dataclass(frozen=True, kw_only=True)
class IoUCrop(SceneOperator):
    """SSD's crop (Liu et al., 2016), by torchvision's rules. Only objects whose centres it holds are kept.

    Args:
        scale: The range of each side's share of the canvas.
        aspect: The range of width over height.
        overlaps: One is drawn: the least IoU of the crop with some kept box. 1 stands for no crop.
    """

    scale: float | tuple[float, float] = (0.3, 1.0)
    aspect: float | tuple[float, float] = (0.5, 2.0)
    overlaps: Sequence[float] = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
    p: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.overlaps, Sequence) or not self.overlaps:
            raise OptionError(f"overlaps must list at least one number, not {self.overlaps!r}")
        options.settle(
            self,
            scale=options.span("scale", self.scale, 0.01, 1),
            aspect=options.span("aspect", self.aspect, 0.01, 100),
            overlaps=tuple(options.number("an overlap", each, 0, 1) for each in self.overlaps),
            p=options.number("p", self.p, 0, 1),
        )

    def _try(
        self, scene: Scene, boxes: NDArray[np.float32], overlap: float, key: int
    ) -> tuple[Window, NDArray[np.bool_]] | None:
        """The first of some random windows that will do, and which centres it holds."""
        draws = keys.uniform(key, np.arange(4 * _IOU_TRIES)).reshape(2, _IOU_TRIES, 1, 2)
        (least, most), (narrowest, widest), room = pair(self.scale), pair(self.aspect), np.array(scene[1::-1])
        sides = np.maximum(np.floor(room * (least + (most - least) * draws[0])), 1)
        starts = np.floor((room - sides) * draws[1])
        centres, ends = (boxes[:, :2] + boxes[:, 2:]) / 2, starts + sides
        held = ((starts < centres) & (centres < ends)).all(axis=2)
        shared = (np.minimum(ends, boxes[:, 2:]) - np.maximum(starts, boxes[:, :2])).prod(axis=2)
        joined = sides.prod(axis=2) + (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) - shared
        aspects = sides[:, 0, 0] / sides[:, 0, 1]
        good = (held & (shared >= overlap * joined)).any(axis=1) & (narrowest <= aspects) & (aspects <= widest)
        if not good[first := good.argmax()]:
            return None
        return Window(*map(int, starts[first, 0, ::-1]), *map(int, sides[first, 0, ::-1])), held[first]

    def edit(self, scene: Scene, turn: Turn) -> Scene:
        if not turn.chance(self.p):
            return scene
        pieces = scene.pieces
        stored, listed = zip(*(turn.cast.boxes(piece.source) for piece in pieces), strict=True)
        owners, places = np.arange(len(pieces)).repeat([len(each) for each in listed]), np.concatenate(listed)
        moved = move_boxes(np.concatenate(stored), owners, pieces)
        heeded = moved.remains & not_dropped(pieces, owners, places)
        owners, places = owners[heeded], places[heeded]
        for _ in range(_IOU_ROUNDS if heeded.any() else 0):
            if (overlap := self.overlaps[turn.whole(0, len(self.overlaps) - 1)]) == 1:
                break
            if found := self._try(scene, moved.boxes[heeded], overlap, turn.key()):
                window, held = found
                pieces = [
                    piece._replace(dropped=piece.dropped.union(places[~held & (owners == owner)].tolist()))
                    for owner, piece in enumerate(pieces)
                ]
                return _cut(scene.with_pieces(pieces), window)
        return scene
