"""The steps that change the size: MATLAB's bicubic downscaling, and resizing by chance."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gses_stream import options
from gses_stream.columns import Integers
from gses_stream.degradations.step import Degradation, Drawn, Values, Work
from gses_stream.errors import OptionError
from gses_stream.frames import Window
from gses_stream.kernels.launches import Column, Launches
from gses_stream.ops.draws import Draws
from gses_stream.options import ends
from gses_stream.render import filters
from gses_stream.render.images import Images
from gses_stream.render.resample import resized

MAX_SCALE = 64
_MOST_ENLARGEMENT = 4
_FILTERS = {"area": filters.AREA, "bilinear": 0, "bicubic": filters.CUBIC}


class Resampling(Degradation, ABC):
    @abstractmethod
    def _filter(self, values: Values) -> Column: ...

    def needed(self, drawn: Drawn, wanted: Window) -> Window:
        step = drawn.size / drawn.new_size
        reach, (first, end) = filters.most_reach(self._filter(drawn.values), step), wanted.bounds
        start = np.maximum(np.floor((first + 0.5) * step - reach), 0).astype(np.int64)
        return Window(*start, *np.minimum(np.ceil((end - 0.5) * step + reach), drawn.size).astype(np.int64) - start)

    def add(self, launches: Launches, drawn: Drawn, work: Work) -> Images:
        step, out = drawn.size / drawn.new_size, work.empty(launches)
        first = (np.array(work.wanted[:2]) + 0.5) * step - work.held[:2]
        resized(launches, work.images, out, first[::-1], step[::-1], self._filter(drawn.values))
        return out


@dataclass(frozen=True)
class Downscale(Resampling):
    """Makes the input smaller as MATLAB's bicubic `imresize` does, which made the standard super-resolution datasets.

    It gives Set5's published inputs at x2, x3 and x4, to the last level.

    Args:
        scale: The whole number by which the height and the width are divided, from 1 to 64.
    """

    scale: int

    def __post_init__(self) -> None:
        options.settle(self, scale=options.whole("scale", self.scale, 1, MAX_SCALE))

    def takes(self, stored: type, is_first: bool) -> type:
        return stored if is_first else np.float32  # rounded, as those datasets' files are

    def share_after(self, before: float | None) -> float | None:
        return before and before / self.scale

    def values(self, draws: Draws) -> Values:
        return {"scale": np.full(len(draws.sample_keys), self.scale)}

    def new_size(self, values: Values, size: Integers, clean: Integers) -> Integers:
        return np.maximum(size // self.scale, 1)

    def _filter(self, values: Values) -> Column:
        return filters.MATLAB


@dataclass(frozen=True)
class Rescale(Resampling):
    """Resizes the input as torch's `interpolate` does, without antialiasing.

    Args:
        factor: The new sides as a share of the clean image's sides, whatever size earlier steps left. It is a number
            from 0.001 to 4, or a range to draw from.
        interpolation: "area", "bilinear" or "bicubic". Given several, each image draws one, and all are equally likely.
    """

    factor: tuple[float, float] | float
    interpolation: str | Sequence[str] = field(default=tuple(_FILTERS), kw_only=True)

    def __post_init__(self) -> None:
        listed = self.interpolation if isinstance(self.interpolation, list | tuple) else [self.interpolation]
        if not listed:
            raise OptionError(f"interpolation must name at least one of {', '.join(_FILTERS)}")
        options.settle(
            self,
            factor=options.span("factor", self.factor, 1e-3, _MOST_ENLARGEMENT),
            interpolation=tuple(options.choice("interpolation", each, _FILTERS) for each in listed),
        )

    def share_after(self, before: float | None) -> float | None:
        least, most = ends(self.factor)
        return float(least) if least == most else None

    def values(self, draws: Draws) -> Values:
        factor, chosen = draws.uniform(*ends(self.factor)), draws.whole(0, len(self.interpolation) - 1)
        return {"factor": factor, "interpolation": np.array(self.interpolation)[chosen]}

    def new_size(self, values: Values, size: Integers, clean: Integers) -> Integers:
        return np.asarray(np.maximum(np.rint(clean * values["factor"]), 1), np.int64)

    def _filter(self, values: Values) -> Column:
        return sum(code * (values["interpolation"] == name) for name, code in _FILTERS.items())
