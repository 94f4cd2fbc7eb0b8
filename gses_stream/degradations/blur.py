"""Blur kernels and sinc filters, as Real-ESRGAN defines them (Wang, Xie, Dong and Shan, 2021).

Past its edges an image is mirrored about its first and last pixels.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
from scipy import special

from gses_stream import options
from gses_stream.columns import where
from gses_stream.degradations.step import Drawn, Occasional, Values, Work, chance_of
from gses_stream.distortions.tables import Doubles
from gses_stream.errors import OptionError
from gses_stream.frames import Window
from gses_stream.kernels.language import (
    Floats,
    FloatScratch,
    Ints,
    Kernel,
    at,
    helper,
    lanes,
    rows,
)
from gses_stream.kernels.launches import Launches
from gses_stream.kernels.pixels import TAP_GROUP, add_four, clear
from gses_stream.ops.draws import Draws
from gses_stream.options import ends
from gses_stream.render.images import Images

_USUAL, _LARGEST = 21, 101  # of a kernel's side
_NEGLIGIBLE = 1e-7  # of a kernel's sum
_BETAS = {"gaussian": (1.0, 1.0), "generalised": (0.5, 4.0), "plateau": (1.0, 2.0)}


@helper
def mirrored(position: int, length: int) -> int:
    period = max(2 * length - 2, 1)
    folded = max(position, -position) % period
    return min(folded, period - folded)


@Kernel
def mirror_out(
    out: Floats, height: int, width: int, image: Floats, tall: int, wide: int, stride: int, above: int, before: int
) -> None:
    for y in rows(height):
        target = at(out, 3 * (y * width + before))
        source = at(image, mirrored(y - above, tall) * stride)
        for j in lanes(3 * wide):
            target[j] = source[j]
        for beyond in lanes(width - wide):
            x = beyond - before + (wide if beyond >= before else 0)
            for channel in range(3):
                target[3 * x + channel] = source[3 * mirrored(x, wide) + channel]


@Kernel
def correlate_taps(
    out: Floats,
    image: Floats,
    height: int,
    length: int,
    stride: int,
    weights: Floats,
    offsets: Ints,
    taps: int,
    total: FloatScratch,
) -> None:
    for y in rows(height):
        centre = at(image, y * stride)
        clear(total, length)
        for tap in range(0, taps, TAP_GROUP):
            own = at(offsets, tap)
            first = at(centre, own[0])
            add_four(total, length, at(weights, tap), first, at(centre, own[1]), at(centre, own[2]), at(centre, own[3]))
        for j in lanes(length):
            out[y * length + j] = total[j]


@dataclass(frozen=True, kw_only=True)
class Filter(Occasional, ABC):
    cost: ClassVar[int] = 40

    size: tuple[int, int] | int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        size = self._fitting_size() if self.size is None else self.size
        options.span("size", size, 1, _LARGEST)
        sizes = tuple(options.whole("size", each, 1) for each in options.several("size", size, 2))
        if not all(each % 2 for each in sizes):
            raise OptionError(f"size must be odd, or the image would shift by half a pixel, not {self.size!r}")
        options.settle(self, size=sizes)

    def _fitting_size(self) -> int:
        return _USUAL

    def _sizes(self, draws: Draws) -> Values:
        return {"size": 2 * draws.whole(*(each // 2 for each in ends(self.size))) + 1}

    @abstractmethod
    def _weights(self, values: Values, down: Doubles, across: Doubles) -> Doubles:
        """Up to a factor. Each value is a column, and the offsets are rows."""

    def needed(self, drawn: Drawn, wanted: Window) -> Window:
        return wanted.grown(drawn.values["size"] // 2, 1, *drawn.size)

    def _taps(self, values: Values, strides: Any) -> tuple[list[Any], Any]:
        """Each image's weights and offsets, with those that matter first, and their number."""
        side, columns = ends(self.size)[1], {name: each[:, None] for name, each in values.items()}
        down, across = np.indices((side, side)).reshape(2, -1) - side // 2
        is_inside = 2 * np.maximum(abs(down), abs(across)) < columns["size"]
        weights = self._weights(columns, down, across) * is_inside
        matters = abs(weights) > _NEGLIGIBLE * abs(weights.sum(axis=1, keepdims=True))
        weights, order = weights * matters, (~matters).argsort(axis=1, kind="stable")
        offsets = (down * strides[:, None] + 3 * across) * matters
        tables = [np.zeros((len(order), side**2 + TAP_GROUP), dtype) for dtype in (np.float32, np.int32)]
        for table, own in zip(tables, (weights / weights.sum(axis=1, keepdims=True), offsets), strict=True):
            table[:, : side**2] = np.take_along_axis(own, order, 1)
        return tables, matters.sum(axis=1)

    def add(self, launches: Launches, drawn: Drawn, work: Work) -> Images:
        images, radius, out = work.images, drawn.values["size"] // 2, work.empty(launches)
        (top, left), (height, width) = work.wanted.bounds[0] - radius, np.array(work.wanted[2:]) + 2 * radius
        if len(cut := where((height > images.height) | (width > images.width))):
            own, larger = (
                images.take(cut),
                Images.temporary(launches, height[cut], width[cut], out.chain[cut], np.float32),
            )
            corner = (work.held.top - top)[cut], (work.held.left - left)[cut]
            source = own.address, own.height, own.width, own.stride
            launches.add(mirror_out, own.chain, larger.address, larger.height, larger.width, *source, *corner)
            images = images.replaced(cut, larger)
        inner = images.window(Window(radius, radius, out.height, out.width))
        tables, counts = self._taps(drawn.values, images.stride)
        places = [launches.upload(each) + each.strides[0] * np.arange(len(each)) for each in tables]
        layout = out.height, out.stride, inner.stride
        launches.add(correlate_taps, out.chain, out.address, inner.address, *layout, *places, counts, out.stride)
        return out


