"""Paints within a convex region of a canvas. A canvas is uint8, with one plane for each channel."""

from typing import NamedTuple, Self

import numpy as np

from gses_stream.augment import planar
from gses_stream.augment.planar import Map, Outline
from gses_stream.frames import Window
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import (
    Array,
    Bytes,
    Floats,
    Ints,
    Kernel,
    at,
    f32,
    helper,
    i32,
    lanes,
    rows,
    u8,
    worker,
)
from gses_stream.kernels.pixels import lerp

Colour = tuple[int, int, int]


@Kernel
def fill_spans(canvas: Bytes, plane: int, spans: Ints, height: int, red: int, green: int, blue: int) -> None:
    for y in rows(height):
        for channel in range(3):
            row = at(canvas, channel * plane + spans[2 * y])
            level = u8(red if channel == 0 else green if channel == 1 else blue)
            for x in lanes(spans[2 * y + 1]):
                row[x] = level


@Kernel
def blend_spans(canvas: Bytes, plane: int, spans: Ints, height: int, other: Bytes, weight: float) -> None:
    for y in rows(height):
        for channel in range(3):
            row = at(canvas, channel * plane + spans[2 * y])
            above = at(other, channel * plane + spans[2 * y])
            for x in lanes(spans[2 * y + 1]):
                row[x] = u8(i32(lerp(f32(row[x]), f32(above[x]), weight) + f32(0.5)))


@Kernel
def pack_pixels(packed: Ints, image: Bytes, height: int, width: int) -> None:
    """So that one read fetches a whole pixel."""
    for y in rows(height):
        out = at(packed, y * width)
        row = at(image, 3 * y * width)
        for x in lanes(width):
            out[x] = i32(row[3 * x]) | i32(row[3 * x + 1]) << 8 | i32(row[3 * x + 2]) << 16


@helper
def _level(pixel: int, shift: int) -> float:
    return f32(i32(pixel >> shift & 255))


@helper
def _store_between(out: Bytes, count: int, shift: int, near: Ints, across: Floats, length: int) -> None:
    """`near` has each position's four neighbours, and `across` its two fractions, in runs of `length`."""
    for x in lanes(count):
        above = lerp(_level(near[x], shift), _level(near[length + x], shift), across[x])
        below = lerp(_level(near[2 * length + x], shift), _level(near[3 * length + x], shift), across[x])
        out[x] = u8(i32(lerp(above, below, across[length + x]) + f32(0.5)))


@Kernel
def warp_spans(
    canvas: Bytes,
    plane: int,
    spans: Ints,
    height: int,
    width: int,
    corner: int,
    canvas_width: int,
    packed: Ints,
    source_height: int,
    source_width: int,
    xx: float,
    xy: float,
    x0: float,
    yx: float,
    yy: float,
    y0: float,
    neighbours: Ints,
    fractions: Floats,
) -> None:
    near = at(neighbours, worker() * 4 * width)
    across = at(fractions, worker() * 2 * width)
    right = min(source_width - 1, 1)
    below = min(source_height - 1, 1)
    for y in rows(height):
        count = spans[2 * y + 1]
        skipped = f32(spans[2 * y] - corner - y * canvas_width)
        first_x = xx * skipped + xy * f32(y) + x0 - f32(0.5)
        first_y = yx * skipped + yy * f32(y) + y0 - f32(0.5)
        for x in lanes(count):
            source_x = min(max(xx * f32(i32(x)) + first_x, f32(0)), f32(source_width - 1))
            source_y = min(max(yx * f32(i32(x)) + first_y, f32(0)), f32(source_height - 1))
            column = i32(min(source_x, f32(source_width - 1 - right)))
            row = i32(min(source_y, f32(source_height - 1 - below)))
            near[x] = i32(row * i32(source_width) + column)
            across[x] = source_x - f32(column)
            across[width + x] = source_y - f32(row)
        for x in lanes(count):  # apart from the arithmetic, which then vectorises
            upper = at(packed, near[x])
            lower = at(upper, below * source_width)
            near[x] = upper[0]
            near[width + x] = upper[right]
            near[2 * width + x] = lower[0]
            near[3 * width + x] = lower[right]
        _store_between(at(canvas, spans[2 * y]), count, 0, near, across, width)
        _store_between(at(canvas, plane + spans[2 * y]), count, 8, near, across, width)
        _store_between(at(canvas, 2 * plane + spans[2 * y]), count, 16, near, across, width)


class Region(NamedTuple):
    device: Device
    canvas: Array  # [3, height, width]
    window: Window
    spans: Array  # for each row of the window: where the region starts within a plane, and its length

    @classmethod
    def of(cls, device: Device, canvas: Array, outline: Outline, window: Window) -> Self:
        spans, stride = planar.row_spans(outline, window), canvas.shape[2]
        spans[:, 1] -= spans[:, 0]
        spans[:, 0] += np.arange(window.top, window.top + window.height, dtype=np.int32) * stride + window.left
        return cls(device, canvas, window, device.xp.asarray(spans))

    def run(self, kernel: Kernel[...], *arguments: object) -> None:
        height = self.window.height
        self.device.run(kernel, height, self.canvas, self.canvas.size // 3, self.spans, height, *arguments)

    def fill(self, colour: Colour) -> None:
        self.run(fill_spans, *colour)

    def blend(self, other: Array, weight: float) -> None:
        self.run(blend_spans, other, weight)

    def warp(self, image: Array, move: Map) -> None:
        """Bilinear, from a contiguous HWC image."""
        device, window, stride, (height, width, _) = self.device, self.window, self.canvas.shape[2], image.shape
        packed = device.xp.empty(height * width, np.int32)
        device.run(pack_pixels, height, packed, image, height, width)
        room = (
            device.scratch(window.height, 4 * window.width, np.int32),
            device.scratch(window.height, 2 * window.width),
        )
        target = window.width, window.top * stride + window.left, stride
        self.run(warp_spans, *target, packed, height, width, *move.sources_of(window), *room)
