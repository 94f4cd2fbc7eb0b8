"""Matches the shards' classes to a saved model's by name, and renumbers that model's answers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from gses_stream.errors import OptionError, some_of
from gses_stream.evaluate.numbering import Names, plain_name, real_names
from gses_stream.evaluate.saved.model import Classes, SavedModel
from gses_stream.labels.selection import Selection, checked_labels
from gses_stream.loaders.formats import find_format
from gses_stream.store.class_maps import name_of
from gses_stream.store.mixture import Mixture

_NONE, _SHOWN = -1, 5
_REMEDY = (
    "Give a class the model's name with labels=gs.Labels(rename=...), or score only the others with "
    "labels=gs.Labels(classes=...)"
)


def _by_name(pairs: Iterable[tuple[int, str]]) -> dict[str, set[int]]:
    labels = defaultdict(set)
    for label, name in pairs:
        labels[name].add(label)
    return labels


def _finder(classes: Classes) -> Callable[[str], set[int]]:
    """The closest spelling wins. ImageNet's names are lists of synonyms, such as "tench, Tinca tinca"."""
    named = classes.names.items()
    exact = _by_name([*named, *enumerate(classes.synsets)])
    loose = _by_name((label, plain_name(name)) for label, name in named)
    synonyms = _by_name((label, plain_name(each)) for label, name in named for each in name.split(","))
    return lambda name: exact.get(name) or loose.get(plain_name(name)) or synonyms.get(plain_name(name), set())


def matched(classes: Classes, wanted: Names, is_used: Callable[[int], bool]) -> dict[int, int]:
    """The loader's label for each of the model's that has one. A class that no image has needs no match."""
    find, own = _finder(classes), classes.names
    found = {label: find(name) for label, name in wanted.items()}
    is_as_long, is_found = len(own) == len(wanted), all(found.values())
    is_unnamed = not real_names(dict(own)) and all(name.endswith(str(label)) for label, name in own.items())
    if is_unnamed and not is_found:
        if not is_as_long:
            raise OptionError(
                f"the model has {len(own)} classes without names, and the shards have {len(wanted)}. Save the model "
                "with its classes' names, or list them in the model's order with labels=gs.Labels(classes=...)"
            )
        return dict(zip(sorted(own), wanted, strict=True))
    are_its_names = [*wanted.values()] == [own[label] for label in sorted(own)]  # even if two classes share one
    are_its_labels = [*wanted.values()] == [*map(str, sorted(own))] and not is_found  # "10" may be the label 2
    if are_its_names or are_its_labels:
        return dict(zip(sorted(own), wanted, strict=True))
    unclear = [label for label, labels in found.items() if len(labels) != 1 and is_used(label)]
    if lacking := [wanted[label] for label in unclear if not found[label]]:
        first_names = ", ".join(repr(name.partition(",")[0]) for name in [*own.values()][:_SHOWN])
        raise OptionError(
            f"the model has no class named {some_of(lacking)}; it has {len(own)}, such as {first_names}. {_REMEDY}"
        )
    if unclear:
        meanings = [f"{label}: {own[label]}" for label in sorted(found[unclear[0]])]
        raise OptionError(f"{wanted[unclear[0]]!r} may be any of the model's classes {some_of(meanings)}. {_REMEDY}")
    matches: dict[int, int] = {}
    for label, theirs in ((label, *labels) for label, labels in found.items() if len(labels) == 1):
        if (first := matches.setdefault(theirs, label)) != label:
            raise OptionError(
                f"{wanted[first]!r} and {wanted[label]!r} are both the model's {own[theirs]!r}. {_REMEDY}"
            )
    return matches


def _renumbered(prediction: Any, table: torch.Tensor) -> dict[str, torch.Tensor]:
    """Without the detections of classes that the shards lack."""
    if not isinstance(prediction, Mapping):
        prediction = {"boxes": prediction[:, :4], "scores": prediction[:, 4], "labels": prediction[:, 5]}
    labels = table[prediction["labels"].long()]
    kept = (labels != _NONE).nonzero()[:, 0]
    return {"boxes": prediction["boxes"][kept], "scores": prediction["scores"][kept], "labels": labels[kept]}


def in_loaders_labels(saved: SavedModel, data: Mixture) -> Callable[[Any, Any], Any]:
    """A classifier chooses among the shards' classes only, as is usual for subsets of ImageNet."""
    predict = saved.predict
    assert predict
    first = find_format(saved.options["format"]).first_label if saved.task == "detection" else 0
    selection = Selection(data, checked_labels(saved.options.get("labels")), first)
    wanted = dict(zip(selection.yielded.tolist(), map(name_of, selection.categories), strict=True))
    held = (selection.places[np.unique(labels)] for labels, _ in selection.classes_held())
    used = {label for places in held for label in selection.yielded[places].tolist()}
    matches = matched(saved.classes, wanted, used.__contains__)
    theirs, ours = torch.tensor([[*matches], [*matches.values()]], dtype=torch.long, device=saved.options["device"])
    if saved.task == "detection":
        table = theirs.new_full((max(saved.classes.names) + 1,), _NONE).index_put((theirs,), ours)
        return lambda model, batch: [_renumbered(each, table) for each in predict(model, batch)]

    def classify(model: Any, batch: Any) -> torch.Tensor:
        logits: torch.Tensor = predict(model, batch)
        return logits.new_full((len(logits), len(wanted)), -torch.inf).index_copy(1, ours, logits[:, theirs])

    return classify
