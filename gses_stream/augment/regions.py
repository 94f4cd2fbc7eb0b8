"""Paints within a convex region of a canvas. A canvas is uint8, with one plane for each channel."""

from typing import NamedTuple, Self

import numpy as np

from gses_stream.augment import planar
from gses_stream.augment.planar import Map, Outline
from gses_stream.frames import Window
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array, Bytes, Ints, Kernel, at, f32, helper, i32, lanes, rows, u8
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


@helper
def _between(upper: Bytes, lower: Bytes, right: int, across: int, down: int) -> int:
    """The fractions are in 1,024ths."""
    above = i32(upper[0]) * (1024 - across) + i32(upper[right]) * across
    below = i32(lower[0]) * (1024 - across) + i32(lower[right]) * across
    return u8((above * (1024 - down) + below * down + 524288) >> 20)


@Kernel
def warp_spans(
    canvas: Bytes,
    plane: int,
    spans: Ints,
    height: int,
    corner: int,
    canvas_width: int,
    image: Bytes,
    source_height: int,
    source_width: int,
    xx: float,
    xy: float,
    x0: float,
    yx: float,
    yy: float,
    y0: float,
) -> None:
    for y in rows(height):
        reds = at(canvas, spans[2 * y])
        greens = at(reds, plane)
        blues = at(greens, plane)
        skipped = f32(spans[2 * y] - corner - y * canvas_width)
        first_x = xx * skipped + xy * f32(y) + x0 - f32(0.5)
        first_y = yx * skipped + yy * f32(y) + y0 - f32(0.5)
        for x in lanes(spans[2 * y + 1]):
            across = i32(min(max(xx * f32(x) + first_x, f32(0)), f32(source_width - 1)) * f32(1024))
            down = i32(min(max(yx * f32(x) + first_y, f32(0)), f32(source_height - 1)) * f32(1024))
            upper = at(image, 3 * ((down >> 10) * source_width + (across >> 10)))
            lower = at(upper, 3 * source_width if down >> 10 < source_height - 1 else 0)
            right = 3 if across >> 10 < source_width - 1 else 0
            red = _between(upper, lower, right, across & 1023, down & 1023)
            green = _between(at(upper, 1), at(lower, 1), right, across & 1023, down & 1023)
            blue = _between(at(upper, 2), at(lower, 2), right, across & 1023, down & 1023)
            reds[x] = red
            greens[x] = green
            blues[x] = blue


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
        window, stride = self.window, self.canvas.shape[2]
        corner = window.top * stride + window.left
        self.run(warp_spans, corner, stride, image, *image.shape[:2], *move.sources_of(window))
