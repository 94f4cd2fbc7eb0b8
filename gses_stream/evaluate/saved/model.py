"""A saved model once it is loaded, with all that is needed to score it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch

from gses_stream.errors import DataError, GsesError
from gses_stream.evaluate.convention import Convention

Task = Literal["detection", "classification", "restoration"]
Options = dict[str, Any]  # a loader's


class Classes(NamedTuple):
    names: Mapping[int, str]  # by the model's labels, with made-up ones such as "LABEL_3" where it has none
    synsets: Sequence[str] = ()  # WordNet's ids of the same labels, if the classes are ImageNet's

    @classmethod
    def unnamed(cls, labels: range) -> "Classes":
        return cls({label: f"LABEL_{label}" for label in labels})


def is_imagenet(names: Mapping[int, str]) -> bool:
    """Whether these are ImageNet's 1,000 classes, in the usual order."""
    return len(names) == 1000 and names.get(0, "").startswith("tench") and names.get(1, "").startswith("goldfish")


class SavedModel(NamedTuple):
    network: torch.nn.Module
    task: Task
    options: Options  # the caller's, completed by the model's own preprocessing
    predict: Callable[[Any, Any], Any] | None  # a detector's and a classifier's answer is in the model's own labels
    classes: Classes = Classes({})
    convention: Convention = Convention()


@contextmanager
def reading(source: object, kind: str) -> Iterator[None]:
    """The libraries have no common class for what a damaged or foreign file makes them raise."""
    try:
        yield
    except GsesError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise DataError(f"{source} cannot be loaded as {kind}: {type(error).__name__}: {reason:.400}") from error
