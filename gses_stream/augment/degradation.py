"""Distorts as little of an image as a crop of it depends on."""

from collections.abc import Sequence

import numpy as np

from gses_stream import keys
from gses_stream.augment.mutator import Change
from gses_stream.distortions import REACH
from gses_stream.frames import Window
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array

_JPEG_GRID = 16
_DEEPER = 257  # 65535 / 255


Steps = Sequence[Change]


def context(steps: Steps, window: Window, height: int, width: int) -> Window:
    """The part of an image of this size on which the steps give `window` the law that the whole image would."""
    if not steps:
        return window
    if all(step.distortion in REACH for step in steps):
        return Window(*map(int, window.grown(sum(REACH[step.distortion] for step in steps), _JPEG_GRID, height, width)))
    return Window(0, 0, height, width)


def distort(device: Device, part: Array, place: Window, steps: Steps) -> Array:
    """`part` lies at `place` in its image. Distortions have 8 bits, so deeper values stay only where unchanged."""
    xp, deep = device.xp, part.dtype == np.uint16
    levels = xp.ascontiguousarray(
        ((part.astype(np.uint32) + _DEEPER // 2) // _DEEPER).astype(np.uint8) if deep else part
    )
    result = levels
    for step in steps:  # draws count from the part's corner, so parts need keys of their own
        result = step._replace(key=keys.derive(step.key, place.top, place.left)).apply(device, result)
    return xp.where(result == levels, part, result.astype(np.uint16) * np.uint16(_DEEPER)) if deep else result
