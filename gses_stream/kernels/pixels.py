"""Small steps that several kernels share. Images are interleaved RGB, so a row has 3 * width values."""

from typing import Any

from gses_stream.kernels.language import (
    Array,
    Floats,
    Levels,
    Reals,
    as_element,
    at,
    barrier,
    f32,
    f64,
    helper,
    i32,
    lanes,
    u8,
)

TAP_GROUP = 4  # filters are applied four taps at a time, so their weights are padded with zeros


@helper
def clamp(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


@helper
def floor_level(value: float) -> int:
    """Clip and truncate, as `imagecorruptions` does. The nudge keeps float32 error off whole levels."""
    return u8(i32(min(max(value + f32(0.001), f32(0)), f32(255))))


@helper
def nearest_level(value: float) -> int:
    return u8(i32(min(max(value + f32(0.5), f32(0)), f32(255))))


@helper
def as_value(out: Levels, level: int, divisor: int) -> Any:
    """The level itself, or for floats its share of the peak."""
    return as_element(out, level) if divisor == 1 else as_element(out, f32(level) / f32(divisor))


@helper
def lerp(start: float, end: float, fraction: float) -> float:
    return start + (end - start) * fraction


@helper
def clear(total: Floats, count: int) -> None:
    for j in lanes(count):
        total[j] = f32(0)


@helper
def add_four(total: Floats, count: int, weights: Floats, a: Array, b: Array, c: Array, d: Array) -> None:
    weight_a = weights[0]
    weight_b = weights[1]
    weight_c = weights[2]
    weight_d = weights[3]
    for j in lanes(count):
        total[j] = total[j] + weight_a * f32(a[j]) + weight_b * f32(b[j]) + weight_c * f32(c[j]) + weight_d * f32(d[j])


@helper
def add_across(total: Floats, row: Floats, width: int, weights: Floats, taps: int) -> None:
    """Add the horizontal correlation of `row`, which has width + taps pixels, with `weights`."""
    for tap in range(0, taps, TAP_GROUP):
        first = at(row, 3 * tap)
        add_four(total, 3 * width, at(weights, tap), first, at(first, 3), at(first, 6), at(first, 9))


@helper
def read_between_rows(out: Floats, image: Array, height: int, width: int, y: float) -> None:
    """The row at the fractional position `y`, followed by its last pixel again."""
    upper = i32(y)
    fraction = y - f32(upper)
    above = at(image, upper * 3 * width)
    below = at(image, min(upper + 1, height - 1) * 3 * width)
    barrier()
    for j in lanes(3 * width):
        out[j] = lerp(f32(above[j]), f32(below[j]), fraction)
    barrier()
    for j in lanes(3):
        out[3 * width + j] = out[3 * width - 3 + j]
    barrier()


@helper
def bound(edges: Reals, count: int, y: int, width: int, side: int) -> int:
    """With the side 1, the first column of a region's row. With -1, the one after its last.

    Each edge is the side that it bounds, and the slope and the intercept that give its column.
    """
    tightest = i32(min(side * width, 0))
    for edge in range(count):
        if edges[3 * edge] == f64(side):
            crossing = min(max(edges[3 * edge + 1] * f64(y) + edges[3 * edge + 2], f64(0)), f64(width))
            tightest = max(tightest, i32(side * (width - i32(f64(width) - crossing))))
    return side * tightest
