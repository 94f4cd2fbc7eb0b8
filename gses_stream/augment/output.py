"""The last step: levels become a batch's values, in its type and its memory layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream import options
from gses_stream.augment.regions import Colour
from gses_stream.errors import OptionError
from gses_stream.frames import Orientation
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array, Bytes, Kernel, Levels, at, i32, lanes, rows

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The kernel only copies values from a table, so it holds the 16-bit floats as their bits.
_STORED_AS: dict[str, type] = {"float32": np.float32, "float16": np.uint16, "bfloat16": np.uint16, "uint8": np.uint8}
_BLANK = 256  # the place, after a channel's levels, of its value outside the image


@dataclass(frozen=True, kw_only=True)
class Output:
    """How a loader's images are stored. What is left at None follows the format.

    Args:
        dtype: "float32", "float16" or "bfloat16" for values in [0, 1], or "uint8"; by name or as torch's.
        normalize: Whether to subtract `mean` and divide by `std`. Giving those turns it on.
        mean: For R, G and B in [0, 1]. The default is ImageNet's.
        std: Likewise.
        channels_last: Keep each pixel's channels together in memory. The shape stays [..., 3, H, W].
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
def write_values(
    out: Levels,
    plane: int,
    pitch: int,
    canvas_height: int,
    canvas_width: int,
    table: Levels,
    image: Bytes,
    start: int,
    channel_step: int,
    row_step: int,
    column_step: int,
    top: int,
    bottom: int,
    left: int,
    right: int,
) -> None:
    for y in rows(canvas_height):
        reds = at(out, y * canvas_width * pitch)
        greens = at(reds, plane)
        blues = at(greens, plane)
        covered = right - left if y >= top and y < bottom else 0
        for x in lanes(covered):
            pixel = at(image, start + y * row_step + (left + x) * column_step)
            red = table[i32(pixel[0])]
            green = table[_BLANK + 1 + i32(pixel[channel_step])]
            blue = table[2 * _BLANK + 2 + i32(pixel[2 * channel_step])]
            reds[(left + x) * pitch] = red
            greens[(left + x) * pitch] = green
            blues[(left + x) * pitch] = blue
        for x in lanes(canvas_width - covered):
            place = (x if x < left else x + covered) * pitch
            reds[place] = table[_BLANK]
            greens[place] = table[2 * _BLANK + 1]
            blues[place] = table[3 * _BLANK + 2]


WRITERS: dict[type, Kernel[...]] = {
    np.uint8: write_values,
    np.uint16: write_values.deep,
    np.float32: Kernel(write_values.function, np.float32),
}


def _table(dtype: str, mean: tuple[float, ...], std: tuple[float, ...], blank: Colour | None) -> NDArray[Any]:
    values: NDArray[Any] = np.tile(np.arange(_BLANK + 1, dtype=np.float32), (3, 1))
    values[:, _BLANK] = blank or 0
    if dtype != "uint8":
        values = (values / 255 - np.array(mean, np.float32)[:, None]) / np.array(std, np.float32)[:, None]
    if blank is None:
        values[:, _BLANK] = 0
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
        """Whether the values are planes of levels or of float32 shares, which the letterbox writes by itself."""
        unchanged = self.mean == (0, 0, 0) and self.std == (1, 1, 1)
        return unchanged and self.dtype in ("uint8", "float32") and not self.channels_last

    def write(
        self,
        device: Device,
        out: Array,
        canvas: tuple[int, int],
        image: Array,
        planar: bool,
        orientation: Orientation = Orientation(),  # noqa: B008
        corner: tuple[int, int] = (0, 0),
    ) -> None:
        """Fill `out`, the flat values of a canvas, with a contiguous CHW or HWC image whose corner is at `corner`."""
        height, width = image.shape[1:] if planar else image.shape[:2]
        channel_step, steps = (height * width, (width, 1)) if planar else (1, (3 * width, 3))
        start, row_step, column_step = orientation.walk(height, width, *steps)
        height, width = orientation.size(height, width)
        (top, left), (tall, wide) = corner, canvas
        source = image, start - top * row_step - left * column_step, channel_step, row_step, column_step
        covered = top, top + height, min(max(left, 0), wide), min(max(left + width, 0), wide)
        layout = (1, 3) if self.channels_last else (tall * wide, 1)
        table = device.table(_table, *self[:4])
        device.run(WRITERS[out.dtype.type], tall, out, *layout, tall, wide, table, *source, *covered)
