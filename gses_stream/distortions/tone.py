"""Brightness and contrast."""

from gses_stream.distortions.depth import floor_value, level_size
from gses_stream.distortions.record import Distortion, Group, by_severity, reads_whole
from gses_stream.kernels.language import Bytes, Floats, Kernel, Levels, at, f32, lanes, rows
from gses_stream.kernels.launches import Launches
from gses_stream.kernels.pixels import floor_level, lerp
from gses_stream.kernels.totals import totals

_LIFT = 255 * by_severity((0.1, 0.2, 0.3, 0.4, 0.5))
_CONTRAST = by_severity((0.4, 0.3, 0.2, 0.1, 0.05))


@Kernel
def lift_value(out: Levels, image: Levels, height: int, width: int, lift: float) -> None:
    """Raising HSV's value at fixed hue and saturation scales each channel's distance from the largest."""
    for y in rows(height):
        for x in lanes(width):
            source = at(image, 3 * (y * width + x))
            target = at(out, 3 * (y * width + x))
            red = f32(source[0])
            green = f32(source[1])
            blue = f32(source[2])
            value = max(red, green, blue)
            lifted = min(value + lift * f32(level_size(out)), f32(255 * level_size(out)))
            gain = lifted / max(value, f32(1))
            target[0] = floor_value(out, lifted - (value - red) * gain)
            target[1] = floor_value(out, lifted - (value - green) * gain)
            target[2] = floor_value(out, lifted - (value - blue) * gain)


def _brighten(launches: Launches, group: Group) -> None:
    launches.add(lift_value.variant(group.levels), group.chain, *group.pixels, _LIFT[group.severity])


@Kernel
def pull_to_mean(
    out: Bytes, image: Bytes, height: int, width: int, stride: int, sums: Floats, pixels: float, kept: float
) -> None:
    red = sums[0] / pixels
    green = sums[1] / pixels
    blue = sums[2] / pixels
    for y in rows(height):
        for x in lanes(width):
            source = at(image, y * stride + 3 * x)
            target = at(out, 3 * (y * width + x))
            target[0] = floor_level(lerp(red, f32(source[0]), kept))
            target[1] = floor_level(lerp(green, f32(source[1]), kept))
            target[2] = floor_level(lerp(blue, f32(source[2]), kept))


def _flatten(launches: Launches, group: Group) -> None:
    sums = totals(launches, group.chain, group.image, group.height, 3 * group.width, 3 * group.width)
    pixels = group.height * group.width
    launches.add(pull_to_mean, group.chain, *group.shown_pixels, sums, pixels, _CONTRAST[group.severity])


BRIGHTNESS = Distortion("brightness", _brighten, reach=0, cost=3, takes_16_bits=True)
CONTRAST = Distortion("contrast", _flatten, cost=3, reads=reads_whole, is_linear=True)
