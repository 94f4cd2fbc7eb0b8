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
from gses_stream.kernels.language import Array, Bytes, Ints, Kernel, Levels, at, helper, i32, lanes, rows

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


@helper
def _write_row(
    out: Levels, pitch: int, length: int, table: Levels, image: Bytes, step: int, left: int, covered: int
) -> None:
    """One channel. `image` starts at the value that goes to the column `left`."""
    inside = at(out, left * pitch)
    for x in lanes(covered):
        inside[x * pitch] = table[i32(image[x * step])]
    for x in lanes(length - covered):
        out[(x if x < left else x + covered) * pitch] = table[_BLANK]


@Kernel
def write_planes(
    out: Levels,
    plane: int,
    pitch: int,
    canvas_height: int,
    canvas_width: int,
    table: Levels,
    image: Bytes,
    height: int,
    width: int,
) -> None:
    for y in rows(canvas_height):
        for channel in range(3):
            target = at(out, y * canvas_width * pitch + channel * plane)
            source = at(image, (channel * height + y) * width)
            values = at(table, channel * (_BLANK + 1))
            _write_row(target, pitch, canvas_width, values, source, 1, 0, width if y < height else 0)


@Kernel
def write_stack(
    out: Levels,
    plane: int,
    pitch: int,
    height: int,
    width: int,
    table: Levels,
    images: Bytes,
    count: int,
    channel_step: int,
    walks: Ints,
) -> None:
    """For each image, `walks` has its walk's start and two steps, and how far it moves down and to the right."""
    for row in rows(count * height):
        number = row // height
        y = row - number * height
        walk = at(walks, 5 * number)
        source_y = y - walk[3]
        left = min(max(walk[4], 0), width)
        covered = max(min(walk[4], 0) + width - left, 0) if source_y >= 0 and source_y < height else 0
        target = at(out, 3 * number * height * width + y * width * pitch)
        source = at(images, 3 * number * height * width + walk[0] + source_y * walk[1] + (left - walk[4]) * walk[2])
        for channel in range(3):
            values = at(table, channel * (_BLANK + 1))
            channel_row = at(source, channel * channel_step)
            _write_row(at(target, channel * plane), pitch, width, values, channel_row, walk[2], left, covered)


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

    def _target(self, device: Device, out: Array, height: int, width: int) -> tuple[Array, int, int, int, int, Array]:
        layout = (1, 3) if self.channels_last else (height * width, 1)
        return out, *layout, height, width, device.table(_table, *self[:4])

    def write(self, device: Device, out: Array, canvas: tuple[int, int], image: Array) -> None:
        """Fill `out`, the flat values of a canvas, with a contiguous CHW image at its top left."""
        target, (_, height, width) = self._target(device, out, *canvas), image.shape
        device.run(write_planes.for_levels_of(out), canvas[0], *target, image, height, width)

    def write_all(
        self,
        device: Device,
        out: Array,
        images: list[Array],
        planar: bool,
        orientations: list[Orientation],
        shifts: NDArray[np.integer],
    ) -> None:
        """Fill `out` with CHW or HWC images of one size, each turned and then moved down and to the right."""
        xp, (height, width) = device.xp, images[0].shape[1:] if planar else images[0].shape[:2]
        channel_step, steps = (height * width, (width, 1)) if planar else (1, (3 * width, 3))
        walks = {each: each.walk(height, width, *steps) for each in set(orientations)}
        moves = np.concatenate([[walks[each] for each in orientations], shifts], axis=1, dtype=np.int32)
        stack = xp.ascontiguousarray(xp.concatenate(images) if len(images) > 1 else images[0])
        height, width = orientations[0].size(height, width)
        source = stack, len(images), channel_step, xp.asarray(moves)
        device.run(
            write_stack.for_levels_of(out), len(images) * height, *self._target(device, out, height, width), *source
        )
