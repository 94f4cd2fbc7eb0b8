"""Random erasing (Zhong et al., 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from gses_stream import keys, options
from gses_stream.columns import Integers, where
from gses_stream.frames import Window
from gses_stream.ops.arrays import ANY_DEPTH, Depths
from gses_stream.ops.draws import Draws
from gses_stream.ops.operator import Operator
from gses_stream.options import ends
from gses_stream.render.erasing import Erasure
from gses_stream.render.scenes import Scenes

_TRIES = 10
_HALF_MAX = 65504  # the greatest float16


@dataclass(frozen=True, kw_only=True)
class RandomErasing(Operator):
    """Overwrites a random rectangle (Zhong et al., 2020), by the rules of torchvision and timm.

    Labels stay as they are. On pairs, it changes only the input.

    Args:
        p: The chance that a sample gets a rectangle.
        scale: The range of the rectangle's share of the canvas's area.
        ratio: The range of the rectangle's height over its width.
        value: One number or (R, G, B), as it should be in the batch. So with normalisation 0 is the mean colour, and
            without it 0 is black and 1 is white. "random" fills the rectangle with standard normal noise, which is
            timm's "pixel" mode.
    """

    depths: ClassVar[Depths] = ANY_DEPTH

    p: float = 0.5
    scale: float | tuple[float, float] = (0.02, 0.33)
    ratio: float | tuple[float, float] = (0.3, 3.3)
    value: float | Sequence[float] | Literal["random"] = 0.0

    def __post_init__(self) -> None:
        scale, ratio = options.span("scale", self.scale, 1e-6, 1), options.span("ratio", self.ratio, 0.01, 100)
        options.settle(self, p=options.number("p", self.p, 0, 1), scale=scale, ratio=ratio)
        if isinstance(self.value, str):
            options.choice("value", self.value, ["random"])
        else:
            values = options.several("value", self.value, 3)
            options.settle(self, value=tuple(options.number("value", each, -_HALF_MAX, _HALF_MAX) for each in values))

    def draw(self, draws: Draws, scenes: Scenes) -> tuple[Erasure, Integers, Window]:
        sides, tries = np.array([scenes.height, scenes.width]), np.arange(2 * _TRIES).reshape(2, -1, 1)
        area, shape = keys.fraction(keys.derive(draws.key(), keys.Use.PATCH, tries))
        area, ratio = np.interp(area, (0, 1), self.scale), np.exp(np.interp(shape, (0, 1), np.log(self.ratio)))
        tried = np.rint(np.sqrt(area * sides.prod(axis=0) * [ratio, 1 / ratio])).astype(np.int64)
        fits = (tried < sides[:, None]).all(axis=0)
        sizes = tried[:, fits.argmax(axis=0), np.arange(len(scenes.height))] * fits.any(axis=0)
        corner = [draws.whole(0, room) for room in sides - sizes]
        erasure = Erasure(None if self.value == "random" else ends(self.value), draws.key(), draws.surroundings.writer)
        return erasure, where(draws.chance(self.p) & sizes.all(axis=0)), Window(*corner, *sizes)

    def edit(self, scenes: Scenes, drawn: tuple[Erasure, Integers, Window]) -> Scenes:
        return scenes.with_layer(*drawn)
