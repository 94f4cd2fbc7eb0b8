"""What the tasks share: one pass of a model over the shards, under one distortion or none."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gses_stream.errors import OptionError
from gses_stream.evaluate import yolo
from gses_stream.evaluate.keeping import Keeper
from gses_stream.evaluate.likeness import LABELS
from gses_stream.evaluate.ranks import Ranks
from gses_stream.evaluate.resampling import Weigh, as_they_are
from gses_stream.evaluate.scored import Scores
from gses_stream.loaders.base import Loader
from gses_stream.loaders.framing import WORKING_SIDE
from gses_stream.ops.distorting import At, Distort, Mutator
from gses_stream.progress import Progress
from gses_stream.store.mixture import Mixture
from gses_stream.store.opening import Shards

Predict = Callable[[Any, Any], Any]  # takes the model and a loader's batch


class Outcome(NamedTuple):
    """Of one pass."""

    scores: Scores
    images: int
    resampled: NDArray[np.float64]  # a row for each metric
    by_class: NDArray[np.float64]  # of the first metric, with NaN for a class that has nothing to find


def check_finite(values: torch.Tensor, source: str) -> None:
    if not values.isfinite().all():
        raise OptionError(f"the model's output for {source!r} holds NaN or infinity, so it cannot be scored")


class Scorer(ABC):
    """`options` are the loader's. A pass holds each sample once, on whichever rank."""

    _LOADER: ClassVar[Callable[..., Loader[Any]]]
    _BATCH_SIZE: ClassVar[int]
    _AT: ClassVar[At] = "working"
    _REFUSED: ClassVar[tuple[str, ...]] = ("rank", "max_bad_samples", "drop_last")

    def __init__(
        self, model: torch.nn.Module, shards: Shards, data: Mixture, predict: Predict | None, options: dict[str, Any]
    ) -> None:
        if options.get("train", False) is not False:
            raise OptionError("scoring takes no train= but False, which is also what a recipe needs here")
        if refused := [name for name in self._REFUSED if name in options]:
            raise OptionError(f"scoring takes no {refused[0]}= here: it covers every stored image, once")
        if set(data.repeats) != {1}:
            raise OptionError("a score covers every stored image once, so list the datasets without repeats")
        if yolo.is_wrapper(model) and not (predict or options.get("format") == "yolo"):
            raise OptionError(
                "of Ultralytics' models, only YOLO's for detection, segmentation and pose are called for you, as "
                'detectors with format="yolo"; pass predict=, a function of the model and the batch'
            )
        self._model, self._shards, self._data, self._predict = model, shards, data, predict
        self._options = {"batch_size": self._BATCH_SIZE} | options | {"train": False}
        augment = self._options.pop("augment", None) or ()
        self._augment = list(augment) if isinstance(augment, Iterable) else [augment]

    def expect_distortions(self) -> None:
        """For a run that is to score each of them, before its first pass."""
        if any(isinstance(operator, Mutator) for operator in self._augment):
            raise OptionError("augment must not distort, or there would be no clean score; use distortions=")

    def size_to_distort_at(self, wanted: At | None) -> At:
        """It is "stored" wherever that gives the same images, so that such runs can be compared."""
        at = wanted or self._AT
        if not (self._augment or self._options.get("size")):
            return "stored"
        return "stored" if at == "working" and not self._has_large_images() else at

    def _has_large_images(self) -> bool:
        runs = map(self._data.rows, self._data.scan())
        return any(max(rows["height"].max(), rows["width"].max()) > WORKING_SIDE for rows in runs)

    def open(self, corrupt: Distort | None, rank: int = 0, world_size: int = 1) -> Loader[Any]:
        augment = [corrupt, *self._augment] if corrupt else self._augment
        return type(self)._LOADER(self._shards, augment=augment, rank=rank, world_size=world_size, **self._options)

    def settings(self) -> dict[str, Any]:
        """What decides the model's input. The batch size, the device and the threads do not."""
        shaping = {name: self._options.get(name) for name in ("labels", "output", "format")}
        described = {name: "a function" if callable(each) else repr(each) for name, each in shaping.items() if each}
        with self.open(None) as loader:
            return dict(loader.state_dict()["settings"]) | described | {LABELS: self._data.label_fingerprint}

    def score(
        self,
        corrupt: Distort | None,
        ranks: Ranks,
        advance: Progress,
        weigh: Weigh = as_they_are,
        keeper: Keeper | None = None,
    ) -> Outcome:
        """The ranks share the pass, and all get its scores. Resamples need one rank, which has the stored order."""

        def batches(loader: Loader[Any]) -> Iterator[Any]:
            for batch in loader._only_pass(keeper.cache_for(loader.device) if keeper else None):
                yield batch
                if keeper:
                    keeper.note_model_has_run(loader.device)
                advance(len(loader.last_samples))

        def own_findings() -> list[Any]:
            with self.open(corrupt, ranks.rank, ranks.world_size) as loader:
                return self._findings(loader, batches(loader))

        return self._outcome([each for share in ranks.on_each(own_findings) for each in share], weigh)

    def _means(self, values: NDArray[np.float64], weigh: Weigh, by_class: NDArray[np.float64]) -> Outcome:
        """For metrics that are means over the images. `values` has a row for each image."""
        scores = dict(zip(self.metrics(), map(statistics.fmean, values.T.tolist()), strict=True))
        sums = [np.einsum("i,ir->r", column, weigh(len(values))[:, 1:]) for column in values.T]
        return Outcome(scores, len(values), np.array(sums) / len(values), by_class)

    def classes(self) -> list[str]:
        """The names for an outcome's `by_class`."""
        return []

    @abstractmethod
    def metrics(self) -> list[str]: ...

    @abstractmethod
    def _findings(self, loader: Any, batches: Iterable[Any]) -> list[Any]:
        """Plain values, which can be joined to those of other images in any order."""

    @abstractmethod
    def _outcome(self, findings: list[Any], weigh: Weigh) -> Outcome: ...
