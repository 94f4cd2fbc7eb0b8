"""The plain distortions, called on one image."""

from typing import TypeVar

from gses_stream import keys, options
from gses_stream.augment.arrays import apply_to_array
from gses_stream.augment.distort import Backend, Corrupt, Version

_Image = TypeVar("_Image")


def corrupt(image: _Image, distortion: str, *, severity: int = 1, seed: int, backend: Backend = "native") -> _Image:
    """One distorted version of an image, as a new array of the same kind and shape on the same device.

    Args:
        image: A uint8 HWC or grey NumPy, CuPy or torch array.
        distortion: A name from `gses_stream.DISTORTIONS` or `gses_stream.HELD_OUT_DISTORTIONS`.
        severity: From 1 to 5.
        seed: Decides every random draw.
        backend: "imagecorruptions" runs that library itself, on the host.
    """
    checked = Corrupt(distortion, severity, backend=backend)
    key = keys.derive(options.seed(seed), keys.Use.VERSION)
    distorted: _Image = apply_to_array(Version(checked.distortion, checked.severity, key, checked.backend).apply, image)
    return distorted
