"""Memory that the kernels write and that torch then owns, with no copy between them."""

import functools

import numpy as np
import torch
from numpy.typing import NDArray

from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array


@functools.cache
def _allocation_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def allocate(device: Device, target: torch.device, count: int, dtype: type) -> tuple[torch.Tensor, Array]:
    """A flat tensor, and the same memory as the device's kind of array."""
    if not device.is_gpu:
        values: Array = np.empty(count, dtype)  # NumPy asks for huge pages, which are much cheaper to touch
        return torch.from_numpy(values), values
    # Memory from the trainer's stream could still be in use by its queued work.
    with torch.cuda.stream(_allocation_stream(target)):
        tensor = torch.empty(count, dtype=getattr(torch, dtype.__name__), device=target)
        return tensor, device.xp.from_dlpack(tensor)


def hand_over(tensor: torch.Tensor) -> torch.Tensor:
    """Keep an allocated tensor's memory from reuse until the caller's stream is done with it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor


def send(values: NDArray[np.generic], target: torch.device) -> torch.Tensor:
    """Labels as a tensor on `target`, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor if target.type == "cpu" else tensor.pin_memory().to(target, non_blocking=True)
