"""Keeps images of like shape together, so that a batch needs little padding."""

from dataclasses import dataclass

import numpy as np

from gses_stream import options
from gses_stream.plan.orders import Groups
from gses_stream.store.mixture import Mixture


@dataclass(frozen=True, kw_only=True)
class AspectGroups:
    """Orders a training epoch in runs of images whose stored aspect ratios are alike.

    Args:
        length: Of a run. A multiple of the global batch size keeps every step within one run.
        steps: The ratios from 1/2 to 2 are parted at 2 * steps + 1 points, as in torchvision's references.
            0 only parts tall from wide.
    """

    length: int = 64
    steps: int = 3

    def __post_init__(self) -> None:
        length, steps = options.whole("length", self.length, 1, 2**30), options.whole("steps", self.steps, 0, 100)
        options.settle(self, length=length, steps=steps)

    def groups(self, data: Mixture) -> Groups:
        borders = 2 ** (np.arange(-self.steps, self.steps + 1) / max(self.steps, 1))
        kinds = np.empty(len(data), np.uint8)
        for numbers in data.scan():
            rows = data.rows(numbers)
            kinds[numbers] = borders.searchsorted(rows["width"] / rows["height"], "right")
        return Groups(kinds, self.length)
