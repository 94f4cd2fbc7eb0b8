"""Copy-blend (Shyam, Sengar, Yoon and Kim, 2021), and the two augmentations that its paper compares it with."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np

from gses_stream import keys, limits, options
from gses_stream.columns import Integers, pick, where
from gses_stream.errors import OptionError
from gses_stream.kernels.cpu import compiled_holding_lock, mix_key, scaled_key
from gses_stream.kernels.launches import Column, Launches
from gses_stream.keys import Use
from gses_stream.ops.arrays import ANY_DEPTH, Depths, Empty, Recurring
from gses_stream.ops.draws import Draws
from gses_stream.ops.operator import Operator
from gses_stream.options import ends
from gses_stream.render.blending import PATCH_FIELDS, Blend, Patches, Pixels, whole_region
from gses_stream.render.images import Images
from gses_stream.render.regions import Colour
from gses_stream.render.scenes import Scenes
from gses_stream.store.alignment import whole_scale

_Image = TypeVar("_Image")
Shape = Literal["square", "rectangle", "ellipse"]
Direction = Literal["both", "onto_degraded", "onto_clean"]
_CHANCE_ONTO_CLEAN = {"both": 0.5, "onto_degraded": 0.0, "onto_clean": 1.0}
_PATCH = int(Use.PATCH)


@functools.lru_cache(maxsize=256)
def _spans(height: int, width: int, clean_height: int, clean_width: int) -> tuple[int, ...]:
    """Down and then across, the lengths of a degraded and of a clean pixel on a grid that is fine enough for both."""
    scale = whole_scale((height, width), (clean_height, clean_width))
    if scale and clean_height >= scale * height and clean_width >= scale * width:
        return scale, 1, scale, 1  # without any last rows and columns that the downscaling left out
    # Some factor must give both sides of the smaller image, to within rounding.
    if abs(height * clean_width - width * clean_height) >= max(height + width, clean_height + clean_width):
        raise OptionError(
            f"the degraded image is {width} x {height} and the clean one {clean_width} x {clean_height}, "
            "so no scale factor aligns them"
        )
    down, across = math.gcd(height, clean_height), math.gcd(width, clean_width)
    return clean_height // down, height // down, clean_width // across, width // across


@compiled_holding_lock
def _draw_patches(own_keys: Any, sides: Any, ranges: Any, is_square: bool, table: Any) -> None:
    shortest, longest, faintest, strongest = ranges
    for row in range(len(own_keys)):
        patch_key = mix_key(mix_key(own_keys[row]) ^ np.uint64(_PATCH))
        height, width = sides[0, row], sides[1, row]
        # The nudge keeps 0.29 of 100 from rounding down to 28.
        least, most = (
            max(int(shortest * min(height, width) + 1e-9), 1),
            max(int(longest * min(height, width) + 1e-9), 1),
        )
        for number in range(table.shape[1]):
            key, patch = mix_key(mix_key(patch_key ^ np.uint64(number))), table[row, number]
            tall = least + scaled_key(mix_key(key), most - least + 1)
            wide = tall if is_square else least + scaled_key(mix_key(key ^ np.uint64(1)), most - least + 1)
            patch[0] = scaled_key(mix_key(key ^ np.uint64(2)), height - tall + 1)
            patch[1] = scaled_key(mix_key(key ^ np.uint64(3)), width - wide + 1)
            patch[2], patch[3] = tall, wide
            patch[4] = faintest + (strongest - faintest) * mix_key(key ^ np.uint64(4)) / 2.0**64


@dataclass(frozen=True, kw_only=True)
class PatchOperator(Operator, ABC):
    """Its draws do not depend on its place in the list, so a second of its kind would draw the same."""

    repeatable: ClassVar[bool] = False
    depths: ClassVar[Depths] = ANY_DEPTH
    use: ClassVar[Use]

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
    def _look(self) -> tuple[tuple[float, float], float, Colour | None]:
        """The range of beta, the chance that the clean image is the ground, and any colour in its place."""

    def _chances(self, key: Column) -> tuple[Column, Column, Column]:
        """Each image's own key, whether it gets patches, and whether they go onto the clean image."""
        key, (_, onto_clean, _) = keys.derive(key, self.use), self._look()
        direction = keys.derive(key, Use.DIRECTION) if 0 < onto_clean < 1 else key  # otherwise any key will do
        return key, keys.chance(key, self.p), keys.chance(direction, onto_clean)

    def _table(self, own_key: Column, height: Column, width: Column) -> Any:
        own_keys, sides = np.array(own_key, np.uint64, ndmin=1), np.array((height, width)).reshape(2, -1)
        table = np.empty((len(own_keys), self.patches, PATCH_FIELDS))
        _draw_patches(own_keys, sides, (*ends(self.side), *self._look()[0]), self.shape == "square", table)
        return table

    def _patches(self, key: Column, height: Column, width: Column) -> tuple[Patches, Column]:
        """Each image's, and whether it gets them."""
        key, applies, onto_clean = self._chances(key)
        return Patches(self._table(key, height, width), self.shape == "ellipse", onto_clean, self._look()[2]), applies

    def draw(self, draws: Draws, scenes: Scenes) -> tuple[Patches, Integers]:
        patches, applies = self._patches(draws.sample_keys, scenes.height, scenes.width)
        return patches, where(applies)

    def edit(self, scenes: Scenes, drawn: tuple[Patches, Integers]) -> Scenes:
        return scenes.with_layer(*drawn)

    def change_images(
        self, key: Column, launches: Launches, empty: Empty, degraded: Images, /, *others: Images
    ) -> None:
        patches, applies = self._patches(key, degraded.height, degraded.width)
        table = patches.uploaded(launches, degraded.chain).table
        self._blend(applies, patches.onto_clean, table, launches, empty, degraded, *others)

    def _change(self, key: int) -> Recurring:
        key, *chances = self._chances(key)
        return Recurring(PatchOperator._blend, (self, *chances), functools.partial(self._table, key))

    def _blend(
        self, applies: Column, onto_clean: Column, table: Column, launches: Launches, empty: Empty, *pair: Images
    ) -> None:
        degraded, clean = pair
        is_batch, sides = isinstance(applies, np.ndarray), (degraded.height, degraded.width, clean.height, clean.width)
        spans = np.array([_spans(*each) for each in np.array(sides).T.tolist()]).T if is_batch else _spans(*sides)
        out = empty(degraded.height, degraded.width)
        # Copying is quicker than blending, so a clean image of the same size is the ground from the start.
        swaps = applies & onto_clean & (clean.height == degraded.height) & (clean.width == degraded.width)
        degraded._replace(address=pick(swaps, clean.address, degraded.address)).copy(launches, out)
        if is_batch or applies:
            images = (
                Pixels(out.address, 1, out.stride, 3),
                Pixels(pick(swaps, degraded.address, clean.address), 1, clean.stride, 3),
            )
            blend = Blend(table, self.patches, self.shape == "ellipse", self._look()[2])
            region = whole_region(out.height * applies, out.width)
            blend.add(launches, out.chain, out.levels, *images, tuple(spans), region, onto_clean ^ swaps)

    def __call__(self, degraded: _Image, clean: _Image, *, seed: int) -> _Image:  # type: ignore[override]
        """Makes the new input for one pair, outside a loader. With the chance `1 - p`, the result is a plain copy.

        Args:
            degraded: A uint8 or uint16 NumPy, CuPy or torch array, HWC or grey.
            clean: The clean image, of the same kind. It may be larger or smaller by any factor.
            seed: Decides every random draw.

        Returns:
            A new array of the same kind and shape as `degraded`.
        """
        return self._called(seed, degraded, clean)


