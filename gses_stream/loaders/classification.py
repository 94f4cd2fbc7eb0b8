"""The loader for image classifiers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from gses_stream import limits, options
from gses_stream.augment import resized_crop
from gses_stream.augment.arrays import device_of
from gses_stream.augment.composing import colour
from gses_stream.augment.cropping import PadCrop
from gses_stream.augment.flip import Flip, QuarterTurn, Reorientation, VerticalFlip, drawn_orientation
from gses_stream.augment.gses import GSES
from gses_stream.augment.mutator import Mutator
from gses_stream.augment.output import Output, Writer
from gses_stream.augment.resize import Resizing, resize
from gses_stream.dali.workers import for_each
from gses_stream.kernels.language import Array
from gses_stream.loaders import memory
from gses_stream.loaders.base import Loader
from gses_stream.loaders.job import Job, Sample
from gses_stream.loaders.stacking import check_stackable
from gses_stream.plan import Step
from gses_stream.remote import Remote
from gses_stream.store.mixture import Mixture
from gses_stream.store.opening import Shards

UNLABELLED = -1


class _Recipe(NamedTuple):
    crop: Callable[[int, int, int], Resizing] | None  # from a key, a height and a width
    flip: Flip | None
    reorientations: list[Reorientation]
    pad_crop: PadCrop | None
    writer: Writer


class _ClassificationJob(Job[Sample]):
    _pixels: torch.Tensor

    def __init__(self, data: Mixture, recipe: _Recipe, target: torch.device, step: Step) -> None:
        super().__init__(data, target, step)
        entries, numbers = step.entries, [entry.sample for entry in step.entries]
        self._read_images(numbers)
        self._stored = data.rows(numbers)[["orientation", "height", "width"]].tolist()
        self._mutations = [entry.mutation for entry in entries]
        self._orientations = [drawn_orientation(recipe.reorientations, entry.key) for entry in entries]
        self._resizings = [
            recipe.crop and recipe.crop(entry.key, height, width)
            for entry, (_, height, width) in zip(entries, self._stored, strict=True)
        ]
        self._corners = [recipe.pad_crop.shift(entry.key) if recipe.pad_crop else (0, 0) for entry in entries]
        self._writer = recipe.writer
        first = self._resizings[0]
        self._shape = self._orientations[0].size(*(first.kept[2:] if first else self._stored[0][1:]))
        self.samples = [
            Sample.of(entry, *name, recipe.flip is not None and recipe.flip.draw(entry.key))
            for entry, name in zip(entries, data.names(numbers), strict=True)
        ]
        objects, owners = data.objects_of(numbers)
        self._labels = np.full(len(numbers), UNLABELLED)
        self._labels[owners] = objects["label"]

    def render(self, images: list[Array], threads: int) -> None:
        device, length = device_of(images[0]), 3 * self._shape[0] * self._shape[1]
        self._pixels, canvases = memory.allocate(device, self._target, len(images) * length, self._writer.stored_as)

        def render_sample(place: int) -> None:
            image = device.xp.ascontiguousarray(self._upright(images, place, *self._stored[place]))
            if mutation := self._mutations[place]:
                image = mutation.apply(device, image)
            if resizing := self._resizings[place]:
                image = resize(device, image, resizing)
            canvas, orientation = canvases[place * length : (place + 1) * length], self._orientations[place]
            self._writer.write(device, canvas, self._shape, image, bool(resizing), orientation, self._corners[place])

        slow_first = sorted(range(len(images)), key=lambda place: self._mutations[place] is None)
        for_each(device, threads, render_sample, slow_first)

    def collate(self) -> Any:
        images = memory.as_images(memory.hand_over(self._pixels), (len(self.samples), 3, *self._shape), self._writer)
        return images, memory.send(self._labels, self._target)


class ClassificationLoader(Loader[Sample]):
    """Streams float32 BCHW images in [0, 1], and int64 labels from 0. One pass over it is one epoch.

    Args:
        size: The side of a resized crop, random in training and central in evaluation. None keeps the stored size.
        augment: `GSES`, `Flip`, `VerticalFlip`, `QuarterTurn` and `PadCrop` operators.
        crop_area: In training, the range of a crop's share of the image's area.
        centre_share: In evaluation, the crop's share of the image's shorter side.
        output: The images' type, normalisation and memory layout.

    The other arguments are those of `DetectionLoader`. Plain images have the label -1.
    """

    _OPERATORS = (GSES, Flip, VerticalFlip, QuarterTurn, PadCrop)
    _TASKS = ("classification", "images")

    def __init__(
        self,
        shards: Shards,
        *,
        batch_size: int,
        size: int | None = None,
        augment: Iterable[Mutator | Reorientation | PadCrop] = (),
        train: bool = True,
        seed: int = 0,
        device: str | int | torch.device | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        num_threads: int | None = None,
        remote: Remote | None = None,
        max_bad_samples: int = 0,
        crop_area: tuple[float, float] | float = (0.08, 1.0),
        centre_share: float = 0.875,
        output: Output | None = None,
    ) -> None:
        self.crop_area = options.span("crop_area", crop_area, 1e-6, 1)
        self.centre_share = options.number("centre_share", centre_share, 0.01, 1)
        super().__init__(
            shards,
            batch_size=batch_size,
            size=None if size is None else options.whole("size", size, 1, limits.MAX_LETTERBOX),
            augment=augment,
            train=train,
            seed=seed,
            device=device,
            rank=rank,
            world_size=world_size,
            num_threads=num_threads,
            remote=remote,
            max_bad_samples=max_bad_samples,
        )
        pad_crop = self._operator(PadCrop)
        self._writer = Writer.of(output, "float32", False, colour(pad_crop.fill) if pad_crop else None)
        if not self.size and self.batch_size > 1:
            check_stackable(self._data, self._operator(QuarterTurn))

    def _own_settings(self) -> dict[str, Any]:
        crop = {"crop_area": self.crop_area} if self.train else {"centre_share": self.centre_share}
        return {"augment": [type(operator).__name__ for operator in self.augment]} | (crop if self.size else {})

    def _job_maker(self) -> Callable[[Step], _ClassificationJob]:
        size, areas, share, train = self.size or 0, self.crop_area, self.centre_share, self.train

        def crop(key: int, height: int, width: int) -> Resizing:
            if train:
                return resized_crop.random_crop(key, areas, size, height, width)
            return resized_crop.centre_crop(share, size, height, width)

        reorientations = [each for each in self.augment if isinstance(each, Reorientation)]
        recipe = _Recipe(
            crop if size else None, self._operator(Flip), reorientations, self._operator(PadCrop), self._writer
        )
        return functools.partial(_ClassificationJob, self._data, recipe, self.device)
