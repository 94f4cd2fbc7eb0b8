"""DETR's pixel mask: 1 on the image, and 0 on its batch's padding."""

import numpy as np

from gses_stream.kernels.language import Kernel, Longs, at, i64, lanes, rows
from gses_stream.kernels.launches import Launches
from gses_stream.render.layout import Layout, Painted
from gses_stream.render.scenes import Scenes


@Kernel
def mark_image(out: Longs, canvas_height: int, canvas_width: int, height: int, width: int) -> None:
    for y in rows(canvas_height):
        row = at(out, y * canvas_width)
        covered = width if y < height else 0
        for x in lanes(canvas_width):
            row[x] = i64(1 if x < covered else 0)


def pixel_masks(launches: Launches, scenes: Scenes, layout: Layout) -> list[Painted]:
    painted, addresses = layout.allocate(launches, np.int64, 1, layout.height, layout.width)
    sizes = layout.height, layout.width, scenes.height, scenes.width
    launches.add(mark_image, np.arange(len(addresses)), addresses, *sizes)
    return painted