@dataclass(frozen=True, kw_only=True)
class CopyBlend(PatchOperator):
    """Blends patches of a pair's clean image into its degraded image (Shyam, Sengar, Yoon and Kim, 2021).

    The result is the model's input. The target stays as it is.

    Args:
        p: The chance that a pair gets patches.
        patches: The number of patches that such a pair gets, up to 10,000. Where they overlap, the later one holds.
        shape: "square", "rectangle" or "ellipse". The last two draw their height and width separately.
        side: The range of a patch's side, as a share of the input's shorter side. A patch is at least one pixel, and
            lies wholly inside the image.
        beta: The range of a patch's opacity, which is drawn for each patch.
        direction: "onto_degraded" puts clean patches on the degraded image. "onto_clean" puts degraded patches on the
            clean image, so that the input is mostly its own target. "both" draws one of the two for each pair.
    """

    needs: ClassVar = "pairs"
    use: ClassVar[Use] = Use.COPY_BLEND

    beta: tuple[float, float] | float = (0.0, 1.0)
    direction: Direction = "onto_degraded"

    def __post_init__(self) -> None:
        super().__post_init__()
        direction = options.choice("direction", self.direction, _CHANCE_ONTO_CLEAN)
        options.settle(self, beta=options.span("beta", self.beta, 0, 1), direction=direction)

    def _look(self) -> tuple[tuple[float, float], float, Colour | None]:
        return ends(self.beta), _CHANCE_ONTO_CLEAN[self.direction], None


@dataclass(frozen=True, kw_only=True)
class CutBlur(CopyBlend):
    """Copy-blend with opaque patches (Yoo, Ahn and Sohn, 2020).

    It takes the arguments of `CopyBlend`, except `beta`, which is 1.
    """

    use: ClassVar[Use] = Use.CUT_BLUR

    beta: tuple[float, float] | float = field(default=1.0, init=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Cutout(PatchOperator):
    """Fills patches of the image with one colour (DeVries and Taylor, 2017). On pairs, it changes only the input.

    It also takes `p`, `patches`, `shape` and `side`, as `CopyBlend` does.

    Args:
        fill: The patches' colour.
    """

    use: ClassVar[Use] = Use.CUTOUT

    fill: int | Sequence[int] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        options.settle(self, fill=options.colour(self.fill))

    def _look(self) -> tuple[tuple[float, float], float, Colour | None]:
        return (1.0, 1.0), 0, ends(self.fill)

    def __call__(self, degraded: _Image, clean: _Image | None = None, *, seed: int) -> _Image:
        """Fills patches of one image. `clean` is ignored: it only lets a `Cutout` stand in for a `CopyBlend`."""
        return super().__call__(degraded, degraded, seed=seed)
