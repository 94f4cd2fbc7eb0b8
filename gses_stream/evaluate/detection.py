"""Scores a detector by COCO's box mAP."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from gses_stream import recipes
from gses_stream.errors import DataError, OptionError
from gses_stream.evaluate import hugging_face, models, numbering, resizing, yolo
from gses_stream.evaluate.likeness import ADJUSTED
from gses_stream.evaluate.matching import Matches, Objects
from gses_stream.evaluate.resampling import Weigh
from gses_stream.evaluate.scorer import Outcome, Predict, Scorer
from gses_stream.labels.truth import is_adjusted, is_ignored
from gses_stream.loaders.detection import DetectionLoader
from gses_stream.loaders.formats import find_format
from gses_stream.ops.distorting import At
from gses_stream.store.mixture import Mixture
from gses_stream.store.opening import Shards


def _boxes_only(prediction: Any) -> Any:
    """Masks are slow to map back, and a missing score would count as certainty."""
    if not isinstance(prediction, Mapping):
        return prediction
    if "scores" not in prediction:
        raise OptionError(f"a prediction needs 'boxes', 'labels' and 'scores', and has {list(prediction)}")
    return {name: values for name, values in prediction.items() if name not in ("masks", "keypoints")}


class DetectionScorer(Scorer):
    _LOADER = DetectionLoader
    _BATCH_SIZE = 8

    def __init__(
        self, model: torch.nn.Module, shards: Shards, data: Mixture, predict: Predict | None, options: dict[str, Any]
    ) -> None:
        if asked := [name for name in ("masks", "keypoints") if options.get(name)]:
            raise OptionError(f"this call scores only boxes, so it takes no {asked[0]}=True")
        if not predict:
            yolo.check_wrapped(model)
        own_format = "yolo" if yolo.is_detector(model) and not predict else hugging_face.detection_format(model)
        defaults: dict[str, Any] = {"format": own_format or "torchvision"}
        if own_format == "yolo":
            options = options | {"size": yolo.input_size(model, options.get("size"))}
        elif own_format and not options.get("size"):
            defaults["augment"] = (recipes.detr if own_format == "detr" else recipes.rt_detr)(train=False)
        elif own_format and not predict:  # DETR's COCO weights lose over half of their mAP to the bars
            raise OptionError(
                "size= adds a letterbox's bars, which this model takes for part of the image; pass "
                "augment=[gs.Resize(...)] as in its training, or predict= if it was trained on letterboxes"
            )
        super().__init__(model, shards, data, predict, defaults | options)
        is_unknown = not own_format and (hugging_face.class_names(model) or yolo.is_wrapper(model))
        if not predict and (is_unknown or self._options["format"] != defaults["format"]):
            raise OptionError(
                "only torchvision's detectors, Hugging Face's DETR and RT-DETR, and Ultralytics' YOLO, each with its "
                "own format, are called for you; pass predict=, a function of the model and the batch that returns "
                "the predictions"
            )
        is_open = resizing.leaves_size_open(options) and not options.get("size")
        self._given, self._own_resize = self._augment, resizing.torchvisions(model) if is_open else []
        if self._own_resize and self._has_large_images():  # others are distorted as stored anyway
            self._augment = self._given + self._own_resize
        loader = self.open(None)
        assert isinstance(loader, DetectionLoader)
        if not predict:
            self._check_class_count(loader)
        if not predict or loader.labels.source_ids:  # otherwise predict may renumber the model's labels
            numbering.check_names(model, loader)
        self._truth = loader.ground_truth()
        if all(each["iscrowd"] or is_ignored(each) for each in self._truth.anns.values()):
            raise DataError(f"{data.place} has no objects to detect")
        self._objects = Objects(self._truth)

    def size_to_distort_at(self, wanted: At | None) -> At:
        if wanted in ("stored", "output"):
            self._augment = self._given + self._own_resize * (wanted == "output")
        return super().size_to_distort_at(wanted)

    def _check_class_count(self, loader: DetectionLoader) -> None:
        count = models.foreground_class_count(self._model)
        is_stated = loader.labels.source_ids or loader.labels.classes
        if not is_stated and count not in (None, len(loader.classes)):
            remedy = numbering.remedy(self._model, loader)
            raise OptionError(f"the model has {count} classes and the shards have {len(loader.classes)}; {remedy}")
        highest = max(numbering.loader_names(loader), default=0)
        if loader.labels.source_ids and count is not None and count + find_format(loader.format).first_label <= highest:
            raise OptionError(
                f"the model has {count} classes, so it cannot predict the id {highest}; drop source_ids=True if "
                "it was trained without, or else name only the classes that it knows in gs.Labels(classes=[...])"
            )

    def settings(self) -> dict[str, Any]:
        names = self.classes()
        settings = super().settings() | {"classes": sorted(names) if len(names) < len(self._data.classes) else None}
        adjusted = sum(map(is_adjusted, self._truth.anns.values()))
        return settings | ({ADJUSTED: adjusted} if adjusted else {})

    def classes(self) -> list[str]:
        return [each["name"] for each in self._truth.cats.values()]

    def metrics(self) -> list[str]:
        return ["mAP", "mAP50"]

    @functools.cached_property
    def _fused(self) -> Any:
        return yolo.for_inference(self._model)

    def _detect(self, loader: DetectionLoader, batch: Any) -> Any:
        if self._predict:
            return self._predict(self._model, batch)
        if loader.format == "torchvision":
            return self._model(batch[0])
        if loader.format == "yolo":
            return yolo.detect(self._fused, batch)
        return hugging_face.detect(self._model, batch, loader.last_samples)

    def _findings(self, loader: DetectionLoader, batches: Iterable[Any]) -> list[Matches]:
        matches = []
        for batch in batches:
            if isinstance(predictions := self._detect(loader, batch), Mapping):
                raise OptionError(f"predictions must list one item for each image, not be a dict of {[*predictions]}")
            matches.append(self._objects.matches(loader.to_coco([*map(_boxes_only, predictions)])))
        return matches

    def _outcome(self, findings: list[Matches], weigh: Weigh) -> Outcome:
        means, by_class = self._objects.precisions(findings, weigh(count := self._objects.image_count))
        return Outcome(dict(zip(self.metrics(), means[:, 0].tolist(), strict=True)), count, means[:, 1:], by_class)
