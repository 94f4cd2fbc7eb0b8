"""Whether a model and a loader mean the same class by each label. If not, a score is low and nothing fails."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from gses_stream.errors import OptionError
from gses_stream.evaluate import hugging_face, models, yolo
from gses_stream.loaders.base import Loader
from gses_stream.loaders.detection import DetectionLoader
from gses_stream.loaders.formats import find_format
from gses_stream.store.class_maps import class_name

Names = dict[int, str]  # by label

_COCO_HEAD = 90  # COCO's highest id
_PLACEHOLDER = re.compile(r"(LABEL_|class_?)?[0-9]+")
_SPELLINGS = {
    "aeroplane": "airplane",
    "doughnut": "donut",
    "hairdryer": "hairdrier",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def plain_name(name: str) -> str:
    joined = re.sub(r"[\s_/-]", "", class_name(name).casefold())
    return _SPELLINGS.get(joined, joined)


def loader_names(loader: Loader[Any]) -> Names:
    """By the labels that it yields."""
    if not isinstance(loader, DetectionLoader):
        return dict(enumerate(loader.classes))
    if loader.labels.source_ids:
        return dict(zip(map(int, loader.class_ids), loader.classes, strict=True))
    return dict(enumerate(loader.classes, find_format(loader.format).first_label))


def model_names(model: torch.nn.Module, source_ids: bool) -> Names:
    """Empty if it has none. torchvision's detectors have none, but one with COCO's head and ids is taken for COCO's."""
    own = getattr(model, "names", None)  # Ultralytics' word, which users may give any model
    if isinstance(own, Mapping) and own and all(isinstance(label, int) for label in own):
        return dict(own)
    if names := hugging_face.class_names(model):
        return names
    if source_ids and models.foreground_class_count(model) == _COCO_HEAD:
        from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

        return dict(enumerate(FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]))
    return {}


def real_names(names: Names) -> Names:
    return {label: str(name) for label, name in names.items() if not _PLACEHOLDER.fullmatch(str(name))}


def _conflict(of_model: Names, of_loader: Names, strict: bool) -> str | None:
    """Unless `strict`, a name that the model lacks may be its class in other words, as WordNet's ids are."""
    known = real_names(of_model)
    exact, loose = ({spell(name): label for label, name in known.items()} for spell in (str, plain_name))
    for label, name in real_names(of_loader).items():
        own = known.get(label)
        if own == name or (own and name not in exact and plain_name(own) == plain_name(name)):
            continue
        if (other := exact.get(name, loose.get(plain_name(name)))) is not None:
            meaning = f", which is the model's {own!r}" if own else ""
            return f"{name!r} is the label {other} to the model, and {label} to the loader{meaning}"
        if own and strict:
            return f"the label {label} is {own!r} to the model, and {name!r} to the loader"
    return None


def remedy(model: torch.nn.Module, loader: Loader[Any]) -> str:
    """How to number the loader's classes as the model does. It names source_ids only if `check_names` allows them."""
    if not isinstance(loader, DetectionLoader):
        return "convert the shards with --classes and a list of the model's classes in its order"
    names = model_names(model, source_ids=True)
    by_id = {each: name for each, name in zip(loader.class_ids, loader.classes, strict=True) if isinstance(each, int)}
    ids_may_fit = by_id and not loader.labels.source_ids and not _conflict(names, by_id, strict=True)
    if ids_may_fit and real_names(names) and real_names(by_id):
        return "the source's category ids are the model's labels, so pass labels=gs.Labels(source_ids=True)"
    unsure = "pass labels=gs.Labels(source_ids=True) if the model was trained on these very category ids. Otherwise "
    return (unsure if ids_may_fit else "") + (
        "list the model's classes in its order in labels=gs.Labels(classes=[...]), or, if it has others too, convert "
        "the shards with --classes and a COCO file that gives their names the model's labels as ids, and load those "
        "with source_ids=True"
    )


def check_names(model: torch.nn.Module, loader: Loader[Any]) -> None:
    source_ids = isinstance(loader, DetectionLoader) and loader.labels.source_ids
    strict = source_ids or loader.train  # a model that learnt other classes would be saved under its old names
    if conflict := _conflict(model_names(model, source_ids), loader_names(loader), strict):
        holder = "model.model" if yolo.is_wrapper(model) else "model"
        raise OptionError(
            f"{conflict}; {remedy(model, loader)}. If the model's labels do stand for the loader's classes, say so "
            f"with {holder}.names = {{label: name, ...}}"
        )
