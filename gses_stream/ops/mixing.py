"""Operators that bring other samples onto the canvas. The operators listed before one run on each of them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from gses_stream import options
from gses_stream.columns import Integers, where
from gses_stream.frames import Window
from gses_stream.geometry.maps import Map
from gses_stream.ops.draws import Draws, Surroundings
from gses_stream.ops.operator import Operator, compose
from gses_stream.options import ends
from gses_stream.render.blending import SheetBlend
from gses_stream.render.regions import Colour
from gses_stream.render.scenes import GREY, Scenes, fitting


@dataclass(frozen=True, kw_only=True)
class Mixing(Operator, ABC):
    needs: ClassVar[Any] = "objects"
    repeatable: ClassVar[bool] = False

    p: float = 1.0
    recent: bool = True
    fill: int | Colour = GREY

    def __post_init__(self) -> None:
        options.settle(
            self,
            p=options.number("p", self.p, 0, 1),
            recent=options.flag("recent", self.recent),
            fill=options.colour(self.fill),
        )

    def _run(self, draws: Draws, scenes: Scenes) -> Scenes:
        """Outside its epochs it mixes no sample, and a mosaic still resizes."""
        return self.edit(scenes, self.draw(draws, scenes))

    def _mixes(self, surroundings: Surroundings) -> bool:
        epoch, stop = surroundings.epoch, surroundings.mixing_stops
        return self.acts_in(epoch) if stop is None else self.from_epoch <= epoch < stop

    def _others(self, draws: Draws) -> tuple[Integers, Scenes | None]:
        """The scenes that are mixed, and the other samples of each in turn, which have draws of their own."""
        rows, count = where(draws.chance(self.p) & self._mixes(draws.surroundings)), self.images - 1
        if not len(rows):
            return rows, None
        others = draws.surroundings.partners(draws.leaders[rows], draws.key()[rows], count, self.recent)
        own_keys = np.array([draws.key() for _ in range(count)]).T[rows].ravel()
        own_draws = Draws(own_keys, draws.leaders[rows].repeat(count), draws.surroundings)
        return rows, compose([*draws.outer, *draws.earlier], others, own_draws)

    @abstractmethod
    def draw(self, draws: Draws, scenes: Scenes) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class Mosaic(Mixing):
    """YOLO's mosaic, which joins a sample with three others on a canvas of twice `size`.

    The four images meet at a random point in the middle half of the canvas.

    Args:
        p: The chance that a sample becomes a mosaic.
        recent: Take the other images from those shortly before the sample in the epoch, which are already decoded.
            False takes them from the whole epoch, and decodes each one.
        fill: The colour of the parts that no image covers. The default is YOLO's grey, 114.
        size: The size that each image is resized to fit within, whether or not it is part of a mosaic.
    """

    images: ClassVar[int] = 4

    size: int | tuple[int, int] = 640

    def __post_init__(self) -> None:
        super().__post_init__()
        options.settle(self, size=options.short_size("size", self.size))

    @property
    def sides(self) -> tuple[int, int]:
        return options.size("size", self.size)

    def draw(self, draws: Draws, scenes: Scenes) -> tuple[Integers, Scenes | None, Integers, Integers]:
        rows, others = self._others(draws)
        x, y = (draws.whole(side // 2, 2 * side - side // 2)[rows] for side in self.sides[::-1])
        return rows, others, x, y

    def edit(self, scenes: Scenes, drawn: tuple[Integers, Scenes | None, Integers, Integers]) -> Scenes:
        (rows, others, x, y), (height, width) = drawn, fitting(scenes.height, scenes.width, self.size)
        if others is None:
            return scenes.resized(height, width)
        left, top = np.zeros((2, len(height)), np.int64)
        left[rows], top[rows], canvas = x - width[rows], y - height[rows], np.array([height, width])
        canvas[:, rows] = twice = 2 * np.array(self.sides)[:, None]
        own = scenes.framed(Map(width / scenes.width, 0, left, 0, height / scenes.height, top), *canvas)
        height, width = fitting(others.height, others.width, self.size)
        # The others go to the right of the point, below it, and both.
        left = (x[:, None] - width.reshape(-1, 3) * (0, 1, 0)).ravel()
        top = (y[:, None] - height.reshape(-1, 3) * (1, 0, 0)).ravel()
        move = Map(width / others.width, 0, left, 0, height / others.height, top)
        parts = [(own, np.arange(len(own.height))), (others.framed(move, *twice.ravel()), rows.repeat(3))]
        return Scenes.gathered(len(own.height), parts).with_backdrop(ends(self.fill))


class _Blend(NamedTuple):
    rows: Integers
    others: Scenes
    weights: NDArray[np.float64]  # of the other's pixels
    windows: Window | None = None  # where they show, if not everywhere


@dataclass(frozen=True, kw_only=True)
class MixUp(Mixing):
    """Blends a sample with another (Zhang et al., 2018), with their top left corners aligned.

    In detection it keeps the objects of both samples, and in classification it gives soft labels. On pairs, it blends
    the inputs and the targets with the same weight. It also takes `recent`, as `Mosaic` does.

    Args:
        p: The chance that a sample is blended.
        fill: The colour that pads the two images to one size. The default is YOLO's grey, 114.
        alpha: The other sample's weight is drawn from Beta(alpha, alpha). The default is YOLO's, and gives weights near
            a half. Classifiers usually take 0.2 to 1.
    """

    needs: ClassVar[Any] = None
    images: ClassVar[int] = 2

    p: float = 0.5
    alpha: float = 32.0

    def __post_init__(self) -> None:
        super().__post_init__()
        options.settle(self, alpha=options.number("alpha", self.alpha, 0.01, 1e4))

    def _beta(self, draws: Draws, rows: Integers) -> NDArray[np.float64]:
        """0 for the other rows."""
        values = np.zeros(len(uniform := draws.uniform()))
        values[rows] = special.betaincinv(self.alpha, self.alpha, uniform[rows])
        return values

    def _blend(self, draws: Draws, scenes: Scenes, rows: Integers, others: Scenes) -> tuple[_Blend, Any]:
        """Also gives the other's share of each label."""
        return _Blend(rows, others, weights := self._beta(draws, rows)), weights

    def draw(self, draws: Draws, scenes: Scenes) -> _Blend | None:
        rows, others = self._others(draws)
        if others is None:
            return None
        (blend, shares), own, theirs = self._blend(draws, scenes, rows, others), scenes.pieces, others.pieces
        draws.surroundings.reweigh(own.item, 1 - shares[own.owner])
        draws.surroundings.reweigh(theirs.item, shares[rows[theirs.owner]])
        return blend

    def edit(self, scenes: Scenes, drawn: _Blend | None) -> Scenes:
        if drawn is None:
            return scenes
        rows, others, weights, windows = drawn
        sides, sheets = np.array([scenes.height, scenes.width]), int(scenes.marks.sheet.max()) + 1
        sides[:, rows] = np.maximum(sides[:, rows], [others.height, others.width])
        below = scenes.moved(Map(), *sides).with_backdrop(ends(self.fill))
        above = others.moved(Map(), *sides[:, rows]).with_backdrop(ends(self.fill))
        above = above._replace(marks=above.marks._replace(sheet=above.marks.sheet + sheets))
        both = Scenes.gathered(len(weights), [(below, np.arange(len(weights))), (above, rows)])
        return both.with_layer(SheetBlend(sheets, weights), rows, windows)


