"""A user's own distortion: the same record as one of ours, made from kernels."""

from dataclasses import dataclass

import numpy as np

from gses_stream import limits, options
from gses_stream.distortions.catalogue import BY_NAME
from gses_stream.distortions.record import Distortion, Group
from gses_stream.errors import OptionError
from gses_stream.kernels.language import Kernel, Parameter
from gses_stream.kernels.launches import Launches

_PARAMETERS = [*[Parameter("array", np.uint8)] * 2, *[Parameter("int")] * 3, Parameter("key")]


@dataclass(frozen=True)
class _Launch:
    kernel: Kernel

    def __post_init__(self) -> None:
        if not isinstance(self.kernel, Kernel) or list(self.kernel.parameters.values()) != _PARAMETERS:
            raise OptionError(
                "a distortion's kernel is marked @Kernel, and takes (out: Bytes, image: Bytes, height: int, "
                f"width: int, severity: int, key: Key); {self.kernel!r} is none"
            )

    def __call__(self, launches: Launches, group: Group) -> None:
        launches.add(self.kernel, group.chain, *group.pixels, group.severity, group.key)


def distortion(name: str, kernel: Kernel, *, whole: Kernel | None = None, reach: int | None = None) -> Distortion:
    """Makes a distortion of your own from a kernel.

    Args:
        name: What `last_samples` and a loader's state call the distortion. It may not be a built-in one's name.
        kernel: A `Kernel` with the parameters `(out: Bytes, image: Bytes, height: int, width: int, severity: int, key:
            Key)`, where the severity is from 1 to 5. It must write every value of `out`. GSES takes each pixel from
            another version of the image, so no two pixels may share a random draw.
        whole: A second kernel, for a distortion in which the pixels of one version do share draws, such as a blur's
            angle. It makes one such version, and `Distort`, `Corrupt` and `corrupt` run it in place of `kernel`.
        reach: The greatest distance, in rows and columns, between an output pixel and an input pixel that it reads.
            With it, a loader distorts only the part of the image that a crop shows, so a kernel may be given a part
            whose corner is at a multiple of 16. None always gives the kernel the whole image.

    Returns:
        A distortion that `GSES`, `Distort`, `Corrupt` and `corrupt` take wherever they take a name.
    """
    if not isinstance(name, str) or not name or name in BY_NAME:
        raise OptionError(f"a distortion needs a name that none of ours has, not {name!r}")
    reach = None if reach is None else options.whole("reach", reach, 0, limits.MAX_SIDE)
    return Distortion(name, _Launch(kernel), None if whole is None else _Launch(whole), reach)
