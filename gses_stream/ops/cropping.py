"""Operators that cut the canvas down, or set it in a larger one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gses_stream import keys, limits, options
from gses_stream.columns import Integers, where
from gses_stream.errors import OptionError
from gses_stream.frames import Window
from gses_stream.geometry.outlines import cut_boxes
from gses_stream.kernels.cpu import compiled, key_fraction, mix_key, scaled_key
from gses_stream.ops.draws import Draws
from gses_stream.ops.operator import Operator
from gses_stream.options import ends
from gses_stream.render.regions import Colour
from gses_stream.render.scenes import Scenes, object_ids

_IOU_TRIES = 40  # for each threshold, as in torchvision
_IOU_ROUNDS = 100
_NEXT = np.uint64(1)  # from the draw across to the draw down


@dataclass(frozen=True, kw_only=True)
class Cropping(Operator, ABC):
    """Draws the window of the old canvas that becomes the new one. Past the old one it shows the operator's `fill`."""

    @abstractmethod
    def draw(self, draws: Draws, scenes: Scenes) -> Window: ...

    def edit(self, scenes: Scenes, drawn: Window) -> Scenes:
        return scenes.cropped(drawn, getattr(self, "fill", None))


def _anywhere(draws: Draws, scenes: Scenes, height: Any, width: Any) -> Window:
    top, left = (draws.whole(0, np.maximum(room, 0)) for room in (scenes.height - height, scenes.width - width))
    return Window(top, left, height, width)


@dataclass(frozen=True, kw_only=True)
class FixedCrop(Cropping):
    """Crops a window of a fixed size at a random place.

    Args:
        size: The window's size.
        fill: The colour that pads the right and the bottom where the canvas is smaller than the window.
    """

    size: int | tuple[int, int]
    fill: int | Colour = 0

    def __post_init__(self) -> None:
        options.settle(self, size=options.size("size", self.size), fill=options.colour(self.fill))

    def draw(self, draws: Draws, scenes: Scenes) -> Window:
        return _anywhere(draws, scenes, *ends(self.size))


@dataclass(frozen=True, kw_only=True)
class RandomCrop(Cropping):
    """Crops a window of a random size at a random place, as in DETR's recipe.

    Args:
        sides: The range, in pixels, from which the window's height and width are each drawn. Neither exceeds the
            canvas's.
    """

    sides: int | tuple[int, int]

    def __post_init__(self) -> None:
        options.span("sides", sides := options.size("sides", self.sides), 1, limits.MAX_LETTERBOX)
        options.settle(self, sides=sides)

    def draw(self, draws: Draws, scenes: Scenes) -> Window:
        (least, most), sides = ends(self.sides), (scenes.height, scenes.width)
        return _anywhere(
            draws, scenes, *[draws.whole(np.minimum(least, side), np.minimum(most, side)) for side in sides]
        )


@dataclass(frozen=True, kw_only=True)
class PadCrop(Cropping):
    """Pads the canvas, and crops a window of the old size at a random place. It is the usual augmentation for CIFAR.

    Args:
        padding: The number of pixels that are added on each side.
        fill: The padding's colour.
    """

    padding: int = 4
    fill: int | Colour = 0

    def __post_init__(self) -> None:
        padding = options.whole("padding", self.padding, 0, limits.MAX_LETTERBOX)
        options.settle(self, padding=padding, fill=options.colour(self.fill))

    def draw(self, draws: Draws, scenes: Scenes) -> Window:
        choices = 2 * self.padding + 1
        down, right = np.divmod(keys.below(keys.derive(draws.key(), keys.Use.PAD_CROP), choices**2), choices)
        return Window(self.padding - down, self.padding - right, scenes.height, scenes.width)


@dataclass(frozen=True, kw_only=True)
class ZoomOut(Cropping):
    """Places the canvas at random within a larger one, so that objects look smaller, as in SSD's recipe.

    Args:
        scale: The range of the factor by which the sides grow, at least 1.
        p: The chance that a sample is zoomed out.
        fill: The colour around the image.
    """

    scale: float | tuple[float, float] = (1.0, 4.0)
    p: float = 0.5
    fill: int | Colour = 0

    def __post_init__(self) -> None:
        scale, p = options.span("scale", self.scale, 1, 100), options.number("p", self.p, 0, 1)
        options.settle(self, scale=scale, p=p, fill=options.colour(self.fill))

    def draw(self, draws: Draws, scenes: Scenes) -> Window:
        factor = np.where(draws.chance(self.p), draws.uniform(*ends(self.scale)), 1)
        height, width = (factor * [scenes.height, scenes.width]).astype(np.int64)
        return Window(-draws.whole(0, height - scenes.height), -draws.whole(0, width - scenes.width), height, width)


