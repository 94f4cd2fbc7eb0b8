"""Scales rows and columns with a triangle filter.

To antialias, the filter widens when shrinking, as in Pillow and torchvision. Otherwise it is plain bilinear.
"""

import numpy as np
from numpy.typing import NDArray

from gses_stream.kernels.language import (
    Fixed,
    Floats,
    FloatScratch,
    Ints,
    IntScratch,
    Kernel,
    Levels,
    at,
    barrier,
    f32,
    helper,
    i32,
    lanes,
    rows,
)
from gses_stream.kernels.launches import Launches
from gses_stream.kernels.pixels import as_value, clear, lerp
from gses_stream.render.images import Images
from gses_stream.render.regions import PEAKS, Regions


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
def _filter_down(
    row: Floats, image: Levels, stride: int, height: int, count: int, centre: float, radius: float, taps: int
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


@helper
def _split_row(reds: Levels, plane: int, width: int, pixels: Levels, step: int, divisor: int) -> None:
    greens = at(reds, plane)
    blues = at(greens, plane)
    for x in lanes(width):
        red = pixels[step * x]
        green = pixels[step * x + 1]
        blue = pixels[step * x + 2]
        reds[x] = as_value(reds, red, divisor)
        greens[x] = as_value(reds, green, divisor)
        blues[x] = as_value(reds, blue, divisor)


@Kernel
def resample_window(
    canvas: Levels,
    plane: int,
    stride: int,
    height: int,
    width: int,
    image: Levels,
    source_stride: int,
    is_copy: int,
    source_width: int,
    source_height: int,
    first_column: float,
    first_row: float,
    column_step: float,
    row_step: float,
    column_radius: float,
    row_radius: float,
    column_taps: int,
    row_taps: int,
    row: FloatScratch,
    firsts: IntScratch,
    divisor: Fixed,
) -> None:
    weights = at(row, 3 * (source_width + column_taps))
    planes = at(weights, width * column_taps)
    clear(at(row, 3 * source_width), 3 * column_taps)
    for x in lanes(0 if is_copy else width):
        middle = _centre(x, first_column, column_step, source_width)
        leftmost = _first_tap(middle, column_radius)
        total = _total_weight(middle, column_radius, column_taps, source_width)
        firsts[x] = 3 * leftmost
        for tap in range(column_taps):
            weights[column_taps * x + tap] = _weight(leftmost + tap, middle, column_radius, source_width) / total
    for y in rows(height):
        centre = _centre(y, first_row, row_step, source_height)
        if is_copy:
            pixels = at(image, i32(centre) * source_stride + 3 * i32(first_column))
            if column_step > f32(0):  # with a constant step the CPU's loop vectorises
                _split_row(at(canvas, y * stride), plane, width, pixels, 3, divisor)
            else:
                _split_row(at(canvas, y * stride), plane, width, pixels, -3, divisor)
            continue
        barrier()
        _filter_down(row, image, source_stride, source_height, 3 * source_width, centre, row_radius, row_taps)
        barrier()
        _filter_across(planes, width, row, firsts, weights, column_taps)
        for channel in range(3):
            out = at(canvas, channel * plane + y * stride)
            values = at(planes, channel * width)
            for x in lanes(width):
                out[x] = as_value(out, i32(values[x] + f32(0.5)), divisor)


def resample(launches: Launches, regions: Regions, images: Images, antialiased: NDArray[np.bool_]) -> None:
    """Paint whole windows through maps that keep rows as rows. Each pair of values here is across, then down."""
    lengths, counts = np.array([images.width, images.height]), np.array([regions.width, regions.height])
    step = 1 / regions.maps.reshape(6, -1)[::4]
    first = (np.array([regions.left, regions.top]) + 0.5 - regions.maps[:, 2]) * step
    last, size = first + step * (counts - 1), np.abs(step)
    radius = np.maximum(size * antialiased, 1)
    begin = np.minimum(np.maximum(np.minimum(first, last) - radius, 0).astype(np.int64), lengths - 1)
    end = np.maximum(np.minimum(np.ceil(np.maximum(first, last) + radius).astype(np.int64), lengths), begin + 1)
    read, taps = end - begin, np.ceil(2 * radius - 1e-9).astype(np.int64)
    is_copy = np.logical_and(*(np.abs(size - 1) + np.abs(first % 1 - 0.5) < 1e-9))
    corner = images.address + np.dtype(images.levels).itemsize * (begin[1] * images.stride + 3 * begin[0])
    scratch = 3 * (read[0] + taps[0]) + regions.width * (taps[0] + 3), regions.width
    divisor = PEAKS[images.levels] // PEAKS[regions.dtype]
    kernel = resample_window.variant(images.levels, canvas=regions.dtype, divisor=divisor)
    window = regions.canvas, regions.plane, regions.stride, regions.height, regions.width
    source = corner, images.stride, is_copy, *read, *(first - begin), *step, *radius, *taps
    launches.add(kernel, regions.chain, *window, *source, *scratch)
