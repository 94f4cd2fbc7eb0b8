"""The plain letterbox. One kernel resizes, mirrors, pads, transposes and converts."""

from typing import NamedTuple

import numpy as np

from gses_stream.kernels.device import Device
from gses_stream.kernels.language import (
    Array,
    Bytes,
    Floats,
    Kernel,
    at,
    barrier,
    f32,
    helper,
    i32,
    lanes,
    rows,
    u8,
    worker,
)
from gses_stream.kernels.pixels import read_between_columns, read_between_rows

PADDING_LEVEL = 114  # the grey that YOLO models are trained with


class Placement(NamedTuple):
    """An image is resized to `height` x `width`, perhaps mirrored, and put at (`top`, `left`)."""

    source_height: int
    source_width: int
    height: int
    width: int
    top: int
    left: int
    canvas_height: int
    canvas_width: int
    mirrored: bool


def letterbox(height: int, width: int, size: int, mirrored: bool) -> Placement:
    longer = max(height, width)
    tall, wide = round(height * size / longer) or 1, round(width * size / longer) or 1
    return Placement(height, width, tall, wide, (size - tall) // 2, (size - wide) // 2, size, size, mirrored)


@helper
def _source_position(position: int, scale: float, length: int) -> float:
    """Pixel centres map to pixel centres, as in OpenCV's and torch's bilinear resize."""
    return min(max((f32(position) + f32(0.5)) * scale - f32(0.5), f32(0)), f32(length - 1))


@helper
def _scratch_length(source_width: int, width: int) -> int:
    return width + 3 * (width + source_width + 1)


@helper
def _resize_row(
    planes: Floats,
    columns: Floats,
    image: Bytes,
    y: int,
    source_height: int,
    source_width: int,
    height: int,
    width: int,
) -> None:
    """Write one row of the resized image as three planes. Scratch follows them."""
    greens = at(planes, width)
    blues = at(planes, 2 * width)
    barrier()
    if height == source_height and width == source_width:
        source = at(image, 3 * width * y)
        for x in lanes(width):
            planes[x] = f32(source[3 * x])
            greens[x] = f32(source[3 * x + 1])
            blues[x] = f32(source[3 * x + 2])
    else:
        row = at(planes, 3 * width)
        source_y = _source_position(y, f32(source_height) / f32(height), source_height)
        read_between_rows(row, image, source_height, source_width, source_y)
        for x in lanes(width):
            column = columns[x]
            planes[x] = read_between_columns(row, column, 0)
            greens[x] = read_between_columns(row, column, 1)
            blues[x] = read_between_columns(row, column, 2)
    barrier()


@helper
def _store(
    levels: Bytes, shares: Floats, as_shares: int, start: int, values: Floats, count: int, mirrored: int
) -> None:
    for x in lanes(count):
        level = i32((values[count - 1 - x] if mirrored else values[x]) + f32(0.5))
        if as_shares:
            shares[start + x] = f32(level) / f32(255)
        else:
            levels[start + x] = u8(level)


@helper
def _pad(levels: Bytes, shares: Floats, as_shares: int, start: int, count: int) -> None:
    for x in lanes(count):
        if as_shares:
            shares[start + x] = f32(PADDING_LEVEL) / f32(255)
        else:
            levels[start + x] = u8(PADDING_LEVEL)


@Kernel
def paint_canvas(
    levels: Bytes,
    shares: Floats,
    as_shares: int,
    image: Bytes,
    source_height: int,
    source_width: int,
    height: int,
    width: int,
    top: int,
    left: int,
    canvas_height: int,
    canvas_width: int,
    mirrored: int,
    scratch: Floats,
) -> None:
    """Write the CHW canvas, either as `levels` from 0 to 255 or as `shares` from 0 to 1."""
    columns = at(scratch, worker() * _scratch_length(source_width, width))
    planes = at(columns, width)
    for x in lanes(width):
        columns[x] = _source_position(x, f32(source_width) / f32(width), source_width)
    for y in rows(canvas_height):
        covered = y >= top and y < top + height
        if covered:
            _resize_row(planes, columns, image, y - top, source_height, source_width, height, width)
        for channel in range(3):
            start = (channel * canvas_height + y) * canvas_width
            if covered:
                _pad(levels, shares, as_shares, start, left)
                _store(levels, shares, as_shares, start + left, at(planes, channel * width), width, mirrored)
                _pad(levels, shares, as_shares, start + left + width, canvas_width - left - width)
            else:
                _pad(levels, shares, as_shares, start, canvas_width)


def place(device: Device, image: Array, placement: Placement, canvas: Array) -> None:
    """Fill `canvas`, the flat uint8 or float32 values of a CHW image."""
    as_shares = canvas.dtype == np.float32
    unused = device.table(np.zeros, 1, np.uint8 if as_shares else np.float32)
    levels, shares = (unused, canvas) if as_shares else (canvas, unused)
    scratch = device.scratch(placement.canvas_height, _scratch_length(placement.source_width, placement.width))
    device.run(paint_canvas, placement.canvas_height, levels, shares, as_shares, image, *placement, scratch)
