"""Runs a list of operators over a scene."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from gses_stream import keys, limits, options
from gses_stream.augment import painting
from gses_stream.augment.arrays import apply_to_array
from gses_stream.augment.flip import QuarterTurn, Reorientation
from gses_stream.augment.interleaving import interleaved
from gses_stream.augment.planar import Map
from gses_stream.augment.regions import Colour
from gses_stream.augment.scene import Scene, Source
from gses_stream.errors import OptionError
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array

_Image = TypeVar("_Image")
_Number = TypeVar("_Number", int, float)


class Cast:
    """What operators may ask about the data. This one stands for a lone image without objects."""

    def __init__(self, own: Source) -> None:
        self.own = own

    def mixes(self, until_epoch: int | None) -> bool:
        return True

    def partners(self, key: int, count: int, recent: bool) -> list[Source]:
        return [self.own] * count

    def boxes(self, source: Source) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        """The boxes that a crop should heed, and their places among the image's objects."""
        return np.empty((0, 4), np.float32), np.arange(0)


class Turn:
    """One operator's turn at one sample: its draws, and what came before it."""

    def __init__(self, key: int, cast: Cast, earlier: "Sequence[Composable]") -> None:
        self._key, self.cast, self._earlier = key, cast, earlier

    def key(self) -> int:
        self._key = keys.derive(self._key)
        return self._key

    def uniform(self, low: float = 0, high: float = 1) -> float:
        return low + (high - low) * (self.key() >> 11) / 2**53

    def whole(self, low: int, high: int) -> int:
        """Both ends included."""
        return low + keys.below(self.key(), high - low + 1)

    def chance(self, probability: float) -> bool:
        return bool(keys.chance(self.key(), probability))

    def others(self, count: int, recent: bool) -> list[Scene]:
        """Other samples, each with draws of its own from the operators before this one."""
        partners = self.cast.partners(self.key(), count, recent)
        return [compose(self._earlier, Scene.of(source), self.key(), self.cast) for source in partners]


@dataclass(frozen=True, kw_only=True)
class SceneOperator(ABC):
    images: ClassVar[int] = 1  # how many samples it brings together

    def __call__(self, image: _Image, *, seed: int) -> _Image:
        """A changed copy of a uint8 HWC or grey image."""
        key = options.seed(seed)

        def change(device: Device, pixels: Array) -> Array:
            source = Source(0, *pixels.shape[:2])
            scene = compose([self], Scene.of(source), key, Cast(source))
            painting.check_canvas(scene.height, scene.width)
            return interleaved(device, painting.paint(device, scene, lambda _: pixels))

        changed: _Image = apply_to_array(change, image)
        return changed

    @abstractmethod
    def edit(self, scene: Scene, turn: Turn) -> Scene: ...


Composable = SceneOperator | Reorientation


def compose(operators: Sequence[Composable], scene: Scene, key: int, cast: Cast) -> Scene:
    for place, operator in enumerate(operators):
        if isinstance(operator, SceneOperator):
            scene = operator.edit(scene, Turn(keys.derive(key, keys.Use.RECIPE, place), cast, operators[:place]))
        elif any(orientation := operator.orientation(key)):
            size = scene.height, scene.width
            scene = scene.moved(Map.of_orientation(orientation, *size), *orientation.size(*size))
    return scene


@dataclass(frozen=True, kw_only=True)
class OneOf(SceneOperator):
    """Takes one of `choices`, each a list of operators. All are as likely."""

    choices: Sequence[Sequence[Composable]]

    def __post_init__(self) -> None:
        listed = self.choices if isinstance(self.choices, Sequence) else ()
        choices = tuple(tuple(each) if isinstance(each, Iterable) else (each,) for each in listed)
        for choice in choices:
            flips = [type(each) for each in choice if isinstance(each, Reorientation)]
            if len(set(flips)) < len(flips):
                raise OptionError("a choice lists two flips or turns of the same kind")
        operators = [each for choice in choices for each in choice]
        if not choices or not all(
            isinstance(each, Reorientation) or (isinstance(each, SceneOperator) and each.images == 1)
            for each in operators
        ):
            raise OptionError(f"choices must be lists of geometric and colour operators, not {self.choices!r}")
        options.settle(self, choices=choices)

    def edit(self, scene: Scene, turn: Turn) -> Scene:
        return compose(self.choices[turn.whole(0, len(self.choices) - 1)], scene, turn.key(), turn.cast)


def may_mirror(operator: object) -> bool:
    if isinstance(operator, OneOf):
        return any(may_mirror(each) for choice in operator.choices for each in choice)
    return isinstance(operator, Reorientation) and not isinstance(operator, QuarterTurn) and operator.p > 0


def checked_colour(value: object) -> Colour:
    red, green, blue = (options.whole("fill", level, 0, 255) for level in options.several("fill", value, 3))
    return red, green, blue


def checked_size(name: str, value: object) -> tuple[int, int]:
    height, width = (options.whole(name, side, 1, limits.MAX_LETTERBOX) for side in options.several(name, value, 2))
    return height, width


def pair(value: _Number | tuple[_Number, _Number]) -> tuple[_Number, _Number]:
    return value if isinstance(value, tuple) else (value, value)


def colour(value: int | Colour) -> Colour:
    return value if isinstance(value, tuple) else (value, value, value)
