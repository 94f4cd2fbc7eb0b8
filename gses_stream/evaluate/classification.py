"""Top-1 accuracy."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gses_stream.errors import DataError, OptionError
from gses_stream.evaluate import numbering
from gses_stream.evaluate.resampling import Weigh
from gses_stream.evaluate.scorer import Outcome, Scorer, check_finite
from gses_stream.loaders.classification import UNLABELLED, ClassificationLoader

_REMEDY = "pass predict=, a function of the model and the batch that returns the loader's labels"


def _guesses(output: Any, loader: ClassificationLoader) -> torch.Tensor:
    output, count = getattr(output, "logits", output), len(loader.last_samples)
    if not isinstance(output, torch.Tensor):
        raise OptionError(f"a classifier must return a tensor, not a {type(output).__name__}; {_REMEDY}")
    if output.shape == (count,) and not output.is_floating_point():
        if (highest := int(output.max())) >= len(loader.classes):  # another numbering would only score low
            raise OptionError(
                f"the label {highest} was predicted, but this loader's run from 0 to {len(loader.classes) - 1}; "
                f"{_REMEDY}, or -1 for none of them"
            )
        return output
    if output.shape != (count, len(loader.classes)):
        raise OptionError(
            f"the model's output has the shape {tuple(output.shape)}, for {count} images and "
            f"{len(loader.classes)} classes; {_REMEDY}"
        )
    check_finite(output.amax(1), f"the batch of {loader.last_samples[0].source}")  # -inf only masks a class
    return output.argmax(1)


class ClassificationScorer(Scorer):
    _LOADER = ClassificationLoader
    _BATCH_SIZE = 64
    _AT = "output"

    def metrics(self) -> list[str]:
        return ["top-1"]

    def classes(self) -> list[str]:
        with self.open(None) as loader:  # `labels` may choose, order and rename them
            return list(loader.classes)

    def _findings(self, loader: ClassificationLoader, batches: Iterable[Any]) -> list[NDArray[np.int64]]:
        """For each batch two rows: the labels and the guesses."""
        if not self._predict:
            numbering.check_names(self._model, loader)
        findings = []
        for images, labels, *fields in batches:
            if (labels == UNLABELLED).any():
                raise DataError(f"{self._data.place} has images without a class, so accuracy cannot be measured")
            output = self._predict(self._model, (images, labels, *fields)) if self._predict else self._model(images)
            findings.append(np.array([labels.tolist(), _guesses(output, loader).tolist()]))
        return findings

    def _outcome(self, findings: list[NDArray[np.int64]], weigh: Weigh) -> Outcome:
        (labels, guesses), count = np.concatenate(findings, axis=1), len(self.classes())
        values = 100.0 * (labels == guesses)
        with np.errstate(invalid="ignore"):
            by_class = np.bincount(labels, values, count) / np.bincount(labels, minlength=count)
        return self._means(values[:, None], weigh, by_class)
