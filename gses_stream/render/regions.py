"""Where marks lie in their canvases' memory, and the kernel that fills them. A canvas has a plane for each channel."""

from typing import Any, NamedTuple

import numpy as np

from gses_stream.columns import Integers
from gses_stream.geometry.maps import Map, Maps
from gses_stream.geometry.outlines import PIXEL_CENTRE, Outlines
from gses_stream.kernels.language import Kernel, Levels, Reals, as_element, at, lanes, rows
from gses_stream.kernels.launches import Column, Launches
from gses_stream.kernels.pixels import bound

Colour = tuple[int, int, int]
PEAKS: dict[type, int] = {np.uint8: 255, np.uint16: 65535, np.float32: 1}


class Canvases(NamedTuple):
    address: Integers  # of the first sheet, which any others follow
    height: Integers
    width: Integers
    dtype: type  # levels, or float32 shares of the peak if no step reads them


class Regions(NamedTuple):
    """The pixels of some marks: a window of a canvas, and the edges that shorten its rows."""

    canvas: Column  # the address of the window's corner
    plane: Column
    stride: Column
    height: Column
    width: Column
    edges: Column
    top: Column
    left: Column
    chain: Column
    item: Column
    maps: Maps  # the marks' moves, onto these canvases
    edge_count: int
    dtype: type

    @classmethod
    def of(cls, launches: Launches, canvases: Canvases, marks: Any, scale: int) -> "Regions":
        """These canvases are `scale` times as large as the scenes'."""
        outlines, maps, owner = marks.outlines, marks.move, marks.owner
        if scale > 1:
            shifts = np.array([1, 1, scale])[:, None]
            outlines, maps = Outlines(scale * outlines.boxes, shifts * outlines.edges), shifts * maps
        sides = np.array([canvases.width, canvases.height]).take(owner, axis=1)
        starts, ends = np.minimum(np.maximum(outlines.pixels(), 0), sides)
        (left, top), (width, height), stride, plane = starts, ends - starts, sides[0], sides[0] * sides[1]
        corner = np.dtype(canvases.dtype).itemsize * (3 * marks.sheet * plane + top * stride + left)
        edges, count = _edges_by_row(launches, outlines, top, left), len(outlines.edges)
        place = canvases.address[owner] + corner, plane, stride, height, width, edges, top, left
        return cls(*place, owner, marks.item, maps, count, canvases.dtype)

    def take(self, rows: Integers | slice) -> "Regions":
        *columns, maps, edge_count, dtype = self
        return Regions._make([*[column[rows] for column in columns], maps[..., rows], edge_count, dtype])

    @property
    def move(self) -> Map:
        return Map.of(self.maps)

    def add(self, launches: Launches, kernel: Kernel, *columns: Column) -> None:
        """For a kernel that starts with the arguments of `fill_region`."""
        window = self.canvas, self.plane, self.stride, self.height, self.width
        launches.add(kernel, self.chain, *window, self.edges, self.edge_count, *columns)

    def fill(self, launches: Launches, colour: Colour, holes: Integers) -> None:
        """`holes` are a left, top, right and bottom on the canvas, within which something else will be painted."""
        values = np.array(colour, np.float32) * PEAKS[self.dtype] / 255
        holes = holes - [self.left, self.top, self.left, self.top]
        self.add(launches, fill_region.variant(self.dtype), *holes, *values.tolist())


def _edges_by_row(launches: Launches, outlines: Outlines, top: Integers, left: Integers) -> Column:
    """As `bound` takes them."""
    if not len(outlines.edges):
        return top * 0
    a, b, c = outlines.edges.transpose(1, 2, 0)
    side = np.sign(a) * (np.abs(a) > 1e-9)  # a level edge bounds the window itself
    a = np.where(side, a, 1)
    table = np.stack([side, -b / a, -(b * (top[:, None] + 0.5) + c) / a - left[:, None] - PIXEL_CENTRE], axis=2)
    return launches.upload(table) + table[0].nbytes * np.arange(len(top))


@Kernel
def fill_region(
    canvas: Levels,
    plane: int,
    stride: int,
    height: int,
    width: int,
    edges: Reals,
    edge_count: int,
    hole_left: int,
    hole_top: int,
    hole_right: int,
    hole_bottom: int,
    red: float,
    green: float,
    blue: float,
) -> None:
    for y in rows(height):
        start = bound(edges, edge_count, y, width, 1)
        end = bound(edges, edge_count, y, width, -1)
        pause = min(hole_left, end) if y >= hole_top and y < hole_bottom else end
        resume = max(hole_right, max(pause, start))
        for channel in range(3):
            value = as_element(canvas, red if channel == 0 else green if channel == 1 else blue)
            for part in range(2 if pause < end else 1):
                row = at(canvas, channel * plane + y * stride + (resume if part else start))
                for x in lanes(end - resume if part else pause - start):
                    row[x] = value
