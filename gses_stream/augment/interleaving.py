"""Copies an image into HWC order, turned or from planes. NumPy is many times slower over so short an axis."""

from gses_stream.frames import Orientation
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array, Kernel, Levels, at, helper, lanes, rows


@helper
def _copy_row(out: Levels, source: Levels, width: int, column_step: int, channel_step: int) -> None:
    for x in lanes(width):
        red = source[x * column_step]
        green = source[x * column_step + channel_step]
        blue = source[x * column_step + 2 * channel_step]
        out[3 * x] = red
        out[3 * x + 1] = green
        out[3 * x + 2] = blue


@Kernel
def gather_pixels(
    out: Levels, height: int, width: int, image: Levels, start: int, row_step: int, column_step: int, channel_step: int
) -> None:
    for y in rows(height):
        target = at(out, 3 * width * y)
        source = at(image, start + y * row_step)
        # With constant steps the CPU's loops vectorise.
        if column_step == 1:
            _copy_row(target, source, width, 1, channel_step)
        elif column_step == 3:
            _copy_row(target, source, width, 3, 1)
        elif column_step == -3:
            _copy_row(target, source, width, -3, 1)
        else:
            _copy_row(target, source, width, column_step, 1)


def _gathered(device: Device, image: Array, height: int, width: int, *walk: int) -> Array:
    out = device.xp.empty((height, width, 3), image.dtype)
    device.run(gather_pixels.for_levels_of(image), height, out, height, width, image, *walk)
    return out


def reoriented(orientation: Orientation, device: Device, image: Array) -> Array:
    """From a contiguous HWC image."""
    height, width, _ = image.shape
    walk = orientation.walk(height, width, 3 * width, 3)
    return _gathered(device, image, *orientation.size(height, width), *walk, 1)


def interleaved(device: Device, planes: Array) -> Array:
    _, height, width = planes.shape
    return _gathered(device, planes, height, width, 0, width, 1, height * width)
