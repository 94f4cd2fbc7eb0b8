"""Fog: a plasma fractal over the image. A version makes one, and a sample draws from its law near each position."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gses_stream.distortions.depth import floor_value
from gses_stream.distortions.record import Distortion, Group, by_severity, reads_whole
from gses_stream.distortions.tables import Doubles, as_levels, fixed_uniform, quantiles, uniform
from gses_stream.kernels.draws import random_bits
from gses_stream.kernels.language import (
    Bytes,
    Floats,
    FloatScratch,
    Kernel,
    Key,
    Levels,
    at,
    barrier,
    f32,
    helper,
    i32,
    lanes,
    rows,
    u32,
)
from gses_stream.kernels.launches import Column, Launches
from gses_stream.kernels.pixels import lerp
from gses_stream.kernels.totals import totals

_STRENGTH_AND_DECAY = by_severity(((1.5, 2.0), (2.0, 2.0), (2.5, 1.7), (2.5, 1.5), (3.0, 1.4)))
# Each octave is at most about half as strong as the last, so a small fractal has the law of any larger one.
_SIMULATED_SIDE = 64
_SIMULATED_FRACTALS = 512
_CELLS = _SIMULATED_SIDE // 2
_QUANTILE_BITS = 8
# Each finer octave would move a pixel by under half a level, so a larger fractal is interpolated from this one.
_LARGEST_SIDE = 256


def _fractals(
    decay: float, final_side: int, count: int, draw: Callable[[tuple[int, ...], int], Doubles]
) -> NDArray[np.float32]:
    """Diamond-square fractals on a torus, each scaled to [0, 1]. Every round doubles the resolution."""
    field = np.zeros((1, 1, count), np.float32)
    roughness = 1.0
    while (side := len(field)) < final_side:
        jitter = (roughness * (2 * draw((3, *field.shape), side) - 1)).astype(np.float32)
        along_rows, along_columns = field + np.roll(field, -1, 1), field + np.roll(field, -1, 0)
        centres = (along_rows + np.roll(along_rows, -1, 0)) / 4 + jitter[0]
        finer = np.empty((2 * side, 2 * side, count), np.float32)
        finer[::2, ::2], finer[1::2, 1::2] = field, centres
        finer[::2, 1::2] = (along_rows + centres + np.roll(centres, 1, 0)) / 4 + jitter[1]
        finer[1::2, ::2] = (along_columns + centres + np.roll(centres, 1, 1)) / 4 + jitter[2]
        field = finer
        roughness /= decay**2
    field -= field.min(axis=(0, 1))
    field /= field.max(axis=(0, 1))
    return field


def _heights(decay: float) -> NDArray[np.uint8]:
    """Quantiles of the fractal's height, from 0 to 255, at the centre of each cell of a grid over it."""
    centres = _fractals(decay, _SIMULATED_SIDE, _SIMULATED_FRACTALS, fixed_uniform)[1::2, 1::2]
    # The law is the same after mirroring, transposing or negating, which multiplies the sample by 16.
    half = _CELLS // 2
    mirrored = np.concatenate([centres[::down, ::across][:half, :half] for down in (1, -1) for across in (1, -1)], 2)
    pooled = np.concatenate([mirrored, mirrored.transpose(1, 0, 2)], axis=2)
    quarter = quantiles(np.concatenate([pooled, 1 - pooled], axis=2), 2**_QUANTILE_BITS)
    return as_levels(255 * np.pad(quarter, ((0, half), (0, half), (0, 0)), "symmetric"))


def _octaves(group: Group) -> Column:
    """The fractal's side is the next power of two."""
    return np.frexp(np.maximum(group.height, group.width) - 1)[1]


