"""The bootstrap over images (Efron, 1979).

The resamples depend only on the number of images. So all passes, ranks and runs have the same ones, a run need keep
only its scores on them, and differences are paired. Saved runs depend on how they are drawn.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gses_stream import keys

RESAMPLES = 1000

# How often each image counts. It has a row for each image, a first column of ones, and then one for each resample.
Weights = NDArray[np.uint8]
Weigh = Callable[[int], Weights]  # takes the number of images


def as_they_are(count: int) -> Weights:
    return np.ones((count, 1), np.uint8)


def resamples(count: int) -> Weights:
    weights, draws = np.ones((1 + RESAMPLES, count), np.uint8), np.arange(count)
    for number, row in enumerate(weights[1:]):
        drawn = keys.below(keys.derive_each(keys.derive(0, keys.Use.RESAMPLE, count, number), draws), count)
        row[:] = np.bincount(drawn, minlength=count)
    return np.ascontiguousarray(weights.T)
