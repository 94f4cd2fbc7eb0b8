"""Glass blur: a blur, random displacements, and the blur again.

A version displaces every pixel. The last blur adds up many displaced pixels, so in a sample each value is
drawn from a Gaussian with the mean and variance that its position has over all displacements.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from gses_stream.distortions.record import SEVERITIES, Distortion, Group, by_severity
from gses_stream.distortions.tables import Doubles, centred_bell
from gses_stream.kernels.draws import high_half, low_half, normal, random_bits
from gses_stream.kernels.language import (
    Array,
    Bytes,
    Floats,
    FloatScratch,
    IntScratch,
    Kernel,
    Key,
    Words,
    at,
    barrier,
    f32,
    helper,
    i32,
    lanes,
    rows,
    sqrt,
    u16,
)
from gses_stream.kernels.launches import Column, Launches
from gses_stream.kernels.pixels import TAP_GROUP, add_across, add_four, clamp, clear, floor_level

_SIGMA_STEP_AND_SWEEPS = ((0.7, 1, 2), (0.9, 2, 1), (1.0, 2, 3), (1.1, 3, 2), (1.5, 4, 2))
# The share of a displaced pixel's variance that survives the last blur, measured against the reference on photos.
_SURVIVING_VARIANCE = by_severity((0.19, 0.136, 0.162, 0.111, 0.062))
_DROPPED_TAIL = 0.002
# Means and variances are stored in 16 bits.
_MEAN_SCALE = 256
_VARIANCE_SCALE = 4


class _Filter(NamedTuple):
    """A separable filter: `taps` vertical weights from the offset `top`, then as many horizontal from `left`."""

    weights: NDArray[np.float32]
    taps: int
    top: int
    left: int


def _separable(down: Doubles, across: Doubles) -> _Filter:
    """Cut two centred filters to the fewest groups of taps that hold nearly all of their weight."""
    for taps in range(TAP_GROUP, len(down), TAP_GROUP):
        held = [np.convolve(weights, np.ones(taps), "valid") for weights in (down, across)]
        if min(share.max() for share in held) > 1 - _DROPPED_TAIL:
            break
    top, left = (int(share.round(9).argmax()) for share in held)
    cut = np.stack([down[top : top + taps], across[left : left + taps]])
    cut /= cut.sum(axis=1, keepdims=True)
    return _Filter(cut.astype(np.float32), taps, top - len(down) // 2, left - len(down) // 2)


@functools.cache
def _blur(severity: int) -> _Filter:
    weights = centred_bell(_SIGMA_STEP_AND_SWEEPS[severity - 1][0], radius=16)
    return _separable(weights, weights)


@functools.cache
def _displacement(severity: int) -> _Filter:
    """The law of the offset from which a pixel ends up taking its value.

    A sweep runs backwards and copies each pixel from a random neighbour. A neighbour that the sweep has
    passed holds a copy itself, so steps chain until one points ahead: a geometric series of convolutions.
    """
    _, step, sweeps = _SIGMA_STEP_AND_SWEEPS[severity - 1]
    down, across = np.mgrid[-64:65, -64:65]
    one_step = ((np.minimum(down, across) >= -step) & (np.maximum(down, across) < step)) / (2 * step) ** 2
    passed = (down > 0) | ((down == 0) & (across > 0))
    chains, stops = (np.fft.fft2(np.fft.ifftshift(one_step * part)) for part in (passed, ~passed))
    law = np.fft.fftshift(np.fft.ifft2((stops / (1 - chains)) ** sweeps).real)
    return _separable(law.sum(axis=1), law.sum(axis=0))


def _reach(severity: int) -> int:
    steps = _blur(severity), _displacement(severity), _blur(severity)
    top, left = sum(each.top for each in steps), sum(each.left for each in steps)
    span = sum(each.taps - 1 for each in steps)
    return max(-top, -left, top + span, left + span)


def _weights(build: Array, severity: int) -> Array:
    return build(severity).weights


@functools.cache
def _extents(build: Array) -> NDArray[np.int64]:
    return by_severity([(each.taps, each.top, each.left) for each in map(build, SEVERITIES)])


def _filter_arguments(launches: Launches, group: Group, build: Array) -> tuple[Column, ...]:
    taps, top, left = _extents(build)[:, group.severity]
    return launches.constant(_weights, build, group.severity), taps, top, left, 9 * group.width + 3 * taps


@helper
def _is_swept(position: int, length: int, step: int) -> bool:
    """The sweeps leave a border in place."""
    return (i32(position) > i32(step)) & (i32(position) <= i32(length - step))


@helper
def _filter_row(
    total: Floats, row: Floats, plane: Array, y: int, height: int, width: int, weights: Floats, taps: int, left: int
) -> None:
    """Filter the rows of `plane` from `y` down into `total`, repeating the edges. `row` is scratch."""
    inside = at(row, -3 * left)
    barrier()
    clear(inside, 3 * width)
    for tap in range(0, taps, TAP_GROUP):
        a = at(plane, 3 * width * clamp(y + tap, 0, height - 1))
        b = at(plane, 3 * width * clamp(y + tap + 1, 0, height - 1))
        c = at(plane, 3 * width * clamp(y + tap + 2, 0, height - 1))
        d = at(plane, 3 * width * clamp(y + tap + 3, 0, height - 1))
        add_four(inside, 3 * width, at(weights, tap), a, b, c, d)
    barrier()
    for margin in lanes(taps):
        x = margin if margin < -left else margin + width
        for channel in range(3):
            row[3 * x + channel] = inside[3 * clamp(x + left, 0, width - 1) + channel]
    barrier()
    clear(total, 3 * width)
    add_across(total, row, width, at(weights, taps), taps)


@Kernel
def first_blur(
    powers: Words,
    image: Bytes,
    height: int,
    width: int,
    weights: Floats,
    taps: int,
    top: int,
    left: int,
    total: FloatScratch,
) -> None:
    """Write the blurred image, and after it its square."""
    for y in rows(height):
        _filter_row(total, at(total, 3 * width), image, y + top, height, width, weights, taps, left)
        levels = at(powers, 3 * width * y)
        squares = at(powers, 3 * width * (height + y))
        for j in lanes(3 * width):
            level = i32(floor_level(total[j]))
            levels[j] = u16(level)
            squares[j] = u16(level * level)


@helper
def _filter_both(
    total: Floats, planes: Words, y: int, height: int, width: int, weights: Floats, taps: int, left: int
) -> None:
    for plane in range(2):
        source = at(planes, plane * 3 * width * height)
        _filter_row(at(total, plane * 3 * width), at(total, 6 * width), source, y, height, width, weights, taps, left)


@Kernel
def displaced_moments(
    moments: Words,
    powers: Words,
    height: int,
    width: int,
    step: int,
    weights: Floats,
    taps: int,
    top: int,
    left: int,
    total: FloatScratch,
) -> None:
    """Write each value's mean over the displacements, and after the means the variances."""
    for y in rows(height):
        _filter_both(total, powers, y + top, height, width, weights, taps, left)
        means = at(moments, 3 * width * y)
        variances = at(moments, 3 * width * (height + y))
        first_moved = i32(3 * (step + 1))
        end_moved = i32(3 * (width - step + 1) if _is_swept(y, height, step) else 0)
        for j in lanes(3 * width):
            moves = (i32(j) >= first_moved) & (i32(j) < end_moved)
            in_place = f32(powers[3 * width * y + j])
            mean = total[j]
            variance = max(total[3 * width + j] - mean * mean, f32(0))
            means[j] = u16(i32((mean if moves else in_place) * f32(_MEAN_SCALE) + f32(0.5)))
            variances[j] = u16(i32((variance if moves else f32(0)) * f32(_VARIANCE_SCALE) + f32(0.5)))


