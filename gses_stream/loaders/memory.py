"""Memory that the kernels write and that torch then owns, with no copy between them."""

import functools
import math

import numpy as np
import torch
from numpy.typing import NDArray

from gses_stream.augment.output import Writer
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


def zeros(device: Device, target: torch.device, shape: tuple[int, ...]) -> tuple[torch.Tensor, Array]:
    """Like `allocate`, for bytes of which few will be written."""
    if not device.is_gpu:
        values: Array = np.zeros(shape, np.uint8)  # the system clears a page when it is first touched
        return torch.from_numpy(values), values
    count = math.prod(shape)
    tensor, values = allocate(device, target, max(count, 1), np.uint8)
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
