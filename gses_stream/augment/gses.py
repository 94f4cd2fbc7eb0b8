"""The GSES operator (Ofori-Oduro and Amer, WACV 2024)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from gses_stream import keys, options
from gses_stream.augment.arrays import apply_to_array
from gses_stream.augment.mutation import Mutation
from gses_stream.distortions import DISTORTIONS, SEVERITIES
from gses_stream.errors import OptionError

_Image = TypeVar("_Image")


def _distinct(name: str, values: Any, check: Callable[[Any], Any]) -> tuple[Any, ...]:
    listed = [
        check(value) for value in (values if isinstance(values, Iterable) and not isinstance(values, str) else [values])
    ]
    if not listed or len(set(listed)) < len(listed):
        raise OptionError(f"{name} must list at least one value, and none twice, not {listed}")
    # A set's order differs between processes, and ranks must agree.
    return tuple(sorted(listed) if isinstance(values, set | frozenset) else listed)


@dataclass(frozen=True, kw_only=True)
class GSES:
    """Replaces pixels by draws from their law under a distortion.

    Args:
        p: The share of the images that yield a mutated sample in an epoch.
        tau: The share of a mutated sample's pixel positions that are replaced.
        distortions: Names from `gses_stream.DISTORTIONS`.
        severities: Values from 1 to 5.
        bandwidth: The KDE's bandwidth in grey levels.
        mode: "append" adds the mutated samples to the epoch; "replace" puts them in their originals' place.
        fixed: Use one set of mutated samples in every epoch, as the paper does.
        class_aware: Take the share `p` from each class, by each image's rarest class.
    """

    p: float = 0.5
    tau: float = 0.75
    distortions: Sequence[str] = DISTORTIONS
    severities: Sequence[int] = SEVERITIES
    bandwidth: float = 1.0
    mode: Literal["append", "replace"] = "append"
    fixed: bool = False
    class_aware: bool = False

    def __post_init__(self) -> None:
        checked = {
            "p": options.number("p", self.p, 0, 1),
            "tau": options.number("tau", self.tau, 0, 1),
            "distortions": _distinct(
                "distortions", self.distortions, lambda name: options.choice("distortion", name, DISTORTIONS)
            ),
            "severities": _distinct(
                "severities", self.severities, lambda level: options.whole("a severity", level, 1, 5)
            ),
            "bandwidth": options.number("bandwidth", self.bandwidth, 0, 255),
            "mode": options.choice("mode", self.mode, ("append", "replace")),
            "fixed": options.flag("fixed", self.fixed),
            "class_aware": options.flag("class_aware", self.class_aware),
        }
        options.settle(self, **checked)

    def __call__(self, image: _Image, *, seed: int) -> _Image:
        """Mutate a uint8 HWC or grey image, whatever `p` is. The seed also picks the distortion and severity."""
        mutated: _Image = apply_to_array(self.draw(options.seed(seed)).apply, image)
        return mutated

    def draw(self, seed: int) -> Mutation:
        return self.mutation(keys.derive(seed, keys.Use.CELL), keys.derive(seed, keys.Use.PIXELS))

    def mutation(self, turn: int, key: int) -> Mutation:
        """Consecutive turns spread evenly over the distortions, and within each over the severities."""
        lap, distortion = divmod(turn, len(self.distortions))
        severity = self.severities[(lap + distortion) % len(self.severities)]
        return Mutation(self.distortions[distortion], severity, self.tau, self.bandwidth, key)
