"""Gaussian, shot and impulse noise: one look-up in a table of quantiles for each input level.

Samples of Gaussian and impulse noise are computed instead, which is quicker.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import special

from gses_stream.distortions.depth import DEEPER, level_size
from gses_stream.distortions.ready import (
    RUN,
    first_start,
    noise_gain,
    ready_normals,
    second_start,
    with_deep_noise,
    with_noise,
)
from gses_stream.distortions.record import AddLaunches, Distortion, Group, by_severity
from gses_stream.distortions.tables import Doubles, midpoints
from gses_stream.kernels.draws import high_half, low_half, random_bits
from gses_stream.kernels.language import (
    Bytes,
    IntScratch,
    Kernel,
    Key,
    Levels,
    Words,
    as_element,
    at,
    f32,
    i32,
    lanes,
    rows,
    u8,
    u32,
)
from gses_stream.kernels.launches import Launches

_SIGMA = (0.08, 0.12, 0.18, 0.26, 0.38)
_PHOTONS = (60, 25, 12, 5, 3)
_IMPULSE_SHARE = (0.03, 0.06, 0.09, 0.17, 0.27)
_GAIN = by_severity([noise_gain(255 * sigma) for sigma in _SIGMA])
_IMPULSE_THRESHOLD = np.rint(2**16 * by_severity(_IMPULSE_SHARE)).astype(int)
_QUANTILE_BITS = 11
_CHANCES = midpoints(2**_QUANTILE_BITS)
_LEVELS = np.arange(256)[:, None]


def _gaussian_law(severity: int) -> Doubles:
    return np.asarray(_LEVELS + 255 * _SIGMA[severity - 1] * special.ndtri(_CHANCES))


def _shot_law(severity: int) -> Doubles:
    photons = _PHOTONS[severity - 1]
    at_most = special.pdtr(np.arange(photons), _LEVELS / 255 * photons)
    return np.stack([np.searchsorted(row, _CHANCES) for row in at_most]) / photons * 255


def _impulse_law(severity: int) -> Doubles:
    each_way = _IMPULSE_SHARE[severity - 1] / 2
    return np.where(np.minimum(_CHANCES, 1 - _CHANCES) < each_way, 255 * np.rint(_CHANCES), _LEVELS)


def _truncated(law: Callable[[int], Doubles], levels: type, severity: int) -> NDArray[np.unsignedinteger]:
    return np.asarray(law(severity).clip(0, 255) * (np.iinfo(levels).max // 255), levels)


@Kernel
def look_up_noise(
    out: Levels, image: Levels, height: int, width: int, table: Levels, key: Key, entries: IntScratch
) -> None:
    """A 16-bit value takes the law of the level below or above it, with the chances that keep its mean."""
    for y in rows(height):
        for j in lanes(3 * width):
            bits = random_bits(key, u32(3 * width * y) + u32(j))
            level = i32(image[3 * width * y + j])
            if level_size(image) > 1:
                level = i32((f32(level) + f32(i32((low_half(bits) * DEEPER) >> 16)) + f32(0.5)) * f32(1 / DEEPER))
            entries[j] = (level << _QUANTILE_BITS) + i32(bits >> u32(32 - _QUANTILE_BITS))
        for j in lanes(3 * width):
            out[3 * width * y + j] = table[entries[j]]


def _looked_up(law: Callable[[int], Doubles]) -> AddLaunches:
    def add(launches: Launches, group: Group) -> None:
        table = launches.constant(_truncated, law, group.levels, group.severity)
        launches.add(look_up_noise.variant(group.levels), group.chain, *group.pixels, table, group.key, 3 * group.width)

    return add


@Kernel
def add_normals(out: Levels, image: Levels, count: int, gain: int, normals: Words, key: Key) -> None:
    for run in rows((count + RUN - 1) // RUN):
        bits = random_bits(key, run)
        first = at(normals, first_start(bits))
        second = at(normals, second_start(bits))
        for j in lanes(min(count - run * RUN, RUN)):
            if level_size(out) > 1:
                out[run * RUN + j] = as_element(out, with_deep_noise(image[run * RUN + j], first[j], second[j], gain))
            else:
                out[run * RUN + j] = as_element(out, with_noise(image[run * RUN + j], first[j], second[j], gain, 0))


def _gaussian_sample(launches: Launches, group: Group) -> None:
    noise = _GAIN[group.severity], launches.constant(ready_normals), group.key
    kernel = add_normals.variant(group.levels)
    launches.add(kernel, group.chain, group.out, group.image, 3 * group.height * group.width, *noise)


@Kernel
def add_impulses(out: Bytes, image: Bytes, height: int, width: int, threshold: int, key: Key) -> None:
    for y in rows(height):
        source = at(image, 3 * width * y)
        target = at(out, 3 * width * y)
        for j in lanes(3 * width):
            bits = random_bits(key, u32(3 * width * y) + u32(j))
            level = source[j]
            target[j] = u8(255 * (low_half(bits) & 1)) if high_half(bits) < i32(threshold) else level


def _impulse_sample(launches: Launches, group: Group) -> None:
    launches.add(add_impulses, group.chain, *group.pixels, _IMPULSE_THRESHOLD[group.severity], group.key)


GAUSSIAN = Distortion(
    "gaussian_noise", _gaussian_sample, _looked_up(_gaussian_law), reach=0, cost=3, takes_16_bits=True
)
SHOT = Distortion("shot_noise", _looked_up(_shot_law), reach=0, takes_16_bits=True)
IMPULSE = Distortion("impulse_noise", _impulse_sample, _looked_up(_impulse_law), reach=0, cost=3, is_sparse=True)
