"""What `gs.score` and `gs.robustness` both do first: join the ranks, borrow the model and choose its scorer."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from gses_stream import options
from gses_stream.errors import OptionError
from gses_stream.evaluate import models, yolo
from gses_stream.evaluate.classification import ClassificationScorer
from gses_stream.evaluate.convention import Convention
from gses_stream.evaluate.detection import DetectionScorer
from gses_stream.evaluate.likeness import differences, told
from gses_stream.evaluate.ranks import Ranks, joined
from gses_stream.evaluate.restoration import Measures, RestorationScorer
from gses_stream.evaluate.saved import loading
from gses_stream.evaluate.saved.model import Task
from gses_stream.evaluate.scorer import Predict, Scorer
from gses_stream.store.opening import Shards, open_shards

Model = torch.nn.Module | str | os.PathLike[str]
_SCORERS: dict[str, type[Scorer]] = {"detection": DetectionScorer, "classification": ClassificationScorer}


class Session(NamedTuple):
    network: torch.nn.Module
    scorer: Scorer
    ranks: Ranks
    image_count: int

    def model_settings(self) -> dict[str, Any]:
        return {"weights": models.fingerprint(self.network), "layers": models.layers(self.network)}

    def check_ranks_agree(self, settings: dict[str, Any]) -> None:
        first, *others = self.ranks.on_each(lambda: settings)
        if found := next(filter(None, (differences(first, other) for other in others)), None):
            raise OptionError(
                f"the ranks must score the same model in the same way, but {told(found)}. A model that trains under "
                "DistributedDataParallel must be passed with that wrapper"
            )


def _task(stored: str, wanted: str | None, loader_options: Mapping[str, Any]) -> str:
    own = stored if stored in _SCORERS else "restoration"
    degrading = [name for name in ("degrade", "distortions") if name in loader_options]
    default = "restoration" if degrading else own
    task = options.choice("task for these shards", wanted or default, dict.fromkeys([own, "restoration"]))
    if task != "restoration" and degrading:
        raise OptionError(f"{degrading[0]}= is for restorers, and the task is {task}")
    return task


def _completed(measures: Measures, own: Convention) -> Measures:
    """The model's own convention holds where the caller states none."""
    unstated = [name for name in ("y_channel", "crop_border") if getattr(measures, name) is None]
    return measures._replace(**{name: getattr(own, name) for name in unstated})


@contextlib.contextmanager
def scoring(
    model: Model,
    shards: Shards,
    task: Task | None,
    predict: Predict | None,
    measures: Measures,
    loader_options: dict[str, Any],
) -> Iterator[Session]:
    if not isinstance(model, torch.nn.Module | str | os.PathLike):
        raise OptionError(
            f"model must be a torch.nn.Module or a path, not a {type(model).__name__}; predict= takes a function"
        )
    if not (predict is None or callable(predict)):
        raise OptionError(f"predict must be a function, not {predict!r}")
    data, convention = open_shards(shards, loader_options.get("remote"), adds_to_pairs=True), Convention()
    if not isinstance(model, torch.nn.Module):
        saved = loading.prepared(model, data, loader_options, matches_classes=not predict)
        task = options.choice("task for this model", task or saved.task, [saved.task])  # type: ignore[assignment]
        model, predict = saved.network, predict or saved.predict
        loader_options, convention = saved.options, saved.convention
    yolo.check_weights(model)
    network, measures = models.unwrapped(model), _completed(measures, convention)
    chosen, loader_options = (
        _task(data.task, task, loader_options),
        {"device": models.device_of(network)} | loader_options,
    )
    if chosen != "restoration" and (given := [name for name, each in measures._asdict().items() if each]):
        raise OptionError(f"{given[0]}= is for restorers, and the task is {chosen}")

    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(joined(loader_options.pop("world_size", None)))
        if network is not model:
            stack.enter_context(models.first_ranks_buffers(network, ranks))
        stack.enter_context(models.evaluating(network))
        common = network, shards, data, predict, loader_options
        scorer = RestorationScorer(*common, measures) if chosen == "restoration" else _SCORERS[chosen](*common)
        yield Session(network, scorer, ranks, len(data))
