"""Mirrors and quarter turns."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from gses_stream import keys, options
from gses_stream.augment.arrays import ANY_DEPTH, apply_to_array
from gses_stream.augment.interleaving import reoriented
from gses_stream.frames import Orientation

_Image = TypeVar("_Image")


@dataclass(frozen=True, kw_only=True)
class Reorientation(ABC):
    p: float = 0.5

    def __post_init__(self) -> None:
        options.settle(self, p=options.number("p", self.p, 0, 1))

    def __call__(self, image: _Image, *, seed: int) -> _Image:
        """A copy of a uint8 or uint16 HWC or grey image, changed with probability `p`."""
        orientation = self.orientation(options.seed(seed))
        changed: _Image = apply_to_array(functools.partial(reoriented, orientation), image, dtypes=ANY_DEPTH)
        return changed

    @abstractmethod
    def draw(self, key: keys.AnyKeys) -> Any:
        """The outcome for each key: 0 or False leaves the sample as it is."""

    @abstractmethod
    def changed(self, earlier: Orientation, outcome: int) -> Orientation: ...

    def orientation(self, key: int) -> Orientation:
        return self.changed(Orientation(), self.draw(key))


@dataclass(frozen=True, kw_only=True)
class Flip(Reorientation):
    """Mirrors a sample left to right, labels included, with probability `p`."""

    def draw(self, key: keys.AnyKeys) -> Any:
        return keys.chance(keys.derive(key, keys.Use.FLIP), self.p)

    def changed(self, earlier: Orientation, outcome: int) -> Orientation:
        return earlier._replace(mirrored=not earlier.mirrored) if outcome else earlier


@dataclass(frozen=True, kw_only=True)
class VerticalFlip(Reorientation):
    """Mirrors a sample top to bottom with probability `p`."""

    def draw(self, key: keys.AnyKeys) -> Any:
        return keys.chance(keys.derive(key, keys.Use.VERTICAL_FLIP), self.p)

    def changed(self, earlier: Orientation, outcome: int) -> Orientation:
        return earlier._replace(upside_down=not earlier.upside_down) if outcome else earlier


@dataclass(frozen=True, kw_only=True)
class QuarterTurn(Reorientation):
    """Turns a sample by one, two or three quarters with probability `p`. By default all four ways are as likely."""

    p: float = 0.75

    def draw(self, key: keys.AnyKeys) -> Any:
        own = keys.derive(key, keys.Use.TURN)
        return keys.chance(own, self.p) * (1 + keys.below(keys.derive(own), 3))

    def changed(self, earlier: Orientation, outcome: int) -> Orientation:
        return earlier.turned(outcome)


def drawn_orientations(operators: Iterable[Reorientation], sample_keys: keys.Keys) -> list[Orientation]:
    orientations = [Orientation()] * len(sample_keys)
    for operator in operators:
        orientations = list(map(functools.cache(operator.changed), orientations, operator.draw(sample_keys).tolist()))
    return orientations
