"""Brings a user's NumPy, CuPy or torch images to the kernels, and the result back as the same kind."""

import functools
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from gses_stream import limits
from gses_stream.errors import OptionError, require
from gses_stream.kernels.cpu import CPU
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array

RgbStep = Callable[..., Array]  # takes the device and the images
Dtypes = tuple[str, ...]
EIGHT_BITS: Dtypes = ("uint8",)
ANY_DEPTH: Dtypes = ("uint8", "uint16")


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


def _library(image: Any) -> str:
    """Found without importing any."""
    for module, name in (("numpy", "ndarray"), ("cupy", "ndarray"), ("torch", "Tensor")):
        if module in sys.modules and isinstance(image, getattr(sys.modules[module], name)):
            return module
    raise OptionError(f"the image must be a NumPy, CuPy or torch array, not {type(image).__name__}")


def apply_to_array(step: RgbStep, *images: Any, dtypes: Dtypes = EIGHT_BITS) -> Any:
    library = _library(images[0])
    if any((_library(image), image.device) != (library, images[0].device) for image in images[1:]):
        raise OptionError("the images must be the same kind of array, on the same device")
    check_images(images, dtypes)
    if library == "numpy":
        return apply_on(CPU, step, *images)
    if library == "cupy":
        with images[0].device:
            return apply_on(device_of(images[0]), step, *images)
    return _apply_to_tensors(step, images)


def _apply_to_tensors(step: RgbStep, images: Sequence[Any]) -> Any:
    import torch
    from torch.utils.dlpack import from_dlpack

    place = images[0].device
    if place.type != "cuda":
        return torch.from_numpy(apply_on(CPU, step, *[image.numpy() for image in images]))
    device = gpu_device(place.index)
    cupy = device.xp
    # On torch's own stream, the kernels and the reuse of their memory are ordered with the caller's work.
    handle = torch.cuda.current_stream(place).cuda_stream
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    with cupy.cuda.Device(place.index), cupy.cuda.Stream.from_external(stream):
        # The copy is torch's own memory, which the caller's `record_stream` can protect.
        return from_dlpack(apply_on(device, step, *map(cupy.from_dlpack, images))).clone()


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def check_images(images: Sequence[Any], dtypes: Dtypes) -> None:
    for image in images:
        shape = tuple(image.shape)
        if _dtype_name(image.dtype) not in dtypes:
            raise OptionError(f"the image must be {' or '.join(dtypes)}, not {image.dtype}")
        if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)) or 0 in shape:
            raise OptionError(
                f"the image must have the shape (height, width), or that with 1 or 3 channels, not {shape}"
            )
        if not limits.image_fits(*shape[:2]):
            raise OptionError(f"the image has the shape {shape}; the limit is {limits.IMAGE_LIMIT}")
        if image.dtype != images[0].dtype or shape[2:] != tuple(images[0].shape[2:]):
            described = " and ".join(f"{each.dtype} {tuple(each.shape)}" for each in images)
            raise OptionError(f"the images must have the same type and channels, not {described}")


def apply_on(device: Device, step: RgbStep, *images: Array) -> Array:
    """Run `step` on checked RGB or grey images. Grey ones go through as RGB, and the green channel comes back."""
    xp, channels = device.xp, images[0].shape[2:]
    if channels == (3,):
        return step(device, *map(xp.ascontiguousarray, images))
    as_rgb = [xp.broadcast_to(image.reshape(*image.shape[:2], 1), (*image.shape[:2], 3)) for image in images]
    result = step(device, *map(xp.ascontiguousarray, as_rgb))
    return xp.ascontiguousarray(result[:, :, 1]).reshape(*result.shape[:2], *channels)