@dataclass(frozen=True)
class Blur(Filter):
    """Blurs the input with one of Real-ESRGAN's kernels. Past its edges, the image is mirrored.

    Args:
        sigma: The kernel's width in pixels, which for a Gaussian is its standard deviation, or a range to draw from.
        anisotropic: The chance that the kernel is an ellipse at a random angle. Its two axes then each draw a sigma, so
            `sigma` must be a range.
        shape: How the kernel falls with q, the squared distance from its centre in sigmas. "gaussian" is
            `exp(-q / 2)`, "generalised" is `exp(-q ** beta / 2)`, and "plateau" is `1 / (1 + q ** beta)`.
        beta: The exponent of the last two shapes, or a range to draw from. If 1 lies inside the range, values below and
            above 1 are equally likely. The default is Real-ESRGAN's: (0.5, 4) for "generalised", (1, 2) for "plateau".
        size: The kernel's side in pixels, which is odd and at most 101, or a range to draw from. The default reaches
            three sigmas from the centre, and is at least 21.
        p: The chance that an image is blurred.
    """

    sigma: tuple[float, float] | float
    anisotropic: float = field(default=0.0, kw_only=True)
    shape: Literal["gaussian", "generalised", "plateau"] = field(default="gaussian", kw_only=True)
    beta: tuple[float, float] | float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        usual = _BETAS[options.choice("shape", self.shape, _BETAS)]
        options.settle(
            self,
            sigma=options.span("sigma", self.sigma, 0.01, _LARGEST),
            anisotropic=chance_of("anisotropic", self.anisotropic),
            beta=usual if self.beta is None else options.span("beta", self.beta, 0.1, 16),
        )
        if self.shape == "gaussian" and self.beta != usual:
            raise OptionError('beta needs shape="generalised" or "plateau"')
        if self.anisotropic and not np.ptp(self.sigma):
            raise OptionError("anisotropic draws two sigmas, so sigma must be a range such as (0.5, 3)")
        super().__post_init__()

    def _fitting_size(self) -> int:
        if (size := 2 * math.ceil(3 * ends(self.sigma)[1]) + 1) > _LARGEST:
            raise OptionError(
                f"three sigmas do not fit the largest kernel; lower sigma, or cut it with size={_LARGEST}"
            )
        return max(size, _USUAL)

    def values(self, draws: Draws) -> Values:
        sigma, second = draws.uniform(*ends(self.sigma)), draws.uniform(*ends(self.sigma))
        is_anisotropic, (least, most) = draws.chance(self.anisotropic), ends(self.beta)
        if least < 1 < most:
            least, most = np.where(draws.chance(0.5), [[least], [1]], [[1], [most]])
        return self._sizes(draws) | {
            "shape": np.full(len(sigma), self.shape),
            "sigma": sigma,
            "second_sigma": np.where(is_anisotropic, second, sigma),
            "angle": draws.uniform(-np.pi, np.pi) * is_anisotropic,
            "beta": draws.uniform(least, most),
        }

    def _weights(self, values: Values, down: Doubles, across: Doubles) -> Doubles:
        cos, sin = np.cos(values["angle"]), np.sin(values["angle"])
        along, aside = (
            (cos * across + sin * down) / values["sigma"],
            (cos * down - sin * across) / values["second_sigma"],
        )
        powers = (along**2 + aside**2) ** values["beta"]
        return np.asarray(1 / (1 + powers) if self.shape == "plateau" else np.exp(-powers / 2))


@dataclass(frozen=True)
class Sinc(Filter):
    """Applies an ideal circular low-pass filter, which leaves ringing and overshoot beside edges.

    Args:
        cutoff: The highest frequency that passes, in radians a pixel, or a range to draw from. It is at most pi.
        size: The kernel's side in pixels, which is odd and at most 101, or a range to draw from. The default is 21.
        p: The chance that an image is filtered.
    """

    cutoff: tuple[float, float] | float = (np.pi / 3, np.pi)

    def __post_init__(self) -> None:
        super().__post_init__()
        options.settle(self, cutoff=options.span("cutoff", self.cutoff, 0.01, np.pi))

    def values(self, draws: Draws) -> Values:
        return self._sizes(draws) | {"cutoff": draws.uniform(*ends(self.cutoff))}

    def _weights(self, values: Values, down: Doubles, across: Doubles) -> Doubles:
        phases = values["cutoff"] * np.maximum(np.hypot(down, across), 1e-9)
        return np.asarray(special.j1(phases) / phases)
