"""What the pixel code needs from the CPU or a GPU."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec

import numpy as np

from gses_stream.kernels.language import Array, Kernel

Parameters = ParamSpec("Parameters")
Launch = Callable[[int, tuple[Any, ...]], None]  # takes the row count and the kernel's arguments
_building = threading.Lock()


class Device(ABC):
    xp: Any  # numpy or cupy
    is_gpu: bool

    def __init__(self) -> None:
        self._tables: dict[Hashable, Array] = {}
        self._launches: dict[Kernel[...], Launch] = {}

    def run(self, kernel: Kernel[Parameters], row_count: int, *args: Parameters.args, **_: Parameters.kwargs) -> None:
        """Launch a kernel that loops over `rows(row_count)`."""
        kernel.check(args)
        if kernel not in self._launches:
            with _building:
                if kernel not in self._launches:
                    self._launches[kernel] = self._prepare(kernel)
        self._launches[kernel](row_count, args)

    def scratch(self, row_count: int, length: int, dtype: type = np.float32) -> Array:
        """Room for `length` values for each worker of a kernel."""
        return self.xp.empty(self._workers(row_count) * length, dtype)

    def table(self, build: Callable[..., Array], *args: Hashable) -> Array:
        """`build(*args)`, kept on this device for good: it must not depend on an image's size."""
        name = (build, args)
        if name not in self._tables:
            table = self.xp.asarray(np.ascontiguousarray(build(*args)))
            self.finish()  # another stream may be the next to read it
            self._tables.setdefault(name, table)
        return self._tables[name]

    @abstractmethod
    def finish(self) -> None:
        """Wait for the work queued so far."""

    @abstractmethod
    def _workers(self, row_count: int) -> int: ...

    @abstractmethod
    def _prepare(self, kernel: Kernel[...]) -> Launch: ...