@compiled
def _search_windows(
    last_keys: Any, bounds: Any, boxes: Any, overlaps: Any, ranges: Any, windows: Any, held: Any
) -> None:
    """`windows` starts as each canvas's left, top, width and height. `bounds` parts the boxes among the canvases."""
    least, most, narrowest, widest = ranges
    for row in range(len(last_keys)):
        key, first, end, is_found = last_keys[row], bounds[row], bounds[row + 1], False
        room_x, room_y = windows[2, row], windows[3, row]
        for _ in range(_IOU_ROUNDS if end > first else 0):
            overlap, key = overlaps[scaled_key(mix_key(key), len(overlaps))], mix_key(mix_key(key))
            for attempt in range(_IOU_TRIES if overlap < 1 else 0):
                draw, later = np.uint64(2 * attempt), np.uint64(2 * (_IOU_TRIES + attempt))
                wide = max(int(room_x * (least + (most - least) * key_fraction(mix_key(key ^ draw)))), 1)
                tall = max(int(room_y * (least + (most - least) * key_fraction(mix_key(key ^ draw ^ _NEXT)))), 1)
                left = int((room_x - wide) * key_fraction(mix_key(key ^ later)))
                top = int((room_y - tall) * key_fraction(mix_key(key ^ later ^ _NEXT)))
                for box in range(first, end if narrowest <= wide / tall <= widest else first):
                    x0, y0, x1, y1 = boxes[0, box], boxes[1, box], boxes[2, box], boxes[3, box]
                    held[box] = left < (x0 + x1) / 2 < left + wide and top < (y0 + y1) / 2 < top + tall
                    shared = (min(left + wide, x1) - max(left, x0)) * (min(top + tall, y1) - max(top, y0))
                    is_found |= held[box] and shared >= overlap * (wide * tall + (x1 - x0) * (y1 - y0) - shared)
                if is_found:
                    windows[0, row], windows[1, row], windows[2, row], windows[3, row] = left, top, wide, tall
                    break
            if is_found or overlap == 1:
                break
        for box in range(first, first if is_found else end):
            held[box] = True


@dataclass(frozen=True, kw_only=True)
class IoUCrop(Operator):
    """SSD's random crop (Liu et al., 2016), by torchvision's rules. It keeps the objects whose centres it holds.

    Args:
        scale: The range of each side of the crop, as a share of the canvas's side.
        aspect: The range of the crop's width over its height.
        overlaps: Thresholds, of which each sample draws one. The crop's intersection over union with some kept box must
            reach that threshold. A threshold of 1 stands for no crop.
        p: The chance that a crop is tried.
    """

    needs: ClassVar = "objects"

    scale: float | tuple[float, float] = (0.3, 1.0)
    aspect: float | tuple[float, float] = (0.5, 2.0)
    overlaps: Sequence[float] = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
    p: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.overlaps, Sequence) or not self.overlaps:
            raise OptionError(f"overlaps must list at least one number, not {self.overlaps!r}")
        options.settle(
            self,
            scale=options.span("scale", self.scale, 0.01, 1),
            aspect=options.span("aspect", self.aspect, 0.01, 100),
            overlaps=tuple(options.number("an overlap", each, 0, 1) for each in self.overlaps),
            p=options.number("p", self.p, 0, 1),
        )

    def draw(self, draws: Draws, scenes: Scenes) -> tuple[Window, Integers]:
        """The windows, and the objects whose centres they leave out."""
        key, pieces = draws.key(), scenes.pieces
        boxes, holders, places = draws.surroundings.objects(pieces.item)
        pieces = pieces.take(holders)
        cut, ids = cut_boxes(boxes, pieces.move, pieces.outlines), object_ids(pieces.item, places)
        heeded = where(cut.remains & keys.chance(key, self.p)[pieces.owner] & scenes.keeps(ids))
        bounds, held = pieces.owner[heeded].searchsorted(np.arange(len(key) + 1)), np.empty(len(heeded), bool)
        left, top, width, height = windows = np.array(
            [0 * scenes.width, 0 * scenes.height, scenes.width, scenes.height]
        )
        choices = np.array(self.overlaps), (*ends(self.scale), *ends(self.aspect))
        _search_windows(key, bounds, cut.corners.take(heeded, -1), *choices, windows, held)
        return Window(top, left, height, width), ids[heeded[~held]]

    def edit(self, scenes: Scenes, drawn: tuple[Window, Integers]) -> Scenes:
        window, dropped = drawn
        return scenes._replace(dropped=np.concatenate([scenes.dropped, dropped])).cropped(window)
