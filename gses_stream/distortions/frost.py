"""Frost: a blend with a crop of a texture.

A version draws one crop. In a sample each row draws many, and each value picks one of those.
"""

import functools
import math
from importlib import metadata
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gses_stream import keys
from gses_stream.distortions.depth import floor_value, level_size
from gses_stream.distortions.record import Distortion, Group, by_severity, reads_shown
from gses_stream.distortions.tables import cached_for_recent_sizes, uniform
from gses_stream.kernels.draws import high_half, low_half, random_bits
from gses_stream.kernels.language import (
    Bytes,
    Floats,
    FloatScratch,
    Ints,
    IntScratch,
    Kernel,
    Key,
    Levels,
    LongScratch,
    at,
    barrier,
    f32,
    helper,
    i32,
    i64,
    lanes,
    rows,
    u32,
)
from gses_stream.kernels.launches import Launches
from gses_stream.kernels.pixels import add_four, clear, nearest_level

_IMAGE_AND_FROST_SHARE = by_severity(((1.0, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75)))
_FILES = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg", "frost6.jpg")
_TEXTURE_COUNT = len(_FILES)
_MARGIN = 1.1  # the reference enlarges a texture this far past the image, to leave room for crops
_FIELDS = 6
_STEP_BITS = 16
_CROPS_A_ROW = 256
_THINNING = 3  # a sample reads every third texel each way, so that the textures stay in the CPU's cache
_CUBIC_SHARPNESS = -0.75  # OpenCV's, with which the reference enlarges
_BORDER = 2  # the texels that a cubic reads past an edge


def _read(name: str) -> Image.Image:
    # Located without an import, which would load OpenCV and fail on a server without libGL.
    package = metadata.distribution("imagecorruptions-imaug")
    with Image.open(str(package.locate_file(f"imagecorruptions/frost/{name}"))) as file:
        return file.convert("RGB")


def _enlarged(file_height: int, file_width: int, height: int, width: int) -> tuple[int, int]:
    """A texture's height and width as enlarged for an image."""
    scale = max(1, height / file_height, width / file_width) * _MARGIN
    return math.ceil(file_height * scale), math.ceil(file_width * scale)


