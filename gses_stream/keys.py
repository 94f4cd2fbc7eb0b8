"""Randomness from position: every draw is a hash of the seed and of where the draw is used."""

import math
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
AnyKeys = TypeVar("AnyKeys", int, Keys)  # one key, or a batch's at once
_SPLIT_MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 2**64 - 1, 30, 27, 31
_SPLIT_MIX_ARRAYS = tuple(np.array(each, np.uint64) for each in _SPLIT_MIX)  # NumPy converts an int at every use
_RUN = 2**14  # keeps temporary arrays in the processor's cache


class Use(IntEnum):
    """Keeps draws for different purposes apart. Stored loader states depend on these values."""

    STORED_ORDER = 1
    EPOCH_ORDER = 2
    CHOICE = 3
    STRATA_START = 4
    CELL = 5
    PIXELS = 6
    VERSION = 7
    KDE = 8
    FLIP = 9
    TABLE = 10
    ENTRY = 11
    CROP = 12
    VERTICAL_FLIP = 13
    TURN = 14
    COPY_BLEND = 15
    CUT_BLUR = 16
    CUTOUT = 17
    PATCH = 18
    DIRECTION = 19
    FRACTION = 20
    DEGRADATION = 21
    PARTNER = 22
    REPLACEMENT = 23
    RESIZED_CROP = 24
    RECIPE = 30
    PAD_CROP = 31
    STEP = 47
    SPLIT = 60
    SAMPLING_ORDER = 61
    SAMPLING_SHARE = 62
    RESAMPLE = 70  # saved robustness runs depend on this one


def split_mix(key: Any, constants: tuple[Any, ...] = _SPLIT_MIX) -> Any:
    """SplitMix64 (Steele, Lea and Flood, 2014) of an int or of an array. It is one to one."""
    step, first, second, mask, early, middle, late = constants
    key = (key + step) & mask
    key = ((key ^ (key >> early)) * first) & mask
    key = ((key ^ (key >> middle)) * second) & mask
    return key ^ (key >> late)


def _scramble(key: Any) -> Any:
    if not isinstance(key, np.ndarray):
        return split_mix(key)
    # For a lone key, NumPy's calls would take three times as long.
    return np.array([split_mix(key.item())], np.uint64) if key.shape == (1,) else split_mix(key, _SPLIT_MIX_ARRAYS)


def derive(seed: AnyKeys, *position: Any) -> AnyKeys:
    """With a batch's keys, a part of the position may be an array."""
    key: AnyKeys = _scramble(seed)
    for part in position:
        key = _scramble(key ^ (part.astype(np.uint64) if isinstance(part, np.ndarray) else int(part)))
    return key


def derive_each(key: int, positions: NDArray[np.integer]) -> Keys:
    return np.asarray(_scramble(positions.astype(np.uint64) ^ np.uint64(key)))


def fraction(key: Any) -> Any:
    """A draw from the open interval (0, 1)."""
    return ((key >> 12) + 0.5) / 2**52


def uniform(key: int, positions: NDArray[np.integer]) -> NDArray[np.float64]:
    return np.asarray(fraction(derive_each(key, positions)))


def _unscramble(keys: Keys) -> Keys:
    step, first, second, *_ = _SPLIT_MIX
    keys = (keys ^ (keys >> 31) ^ (keys >> 62)) * pow(second, -1, 2**64)
    keys = (keys ^ (keys >> 27) ^ (keys >> 54)) * pow(first, -1, 2**64)
    return (keys ^ (keys >> 30) ^ (keys >> 60)) - step


def permutation(key: int, count: int) -> NDArray[np.int32]:
    """The positions in the order of their hashes. Sorting the hashes and undoing them is far quicker than argsort."""
    hashes, order = np.empty(count, np.uint64), np.empty(count, np.int32)
    runs = [slice(start, min(start + _RUN, count)) for start in range(0, count, _RUN)]
    for run in runs:
        hashes[run] = derive_each(key, np.arange(run.start, run.stop))
    hashes.sort()
    for run in runs:
        order[run] = _unscramble(hashes[run]) ^ np.uint64(key)
    return order


def chance(key: int | Keys, probability: float) -> Any:
    return key < math.ceil(probability * 2**64)


def scaled(key: Any, count: Any) -> Any:
    """key * count >> 64, in halves that fit an array's 64 bits if the count fits 32."""
    return (key >> 32) * count + ((key & 0xFFFFFFFF) * count >> 32) >> 32


def below(key: int | Keys, count: Any) -> Any:
    """A whole number from 0. With a batch's keys, `count` may be an array."""
    return scaled(key, np.uint64(count)).view(np.int64) if isinstance(key, np.ndarray) else scaled(key, count)
