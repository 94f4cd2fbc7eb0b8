"""The plain distortions as operators: a mix of them for training, and a single one for evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from gses_stream import keys, options
from gses_stream.augment.mutator import Mutator
from gses_stream.distortions import PLAIN_DISTORTIONS, VERSIONS, library
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array

Backend = Literal["native", "imagecorruptions"]


class Version(NamedTuple):
    """One plain distortion of one image."""

    distortion: str
    severity: int
    key: int
    backend: Backend = "native"

    @property
    def needs_library(self) -> bool:
        return self.backend == "imagecorruptions" or self.distortion not in VERSIONS

    def apply(self, device: Device, image: Array) -> Array:
        if self.needs_library:
            return library.version(self.distortion, device, image, self.severity, self.key)
        return VERSIONS[self.distortion](device, image, self.severity, self.key)


@dataclass(frozen=True, kw_only=True)
class Distort(Mutator):
    """Gives a share `p` of the images one whole distortion. Its options and its plan are those of `GSES`.

    `distortions` may also name those in `gses_stream.HELD_OUT_DISTORTIONS`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(self._change(name, 1, 0).needs_library for name in self.distortions):
            library.load()  # so that it fails here, and not within a pipeline

    def _known_distortions(self) -> Sequence[str]:
        return PLAIN_DISTORTIONS

    def _change(self, distortion: str, severity: int, key: int) -> Version:
        return Version(distortion, severity, key)


@dataclass(frozen=True)
class Corrupt(Distort):
    """Gives every image the same distortion and severity, each with draws of its own.

    Args:
        distortion: A name from `gses_stream.DISTORTIONS` or `gses_stream.HELD_OUT_DISTORTIONS`.
        severity: From 1 to 5.
        backend: "imagecorruptions" runs that library itself, on the host.
    """

    distortion: str
    severity: int
    backend: Backend = field(default="native", kw_only=True)
    p: float = field(default=1.0, init=False, repr=False)
    distortions: Sequence[str] = field(init=False, repr=False)
    severities: Sequence[int] = field(init=False, repr=False)
    mode: Literal["append", "replace"] = field(default="replace", init=False, repr=False)
    fixed: bool = field(default=False, init=False, repr=False)
    class_aware: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        options.settle(
            self,
            distortion=options.choice("distortion", self.distortion, PLAIN_DISTORTIONS),
            severity=options.whole("severity", self.severity, 1, 5),
            backend=options.choice("backend", self.backend, get_args(Backend)),
        )
        options.settle(self, distortions=[self.distortion], severities=[self.severity])
        super().__post_init__()

    def _change(self, distortion: str, severity: int, key: int) -> Version:
        # Otherwise an image would have one angle or field at all severities, and its luck would not average out.
        own_key = keys.derive(key, PLAIN_DISTORTIONS.index(distortion), severity)
        return Version(distortion, severity, own_key, self.backend)
