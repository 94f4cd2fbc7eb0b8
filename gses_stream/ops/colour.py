"""Operators that change colours. Each acts on the canvas at its place in the list."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gses_stream import options
from gses_stream.columns import Integers, where
from gses_stream.ops.draws import Draws
from gses_stream.ops.operator import Operator
from gses_stream.options import ends
from gses_stream.render.scenes import PixelStep, Scenes
from gses_stream.render.tints import Contrast, HsvShift, LevelMix

_CHANNEL_ORDERS = np.array([*itertools.permutations(range(3))]).T


def _layered(scenes: Scenes, steps: list[tuple[PixelStep, Integers]]) -> Scenes:
    for step, rows in steps:
        scenes = scenes.with_layer(step, rows)
    return scenes


@dataclass(frozen=True, kw_only=True)
class HSVJitter(Operator):
    """YOLO's colour jitter, which changes hue, saturation and value at random.

    Args:
        hue: The largest shift either way, as a share of the colour circle.
        saturation: The largest relative change either way. 0.7 draws a factor from 0.3 to 1.7.
        value: The largest relative change of brightness, given in the same way.
    """

    hue: float = 0.015
    saturation: float = 0.7
    value: float = 0.4

    def __post_init__(self) -> None:
        options.settle(
            self, **{name: options.number(name, getattr(self, name), 0, 1) for name in ("hue", "saturation", "value")}
        )

    def draw(self, draws: Draws, scenes: Scenes) -> HsvShift:
        hue, saturation, value = (draws.uniform(-most, most) for most in (self.hue, self.saturation, self.value))
        return HsvShift(hue, 1 + saturation, 1 + value)

    def edit(self, scenes: Scenes, drawn: HsvShift) -> Scenes:
        return scenes.with_layer(drawn)


@dataclass(frozen=True, kw_only=True)
class PhotometricDistort(Operator):
    """SSD's colour changes, by torchvision's rules: the four below, and a shuffle of the channels.

    Args:
        brightness: The range of the factor for brightness.
        contrast: The range of the factor for contrast.
        saturation: The range of the factor for saturation.
        hue: The range of the shift in hue, as a share of the colour circle.
        p: The chance of each of the five changes.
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

    def draw(self, draws: Draws, scenes: Scenes) -> list[tuple[PixelStep, Integers]]:
        spans = self.brightness, self.contrast, self.saturation, self.hue
        brightness, contrast, saturation, hue = (draws.uniform(*ends(span)) for span in spans)
        is_early, order = draws.chance(0.5), _CHANNEL_ORDERS[:, draws.whole(0, 5)]
        # The contrast comes second or fourth, and each change takes its chance in its own turn.
        first, second, third, fourth, fifth = (draws.chance(self.p) for _ in range(5))
        contrasting = LevelMix(contrast, mean=1 - contrast)
        steps = [
            (LevelMix(brightness), first),
            (contrasting, is_early & second),
            (LevelMix(saturation, grey=1 - saturation), np.where(is_early, third, second)),
            (HsvShift(hue), np.where(is_early, fourth, third)),
            (contrasting, ~is_early & fourth),
            (LevelMix(order=order), fifth),
        ]
        return [(step, where(applies)) for step, applies in steps]

    def edit(self, scenes: Scenes, drawn: list[tuple[PixelStep, Integers]]) -> Scenes:
        return _layered(scenes, drawn)


def _around(name: str, value: object, centre: float, low: float, high: float) -> tuple[float, float]:
    """One number is the largest change either way."""
    if isinstance(value, Iterable):
        return options.span(name, value, low, high)
    most = options.number(name, value, 0, high - centre)
    return max(centre - most, low), centre + most


@dataclass(frozen=True, kw_only=True)
class ColorJitter(Operator):
    """torchvision's colour jitter, which makes four changes in a random order. The defaults are timm's.

    Each change is given as a range, or as one number for the largest change either way. So a `brightness` of 0.4 is the
    range (0.6, 1.4).

    Args:
        brightness: The factor for brightness.
        contrast: The factor for contrast.
        saturation: The factor for saturation.
        hue: The shift in hue, as a share of the colour circle, up to 0.5 either way.
        p: The chance that a sample is changed at all.
    """

    brightness: float | tuple[float, float] = 0.4
    contrast: float | tuple[float, float] = 0.4
    saturation: float | tuple[float, float] = 0.4
    hue: float | tuple[float, float] = 0.0
    p: float = 1.0

    def __post_init__(self) -> None:
        names = "brightness", "contrast", "saturation"
        options.settle(self, **{name: _around(name, getattr(self, name), 1, 0, 100) for name in names})
        options.settle(self, hue=_around("hue", self.hue, 0, -0.5, 0.5), p=options.number("p", self.p, 0, 1))

    def draw(self, draws: Draws, scenes: Scenes) -> list[tuple[PixelStep, Integers]]:
        spans = self.brightness, self.contrast, self.saturation, self.hue
        brightness, contrast, saturation, hue = drawn = np.array([draws.uniform(*ends(span)) for span in spans])
        turns = np.array([draws.key() for _ in spans]).argsort(axis=0)  # of each change
        applies, steps = draws.chance(self.p) & (drawn != [[1], [1], [1], [0]]), []
        for turn in range(len(spans)):
            brightens, contrasts, saturates, shifts = applies & (turns == turn)
            mix = LevelMix(np.where(brightens, brightness, saturation), grey=saturates * (1 - saturation))
            own: list[tuple[PixelStep, Integers]] = [
                (mix, where(brightens | saturates)),
                (Contrast(contrast, mean=1 - contrast), where(contrasts)),
                (HsvShift(hue), where(shifts)),
            ]
            steps += own
        return steps

    def edit(self, scenes: Scenes, drawn: list[tuple[PixelStep, Integers]]) -> Scenes:
        return _layered(scenes, drawn)
