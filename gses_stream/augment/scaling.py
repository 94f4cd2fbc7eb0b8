"""Operators that resize or warp the whole canvas."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gses_stream import limits, options
from gses_stream.augment.composing import SceneOperator, Turn, checked_colour, checked_size, colour, pair
from gses_stream.augment.planar import Map
from gses_stream.augment.regions import Colour
from gses_stream.augment.scene import GREY, Scene
from gses_stream.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class Resize(SceneOperator):
    """Resizes by a side, keeping the shape, or stretches to an exact size.

    Args:
        shorter: The shorter side's length, or several to draw from.
        longer: The longer side's length. With `shorter`, the most that it may be.
        exact: A side, or (height, width).
        antialias: Whether shrinking averages, as in Pillow and torchvision. OpenCV's does not.
    """

    shorter: int | Sequence[int] | None = None
    longer: int | None = None
    exact: int | tuple[int, int] | None = None
    antialias: bool = True

    def __post_init__(self) -> None:
        options.flag("antialias", self.antialias)
        if (self.shorter is None and self.longer is None) == (self.exact is None):
            raise OptionError("Resize takes shorter, longer or both, or else exact")
        if self.exact is not None:
            options.settle(self, exact=checked_size("exact", self.exact))
        if self.longer is not None:
            options.settle(self, longer=options.whole("longer", self.longer, 1, limits.MAX_LETTERBOX))
        if self.shorter is not None:
            sides: list[object] = list(self.shorter) if isinstance(self.shorter, Iterable) else [self.shorter]
            checked = (options.whole("shorter", side, 1, limits.MAX_LETTERBOX) for side in sides or [self.shorter])
            options.settle(self, shorter=tuple(checked))

    def edit(self, scene: Scene, turn: Turn) -> Scene:
        if isinstance(self.exact, tuple):
            return scene.resized(*self.exact, self.antialias)
        if isinstance(self.shorter, tuple):
            side = self.shorter[turn.whole(0, len(self.shorter) - 1)]
            height, width = (each * side // min(scene[:2]) for each in scene[:2])
            if self.longer is None or max(height, width) <= self.longer:
                return scene.resized(height, width, self.antialias)
        return scene.fitted(self.longer or 0, self.antialias)


@dataclass(frozen=True, kw_only=True)
class ScaleJitter(SceneOperator):
    """Resizes to fit `size`, times a factor drawn from `scale`. Followed by `FixedCrop`, it is large-scale jitter."""

    size: int | tuple[int, int] = 1024
    scale: float | tuple[float, float] = (0.1, 2.0)
    antialias: bool = True

    def __post_init__(self) -> None:
        options.flag("antialias", self.antialias)
        options.settle(self, size=checked_size("size", self.size), scale=options.span("scale", self.scale, 0.01, 100))

    def edit(self, scene: Scene, turn: Turn) -> Scene:
        height, width = pair(self.size)
        factor = min(height / scene.height, width / scene.width) * turn.uniform(*pair(self.scale))
        return scene.resized(int(scene.height * factor), int(scene.width * factor), self.antialias)


@dataclass(frozen=True, kw_only=True)
class Affine(SceneOperator):
    """Turns, scales and shears the canvas about its centre, and puts that near the centre of a new canvas.

    Args:
        size: The new canvas's side, or (height, width). None keeps the old one's.
        degrees: The largest turn, either way.
        scale: The range of the factor.
        shear: The largest shear along each axis, in degrees.
        translate: The largest shift along each axis, as a share of the new canvas.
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
            size=None if self.size is None else checked_size("size", self.size),
            degrees=options.number("degrees", self.degrees, 0, 180),
            scale=options.span("scale", self.scale, 0.01, 100),
            shear=options.number("shear", self.shear, 0, 40),  # two shears of 45 degrees flatten the plane
            translate=options.number("translate", self.translate, 0, 1),
            fill=checked_colour(self.fill),
        )

    def edit(self, scene: Scene, turn: Turn) -> Scene:
        height, width = pair(self.size) if self.size else scene[:2]
        angle, factor = math.radians(turn.uniform(-self.degrees, self.degrees)), turn.uniform(*pair(self.scale))
        cosine, sine = factor * math.cos(angle), factor * math.sin(angle)
        across, down = (math.tan(math.radians(turn.uniform(-self.shear, self.shear))) for _ in "xy")
        x, y = (side * (0.5 + turn.uniform(-self.translate, self.translate)) for side in (width, height))
        turned = Map.shift(-scene.width / 2, -scene.height / 2).then(Map(cosine, sine, 0.0, -sine, cosine, 0.0))
        return scene.framed(turned.then(Map(1.0, across, x, down, 1.0, y)), height, width, colour(self.fill))
