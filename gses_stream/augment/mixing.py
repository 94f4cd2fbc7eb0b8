"""Operators that bring other samples onto the canvas. The operators listed before one run on each of them."""

from dataclasses import dataclass
from typing import ClassVar

from scipy import special

from gses_stream import limits, options
from gses_stream.augment.composing import SceneOperator, Turn, checked_colour, colour
from gses_stream.augment.planar import Map, corners
from gses_stream.augment.regions import Colour
from gses_stream.augment.scene import GREY, Backdrop, Mark, Overlay, Scene


@dataclass(frozen=True, kw_only=True)
class Mixing(SceneOperator):
    p: float = 1.0
    until_epoch: int | None = None
    recent: bool = True
    fill: int | Colour = GREY

    def __post_init__(self) -> None:
        options.settle(
            self,
            p=options.number("p", self.p, 0, 1),
            until_epoch=None if self.until_epoch is None else options.whole("until_epoch", self.until_epoch, 0),
            recent=options.flag("recent", self.recent),
            fill=checked_colour(self.fill),
        )

    def _others(self, turn: Turn) -> list[Scene]:
        mixes = turn.chance(self.p) and turn.cast.mixes(self.until_epoch)
        return turn.others(self.images - 1, self.recent) if mixes else []


@dataclass(frozen=True, kw_only=True)
class Mosaic(Mixing):
    """YOLO's mosaic: four images meet at a random point in the middle half of a canvas of twice `size`.

    Args:
        size: The longer side that each image is given, mixed or not.
        until_epoch: The first epoch, counted from 0, without it.
        recent: Take the others from the samples just before this one, which are already decoded. False takes them
            from the whole epoch.
    """

    images: ClassVar[int] = 4

    size: int = 640

    def __post_init__(self) -> None:
        super().__post_init__()
        options.settle(self, size=options.whole("size", self.size, 1, limits.MAX_LETTERBOX))

    def edit(self, scene: Scene, turn: Turn) -> Scene:
        tiles = [each.fitted(self.size) for each in (scene, *self._others(turn))]
        if len(tiles) == 1:
            return tiles[0]
        side = 2 * self.size
        x, y = (turn.whole(self.size // 2, side - self.size // 2) for _ in "xy")
        marks: list[Mark] = [Backdrop(corners(0, 0, side, side), colour(self.fill))]
        for place, tile in enumerate(tiles):
            corner = Map.shift(x if place % 2 else x - tile.width, y if place // 2 else y - tile.height)
            marks += tile.framed(corner, side, side, None).marks
        return Scene(side, side, tuple(marks))


@dataclass(frozen=True, kw_only=True)
class MixUp(Mixing):
    """Blends in another sample (Zhang et al., 2018), and keeps the objects of both. Their top left corners meet.

    Args:
        alpha: The other's weight is drawn from Beta(alpha, alpha).

    `until_epoch` and `recent` are as in `Mosaic`.
    """

    images: ClassVar[int] = 2

    p: float = 0.5
    alpha: float = 32.0

    def __post_init__(self) -> None:
        super().__post_init__()
        options.settle(self, alpha=options.number("alpha", self.alpha, 0.01, 1e4))

    def edit(self, scene: Scene, turn: Turn) -> Scene:
        if not (others := self._others(turn)):
            return scene
        size = max(scene.height, others[0].height), max(scene.width, others[0].width)
        below, above = (
            each if each[:2] == size else each.framed(Map(), *size, colour(self.fill)) for each in (scene, *others)
        )
        weight = float(special.betaincinv(self.alpha, self.alpha, turn.uniform()))
        return Scene(*size, (*below.marks, Overlay(below.frame, above.marks, weight)))
