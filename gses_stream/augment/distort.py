"""The plain distortions as an augmentation."""

from dataclasses import dataclass
from typing import NamedTuple

from gses_stream.augment.mutator import Mutator
from gses_stream.distortions import VERSIONS
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array


class Version(NamedTuple):
    """One plain distortion of one image."""

    distortion: str
    severity: int
    key: int

    def apply(self, device: Device, image: Array) -> Array:
        return VERSIONS[self.distortion](device, image, self.severity, self.key)


@dataclass(frozen=True, kw_only=True)
class Distort(Mutator):
    """Gives a share `p` of the images one whole distortion. Its options and its plan are those of `GSES`."""

    def _change(self, distortion: str, severity: int, key: int) -> Version:
        return Version(distortion, severity, key)
