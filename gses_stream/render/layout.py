"""How the samples of a job are parted into batches, each with memory of its own."""

import itertools
from typing import NamedTuple

import numpy as np

from gses_stream.columns import Integers
from gses_stream.kernels.launches import Buffer, Launches


class Painted(NamedTuple):
    """What kernels write for one batch: an array for each sample in turn."""

    buffer: Buffer
    dtype: type
    shapes: Integers  # [samples, 3]


class Layout(NamedTuple):
    bounds: list[int]  # the first sample of each batch, and then the number of samples
    height: Integers  # of each sample's canvas in its batch
    width: Integers

    @classmethod
    def of(cls, bounds: list[int], height: Integers, width: Integers, stride: int | None) -> "Layout":
        """With a stride, a batch's canvases are padded to one size that is a multiple of it."""
        if stride is None:
            return cls(bounds, height, width)
        sides = np.maximum.reduceat(np.array([height, width]), bounds[:-1], axis=1)
        height, width = (sides + -sides % stride).repeat([end - start for start, end in itertools.pairwise(bounds)], 1)
        return cls(bounds, height, width)

    @property
    def batches(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise(self.bounds)))

    def parted(self, owners: Integers) -> list[slice]:
        """Each batch's rows of a table whose samples are in rising order."""
        return list(itertools.starmap(slice, itertools.pairwise(owners.searchsorted(self.bounds).tolist())))

    def allocate(
        self,
        launches: Launches,
        dtype: type,
        planes: Integers | int,
        height: Integers,
        width: Integers,
        zeroed: bool = False,
    ) -> tuple[list[Painted], Integers]:
        """Each batch's arrays of these shapes, and each sample's address."""
        shapes = np.array([planes + 0 * height, height, width]).T
        sizes, batches = np.dtype(dtype).itemsize * planes * height * width, self.batches
        buffers, addresses = zip(*[launches.output(sizes[rows], zeroed) for rows in batches], strict=True)
        painted = [Painted(buffer, dtype, shapes[rows]) for buffer, rows in zip(buffers, batches, strict=True)]
        return painted, np.concatenate(addresses)
