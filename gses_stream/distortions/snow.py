"""Snow: the image whitened, plus a draw from the law of the layer of flakes."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special

from gses_stream.distortions.tables import as_levels, bell, fixed_uniform, midpoints, quantiles, streak
from gses_stream.kernels.device import Device
from gses_stream.kernels.draws import high_half, low_half, random_bits
from gses_stream.kernels.language import Array, Bytes, Kernel, Key, at, f32, i32, lanes, rows, u8
from gses_stream.kernels.pixels import floor_level, lerp


class _Snowfall(NamedTuple):
    mean: float
    zoom: float
    threshold: float
    streak_radius: int
    streak_sigma: float
    image_share: float


_SNOWFALLS = (
    _Snowfall(0.1, 3, 0.5, 10, 4, 0.8),
    _Snowfall(0.2, 2, 0.5, 12, 4, 0.7),
    _Snowfall(0.55, 4, 0.9, 12, 8, 0.7),
    _Snowfall(0.55, 4.5, 0.85, 12, 8, 0.65),
    _Snowfall(0.55, 2.5, 0.85, 12, 12, 0.55),
)
_FLAKE_SIGMA = 0.3
_QUANTILE_BITS = 11
_EDGE_ROWS = 16  # streaks run into the top edge here, where the reference repeats its first row
_INNER_ROWS = 48
_SIMULATED_ANGLES = 16
_COLUMNS_PER_ANGLE = 1024


def _flake_levels(severity: int) -> NDArray[np.uint8]:
    """Quantiles of a simulated layer of flakes: for each row near its top, and last for all rows below."""
    fall = _SNOWFALLS[severity - 1]
    taps, height, columns = 2 * fall.streak_radius + 1, _EDGE_ROWS + _INNER_ROWS, _COLUMNS_PER_ANGLE
    width = _SIMULATED_ANGLES * columns + taps
    # Every row holds the same evenly spread values in another order, so that each has the true share of flakes.
    order = fixed_uniform((math.ceil(height / fall.zoom), math.ceil(width / fall.zoom)), severity).argsort()
    field = fall.mean + _FLAKE_SIGMA * special.ndtri(midpoints(order.shape[1]))[order]
    field = ndimage.zoom(field, fall.zoom, np.float32, order=1)
    flakes = np.pad(np.where(field < fall.threshold, 0, field.clip(0, 1)), ((taps, 0), (0, 0)), "edge")
    weights = (255 * bell(np.arange(taps), fall.streak_sigma)).astype(np.float32)
    up, right = streak(45 + 45 * midpoints(_SIMULATED_ANGLES), taps)
    layer = np.zeros((height, _SIMULATED_ANGLES, columns), np.float32)
    for angle, tap in np.ndindex(up.shape):
        top, left = taps - up[angle, tap], angle * columns + right[angle, tap]
        layer[:, angle] += weights[tap] * flakes[top : top + height, left : left + columns]
    edge, inner = layer[:_EDGE_ROWS].reshape(_EDGE_ROWS, -1), layer[_EDGE_ROWS:].reshape(1, -1)
    return as_levels(np.concatenate([quantiles(part, 2**_QUANTILE_BITS) for part in (edge, inner)]))


@Kernel
def add_snow(out: Bytes, image: Bytes, height: int, width: int, image_share: float, flakes: Bytes, key: Key) -> None:
    for y in rows(height):
        for x in lanes(width):
            place = 3 * (y * width + x)
            red = f32(image[place])
            green = f32(image[place + 1])
            blue = f32(image[place + 2])
            glare = (f32(0.299) * red + f32(0.587) * green + f32(0.114) * blue) * f32(1.5) + f32(127.5)
            out[place] = floor_level(lerp(max(red, glare), red, image_share))
            out[place + 1] = floor_level(lerp(max(green, glare), green, image_share))
            out[place + 2] = floor_level(lerp(max(blue, glare), blue, image_share))
        # The reference adds the layer twice, once upside down.
        upright = at(flakes, min(y, _EDGE_ROWS) << _QUANTILE_BITS)
        turned = at(flakes, min(height - 1 - y, _EDGE_ROWS) << _QUANTILE_BITS)
        for x in lanes(width):
            for channel in range(3):
                place = 3 * (y * width + x) + channel
                bits = random_bits(key, place)
                first = high_half(bits) >> (16 - _QUANTILE_BITS)
                second = low_half(bits) >> (16 - _QUANTILE_BITS)
                out[place] = u8(min(i32(out[place]) + i32(upright[first]) + i32(turned[second]), 255))


def sample(device: Device, image: Array, severity: int, key: int) -> Array:
    height, width, _ = image.shape
    out = device.xp.empty_like(image)
    flakes = device.table(_flake_levels, severity)
    device.run(add_snow, height, out, image, height, width, _SNOWFALLS[severity - 1].image_share, flakes, key)
    return out
