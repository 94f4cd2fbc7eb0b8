"""Gaussian and Poisson noise. A value's draw depends on its place in the whole image, whatever window is computed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy import special

from gses_stream import options
from gses_stream.degradations.step import Drawn, Occasional, Values, Work, chance_of
from gses_stream.distortions.depth import DEEPER
from gses_stream.distortions.tables import midpoints
from gses_stream.kernels.draws import high_half, normal, random_bits
from gses_stream.kernels.language import (
    Fixed,
    Floats,
    Kernel,
    Key,
    Words,
    at,
    f32,
    f64,
    helper,
    i32,
    i64,
    lanes,
    rows,
    u32,
)
from gses_stream.kernels.launches import Column, Launches
from gses_stream.kernels.pixels import nearest_level
from gses_stream.ops.draws import Draws
from gses_stream.options import ends
from gses_stream.render.images import Images

_QUANTILE_BITS = 11
_GAUSSIAN, _POISSON_8, _POISSON_16 = range(3)
_MOST_PHOTONS = 10_000


@helper
def _place(top: int, left: int, whole_width: int) -> int:
    return u32(i64(3) * (i64(top) * i64(whole_width) + i64(left)))


@helper
def _clipped(value: float, clips: int) -> float:
    return min(max(value, f32(0)), f32(1)) if clips else value


@helper
def _count(counts: Words, row: int, bits: int) -> float:
    return f32(counts[(row << _QUANTILE_BITS) + i32(bits >> u32(32 - _QUANTILE_BITS))])


@helper
def _noise(value: float, counts: Words, photons: float, bits: int, law: int) -> float:
    """Photons are counted at the nearest stored level. A 16-bit one's are an 8-bit one's plus those of the rest."""
    if law == _GAUSSIAN:
        noise = normal(high_half(bits))
    elif law == _POISSON_16:
        word = i32(min(max(value * f32(65535) + f32(0.5), f32(0)), f32(65535)))
        rest = _count(counts, i32(256 + word % DEEPER), u32(bits << u32(_QUANTILE_BITS)))
        noise = (_count(counts, i32(word // DEEPER), bits) + rest) / photons - f32(word) * f32(1 / 65535)
    else:
        level = i32(nearest_level(value * f32(255)))
        noise = _count(counts, level, bits) / photons - f32(level) * f32(1 / 255)
    return noise


@Kernel
def add_noise(
    out: Floats,
    image: Floats,
    height: int,
    width: int,
    stride: int,
    top: int,
    left: int,
    whole_width: int,
    grey: int,
    clips: int,
    key: Key,
    counts: Words,
    photons: float,
    gain: float,
    law: Fixed,
) -> None:
    for y in rows(height):
        first = _place(top + y, left, whole_width)
        source = at(image, y * stride)
        target = at(out, 3 * width * y)
        for j in lanes(0 if grey else 3 * width):
            noise = _noise(source[j], counts, photons, random_bits(key, first + u32(j)), law)
            target[j] = _clipped(source[j] + gain * noise, clips)
        for x in lanes(width if grey else 0):
            pixel = at(source, 3 * x)
            # These products are exact, so both devices round alike and count the same photons.
            luma = f32((f64(299) * pixel[0] + f64(587) * pixel[1] + f64(114) * pixel[2]) / f64(1000))
            noise = _noise(luma, counts, photons, random_bits(key, first + u32(3 * x)), law)
            for channel in range(3):
                target[3 * x + channel] = _clipped(pixel[channel] + gain * noise, clips)


def _photon_counts(photons: float, is_deep: bool) -> NDArray[np.uint16]:
    """Equally likely ones for each 8-bit level, and then for each rest of a 16-bit one."""
    shares = np.append(np.arange(256) / 255, np.arange(DEEPER * is_deep) / 65535)
    at_most = special.pdtr(np.arange(int(photons + 6 * photons**0.5) + 8), shares[:, None] * photons)
    return np.array([row.searchsorted(midpoints(2**_QUANTILE_BITS)) for row in at_most], np.uint16)


@dataclass(frozen=True, kw_only=True)
class Noise(Occasional, ABC):
    keeps_grey: ClassVar[bool] = True
    cost: ClassVar[int] = 6

    grey: float = 0.0
    clip: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        options.settle(self, grey=chance_of("grey", self.grey), clip=options.flag("clip", self.clip))

    def leaves_unclipped(self, was: bool) -> bool:
        return not self.clip

    @abstractmethod
    def _kernel(self, launches: Launches, values: Values, is_deep: bool) -> tuple[Kernel, tuple[Column, ...]]:
        """With its arguments after the key."""

    def add(self, launches: Launches, drawn: Drawn, work: Work) -> Images:
        kernel, own = self._kernel(launches, drawn.values, work.stored is np.uint16)
        out, grey = work.empty(launches), work.grey | drawn.values["grey"]
        images = out.address, work.images.address, out.height, out.width, work.images.stride
        place = *work.wanted[:2], drawn.size[1]
        launches.add(kernel, out.chain, *images, *place, grey, self.clip, drawn.key, *own)
        return out


@dataclass(frozen=True)
class GaussianNoise(Noise):
    """Adds white Gaussian noise to the input.

    Args:
        sigma: The noise's standard deviation, or a range to draw from. It is on the scale of 0 to 255, also for 16-bit
            images.
        grey: The chance that a colour image gets the same noise in all three channels. A grey image always does.
        clip: Clip the result to [0, 1]. Otherwise the noise reaches the batch unclipped and unrounded, unless `JPEG` or
            clipped noise follows.
        p: The chance that an image gets the noise.
    """

    sigma: tuple[float, float] | float

    def __post_init__(self) -> None:
        super().__post_init__()
        options.settle(self, sigma=options.span("sigma", self.sigma, 0, 1000))

    def values(self, draws: Draws) -> Values:
        return {"sigma": draws.uniform(*ends(self.sigma)), "grey": draws.chance(self.grey)}

    def _kernel(self, launches: Launches, values: Values, is_deep: bool) -> tuple[Kernel, tuple[Column, ...]]:
        return add_noise.variant(law=_GAUSSIAN), (0, 0.0, values["sigma"] / 255)


@dataclass(frozen=True)
class PoissonNoise(Noise):
    """Adds shot noise to the input: the noise of counting photons, which grows with the brightness.

    Args:
        photons: The mean number of photons that white stands for, from 0.1 to 10,000. Fewer photons give more noise.
        gain: A factor on the noise, or a range to draw from.
        grey: The chance that a colour image gets the same noise in all three channels. A grey image always does.
        clip: Clip the result to [0, 1]. Otherwise the noise reaches the batch unclipped and unrounded, unless `JPEG` or
            clipped noise follows.
        p: The chance that an image gets the noise.
    """

    photons: float = 256
    gain: tuple[float, float] | float = field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        photons = options.number("photons", self.photons, 0.1, _MOST_PHOTONS)
        options.settle(self, photons=photons, gain=options.span("gain", self.gain, 0, 100))

    def values(self, draws: Draws) -> Values:
        return {"gain": draws.uniform(*ends(self.gain)), "grey": draws.chance(self.grey)}

    def _kernel(self, launches: Launches, values: Values, is_deep: bool) -> tuple[Kernel, tuple[Column, ...]]:
        counts = launches.constant(_photon_counts, self.photons, is_deep)
        return add_noise.variant(law=_POISSON_16 if is_deep else _POISSON_8), (counts, self.photons, values["gain"])
