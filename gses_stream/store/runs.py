"""What a batch needs from the shards, as arrays, so that one call can read it."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.intp]
Content = NDArray[np.uint8]


class Runs(NamedTuple):
    """A span has a checksum of its own. A run is adjacent spans, which are read as one."""

    owners: Numbers  # the place of each run's sample in the batch
    offsets: Numbers  # in the shard
    places: Numbers  # in the buffer
    first_spans: Numbers  # of each run, and then the number of spans
    span_bounds: Numbers  # were all the spans put end to end
    checksums: NDArray[np.uint64]


def split(buffer: Content, bounds: Numbers) -> list[Content]:
    return [buffer[start:end] for start, end in itertools.pairwise(bounds.tolist())]
