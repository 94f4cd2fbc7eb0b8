"""The last step: levels become a batch's values, in its type and its memory layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream import options
from gses_stream.errors import OptionError
from gses_stream.kernels.language import Fixed, Kernel, Levels, at, i32, lanes, rows
from gses_stream.kernels.launches import Launches
from gses_stream.kernels.pixels import as_value
from gses_stream.render.regions import PEAKS, Canvases, Colour

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The kernel only copies values from a table, so it holds the 16-bit floats as their bits.
_STORED_AS: dict[str, type] = {"float32": np.float32, "float16": np.uint16, "bfloat16": np.uint16, "uint8": np.uint8}
_BLANK = 256  # the place, after a channel's levels, of its value outside the image


@dataclass(frozen=True, kw_only=True)
class Output:
    """The type, normalisation and memory layout of a loader's images, for its `output` argument.

    Args:
        dtype: "float32", "float16" or "bfloat16" for values in [0, 1], or "uint8" for values from 0 to 255. torch's
            dtypes work too. The default is "uint8" in the "yolo" format, and "float32" otherwise.
        normalize: Whether to subtract `mean` and divide by `std`. By default, only the "detr" format does.
        mean: One value, or one each for R, G and B, on a scale where white is 1. The default is ImageNet's. Give `mean`
            and `std` together, which turns `normalize` on.
        std: The standard deviations, given in the same way as `mean`.
        channels_last: Use torch's memory format of that name. The shape stays [..., 3, H, W].
    """

    dtype: Any = None
    normalize: bool | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    channels_last: bool = False

    def __post_init__(self) -> None:
        options.flag("channels_last", self.channels_last)
        if self.normalize is not None:
            options.flag("normalize", self.normalize)
        if self.dtype is not None:
            options.settle(self, dtype=options.choice("dtype", str(self.dtype).removeprefix("torch."), _STORED_AS))
        if self.mean is not None or self.std is not None:
            if self.mean is None or self.std is None or self.normalize is False:
                raise OptionError("mean and std go together, and not with normalize=False")
            mean = tuple(options.number("mean", each, 0, 1) for each in options.several("mean", self.mean, 3))
            std = tuple(options.number("std", each, 1e-4, 1) for each in options.several("std", self.std, 3))
            options.settle(self, normalize=True, mean=mean, std=std)


@Kernel
def write_planes(
    out: Levels,
    canvas_height: int,
    canvas_width: int,
    table: Levels,
    image: Levels,
    height: int,
    width: int,
    pitch: Fixed,
    peak: Fixed,
) -> None:
    """With a peak, a value is a level's share of it, which is quicker than the table and suits any depth."""
    plane = canvas_height * canvas_width if pitch == 1 else 1
    for y in rows(canvas_height):
        covered = width if y < height else 0
        for channel in range(3):
            row = at(out, y * canvas_width * pitch + channel * plane)
            source = at(image, (channel * height + y) * width)
            values = at(table, channel * (_BLANK + 1))
            for x in lanes(covered):
                row[x * pitch] = as_value(row, source[x], peak) if peak else values[i32(source[x])]
            for x in lanes(canvas_width - covered):
                row[(covered + x) * pitch] = values[_BLANK]


def _table(dtype: str, mean: tuple[float, ...], std: tuple[float, ...], blank: Colour | None) -> NDArray[Any]:
    values: NDArray[Any] = np.tile(np.arange(_BLANK + 1, dtype=np.float32), (3, 1))
    values[:, _BLANK] = blank or 0
    if dtype != "uint8":
        values = (values / 255 - np.array(mean, np.float32)[:, None]) / np.array(std, np.float32)[:, None]
    if blank is None:
        values[:, _BLANK] = 0
    return stored(values, dtype)


def stored(values: NDArray[np.float32], dtype: str) -> NDArray[Any]:
    if dtype == "bfloat16":  # the upper half of a float32, rounded to even
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return values.astype(dtype).view(_STORED_AS[dtype])


class Writer(NamedTuple):
    """An `Output` with nothing left open."""

    dtype: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    blank: Colour | None  # what lies outside the image; None is 0 after normalising
    channels_last: bool

    @classmethod
    def of(cls, output: Output | None, dtype: str, normalize: bool, blank: Colour | None) -> "Writer":
        if not isinstance(output := Output() if output is None else output, Output):
            raise OptionError(f"output must be a gs.Output(...), not {output!r}")
        dtype, normalize = output.dtype or dtype, normalize if output.normalize is None else output.normalize
        if not normalize:
            return cls(dtype, (0, 0, 0), (1, 1, 1), blank, output.channels_last)
        if dtype == "uint8":
            raise OptionError("uint8 images cannot be normalised; pass a float dtype, or normalize=False")
        mean, std = output.mean or IMAGENET_MEAN, output.std or IMAGENET_STD
        return cls(dtype, tuple(np.ravel(mean)), tuple(np.ravel(std)), blank, output.channels_last)

    @property
    def stored_as(self) -> type:
        return _STORED_AS[self.dtype]

    @property
    def is_plain(self) -> bool:
        """Whether the values are planes of levels or of float32 shares, which painting can write by itself."""
        unchanged = self.mean == (0, 0, 0) and self.std == (1, 1, 1)
        return unchanged and self.dtype in ("uint8", "float32") and not self.channels_last

    def write(self, launches: Launches, out: Canvases, painted: Canvases) -> None:
        """Each painted image goes to the top left of its canvas in the batch."""
        peak = PEAKS[painted.dtype] if self.is_plain and self.dtype == "float32" else 0
        kernel = write_planes.variant(self.stored_as, image=painted.dtype, pitch=1 + 2 * self.channels_last, peak=peak)
        table = launches.constant(_table, self.dtype, self.mean, self.std, self.blank)
        target, image = (out.address, out.height, out.width), (painted.address, painted.height, painted.width)
        launches.add(kernel, np.arange(len(out.address)), *target, table, *image)