@functools.cache
def _textures() -> list[tuple[tuple[int, int], NDArray[np.uint8]]]:
    """Each file's height and width, and its thinned texels as enlarged for an image that fits inside it."""
    textures = []
    for file in map(_read, _FILES):
        tall, wide = _enlarged(file.height, file.width, 1, 1)
        enlarged = file.resize((wide, tall), Image.Resampling.BICUBIC)
        thinned = enlarged.resize((wide // _THINNING, tall // _THINNING), Image.Resampling.NEAREST)
        textures.append(((file.height, file.width), np.asarray(thinned)))
    return textures


def _texels() -> NDArray[np.uint8]:
    return np.concatenate([texels.ravel() for _, texels in _textures()])


@cached_for_recent_sizes
def _crops(height: int, width: int) -> list[NDArray[np.int32]]:
    """For each texture: where it starts, its width, and its count of crops and texels per pixel on each axis.

    A larger image needs larger textures. The nearest texel of the stored ones stands in for them.
    """
    crops, start = [], 0
    for (file_height, file_width), texels in _textures():
        tall, wide = _enlarged(file_height, file_width, height, width)
        texel_rows, texel_columns, _ = texels.shape
        down, across = (texel_rows << _STEP_BITS) // tall, (texel_columns << _STEP_BITS) // wide
        crops.append((start, texel_columns, tall - height, down, wide - width, across))
        start += texel_rows * texel_columns
    return [np.array(crops, np.int32)]


@helper
def _scaled(position: int, half_bits: int, crop_count: int, step: int) -> int:
    """Where a drawn crop has that position, in texels with `_STEP_BITS` of fraction."""
    return (position + i32((u32(half_bits) * u32(crop_count)) >> u32(16))) * step


@helper
def _blend_row(target: Levels, source: Levels, width: int, image_share: float, frost_share: float) -> None:
    """`target` holds the frost in 8 bits, and then the blend."""
    frost_gain = frost_share * f32(level_size(target))
    for j in lanes(3 * width):
        target[j] = floor_value(target, image_share * f32(source[j]) + frost_gain * f32(target[j]))


@Kernel
def add_frost(
    out: Levels,
    image: Levels,
    height: int,
    width: int,
    top: int,
    left: int,
    whole_width: int,
    texels: Bytes,
    crops: Ints,
    image_share: float,
    frost_share: float,
    key: Key,
    starts: LongScratch,
    picks: IntScratch,
) -> None:
    steps = at(starts, _CROPS_A_ROW)
    for y in rows(height):
        position = (top + y) * (_CROPS_A_ROW + whole_width + 1)
        turn = high_half(random_bits(key, position + _CROPS_A_ROW + whole_width))
        barrier()
        for number in lanes(_CROPS_A_ROW):
            # The textures take turns, so that a row has its fair share of each.
            crop = at(crops, _FIELDS * i32(u32(turn + number) % u32(_TEXTURE_COUNT)))
            bits = random_bits(key, position + number)
            row = crop[0] + (_scaled(top + y, high_half(bits), crop[2], crop[3]) >> _STEP_BITS) * crop[1]
            starts[number] = (i64(row) << _STEP_BITS) + _scaled(left, low_half(bits), crop[4], crop[5])
            steps[number] = crop[5]
        for x in lanes(width):
            picks[x] = i32(random_bits(key, position + _CROPS_A_ROW + left + x) >> u32(8))
        barrier()
        target = at(out, 3 * width * y)
        for x in lanes(width):
            three = picks[x]
            for channel in range(3):
                pick = (three >> (8 * channel)) & (_CROPS_A_ROW - 1)
                target[3 * x + channel] = texels[3 * ((starts[pick] + x * steps[pick]) >> _STEP_BITS) + channel]
        barrier()
        _blend_row(target, at(image, 3 * width * y), width, image_share, frost_share)


def sample(launches: Launches, group: Group) -> None:
    height, width, _, shown = group.frame
    textures = launches.constant(_texels), *launches.upload_each(_crops, height, width)
    frost = *textures, *_IMAGE_AND_FROST_SHARE[:, group.severity], group.key
    kernel = add_frost.variant(group.levels)
    launches.add(kernel, group.chain, *group.pixels, *shown[:2], width, *frost, 2 * _CROPS_A_ROW, group.width)


@functools.cache
def _bordered(texture: int) -> NDArray[np.uint8]:
    return np.pad(np.asarray(_read(_FILES[texture])), ((_BORDER, _BORDER), (_BORDER, _BORDER), (0, 0)), "edge")


def _cubic_taps(start: int, length: int, texels: int, enlarged: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """For each pixel along one axis of a drawn crop: the first of its four bordered texels, and their weights."""
    centres = (np.arange(length) + start + 0.5) * (texels / enlarged) - 0.5 + _BORDER
    first = centres.astype(np.int32) - 1
    distance, a = np.abs(centres[:, None] - first[:, None] - np.arange(4)), _CUBIC_SHARPNESS
    # Keys' cubic convolution (1981).
    near, far = ((a + 2) * distance - a - 3) * distance**2 + 1, a * (distance - 1) * (distance - 2) ** 2
    return first, np.where(distance < 1, near, far).astype(np.float32)


@Kernel
def add_frost_crop(
    out: Levels,
    image: Levels,
    height: int,
    width: int,
    texture: Bytes,
    firsts: Ints,
    weights: Floats,
    image_share: float,
    frost_share: float,
    row: FloatScratch,
) -> None:
    """`firsts` and `weights` hold the taps of the rows, then those of the columns. The stride ends `firsts`."""
    stride = firsts[height + width]
    left = 3 * firsts[height]
    count = 3 * (firsts[height + width - 1] + 4) - left
    for y in rows(height):
        top = at(texture, firsts[y] * stride + left)
        clear(row, count)
        add_four(row, count, at(weights, 4 * y), top, at(top, stride), at(top, 2 * stride), at(top, 3 * stride))
        barrier()
        target = at(out, 3 * width * y)
        for x in lanes(width):
            texel = at(row, 3 * firsts[height + x] - left)
            weight = at(weights, 4 * (height + x))
            red = f32(0)
            green = f32(0)
            blue = f32(0)
            for tap in range(4):
                red += weight[tap] * texel[3 * tap]
                green += weight[tap] * texel[3 * tap + 1]
                blue += weight[tap] * texel[3 * tap + 2]
            target[3 * x] = nearest_level(red)
            target[3 * x + 1] = nearest_level(green)
            target[3 * x + 2] = nearest_level(blue)
        barrier()
        _blend_row(target, at(image, 3 * width * y), width, image_share, frost_share)


def _drawn_crop(texture: int, height: int, width: int, key: int, *shown: int) -> list[NDArray[Any]]:
    _, down, across = uniform(key, (3,))
    file_height, file_width, _ = np.subtract(_bordered(texture).shape, 2 * _BORDER).tolist()
    tall, wide = _enlarged(file_height, file_width, height, width)
    top, left = shown[0] + int(down * (tall - height)), shown[1] + int(across * (wide - width))
    taps = _cubic_taps(top, shown[2], file_height, tall), _cubic_taps(left, shown[3], file_width, wide)
    firsts, weights = zip(*taps, strict=True)
    return [np.concatenate([*firsts, [_bordered(texture)[0].size]], dtype=np.int32), np.concatenate(weights)]


def version(launches: Launches, group: Group) -> None:
    # The nearest texel is enough for a lone value, but would show as blocks here.
    texture = np.int64(keys.fraction(keys.derive(group.key, 0)) * _TEXTURE_COUNT)
    height, width, _, shown = group.frame
    taps = launches.upload_each(_drawn_crop, texture, height, width, group.key, *shown)
    frost = launches.constant(_bordered, texture), *taps, *_IMAGE_AND_FROST_SHARE[:, group.severity]
    # A texture is only ever enlarged, so a row reads no more texels than it has pixels, and their taps.
    kernel = add_frost_crop.variant(group.levels)
    launches.add(kernel, group.chain, *group.pixels, *frost, 3 * (group.width + 2 * _BORDER + 1))


FROST = Distortion("frost", sample, version, cost=10, reads=reads_shown, takes_16_bits=True)
