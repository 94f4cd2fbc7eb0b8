"""Pixelate: shrink with a box filter, then enlarge by repeating pixels, on Pillow's grid."""

import functools

import numpy as np
from numpy.typing import NDArray

from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array, Bytes, Floats, Ints, Kernel, at, barrier, f32, lanes, rows, worker
from gses_stream.kernels.pixels import clear, nearest_level

_SHRINK = (0.6, 0.5, 0.4, 0.3, 0.25)


@functools.lru_cache(maxsize=1024)
def _grid(length: int, severity: int) -> NDArray[np.int32]:
    """Along one axis, for each box and one past the last: the first pixel that it averages, and that it fills."""
    boxes = max(int(length * _SHRINK[severity - 1]), 1)
    averaged_from = (np.arange(boxes + 1) * length * 2 + boxes) // (2 * boxes)
    # A running sum, as in Pillow: its rounding decides the pixels that lie midway between two boxes.
    steps = np.full(length, boxes / length)
    steps[0] /= 2
    filled_from = np.searchsorted(steps.cumsum().astype(int), np.arange(boxes + 1))
    return np.stack([averaged_from, filled_from], axis=1).astype(np.int32)


@Kernel
def fill_boxes(
    out: Bytes, image: Bytes, width: int, grids: Ints, box_rows: int, box_columns: int, scratch: Floats
) -> None:
    means = at(scratch, worker() * 3 * width)
    for box_row in rows(box_rows):
        band = at(grids, 2 * box_row)
        clear(means, 3 * width)
        for y in range(band[0], band[2]):
            for j in lanes(3 * width):
                means[j] += f32(image[3 * width * y + j])
        band_height = f32(band[2] - band[0])
        for j in lanes(3 * width):
            means[j] = f32(nearest_level(means[j] / band_height))
        barrier()
        first_row = at(out, 3 * width * band[1])
        for box_column in lanes(box_columns):
            box = at(grids, 2 * (box_rows + 1 + box_column))
            red, green, blue = f32(0), f32(0), f32(0)
            for x in range(box[0], box[2]):
                red, green, blue = red + means[3 * x], green + means[3 * x + 1], blue + means[3 * x + 2]
            box_width = f32(box[2] - box[0])
            for x in range(box[1], box[3]):
                first_row[3 * x] = nearest_level(red / box_width)
                first_row[3 * x + 1] = nearest_level(green / box_width)
                first_row[3 * x + 2] = nearest_level(blue / box_width)
        barrier()
        for y in range(band[1] + 1, band[3]):
            for j in lanes(3 * width):
                out[3 * width * y + j] = first_row[j]


def sample(device: Device, image: Array, severity: int, key: int) -> Array:
    height, width, _ = image.shape
    down, across = _grid(height, severity), _grid(width, severity)
    box_rows, box_columns = len(down) - 1, len(across) - 1
    grids = device.xp.asarray(np.concatenate([down, across]))
    out = device.xp.empty_like(image)
    device.run(
        fill_boxes, box_rows, out, image, width, grids, box_rows, box_columns, device.scratch(box_rows, 3 * width)
    )
    return out
