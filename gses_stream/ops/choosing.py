"""Operators that edit no scene: they choose which objects a sample keeps, and which images share a batch."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from gses_stream import limits, options
from gses_stream.ops.operator import Operator
from gses_stream.plan.orders import Groups
from gses_stream.store.mixture import Mixture


@dataclass(frozen=True, kw_only=True)
class AspectGroups(Operator):
    """Orders a training epoch in runs of images with similar stored aspect ratios, so that batches need less padding.

    Args:
        length: The number of images in a run. Make it a multiple of `batch_size * world_size`, so that every step lies
            within one run.
        steps: How finely the images are grouped. There are `2 * steps + 1` borders between the ratios 1/2 and 2, as in
            torchvision's references. 0 only separates tall images from wide ones.
    """

    needs: ClassVar = "objects"
    in_order: ClassVar[bool] = False
    repeatable: ClassVar[bool] = False

    length: int = 64
    steps: int = 3

    def __post_init__(self) -> None:
        length, steps = options.whole("length", self.length, 1, 2**30), options.whole("steps", self.steps, 0, 100)
        options.settle(self, length=length, steps=steps)

    @property
    def suits_evaluation(self) -> bool:
        return False  # which keeps the stored order

    def groups(self, data: Mixture, drop_last: bool) -> Groups:
        borders = 2 ** (np.arange(-self.steps, self.steps + 1) / max(self.steps, 1))
        kinds = np.empty(len(data), np.uint8)
        for numbers in data.scan():
            rows = data.rows(numbers)
            kinds[numbers] = borders.searchsorted(rows["width"] / rows["height"], "right")
        return Groups(kinds, self.length, drop_last, self.acts_in)


@dataclass(frozen=True, kw_only=True)
class BoxFilter(Operator):
    """Drops objects by their final boxes, wherever it stands in the list.

    Args:
        min_side: The least width and height of a box, in the yielded image's pixels.
        min_visible: The least share of a box's area that must be left after cropping.
        max_aspect: The greatest ratio of a box's longer side to its shorter side. None sets no limit.
    """

    needs: ClassVar = "objects"
    in_order: ClassVar[bool] = False
    repeatable: ClassVar[bool] = False

    min_side: float = 1.0
    min_visible: float = 0.0
    max_aspect: float | None = None

    def __post_init__(self) -> None:
        options.settle(
            self,
            min_side=options.number("min_side", self.min_side, 0, limits.MAX_SIDE),
            min_visible=options.number("min_visible", self.min_visible, 0, 1),
            max_aspect=None if self.max_aspect is None else options.number("max_aspect", self.max_aspect, 1, 1e9),
        )

    def passes(self, corners: NDArray[np.float32], visible: NDArray[np.float64]) -> NDArray[np.bool_]:
        sides = corners[2:] - corners[:2]
        shorter, longer = np.minimum(*sides), np.maximum(*sides)
        passing = (shorter >= self.min_side) & (visible >= self.min_visible)
        return np.asarray(passing if self.max_aspect is None else passing & (longer <= self.max_aspect * shorter))
