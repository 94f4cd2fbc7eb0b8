"""One batch on its way through a loader, and the record of each of its samples."""

from abc import ABC, abstractmethod
from typing import Any, Generic, Self, TypeVar

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from gses_stream.errors import DataError
from gses_stream.frames import UPRIGHT, Orientation
from gses_stream.kernels.language import Array
from gses_stream.plan import Entry, Step
from gses_stream.records import Id
from gses_stream.store.reader import Dataset


class Sample(msgspec.Struct, frozen=True, gc=False):
    """Where one sample of a batch came from, and what was done to it."""

    source: str
    image_id: Id
    distortion: str | None
    severity: int | None
    flipped: bool
    padding: bool  # a repeat, added so that every rank has a full share of the last step

    @classmethod
    def of(cls, entry: Entry, image_id: Id, source: str, flipped: bool) -> Self:
        distortion, severity = (entry.mutation.distortion, entry.mutation.severity) if entry.mutation else (None, None)
        return cls(source, image_id, distortion, severity, flipped, entry.padding)


AnySample = TypeVar("AnySample", bound=Sample)


class Job(ABC, Generic[AnySample]):
    """Making one reads the images, draws the geometry and moves the labels. Only the pixels are left."""

    encoded: list[NDArray[np.uint8]]
    samples: list[AnySample]

    def __init__(self, dataset: Dataset, target: torch.device, step: Step) -> None:
        self._dataset, self._target = dataset, target
        self.following = step.following

    @abstractmethod
    def render(self, images: list[Array], threads: int) -> None: ...

    @abstractmethod
    def collate(self) -> Any: ...

    def describe(self) -> str:
        return f"these images in {self._dataset.folder}: {', '.join(repr(sample.source) for sample in self.samples)}"

    def _upright(self, image: Array, exif: int, height: int, width: int, place: int) -> Array:
        """A view of a decoded image. Kernels trust its size, so that is checked here."""
        image = image if exif == UPRIGHT else Orientation.of_exif(exif).view(image)
        if image.shape != (height, width, 3):
            source = self.samples[place].source
            raise DataError(f"{source!r} in {self._dataset.folder} decodes to {image.shape}, not to its indexed size")
        return image
