"""A batch before it has pixels: what lies where on each canvas. Operators edit this, so any recipe resamples once."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream import columns, limits, options
from gses_stream.columns import Integers, where
from gses_stream.errors import OptionError
from gses_stream.frames import Window
from gses_stream.geometry.maps import Map, Maps, then
from gses_stream.geometry.outlines import Outlines, Reals, with_edges
from gses_stream.kernels.language import Kernel
from gses_stream.kernels.launches import Launches
from gses_stream.render.filters import filter_of
from gses_stream.render.images import Images
from gses_stream.render.own_kernels import checked_arguments, launched
from gses_stream.render.regions import Colour, Regions

GREY: Colour = (114, 114, 114)  # the padding that YOLO models are trained with
PIECES = 0  # the layer of the images themselves
_layer_numbers = itertools.count(PIECES + 1)
_NOTHING = np.arange(0)


class PixelStep(ABC):
    """Changes what the pieces and the earlier steps have painted."""

    takes_floats: ClassVar[bool] = False  # as well as whole levels. A restorer's input with unclipped noise has those.
    # Whether it must see the canvas as it stands, with its statistics and its own pixels, before any crop or resize.
    needs_whole_canvas: ClassVar[bool] = False

    @abstractmethod
    def add(self, launches: Launches, views: Sequence[Regions]) -> None:
        """`views` has the step's regions in each view: the input, and then any target. Their `item`s are its rows."""


class Backdrop(NamedTuple):
    colour: Colour


# From each view's images of some rows of a `Flat`, and those rows, to the images that are shown in their place.
Change = Callable[[Launches, Sequence[Images], Integers], Sequence[Images]]


def unchanged(launches: Launches, views: Sequence[Images], rows: Integers) -> Sequence[Images]:
    return views


def unforeseen(launches: Launches, views: Sequence[Images], rows: Integers) -> Sequence[Images]:
    """Stands in for a step that may yet crop or resize."""
    return views


class Flat(NamedTuple):
    """A layer whose marks are pieces of images of its own: these scenes, painted and then changed."""

    scenes: "Scenes | None"  # None if `change` brings the images
    change: Change
    takes_floats: bool = True  # as in `PixelStep`


class Marks(NamedTuple):
    """A row for each piece of an image, and for each place where a backdrop or a pixel step applies."""

    owner: Integers  # its scene
    layer: Integers
    item: Integers  # a piece's source, or a row of its step's parameters
    sheet: Integers  # 0 is the canvas. What is to be blended in is painted on another.
    filter: Integers  # a code of `filters`, with all that any of its resizes asked for
    spent: Integers  # 1 if it is painted into a `Flat`, and stays only to move labels and to be recorded
    move: Maps  # from the source, or from the canvas as it was when the mark was made
    boxes: Reals
    edges: Reals

    @classmethod
    def covering(cls, layer: int, owners: Integers, items: Integers, height: Integers, width: Integers) -> "Marks":
        zeros = np.zeros(count := len(owners), np.int64)
        frames = Outlines.of_sizes(height, width)
        return cls(owners, zeros + layer, items, zeros, zeros, zeros, Map().table(count), *frames)

    @classmethod
    def joined(cls, parts: Sequence["Marks"]) -> "Marks":
        if edges := max([len(part.edges) for part in parts]):
            parts = [part._replace(edges=with_edges(part.edges, edges)) for part in parts]
        return columns.joined(parts)

    @property
    def outlines(self) -> Outlines:
        return Outlines(self.boxes, self.edges)

    @property
    def is_shown(self) -> NDArray[np.bool_]:
        return np.asarray(self.boxes[1, 0] > self.boxes[0, 0])

    def take(self, rows: Integers) -> "Marks":
        return columns.take(self, rows)


def object_ids(sources: Integers, places: Integers) -> Integers:
    """`places` are the objects' among those of their images."""
    return sources << 32 | places


def fitting(height: Integers, width: Integers, size: Any) -> tuple[Integers, Integers]:
    """The largest sizes of these shapes within a square of this side, or within (height, width)."""
    down, across = size if isinstance(size, tuple) else (size, size)
    scaled = np.array([height, width]) * (down * across) / np.maximum(height * across, width * down)
    tall, wide = np.maximum(np.rint(scaled), 1).astype(np.int64)
    return tall, wide


