"""Finds out what kind of model a path or a name stands for, and makes it ready to be scored on some shards."""

import os
import re
from pathlib import Path

from gses_stream import options
from gses_stream.errors import DataError, OptionError
from gses_stream.evaluate import resizing
from gses_stream.evaluate.saved import class_matching, hub, runs, ultralytics
from gses_stream.evaluate.saved.model import Options, SavedModel
from gses_stream.loaders import environment
from gses_stream.store.mixture import Mixture

Source = str | os.PathLike[str]

_HUB_PREFIX = "hf-hub:"  # as in timm
_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".onnx", ".json", ".yaml", ".yml")
# Where training programs usually write. "runs/a" is a path even in a place that has no such folder.
_USUAL_FOLDERS = re.compile(
    r"(run|experiment|exp|checkpoint|ckpt|weight|model|output|out|result|log|lightning_log|work_dir|shard)s?", re.I
)
_KINDS = (
    "a model is an Ultralytics checkpoint (.pt), a folder that Ultralytics, timm, transformers or a program in "
    "pipelines/ has written, or a name such as timm/resnet18.a1_in1k"
)
_MODELS = {"detection": "a detector", "classification": "a classifier"}


def _may_be_a_name(source: Source) -> bool:
    """A mistyped "runs/a" has the form of a name, but its first part is a folder."""
    if not isinstance(source, str) or not _NAME.fullmatch(source):
        return False
    first = source.partition("/")[0]
    return not (source.lower().endswith(_FILE_SUFFIXES) or os.path.lexists(first) or _USUAL_FOLDERS.fullmatch(first))


def _from_folder(folder: Path, data: Mixture, given: Options) -> SavedModel:
    if (folder / runs.DESCRIPTION).exists():
        return runs.load(folder, data, given)
    if (folder / hub.CONFIG).exists():
        return hub.load(folder, given)
    if (best := folder / "weights" / "best.pt").exists():
        return ultralytics.load(best, given)
    if (folder / runs.BASICSR_WEIGHTS).exists():
        return runs.load_basicsr(folder, data, given)
    if (folder / runs.WEIGHTS).exists() or (folder / "last.ckpt").exists():
        raise DataError(
            f"{folder} has weights, but no {runs.DESCRIPTION} that says which model they belong to. Run its training "
            "command again, with --resume for train_coco.py, or see the changelog of 0.6.0"
        )
    raise DataError(f"{folder} holds no finished model; {_KINDS}")


def _load(source: Source, data: Mixture, given: Options) -> SavedModel:
    path = options.path("model", source)
    if isinstance(source, str) and source.startswith(_HUB_PREFIX):
        return hub.load(source.removeprefix(_HUB_PREFIX), given)
    if path.is_dir():
        return _from_folder(path, data, given)
    if not path.exists():
        if _may_be_a_name(source) and (name := hub.full_name(str(source))):
            return hub.load(name, given)
        raise DataError(f"{path} does not exist; {_KINDS}. The prefix {_HUB_PREFIX} marks any name as the Hub's")
    if path.name == runs.WEIGHTS and (path.parent / runs.DESCRIPTION).exists():
        return runs.load(path.parent, data, given)
    if path.suffix.lower() != ".pt":
        raise OptionError(f"{path} is not a .pt file; {_KINDS}")
    return ultralytics.load(path, given)


def prepared(source: Source, data: Mixture, given: Options, matches_classes: bool) -> SavedModel:
    """The model on its device. With `matches_classes`, its `predict` answers in the loader's labels."""
    device = environment.device(given.get("device"))
    if given.get("augment") is not None:  # it may be an iterator, and is read more than once
        given = given | {"augment": resizing.operators(given)}
    saved = _load(source, data, given | {"device": device})
    if saved.task in _MODELS and saved.task != data.task:
        raise OptionError(f"{source} is {_MODELS[saved.task]}, and {data.place} has no labels for {saved.task}")
    if saved.task == "detection" and matches_classes and "format" in given:
        raise OptionError(f"{source} is called in its own format, so leave format= out, or pass predict= too")
    saved.network.to(device)
    if saved.task in _MODELS and matches_classes:
        return saved._replace(predict=class_matching.in_loaders_labels(saved, data))
    return saved
