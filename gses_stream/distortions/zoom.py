"""Zoom blur: the mean of the image and of its centre enlarged by a series of factors."""

import numpy as np
from numpy.typing import NDArray

from gses_stream.distortions.record import Distortion, Group, by_severity
from gses_stream.distortions.tables import cached_for_recent_sizes, zoomed_crop
from gses_stream.kernels.language import (
    Bytes,
    Floats,
    FloatScratch,
    IntScratch,
    Kernel,
    at,
    barrier,
    f32,
    i32,
    lanes,
    rows,
)
from gses_stream.kernels.launches import Launches
from gses_stream.kernels.pixels import floor_level, lerp, read_between_rows

_STOP_AND_STEP = ((1.11, 0.01), (1.16, 0.01), (1.21, 0.02), (1.26, 0.02), (1.31, 0.03))
# The first factor is 1. The kernel counts the image twice in its place.
_FACTORS = [np.arange(1, stop, step)[1:] for stop, step in _STOP_AND_STEP]
_LAYER_COUNTS = by_severity([len(factors) for factors in _FACTORS])


@cached_for_recent_sizes
def _layers(height: int, width: int, severity: int) -> list[NDArray[np.float32]]:
    """For each factor, down and across: its crop's start, the source pixels per pixel, and the pixels covered."""
    factors, sides = _FACTORS[severity - 1][:, None], np.array([height, width])
    crop, _, step, covered = zoomed_crop(sides, factors)
    return [np.concatenate([(sides - crop) // 2, step, np.minimum(covered, sides)], axis=1, dtype=np.float32)]


@Kernel
def average_zooms(
    out: Bytes,
    image: Bytes,
    height: int,
    width: int,
    layers: Floats,
    layer_count: int,
    total: FloatScratch,
    lefts: IntScratch,
) -> None:
    fractions = at(total, 3 * width)
    row = at(fractions, width)
    for y in rows(height):
        for j in lanes(3 * width):
            total[j] = f32(2) * f32(image[3 * width * y + j])
        for index in range(layer_count):
            layer = at(layers, 6 * index)
            if y >= i32(layer[4]):
                continue
            top = layer[0]
            left = layer[1]
            down = layer[2]
            across = layer[3]
            read_between_rows(row, image, height, width, top + f32(y) * down)
            count = i32(layer[5])
            for x in lanes(count):
                column = left + f32(i32(x)) * across
                lefts[x] = 3 * i32(column)
                fractions[x] = column - f32(i32(column))
            for x in lanes(count):
                pair = at(row, lefts[x])
                fraction = fractions[x]
                red = lerp(pair[0], pair[3], fraction)
                green = lerp(pair[1], pair[4], fraction)
                blue = lerp(pair[2], pair[5], fraction)
                total[3 * x] += red
                total[3 * x + 1] += green
                total[3 * x + 2] += blue
        barrier()
        for j in lanes(3 * width):
            out[3 * width * y + j] = floor_level(total[j] / f32(layer_count + 2))


def sample(launches: Launches, group: Group) -> None:
    (layers,) = launches.upload_each(_layers, group.height, group.width, group.severity)
    scratch = 7 * group.width + 3, group.width
    launches.add(average_zooms, group.chain, *group.pixels, layers, _LAYER_COUNTS[group.severity], *scratch)


ZOOM = Distortion("zoom_blur", sample, cost=40)
