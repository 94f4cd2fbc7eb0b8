"""Motion blur: the sum of a streak's taps. A version draws one angle, and in a sample each value draws its own."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gses_stream import keys
from gses_stream.distortions.record import SEVERITIES, Distortion, Group, by_severity
from gses_stream.distortions.streaks import in_groups, sum_one_streak
from gses_stream.distortions.tables import bell, cached_for_recent_sizes, midpoints, streak
from gses_stream.kernels.draws import random_bits
from gses_stream.kernels.language import (
    Bytes,
    Ints,
    IntScratch,
    Kernel,
    Key,
    at,
    barrier,
    i32,
    lanes,
    rows,
    u8,
    u32,
)
from gses_stream.kernels.launches import Column, Launches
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


_TAPS_AND_RISE = by_severity([(len(each), _streaks(len(each))[2]) for each in map(_weights, SEVERITIES)])


@Kernel
def repeat_edges(padded: Bytes, image: Bytes, height: int, width: int, above: int, beside: int, black: int) -> None:
    """Add `above` rows at the top and at the bottom, `beside` columns at the right, and then `black` rows."""
    for y in rows(black):
        for j in lanes(3 * (width + beside)):
            padded[3 * (width + beside) * (height + 2 * above + y) + j] = u8(0)
    for y in rows(height + 2 * above):
        source = at(image, 3 * width * clamp(y - above, 0, height - 1))
        target = at(padded, 3 * (width + beside) * y)
        for j in lanes(3 * width):
            target[j] = source[j]
        for j in lanes(3 * beside):
            target[3 * width + j] = source[3 * width - 3 + j % 3]


@Kernel
def sum_streaks(
    out: Bytes,
    padded: Bytes,
    height: int,
    width: int,
    offsets: Ints,
    weights: Ints,
    taps: int,
    key: Key,
    drawn: IntScratch,
) -> None:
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
def _offsets(height: int, width: int, taps: int) -> list[NDArray[np.int32]]:
    """Each angle's, into the padded image."""
    down, right, above = _streaks(taps)
    stride = 3 * (width + taps)
    # The reference drops a tap that is an image's width away. Here it reads black rows, added at the bottom.
    is_dropped = right >= max(width, _SMALLEST_REFERENCE_SIDE)
    return [np.where(is_dropped, (height + 2 * above) * stride, (down + above) * stride + 3 * right).astype(np.int32)]


def _pad(launches: Launches, group: Group) -> tuple[Column, Column]:
    """The images with room for streaks, and the streaks' taps."""
    height, width, (taps, above) = group.height, group.width, _TAPS_AND_RISE[:, group.severity]
    black = height * ((width < taps) & (taps > _SMALLEST_REFERENCE_SIDE))
    padded = launches.temporary(3 * (width + taps) * (height + 2 * above + black))
    launches.add(repeat_edges, group.chain, padded, group.image, height, width, above, taps, black)
    return padded, taps


def sample(launches: Launches, group: Group) -> None:
    (padded, taps), height, width = _pad(launches, group), group.height, group.width
    (offsets,), weights = (
        launches.upload_each(_offsets, height, width, taps),
        launches.constant(_weights, group.severity),
    )
    streaks = offsets, weights, taps, group.key, 3 * width
    launches.add(sum_streaks, group.chain, group.out, padded, height, width, *streaks)


def _drawn_streak(height: int, width: int, severity: int, key: int) -> list[NDArray[Any]]:
    weights = _weights(severity) / 2**_WEIGHT_BITS  # their sums with 8-bit levels are exact in float32
    (offsets,) = _offsets(height, width, len(weights))
    return in_groups(offsets[keys.derive(key) % len(offsets)], weights)


def version(launches: Launches, group: Group) -> None:
    (padded, taps), length = _pad(launches, group), 3 * group.width
    streak = launches.upload_each(_drawn_streak, group.height, group.width, group.severity, group.key)
    layout = group.height, length, length + 3 * taps
    launches.add(sum_one_streak, group.chain, group.out, padded, *layout, *streak, taps, 0, length)


MOTION = Distortion("motion_blur", sample, version, reach=int(_TAPS_AND_RISE[0].max()) - 1, cost=40)
