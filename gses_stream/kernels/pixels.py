"""Small steps that several kernels share. Images are interleaved RGB, so a row has 3 * width values."""

from typing import Any

from gses_stream.kernels.language import (
    Array,
    Floats,
    Levels,
    Reals,
    as_element,
    at,
    f32,
    f64,
    helper,
    i32,
    lanes,
    u8,
    u16,
    u32,
)

TAP_GROUP = 4  # filters are applied four taps at a time, so their weights are padded with zeros


@helper
def clamp(value: int, low: int, high: int) -> int:
    """Limits `value` to the range from `low` to `high`, with both ends included."""
    return min(max(value, low), high)


@helper
def floor_level(value: float) -> int:
    """Clip and truncate, as `imagecorruptions` does. The nudge keeps float32 error off whole levels."""
    return u8(i32(min(max(value + f32(0.001), f32(0)), f32(255))))


@helper
def nearest_level(value: float) -> int:
    """Rounds `value` to the nearest whole number, and clips it to the range from 0 to 255."""
    return u8(i32(min(max(value + f32(0.5), f32(0)), f32(255))))


@helper
def as_value(out: Levels, level: int, divisor: int) -> Any:
    """The level itself, or for floats its share of the peak."""
    return as_element(out, level) if divisor == 1 else as_element(out, f32(level) / f32(divisor))


@helper
def holds_floats(array: Levels) -> bool:
    """The compiler knows the answer."""
    return f32(as_element(array, f32(0.5))) != f32(0)


@helper
def nearest_value(out: Levels, value: float) -> Any:
    """Floats are not rounded."""
    return as_element(out, value) if holds_floats(out) else as_element(out, i32(value + f32(0.5)))


@helper
def lerp(start: float, end: float, fraction: float) -> float:
    """The value that lies `fraction` of the way from `start` to `end`."""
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
def word_sum(first: int, second: int) -> int:
    """It wraps around, and stops short of the greatest 16-bit number. That limit keeps LLVM to 16 bits."""
    return min(u16(u32(first) + u32(second)), u16(2**16 - 2))


@helper
def high_product(value: int, weight: int, varying: int) -> int:
    """The upper half of the product of two 16-bit numbers, which a CPU finds for 16 pairs at once.

    `varying` is any 16-bit value of the same lane. It changes nothing, since a weight of 1 gives 0 too. But LLVM would
    widen a weight that is the same throughout a loop, and then take 8 pairs at a time.
    """
    top_bit = u16(u16(varying) >> u16(15))
    own_weight = max(u16(weight), top_bit)
    return u16(u32(u32(u16(value)) * u32(own_weight)) >> u32(16))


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
