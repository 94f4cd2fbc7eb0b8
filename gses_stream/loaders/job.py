"""One batch on its way through a loader, and the record of each of its samples."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from gses_stream.dali.workers import Task
from gses_stream.frames import UPRIGHT, Orientation
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array
from gses_stream.loaders import memory
from gses_stream.plan.epochs import Step
from gses_stream.store.mixture import Mixture
from gses_stream.store.records import Id


class Sample(msgspec.Struct, frozen=True, gc=False):
    """Where one sample of a batch came from, and what was done to it."""

    source: str
    image_id: Id
    distortion: str | None
    severity: int | None
    flipped: bool
    padding: bool  # a repeat: it fills a rank's share of the last step, or stands in for a bad sample


AnySample = TypeVar("AnySample", bound=Sample)


class Job(ABC, Generic[AnySample]):
    """Making one reads the images, draws the geometry and moves the labels. Only the pixels are left."""

    samples: list[AnySample]
    size: int
    spares: memory.Spares

    def __init__(self, data: Mixture, target: torch.device, step: Step) -> None:
        self._data, self._target = data, target
        self.following = step.following
        self.encoded: list[NDArray[np.uint8]] = []
        self.origins: list[tuple[int, int]] = []  # the sample and the side of each encoded image

    @abstractmethod
    def stages(self, images: list[Array], threads: int) -> list[list[Task]]: ...

    @abstractmethod
    def collate(self) -> Any: ...

    def _allocate(self, device: Device, count: int, dtype: type) -> tuple[torch.Tensor, Array]:
        """A flat tensor, and the same memory as the device's kind of array."""
        return memory.on_gpu(device, self._target, count, dtype) if device.is_gpu else self.spares.take(count, dtype)

    def _read_images(self, numbers: list[int]) -> None:
        self.encoded += self._data.read_members(numbers)
        self.origins += [(number, 0) for number in numbers]

    def _upright(self, images: list[Array], place: int, exif: int, height: int, width: int) -> Array:
        """A view of a decoded image. Kernels trust its size, so that is checked here."""
        image = images[place] if exif == UPRIGHT else Orientation.of_exif(exif).view(images[place])
        if image.shape != (height, width, 3):
            number, side = self.origins[place]
            raise self._data.fault(number, f"it decodes to {image.shape}, not to its indexed size", side)
        return image
