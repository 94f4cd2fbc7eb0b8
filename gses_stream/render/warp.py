"""Paints images through any affine map, bilinearly."""

import numpy as np

from gses_stream.kernels.language import (
    Array,
    Fixed,
    Floats,
    FloatScratch,
    Ints,
    IntScratch,
    Kernel,
    Levels,
    Reals,
    as_element,
    at,
    f32,
    helper,
    i32,
    lanes,
    rows,
)
from gses_stream.kernels.launches import Launches
from gses_stream.kernels.pixels import bound, lerp
from gses_stream.render.images import Images
from gses_stream.render.regions import Regions


@Kernel
def pack_pixels(packed: Ints, image: Levels, height: int, width: int, stride: int, bits: Fixed) -> None:
    """So that one read fetches a whole pixel."""
    for y in rows(height):
        out = at(packed, y * width)
        row = at(image, y * stride)
        for x in lanes(width):
            green = as_element(out, row[3 * x + 1]) << bits
            blue = as_element(out, row[3 * x + 2]) << 2 * bits
            out[x] = as_element(out, row[3 * x]) | green | blue


@helper
def _level(pixel: int, shift: int, bits: int) -> float:
    return f32(i32(pixel >> shift & (1 << bits) - 1))


@helper
def _store_between(out: Levels, count: int, shift: int, bits: int, near: Array, across: Floats, length: int) -> None:
    """`near` has each position's four neighbours, and `across` its two fractions, in runs of `length`."""
    for x in lanes(count):
        above = lerp(_level(near[x], shift, bits), _level(near[length + x], shift, bits), across[x])
        below = lerp(_level(near[2 * length + x], shift, bits), _level(near[3 * length + x], shift, bits), across[x])
        out[x] = as_element(out, i32(lerp(above, below, across[length + x]) + f32(0.5)))


@Kernel
def warp_region(
    canvas: Levels,
    plane: int,
    stride: int,
    height: int,
    width: int,
    edges: Reals,
    edge_count: int,
    packed: Ints,
    source_height: int,
    source_width: int,
    xx: float,
    xy: float,
    x0: float,
    yx: float,
    yy: float,
    y0: float,
    near: IntScratch,
    across: FloatScratch,
    bits: Fixed,
) -> None:
    right = min(source_width - 1, 1)
    below = min(source_height - 1, 1)
    for y in rows(height):
        start = bound(edges, edge_count, y, width, 1)
        count = bound(edges, edge_count, y, width, -1) - start
        first_x = xx * f32(start) + xy * f32(y) + x0 - f32(0.5)
        first_y = yx * f32(start) + yy * f32(y) + y0 - f32(0.5)
        for x in lanes(count):
            source_x = min(max(xx * f32(i32(x)) + first_x, f32(0)), f32(source_width - 1))
            source_y = min(max(yx * f32(i32(x)) + first_y, f32(0)), f32(source_height - 1))
            column = i32(min(source_x, f32(source_width - 1 - right)))
            row = i32(min(source_y, f32(source_height - 1 - below)))
            near[x] = i32(row * i32(source_width) + column)
            across[x] = source_x - f32(column)
            across[width + x] = source_y - f32(row)
        for x in lanes(count):  # apart from the arithmetic, which then vectorises
            upper = at(packed, near[x])
            lower = at(upper, below * source_width)
            near[x] = upper[0]
            near[width + x] = upper[right]
            near[2 * width + x] = lower[0]
            near[3 * width + x] = lower[right]
        out = at(canvas, y * stride + start)
        _store_between(out, count, 0, bits, near, across, width)
        _store_between(at(out, plane), count, bits, bits, near, across, width)
        _store_between(at(out, 2 * plane), count, 2 * bits, bits, near, across, width)


def warp(launches: Launches, regions: Regions, images: Images) -> None:
    bits, word = (8, np.int32) if images.levels is np.uint8 else (16, np.int64)
    size, packed = (images.height, images.width), launches.temporary(bits // 2 * images.height * images.width)
    packing = pack_pixels.variant(images.levels, packed=word, bits=bits)
    launches.add(packing, regions.chain, packed, images.address, *size, images.stride)
    back = regions.move.inverse()
    x0, y0 = back.move_points(np.array([regions.left, regions.top]).T + 0.5).T  # of the window's first pixel
    kernel, scratch = warp_region.variant(images.levels, packed=word, near=word, bits=bits), 2 * regions.width
    regions.add(launches, kernel, packed, *size, *back._replace(x0=x0, y0=y0), 2 * scratch, scratch)
