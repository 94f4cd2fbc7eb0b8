"""Operators that resize or warp the whole canvas."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gses_stream import limits, options
from gses_stream.columns import Integers
from gses_stream.errors import OptionError
from gses_stream.geometry.maps import Map, Maps, then
from gses_stream.kernels.launches import Column, Launches
from gses_stream.ops.arrays import Empty, Recurring
from gses_stream.ops.draws import Draws, Surroundings
from gses_stream.ops.operator import Operator
from gses_stream.options import ends
from gses_stream.render.filters import filter_of
from gses_stream.render.images import Images
from gses_stream.render.regions import Colour
from gses_stream.render.resample import resized
from gses_stream.render.scenes import GREY, Scenes, check_canvases, fitting


@dataclass(frozen=True, kw_only=True)
class Resize(Operator):
    """Resizes the canvas. `shorter` and `longer` keep its aspect ratio, and `exact` stretches it.

    Args:
        shorter: The length of the shorter side, or a list of lengths from which each sample draws one.
        longer: The length of the longer side. Together with `shorter`, it is only an upper limit.
        exact: The size to stretch to. It cannot be combined with `shorter` or `longer`.
        antialias: Whether shrinking averages over the pixels that it merges, as in Pillow and torchvision. False
            resizes as OpenCV does.
        interpolation: "bilinear" or "bicubic". The cubic filter is Pillow's with `antialias`, and OpenCV's without.
    """

    shorter: int | Sequence[int] | None = None
    longer: int | None = None
    exact: int | tuple[int, int] | None = None
    antialias: bool = True
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        filter_of(options.flag("antialias", self.antialias), self.interpolation)
        if (self.shorter is None and self.longer is None) == (self.exact is None):
            raise OptionError("Resize takes shorter, longer or both, or else exact")
        if self.exact is not None:
            options.settle(self, exact=options.size("exact", self.exact))
        if self.longer is not None:
            options.settle(self, longer=options.whole("longer", self.longer, 1, limits.MAX_LETTERBOX))
        if self.shorter is not None:
            sides: list[object] = list(self.shorter) if isinstance(self.shorter, Iterable) else [self.shorter]
            checked = (options.whole("shorter", side, 1, limits.MAX_LETTERBOX) for side in sides or [self.shorter])
            options.settle(self, shorter=tuple(checked))

    @classmethod
    def _with_keywords(cls, values: Sequence[Any]) -> str:
        size = values[0] if len(values) == 1 else tuple(values[:2])
        if isinstance(size, Iterable):
            return f"gs.Resize(exact={size!r}) to stretch to that height and width"
        return (
            f"gs.Resize(shorter={size!r}) for that shorter side, as in torchvision; gs.Resize(longer={size!r}) for "
            f"that longer side; or gs.Resize(exact={size!r}) for a square"
        )

    @property
    def suits_evaluation(self) -> bool:
        return len(set(ends(self.shorter) or ())) < 2

    def draw(self, draws: Draws, scenes: Scenes) -> tuple[Any, Any]:
        return self._size(self._shorter_side(draws), scenes.height, scenes.width)

    def _shorter_side(self, draws: Draws) -> Any:
        return self.shorter and np.array(self.shorter)[draws.whole(0, len(ends(self.shorter)) - 1)]

    def _size(self, shorter: Any, height: Integers, width: Integers) -> tuple[Any, Any]:
        if self.exact:
            return ends(self.exact)  # type: ignore[no-any-return]
        if not self.shorter:
            return fitting(height, width, self.longer)
        sides = np.array([height, width]) * shorter // np.minimum(height, width)
        if self.longer:
            sides = np.where(np.maximum(*sides) <= self.longer, sides, fitting(height, width, self.longer))
        return sides[0], sides[1]

    def edit(self, scenes: Scenes, drawn: tuple[Any, Any]) -> Scenes:
        return scenes.resized(*drawn, self.antialias, self.interpolation)

    def _change(self, key: Column) -> Recurring:
        shorter = self.shorter and self._shorter_side(Draws(key, np.arange(1), Surroundings(0, 0)))
        return Recurring(Resize._resize, (self, shorter))

    def _resize(self, shorter: Any, launches: Launches, empty: Empty, image: Images) -> None:
        height, width = map(int, self._size(shorter, image.height, image.width))
        check_canvases(np.array([height]), np.array([width]))
        across, down = 1 / (width / image.width), 1 / (height / image.height)  # rounded as a loader's map is
        filter = filter_of(self.antialias, self.interpolation)
        resized(launches, image, empty(height, width), (across / 2, down / 2), (across, down), filter)


@dataclass(frozen=True, kw_only=True)
class MultiScale(Operator):
    """Stretches a whole batch to a size that is drawn for it. At each step, all ranks draw the same size.

    It also takes `antialias` and `interpolation`, as `Resize` does.

    Args:
        sizes: The sizes to draw from. A size that is listed twice is twice as likely.
        length: The epoch is cut into runs of this many samples, and all steps that start within one run share a size.
            With 1, each step draws its own.
    """

    sizes: Sequence[int | tuple[int, int]]
    length: int = 1
    antialias: bool = True
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        filter_of(options.flag("antialias", self.antialias), self.interpolation)
        if not isinstance(self.sizes, Sequence | np.ndarray) or not len(self.sizes):
            raise OptionError(f"sizes must list at least one size, not {self.sizes!r}")
        sizes = tuple(options.size("a size", each) for each in self.sizes)
        options.settle(self, sizes=sizes, length=options.whole("length", self.length, 1, 2**30))

    @property
    def suits_evaluation(self) -> bool:
        return len(set(self.sizes)) == 1

    def draw(self, draws: Draws, scenes: Scenes) -> Integers:
        return np.array(self.sizes).T[:, draws.for_each_step(self.length).whole(0, len(self.sizes) - 1)]

    def edit(self, scenes: Scenes, drawn: Integers) -> Scenes:
        return scenes.resized(drawn[0], drawn[1], self.antialias, self.interpolation)


@dataclass(frozen=True, kw_only=True)
class ScaleJitter(Operator):
    """Resizes the canvas by a random factor, keeping its aspect ratio. With `FixedCrop` it is large-scale jitter.

    It also takes `antialias` and `interpolation`, as `Resize` does.

    Args:
        size: The size that the canvas just fits within when the factor is 1.
        scale: The range of the factor.
    """

    size: int | tuple[int, int] = 1024
    scale: float | tuple[float, float] = (0.1, 2.0)
    antialias: bool = True
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        filter_of(options.flag("antialias", self.antialias), self.interpolation)
        options.settle(self, size=options.size("size", self.size), scale=options.span("scale", self.scale, 0.01, 100))

    @property
    def suits_evaluation(self) -> bool:
        return len(set(ends(self.scale))) == 1

    def draw(self, draws: Draws, scenes: Scenes) -> NDArray[np.float64]:
        height, width = ends(self.size)
        return np.asarray(np.minimum(height / scenes.height, width / scenes.width) * draws.uniform(*ends(self.scale)))

    def edit(self, scenes: Scenes, drawn: NDArray[np.float64]) -> Scenes:
        height, width = np.maximum(drawn * [scenes.height, scenes.width], 1).astype(np.int64)
        return scenes.resized(height, width, self.antialias, self.interpolation)


@dataclass(frozen=True, kw_only=True)
class Affine(Operator):
    """Rotates, scales and shears the canvas about its centre, and places it near the centre of a new canvas.

    Args:
        size: The new canvas's size. None keeps the old size.
        degrees: The largest rotation, either way.
        scale: The range of the scale factor.
        shear: The largest shear along each axis, in degrees, up to 40.
        translate: The largest shift along each axis, as a share of the new canvas's side.
        fill: The colour of the parts that the image does not cover. The default is YOLO's grey, 114.
    """

    size: int | tuple[int, int] | None = None
    degrees: float = 0.0
    scale: float | tuple[float, float] = (0.5, 1.5)
    shear: float = 0.0
    translate: float = 0.1
    fill: int | Colour = GREY

    def __post_init__(self) -> None:
        options.settle(
            self,
            size=None if self.size is None else options.size("size", self.size),
            degrees=options.number("degrees", self.degrees, 0, 180),
            scale=options.span("scale", self.scale, 0.01, 100),
            shear=options.number("shear", self.shear, 0, 40),  # two shears of 45 degrees flatten the plane
            translate=options.number("translate", self.translate, 0, 1),
            fill=options.colour(self.fill),
        )

    @property
    def suits_evaluation(self) -> bool:
        return len(set(ends(self.scale))) == 1 and not (self.degrees or self.shear or self.translate)

    def draw(self, draws: Draws, scenes: Scenes) -> Maps:
        height, width = ends(self.size) or (scenes.height, scenes.width)
        angle, factor = np.radians(draws.uniform(-self.degrees, self.degrees)), draws.uniform(*ends(self.scale))
        cosine, sine = factor * np.cos(angle), factor * np.sin(angle)
        across, down = (np.tan(np.radians(draws.uniform(-self.shear, self.shear))) for _ in "xy")
        x, y = (side * (0.5 + draws.uniform(-self.translate, self.translate)) for side in (width, height))
        moves = (
            Map(x0=scenes.width / -2, y0=scenes.height / -2),
            Map(cosine, sine, 0, -sine, cosine, 0),
            Map(1, across, x, down, 1, y),
        )
        return functools.reduce(then, [each.table(len(angle)) for each in moves])

    def edit(self, scenes: Scenes, drawn: Maps) -> Scenes:
        height, width = ends(self.size) or (scenes.height, scenes.width)
        return scenes.framed(drawn, height, width, ends(self.fill))
