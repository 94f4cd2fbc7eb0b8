"""Rectangles within an image, and the eight ways to turn and mirror one."""

from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

_Image = TypeVar("_Image")
Pixels: TypeAlias = Any  # an int, or an int64 array with a value for each of several windows
UPRIGHT = 1  # EXIF's orientation for an image that is stored as it is displayed


class Window(NamedTuple):
    top: Pixels
    left: Pixels
    height: Pixels
    width: Pixels

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    def within(self, outer: "Window") -> "Window":
        """The same pixels, counted from the corner of `outer`."""
        return Window(self.top - outer.top, self.left - outer.left, self.height, self.width)

    def take(self, places: np.ndarray | slice) -> "Window":
        """Some of several windows."""
        return Window(*[values[places] for values in self])

    def grown(self, margin: Pixels, grid: Pixels, height: Pixels, width: Pixels) -> "Window":
        """With a margin, then out to the lines of a grid, but not past an image of this size."""
        top, left = np.maximum(self.top - margin, 0) // grid * grid, np.maximum(self.left - margin, 0) // grid * grid
        bottom = np.minimum(-((self.top + self.height + margin) // -grid) * grid, height)
        right = np.minimum(-((self.left + self.width + margin) // -grid) * grid, width)
        return Window(top, left, bottom - top, right - left)


class Orientation(NamedTuple):
    """First the transposition, then the two mirrors."""

    transposed: bool = False
    upside_down: bool = False
    mirrored: bool = False

    @classmethod
    def of_exif(cls, tag: int) -> Self:
        return cls(tag >= 5, tag in (3, 4, 7, 8), tag in (2, 3, 6, 7))

    def turned(self, quarters: int) -> "Orientation":
        """Followed by anticlockwise quarter turns."""
        transposed, upside_down, mirrored = self
        for _ in range(quarters):
            transposed, upside_down, mirrored = not transposed, not mirrored, upside_down
        return Orientation(transposed, upside_down, mirrored)

    def inverse(self) -> "Orientation":
        return Orientation(True, self.mirrored, self.upside_down) if self.transposed else self

    def size(self, height: int, width: int) -> tuple[int, int]:
        return (width, height) if self.transposed else (height, width)

    def view(self, image: _Image) -> _Image:
        """Of a NumPy or CuPy image."""
        swapped = image.swapaxes(0, 1) if self.transposed else image  # type: ignore[attr-defined]
        return swapped[:: -1 if self.upside_down else 1, :: -1 if self.mirrored else 1]  # type: ignore[index, no-any-return]

    def walk(self, height: int, width: int, row_step: int, column_step: int) -> tuple[int, int, int]:
        """The first value's place and the two steps that read a flat image of this size and these steps this way."""
        (height, width), (row_step, column_step) = self.size(height, width), self.size(row_step, column_step)
        start = 0
        if self.upside_down:
            start, row_step = (height - 1) * row_step, -row_step
        if self.mirrored:
            start, column_step = start + (width - 1) * column_step, -column_step
        return start, row_step, column_step

    def move(self, window: Window, height: int, width: int) -> Window:
        """Where a window of an image of this size comes to lie."""
        height, width = self.size(height, width)
        (top, left), (tall, wide) = self.size(window.top, window.left), self.size(window.height, window.width)
        return Window(
            height - top - tall if self.upside_down else top, width - left - wide if self.mirrored else left, tall, wide
        )
