"""What a step of `degrade` is. Pairs of values here are down, then across."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream import keys, options
from gses_stream.columns import Integers
from gses_stream.errors import OptionError
from gses_stream.frames import Window
from gses_stream.kernels.launches import Launches
from gses_stream.ops.draws import Draws
from gses_stream.ops.operator import Operator
from gses_stream.render.images import Images
from gses_stream.render.scenes import Scenes

Values = dict[str, Any]  # an array for each name


def chance_of(name: str, value: object) -> float:
    """Of an option that reads like a flag, and so may be given as one."""
    return options.number(name, float(value) if isinstance(value, bool) else value, 0, 1)


class Drawn(NamedTuple):
    """One step's draws, for the images that it applies to."""

    values: Values  # a sample's record shows them
    key: keys.Keys  # for its pixels
    size: Integers  # of the whole images before the step
    new_size: Integers


class Work(NamedTuple):
    images: Images  # they hold the windows `held` of the whole images
    held: Window
    wanted: Window  # of the whole results
    grey: NDArray[np.bool_]  # whether each clean image is
    name: Callable[[int], str]  # of a row's sample, for an error
    stored: type  # the clean images' levels

    def empty(self, launches: Launches) -> Images:
        """Room for the results."""
        return Images.temporary(launches, *self.wanted[2:], self.images.chain, self.images.levels)


@dataclass(frozen=True, kw_only=True)
class Degradation(Operator, ABC):
    """It is defined on whole images, and computes any window of its result from the window that `needed` names."""

    needs: ClassVar = "degrade"
    cost: ClassVar[int] = 2  # for each pixel, as a distortion's
    keeps_grey: ClassVar[bool] = False  # it must know which images are grey, or it would colour them

    def edit(self, scenes: Scenes, drawn: Any) -> Scenes:
        raise OptionError(f"{type(self).__name__} belongs in a RestorationLoader's degrade=[...]")

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def chance(self) -> float:
        return 1.0

    @property
    def changes_target(self) -> bool:
        return False

    def takes(self, stored: type, is_first: bool) -> type:
        """The type of the values that it works on, given that of the stored images."""
        return np.float32

    def leaves_unclipped(self, was: bool) -> bool:
        """Whether its result holds noise that must stay unclipped, given whether its input did."""
        return was

    def share_after(self, before: float | None) -> float | None:
        """Of the clean image's sides. None is left to chance."""
        return before

    @abstractmethod
    def values(self, draws: Draws) -> Values: ...

    def new_size(self, values: Values, size: Integers, clean: Integers) -> Integers:
        return size

    def needed(self, drawn: Drawn, wanted: Window) -> Window:
        return wanted

    @abstractmethod
    def add(self, launches: Launches, drawn: Drawn, work: Work) -> Images: ...


@dataclass(frozen=True, kw_only=True)
class Occasional(Degradation, ABC):
    """One that keeps the size, and so may be left out for some images."""

    p: float = 1.0

    def __post_init__(self) -> None:
        options.settle(self, p=options.number("p", self.p, 0, 1))

    @property
    def chance(self) -> float:
        return self.p
