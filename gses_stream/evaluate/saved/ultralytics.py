"""Loads Ultralytics' checkpoints."""

import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from gses_stream.errors import DataError, OptionError, from_extra
from gses_stream.evaluate import yolo
from gses_stream.evaluate.saved.model import Classes, Options, SavedModel, is_imagenet, reading
from gses_stream.render.output import Output

_CLASSIFIERS_SIDE = 224


def _checkpoint(path: Path) -> Any:
    with from_extra("ultralytics", f"{path} needs Ultralytics, which"):
        from ultralytics import YOLO
        from ultralytics.utils import checks

    # Ultralytics rewrites some names, such as yolov5n.pt, and fetches the result. It also installs what a pickle names.
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(checks, "AUTOINSTALL", False):
        (link := Path(folder, "checkpoint.pt")).symlink_to(path.resolve())
        try:
            with reading(path, "an Ultralytics checkpoint"):
                return YOLO(link)
        except DataError as error:
            raise DataError(str(error).replace(str(link), path.name)) from error.__cause__


def _classify(model: Any, batch: Any) -> torch.Tensor:
    _, logits = model.model(batch[0])
    return torch.as_tensor(logits)


def _classifier(model: Any, given: Options) -> SavedModel:
    """Its `predict` resizes the shorter side to the crop's, and normalises as the checkpoint's transforms do."""
    from ultralytics.utils import ROOT, YAML

    steps = getattr(getattr(model.model, "transforms", None), "transforms", ())
    outputs = (Output(mean=[*map(float, it.mean)], std=[*map(float, it.std)]) for it in steps if hasattr(it, "std"))
    own = {"size": model.overrides.get("imgsz", _CLASSIFIERS_SIDE), "centre_share": 1, "output": next(outputs, None)}
    synsets = list(YAML.load(ROOT / "cfg/datasets/ImageNet.yaml")["map"]) if is_imagenet(model.names) else []
    return SavedModel(model, "classification", own | given, _classify, Classes(model.names, synsets))


def load(path: Path, given: Options) -> SavedModel:
    model = _checkpoint(path)
    if model.task == "classify":
        return _classifier(model, given)
    if not yolo.is_detector(model):
        raise OptionError(
            f"{path} is Ultralytics' {type(model).__name__} for the task {model.task!r}, and only YOLO's models for "
            "detection, segmentation, pose and classification are loaded"
        )
    options = {"format": "yolo"} | given | {"size": yolo.input_size(model, given.get("size"))}
    fused = yolo.for_inference(model.to(given["device"]))
    return SavedModel(model, "detection", options, lambda _, batch: yolo.detect(fused, batch), Classes(model.names))