@Kernel
def last_blur(
    out: Bytes,
    moments: Words,
    height: int,
    width: int,
    surviving: float,
    key: Key,
    weights: Floats,
    taps: int,
    top: int,
    left: int,
    total: FloatScratch,
) -> None:
    for y in rows(height):
        _filter_both(total, moments, y + top, height, width, weights, taps, left)
        for j in lanes(3 * width):
            place = 3 * width * y + j
            spread = sqrt(total[3 * width + j] * surviving * f32(1 / _VARIANCE_SCALE))
            out[place] = floor_level(
                total[j] * f32(1 / _MEAN_SCALE) + spread * normal(high_half(random_bits(key, place)))
            )


def sample(launches: Launches, group: Group) -> None:
    chain, size, step = group.chain, (group.height, group.width), _CHAINS[0, group.severity]
    blur, displacement = (_filter_arguments(launches, group, build) for build in (_blur, _displacement))
    plane_bytes = 2 * 3 * group.height * group.width
    powers = launches.temporary(4 * plane_bytes)
    moments = powers + 2 * plane_bytes
    launches.add(first_blur, chain, powers, group.image, *size, *blur)
    launches.add(displaced_moments, chain, moments, powers, *size, step, *displacement)
    launches.add(last_blur, chain, group.out, moments, *size, _SURVIVING_VARIANCE[group.severity], group.key, *blur)


