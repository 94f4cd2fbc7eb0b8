"""Ready draws: shuffled quantiles, which a run of values reads in order from a random start.

That takes neither a hash nor a look-up for each value, so it vectorises. A value adds two such draws with unrelated
starts, so that runs do not repeat one another.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from gses_stream.distortions.depth import DEEPER
from gses_stream.distortions.tables import fixed_uniform, midpoints
from gses_stream.kernels.draws import high_half, low_half, random_bits
from gses_stream.kernels.language import (
    Floats,
    Key,
    Words,
    at,
    f32,
    helper,
    i32,
    lanes,
    u8,
    u16,
)
from gses_stream.kernels.pixels import high_product, word_sum

RUN = 3072  # the most values that follow one start: whole pixels, and whole turns of a GPU block's threads
_NORMALS = 2**15
_MIDDLE = 2**14
_GAIN_A_LEVEL = 12
# Of a sum of two, in the table's units. The furthest quantile stays within `_MIDDLE`, so the sum has 16 bits.
_SIGMA = 2**16 / _GAIN_A_LEVEL
_UNIT = 1 / _SIGMA
_FRACTION_BITS = 4  # the most with which noise of 255 levels has 16 bits
_DEEP_UNIT = DEEPER * _UNIT / (_GAIN_A_LEVEL << _FRACTION_BITS)


def shuffled(quantiles: NDArray[Any], number: int = 0) -> NDArray[Any]:
    """The last axis in a fixed random order, and then its start again, so that a run can begin anywhere."""
    order = fixed_uniform(quantiles.shape[-1:], number).argsort()
    return quantiles[..., np.concatenate([order, order[:RUN]])]


def ready_normals() -> NDArray[np.uint16]:
    quantiles = np.rint(_MIDDLE + _SIGMA / math.sqrt(2) * special.ndtri(midpoints(_NORMALS))).astype(np.uint16)
    return np.array([shuffled(quantiles, number) for number in range(2)])


@helper
def first_start(bits: int) -> int:
    return i32(high_half(bits) & (_NORMALS - 1))


@helper
def second_start(bits: int) -> int:
    return i32(_NORMALS + RUN + (low_half(bits) & (_NORMALS - 1)))


def noise_gain(sigma: float) -> int:
    """For `with_noise`. Sigma is rounded to a 96th of a level."""
    return 2 * round(sigma * _GAIN_A_LEVEL * (1 << _FRACTION_BITS - 1))


@helper
def with_noise(level: int, first: int, second: int, gain: int, is_rounded: int) -> int:
    """The level plus the Gaussian noise of two of `ready_normals`, clipped, and rounded or else truncated."""
    noise = high_product(word_sum(first, second), gain, first)
    value = u16(u16(u16(level) << u16(_FRACTION_BITS)) + u16(is_rounded << (_FRACTION_BITS - 1)) + noise)
    zero = u16(gain >> 1)
    whole = u16(u16(max(value, zero) - zero) >> u16(_FRACTION_BITS))
    return u8(min(whole, u16(255)))


@helper
def with_deep_noise(value: int, first: int, second: int, gain: int) -> int:
    """As `with_noise` for a 16-bit value, and always rounded."""
    noise = f32(i32(i32(first) + i32(second) - 2 * _MIDDLE)) * (f32(gain) * f32(_DEEP_UNIT))
    return u16(i32(min(max(f32(value) + noise + f32(0.5), f32(0)), f32(65535))))


@helper
def fill_with_normals(out: Floats, begin: int, end: int, normals: Words, key: Key, position: int) -> None:
    """With those from `begin` to `end` of a series, which uses up as many positions from `position` as it is long."""
    for start in range(begin // RUN * RUN, end, RUN):
        bits = random_bits(key, position + start)
        skipped = max(begin - start, 0)
        first = at(normals, first_start(bits) + skipped)
        second = at(normals, second_start(bits) + skipped)
        run = at(out, start + skipped - begin)
        for j in lanes(min(end - start, RUN) - skipped):
            run[j] = f32(i32(i32(first[j]) + i32(second[j]) - 2 * _MIDDLE)) * f32(_UNIT)
