"""Blurs along one streak, for the plain motion blur and for snowflakes."""

import numpy as np
from numpy.typing import NDArray

from gses_stream.distortions.tables import Doubles
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array, Bytes, Floats, Ints, Kernel, at, i32, lanes, rows, u8, worker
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
    scratch: Floats,
) -> None:
    total = at(scratch, worker() * length)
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


def blur(
    device: Device, out: Array, padded: Array, offsets: NDArray[np.int32], weights: Doubles, rounding: float
) -> None:
    """Fill `out` with the weighted sums of the values at `offsets` from each position in the 2-D `padded`.

    The weights sum to one. `rounding` is added before truncating.
    """
    height, length, taps = len(out), out[0].size, len(weights) + -len(weights) % TAP_GROUP
    grouped_offsets, grouped_weights = np.full(taps, offsets[0], np.int32), np.zeros(taps, np.float32)
    grouped_offsets[: len(offsets)], grouped_weights[: len(weights)] = offsets, weights
    streak = device.xp.asarray(grouped_offsets), device.xp.asarray(grouped_weights), taps
    scratch = device.scratch(height, length)
    device.run(sum_one_streak, height, out, padded, height, length, padded.shape[1], *streak, rounding, scratch)
