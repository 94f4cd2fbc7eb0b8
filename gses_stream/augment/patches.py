"""Equation 1 of copy-blend on one pair: input = (1 - alpha) * one image + alpha * the other."""

import math
from typing import NamedTuple

import numpy as np

from gses_stream.frames import Window
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array, Kernel, Levels, at, f32, helper, i32, lanes, rows, u16
from gses_stream.kernels.pixels import lerp


@helper
def _overlap(position: int, span: int, source: int, source_span: int) -> float:
    """How much of a clean pixel lies under a degraded one, on a grid that is fine enough for both."""
    return f32(min((position + 1) * span, (source + 1) * source_span) - max(position * span, source * source_span))


@helper
def _inside_ellipse(y: int, x: int, height: int, width: int) -> int:
    down = f32(2 * y + 1 - height) / f32(height)
    across = f32(2 * x + 1 - width) / f32(width)
    return down * down + across * across <= f32(1)


@helper
def _mix(level: int, other: float, share: float) -> int:
    return u16(i32(lerp(f32(level), other, share) + f32(0.5)))


@Kernel
def blend_patch(
    out: Levels,
    degraded: Levels,
    width: int,
    clean: Levels,
    clean_width: int,
    row_span: int,
    clean_row_span: int,
    column_span: int,
    clean_column_span: int,
    top: int,
    left: int,
    patch_height: int,
    patch_width: int,
    elliptic: int,
    clean_share: float,
) -> None:
    """Mix each degraded pixel of the patch with the mean of the clean image over that pixel's area."""
    area = f32(row_span) * f32(column_span)
    for patch_y in rows(patch_height):
        y = top + patch_y
        first_row = y * row_span // clean_row_span
        end_row = ((y + 1) * row_span - 1) // clean_row_span + 1
        for patch_x in lanes(patch_width):
            if elliptic == 0 or _inside_ellipse(patch_y, patch_x, patch_height, patch_width):
                x = left + patch_x
                first_column = x * column_span // clean_column_span
                end_column = ((x + 1) * column_span - 1) // clean_column_span + 1
                red = f32(0)
                green = f32(0)
                blue = f32(0)
                for row in range(first_row, end_row):
                    tall = _overlap(y, row_span, row, clean_row_span)
                    for column in range(first_column, end_column):
                        weight = tall * _overlap(x, column_span, column, clean_column_span)
                        source = at(clean, 3 * (row * clean_width + column))
                        red = red + weight * f32(source[0])
                        green = green + weight * f32(source[1])
                        blue = blue + weight * f32(source[2])
                place = 3 * (y * width + x)
                out[place] = _mix(degraded[place], red / area, clean_share)
                out[place + 1] = _mix(degraded[place + 1], green / area, clean_share)
                out[place + 2] = _mix(degraded[place + 2], blue / area, clean_share)


class Patch(NamedTuple):
    window: Window
    beta: float


def _lowest_terms(numerator: int, denominator: int) -> tuple[int, int]:
    common = math.gcd(numerator, denominator)
    return numerator // common, denominator // common


def _flat_image(colour: tuple[int, ...], dtype: np.dtype[np.unsignedinteger]) -> Array:
    return np.array([[colour]], dtype) * (np.iinfo(dtype).max // 255)


class Blend(NamedTuple):
    """Everything that decides one new input. Where patches overlap, the later one's beta holds."""

    patches: tuple[Patch, ...]
    elliptic: bool
    onto_clean: bool = False
    fill: tuple[int, ...] | None = None  # a colour that stands in for the clean image

    def apply(self, device: Device, degraded: Array, clean: Array) -> Array:
        """A new image from contiguous HWC RGB ones of the same type, which show the same scene."""
        if self.fill:
            clean = device.table(_flat_image, self.fill, degraded.dtype)
        (height, width, _), (clean_height, clean_width, _) = degraded.shape, clean.shape
        spans = (*_lowest_terms(clean_height, height), *_lowest_terms(clean_width, width))
        kernel = blend_patch.for_levels_of(degraded)

        def mix(window: Window, elliptic: bool, share: float) -> None:
            arguments = (out, degraded, width, clean, clean_width, *spans, *window, elliptic, share)
            device.run(kernel, window.height, *arguments)

        if self.onto_clean and clean.shape != degraded.shape:
            out = device.xp.empty_like(degraded)
            mix(Window(0, 0, height, width), False, 1.0)
        else:
            out = (clean if self.onto_clean else degraded).copy()
        for window, beta in self.patches:
            mix(window, self.elliptic, 1 - beta if self.onto_clean else beta)
        return out
