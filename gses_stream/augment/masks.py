"""Instance masks: from COCO's three encodings to a window of the canvas. The work follows the object's size."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from gses_stream import limits
from gses_stream.augment import planar
from gses_stream.augment.planar import Map, Outline
from gses_stream.frames import Window
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Bytes, Kernel, at, f32, i32, lanes, rows, u8

Runs = NDArray[np.int64]  # the lengths of runs down the columns: background, object, background and so on
_MOST_DIGITS = 7


class Stencil(NamedTuple):
    """A mask that is 0 outside `window`."""

    window: Window
    values: NDArray[np.uint8]

    def extent(self) -> planar.Box:
        down, across = (np.flatnonzero(self.values.any(axis=axis)) for axis in (1, 0))
        if not len(down):
            return 0, 0, 0, 0
        top, left = self.window[:2]
        return left + across[0], top + down[0], left + across[-1] + 1, top + down[-1] + 1


EMPTY = Stencil(Window(0, 0, 0, 0), np.zeros((0, 0), np.uint8))


def _unpacked(text: bytes) -> Runs:
    """Each character holds five bits, and a sixth for "more". From the fourth on, a run adds to the last but one."""
    digits = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    if not len(digits) or digits[-1] & 32 or (digits >> 6).any():
        raise ValueError("its RLE string is malformed")
    bounds = np.concatenate([[0], np.flatnonzero(digits < 32) + 1])
    starts, lengths = bounds[:-1], bounds[1:] - bounds[:-1]
    if lengths.max() > _MOST_DIGITS:
        raise ValueError("its RLE string is malformed")
    runs: Runs = np.add.reduceat((digits & 31) << 5 * (np.arange(len(digits)) - starts.repeat(lengths)), starts)
    runs -= (digits[bounds[1:] - 1] >> 4) << 5 * lengths  # the last digit's top bit is the sign
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def polygons_with_area(polygons: list[Any]) -> list[Any]:
    """Fewer than three points have none, and pycocotools would take two for a box."""
    return [polygon for polygon in polygons if not isinstance(polygon, list) or len(polygon) >= 6]


def runs_of_polygons(polygons: list[list[float]], height: int, width: int) -> Runs:
    """Exactly the pixels that COCO's evaluation takes."""
    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError("a polygon has an odd number of coordinates")
    if not (polygons := polygons_with_area(polygons)):
        return np.array([height * width])
    if max(max(max(polygon), -min(polygon)) for polygon in polygons) > 2 * limits.MAX_SIDE:
        raise ValueError("a polygon reaches far outside the image")
    parts = coco_mask.frPyObjects(polygons, height, width)
    return _unpacked((coco_mask.merge(parts) if len(parts) > 1 else parts[0])["counts"])


def runs_of_rle(counts: str | list[int], size: tuple[int, int], height: int, width: int) -> Runs:
    if size != (height, width):
        raise ValueError(f"its RLE is {size[1]} x {size[0]}, and the image is {width} x {height}")
    runs = _unpacked(counts.encode()) if isinstance(counts, str) else np.array(counts, np.int64)
    if runs.sum() != height * width or runs.min() < 0:
        raise ValueError("its RLE's runs do not add up to the image's area")
    return runs


def as_rle(mask: NDArray[Any]) -> dict[str, Any]:
    """COCO's compressed form, as plain JSON values."""
    encoded = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": list(mask.shape), "counts": encoded["counts"].decode()}


@Kernel
def sample_nearest(
    out: Bytes,
    height: int,
    width: int,
    values: Bytes,
    source_height: int,
    source_width: int,
    row_step: int,
    column_step: int,
    xx: float,
    xy: float,
    x0: float,
    yx: float,
    yy: float,
    y0: float,
) -> None:
    """Beyond the source there is 0."""
    for y in rows(height):
        row = at(out, y * width)
        first_x = xy * f32(y) + x0
        first_y = yy * f32(y) + y0
        for x in lanes(width):
            across = xx * f32(x) + first_x
            down = yx * f32(x) + first_y
            if across >= f32(0) and down >= f32(0) and across < f32(source_width) and down < f32(source_height):
                row[x] = values[i32(down) * row_step + i32(across) * column_step]
            else:
                row[x] = u8(0)


def sampled(device: Device, mask: NDArray[np.uint8], move: Map, window: Window) -> NDArray[np.uint8]:
    """That window of the moved mask, which is contiguous by rows or by columns."""
    out: NDArray[np.uint8] = device.xp.empty(window[2:], np.uint8)
    values = mask if mask.flags.c_contiguous else mask.T
    height, width = mask.shape
    steps = (width, 1) if values is mask else (1, height)
    arguments: tuple[Any, ...] = out, *window[2:], values, height, width, *steps, *move.sources_of(window)
    device.run(sample_nearest, window.height, *arguments)
    return out


def stencil(device: Device, runs: Runs, source_height: int, move: Map, visible: Outline) -> Stencil:
    """The mask once it is moved, and cut to `visible`."""
    edges = runs.cumsum()[: len(runs) & ~1]  # where each run of the object starts, and where it ends
    if not len(edges):
        return EMPTY
    edges[1::2] -= 1
    columns, heights = np.divmod(edges, source_height)
    left, right = int(columns[0]), int(columns[-1]) + 1
    wraps = (columns[::2] != columns[1::2]).any()
    top, bottom = (0, source_height) if wraps else (int(heights.min()), int(heights.max()) + 1)
    reach = planar.bounds(move.move(planar.corners(left, top, right, bottom)))
    window = planar.pixels_in(planar.overlap(reach, planar.bounds(visible)))
    if not window.height or not window.width:
        return EMPTY
    lengths = np.append(runs[: len(edges)], right * source_height - edges[-1] - 1)
    lengths[0] -= left * source_height
    strip = (np.arange(len(lengths)) & 1).astype(np.uint8).repeat(lengths).reshape(-1, source_height).T
    values = sampled(device, strip, Map.shift(left, 0).then(move), window)
    if not planar.is_box(visible):
        spans, across = planar.row_spans(visible, window), np.arange(window.width, dtype=np.int32)
        values &= (across >= spans[:, :1]) & (across < spans[:, 1:])
    return Stencil(window, values)
