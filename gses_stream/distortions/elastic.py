"""Elastic transform: the shift at a position is smoothed noise, so each value draws a Gaussian one."""

import numpy as np
from numpy.typing import NDArray

from gses_stream.distortions.tables import cached_for_short_sides, centred_bell
from gses_stream.kernels.device import Device
from gses_stream.kernels.draws import high_half, low_half, normal, random_bits
from gses_stream.kernels.language import (
    Array,
    Bytes,
    Floats,
    Ints,
    Kernel,
    Key,
    at,
    f32,
    helper,
    i32,
    lanes,
    rows,
    u8,
    worker,
)

_STRENGTH = (12.5, 16.25, 21.25, 25.0, 30.0)
_NOISE_PER_ROW = 0.005  # the noise is uniform within this share of the height, on both axes
_SMOOTHING = 0.01
_FRACTION_BITS = 11
_ONE = 1 << _FRACTION_BITS


@cached_for_short_sides
def _smoothed_spread(length: int) -> NDArray[np.float32]:
    """The standard deviation of smoothed unit noise along one axis. Reflection raises it near the ends."""
    sigma = _SMOOTHING * length
    weights = centred_bell(sigma, int(3 * sigma + 0.5))
    overlap = np.correlate(weights, weights, "full")[len(weights) - 1 :]
    with_reflection = np.zeros(length)
    with_reflection[: len(overlap) // 2] = overlap[1::2]
    return np.asarray(np.sqrt(overlap[0] + with_reflection + with_reflection[::-1]), np.float32)


@helper
def _fixed_point(position: float, length: int) -> int:
    """Reflect into the image, and stop just short of its last pixel so that a next one exists."""
    inside = max(position, f32(-1) - position)
    inside = min(inside, f32(2 * length - 1) - inside)
    last = i32(((length - 1) << _FRACTION_BITS) - 1)
    return i32(max(min(i32(inside * f32(_ONE) + f32(0.5)), last), i32(0)))


@helper
def _fixed_lerp(start: int, end: int, fraction: int) -> int:
    return (start << _FRACTION_BITS) + (end - start) * fraction


@Kernel
def shift_values(
    out: Bytes, image: Bytes, height: int, width: int, spreads: Floats, amplitude: float, key: Key, scratch: Ints
) -> None:
    corners = at(scratch, worker() * 3 * width)
    downward = at(corners, width)
    rightward = at(corners, 2 * width)
    column_spreads = at(spreads, height)
    down = 3 * width * min(height - 1, 1)
    right = 3 * min(width - 1, 1)
    for y in rows(height):
        row_spread = amplitude * spreads[y]
        for channel in range(3):
            for x in lanes(width):
                bits = random_bits(key, (3 * y + channel) * width + x)
                spread = row_spread * column_spreads[x]
                row = _fixed_point(f32(y) + spread * normal(high_half(bits)), height)
                column = _fixed_point(f32(i32(x)) + spread * normal(low_half(bits)), width)
                corners[x] = 3 * ((row >> _FRACTION_BITS) * width + (column >> _FRACTION_BITS)) + channel
                downward[x] = row & (_ONE - 1)
                rightward[x] = column & (_ONE - 1)
            for x in lanes(width):
                corner = at(image, corners[x])
                upper = _fixed_lerp(i32(corner[0]), i32(corner[right]), rightward[x])
                lower = _fixed_lerp(i32(corner[down]), i32(corner[down + right]), rightward[x])
                out[3 * (y * width + x) + channel] = u8(_fixed_lerp(upper, lower, downward[x]) >> (2 * _FRACTION_BITS))


def sample(device: Device, image: Array, severity: int, key: int) -> Array:
    height, width, _ = image.shape
    spreads = device.xp.asarray(np.concatenate([_smoothed_spread(height), _smoothed_spread(width)]))
    amplitude = _STRENGTH[severity - 1] * _NOISE_PER_ROW * height / 3**0.5
    out = device.xp.empty_like(image)
    scratch = device.scratch(height, 3 * width, np.int32)
    device.run(shift_values, height, out, image, height, width, spreads, amplitude, key, scratch)
    return out
