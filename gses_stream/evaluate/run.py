"""The one call: every distortion at every severity, shared between the ranks and saved as it goes."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from gses_stream import options
from gses_stream.distortions.catalogue import DISTORTIONS, HELD_OUT_DISTORTIONS
from gses_stream.distortions.record import SEVERITIES
from gses_stream.errors import OptionError
from gses_stream.evaluate import folder, models
from gses_stream.evaluate.keeping import Keeper
from gses_stream.evaluate.likeness import identity
from gses_stream.evaluate.ranks import Ranks
from gses_stream.evaluate.resampling import resamples
from gses_stream.evaluate.restoration import Measures, Metric
from gses_stream.evaluate.results import FORMAT, Robustness
from gses_stream.evaluate.saved.model import Task
from gses_stream.evaluate.scored import Cell, Detail
from gses_stream.evaluate.scorer import Outcome, Predict
from gses_stream.evaluate.session import Model, scoring
from gses_stream.ops.distorting import At, Backend, Corrupt, Distort
from gses_stream.progress import Progress, progress_bar
from gses_stream.store.opening import Shards

_ROUNDING = 1e-3  # the share by which another device or batch size may move a clean score

Pass = Cell | None  # None is the clean one


def _record(run: Robustness, cell: Pass, outcome: Outcome, out: Path | None) -> None:
    scores, detail = outcome.scores, Detail.of(outcome.resampled, outcome.by_class)
    if cell:
        run.scores.setdefault(cell[0], {})[cell[1]] = scores
        run.details.setdefault(cell[0], {})[cell[1]] = detail
    elif not run.clean:
        run.clean = scores
    elif not all(math.isclose(scores[metric], run.clean[metric], rel_tol=_ROUNDING) for metric in run.metrics):
        raise OptionError(
            f"this run is not the one in {out}: the clean score is {scores} against {run.clean}, so predict= or a "
            f"setting within the model has changed. {folder.REMEDY}"
        )
    if not (cell or run.clean_detail) and run.missing:  # an earlier release's finished run stays as it is
        run.images, run.clean_detail = outcome.images, detail


def _complete(
    run: Robustness,
    score: Callable[[Pass, Progress], Outcome],
    ranks: Ranks,
    out: Path | None,
    images: int,
    shown: bool,
) -> None:
    """Each rank takes whole passes, so neither a batch nor a score depends on the number of ranks."""
    # The clean pass is made even if it is saved: it shows changes that no fingerprint does, such as a threshold's.
    passes: list[Pass] = [None, *run.missing]

    def take_own(turn: list[Pass], advance: Progress) -> Outcome | None:
        return score(turn[ranks.rank], lambda count: advance(count * len(turn))) if ranks.rank < len(turn) else None

    with progress_bar("Scoring", len(passes) * images, shown and not ranks.rank) as advance:
        for start in range(0, len(passes), ranks.world_size):
            turn = passes[start : start + ranks.world_size]
            outcomes = filter(None, ranks.on_each(functools.partial(take_own, turn, advance)))
            for cell, outcome in zip(turn, outcomes, strict=True):
                _record(run, cell, outcome, out)
            if out:
                ranks.on_first(lambda: folder.save(out, run))


def robustness(
    model: Model,
    shards: Shards,
    *,
    out: str | os.PathLike[str] | None = None,
    name: str | None = None,
    distortions: Sequence[str] = DISTORTIONS,
    severities: Sequence[int] = SEVERITIES,
    backend: Backend = "native",
    at: At | None = None,
    predict: Predict | None = None,
    task: Task | None = None,
    metrics: Mapping[str, Metric] | None = None,
    y_channel: bool | None = None,
    crop_border: int | None = None,
    memory_cache_gb: float | None = None,
    comparable_to: Sequence[Robustness] = (),
    despite: Sequence[str] = (),
    progress: bool = True,
    **loader_options: Any,
) -> Robustness:
    """Score a model on clean images and under each distortion at each severity. Call it on every rank.

    Args:
        model: A detector, a classifier or a restorer: a module, or a saved model's path or name, as in `gs.score`.
        shards: The images to score on: a folder or a URL of shards, a `gs.Dataset`, or a list of those.
        out: A folder for the scores, the table and the plot. A run that was interrupted there carries on.
        name: The run's name in tables and plots. The default is the folder's name, or else the model's class.
        distortions: The names of the distortions to score. The default is the 15 that mPC is the mean over. The four
            held-out ones are scored only if named, as in `gs.DISTORTIONS + gs.HELD_OUT_DISTORTIONS`, because they
            need OpenCV and run slowly, on the CPU. They get a mean of their own, and never count towards mPC.
        severities: The severities at which to score each distortion, from 1 to 5.
        backend: `"imagecorruptions"` distorts with that library itself. It is much slower, and is for figures that
            are to stand beside published ones.
        at: The size at which images are distorted, as in `gs.GSES`. The default is `"working"`, except that a
            classifier gets `"output"`: its images are cropped first, as in ImageNet-C.
        predict: A function that calls the model, as in `gs.score`.
        task: What the model does, as in `gs.score`.
        metrics: A restorer's further metrics, as in `gs.score`.
        y_channel: Whether a restorer is scored on the Y channel, as in `gs.score`.
        crop_border: The border that a restorer's score leaves out, as in `gs.score`.
        memory_cache_gb: How much of its device's memory each rank may fill with decoded images, so that an image is
            decoded once for all passes. The default is half of what is free for this rank, and 0 keeps none.
        comparable_to: Runs that you mean to compare this one with. If they were not scored alike, the call fails before
            its first pass.
        despite: The settings in which this run and those may differ, as in `Robustness.table`.
        progress: Show a progress bar on rank 0.
        **loader_options: Arguments for the task's loader, as in `gs.score`, except that `augment` must not distort.
            `seed` decides the distortions' random draws.

    Returns:
        The scores, with their intervals. Every rank gets the same.
    """
    if not isinstance(name, str | None):
        raise OptionError(f"name must be text, not {name!r}")
    if not (isinstance(comparable_to, Sequence) and all(isinstance(each, Robustness) for each in comparable_to)):
        raise OptionError("comparable_to must be a list of runs, such as those that gs.Robustness.load returns")
    if despite and not comparable_to:
        raise OptionError("despite= is for the runs in comparable_to=")
    place, shown = None if out is None else options.path("out", out), options.flag("progress", progress)
    keeper, weigh = Keeper(memory_cache_gb), functools.cache(resamples)
    grid = Distort(distortions=distortions, severities=severities)
    if len(names := [each for each in grid.distortions if isinstance(each, str)]) < len(grid.distortions):
        raise OptionError("gs.robustness takes only names. For your own, call gs.score with augment=[gs.Corrupt(...)]")
    Corrupt(grid.distortions[0], grid.severities[0], backend=backend, at=at)  # to fail early

    with scoring(model, shards, task, predict, Measures(metrics, y_channel, crop_border), loader_options) as session:
        network, scorer, ranks, count = session
        scorer.expect_distortions()
        at = scorer.size_to_distort_at(at)
        settings: dict[str, Any] = scorer.settings() | {"at": at}
        run = Robustness(
            format=FORMAT,
            name=name or (place and place.resolve().name) or type(network).__name__,
            metrics=scorer.metrics(),
            distortions=[each for each in names if each not in HELD_OUT_DISTORTIONS],
            held_out=[each for each in names if each in HELD_OUT_DISTORTIONS],
            severities=list(grid.severities),
            settings=settings | {"backend": backend} | session.model_settings(),
        )
        session.check_ranks_agree(identity(run) | {"out is given": place is not None})
        if comparable_to:
            comparable_to[0]._beside([*comparable_to[1:], run], despite)
        if place and (earlier := ranks.on_first(lambda: folder.prepare(place, run))):
            run = msgspec.structs.replace(earlier, name=name or earlier.name)
        if run.missing and not run.classes:
            run.classes = scorer.classes()

        def score(cell: Pass, advance: Progress) -> Outcome:
            # The clean images are resized as the distorted ones are.
            corrupt = Corrupt(*cell, backend=backend, at=at) if cell else Distort(p=0, mode="replace", at=at)
            with models.seeded(settings["seed"], models.device_of(network)):
                return scorer.score(corrupt, Ranks(), advance, weigh, keeper)

        _complete(run, score, ranks, place, count, shown)
    return run
