"""Memory that the kernels write and that torch then owns, with no copy between them."""

import contextlib
import functools
import math
import mmap
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray

from gses_stream.augment.output import Writer
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array

_HUGE_PAGE = 2**21
_HEADROOM = 1.25  # for batches that vary in size; pages that are never touched cost nothing


def _fresh(size: int) -> NDArray[np.uint8]:
    """Large ones come straight from the system. Freed through malloc, each thread's heap would keep some for good."""
    if size < _HUGE_PAGE:
        return np.empty(size, np.uint8)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a system may have no huge pages, which are much cheaper to touch
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def _give_back(spares: "weakref.ref[deque[NDArray[np.uint8]]]", buffer: NDArray[np.uint8]) -> None:
    if (kept := spares()) is not None:
        kept.append(buffer)


class Spares:
    """Host memory that torch is done with. The system takes longer to clear fresh pages than we to paint them."""

    def __init__(self, most: int) -> None:
        # Its steps are atomic, so it needs no lock, which the garbage collector could deadlock on.
        self._buffers: deque[NDArray[np.uint8]] = deque(maxlen=most)

    def _buffer(self, size: int) -> NDArray[np.uint8]:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._buffers)):
                if size <= len(spare := self._buffers.popleft()) <= 2 * size:
                    return spare
                self._buffers.append(spare)
        return _fresh(round(size * _HEADROOM))

    def take(self, count: int, dtype: type) -> tuple[torch.Tensor, Array]:
        """The memory comes back once the tensor and all of its views are gone."""
        buffer = self._buffer(size := count * np.dtype(dtype).itemsize)
        values: Array = buffer[:size].view(dtype)
        weakref.finalize(values, _give_back, weakref.ref(self._buffers), buffer)  # the tensor's storage holds `values`
        return torch.from_numpy(values), values


@functools.cache
def _allocation_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def on_gpu(device: Device, target: torch.device, count: int, dtype: type) -> tuple[torch.Tensor, Array]:
    # Memory from the trainer's stream could still be in use by its queued work.
    with torch.cuda.stream(_allocation_stream(target)):
        tensor = torch.empty(count, dtype=getattr(torch, dtype.__name__), device=target)
        return tensor, device.xp.from_dlpack(tensor)


def zeros(device: Device, target: torch.device, shape: tuple[int, ...]) -> tuple[torch.Tensor, Array]:
    """Bytes of which few will be written, as a tensor and as the device's kind of array."""
    if not device.is_gpu:
        values: Array = np.zeros(shape, np.uint8)  # the system clears a page when it is first touched
        return torch.from_numpy(values), values
    count = math.prod(shape)
    tensor, values = on_gpu(device, target, max(count, 1), np.uint8)
    values.fill(0)
    return tensor[:count].view(shape), values[:count].reshape(shape)


def as_images(values: torch.Tensor, shape: tuple[int, ...], writer: Writer) -> torch.Tensor:
    """What `writer` wrote, as a tensor of the shape [..., 3, height, width]."""
    values = values.view(getattr(torch, writer.dtype))
    return values.view(*shape[:-3], *shape[-2:], 3).movedim(-1, -3) if writer.channels_last else values.view(shape)


def hand_over(tensor: torch.Tensor) -> torch.Tensor:
    """Keep an allocated tensor's memory from reuse until the caller's stream is done with it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor


def send(values: NDArray[np.generic], target: torch.device) -> torch.Tensor:
    """Labels as a tensor on `target`, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor if target.type == "cpu" else tensor.pin_memory().to(target, non_blocking=True)
