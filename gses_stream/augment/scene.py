"""A sample before it has pixels: what lies where on its canvas. Operators edit this, so any recipe resamples once."""

import functools
from collections.abc import Iterator
from typing import NamedTuple, Protocol, Self

from gses_stream.augment import geometry, planar
from gses_stream.augment.planar import Map, Outline
from gses_stream.augment.regions import Colour, Region

GREY: Colour = (geometry.PADDING_LEVEL,) * 3


class Source(NamedTuple):
    number: int  # tells whoever paints the scene which image this is
    height: int
    width: int


class Recolouring(Protocol):
    def apply(self, region: Region) -> None: ...


class Piece(NamedTuple):
    """The part of an image that `move` brings within `outline`."""

    outline: Outline
    source: Source
    move: Map
    antialiased: bool = False
    dropped: frozenset[int] = frozenset()  # places among the image's objects


class Backdrop(NamedTuple):
    outline: Outline
    colour: Colour


class Tint(NamedTuple):
    """Changes what the marks before it have painted."""

    outline: Outline
    changes: tuple[Recolouring, ...]


class Overlay(NamedTuple):
    """Other marks, laid on with the opacity `weight`."""

    outline: Outline
    marks: "tuple[Mark, ...]"
    weight: float


Mark = Piece | Backdrop | Tint | Overlay


def _moved(mark: Mark, move: Map, frame: Outline | None, antialias: bool) -> Mark:
    outline = move.move(mark.outline)
    outline = planar.clipped(outline, frame) if frame else outline
    if isinstance(mark, Piece):
        return Piece(outline, mark.source, mark.move.then(move), mark.antialiased or antialias, mark.dropped)
    if isinstance(mark, Overlay):
        return Overlay(outline, tuple(_moved(each, move, frame, antialias) for each in mark.marks), mark.weight)
    return mark._replace(outline=outline)


def _pieces(marks: tuple[Mark, ...]) -> list[Piece]:
    pieces = []
    for mark in marks:
        if isinstance(mark, Piece):
            pieces.append(mark)
        elif isinstance(mark, Overlay):
            pieces += _pieces(mark.marks)
    return pieces


def _with_pieces(marks: tuple[Mark, ...], pieces: Iterator[Piece]) -> tuple[Mark, ...]:
    def renewed(mark: Mark) -> Mark:
        if isinstance(mark, Overlay):
            return mark._replace(marks=_with_pieces(mark.marks, pieces))
        return next(pieces) if isinstance(mark, Piece) else mark

    return tuple(map(renewed, marks))


@functools.lru_cache(maxsize=2**12)
def _placing(height: int, width: int, size: int | None, mirrored: bool) -> tuple[geometry.Placement, Outline, Map]:
    if size:
        placement = geometry.letterbox(height, width, size, mirrored)
    else:
        placement = geometry.Placement(height, width, height, width, 0, 0, height, width, mirrored)
    _, _, tall, wide, top, left, *_ = placement
    across = (-wide, left + wide) if mirrored else (wide, left)
    move = Map(across[0] / width, 0.0, across[1], 0.0, tall / height, top)
    return placement, planar.corners(left, top, left + wide, top + tall), move


class Scene(NamedTuple):
    height: int
    width: int
    marks: tuple[Mark, ...]  # painted in this order; together they cover the canvas
    placement: geometry.Placement | None = None  # of a plain letterbox, which one kernel paints without the marks

    @classmethod
    def of(cls, source: Source) -> Self:
        _, height, width = source
        return cls(height, width, (Piece(planar.corners(0, 0, width, height), source, Map()),))

    @classmethod
    def placed(cls, source: Source, size: int | None, mirrored: bool) -> Self:
        """In a square letterbox, or without a size as it is stored."""
        placement, outline, move = _placing(source.height, source.width, size, mirrored)
        return cls(placement.canvas_height, placement.canvas_width, (Piece(outline, source, move),), placement)

    @property
    def frame(self) -> Outline:
        return planar.corners(0, 0, self.width, self.height)

    @property
    def pieces(self) -> list[Piece]:
        """The first is the sample's own image."""
        return _pieces(self.marks)

    def with_pieces(self, pieces: list[Piece]) -> "Scene":
        return Scene(self.height, self.width, _with_pieces(self.marks, iter(pieces)))

    def moved(self, move: Map, height: int, width: int, antialias: bool = False) -> "Scene":
        """`move` takes the whole canvas onto the whole new one."""
        return Scene(height, width, tuple([_moved(mark, move, None, antialias) for mark in self.marks]))

    def resized(self, height: int, width: int, antialias: bool) -> "Scene":
        height, width = max(height, 1), max(width, 1)
        return self.moved(Map(xx=width / self.width, yy=height / self.height), height, width, antialias)

    def fitted(self, side: int, antialias: bool = False) -> "Scene":
        """With its longer side at this length."""
        size = geometry.letterbox(self.height, self.width, side, False)[2:4]
        return self if size == self[:2] else self.resized(*size, antialias)

    def framed(self, move: Map, height: int, width: int, fill: Colour | None) -> "Scene":
        """What falls outside the new canvas is cut off for good, and `fill` shows wherever nothing falls."""
        frame, marks = planar.corners(0, 0, width, height), self.marks
        if isinstance(marks[0], Backdrop) and marks[0].colour == fill:
            marks = marks[1:]
        kept = tuple([_moved(mark, move, frame, False) for mark in marks])
        return Scene(height, width, (Backdrop(frame, fill), *kept) if fill else kept)

    def letterboxed(self, side: int) -> "Scene":
        if (self.height, self.width) == (side, side):
            return self
        _, _, height, width, top, left, *_ = geometry.letterbox(self.height, self.width, side, False)
        return self.framed(Map(width / self.width, 0.0, left, 0.0, height / self.height, top), side, side, GREY)
