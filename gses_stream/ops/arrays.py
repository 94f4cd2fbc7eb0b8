"""Brings a user's NumPy, CuPy or torch images to the kernels, and the result back as the same kind."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gses_stream import limits
from gses_stream.errors import OptionError, require
from gses_stream.kernels.cpu import CPU
from gses_stream.kernels.language import Array
from gses_stream.kernels.launches import Column, Device, Launches
from gses_stream.render.images import Images, image_bytes

Empty = Callable[[Column, Column], Images]  # gives the result's memory, from its height and width
Change = Callable[..., None]  # takes the launches, an `Empty` and the images
Depths = dict[str, type]
EIGHT_BITS: Depths = {"uint8": np.uint8}
ANY_DEPTH: Depths = {"uint8": np.uint8, "uint16": np.uint16}


def require_cupy() -> None:
    require("cupy", "Pixels on a GPU are processed with CuPy")


def _library(image: Any) -> str:
    """Found without importing any."""
    for module, name in (("numpy", "ndarray"), ("cupy", "ndarray"), ("torch", "Tensor")):
        if module in sys.modules and isinstance(image, getattr(sys.modules[module], name)):
            return module
    raise OptionError(f"the image must be a NumPy, CuPy or torch array, not {type(image).__name__}")


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def check_images(images: Sequence[Any], depths: Depths) -> type:
    """Returns their levels' type."""
    for image in images:
        shape = tuple(image.shape)
        if _dtype_name(image.dtype) not in depths:
            raise OptionError(f"the image must be {' or '.join(depths)}, not {image.dtype}")
        if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)) or 0 in shape:
            raise OptionError(
                f"the image must have the shape (height, width), or that with 1 or 3 channels, not {shape}"
            )
        if not limits.image_fits(*shape[:2]):
            raise OptionError(f"the image has the shape {shape}; the limit is {limits.IMAGE_LIMIT}")
        if image is not images[0] and (image.dtype != images[0].dtype or shape[2:] != tuple(images[0].shape[2:])):
            described = " and ".join(f"{each.dtype} {tuple(each.shape)}" for each in images)
            raise OptionError(f"the images must have the same type and channels, not {described}")
    return depths[_dtype_name(images[0].dtype)]


def _as_rgb(launches: Launches, array: Array, levels: type) -> Images:
    """A grey image goes through as RGB."""
    height, width, *channels = array.shape
    steps = array.stride() if hasattr(array, "stride") else [each // array.itemsize for each in array.strides]
    steps, address = (*steps[:2], steps[2] if channels == [3] else 0), launches.existing(array)
    if steps == (3 * width, 3, 1):
        return Images.packed(address, height, width, 0, levels)
    (packed := Images.temporary(launches, height, width, 0, levels)).gather(launches, address, steps)
    return packed


def _apply_on(device: Device, change: Change, levels: type, arrays: Sequence[Array]) -> Array:
    launches, results = Launches(device), []

    def empty(height: int, width: int) -> Images:
        memory = device.allocate(image_bytes(height, width, levels))
        results.append(memory.view(arrays[0].dtype).reshape(height, width, 3))
        return Images.packed(launches.existing(memory), height, width, 0, levels)

    change(launches, empty, *[_as_rgb(launches, each, levels) for each in arrays])
    launches.run()
    (result,), channels = results, tuple(arrays[0].shape[2:])
    if channels == (3,):
        return result
    green = result[:, :, 1].reshape(*result.shape[:2], *channels)
    return green.contiguous() if hasattr(green, "contiguous") else green.copy()


def apply_to_arrays(change: Change, depths: Depths, *images: Any) -> Any:
    """Of grey images, the green channel comes back."""
    library = _library(images[0])
    place = images[0].device
    for image in images[1:]:
        if (_library(image), image.device) != (library, place):
            raise OptionError("the images must be the same kind of array, on the same device")
    levels = check_images(images, depths)
    if library == "numpy":
        return _apply_on(CPU, change, levels, [each if each.flags.aligned else each.copy() for each in images])
    if library == "torch" and place.type != "cuda":
        return sys.modules["torch"].from_numpy(_apply_on(CPU, change, levels, [each.numpy() for each in images]))
    require_cupy()
    if library == "cupy":
        from gses_stream.kernels.gpu import Gpu

        with place:
            return _apply_on(Gpu(place.id), change, levels, images)
    from gses_stream.kernels.torch_gpu import TorchGpu

    with sys.modules["torch"].cuda.device(place):
        return _apply_on(TorchGpu(place.index), change, levels, images)