def _strength(group: Group) -> Column:
    """For a fog whose heights run to 255, in the images' own values."""
    return _STRENGTH_AND_DECAY[0, group.severity] * (np.iinfo(group.levels).max // 255)


def _brightest(launches: Launches, group: Group) -> Column:
    layout = group.height, 3 * group.width, 3 * group.width
    return totals(launches, group.chain, group.image, *layout, greatest=True, levels=group.levels)


@helper
def _gain(brightest: Floats, strength: float) -> float:
    level = f32(max(brightest[0], brightest[1], brightest[2]))
    return level / (level + f32(255) * strength)


@helper
def _fogged(out: Levels, level: int, fog: float, strength: float, gain: float) -> Any:
    return floor_value(out, (f32(level) + strength * fog) * gain)


@Kernel
def add_fog(
    out: Levels,
    image: Levels,
    height: int,
    width: int,
    stride: int,
    top: int,
    left: int,
    whole_width: int,
    brightest: Floats,
    strength: float,
    heights: Bytes,
    octaves: int,
    key: Key,
) -> None:
    gain = _gain(brightest, strength)
    for y in rows(height):
        cells = at(heights, (_CELLS * (((top + y) * _CELLS) >> octaves)) << _QUANTILE_BITS)
        source = at(image, y * stride)
        target = at(out, 3 * width * y)
        for x in lanes(width):
            cell = at(cells, (((left + x) * _CELLS) >> octaves) << _QUANTILE_BITS)
            bits = random_bits(key, (top + y) * whole_width + left + x)
            for channel in range(3):
                target[3 * x + channel] = cell[i32(bits >> u32(_QUANTILE_BITS * channel)) & (2**_QUANTILE_BITS - 1)]
        barrier()
        for j in lanes(3 * width):
            target[j] = _fogged(out, source[j], f32(target[j]), strength, gain)


def sample(launches: Launches, group: Group) -> None:
    strength, decay = _strength(group), _STRENGTH_AND_DECAY[1, group.severity]
    fog = _brightest(launches, group), strength, launches.constant(_heights, decay), _octaves(group)
    kernel = add_fog.variant(group.levels)
    launches.add(kernel, group.chain, *group.shown_pixels, *group.frame.shown[:2], group.width, *fog, group.key)


@Kernel
def add_fog_field(
    out: Levels,
    image: Levels,
    height: int,
    width: int,
    stride: int,
    top: int,
    left: int,
    brightest: Floats,
    strength: float,
    field: Floats,
    side: int,
    step: float,
    fog: FloatScratch,
) -> None:
    """`field` is a torus of `side` points each way, `step` of them to a pixel."""
    gain = _gain(brightest, strength)
    points = at(fog, width)
    for y in rows(height):
        down = f32(top + y) * step
        upper = i32(down)
        above = at(field, side * upper)
        below = at(field, side * ((upper + 1) & (side - 1)))
        barrier()
        for j in lanes(side + 1):
            points[j] = f32(255) * lerp(above[j & (side - 1)], below[j & (side - 1)], down - f32(upper))
        barrier()
        for x in lanes(width):
            across = f32(left + x) * step
            point = i32(across)
            fog[x] = lerp(points[point], points[point + 1], across - f32(point))
        source = at(image, y * stride)
        target = at(out, 3 * width * y)
        for x in lanes(width):
            thickness = fog[x]
            for channel in range(3):
                target[3 * x + channel] = _fogged(out, source[3 * x + channel], thickness, strength, gain)


def _drawn_field(key: int, decay: float, side: int) -> list[NDArray[np.float32]]:
    return [_fractals(decay, side, 1, functools.partial(uniform, key))]


def version(launches: Launches, group: Group) -> None:
    strength, decay = _strength(group), _STRENGTH_AND_DECAY[1, group.severity]
    covered = 2 ** np.maximum(_octaves(group), 1)  # a single point would have no range to scale
    side = np.minimum(covered, _LARGEST_SIDE)
    (field,) = launches.upload_each(_drawn_field, group.key, decay, side)
    fog = _brightest(launches, group), strength, field, side, side / covered
    top, left, _, width = group.frame.shown
    kernel = add_fog_field.variant(group.levels)
    launches.add(kernel, group.chain, *group.shown_pixels, top, left, *fog, width + side + 1)


FOG = Distortion("fog", sample, version, reads=reads_whole, takes_16_bits=True)
