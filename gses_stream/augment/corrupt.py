"""The plain distortions, called on one image."""

from typing import TypeVar

from gses_stream import keys, options
from gses_stream.augment.arrays import apply_to_array
from gses_stream.distortions import DISTORTIONS, SEVERITIES, VERSIONS

_Image = TypeVar("_Image")


def corrupt(image: _Image, distortion: str, *, severity: int = 1, seed: int) -> _Image:
    """One distorted version of an image, as a new array of the same kind and shape on the same device.

    Args:
        image: A uint8 HWC or grey NumPy, CuPy or torch array.
        distortion: A name from `gses_stream.DISTORTIONS`.
        severity: From 1 to 5.
        seed: Decides every random draw.
    """
    version = VERSIONS[options.choice("distortion", distortion, DISTORTIONS)]
    level = options.whole("severity", severity, min(SEVERITIES), max(SEVERITIES))
    key = keys.derive(options.seed(seed), keys.Use.VERSION)
    distorted: _Image = apply_to_array(lambda device, rgb: version(device, rgb, level, key), image)
    return distorted
