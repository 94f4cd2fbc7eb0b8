"""What a distortion is, and the images that it is given."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream.kernels.launches import Column, Launches

SEVERITIES = (1, 2, 3, 4, 5)


class Group(NamedTuple):
    """The images of a batch that get one distortion. They are contiguous uint8 HWC RGB, and so are their results."""

    out: Column
    image: Column
    height: Column
    width: Column
    chain: Column
    severity: Column
    key: Column

    @property
    def pixels(self) -> tuple[Column, Column, Column, Column]:
        """The arguments that most kernels start with."""
        return self.out, self.image, self.height, self.width


AddLaunches = Callable[[Launches, Group], None]


class Distortion(NamedTuple):
    name: str
    # Draws every value, independently, from what the versions hold at that position. None keeps it out of GSES.
    sample: AddLaunches | None
    # Makes one whole version. None if that is a sample: it is deterministic, or independent from value to value.
    version: AddLaunches | None = None
    # A pixel's law depends only on the input within this many rows and columns, so a window with that margin can
    # stand in for the image, if its top left corner is a multiple of 16. None if the whole image is needed.
    reach: int | None = None
    cost: int = 8  # roughly, in the time of painting the image. It decides only how threads share a batch.


def by_severity(values: Sequence[Any]) -> NDArray[Any]:
    """A table whose last axis a severity, or a column of them, indexes."""
    return np.array([values[0], *values]).T
