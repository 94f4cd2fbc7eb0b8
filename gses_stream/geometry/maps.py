"""Affine maps: one as a sample's record shows it, and a batch's as an array of the shape [2, 3, count]."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream.columns import pick
from gses_stream.frames import Orientation

Maps = NDArray[np.float64]


class Map(NamedTuple):
    """(x, y) goes to (xx * x + xy * y + x0, yx * x + yy * y + y0). A field may be an array, for a batch's maps."""

    xx: Any = 1.0
    xy: Any = 0.0
    x0: Any = 0.0
    yx: Any = 0.0
    yy: Any = 1.0
    y0: Any = 0.0

    @classmethod
    def of(cls, maps: Maps) -> "Map":
        return cls._make(maps.reshape(6, -1))

    @classmethod
    def of_orientation(cls, orientation: Orientation, height: Any, width: Any) -> "Map":
        (height, width), (transposed, upside_down, mirrored) = orientation.size(height, width), orientation
        across, down = 1 - 2 * mirrored, 1 - 2 * upside_down
        xy, yx = across * transposed, down * transposed
        return cls(across - xy, xy, mirrored * width, yx, down - yx, upside_down * height)

    def table(self, count: int) -> Maps:
        maps = np.empty((6, count))
        for place, values in enumerate(self):
            maps[place] = values
        return maps.reshape(2, 3, count)

    @property
    def growth(self) -> Any:
        """The factor by which areas grow. It is negative for a mirror image."""
        return self.xx * self.yy - self.xy * self.yx

    @property
    def is_slanted(self) -> Any:
        """Whether a box becomes something other than a box."""
        return ((self.xy != 0) | (self.yx != 0)) & ((self.xx != 0) | (self.yy != 0))

    @property
    def orientation(self) -> Orientation:
        """The nearest one."""
        transposed = abs(self.xy) > abs(self.xx)
        return Orientation(transposed, pick(transposed, self.yx, self.yy) < 0, pick(transposed, self.xy, self.xx) < 0)

    def inverse(self) -> "Map":
        (xx, xy, x0, yx, yy, y0), growth = self, self.growth
        return Map._make([each / growth for each in (yy, -xy, xy * y0 - yy * x0, -yx, xx, yx * x0 - xx * y0)])

    def move_points(self, points: NDArray[np.floating]) -> NDArray[np.float64]:
        """The last axis holds x and y."""
        x, y = points[..., 0].astype(float), points[..., 1].astype(float)
        return np.stack([self.xx * x + self.xy * y + self.x0, self.yx * x + self.yy * y + self.y0], axis=-1)


def then(first: Maps, later: Maps) -> Maps:
    """`later` may have more rows than two, such as those of half-planes."""
    both: Maps = later[:, :1] * first[:1] + later[:, 1:2] * first[1:]
    both[:, 2] += later[:, 2]
    return both
