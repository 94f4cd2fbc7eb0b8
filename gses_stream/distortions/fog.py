"""Fog: each value draws the height of a plasma fractal from that fractal's law near its position."""

import numpy as np
from numpy.typing import NDArray

from gses_stream.distortions.tables import as_levels, fixed_uniform, quantiles
from gses_stream.kernels.device import Device
from gses_stream.kernels.draws import random_bits
from gses_stream.kernels.language import Array, Bytes, Kernel, Key, at, barrier, f32, i32, lanes, rows, u32
from gses_stream.kernels.pixels import floor_level

_STRENGTH_AND_DECAY = ((1.5, 2.0), (2.0, 2.0), (2.5, 1.7), (2.5, 1.5), (3.0, 1.4))
# Each octave is at most about half as strong as the last, so a small fractal has the law of any larger one.
_SIMULATED_SIDE = 64
_SIMULATED_FRACTALS = 512
_CELLS = _SIMULATED_SIDE // 2
_QUANTILE_BITS = 8


def _fractals(decay: float) -> NDArray[np.float32]:
    """Diamond-square fractals on a torus, each scaled to [0, 1]. Every round doubles the resolution."""
    field = np.zeros((1, 1, _SIMULATED_FRACTALS), np.float32)
    roughness = 1.0
    while (side := len(field)) < _SIMULATED_SIDE:
        jitter = (roughness * (2 * fixed_uniform((3, *field.shape), side) - 1)).astype(np.float32)
        along_rows, along_columns = field + np.roll(field, -1, 1), field + np.roll(field, -1, 0)
        centres = (along_rows + np.roll(along_rows, -1, 0)) / 4 + jitter[0]
        finer = np.empty((2 * side, 2 * side, _SIMULATED_FRACTALS), np.float32)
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
    centres = _fractals(decay)[1::2, 1::2]
    # The law is the same after mirroring, transposing or negating, which multiplies the sample by 16.
    half = _CELLS // 2
    mirrored = np.concatenate([centres[::down, ::across][:half, :half] for down in (1, -1) for across in (1, -1)], 2)
    pooled = np.concatenate([mirrored, mirrored.transpose(1, 0, 2)], axis=2)
    quarter = quantiles(np.concatenate([pooled, 1 - pooled], axis=2), 2**_QUANTILE_BITS)
    return as_levels(255 * np.pad(quarter, ((0, half), (0, half), (0, 0)), "symmetric"))


@Kernel
def add_fog(
    out: Bytes,
    image: Bytes,
    height: int,
    width: int,
    brightest: Bytes,
    strength: float,
    heights: Bytes,
    octaves: int,
    key: Key,
) -> None:
    gain = f32(brightest[0]) / (f32(brightest[0]) + f32(255) * strength)
    for y in rows(height):
        cells = at(heights, (_CELLS * ((y * _CELLS) >> octaves)) << _QUANTILE_BITS)
        source = at(image, 3 * width * y)
        target = at(out, 3 * width * y)
        for x in lanes(width):
            cell = at(cells, ((x * _CELLS) >> octaves) << _QUANTILE_BITS)
            bits = random_bits(key, y * width + x)
            for channel in range(3):
                target[3 * x + channel] = cell[i32(bits >> u32(_QUANTILE_BITS * channel)) & (2**_QUANTILE_BITS - 1)]
        barrier()
        for j in lanes(3 * width):
            target[j] = floor_level((f32(source[j]) + strength * f32(target[j])) * gain)


def sample(device: Device, image: Array, severity: int, key: int) -> Array:
    height, width, _ = image.shape
    strength, decay = _STRENGTH_AND_DECAY[severity - 1]
    octaves = (max(height, width) - 1).bit_length()  # the fractal's side is the next power of two
    out = device.xp.empty_like(image)
    brightest = image.reshape(-1).max(keepdims=True)
    heights = device.table(_heights, decay)
    device.run(add_fog, height, out, image, height, width, brightest, strength, heights, octaves, key)
    return out