@dataclass(frozen=True, kw_only=True)
class CutMix(MixUp):
    """Shows another sample within a random box (Yun et al., 2019), by torchvision's rules.

    The two labels are weighted by area. If the other sample has a different size, it is stretched to fit. This operator
    also takes `recent`, as `Mosaic` does.

    Args:
        p: The chance that a sample gets a box.
        alpha: The box's share of the area is drawn from Beta(alpha, alpha), before the image's edges cut the box.
    """

    needs: ClassVar = "classes"

    alpha: float = 1.0
    fill: int | Colour = field(default=GREY, init=False, repr=False)  # it never shows

    def _blend(self, draws: Draws, scenes: Scenes, rows: Integers, others: Scenes) -> tuple[_Blend, Any]:
        sides = np.array([scenes.height, scenes.width])
        reach = (np.sqrt(self._beta(draws, rows)) * sides / 2).astype(np.int64)
        centre = np.array([draws.whole(0, side - 1) for side in sides])
        start, end = np.maximum(centre - reach, 0), np.minimum(centre + reach, sides)
        blend = _Blend(
            rows, others.resized(*sides[:, rows]), np.ones(len(scenes.height)), Window(*start, *(end - start))
        )
        return blend, (end - start).prod(axis=0) / sides.prod(axis=0)
