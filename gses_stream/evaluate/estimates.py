"""Intervals for a run's scores and for the differences between runs, and what each class loses."""

import collections
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream import options
from gses_stream.errors import OptionError
from gses_stream.evaluate.resampling import RESAMPLES
from gses_stream.evaluate.scored import Detail, ScoredRun, Scores

Quantity = Literal["clean", "mPC", "rPC", "held_out"] | Iterable[str]  # or some distortions, for their mean
_QUANTILES = 0.025, 0.5, 0.975
_PERCENTAGES = "mAP", "mAP50", "top-1"


class Estimate(NamedTuple):
    """A score, or a difference between two, with its 95% bootstrap interval over the images.

    Attributes:
        value: What was measured on the images as they are.
        low: The interval's lower end. Both ends are `None` if a release before 0.6 made any of the passes.
        high: The interval's upper end.
    """

    value: float
    low: float | None = None
    high: float | None = None


class ClassLoss(NamedTuple):
    """What the distortions cost one class: in AP for a detector, and in top-1 accuracy for a classifier.

    Attributes:
        name: The class's name.
        clean: Its score on the clean images.
        distorted: Its mean score over the passes that mPC is the mean over.
        loss: `clean` less `distorted`.
    """

    name: str
    clean: float
    distorted: float
    loss: float


class _Measured(NamedTuple):
    values: Scores
    resampled: NDArray[np.float64]  # a row for each metric, with NaN where it is unknown


def _details(run: ScoredRun, distortions: Iterable[str]) -> list[Detail | None]:
    return [run.details.get(name, {}).get(severity) for name in distortions for severity in run.severities]


def _mean_of(details: list[Detail | None], field: str, shape: tuple[int, ...]) -> NDArray[np.float64]:
    arrays = [each.values(field).reshape(shape) for each in details if each]
    return np.mean(arrays, axis=0) if arrays and all(details) else np.full(shape, np.nan)


def _measured(run: ScoredRun, of: Quantity) -> _Measured:
    shape = len(run.metrics), RESAMPLES
    if isinstance(of, str) or not isinstance(of, Iterable):
        if options.choice("score", of, ("clean", "mPC", "rPC", "held_out")) == "clean":
            return _Measured(run.clean, _mean_of([run.clean_detail], "resampled", shape))
        if of == "rPC":
            with np.errstate(divide="ignore", invalid="ignore"):
                return _Measured(run.rpc, _measured(run, "mPC").resampled / _measured(run, "clean").resampled)
        of = run.distortions if of == "mPC" else run.held_out
    names = list(of)
    if unknown := [name for name in names if name not in run.distortions + run.held_out]:
        raise OptionError(f"the run {run.name!r} did not score {unknown[0]!r}")
    return _Measured(run.mean(names), _mean_of(_details(run, names), "resampled", shape))


def _estimate(
    value: float, resampled: NDArray[np.float64], bounds: tuple[float, float] = (-np.inf, np.inf)
) -> Estimate:
    """The percentiles, moved so that the median falls on the value, since repeated images raise mAP a little."""
    if not len(known := resampled[np.isfinite(resampled)]):  # a resample may also hold no object
        return Estimate(value)
    low, median, high = np.quantile(known, _QUANTILES)
    return Estimate(value, *np.clip([value - (median - low), value + (high - median)], *bounds).tolist())


def estimates(run: ScoredRun, of: Quantity) -> dict[str, Estimate]:
    values, resampled = _measured(run, of)
    return {
        metric: _estimate(values[metric], row, (0, 100) if metric in _PERCENTAGES else (-np.inf, np.inf))
        for metric, row in zip(run.metrics, resampled, strict=True)
        if metric in values
    }


def changes(first: ScoredRun, second: ScoredRun, of: Quantity) -> dict[str, Estimate]:
    of = list(of) if isinstance(of, Iterable) and not isinstance(of, str) else of
    before, after = _measured(first, of), _measured(second, of)
    with np.errstate(invalid="ignore"):
        rows = after.resampled - before.resampled
    return {
        metric: _estimate(after.values[metric] - before.values[metric], row)
        for metric, row in zip(first.metrics, rows, strict=True)
        if metric in before.values and metric in after.values
    }


def class_losses(run: ScoredRun) -> dict[tuple[str, int], ClassLoss]:
    """The greatest first, by the name and its count so far, since ImageNet has two classes named "crane"."""
    run.mean([])  # refuses an unfinished run
    passes = [run.clean_detail], _details(run, run.distortions)
    clean, distorted = (_mean_of(each, "by_class", (len(run.classes),)).tolist() for each in passes)
    seen, losses = collections.Counter[str](), {}
    for name, before, after in zip(run.classes, clean, distorted, strict=True):
        seen[name] += 1
        if np.isfinite(before - after):
            losses[name, seen[name]] = ClassLoss(name, before, after, before - after)
    return dict(sorted(losses.items(), key=lambda each: -each[1].loss))
