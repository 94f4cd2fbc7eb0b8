"""The GSES operator (Ofori-Oduro and Amer, WACV 2024)."""

from dataclasses import dataclass

from gses_stream import options
from gses_stream.augment.mutation import Mutation
from gses_stream.augment.mutator import Mutator


@dataclass(frozen=True, kw_only=True)
class GSES(Mutator):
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

    tau: float = 0.75
    bandwidth: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        bandwidth = options.number("bandwidth", self.bandwidth, 0, 255)
        options.settle(self, tau=options.number("tau", self.tau, 0, 1), bandwidth=bandwidth)

    def _change(self, distortion: str, severity: int, key: int) -> Mutation:
        return Mutation(distortion, severity, self.tau, self.bandwidth, key)
