"""Blurs along one streak, for the plain motion blur and for snowflakes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gses_stream.distortions.tables import Doubles
from gses_stream.kernels.language import (
    Bytes,
    Floats,
    FloatScratch,
    Ints,
    Kernel,
    at,
    i32,
    lanes,
    rows,
    u8,
)
from gses_stream.kernels.pixels import TAP_GROUP, add_four


@Kernel
def sum_one_streak(
    out: Bytes,
    padded: Bytes,
    height: int,
    length: int,
    stride: int,
    offsets: Ints,
    weights: Floats,
    taps: int,
    rounding: float,
    total: FloatScratch,
) -> None:
    """The weighted sums of the values at `offsets` from each position. `rounding` is added before truncating."""
    for y in rows(height):
        row = at(padded, y * stride)
        for j in lanes(length):
            total[j] = rounding
        for tap in range(0, taps, TAP_GROUP):
            a = at(row, offsets[tap])
            b = at(row, offsets[tap + 1])
            c = at(row, offsets[tap + 2])
            d = at(row, offsets[tap + 3])
            add_four(total, length, at(weights, tap), a, b, c, d)
        for j in lanes(length):
            out[y * length + j] = u8(i32(total[j]))


def in_groups(offsets: NDArray[np.integer], weights: Doubles) -> list[NDArray[Any]]:
    """A streak as the kernel takes it. The weights sum to one."""
    taps = len(weights) + -len(weights) % TAP_GROUP
    grouped_offsets, grouped_weights = np.full(taps, offsets[0], np.int32), np.zeros(taps, np.float32)
    grouped_offsets[: len(offsets)], grouped_weights[: len(weights)] = offsets, weights
    return [grouped_offsets, grouped_weights]
