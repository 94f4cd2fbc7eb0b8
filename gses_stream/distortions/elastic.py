"""Elastic transform: pixels shift by smoothed noise.

A version smooths one field of noise. In a sample each value draws a Gaussian shift, as wide as the field is there.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import special

from gses_stream.distortions.tables import Doubles, cached_for_short_sides, centred_bell, uniform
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
from gses_stream.kernels.pixels import TAP_GROUP, add_four, clear

_STRENGTH = (12.5, 16.25, 21.25, 25.0, 30.0)
_NOISE_PER_ROW = 0.005  # the noise is uniform within this share of the height, on both axes
_SMOOTHING = 0.01
_FRACTION_BITS = 11
_ONE = 1 << _FRACTION_BITS
# Smoothing hides all detail finer than its sigma, so a version draws its noise in cells of that size.
_MOST_CELLS = round(1 / _SMOOTHING)
_CELL_TAPS = 8


def _radius(sigma: float) -> int:
    return int(3 * sigma + 0.5)


@cached_for_short_sides
def _smoothed_spread(length: int) -> NDArray[np.float32]:
    """The standard deviation of smoothed unit noise along one axis. Reflection raises it near the ends."""
    sigma = _SMOOTHING * length
    weights = centred_bell(sigma, _radius(sigma))
    overlap = np.correlate(weights, weights, "full")[len(weights) - 1 :]
    with_reflection = np.zeros(length)
    with_reflection[: len(overlap) // 2] = overlap[1::2]
    return np.asarray(np.sqrt(overlap[0] + with_reflection + with_reflection[::-1]), np.float32)


def _amplitude(height: int, severity: int) -> float:
    """The standard deviation of a shift before smoothing."""
    return _STRENGTH[severity - 1] * _NOISE_PER_ROW * height / math.sqrt(3)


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


@helper
def _aim(taps: Ints, x: int, to_y: float, to_x: float, height: int, width: int) -> None:
    """Note where pixel `x` reads. `taps` has three rows: the upper left corners, and the fractions down and right."""
    row = _fixed_point(to_y, height)
    column = _fixed_point(to_x, width)
    taps[x] = 3 * ((row >> _FRACTION_BITS) * width + (column >> _FRACTION_BITS))
    taps[width + x] = row & (_ONE - 1)
    taps[2 * width + x] = column & (_ONE - 1)


@helper
def _read(channel: Bytes, taps: Ints, x: int, height: int, width: int) -> int:
    corner = at(channel, taps[x])
    down = 3 * width * min(height - 1, 1)
    right = 3 * min(width - 1, 1)
    upper = _fixed_lerp(i32(corner[0]), i32(corner[right]), taps[2 * width + x])
    lower = _fixed_lerp(i32(corner[down]), i32(corner[down + right]), taps[2 * width + x])
    return u8(_fixed_lerp(upper, lower, taps[width + x]) >> (2 * _FRACTION_BITS))


@Kernel
def shift_values(
    out: Bytes, image: Bytes, height: int, width: int, spreads: Floats, amplitude: float, key: Key, scratch: Ints
) -> None:
    taps = at(scratch, worker() * 3 * width)
    column_spreads = at(spreads, height)
    for y in rows(height):
        row_spread = amplitude * spreads[y]
        for channel in range(3):
            for x in lanes(width):
                bits = random_bits(key, (3 * y + channel) * width + x)
                spread = row_spread * column_spreads[x]
                to_y = f32(y) + spread * normal(high_half(bits))
                to_x = f32(i32(x)) + spread * normal(low_half(bits))
                _aim(taps, x, to_y, to_x, height, width)
            for x in lanes(width):
                out[3 * (y * width + x) + channel] = _read(at(image, channel), taps, x, height, width)


def sample(device: Device, image: Array, severity: int, key: int) -> Array:
    height, width, _ = image.shape
    spreads = device.xp.asarray(np.concatenate([_smoothed_spread(height), _smoothed_spread(width)]))
    out = device.xp.empty_like(image)
    scratch = device.scratch(height, 3 * width, np.int32)
    device.run(shift_values, height, out, image, height, width, spreads, _amplitude(height, severity), key, scratch)
    return out


def _cell_taps(length: int, cells: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """For each pixel along one axis: the first of the padded cells that it smooths, and their weights."""
    centres = (np.arange(length) + 0.5) * (cells / length) - 0.5 + _CELL_TAPS // 2
    first = centres.astype(np.int32) - (_CELL_TAPS // 2 - 1)
    offsets, sigma = (first - centres)[:, None] + np.arange(_CELL_TAPS), _SMOOTHING * cells
    weights = np.exp(-0.5 * (offsets / sigma) ** 2)
    if cells == length:  # between larger cells, the reference's cut would leave steps in the field
        weights[np.abs(offsets) > _radius(sigma)] = 0
    # A cell stands for the mean of its pixels' noise, which spreads less than one pixel's.
    weights *= math.sqrt(cells / length) / weights.sum(axis=1, keepdims=True)
    return first, weights.astype(np.float32)


def _cell_noise(height: int, width: int, key: int) -> Doubles:
    """Noise of unit variance for the shifts down and right."""
    chances = uniform(key, (2, min(height, _MOST_CELLS), min(width, _MOST_CELLS)))
    # A pixel's noise is uniform, and the mean of several is near Gaussian.
    return np.asarray(special.ndtri(chances) if max(height, width) > _MOST_CELLS else math.sqrt(12) * (chances - 0.5))


@Kernel
def smooth_across(
    out: Floats, noise: Floats, row_count: int, cells: int, width: int, firsts: Ints, weights: Floats
) -> None:
    for y in rows(row_count):
        for x in lanes(width):
            total = f32(0)
            for tap in range(_CELL_TAPS):
                total += weights[_CELL_TAPS * x + tap] * noise[y * cells + firsts[x] + tap]
            out[y * width + x] = total


@Kernel
def shift_pixels(
    out: Bytes,
    image: Bytes,
    height: int,
    width: int,
    fields: Floats,
    field_rows: int,
    firsts: Ints,
    weights: Floats,
    shift_scratch: Floats,
    tap_scratch: Ints,
) -> None:
    """`fields` holds the noise for the shifts down, then right, smoothed across but not yet down."""
    shifts = at(shift_scratch, worker() * 2 * width)
    taps = at(tap_scratch, worker() * 3 * width)
    for y in rows(height):
        for axis in range(2):
            shift = at(shifts, axis * width)
            clear(shift, width)
            for tap in range(0, _CELL_TAPS, TAP_GROUP):
                top = at(fields, (axis * field_rows + firsts[y] + tap) * width)
                group = at(weights, _CELL_TAPS * y + tap)
                add_four(shift, width, group, top, at(top, width), at(top, 2 * width), at(top, 3 * width))
        for x in lanes(width):
            _aim(taps, x, f32(y) + shifts[x], f32(i32(x)) + shifts[width + x], height, width)
        for x in lanes(width):
            red = _read(image, taps, x, height, width)
            green = _read(at(image, 1), taps, x, height, width)
            blue = _read(at(image, 2), taps, x, height, width)
            pixel = at(out, 3 * (y * width + x))
            pixel[0] = red
            pixel[1] = green
            pixel[2] = blue


def version(device: Device, image: Array, severity: int, key: int) -> Array:
    height, width, _ = image.shape
    xp, noise = device.xp, _amplitude(height, severity) * _cell_noise(height, width, key)
    row_firsts, row_weights = map(xp.asarray, _cell_taps(height, noise.shape[1]))
    column_firsts, column_weights = map(xp.asarray, _cell_taps(width, noise.shape[2]))
    margin = _CELL_TAPS // 2, _CELL_TAPS // 2
    padded = xp.asarray(np.pad(noise.astype(np.float32), ((0, 0), margin, margin), "symmetric"))
    _, field_rows, cells = padded.shape
    fields, out = xp.empty((2 * field_rows, width), np.float32), xp.empty_like(image)
    device.run(smooth_across, len(fields), fields, padded, len(fields), cells, width, column_firsts, column_weights)
    scratch = device.scratch(height, 2 * width), device.scratch(height, 3 * width, np.int32)
    device.run(shift_pixels, height, out, image, height, width, fields, field_rows, row_firsts, row_weights, *scratch)
    return out
