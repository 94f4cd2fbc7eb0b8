"""Scales rows and columns with a triangle filter.

To antialias, the filter widens when shrinking, as in Pillow and torchvision. Otherwise it is plain bilinear.
"""

import math
from typing import NamedTuple

import numpy as np

from gses_stream.augment.planar import Map
from gses_stream.frames import Window
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import (
    Array,
    Bytes,
    Floats,
    Ints,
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
from gses_stream.kernels.pixels import clear, lerp


class Resizing(NamedTuple):
    """`source` is resized to `height` x `width`, and only `kept` of the result is computed."""

    source: Window
    height: int
    width: int
    kept: Window


@helper
def _centre(position: int, first: float, step: float, length: int) -> float:
    return min(max(first + f32(position) * step, f32(0)), f32(length))


@helper
def _first_tap(centre: float, radius: float) -> int:
    return max(i32(centre - radius + f32(0.5)), 0)


@helper
def _weight(tap: int, centre: float, radius: float, length: int) -> float:
    offset = f32(tap) + f32(0.5) - centre
    return max(f32(1) - max(offset, -offset) / radius, f32(0)) if tap < length else f32(0)


@helper
def _total_weight(centre: float, radius: float, taps: int, length: int) -> float:
    total = f32(0)
    for tap in range(taps):
        total = total + _weight(_first_tap(centre, radius) + tap, centre, radius, length)
    return total


@helper
def _scratch_length(source_width: int, width: int, column_taps: int) -> int:
    return 3 * (source_width + column_taps) + width * (column_taps + 3)


@helper
def _filter_down(
    row: Floats, image: Bytes, stride: int, height: int, count: int, centre: float, radius: float, taps: int
) -> None:
    """Two of the image's rows at a time."""
    first = _first_tap(centre, radius)
    total = _total_weight(centre, radius, taps, height)
    for y in range(first, min(first + taps, height), 2):
        upper = at(image, y * stride)
        lower = at(image, min(y + 1, height - 1) * stride)
        upper_weight = _weight(y, centre, radius, height) / total
        lower_weight = _weight(y + 1, centre, radius, height) / total
        if y == first:
            for j in lanes(count):
                row[j] = upper_weight * f32(upper[j]) + lower_weight * f32(lower[j])
        else:
            for j in lanes(count):
                row[j] = row[j] + upper_weight * f32(upper[j]) + lower_weight * f32(lower[j])


@helper
def _filter_across(reds: Floats, width: int, row: Floats, firsts: Ints, weights: Floats, taps: int) -> None:
    greens = at(reds, width)
    blues = at(greens, width)
    if taps == 2:
        for x in lanes(width):
            values = at(row, firsts[x])
            weight = weights[2 * x + 1]
            reds[x] = lerp(values[0], values[3], weight)
            greens[x] = lerp(values[1], values[4], weight)
            blues[x] = lerp(values[2], values[5], weight)
    else:
        for x in lanes(width):
            values = at(row, firsts[x])
            red = f32(0)
            green = f32(0)
            blue = f32(0)
            for tap in range(taps):
                weight = weights[taps * x + tap]
                red = red + weight * values[3 * tap]
                green = green + weight * values[3 * tap + 1]
                blue = blue + weight * values[3 * tap + 2]
            reds[x] = red
            greens[x] = green
            blues[x] = blue


@Kernel
def scale_window(
    canvas: Bytes,
    plane: int,
    canvas_width: int,
    corner: int,
    height: int,
    width: int,
    image: Bytes,
    stride: int,
    start: int,
    source_height: int,
    first_row: float,
    row_step: float,
    row_radius: float,
    row_taps: int,
    source_width: int,
    first_column: float,
    column_step: float,
    column_radius: float,
    column_taps: int,
    scratch: Floats,
    indices: Ints,
) -> None:
    row = at(scratch, worker() * _scratch_length(source_width, width, column_taps))
    weights = at(row, 3 * (source_width + column_taps))
    planes = at(weights, width * column_taps)
    firsts = at(indices, worker() * width)
    clear(at(row, 3 * source_width), 3 * column_taps)
    for x in lanes(width):
        middle = _centre(x, first_column, column_step, source_width)
        leftmost = _first_tap(middle, column_radius)
        total = _total_weight(middle, column_radius, column_taps, source_width)
        firsts[x] = 3 * leftmost
        for tap in range(column_taps):
            weights[column_taps * x + tap] = _weight(leftmost + tap, middle, column_radius, source_width) / total
    for y in rows(height):
        centre = _centre(y, first_row, row_step, source_height)
        barrier()
        _filter_down(row, at(image, start), stride, source_height, 3 * source_width, centre, row_radius, row_taps)
        barrier()
        _filter_across(planes, width, row, firsts, weights, column_taps)
        for channel in range(3):
            out = at(canvas, channel * plane + corner + y * canvas_width)
            values = at(planes, channel * width)
            for x in lanes(width):
                out[x] = u8(i32(values[x] + f32(0.5)))


def _axis(
    first: float, step: float, count: int, low: int, length: int, antialias: bool
) -> tuple[int, tuple[int, float, float, float, int]]:
    """Where the pixels that are read begin, and the kernel's arguments from there."""
    radius, last = max(abs(step), 1) if antialias else 1, first + step * (count - 1)
    begin = min(max(math.floor(min(first, last) - radius), low), low + length - 1)
    end = max(min(math.ceil(max(first, last) + radius), low + length), begin + 1)
    return begin, (end - begin, first - begin, step, radius, math.ceil(2 * radius))


def scale(
    device: Device, canvas: Array, window: Window, image: Array, source: Window, move: Map, antialias: bool
) -> None:
    """Fill a window of a [3, height, width] canvas through an upright map, reading only `source` of an HWC image."""
    back = move.sources_of(window)
    top, down = _axis(back.y0, back.yy, window.height, source.top, source.height, antialias)
    left, across = _axis(back.x0, back.xx, window.width, source.left, source.width, antialias)
    scratch = device.scratch(window.height, _scratch_length(across[0], window.width, across[-1]))
    indices = device.scratch(window.height, window.width, np.int32)
    canvas_width, stride = canvas.shape[2], 3 * image.shape[1]
    target = canvas, canvas.size // 3, canvas_width, window.top * canvas_width + window.left, *window[2:]
    arguments = (*target, image, stride, top * stride + 3 * left, *down, *across, scratch, indices)
    device.run(scale_window, window.height, *arguments)


def resize(device: Device, image: Array, resizing: Resizing) -> Array:
    """A new [3, height, width] image, antialiased, from a contiguous uint8 HWC one."""
    source, height, width, kept = resizing
    across, down = width / source.width, height / source.height
    move = Map(across, 0.0, -source.left * across - kept.left, 0.0, down, -source.top * down - kept.top)
    out = device.xp.empty((3, kept.height, kept.width), np.uint8)
    scale(device, out, kept.within(kept), image, source, move, antialias=True)
    return out
