"""A run's scores, and the means that the paper reports."""

import statistics
from collections.abc import Iterable
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from gses_stream.errors import DataError
from gses_stream.evaluate.convention import Convention
from gses_stream.evaluate.resampling import RESAMPLES

Scores = dict[str, float]  # by metric
Cell = tuple[str, int]  # a distortion and a severity
_FLOAT = np.dtype("<f4")


class Detail(msgspec.Struct, frozen=True):
    """What is kept of a pass besides its scores, as little-endian 32-bit floats. JSON holds them in Base64."""

    resampled: bytes  # each metric in turn, on each of the bootstrap's resamples
    by_class: bytes  # the first metric, for each of the run's classes

    @classmethod
    def of(cls, resampled: NDArray[np.float64], by_class: NDArray[np.float64]) -> Self:
        return cls(resampled.astype(_FLOAT).tobytes(), by_class.astype(_FLOAT).tobytes())

    def values(self, field: str) -> NDArray[np.float64]:
        return np.frombuffer(getattr(self, field), _FLOAT).astype(float)

    def fits(self, metrics: int, classes: int) -> bool:
        sizes = len(self.resampled), len(self.by_class)
        return sizes == (_FLOAT.itemsize * metrics * RESAMPLES, _FLOAT.itemsize * classes)

    def __repr__(self) -> str:
        return "Detail(...)"


class ScoredRun(msgspec.Struct, kw_only=True):
    format: str
    name: str
    metrics: list[str]
    distortions: list[str]  # those that mPC is the mean over
    held_out: list[str]
    severities: list[int]
    settings: dict[str, Any]
    clean: Scores = {}
    scores: dict[str, dict[int, Scores]] = {}
    # Releases before 0.6 saved none of these, and pass over them when they read a run.
    images: int | None = None
    classes: list[str] = []
    clean_detail: Detail | None = None
    details: dict[str, dict[int, Detail]] = {}

    @property
    def at(self) -> str:
        """The size at which the images were distorted. Runs from before release 0.5 have `"stored"`."""
        return str(self.settings.get("at", "stored"))

    @property
    def convention(self) -> Convention | None:
        """Which pixels a restorer was scored on: its `y_channel`, `crop_border` and `channels`. Otherwise `None`."""
        return Convention.of(self.settings) if "PSNR" in self.metrics else None

    @property
    def missing(self) -> list[Cell]:
        """The pairs of a distortion and a severity that an interrupted run has yet to score."""
        cells = ((name, severity) for name in self.distortions + self.held_out for severity in self.severities)
        return [(name, severity) for name, severity in cells if severity not in self.scores.get(name, ())]

    def mean(self, distortions: Iterable[str]) -> Scores:
        """The mean score over some distortions and all severities, by metric.

        Args:
            distortions: Names that this run has scored. With none, the result is empty.
        """
        if missing := self.missing:
            raise DataError(f"the run {self.name!r} has {len(missing)} passes left; call gs.robustness again")
        cells = [self.scores[name][severity] for name in distortions for severity in self.severities]
        return {metric: statistics.fmean(cell[metric] for cell in cells) for metric in self.metrics if cells}

    @property
    def mpc(self) -> Scores:
        """The mean score over the distortions and severities, by metric. The held-out distortions never count."""
        return self.mean(self.distortions)

    @property
    def rpc(self) -> Scores:
        """mPC divided by the clean score, by metric. A metric whose clean score is 0 is left out."""
        return {metric: mean / self.clean[metric] for metric, mean in self.mpc.items() if self.clean[metric]}

    @property
    def held_out_mean(self) -> Scores:
        """The mean score over the held-out distortions and the severities, by metric. It is empty without them."""
        return self.mean(self.held_out)
