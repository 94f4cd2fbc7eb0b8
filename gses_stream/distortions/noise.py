"""Gaussian, shot and impulse noise: one look-up in a table of quantiles for each input level."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import special

from gses_stream.distortions.record import Distortion, Group
from gses_stream.distortions.tables import Doubles, midpoints
from gses_stream.kernels.draws import random_bits
from gses_stream.kernels.language import (
    Bytes,
    IntScratch,
    Kernel,
    Key,
    i32,
    lanes,
    rows,
    u32,
)
from gses_stream.kernels.launches import Launches

_SIGMA = (0.08, 0.12, 0.18, 0.26, 0.38)
_PHOTONS = (60, 25, 12, 5, 3)
_IMPULSE_SHARE = (0.03, 0.06, 0.09, 0.17, 0.27)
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


def _truncated(law: Callable[[int], Doubles], severity: int) -> NDArray[np.uint8]:
    return law(severity).clip(0, 255).astype(np.uint8)


@Kernel
def look_up_noise(
    out: Bytes, image: Bytes, height: int, width: int, table: Bytes, key: Key, entries: IntScratch
) -> None:
    for y in rows(height):
        for j in lanes(3 * width):
            place = 3 * width * y + j
            quantile = i32(random_bits(key, place) >> u32(32 - _QUANTILE_BITS))
            entries[j] = (i32(image[place]) << _QUANTILE_BITS) + quantile
        for j in lanes(3 * width):
            out[3 * width * y + j] = table[entries[j]]


def _noise(name: str, law: Callable[[int], Doubles]) -> Distortion:
    def sample(launches: Launches, group: Group) -> None:
        table = launches.constant(_truncated, law, group.severity)
        launches.add(look_up_noise, group.chain, *group.pixels, table, group.key, 3 * group.width)

    return Distortion(name, sample, reach=0)


GAUSSIAN = _noise("gaussian_noise", _gaussian_law)
SHOT = _noise("shot_noise", _shot_law)
IMPULSE = _noise("impulse_noise", _impulse_law)
