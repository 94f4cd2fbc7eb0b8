"""One classification batch. Its images may be tiny, so it draws and writes for many samples at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from gses_stream.augment.arrays import device_of
from gses_stream.augment.cropping import PadCrop
from gses_stream.augment.flip import Flip, Reorientation, drawn_orientations
from gses_stream.augment.output import Writer
from gses_stream.augment.resize import Resizing, resize
from gses_stream.dali.workers import Task, weight_of
from gses_stream.kernels.language import Array
from gses_stream.loaders import memory
from gses_stream.loaders.job import Job, Sample
from gses_stream.plan.epochs import Step
from gses_stream.store.mixture import Mixture

UNLABELLED = -1
_PIXELS_A_LAUNCH = 2**18


class Recipe(NamedTuple):
    crop: Callable[[int, int, int], Resizing] | None  # from a key, a height and a width
    flip: Flip | None
    reorientations: list[Reorientation]
    pad_crop: PadCrop | None
    writer: Writer


class ClassificationJob(Job[Sample]):
    _pixels: torch.Tensor

    def __init__(self, data: Mixture, recipe: Recipe, target: torch.device, step: Step) -> None:
        super().__init__(data, target, step)
        crop, flip, reorientations, pad_crop, self._writer = recipe
        entries, numbers, count = step.entries, [entry.sample for entry in step.entries], len(step.entries)
        self._read_images(numbers)
        rows, sample_keys = data.rows(numbers), np.array([entry.key for entry in entries], np.uint64)
        self._stored = rows[["orientation", "height", "width"]].tolist()
        self._mutations = [entry.mutation for entry in entries]
        self._orientations = drawn_orientations(reorientations, sample_keys)
        self._shifts = np.stack(pad_crop.shift(sample_keys), axis=1) if pad_crop else np.zeros((count, 2), int)
        self._resizings = [crop(each.key, *own[1:]) for each, own in zip(entries, self._stored, strict=True) if crop]
        self._shape = self._orientations[0].size(*(self._resizings[0].kept[2:] if crop else self._stored[0][1:]))
        self.size = 3 * int(rows["height"].astype(int) @ rows["width"]) + 12 * count * self._shape[0] * self._shape[1]
        flips = flip.draw(sample_keys).tolist() if flip else [False] * count
        cells = [(each.distortion, each.severity) if each else (None, None) for each in self._mutations]
        self.samples = [
            Sample(source, image_id, cell[0], cell[1], flipped, entry.padding)
            for entry, cell, (image_id, source), flipped in zip(entries, cells, data.names(numbers), flips, strict=True)
        ]
        objects, owners = data.objects_of(numbers)
        self._labels = np.full(count, UNLABELLED)
        self._labels[owners] = objects["label"]

    def stages(self, images: list[Array], threads: int) -> list[list[Task]]:
        device, area, writer = device_of(images[0]), self._shape[0] * self._shape[1], self._writer
        self._pixels, out = self._allocate(device, len(images) * 3 * area, writer.stored_as)
        pictures = [self._upright(images, place, *stored) for place, stored in enumerate(self._stored)]
        at_once, resizings = max(_PIXELS_A_LAUNCH // area, 1), self._resizings

        def develop(place: int) -> None:
            image = device.xp.ascontiguousarray(pictures[place])
            if mutation := self._mutations[place]:
                image = mutation.apply(device, image)
            pictures[place] = resize(device, image, resizings[place]) if resizings else image

        def write(first: int) -> None:
            run, canvases = slice(first, first + at_once), out[3 * area * first : 3 * area * (first + at_once)]
            writer.write_all(
                device, canvases, pictures[run], bool(resizings), self._orientations[run], self._shifts[run]
            )

        developing = [
            Task(weight_of(height, width, mutation), develop, place)
            for place, (mutation, (_, height, width)) in enumerate(zip(self._mutations, self._stored, strict=True))
            if mutation or resizings
        ]
        return [developing, [Task(at_once * area, write, first) for first in range(0, len(images), at_once)]]

    def collate(self) -> Any:
        images = memory.as_images(memory.hand_over(self._pixels), (len(self.samples), 3, *self._shape), self._writer)
        return images, memory.send(self._labels, self._target)
