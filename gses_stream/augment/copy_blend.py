"""Copy-blend (Shyam, Sengar, Yoon and Kim, 2021), and the two augmentations that its paper compares it with."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from gses_stream import keys, limits, options
from gses_stream.augment.arrays import ANY_DEPTH, apply_to_array
from gses_stream.augment.patches import Blend, Patch
from gses_stream.errors import OptionError
from gses_stream.frames import Window
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array
from gses_stream.keys import Use
from gses_stream.store.alignment import whole_scale

_Image = TypeVar("_Image")
Shape = Literal["square", "rectangle", "ellipse"]
Direction = Literal["both", "onto_degraded", "onto_clean"]
_CHANCE_ONTO_CLEAN = {"both": 0.5, "onto_degraded": 0.0, "onto_clean": 1.0}


def _corresponding_part(degraded: Array, clean: Array) -> Array:
    """The clean image, less any last rows and columns that its downscaling left out."""
    (height, width, _), (clean_height, clean_width, _) = degraded.shape, clean.shape
    scale = whole_scale((height, width), (clean_height, clean_width))
    if scale and clean_height >= scale * height and clean_width >= scale * width:
        return clean[: scale * height, : scale * width]
    # Some factor must give both sides of the smaller image, to within rounding.
    if abs(height * clean_width - width * clean_height) >= max(height + width, clean_height + clean_width):
        raise OptionError(
            f"the degraded image is {width} x {height} and the clean one {clean_width} x {clean_height}, "
            "so no scale factor aligns them"
        )
    return clean


@dataclass(frozen=True, kw_only=True)
class PatchOperator(ABC):
    p: float = 0.5
    patches: int = 1
    shape: Shape = "square"
    side: tuple[float, float] | float = (0.0, 0.2)

    def __post_init__(self) -> None:
        options.settle(
            self,
            p=options.number("p", self.p, 0, 1),
            patches=options.whole("patches", self.patches, 1, limits.MAX_PATCHES),
            shape=options.choice("shape", self.shape, ("square", "rectangle", "ellipse")),
            side=options.span("side", self.side, 0, 1),
        )

    @abstractmethod
    def draw(self, key: int, height: int, width: int) -> Blend | None:
        """What to do to an input of this size, if anything."""

    def _window(self, key: int, height: int, width: int) -> Window:
        # The nudge keeps 0.29 of 100 from rounding down to 28.
        least, most = (max(int(share * min(height, width) + 1e-9), 1) for share in self.side)  # type: ignore[union-attr]
        tall = least + keys.below(keys.derive(key, 0), most - least + 1)
        wide = tall if self.shape == "square" else least + keys.below(keys.derive(key, 1), most - least + 1)
        top, left = (
            keys.below(keys.derive(key, 2), height - tall + 1),
            keys.below(keys.derive(key, 3), width - wide + 1),
        )
        return Window(top, left, tall, wide)

    def _draw_patches(self, key: int, height: int, width: int, betas: Any = (1.0, 1.0)) -> tuple[Patch, ...]:
        low, high = betas
        return tuple(
            Patch(self._window(each, height, width), low + (high - low) * keys.derive(each, 4) / 2**64)
            for each in [keys.derive(key, Use.PATCH, number) for number in range(self.patches)]
        )

    def apply(self, key: int, device: Device, degraded: Array, clean: Array) -> Array:
        clean = _corresponding_part(degraded, clean)
        blend = self.draw(key, *degraded.shape[:2])
        return blend.apply(device, degraded, device.xp.ascontiguousarray(clean)) if blend else degraded.copy()

    def __call__(self, degraded: _Image, clean: _Image, *, seed: int) -> _Image:
        """The new input, from uint8 or uint16 HWC or grey images. With probability 1 - `p` it is just a copy."""
        key = options.seed(seed)
        blended: _Image = apply_to_array(lambda *args: self.apply(key, *args), degraded, clean, dtypes=ANY_DEPTH)
        return blended


@dataclass(frozen=True, kw_only=True)
class CopyBlend(PatchOperator):
    """Blends patches of one image of a pair onto the other, to make the input. The target stays as it is.

    Args:
        p: The chance that a pair is blended.
        patches: How many patches a blended pair gets.
        shape: A rectangle's or an ellipse's two sides are drawn apart.
        side: The range of a patch's side, as shares of the input's shorter side. It is at least one pixel.
        beta: The range of a patch's opacity.
        direction: "onto_degraded" puts clean patches on the degraded image, and "onto_clean" the reverse.
    """

    beta: tuple[float, float] | float = (0.0, 1.0)
    direction: Direction = "both"

    def __post_init__(self) -> None:
        super().__post_init__()
        direction = options.choice("direction", self.direction, _CHANCE_ONTO_CLEAN)
        options.settle(self, beta=options.span("beta", self.beta, 0, 1), direction=direction)

    def _use(self) -> Use:
        return Use.COPY_BLEND

    def draw(self, key: int, height: int, width: int) -> Blend | None:
        if not keys.chance(key := keys.derive(key, self._use()), self.p):
            return None
        onto_clean = keys.chance(keys.derive(key, Use.DIRECTION), _CHANCE_ONTO_CLEAN[self.direction])
        return Blend(self._draw_patches(key, height, width, self.beta), self.shape == "ellipse", onto_clean)


@dataclass(frozen=True, kw_only=True)
class CutBlur(CopyBlend):
    """Copy-blend with opaque patches (Yoo, Ahn and Sohn, 2020)."""

    beta: tuple[float, float] | float = field(default=1.0, init=False, repr=False)

    def _use(self) -> Use:
        return Use.CUT_BLUR


@dataclass(frozen=True, kw_only=True)
class Cutout(PatchOperator):
    """Fills patches of the input with one colour (DeVries and Taylor, 2017).

    `fill` is a level from 0 to 255, or one for each of red, green and blue. The rest is as for `CopyBlend`.
    """

    fill: int | Sequence[int] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        levels = options.several("fill", self.fill, 3)
        options.settle(self, fill=tuple(options.whole("fill", level, 0, 255) for level in levels))

    def draw(self, key: int, height: int, width: int) -> Blend | None:
        if not keys.chance(key := keys.derive(key, Use.CUTOUT), self.p):
            return None
        return Blend(self._draw_patches(key, height, width), self.shape == "ellipse", fill=self.fill)  # type: ignore[arg-type]

    def __call__(self, degraded: _Image, clean: _Image | None = None, *, seed: int) -> _Image:
        """The new input. `clean` is not used: it lets a Cutout stand in for a CopyBlend."""
        return super().__call__(degraded, degraded, seed=seed)
