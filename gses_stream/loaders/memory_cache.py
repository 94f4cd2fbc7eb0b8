"""Decoded images that a rank keeps on its device.

It fills once and evicts nothing. An epoch visits each image about once, so any set gives as many hits as any other.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from gses_stream import columns, cores
from gses_stream.columns import Integers, where
from gses_stream.kernels.language import Array
from gses_stream.kernels.launches import address_of
from gses_stream.loaders import launchers


def free_bytes(device: torch.device) -> int:
    """This process's share of the device's free memory, if the node's other ranks want as much."""
    ranks = launchers.launch().local_size
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // -(ranks // -torch.cuda.device_count())
    return cores.free_memory() // ranks


class _Slab(NamedTuple):
    """The images that one job adds."""

    memory: Array
    names: list[int]


class MemoryCache:
    """Jobs are painted in their order, so an image serves the jobs after its own as soon as that one is listed.

    Only a delivered job is known to have painted what it listed, so the slabs of the others can be taken back.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.bytes = limit, 0
        self._places: dict[int, int] = {}
        self._slabs: list[_Slab] = []
        self.delivered = 0  # a `mark`

    @property
    def mark(self) -> int:
        return len(self._slabs)

    def undo(self, mark: int) -> None:
        while len(self._slabs) > mark:
            memory, names = self._slabs.pop()
            self.bytes -= len(memory)
            for name in names:
                del self._places[name]

    def find(self, names: Integers) -> Integers:
        """Where each image lies, or 0."""
        return np.fromiter(map(self._places.get, names.tolist(), itertools.repeat(0)), np.int64, len(names))

    def reserve(self, names: Integers, sizes: Integers, allocate: Callable[[int], Array]) -> Integers:
        """Where to put each of these missing images. 0 stands for a repeat, and for one that has no room."""
        places, room = np.zeros(len(names), np.int64), self.limit - self.bytes
        if len(rows := where(sizes <= room)):
            rows = rows[columns.distinct(names[rows])[0]]
            rows = rows[sizes[rows].cumsum() <= room]
            bounds = columns.bounds_of(sizes[rows])
            slab = _Slab(allocate(int(bounds[-1])), names[rows].tolist())
            places[rows] = address_of(slab.memory) + bounds[:-1]
            self._slabs.append(slab)
            self._places.update(zip(slab.names, places[rows].tolist(), strict=True))
            self.bytes += len(slab.memory)
        return places
