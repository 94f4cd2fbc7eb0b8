"""Motion blur: the sum of a streak's taps. A version draws one angle, and in a sample each value draws its own."""

import functools

import numpy as np
from numpy.typing import NDArray

from gses_stream import keys
from gses_stream.distortions import streaks
from gses_stream.distortions.tables import bell, cached_for_recent_sizes, midpoints, streak
from gses_stream.kernels.device import Device
from gses_stream.kernels.draws import random_bits
from gses_stream.kernels.language import Array, Bytes, Ints, Kernel, Key, at, barrier, i32, lanes, rows, u8, u32, worker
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


@Kernel
def sum_streaks(
    out: Bytes, padded: Bytes, height: int, width: int, offsets: Ints, weights: Ints, taps: int, key: Key, scratch: Ints
) -> None:
    drawn = at(scratch, worker() * 3 * width)
    for y in rows(height):
        barrier()
        for j in lanes(3 * width):
            drawn[j] = i32(taps) * i32(random_bits(key, 3 * width * y + j) >> u32(32 - _ANGLE_BITS))
        barrier()
        for x in lanes(width):
            place = 3 * (y * width + x)
            corner = at(padded, 3 * (y * (width + taps) + x))
            red_streak = at(offsets, drawn[3 * x])
            green_streak = at(offsets, drawn[3 * x + 1])
            blue_streak = at(offsets, drawn[3 * x + 2])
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


@cached_for_recent_sizes
def _offsets(height: int, width: int, taps: int) -> NDArray[np.int32]:
    """Each angle's, into the padded image."""
    down, right, above = _streaks(taps)
    stride = 3 * (width + taps)
    # The reference drops a tap that is an image's width away. Here it reads black rows, added at the bottom.
    is_dropped = right >= max(width, _SMALLEST_REFERENCE_SIDE)
    return np.where(is_dropped, (height + 2 * above) * stride, (down + above) * stride + 3 * right).astype(np.int32)


def _pad(device: Device, image: Array, taps: int) -> tuple[Array, NDArray[np.int32]]:
    """The image with room for streaks, and each angle's offsets into it."""
    height, width, _ = image.shape
    above = _streaks(taps)[2]
    padded_rows, stride = height + 2 * above, 3 * (width + taps)
    if max(width, _SMALLEST_REFERENCE_SIDE) < taps:
        padded = device.xp.zeros((padded_rows + height, stride), np.uint8)
    else:
        padded = device.xp.empty((padded_rows, stride), np.uint8)
    device.run(repeat_edges, padded_rows, padded, image, height, width, above, taps)
    return padded, _offsets(height, width, taps)


def sample(device: Device, image: Array, severity: int, key: int) -> Array:
    height, width, _ = image.shape
    weights = device.table(_weights, severity)
    taps = len(weights)
    padded, offsets = _pad(device, image, taps)
    out, scratch = device.xp.empty_like(image), device.scratch(height, 3 * width, np.int32)
    device.run(sum_streaks, height, out, padded, height, width, device.xp.asarray(offsets), weights, taps, key, scratch)
    return out


def version(device: Device, image: Array, severity: int, key: int) -> Array:
    weights = _weights(severity) / 2**_WEIGHT_BITS  # their sums with 8-bit levels are exact in float32
    padded, offsets = _pad(device, image, len(weights))
    out = device.xp.empty_like(image)
    streaks.blur(device, out, padded, offsets[keys.derive(key) % len(offsets)], weights, rounding=0)
    return out
