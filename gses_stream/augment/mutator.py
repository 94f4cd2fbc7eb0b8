"""What the operators share that give a part of an epoch's images a distortion."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, TypeVar

from gses_stream import keys, options
from gses_stream.augment.arrays import apply_to_array
from gses_stream.distortions import DISTORTIONS, SEVERITIES
from gses_stream.errors import OptionError
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array

_Image = TypeVar("_Image")


class Change(Protocol):
    """Everything that decides the pixels of one distorted sample."""

    @property
    def distortion(self) -> str: ...

    @property
    def severity(self) -> int: ...

    @property
    def key(self) -> int: ...

    def _replace(self, *, key: int) -> Self: ...

    def apply(self, device: Device, image: Array) -> Array:
        """A new image from a contiguous uint8 HWC RGB one."""


def _distinct(name: str, values: Any, check: Callable[[Any], Any]) -> tuple[Any, ...]:
    listed = [
        check(value) for value in (values if isinstance(values, Iterable) and not isinstance(values, str) else [values])
    ]
    if not listed or len(set(listed)) < len(listed):
        raise OptionError(f"{name} must list at least one value, and none twice, not {listed}")
    # A set's order differs between processes, and ranks must agree.
    return tuple(sorted(listed) if isinstance(values, set | frozenset) else listed)


@dataclass(frozen=True, kw_only=True)
class Mutator(ABC):
    p: float = 0.5
    distortions: Sequence[str] = DISTORTIONS
    severities: Sequence[int] = SEVERITIES
    mode: Literal["append", "replace"] = "append"
    fixed: bool = False
    class_aware: bool = False

    def __post_init__(self) -> None:
        known = self._known_distortions()
        options.settle(
            self,
            p=options.number("p", self.p, 0, 1),
            distortions=_distinct(
                "distortions", self.distortions, lambda name: options.choice("distortion", name, known)
            ),
            severities=_distinct("severities", self.severities, lambda level: options.whole("a severity", level, 1, 5)),
            mode=options.choice("mode", self.mode, ("append", "replace")),
            fixed=options.flag("fixed", self.fixed),
            class_aware=options.flag("class_aware", self.class_aware),
        )

    def _known_distortions(self) -> Sequence[str]:
        return DISTORTIONS

    @abstractmethod
    def _change(self, distortion: str, severity: int, key: int) -> Change: ...

    def __call__(self, image: _Image, *, seed: int) -> _Image:
        """Distort a uint8 HWC or grey image, whatever `p` is. The seed also picks the distortion and severity."""
        mutated: _Image = apply_to_array(self.draw(options.seed(seed)).apply, image)
        return mutated

    def draw(self, seed: int) -> Change:
        return self.mutation(keys.derive(seed, keys.Use.CELL), keys.derive(seed, keys.Use.PIXELS))

    def mutation(self, turn: int, key: int) -> Change:
        """Consecutive turns spread evenly over the distortions, and within each over the severities."""
        lap, distortion = divmod(turn, len(self.distortions))
        return self._change(
            self.distortions[distortion], self.severities[(lap + distortion) % len(self.severities)], key
        )
