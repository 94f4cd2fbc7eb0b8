"""Brings a user's NumPy, CuPy or torch image to the kernels, and back as the same kind."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from gses_stream import limits
from gses_stream.errors import OptionError, require
from gses_stream.kernels.cpu import CPU
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array

RgbStep = Callable[[Device, Array], Array]


def require_cupy() -> None:
    require("cupy", "Pixels on a GPU are processed with CuPy")


@functools.cache
def gpu_device(index: int) -> Device:
    """The kernels and tables of one GPU. Use it while that GPU is CuPy's current device."""
    require_cupy()
    from gses_stream.kernels.gpu import Gpu

    return Gpu()


def device_of(image: Array) -> Device:
    return CPU if isinstance(image, np.ndarray) else gpu_device(image.device.id)


def _is_a(image: Any, module: str, name: str) -> bool:
    """Test for a library's array type without importing the library."""
    return module in sys.modules and isinstance(image, getattr(sys.modules[module], name))


def apply_to_array(step: RgbStep, image: Any) -> Any:
    if isinstance(image, np.ndarray):
        return apply_on(CPU, step, image)
    if _is_a(image, "cupy", "ndarray"):
        with image.device:
            return apply_on(device_of(image), step, image)
    if _is_a(image, "torch", "Tensor"):
        return _apply_to_tensor(step, image)
    raise OptionError(f"the image must be a NumPy, CuPy or torch array, not {type(image).__name__}")


def _apply_to_tensor(step: RgbStep, image: Any) -> Any:
    import torch
    from torch.utils.dlpack import from_dlpack

    check_array(np.uint8 if image.dtype == torch.uint8 else image.dtype, tuple(image.shape))
    if not image.is_cuda:
        return torch.from_numpy(apply_on(CPU, step, image.numpy()))
    device = gpu_device(image.device.index)
    cupy = device.xp
    # On torch's own stream, the kernels and the reuse of their memory are ordered with the caller's work.
    handle = torch.cuda.current_stream(image.device).cuda_stream
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    with cupy.cuda.Device(image.device.index), cupy.cuda.Stream.from_external(stream):
        # The copy is torch's own memory, which the caller's `record_stream` can protect.
        return from_dlpack(apply_on(device, step, cupy.from_dlpack(image))).clone()


def check_array(dtype: Any, shape: tuple[int, ...]) -> None:
    if dtype != np.uint8:
        raise OptionError(f"the image must be uint8, not {dtype}")
    if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)) or 0 in shape:
        raise OptionError(f"the image must have the shape (height, width), or that with 1 or 3 channels, not {shape}")
    if not limits.image_fits(*shape[:2]):
        raise OptionError(f"the image has the shape {shape}; the limit is {limits.IMAGE_LIMIT}")


def apply_on(device: Device, step: RgbStep, image: Array) -> Array:
    """Run `step` on an RGB or grey image. A grey one goes through as RGB, and its green channel comes back."""
    check_array(image.dtype, image.shape)
    xp = device.xp
    if image.shape[2:] == (3,):
        return step(device, xp.ascontiguousarray(image))
    as_rgb = xp.ascontiguousarray(xp.broadcast_to(image.reshape(*image.shape[:2], 1), (*image.shape[:2], 3)))
    return xp.ascontiguousarray(step(device, as_rgb)[:, :, 1]).reshape(image.shape)
