"""Spreads a batch's samples over the device that a Python operator runs on."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gses_stream.augment.arrays import gpu_device
from gses_stream.kernels.cpu import CPU

_Result = TypeVar("_Result")


class Workers:
    """DALI calls a Python operator serially. So the CPU needs threads of ours, while a GPU only queues launches."""

    def __init__(self, gpu_index: int | None, threads: int) -> None:
        self.device = CPU if gpu_index is None else gpu_device(gpu_index)
        self._pool = ThreadPoolExecutor(threads, "gses-stream-pixels")

    def map(self, work: Callable[[int], _Result], places: Iterable[int]) -> list[_Result]:
        if self.device.is_gpu:
            return [work(place) for place in places]
        futures = [self._pool.submit(work, place) for place in places]
        for future in futures:
            future.exception()  # DALI frees the inputs on return, so even a failure waits for the others
        return [future.result() for future in futures]

    def close(self) -> None:
        self._pool.shutdown()
