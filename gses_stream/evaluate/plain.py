"""A model's plain score: one pass, whose images the ranks share."""

from collections.abc import Mapping
from typing import Any

from gses_stream import options
from gses_stream.evaluate import models
from gses_stream.evaluate.convention import Convention
from gses_stream.evaluate.restoration import Measures, Metric, RestorationScorer
from gses_stream.evaluate.saved.model import Task
from gses_stream.evaluate.scorer import Predict
from gses_stream.evaluate.session import Model, scoring
from gses_stream.evaluate.table import figure
from gses_stream.progress import progress_bar
from gses_stream.store.opening import Shards


class Score(dict[str, float]):
    """What `gs.score` returns: a dict from each metric's name to its value.

    A detector has `"mAP"` and `"mAP50"`, and a classifier has `"top-1"`, all in percent. A restorer has `"PSNR"` in
    dB, `"SSIM"`, and any metrics that were passed.

    Attributes:
        convention: Which pixels a restorer was scored on: its `y_channel`, `crop_border` and `channels`. It is `None`
            for other models.
    """

    convention: Convention | None = None

    def __repr__(self) -> str:
        values = ", ".join(f"{metric} {figure(value, metric)}" for metric, value in self.items())
        return f"{values} ({self.convention})" if self.convention else values


def score(
    model: Model,
    shards: Shards,
    *,
    predict: Predict | None = None,
    task: Task | None = None,
    metrics: Mapping[str, Metric] | None = None,
    y_channel: bool | None = None,
    crop_border: int | None = None,
    progress: bool = True,
    **loader_options: Any,
) -> Score:
    """Score a detector, a classifier or a restorer on every image, once. Call it on every rank.

    Args:
        model: A module, such as Ultralytics' `YOLO`, on the device that is to run it. It runs in evaluation mode, and
            each submodule then gets its own mode back. Or give the path or name of a saved model, which is loaded and
            gets its own preprocessing: an Ultralytics checkpoint, a timm or transformers model, or a run folder of a
            program in `pipelines/`. An Ultralytics checkpoint is a pickle, which can run any code, so give only one
            that you trust.
        shards: The images to score on: a folder or a URL of shards, a `gs.Dataset`, or a list of those.
        predict: A function that takes the model and a loader's batch, and returns the predictions. Pass it if the
            model is not called as `model(images)`, or if its output needs to be converted.
        task: `"detection"`, `"classification"` or `"restoration"`. The default follows the saved model, or else the
            shards. A restorer can be scored on shards of any kind, and `degrade` implies that task.
        metrics: For a restorer, more metrics by name. Each is a function of one restored image and its target.
        y_channel: For a restorer, measure PSNR and SSIM on the Y channel of YCbCr alone, as super-resolution papers
            do. The default is a saved model's own setting, and otherwise `False`.
        crop_border: For a restorer, how many pixels to leave out at each edge. Super-resolution papers use the scale.
            The default is a saved model's own setting, and otherwise 0.
        progress: Show a progress bar on rank 0.
        **loader_options: Arguments for the task's loader, such as `batch_size`, `size`, `labels`, `output` and
            `degrade`. `augment` may hold a resize. With `augment=[gs.Corrupt("fog", 3)]`, a detector or a classifier
            is scored under that one distortion.

    Returns:
        The score for each metric. Every rank gets the same.
    """
    shown = options.flag("progress", progress)
    with scoring(model, shards, task, predict, Measures(metrics, y_channel, crop_border), loader_options) as session:
        network, scorer, ranks, count = session
        settings = scorer.settings()
        if ranks.world_size > 1:
            session.check_ranks_agree(settings | session.model_settings() | {"metrics": scorer.metrics()})
        with (
            progress_bar("Scoring", count, shown and not ranks.rank) as advance,
            models.seeded(settings["seed"], models.device_of(network)),
        ):
            result = Score(scorer.score(None, ranks, lambda done: advance(done * ranks.world_size)).scores)
    result.convention = Convention.of(settings) if isinstance(scorer, RestorationScorer) else None
    return result
