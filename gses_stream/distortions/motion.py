"""Motion blur: the sum of a streak's taps. A version draws one angle, and in a sample each value draws its own."""

import functools

import numpy as np
from numpy.typing import NDArray

from gses_stream import keys
from gses_stream.distortions import streaks
from gses_stream.distortions.tables import bell, midpoints, streak
from gses_stream.kernels.device import Device
from gses_stream.kernels.draws import random_bits
from gses_stream.kernels.language import Array, Bytes, Ints, Kernel, Key, at, helper, i32, lanes, rows, u8, u32
from gses_stream.kernels.pixels import clamp

_RADIUS_AND_SIGMA = ((10, 3), (15, 5), (15, 8), (15, 12), (20, 15))
_ANGLE_BITS = 7
_WEIGHT_BITS = 16
_DROPPED_TAIL = 0.002
_SMALLEST_REFERENCE_SIDE = 32


@functools.cache
def _weights(severity: int) -> NDArray[np.int32]:
    """Whole numbers that sum to exactly one, so that a flat image stays as it is."""
    radius, sigma = _RADIUS_AND_SIGMA[severity - 1]
    running = bell(np.arange(2 * radius + 1), sigma).cumsum()
    running = running[: np.searchsorted(running, 1 - _DROPPED_TAIL) + 1]
    return np.asarray(np.diff(np.rint(running / running[-1] * 2**_WEIGHT_BITS), prepend=0), np.int32)


@functools.cache
def _streaks(taps: int) -> tuple[NDArray[np.int32], NDArray[np.int32], int]:
    down, right = streak(90 * midpoints(2**_ANGLE_BITS) - 45, taps)
    return down, right, int(np.abs(down).max())


def reach(severity: int) -> int:
    return len(_weights(severity)) - 1


@Kernel
def repeat_edges(padded: Bytes, image: Bytes, height: int, width: int, above: int, beside: int) -> None:
    """Add `above` rows at the top and at the bottom, and `beside` columns at the right."""
    for y in rows(height + 2 * above):
        source = at(image, 3 * width * clamp(y - above, 0, height - 1))
        target = at(padded, 3 * (width + beside) * y)
        for j in lanes(3 * width):
            target[j] = source[j]
        for j in lanes(3 * beside):
            target[3 * width + j] = source[3 * width - 3 + j % 3]


@helper
def _drawn_streak(offsets: Ints, taps: int, key: Key, place: int) -> Ints:
    return at(offsets, taps * i32(random_bits(key, place) >> u32(32 - _ANGLE_BITS)))


@Kernel
def sum_streaks(
    out: Bytes, padded: Bytes, height: int, width: int, offsets: Ints, weights: Ints, taps: int, key: Key
) -> None:
    for y in rows(height):
        for x in lanes(width):
            place = 3 * (y * width + x)
            corner = at(padded, 3 * (y * (width + taps) + x))
            red_streak = _drawn_streak(offsets, taps, key, place)
            green_streak = _drawn_streak(offsets, taps, key, place + 1)
            blue_streak = _drawn_streak(offsets, taps, key, place + 2)
            red = 0
            green = 0
            blue = 0
            for tap in range(taps):
                weight = weights[tap]
                red += weight * i32(corner[red_streak[tap]])
                green += weight * i32(corner[green_streak[tap] + 1])
                blue += weight * i32(corner[blue_streak[tap] + 2])
            out[place] = u8(red >> _WEIGHT_BITS)
            out[place + 1] = u8(green >> _WEIGHT_BITS)
            out[place + 2] = u8(blue >> _WEIGHT_BITS)


def _pad(device: Device, image: Array, taps: int) -> tuple[Array, NDArray[np.int32]]:
    """The image with room for streaks, and each angle's offsets into it."""
    height, width, _ = image.shape
    down, right, above = _streaks(taps)
    padded_rows, stride = height + 2 * above, 3 * (width + taps)
    offsets = (down + above) * stride + 3 * right
    # The reference drops a tap that is an image's width away. Here it reads black rows, added at the bottom.
    dropped_from = max(width, _SMALLEST_REFERENCE_SIDE)
    if dropped_from < taps:
        offsets[right >= dropped_from] = padded_rows * stride
        padded = device.xp.zeros((padded_rows + height, stride), np.uint8)
    else:
        padded = device.xp.empty((padded_rows, stride), np.uint8)
    device.run(repeat_edges, padded_rows, padded, image, height, width, above, taps)
    return padded, offsets


def sample(device: Device, image: Array, severity: int, key: int) -> Array:
    height, width, _ = image.shape
    weights = device.table(_weights, severity)
    taps = len(weights)
    padded, offsets = _pad(device, image, taps)
    out = device.xp.empty_like(image)
    device.run(sum_streaks, height, out, padded, height, width, device.xp.asarray(offsets), weights, taps, key)
    return out


def version(device: Device, image: Array, severity: int, key: int) -> Array:
    weights = _weights(severity) / 2**_WEIGHT_BITS  # their sums with 8-bit levels are exact in float32
    padded, offsets = _pad(device, image, len(weights))
    out = device.xp.empty_like(image)
    streaks.blur(device, out, padded, offsets[keys.derive(key) % len(offsets)], weights, rounding=0)
    return out
