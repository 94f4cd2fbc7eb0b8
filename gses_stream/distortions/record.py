"""What a distortion is, and the images that it is given."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream.frames import Window
from gses_stream.kernels.launches import Column, Launches

SEVERITIES = (1, 2, 3, 4, 5)


class Frame(NamedTuple):
    """The size of whole images, the windows of them that are at hand, and the windows that are to be distorted."""

    height: Column
    width: Column
    held: Window
    shown: Window

    def take(self, rows: Any) -> "Frame":
        return Frame(self.height[rows], self.width[rows], self.held.take(rows), self.shown.take(rows))


class Group(NamedTuple):
    """The images of a batch that get one distortion. They are contiguous HWC RGB, and so are their results."""

    out: Column
    image: Column
    height: Column
    width: Column
    chain: Column
    severity: Column
    key: Column
    within: Frame | None = None  # unless the images are whole. `image` is then its `held`, and `out` its `shown`.
    levels: type = np.uint8  # or uint16, for a distortion that `takes_16_bits`

    @property
    def frame(self) -> Frame:
        whole = Window(0, 0, self.height, self.width)
        return self.within or Frame(self.height, self.width, whole, whole)

    @property
    def shown_pixels(self) -> tuple[Column, Column, Column, Column, Column]:
        """Like `pixels` for the shown windows, and then the image's stride."""
        _, _, held, shown = self.frame
        corner = ((shown.top - held.top) * self.width + shown.left - held.left) * np.dtype(self.levels).itemsize
        return self.out, self.image + 3 * corner, shown.height, shown.width, 3 * self.width

    @property
    def pixels(self) -> tuple[Column, Column, Column, Column]:
        """The arguments that most kernels start with."""
        return self.out, self.image, self.height, self.width


AddLaunches = Callable[[Launches, Group], None]
Reads = Callable[[Window, Column, Column, Column], Window]  # from shown windows, whole sizes and severities


def reads_shown(shown: Window, height: Column, width: Column, severity: Column) -> Window:
    return shown


def reads_whole(shown: Window, height: Column, width: Column, severity: Column) -> Window:
    return Window(0 * height, 0 * width, height, width)


class Distortion(NamedTuple):
    name: str
    # Draws every value, independently, from what the versions hold at that position. None keeps it out of GSES.
    sample: AddLaunches | None
    # Makes one whole version. None if that is a sample: it is deterministic, or independent from value to value.
    version: AddLaunches | None = None
    # A pixel's law depends only on the input within this many rows and columns, so a window with that margin can
    # stand in for the image, if its top left corner is a multiple of 16. None if it depends on the frame.
    reach: int | None = None
    cost: int = 8  # roughly, in the time of painting the image. It decides only how threads share a batch.
    # For one that follows a group's frame: what it must hold. A window then gets the very pixels of the whole image.
    # With neither this nor a reach, it is given whole images.
    reads: Reads | None = None
    is_linear: bool = False  # a gain on the image is the same gain on the result
    is_sparse: bool = False  # it sets some values to black or white, and leaves the others
    takes_16_bits: bool = False  # if not, it is given an 8-bit copy of such an image


def by_severity(values: Sequence[Any]) -> NDArray[Any]:
    """A table whose last axis a severity, or a column of them, indexes."""
    return np.array([values[0], *values]).T
