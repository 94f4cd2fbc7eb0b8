"""One batch of pairs: what to read and draw for it, and how its pixels are made."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from gses_stream import keys
from gses_stream.augment import crops, degradation
from gses_stream.augment.arrays import device_of
from gses_stream.augment.copy_blend import PatchOperator
from gses_stream.augment.distort import Distort
from gses_stream.augment.flip import Flip, Reorientation, drawn_orientations
from gses_stream.augment.mutator import Change
from gses_stream.augment.patches import Blend, Patch
from gses_stream.dali.workers import Task, weight_of
from gses_stream.frames import Orientation, Window
from gses_stream.kernels.language import Array
from gses_stream.loaders import memory
from gses_stream.loaders.job import Job, Sample
from gses_stream.plan.epochs import Entry, Step
from gses_stream.store.mixture import Mixture


class PairSample(Sample, frozen=True, gc=False):
    clean_source: str
    window: Window  # of the clean image, before any mirroring or turn
    orientation: Orientation
    degradation: tuple[str, int] | None  # what made the degraded image from a clean one
    patches: tuple[Patch, ...]  # in the yielded input
    onto_clean: bool


class Recipe(NamedTuple):
    side: int | None  # of a crop, in the degraded image's pixels
    random: bool
    degrading: Distort | None
    flip: Flip | None
    reorientations: list[Reorientation]
    patch_operators: list[PatchOperator]


Format = Callable[[torch.Tensor, torch.Tensor, list[PairSample]], Any]
FORMATS: dict[str, Format] = {
    "tuple": lambda degraded, clean, _: (degraded, clean),
    "basicsr": lambda degraded, clean, samples: {
        "lq": degraded,
        "gt": clean,
        "lq_path": [sample.source for sample in samples],
        "gt_path": [sample.clean_source for sample in samples],
    },
}


class _Read(NamedTuple):
    """A part of a stored image that is decoded as one."""

    sample: int
    side: int
    window: Window


class _Input(NamedTuple):
    """A part of a degraded image, with its distortions. Crops that have it in common share the work."""

    read: _Read
    window: Window
    steps: tuple[Change, ...]


class _Crop(NamedTuple):
    place: int
    window: Window
    clean_read: _Read
    clean_window: Window
    orientation: Orientation
    blends: list[Blend]  # drawn before the orientation is applied


class RestorationJob(Job[PairSample]):
    _inputs: torch.Tensor
    _cleans: torch.Tensor

    def __init__(self, data: Mixture, recipe: Recipe, form: Format, target: torch.device, step: Step) -> None:
        super().__init__(data, target, step)
        self._recipe, self._form, self._scale = recipe, form, data.scale
        self._crops: dict[_Input, list[_Crop]] = {}
        self._reads: dict[_Read, tuple[int, int]] = {}  # each one's place in `encoded`, and its EXIF orientation
        numbers = [entry.sample for entry in step.entries]
        self._stored = [data.rows(numbers, side) for side in range(data.side_count)]
        self._names = [data.names(numbers, side) for side in range(data.side_count)]
        self._sizes = [rows[["height", "width", "orientation"]].tolist() for rows in self._stored]
        whole = [(0, 0, height, width, 0, 0) for height, width, _ in self._sizes[0]]
        aligned = self._stored[1]["aligned"].tolist() if len(self._stored) > 1 else whole
        crop_keys = [keys.derive(entry.key, entry.crop) for entry in step.entries]
        orientations = drawn_orientations(recipe.reorientations, np.array(crop_keys, np.uint64))
        drawn = zip(step.entries, crop_keys, orientations, aligned, strict=True)
        self.samples = [self._draw(place, *each) for place, each in enumerate(drawn)]
        samples, sides, *windows = np.array([(*read[:2], *read.window) for read in self._reads]).T
        self.encoded = data.read_windows(samples, sides, Window(*windows))
        self.origins = [read[:2] for read in self._reads]
        self.size = 3 * sum(read.window.height * read.window.width for read in self._reads)
        self.size += 12 * len(self.samples) * self._shape[0] * self._shape[1] * (1 + self._scale**2)

    def _plan_read(self, place: int, sample: int, side: int, window: Window) -> _Read:
        height, width, orientation = self._sizes[side][place]
        covering = self._data.covering([sample], Window(*np.array([window]).T), height, width)
        read = _Read(sample, side, Window(*np.concatenate(covering).tolist()))
        self._reads.setdefault(read, (len(self._reads), orientation))
        return read

    def _steps(self, entry: Entry) -> tuple[Change, ...]:
        mutations = (entry.mutation,) if entry.mutation else ()
        if not self._recipe.degrading:
            return mutations
        return self._recipe.degrading.draw(keys.derive(entry.key, keys.Use.DEGRADATION, entry.crop)), *mutations

    def _draw(
        self, place: int, entry: Entry, key: int, orientation: Orientation, aligned: tuple[int, ...]
    ) -> PairSample:
        recipe, scale = self._recipe, self._scale
        top, left, height, width, clean_top, clean_left = aligned
        shared = Window(0, 0, height, width)
        if recipe.side:
            shared = crops.draw_window(key if recipe.random else None, recipe.side, height, width)
            height = width = recipe.side
        window = Window(top + shared.top, left + shared.left, shared.height, shared.width)
        clean_window = Window(
            clean_top + scale * shared.top,
            clean_left + scale * shared.left,
            scale * shared.height,
            scale * shared.width,
        )
        blends = [blend for operator in recipe.patch_operators if (blend := operator.draw(key, height, width))]
        self._shape = orientation.size(height, width)  # the same for all of a batch

        steps = self._steps(entry)
        needed = degradation.context(steps, window, *self._sizes[0][place][:2])
        read = self._plan_read(place, entry.sample, 0, needed)
        clean_read = read if recipe.degrading else self._plan_read(place, entry.sample, 1, clean_window)
        crop = _Crop(place, window, clean_read, clean_window, orientation, blends)
        self._crops.setdefault(_Input(read, needed, steps), []).append(crop)
        image_id, source = self._names[0][place]
        return PairSample(
            source,
            image_id,
            distortion=steps[-1].distortion if steps else None,
            severity=steps[-1].severity if steps else None,
            flipped=recipe.flip is not None and recipe.flip.draw(key),
            padding=entry.padding,
            clean_source=self._names[-1][place][1],
            window=clean_window,
            orientation=orientation,
            degradation=(steps[0].distortion, steps[0].severity) if recipe.degrading else None,
            patches=tuple(
                Patch(orientation.move(each, height, width), beta) for blend in blends for each, beta in blend.patches
            ),
            onto_clean=any(blend.onto_clean for blend in blends),
        )

    def stages(self, images: list[Array], threads: int) -> list[list[Task]]:
        device, scale, count = device_of(images[0]), self._scale, len(self.samples)
        length = 3 * self._shape[0] * self._shape[1]
        self._inputs, inputs = self._allocate(device, count * length, np.float32)
        self._cleans, cleans = self._allocate(device, count * length * scale**2, np.float32)
        work = list(self._crops.items())

        def upright(read: _Read) -> Array:
            return self._upright(images, *self._reads[read], read.window.height, read.window.width)

        def render_crops(number: int) -> None:
            (read, needed, steps), group = work[number]
            part = upright(read)[needed.within(read.window).slices]
            part = degradation.distort(device, part, needed, steps) if steps else part
            for place, window, clean_read, clean_window, orientation, blends in group:
                height, width = orientation.size(*self._shape)
                degraded = crops.cut(device, part, window.within(needed), height, width)
                inner = clean_window.within(clean_read.window)
                clean = crops.cut(device, upright(clean_read), inner, scale * height, scale * width)
                for blend in blends:
                    degraded = blend.apply(device, degraded, clean)
                crops.paint(device, degraded, orientation, inputs[place * length : (place + 1) * length])
                crops.paint(device, clean, orientation, cleans[place * clean.size : (place + 1) * clean.size])

        weights = [
            weight_of(needed.height, needed.width, *steps) + len(group) * length for (_, needed, steps), group in work
        ]
        return [[Task(weight, render_crops, number) for number, weight in enumerate(weights)]]

    def collate(self) -> Any:
        count, (height, width) = len(self.samples), self._shape
        inputs = memory.hand_over(self._inputs).view(count, 3, height, width)
        cleans = memory.hand_over(self._cleans).view(count, 3, height * self._scale, width * self._scale)
        return self._form(inputs, cleans, self.samples)
