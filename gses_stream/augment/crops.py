"""Cuts a crop at its stored resolution, and writes it as a batch's floats."""

import numpy as np

from gses_stream import keys
from gses_stream.frames import Orientation, Window
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array, Floats, Kernel, Levels, at, f32, lanes, rows


def draw_window(key: int | None, side: int, height: int, width: int) -> Window:
    """A square at a random place, or without a key in the middle. It is cut short where the image is."""
    tall, wide = min(side, height), min(side, width)
    if key is None:
        return Window((height - tall) // 2, (width - wide) // 2, tall, wide)
    key = keys.derive(key, keys.Use.CROP)
    return Window(keys.below(key, height - tall + 1), keys.below(keys.derive(key), width - wide + 1), tall, wide)


def cut(device: Device, image: Array, window: Window, height: int, width: int) -> Array:
    """The window, made up to this size by mirroring. The edge pixel repeats, so pairs stay aligned at any scale."""
    crop = image[window.slices]
    if (window.height, window.width) != (height, width):
        crop = device.xp.pad(crop, ((0, height - window.height), (0, width - window.width), (0, 0)), "symmetric")
    return device.xp.ascontiguousarray(crop)


@Kernel
def paint_shares(
    out: Floats, image: Levels, start: int, row_step: int, column_step: int, height: int, width: int, peak: float
) -> None:
    for y in rows(height):
        reds = at(out, y * width)
        greens = at(reds, height * width)
        blues = at(greens, height * width)
        for x in lanes(width):
            pixel = at(image, start + y * row_step + x * column_step)
            reds[x] = f32(pixel[0])
            greens[x] = f32(pixel[1])
            blues[x] = f32(pixel[2])
        for x in lanes(width):  # apart from the reads, so that the divisions vectorise
            reds[x] = reds[x] / peak
            greens[x] = greens[x] / peak
            blues[x] = blues[x] / peak


def paint(device: Device, crop: Array, orientation: Orientation, out: Array) -> None:
    """Fill `out`, the flat float32 values of a CHW image in [0, 1]."""
    height, width = orientation.size(*crop.shape[:2])
    start, row_step, column_step = orientation.walk(crop.shape[0], crop.shape[1], 3 * crop.shape[1], 3)
    peak = 255.0 if crop.dtype == np.uint8 else 65535.0
    device.run(paint_shares.for_levels_of(crop), height, out, crop, start, row_step, column_step, height, width, peak)
