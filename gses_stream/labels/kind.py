"""What a kind of label is, and the annotations in a sample's JSON member that it reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from gses_stream.columns import Integers
from gses_stream.kernels.launches import Launches
from gses_stream.labels.boxes import Objects
from gses_stream.render.layout import Layout, Painted
from gses_stream.render.scenes import Marks
from gses_stream.store.mixture import Mixture
from gses_stream.store.runs import Content

_Value = TypeVar("_Value")
Labelled = list[dict[str, NDArray[Any] | Painted]]  # for each batch, by name: a row for each object, or pixels


class Pieces(NamedTuple):
    """The parts of images that a job shows, and each one's sample and stored size."""

    marks: Marks
    data: Mixture
    samples: Integers
    height: Integers
    width: Integers


class LabelKind(ABC):
    @abstractmethod
    def add(self, launches: Launches, objects: Objects, pieces: Pieces, layout: Layout) -> tuple[Objects, Labelled]:
        """Read, move and collate the objects' labels. Only a loader's first kind may drop objects or reorder them."""


class Annotation(msgspec.Struct, gc=False):
    """A field is parsed only when it is wanted."""

    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    keypoints: msgspec.Raw = msgspec.Raw(b"null")


class _Member(msgspec.Struct, gc=False):
    annotations: list[Annotation]


_MEMBER = msgspec.json.Decoder(_Member)


def annotations_in(member: Content) -> list[Annotation]:
    return _MEMBER.decode(member.data).annotations


def annotated(objects: Objects, pieces: Pieces) -> Objects:
    samples = pieces.samples[objects.pieces].tolist()
    wanted = list(set(samples))
    listed = dict(zip(wanted, map(annotations_in, pieces.data.read_members(wanted, "labels")), strict=True))
    own = [listed[sample][place] for sample, place in zip(samples, objects.places.tolist(), strict=True)]
    return objects._replace(annotations=np.fromiter(own, object, len(own)))


def read_each(read: Callable[[Objects], _Value], objects: Objects, pieces: Pieces) -> list[_Value]:
    """Reads all at once. After a ValueError it reads by halves, which finds the object at fault."""
    try:
        return [read(objects)]
    except ValueError as error:
        if len(objects.places) == 1:
            sample, place = int(pieces.samples[objects.pieces[0]]), objects.places[0]
            raise pieces.data.fault(sample, f"its annotation {place} is unusable: {error}") from error
    halves = np.array_split(np.arange(len(objects.places)), 2)
    return [part for half in halves for part in read_each(read, objects.take(half), pieces)]
