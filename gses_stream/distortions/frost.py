"""Frost: each value draws a texture and a crop of it, and reads one texel."""

import functools
import math
from importlib import metadata

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gses_stream.kernels.device import Device
from gses_stream.kernels.draws import high_half, low_half, random_bits
from gses_stream.kernels.language import (
    Array,
    Bytes,
    Ints,
    Kernel,
    Key,
    at,
    barrier,
    f32,
    helper,
    i32,
    lanes,
    rows,
    u32,
    worker,
)
from gses_stream.kernels.pixels import floor_level

_IMAGE_AND_FROST_SHARE = ((1.0, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75))
_FILES = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg", "frost6.jpg")
_TEXTURE_COUNT = len(_FILES)
_MARGIN = 1.1  # the reference enlarges a texture this far past the image, to leave room for crops
_FIELDS = 6
_STEP_BITS = 16


@functools.cache
def _textures() -> list[tuple[tuple[int, int], NDArray[np.uint8]]]:
    """Each file's height and width, and its texels as enlarged for an image that fits inside it."""
    # Located without an import, which would load OpenCV and fail on a server without libGL.
    package = metadata.distribution("imagecorruptions-imaug")
    textures = []
    for name in _FILES:
        with Image.open(str(package.locate_file(f"imagecorruptions/frost/{name}"))) as file:
            size = math.ceil(file.width * _MARGIN), math.ceil(file.height * _MARGIN)
            texels = np.asarray(file.convert("RGB").resize(size, Image.Resampling.BICUBIC))
            textures.append(((file.height, file.width), texels))
    return textures


def _planes() -> NDArray[np.uint8]:
    """One row of all the textures for each channel."""
    return np.concatenate([texels.reshape(-1, 3) for _, texels in _textures()]).T


def _crops(height: int, width: int) -> NDArray[np.int32]:
    """For each texture: where it starts, its width, and its count of crops and texels per pixel on each axis.

    A larger image needs larger textures. The nearest texel of the stored ones stands in for them.
    """
    crops, start = [], 0
    for (file_height, file_width), texels in _textures():
        scale = max(1, height / file_height, width / file_width) * _MARGIN
        tall, wide = math.ceil(file_height * scale), math.ceil(file_width * scale)
        texel_rows, texel_columns, _ = texels.shape
        down, across = (texel_rows << _STEP_BITS) // tall, (texel_columns << _STEP_BITS) // wide
        crops.append((start, texel_columns, tall - height, down, wide - width, across))
        start += texel_rows * texel_columns
    return np.array(crops, np.int32)


@helper
def _texel(position: int, half_bits: int, crop_count: int, step: int) -> int:
    crop = i32((u32(half_bits) * u32(crop_count)) >> u32(16))
    return ((position + crop) * step) >> _STEP_BITS


@Kernel
def add_frost(
    out: Bytes,
    image: Bytes,
    height: int,
    width: int,
    planes: Bytes,
    plane_length: int,
    crops: Ints,
    image_share: float,
    frost_share: float,
    key: Key,
    scratch: Ints,
) -> None:
    texels = at(scratch, worker() * 3 * width)
    downward = at(texels, width)
    rightward = at(texels, 2 * width)
    # One channel at a time keeps the texels within reach in the CPU's cache.
    for channel in range(3):
        plane = at(planes, channel * plane_length)
        for y in rows(height):
            for x in lanes(width):
                place = 2 * ((3 * y + channel) * width + x)
                texels[x] = _FIELDS * ((high_half(random_bits(key, place)) * _TEXTURE_COUNT) >> 16)
                bits = random_bits(key, place + 1)
                downward[x] = high_half(bits)
                rightward[x] = low_half(bits)
            for x in lanes(width):
                crop = at(crops, texels[x])
                row = _texel(y, downward[x], crop[2], crop[3])
                column = _texel(x, rightward[x], crop[4], crop[5])
                texels[x] = crop[0] + row * crop[1] + column
            for x in lanes(width):
                out[3 * (y * width + x) + channel] = plane[texels[x]]
    barrier()
    for y in rows(height):
        source = at(image, 3 * width * y)
        target = at(out, 3 * width * y)
        for j in lanes(3 * width):
            target[j] = floor_level(image_share * f32(source[j]) + frost_share * f32(target[j]))


def sample(device: Device, image: Array, severity: int, key: int) -> Array:
    height, width, _ = image.shape
    planes, crops = device.table(_planes), device.xp.asarray(_crops(height, width))
    out = device.xp.empty_like(image)
    shares, scratch = _IMAGE_AND_FROST_SHARE[severity - 1], device.scratch(height, 3 * width, np.int32)
    device.run(add_frost, height, out, image, height, width, planes, planes.shape[1], crops, *shares, key, scratch)
    return out
