"""Mirrors and quarter turns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from gses_stream import keys, options
from gses_stream.frames import Orientation
from gses_stream.geometry.maps import Map
from gses_stream.kernels.launches import Column, Launches
from gses_stream.ops.arrays import ANY_DEPTH, Depths, Empty, Recurring
from gses_stream.ops.draws import Draws
from gses_stream.ops.operator import Operator
from gses_stream.render.images import Images
from gses_stream.render.scenes import Scenes


def _reorient(orientation: Orientation, launches: Launches, empty: Empty, image: Images) -> None:
    image.copy(launches, empty(*orientation.size(image.height, image.width)), orientation)


@dataclass(frozen=True, kw_only=True)
class Reorientation(Operator, ABC):
    """Its draws do not depend on its place in the list, so a second of its kind would draw the same."""

    repeatable: ClassVar[bool] = False
    depths: ClassVar[Depths] = ANY_DEPTH

    p: float = 0.5

    def __post_init__(self) -> None:
        options.settle(self, p=options.number("p", self.p, 0, 1))

    @abstractmethod
    def _orientation(self, key: Column) -> Orientation: ...

    @property
    def mirrors(self) -> bool:
        return self.p > 0

    @property
    def suits_evaluation(self) -> bool:
        return self.p in (0, 1)

    def draw(self, draws: Draws, scenes: Scenes) -> Orientation:
        return self._orientation(draws.sample_keys)

    def edit(self, scenes: Scenes, drawn: Orientation) -> Scenes:
        return scenes.moved(
            Map.of_orientation(drawn, scenes.height, scenes.width), *drawn.size(scenes.height, scenes.width)
        )

    def change_images(self, key: Column, launches: Launches, empty: Empty, image: Images, /, *_: Images) -> None:
        _reorient(self._orientation(key), launches, empty, image)

    def _change(self, key: int) -> Recurring:
        return Recurring(_reorient, (self._orientation(key),))


@dataclass(frozen=True, kw_only=True)
class Flip(Reorientation):
    """Mirrors a sample left to right, together with its labels.

    Args:
        p: The chance that a sample is mirrored.
    """

    def _orientation(self, key: Column) -> Orientation:
        return Orientation(mirrored=keys.chance(keys.derive(key, keys.Use.FLIP), self.p))


@dataclass(frozen=True, kw_only=True)
class VerticalFlip(Reorientation):
    """Mirrors a sample top to bottom, together with its labels.

    Args:
        p: The chance that a sample is mirrored.
    """

    def _orientation(self, key: Column) -> Orientation:
        return Orientation(upside_down=keys.chance(keys.derive(key, keys.Use.VERTICAL_FLIP), self.p))


@dataclass(frozen=True, kw_only=True)
class QuarterTurn(Reorientation):
    """Rotates a sample by 90, 180 or 270 degrees, together with its labels.

    With the defaults, this operator and either flip make all eight orientations equally likely.

    Args:
        p: The chance that a sample is rotated. The default makes all four rotations equally likely.
    """

    p: float = 0.75

    @property
    def mirrors(self) -> bool:
        return False

    @property
    def suits_evaluation(self) -> bool:
        return not self.p

    def _orientation(self, key: Column) -> Orientation:
        own = keys.derive(key, keys.Use.TURN)
        return Orientation.of_turns(keys.chance(own, self.p) * (1 + keys.below(keys.derive(own), 3)))
