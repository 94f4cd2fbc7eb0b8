"""Mirrors and quarter turns."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from gses_stream import keys, options
from gses_stream.augment.arrays import ANY_DEPTH, apply_to_array
from gses_stream.frames import Orientation

_Image = TypeVar("_Image")


@dataclass(frozen=True, kw_only=True)
class Reorientation(ABC):
    p: float = 0.5

    def __post_init__(self) -> None:
        options.settle(self, p=options.number("p", self.p, 0, 1))

    def __call__(self, image: _Image, *, seed: int) -> _Image:
        """A copy of a uint8 or uint16 HWC or grey image, changed with probability `p`."""
        orientation = self.after(Orientation(), options.seed(seed))
        changed: _Image = apply_to_array(lambda _, pixels: orientation.view(pixels).copy(), image, dtypes=ANY_DEPTH)
        return changed

    @abstractmethod
    def after(self, earlier: Orientation, key: int) -> Orientation: ...


@dataclass(frozen=True, kw_only=True)
class Flip(Reorientation):
    """Mirrors a sample left to right, labels included, with probability `p`."""

    def draw(self, key: int) -> bool:
        return keys.chance(keys.derive(key, keys.Use.FLIP), self.p)

    def after(self, earlier: Orientation, key: int) -> Orientation:
        return earlier._replace(mirrored=not earlier.mirrored) if self.draw(key) else earlier


@dataclass(frozen=True, kw_only=True)
class VerticalFlip(Reorientation):
    """Mirrors a sample top to bottom with probability `p`."""

    def after(self, earlier: Orientation, key: int) -> Orientation:
        flips = keys.chance(keys.derive(key, keys.Use.VERTICAL_FLIP), self.p)
        return earlier._replace(upside_down=not earlier.upside_down) if flips else earlier


@dataclass(frozen=True, kw_only=True)
class QuarterTurn(Reorientation):
    """Turns a sample by one, two or three quarters with probability `p`. By default all four ways are as likely."""

    p: float = 0.75

    def after(self, earlier: Orientation, key: int) -> Orientation:
        turns = keys.chance(key := keys.derive(key, keys.Use.TURN), self.p)
        return earlier.turned(1 + keys.below(keys.derive(key), 3)) if turns else earlier


def drawn_orientation(operators: Iterable[Reorientation], key: int) -> Orientation:
    orientation = Orientation()
    for operator in operators:
        orientation = operator.after(orientation, key)
    return orientation
