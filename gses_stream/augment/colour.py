"""Operators that change colours. Each acts on the canvas as it stands at its place in the list."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gses_stream import options
from gses_stream.augment.composing import SceneOperator, Turn, pair
from gses_stream.augment.regions import Region
from gses_stream.augment.scene import Recolouring, Scene, Tint
from gses_stream.kernels.language import Bytes, Floats, Ints, Kernel, at, f32, helper, i32, lanes, rows, u8
from gses_stream.kernels.pixels import nearest_level

_CHANNEL_ORDERS = list(itertools.permutations(range(3)))


@helper
def _channel(hue: float, farthest: float, chroma: float, value: float, stretch: float) -> int:
    """A sixth of a turn of hue is `chroma` long. `farthest` is the hue opposite to the channel's own."""
    distance = max(hue - farthest, farthest - hue)
    lack = min(max(max(f32(2) * chroma - distance, distance - f32(4) * chroma), f32(0)), chroma)
    return u8(i32(value - stretch * lack))


@Kernel
def shift_hsv(
    canvas: Bytes, plane: int, spans: Ints, height: int, sixths: float, saturation: float, brightness: float
) -> None:
    for y in rows(height):
        reds = at(canvas, spans[2 * y])
        greens = at(reds, plane)
        blues = at(greens, plane)
        for x in lanes(spans[2 * y + 1]):
            red = f32(reds[x])
            green = f32(greens[x])
            blue = f32(blues[x])
            value = max(red, max(green, blue))
            chroma = value - min(red, min(green, blue))
            # Measuring hues in units of the chroma leaves one division.
            as_red = green - blue
            as_green = blue - red + f32(2) * chroma
            as_blue = red - green + f32(4) * chroma
            hue = as_green if value == green else as_blue
            hue = (as_red if value == red else hue) + sixths * chroma
            turn = f32(6) * chroma
            hue = hue + (turn if hue < f32(0) else f32(0))
            hue = hue - (turn if hue > turn else f32(0))
            new_value = min(value * brightness, f32(255))
            stretch = new_value * saturation / max(max(value, chroma * saturation), f32(1))
            rounded = new_value + f32(0.5)
            reds[x] = _channel(hue, f32(3) * chroma, chroma, rounded, stretch)
            greens[x] = _channel(hue, f32(5) * chroma, chroma, rounded, stretch)
            blues[x] = _channel(hue, chroma, chroma, rounded, stretch)


@helper
def _luma(red: float, green: float, blue: float) -> float:
    """ITU-R BT.601."""
    return f32(0.299) * red + f32(0.587) * green + f32(0.114) * blue


@Kernel
def mix_levels(
    canvas: Bytes,
    plane: int,
    spans: Ints,
    height: int,
    own: float,
    grey: float,
    mean: float,
    means: Floats,
    first: int,
    second: int,
    third: int,
) -> None:
    offset = mean * _luma(means[0], means[1], means[2])
    for y in rows(height):
        reds = at(canvas, spans[2 * y])
        greens = at(reds, plane)
        blues = at(greens, plane)
        for x in lanes(spans[2 * y + 1]):
            red = f32(reds[x])
            green = f32(greens[x])
            blue = f32(blues[x])
            shared = grey * _luma(red, green, blue) + offset
            reds[x] = nearest_level(own * (red if first == 0 else green if first == 1 else blue) + shared)
            greens[x] = nearest_level(own * (red if second == 0 else green if second == 1 else blue) + shared)
            blues[x] = nearest_level(own * (red if third == 0 else green if third == 1 else blue) + shared)


class HsvShift(NamedTuple):
    hue: float  # in turns
    saturation: float = 1.0
    value: float = 1.0

    def apply(self, region: Region) -> None:
        region.run(shift_hsv, 6 * self.hue, self.saturation, self.value)


class LevelMix(NamedTuple):
    """Weights for a level itself, for its pixel's grey and for the region's mean grey; and the channels' new order."""

    own: float = 1.0
    grey: float = 0.0
    mean: float = 0.0
    order: tuple[int, ...] = (0, 1, 2)

    def apply(self, region: Region) -> None:
        means = region.device.table(np.zeros, 3, np.float32)
        if self.mean:
            row_sums = region.canvas[:, *region.window.slices].sum(axis=2, dtype=np.uint32)
            means = (row_sums.mean(axis=1) / region.window.width).astype(np.float32)
        region.run(mix_levels, self.own, self.grey, self.mean, means, *self.order)


def _tinted(scene: Scene, *changes: Recolouring) -> Scene:
    return Scene(scene.height, scene.width, (*scene.marks, Tint(scene.frame, changes))) if changes else scene


@dataclass(frozen=True, kw_only=True)
class HSVJitter(SceneOperator):
    """YOLO's jitter, in true HSV. Each argument is the largest change either way.

    Args:
        hue: A shift, in turns.
        saturation: 0.7 draws a factor from 0.3 to 1.7.
        value: Likewise.
    """

    hue: float = 0.015
    saturation: float = 0.7
    value: float = 0.4

    def __post_init__(self) -> None:
        options.settle(self, **{name: options.number(name, most, 0, 1) for name, most in vars(self).items()})

    def edit(self, scene: Scene, turn: Turn) -> Scene:
        hue, saturation, value = (turn.uniform(-most, most) for most in (self.hue, self.saturation, self.value))
        return _tinted(scene, HsvShift(hue, 1 + saturation, 1 + value))


@dataclass(frozen=True, kw_only=True)
class PhotometricDistort(SceneOperator):
    """SSD's colour changes, by torchvision's rules. Each, and a shuffle of the channels, has the probability `p`.

    `hue` is the range of a shift in turns, and the others are ranges of factors.
    """

    brightness: float | tuple[float, float] = (0.875, 1.125)
    contrast: float | tuple[float, float] = (0.5, 1.5)
    saturation: float | tuple[float, float] = (0.5, 1.5)
    hue: float | tuple[float, float] = (-0.05, 0.05)
    p: float = 0.5

    def __post_init__(self) -> None:
        names = "brightness", "contrast", "saturation"
        options.settle(self, **{name: options.span(name, getattr(self, name), 0, 100) for name in names})
        options.settle(self, hue=options.span("hue", self.hue, -0.5, 0.5), p=options.number("p", self.p, 0, 1))

    def edit(self, scene: Scene, turn: Turn) -> Scene:
        spans = self.brightness, self.contrast, self.saturation, self.hue
        brightness, contrast, saturation, hue = (turn.uniform(*pair(span)) for span in spans)
        changes: list[Recolouring] = [LevelMix(brightness), LevelMix(saturation, grey=1 - saturation), HsvShift(hue)]
        changes.insert(1 if turn.chance(0.5) else 3, LevelMix(contrast, mean=1 - contrast))
        changes.append(LevelMix(order=_CHANNEL_ORDERS[turn.whole(0, 5)]))
        return _tinted(scene, *(change for change in changes if turn.chance(self.p)))