@Kernel
def blur_levels(
    out: Bytes,
    image: Bytes,
    height: int,
    width: int,
    weights: Floats,
    taps: int,
    top: int,
    left: int,
    total: FloatScratch,
) -> None:
    for y in rows(height):
        _filter_row(total, at(total, 3 * width), image, y + top, height, width, weights, taps, left)
        for j in lanes(3 * width):
            out[3 * width * y + j] = floor_level(total[j])


def _longest_chain(severity: int) -> int:
    """The count of steps in which nearly every pixel's chain gets through all the sweeps."""
    _, step, sweeps = _SIGMA_STEP_AND_SWEEPS[severity - 1]
    passed_share = (step - 1) * (2 * step + 1) / (2 * step) ** 2
    ended = special.nbdtr(np.arange(32), sweeps, 1 - passed_share)
    return sweeps + int(np.searchsorted(ended, 1 - _DROPPED_TAIL))


_CHAINS = by_severity([(*_SIGMA_STEP_AND_SWEEPS[each - 1][1:], _longest_chain(each)) for each in SEVERITIES])


@helper
def _drawn_step(half_bits: int, step: int) -> int:
    return i32((i32(half_bits * i32(2 * step)) >> 16) - step)


@Kernel
def displace_pixels(
    out: Bytes,
    image: Bytes,
    height: int,
    width: int,
    step: int,
    sweeps: int,
    longest_chain: int,
    taps: int,
    top: int,
    left: int,
    key: Key,
    from_rows: IntScratch,
) -> None:
    """Trace each pixel's copies back from the last sweep to the first, which needs no order among the pixels.

    A step is a hash of the sweep and the position, so chains that meet go on together, as copies of one pixel do.
    They keep within the `taps` rows from `top` and columns from `left`.
    """
    from_columns = at(from_rows, width)
    sweeps_left = at(from_rows, 2 * width)
    for y in rows(height):
        for x in lanes(width):
            from_rows[x] = y
            from_columns[x] = x
            sweeps_left[x] = sweeps
        for _ in range(longest_chain):
            for x in lanes(width):
                row = from_rows[x]
                column = from_columns[x]
                sweep = sweeps_left[x]
                bits = random_bits(key, (sweep * height + row) * width + column)
                moves = (sweep > i32(0)) & _is_swept(row, height, step) & _is_swept(column, width, step)
                down = _drawn_step(high_half(bits), step) if moves else i32(0)
                across = _drawn_step(low_half(bits), step) if moves else i32(0)
                passed = (down > i32(0)) | ((down == i32(0)) & (across > i32(0)))
                from_rows[x] = clamp(i32(row + down), i32(y + top), i32(y + top + taps - 1))
                from_columns[x] = clamp(i32(column + across), i32(x + left), i32(x + left + taps - 1))
                sweeps_left[x] = sweep if passed else i32(sweep - 1)
        for x in lanes(width):
            source = at(image, 3 * (from_rows[x] * width + from_columns[x]))
            for channel in range(3):
                out[3 * (y * width + x) + channel] = source[channel]


def version(launches: Launches, group: Group) -> None:
    chain, size, blur = group.chain, (group.height, group.width), _filter_arguments(launches, group, _blur)
    chains = *_CHAINS[:, group.severity], *_extents(_displacement)[:, group.severity]
    displaced = launches.temporary(3 * group.height * group.width)
    launches.add(blur_levels, chain, *group.pixels, *blur)
    launches.add(displace_pixels, chain, displaced, group.out, *size, *chains, group.key, 3 * group.width)
    launches.add(blur_levels, chain, group.out, displaced, *size, *blur)


GLASS = Distortion("glass_blur", sample, version, reach=max(map(_reach, SEVERITIES)), cost=40)
