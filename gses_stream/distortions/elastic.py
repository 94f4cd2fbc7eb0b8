"""Elastic transform: pixels shift by smoothed noise.

A version smooths one field of noise. In a sample each value draws a Gaussian shift, as wide as the field is there.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from gses_stream.distortions.record import Distortion, Group, by_severity
from gses_stream.distortions.tables import Doubles, cached_for_short_sides, centred_bell, uniform
from gses_stream.kernels.draws import high_half, low_half, normal, random_bits
from gses_stream.kernels.language import (
    Bytes,
    Floats,
    FloatScratch,
    Ints,
    IntScratch,
    Kernel,
    Key,
    at,
    f32,
    helper,
    i32,
    lanes,
    rows,
    u8,
)
from gses_stream.kernels.launches import Column, Launches
from gses_stream.kernels.pixels import TAP_GROUP, add_four, clear

_STRENGTH = by_severity((12.5, 16.25, 21.25, 25.0, 30.0))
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


def _amplitude(height: Column, severity: Column) -> Column:
    """The standard deviation of a shift before smoothing."""
    return _STRENGTH[severity] * _NOISE_PER_ROW * height / math.sqrt(3)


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
    out: Bytes,
    image: Bytes,
    height: int,
    width: int,
    spreads: Floats,
    column_spreads: Floats,
    amplitude: float,
    key: Key,
    taps: IntScratch,
) -> None:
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


def _spreads(height: int, width: int) -> list[NDArray[np.float32]]:
    return [_smoothed_spread(height), _smoothed_spread(width)]


def sample(launches: Launches, group: Group) -> None:
    spreads, amplitude = (
        launches.upload_each(_spreads, group.height, group.width),
        _amplitude(group.height, group.severity),
    )
    launches.add(shift_values, group.chain, *group.pixels, *spreads, amplitude, group.key, 3 * group.width)


@cached_for_short_sides
def _cell_taps(length: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """For each pixel along one axis: the first of the padded cells that it smooths, and their weights."""
    cells = min(length, _MOST_CELLS)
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
    shifts: FloatScratch,
    taps: IntScratch,
) -> None:
    """`fields` holds the noise for the shifts down, then right, smoothed across but not yet down."""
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


def _drawn_noise(height: int, width: int, severity: int, key: int) -> list[NDArray[Any]]:
    """The padded cells, and the taps down and across."""
    noise, margin = _amplitude(height, severity) * _cell_noise(height, width, key), (_CELL_TAPS // 2,) * 2
    padded = np.pad(noise.astype(np.float32), ((0, 0), margin, margin), "symmetric")
    return [padded, *_cell_taps(height), *_cell_taps(width)]


def version(launches: Launches, group: Group) -> None:
    width = group.width
    noise, *taps = launches.upload_each(_drawn_noise, group.height, width, group.severity, group.key)
    field_rows, cells = (np.minimum(side, _MOST_CELLS) + _CELL_TAPS for side in (group.height, width))
    fields = launches.temporary(4 * 2 * field_rows * width)
    launches.add(smooth_across, group.chain, fields, noise, 2 * field_rows, cells, width, *taps[2:])
    launches.add(shift_pixels, group.chain, *group.pixels, fields, field_rows, *taps[:2], 2 * width, 3 * width)


ELASTIC = Distortion("elastic_transform", sample, version, cost=20)
