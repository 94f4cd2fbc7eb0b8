"""Resizes with a triangle filter that widens when shrinking, as Pillow's and torchvision's antialiased resizes do."""

import math
from typing import NamedTuple

import numpy as np

from gses_stream.frames import Window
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
    worker,
)
from gses_stream.kernels.pixels import clear, nearest_level


class Resizing(NamedTuple):
    """`source` is resized to `height` x `width`, and only `kept` of the result is computed."""

    source: Window
    height: int
    width: int
    kept: Window


@helper
def _first_tap(centre: float, radius: float) -> int:
    return max(i32(centre - radius + f32(0.5)), 0)


@helper
def _weight(tap: int, centre: float, radius: float, length: int) -> float:
    return max(f32(1) - abs(f32(tap) + f32(0.5) - centre) / radius, f32(0)) if tap < length else f32(0)


@helper
def _scratch_length(source_width: int, width: int, column_taps: int) -> int:
    return 3 * (source_width + column_taps) + width * (column_taps + 1)


@Kernel
def resize_smoothly(
    out: Bytes,
    image: Bytes,
    start: int,
    stride: int,
    source_height: int,
    source_width: int,
    row_scale: float,
    column_scale: float,
    row_taps: int,
    column_taps: int,
    top: int,
    left: int,
    height: int,
    width: int,
    scratch: Floats,
) -> None:
    row = at(scratch, worker() * _scratch_length(source_width, width, column_taps))
    columns = at(row, 3 * (source_width + column_taps))  # for each: its first tap, and then its weights
    row_radius = max(row_scale, f32(1))
    column_radius = max(column_scale, f32(1))
    for x in lanes(width):
        column = at(columns, x * (column_taps + 1))
        middle = (f32(left + x) + f32(0.5)) * column_scale
        leftmost = _first_tap(middle, column_radius)
        column[0] = f32(leftmost)
        weights = f32(0)
        for tap in range(column_taps):
            weights = weights + _weight(leftmost + tap, middle, column_radius, source_width)
        for tap in range(column_taps):
            column[1 + tap] = _weight(leftmost + tap, middle, column_radius, source_width) / weights
    for y in rows(height):
        centre = (f32(top + y) + f32(0.5)) * row_scale
        first = _first_tap(centre, row_radius)
        total = f32(0)
        barrier()
        clear(row, 3 * (source_width + column_taps))
        for source_y in range(first, min(first + row_taps, source_height)):
            weight = _weight(source_y, centre, row_radius, source_height)
            source = at(image, start + source_y * stride)
            total = total + weight
            for j in lanes(3 * source_width):
                row[j] = row[j] + weight * f32(source[j])
        barrier()
        share = f32(1) / total
        for x in lanes(width):
            column = at(columns, x * (column_taps + 1))
            values = at(row, 3 * i32(column[0]))
            red = f32(0)
            green = f32(0)
            blue = f32(0)
            for tap in range(column_taps):
                red = red + column[1 + tap] * values[3 * tap]
                green = green + column[1 + tap] * values[3 * tap + 1]
                blue = blue + column[1 + tap] * values[3 * tap + 2]
            pixel = at(out, 3 * (y * width + x))
            pixel[0] = nearest_level(red * share)
            pixel[1] = nearest_level(green * share)
            pixel[2] = nearest_level(blue * share)


def resize(device: Device, image: Array, resizing: Resizing) -> Array:
    """A new image from a contiguous uint8 HWC one."""
    source, height, width, kept = resizing
    scales = source.height / height, source.width / width
    row_taps, column_taps = (math.ceil(2 * max(scale, 1)) for scale in scales)
    out = device.xp.empty((kept.height, kept.width, 3), np.uint8)
    scratch = device.scratch(kept.height, _scratch_length(source.width, kept.width, column_taps))
    stride = 3 * image.shape[1]
    start = source.top * stride + 3 * source.left
    arguments = (out, image, start, stride, *source[2:], *scales, row_taps, column_taps, *kept, scratch)
    device.run(resize_smoothly, kept.height, *arguments)
    return out
