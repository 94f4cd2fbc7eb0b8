"""What the pixel code needs from the CPU or a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec

import numpy as np

from gses_stream.kernels.language import Array, Kernel

Parameters = ParamSpec("Parameters")


class Device(ABC):
    xp: Any  # numpy or cupy
    is_gpu: bool

    def __init__(self) -> None:
        self._tables: dict[Hashable, Array] = {}

    def run(self, kernel: Kernel[Parameters], row_count: int, *args: Parameters.args, **_: Parameters.kwargs) -> None:
        """Launch a kernel that loops over `rows(row_count)`."""
        kernel.check(args)
        self._launch(kernel, row_count, args)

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
    def _launch(self, kernel: Kernel[...], row_count: int, args: tuple[Any, ...]) -> None: ...