class Scenes(NamedTuple):
    """A batch before it has pixels. Each sample has a scene, which says what lies where on the sample's canvas.

    A method takes one value for all scenes, or an array with a value for each. It returns new scenes, and leaves these
    as they are.

    Attributes:
        height: An array with each canvas's height.
        width: An array with each canvas's width.
    """

    height: Integers
    width: Integers
    marks: Marks  # pieces are in the order of their scenes, each led by the sample's own image
    layers: Mapping[int, Backdrop | PixelStep | Flat]  # later ones have higher numbers
    dropped: Integers = _NOTHING  # `object_ids`

    @classmethod
    def of(cls, height: Integers, width: Integers, sources: Integers | None = None) -> "Scenes":
        owners = np.arange(len(height))
        return cls(
            height, width, Marks.covering(PIECES, owners, owners if sources is None else sources, height, width), {}
        )

    @property
    def pieces(self) -> Marks:
        return self.marks.take(where(self.marks.layer == PIECES)) if self.layers else self.marks

    def keeps(self, objects: Integers) -> Any:
        """Whether no operator has dropped each of these `object_ids`."""
        return ~np.isin(objects, self.dropped, kind="sort") if len(self.dropped) else True

    def _each(self, value: Any) -> Integers:
        """Kernels trust these sides, so they are checked here."""
        sides = value if isinstance(value, np.ndarray) else np.full(len(self.height), value)
        if sides.dtype.kind not in "iu" or sides.shape != self.height.shape or sides[sides.argmin()] < 1:
            raise OptionError(f"an operator must give each canvas whole sides of at least 1, not {value!r}")
        return sides.astype(np.int64, copy=False)

    def take(self, rows: Integers) -> "Scenes":
        """`rows` are in rising order."""
        places = np.full(len(self.height), -1)
        places[rows] = np.arange(len(rows))
        marks = self.marks._replace(owner=(owners := places[self.marks.owner])).take(where(owners >= 0))
        return Scenes(self.height[rows], self.width[rows], marks, self.layers, self.dropped)

    @classmethod
    def gathered(cls, count: int, parts: Sequence[tuple["Scenes", Integers]]) -> "Scenes":
        """Each part's scenes go to the rows beside it. Those that meet in a row have one size, and do not overlap."""
        height, width = np.empty((2, count), np.int64)
        for part, rows in parts:
            height[rows], width[rows] = part.height, part.width
        marks = Marks.joined([part.marks._replace(owner=rows[part.marks.owner]) for part, rows in parts])
        layers = {number: layer for part, _ in parts for number, layer in part.layers.items()}
        dropped = np.concatenate([part.dropped for part, _ in parts])
        return cls(height, width, marks.take(marks.owner.argsort(kind="stable")), layers, dropped)

    def _moved(self, move: Map | Maps, height: Any, width: Any, cuts: bool, filter: int = 0) -> "Scenes":
        height, width = self._each(height), self._each(width)
        maps = move.table(len(height)) if isinstance(move, Map) else move
        _, _, marks, layers, dropped = self._ready_for(maps, height, width) if self.layers else self
        maps = maps.take(marks.owner, -1)
        outlines = marks.outlines.moved(maps)
        if cuts:
            outlines, _ = outlines.cut(Outlines.of_sizes(height[marks.owner], width[marks.owner]))
        filters = marks.filter | filter if filter else marks.filter
        marks = marks._replace(filter=filters, move=then(marks.move, maps), boxes=outlines.boxes, edges=outlines.edges)
        return Scenes(height, width, marks, layers, dropped)

    def _ready_for(self, maps: Maps, height: Integers, width: Integers) -> "Scenes":
        """Fixes the scenes with a step that needs its whole canvas, unless the move keeps all their pixels."""
        numbers = [at for at, each in self.layers.items() if isinstance(each, PixelStep) and each.needs_whole_canvas]
        if not numbers:
            return self
        waiting = np.unique(self.marks.owner[np.isin(self.marks.layer, numbers) & (self.marks.spent == 0)])
        maps, frames = maps[..., waiting], Outlines.of_sizes(self.height[waiting], self.width[waiting])
        start, end = frames.moved(maps).boxes
        is_inside = ((start >= 0) & (end <= [width[waiting], height[waiting]])).all(axis=0)
        is_exact = (maps % 1 == 0).all(axis=(0, 1)) & (np.abs(maps[:, :2]).sum(axis=(0, 1)) == 2)
        return self.fixed(waiting[~(is_inside & is_exact)])

    def moved(self, move: Map | Maps, height: Any, width: Any) -> "Scenes":
        """`move` takes the whole canvas onto the whole new one."""
        return self._moved(move, height, width, cuts=False)

    def resized(self, height: Any, width: Any, antialias: bool = False, interpolation: str = "bilinear") -> "Scenes":
        """Stretches each canvas to a new size.

        Args:
            height: The new height, in whole pixels.
            width: The new width, in whole pixels.
            antialias: As in `Resize`.
            interpolation: As in `Resize`.

        Returns:
            The resized scenes.
        """
        move = Map(xx=width / self.width, yy=height / self.height)
        return self._moved(move, height, width, False, filter_of(antialias, interpolation))

    def framed(self, move: Map | Maps, height: Any, width: Any, fill: Colour | None = None) -> "Scenes":
        """What falls outside the new canvas is cut off for good, and `fill` shows wherever nothing falls."""
        scenes = self._moved(move, height, width, cuts=True)
        return scenes if fill is None else scenes.with_backdrop(fill)

    def cropped(self, window: tuple[Any, Any, Any, Any], fill: int | Colour | None = None) -> "Scenes":
        """Cuts each canvas down to a window.

        Args:
            window: The window's (top, left, height, width), in whole pixels.
            fill: The colour outside the old canvas. A window that reaches past the canvas needs one.

        Returns:
            The cropped scenes.
        """
        top, left, height, width = window
        if fill is None and np.count_nonzero(
            (np.minimum(top, left) < 0) | (top + height > self.height) | (left + width > self.width)
        ):
            raise OptionError("an operator's window reaches past the canvas, so it needs a fill")
        return self.framed(Map(x0=-left, y0=-top), height, width, None if fill is None else options.colour(fill))

    def letterboxed(self, down: int, across: int) -> "Scenes":
        height, width = fitting(self.height, self.width, (down, across))
        move = Map(width / self.width, 0, (across - width) // 2, 0, height / self.height, (down - height) // 2)
        return self.moved(move, down, across).with_backdrop(GREY)

    def with_backdrop(self, colour: Colour) -> "Scenes":
        marks, earlier = self.marks, {at: each for at, each in self.layers.items() if isinstance(each, Backdrop)}
        if set(earlier.values()) == {(colour,)}:  # they would only paint the same again
            marks = marks.take(where((marks.layer != np.array([*earlier])[:, None]).all(axis=0) | (marks.sheet > 0)))
        return self._replace(marks=marks).with_layer(Backdrop(colour))

    def with_layer(
        self, layer: Backdrop | PixelStep | Flat, rows: Integers | None = None, windows: Window | None = None
    ) -> "Scenes":
        """Over the whole canvas of these scenes, or of all. A step, like any `windows`, has a row for every scene."""
        number, rows = next(_layer_numbers), np.arange(len(self.height)) if rows is None else rows
        if not len(rows):
            return self
        new = Marks.covering(number, rows, rows, self.height[rows], self.width[rows])
        if windows:
            new = new._replace(boxes=windows.take(rows).bounds[:, ::-1].astype(float))
        marks = Marks.joined([self.marks, new])
        return Scenes(self.height, self.width, marks, {**self.layers, number: layer}, self.dropped)

    def flattened(self, change: Change, rows: Integers, takes_floats: bool = True) -> "Scenes":
        """These scenes are painted as they stand, and what `change` makes of that takes the place of all on them."""
        spent = self.marks.spent | np.isin(self.marks.owner, rows)
        return self._replace(marks=self.marks._replace(spent=spent)).with_layer(Flat(self, change, takes_floats), rows)

    def with_kernel(self, kernel: Kernel, *arguments: Any, chosen: Any = True, both: bool = False) -> "Scenes":
        """Runs a kernel on the pixels of each canvas, as it stands at this point.

        Args:
            kernel: A `Kernel`, which is called as `kernel(out, image, height, width, *arguments)`.
            *arguments: The kernel's further arguments. A number's argument is one value, or an array with one for each
                scene. An array's argument is one table for all scenes.
            chosen: Whether to run the kernel, for all scenes or for each, as `Draws.chance` gives it.
            both: On pairs, change the target as well as the input.

        Returns:
            The changed scenes.
        """
        own, count = checked_arguments(kernel, arguments, len(self.height)), None if both else 1
        if (chosen := np.asarray(chosen)).dtype != bool or chosen.shape not in ((), self.height.shape):
            raise OptionError("chosen must have True or False for each scene, as `draws.chance` gives")

        def change(launches: Launches, views: Sequence[Images], rows: Integers) -> list[Images]:
            changed = [launched(launches, kernel, own, rows, each) for each in views[:count]]
            return [*changed, *views[len(changed) :]]

        return self.flattened(change, where(np.broadcast_to(chosen, self.height.shape)), takes_floats=False)

    def fixed(self, rows: Integers) -> "Scenes":
        """These scenes are painted as they stand, so later moves resample the result."""
        return self.flattened(unchanged, rows) if len(rows) else self


def check_canvases(height: Integers, width: Integers) -> None:
    areas, sides = height * width.astype(float), np.maximum(height, width)
    for row in (areas.argmax(), sides.argmax()):
        if not limits.image_fits(tall := int(height[row]), wide := int(width[row])):
            raise OptionError(f"the recipe makes a canvas of {wide:,} x {tall:,}; the limit is {limits.IMAGE_LIMIT}")
