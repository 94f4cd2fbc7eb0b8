"""Snow: the image whitened, plus a layer of flakes. A version makes one layer, and a sample draws from its law."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special

from gses_stream.distortions.depth import floor_value, level_size
from gses_stream.distortions.ready import RUN, shuffled
from gses_stream.distortions.record import Distortion, Group, by_severity, reads_shown
from gses_stream.distortions.streaks import in_groups, sum_one_streak
from gses_stream.distortions.tables import (
    Doubles,
    as_levels,
    bell,
    fixed_uniform,
    midpoints,
    quantiles,
    streak,
    uniform,
    zoomed_crop,
)
from gses_stream.frames import Window
from gses_stream.kernels.draws import high_half, low_half, normal, random_bits
from gses_stream.kernels.language import (
    Bytes,
    FloatScratch,
    Kernel,
    Key,
    Levels,
    as_element,
    at,
    barrier,
    f32,
    helper,
    i32,
    lanes,
    rows,
)
from gses_stream.kernels.launches import Column, Launches
from gses_stream.kernels.pixels import clamp, lerp, nearest_level


class _Snowfall(NamedTuple):
    mean: Column
    zoom: Column
    threshold: Column
    streak_radius: Column
    streak_sigma: Column
    image_share: Column

    @property
    def streak_weights(self) -> Doubles:
        return bell(np.arange(2 * self.streak_radius + 1), self.streak_sigma)


_SNOWFALLS = (
    _Snowfall(0.1, 3, 0.5, 10, 4, 0.8),
    _Snowfall(0.2, 2, 0.5, 12, 4, 0.7),
    _Snowfall(0.55, 4, 0.9, 12, 8, 0.7),
    _Snowfall(0.55, 4.5, 0.85, 12, 8, 0.65),
    _Snowfall(0.55, 2.5, 0.85, 12, 12, 0.55),
)
_FALLS_BY_SEVERITY = _Snowfall(*by_severity(_SNOWFALLS))
_FLAKE_SIGMA = 0.3
_QUANTILES = 2**14
_EDGE_ROWS = 16  # streaks run into the top edge here, where the reference repeats its first row
_INNER_ROWS = 48
_SIMULATED_ANGLES = 16
_COLUMNS_PER_ANGLE = 1024


def _flake_levels(severity: int) -> NDArray[np.uint8]:
    """Ready draws from a simulated layer of flakes: for each row near its top, and last for all rows below."""
    fall = _SNOWFALLS[severity - 1]
    taps, height, columns = len(fall.streak_weights), _EDGE_ROWS + _INNER_ROWS, _COLUMNS_PER_ANGLE
    width = _SIMULATED_ANGLES * columns + taps
    # Every row holds the same evenly spread values in another order, so that each has the true share of flakes.
    order = fixed_uniform((math.ceil(height / fall.zoom), math.ceil(width / fall.zoom)), severity).argsort()
    field = fall.mean + _FLAKE_SIGMA * special.ndtri(midpoints(order.shape[1]))[order]
    field = ndimage.zoom(field, fall.zoom, np.float32, order=1)
    flakes = np.pad(np.where(field < fall.threshold, 0, field.clip(0, 1)), ((taps, 0), (0, 0)), "edge")
    weights = (255 * fall.streak_weights).astype(np.float32)
    up, right = streak(45 + 45 * midpoints(_SIMULATED_ANGLES), taps)
    layer = np.zeros((height, _SIMULATED_ANGLES, columns), np.float32)
    for angle, tap in np.ndindex(up.shape):
        top, left = taps - up[angle, tap], angle * columns + right[angle, tap]
        layer[:, angle] += weights[tap] * flakes[top : top + height, left : left + columns]
    edge, inner = layer[:_EDGE_ROWS].reshape(_EDGE_ROWS, -1), layer[_EDGE_ROWS:].reshape(1, -1)
    return shuffled(as_levels(np.concatenate([quantiles(part, _QUANTILES) for part in (edge, inner)])))


@helper
def _whiten_row(out: Levels, image: Levels, y: int, width: int, image_share: float) -> None:
    half = f32(127.5) * f32(level_size(out))
    for x in lanes(width):
        place = 3 * (y * width + x)
        red = f32(image[place])
        green = f32(image[place + 1])
        blue = f32(image[place + 2])
        glare = (f32(0.299) * red + f32(0.587) * green + f32(0.114) * blue) * f32(1.5) + half
        out[place] = floor_value(out, lerp(max(red, glare), red, image_share))
        out[place + 1] = floor_value(out, lerp(max(green, glare), green, image_share))
        out[place + 2] = floor_value(out, lerp(max(blue, glare), blue, image_share))


@helper
def _under_flakes(out: Levels, level: int, flakes: int) -> Any:
    """The reference adds the layer twice, once upside down, and `flakes` is that sum."""
    return as_element(out, min(i32(level) + i32(flakes) * level_size(out), 255 * level_size(out)))


@Kernel
def add_snow(
    out: Levels,
    image: Levels,
    height: int,
    width: int,
    top: int,
    left: int,
    whole_height: int,
    whole_width: int,
    image_share: float,
    flakes: Bytes,
    key: Key,
) -> None:
    for y in rows(height):
        _whiten_row(out, image, y, width, image_share)
        barrier()
        from_top = at(flakes, min(top + y, _EDGE_ROWS) * (_QUANTILES + RUN))
        from_bottom = at(flakes, min(whole_height - 1 - top - y, _EDGE_ROWS) * (_QUANTILES + RUN))
        for start in range(3 * left // RUN * RUN, 3 * (left + width), RUN):
            bits = random_bits(key, 3 * whole_width * (top + y) + start)
            skipped = max(3 * left - start, 0)
            upright = at(from_top, high_half(bits) % _QUANTILES + skipped)
            turned = at(from_bottom, low_half(bits) % _QUANTILES + skipped)
            run = at(out, 3 * (width * y - left) + start + skipped)
            for j in lanes(min(3 * (left + width) - start, RUN) - skipped):
                run[j] = _under_flakes(out, run[j], i32(upright[j]) + i32(turned[j]))


def sample(launches: Launches, group: Group) -> None:
    flakes, share = launches.constant(_flake_levels, group.severity), _FALLS_BY_SEVERITY.image_share[group.severity]
    height, width, _, shown = group.frame
    kernel = add_snow.variant(group.levels)
    launches.add(kernel, group.chain, *group.pixels, *shown[:2], height, width, share, flakes, group.key)


@Kernel
def scatter_flakes(
    flakes: Bytes,
    top: int,
    left: int,
    height: int,
    width: int,
    whole_width: int,
    margin: int,
    covered_rows: int,
    covered_columns: int,
    down: float,
    across: float,
    mean: float,
    threshold: float,
    key: Key,
    noise: FloatScratch,
) -> None:
    """Enlarge Gaussian noise and keep its peaks. The window gets `margin` pixels above and at both sides.

    Past the whole layer's edges, those repeat.
    """
    first = i32(f32(max(left - margin, 0)) * across)
    columns = i32(f32(min(left + width + margin, whole_width) - 1) * across) + 2 - first
    for padded_y in rows(height + margin):
        y = f32(max(top + padded_y - margin, 0)) * down
        upper = i32(y)
        barrier()
        for column in lanes(columns):
            above = normal(high_half(random_bits(key, upper * whole_width + first + column)))
            below = normal(high_half(random_bits(key, (upper + 1) * whole_width + first + column)))
            noise[column] = mean + f32(_FLAKE_SIGMA) * lerp(above, below, y - f32(upper))
        barrier()
        filled = i32(covered_columns if top + padded_y - margin < covered_rows else 0)
        target = at(flakes, padded_y * (width + 2 * margin))
        for padded_x in lanes(width + 2 * margin):
            pixel = i32(clamp(left + padded_x - margin, 0, whole_width - 1))
            x = f32(pixel) * across
            before = i32(x)
            flake = lerp(noise[before - first], noise[before - first + 1], x - f32(before))
            target[padded_x] = nearest_level(flake * (f32(255) if (flake >= threshold) & (pixel < filled) else f32(0)))


@Kernel
def add_snow_layer(
    out: Levels, image: Levels, height: int, width: int, image_share: float, layer: Bytes, opposite: Bytes
) -> None:
    for y in rows(height):
        _whiten_row(out, image, y, width, image_share)
        for x in lanes(width):
            position = y * width + x
            flakes = i32(layer[position]) + i32(opposite[height * width - 1 - position])
            for channel in range(3):
                out[3 * position + channel] = _under_flakes(out, out[3 * position + channel], flakes)


def _drawn_streak(severity: int, stride: int, key: int) -> list[NDArray[Any]]:
    weights = _SNOWFALLS[severity - 1].streak_weights
    (down,), (right,) = streak(90 * uniform(key, (1,)) - 135, len(weights))
    margin = len(weights) - 1
    return in_groups((margin + down) * stride + margin + right, weights)


def _layer(launches: Launches, group: Group, window: Window) -> Column:
    fall, (_, _, height, width) = _Snowfall(*(each[group.severity] for each in _FALLS_BY_SEVERITY)), window
    crop, margin = zoomed_crop(group.frame[:2], fall.zoom), (2 * fall.streak_radius).astype(int)
    stride = width + 2 * margin
    flakes, layer = launches.temporary((height + margin) * stride), launches.temporary(height * width)
    grid = *window, crop.enlarged_length[1].astype(int), margin, *crop.covered.astype(int), *crop.step
    launches.add(scatter_flakes, group.chain, flakes, *grid, fall.mean, fall.threshold, group.key, stride + 2)
    drawn = launches.upload_each(_drawn_streak, group.severity, stride, group.key)
    launches.add(sum_one_streak, group.chain, layer, flakes, height, width, stride, *drawn, margin + 1, 0.5, width)
    return layer


def version(launches: Launches, group: Group) -> None:
    height, width, _, shown = group.frame
    layer = opposite = _layer(launches, group, shown)
    top, left = height - shown.top - shown.height, width - shown.left - shown.width
    if np.count_nonzero((top != shown.top) | (left != shown.left)):
        opposite = _layer(launches, group, shown._replace(top=top, left=left))
    share = _FALLS_BY_SEVERITY.image_share[group.severity]
    launches.add(add_snow_layer.variant(group.levels), group.chain, *group.pixels, share, layer, opposite)


SNOW = Distortion("snow", sample, version, cost=5, reads=reads_shown, takes_16_bits=True)
