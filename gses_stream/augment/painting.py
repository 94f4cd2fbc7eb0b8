"""Turns a scene into pixels."""

from collections.abc import Callable

import numpy as np

from gses_stream import limits
from gses_stream.augment import geometry, planar, resize
from gses_stream.augment.regions import Region
from gses_stream.augment.scene import Backdrop, Mark, Piece, Scene, Source, Tint
from gses_stream.errors import OptionError
from gses_stream.frames import Window
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array

Pictures = Callable[[Source], Array]  # gives contiguous uint8 HWC images


def check_canvas(height: int, width: int) -> None:
    if not limits.image_fits(height, width):
        raise OptionError(f"the recipe makes a canvas of {width:,} x {height:,}; the limit is {limits.IMAGE_LIMIT}")


def _paint_marks(device: Device, canvas: Array, marks: tuple[Mark, ...], pictures: Pictures) -> None:
    frame = 0, 0, canvas.shape[2], canvas.shape[1]
    for mark in marks:
        window = planar.pixels_in(planar.overlap(planar.bounds(mark.outline), frame))
        if not window.height or not window.width:
            continue
        if isinstance(mark, Piece) and mark.move.is_upright and planar.is_box(mark.outline):
            whole = Window(0, 0, *mark.source[1:])
            resize.scale(device, canvas, window, pictures(mark.source), whole, mark.move, mark.antialiased)
            continue
        region = Region.of(device, canvas, mark.outline, window)
        if isinstance(mark, Piece):
            region.warp(pictures(mark.source), mark.move)
        elif isinstance(mark, Backdrop):
            region.fill(mark.colour)
        elif isinstance(mark, Tint):
            for change in mark.changes:
                change.apply(region)
        else:
            above = canvas.copy()
            _paint_marks(device, above, mark.marks, pictures)
            region.blend(above, mark.weight)


def paint(device: Device, scene: Scene, pictures: Pictures, canvas: Array | None = None) -> Array:
    """The scene as uint8 [3, height, width], in `canvas` if there is one."""
    canvas = device.xp.empty((3, scene.height, scene.width), np.uint8) if canvas is None else canvas
    if scene.placement:
        geometry.place(device, pictures(scene.pieces[0].source), scene.placement, canvas)
    else:
        _paint_marks(device, canvas, scene.marks, pictures)
    return canvas
