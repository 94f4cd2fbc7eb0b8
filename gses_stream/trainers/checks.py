"""Refuses loaders that a trainer would accept, and then train or score wrongly on."""

from typing import Any

from gses_stream.errors import OptionError
from gses_stream.loaders.base import Loader
from gses_stream.loaders.detection import DetectionLoader
from gses_stream.loaders.formats import find_format


def check_role(loader: object, *, train: bool, kind: type = DetectionLoader) -> None:
    role = "training" if train else "validation"
    if not isinstance(loader, Loader) or not isinstance(loader, kind):
        raise OptionError(f"{role} needs a {kind.__name__} of gses_stream's, not a {type(loader).__name__}")
    if loader.train != train:
        raise OptionError(f"the {role} loader must have train={train}")


def check_format(loader: DetectionLoader, wanted: str) -> None:
    if loader.format != wanted:
        raise OptionError(f'this model takes format="{wanted}", and the loader has format={loader.format!r}')


def check_rank(loader: Loader[Any], rank: int, world_size: int) -> None:
    if (loader.rank, loader.world_size) != (rank, world_size):
        raise OptionError(
            f"the loader is rank {loader.rank} of {loader.world_size} and the trainer is rank {rank} of {world_size}, "
            "so samples would be lost or repeated; make the loader once the trainer's processes are running, "
            "without rank= and world_size="
        )


def check_every_rank_has_samples(loader: Loader[Any]) -> None:
    """All ranks raise. A trainer would fail on the idle ones alone, and leave the others waiting."""
    if loader.samples_per_epoch < loader.world_size and not loader.train:
        raise OptionError(f"{loader.samples_per_epoch} validation samples are too few for {loader.world_size} ranks")


def class_names(loader: DetectionLoader) -> dict[int, str]:
    """By the labels that the loader yields."""
    if loader.labels.source_ids:
        return dict(zip(map(int, loader.class_ids), loader.classes, strict=True))
    return dict(enumerate(loader.classes, find_format(loader.format).first_label))


def check_same_classes(train: Loader[Any], val: Loader[Any]) -> None:
    taught, scored = (
        class_names(each) if isinstance(each, DetectionLoader) else dict(enumerate(each.classes))
        for each in (train, val)
    )
    for label, name in scored.items():
        if taught.get(label) != name:
            raise OptionError(
                f"the label {label} is {taught.get(label)!r} in training and {name!r} in validation; number the "
                "classes alike, for detection with labels=gs.Labels(classes=[...]) on both loaders"
            )


def check_class_count(loader: DetectionLoader, count: int | None, option: str) -> None:
    """`count` is how many labels the model has from 0 on, if that is known."""
    if count is None:
        return
    needed = max(class_names(loader), default=0) + 1
    # Spare outputs are harmless in training. In a score they fail, or stand for other classes than the loader's.
    if count < needed or (count > needed and not loader.train and not loader.labels.source_ids):
        hint = (
            ". If it predicts the source's ids, as models pretrained on COCO do, give the loaders "
            "labels=gs.Labels(source_ids=True); otherwise the validation shards must list all of its classes"
        )
        raise OptionError(
            f"the {'training' if loader.train else 'validation'} loader's labels reach {needed - 1}, "
            f"so the model needs {option}={needed}, not {count}{hint if count > needed else ''}"
        )
