"""Brightness and contrast."""

import numpy as np

from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array, Bytes, Floats, Kernel, at, f32, lanes, rows
from gses_stream.kernels.pixels import floor_level, lerp

_LIFT = (0.1, 0.2, 0.3, 0.4, 0.5)
_CONTRAST = (0.4, 0.3, 0.2, 0.1, 0.05)


@Kernel
def lift_value(out: Bytes, image: Bytes, height: int, width: int, lift: float) -> None:
    """Raising HSV's value at fixed hue and saturation scales each channel's distance from the largest."""
    for y in rows(height):
        for x in lanes(width):
            source = at(image, 3 * (y * width + x))
            target = at(out, 3 * (y * width + x))
            red = f32(source[0])
            green = f32(source[1])
            blue = f32(source[2])
            value = max(red, green, blue)
            lifted = min(value + lift, f32(255))
            gain = lifted / max(value, f32(1))
            target[0] = floor_level(lifted - (value - red) * gain)
            target[1] = floor_level(lifted - (value - green) * gain)
            target[2] = floor_level(lifted - (value - blue) * gain)


def brightness(device: Device, image: Array, severity: int, key: int) -> Array:
    height, width, _ = image.shape
    out = device.xp.empty_like(image)
    device.run(lift_value, height, out, image, height, width, 255 * _LIFT[severity - 1])
    return out


@Kernel
def pull_to_mean(out: Bytes, image: Bytes, height: int, width: int, sums: Floats, kept: float) -> None:
    pixels = f32(height * width)
    red = sums[0] / pixels
    green = sums[1] / pixels
    blue = sums[2] / pixels
    for y in rows(height):
        for x in lanes(width):
            source = at(image, 3 * (y * width + x))
            target = at(out, 3 * (y * width + x))
            target[0] = floor_level(lerp(red, f32(source[0]), kept))
            target[1] = floor_level(lerp(green, f32(source[1]), kept))
            target[2] = floor_level(lerp(blue, f32(source[2]), kept))


def contrast(device: Device, image: Array, severity: int, key: int) -> Array:
    height, width, _ = image.shape
    # Columns first: NumPy is many times slower over both axes at once.
    sums = image.sum(axis=0, dtype=np.uint32).sum(axis=0, dtype=np.uint64).astype(np.float32)
    out = device.xp.empty_like(image)
    device.run(pull_to_mean, height, out, image, height, width, sums, _CONTRAST[severity - 1])
    return out
