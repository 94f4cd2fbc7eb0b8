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
    """What `gs.score` returns: a dict by metric. For a restorer, `convention` says which pixels were scored."""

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

    The arguments are those of `gs.robustness`. Here a detector's or a classifier's `augment` may hold a `gs.Corrupt`.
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
