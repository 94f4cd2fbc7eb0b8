"""The loader for object detectors."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
import torch

from gses_stream import limits, options
from gses_stream.augment import geometry, masks, planar
from gses_stream.augment.arrays import device_of
from gses_stream.augment.flip import Flip
from gses_stream.augment.gses import GSES
from gses_stream.dali.workers import for_each
from gses_stream.errors import OptionError
from gses_stream.kernels.cpu import CPU
from gses_stream.kernels.language import Array
from gses_stream.loaders import memory, poses
from gses_stream.loaders.annotations import annotations_in
from gses_stream.loaders.base import Loader
from gses_stream.loaders.detection_formats import FORMATS, Format, Objects
from gses_stream.loaders.job import Job, Sample
from gses_stream.plan import Step
from gses_stream.remote import Remote
from gses_stream.store.layout import has_area
from gses_stream.store.mixture import Mixture
from gses_stream.store.opening import Shards

_YOLO_STRIDE = 32


def _placements(
    sizes: list[tuple[int, int]], flips: list[bool], size: int | None, stacked: bool
) -> list[geometry.Placement]:
    if size:
        return [geometry.letterbox(*stored, size, flip) for stored, flip in zip(sizes, flips, strict=True)]
    tallest, widest = (max(sides) + -max(sides) % _YOLO_STRIDE for sides in zip(*sizes, strict=True))
    return [
        geometry.at_stored_size(*stored, (tallest, widest) if stacked else stored, flip)
        for stored, flip in zip(sizes, flips, strict=True)
    ]


class _DetectionJob(Job[Sample]):
    _pixels: torch.Tensor

    def __init__(
        self,
        data: Mixture,
        size: int | None,
        flip: Flip | None,
        form: Format,
        wanted: tuple[bool, list[int], Any],
        target: torch.device,
        step: Step,
    ) -> None:
        super().__init__(data, target, step)
        self._form = form
        numbers = [entry.sample for entry in step.entries]
        stored = data.rows(numbers)
        self._read_images(numbers)
        self._orientations = stored["orientation"].tolist()
        self._mutations = [entry.mutation for entry in step.entries]
        flips = [flip is not None and flip.draw(entry.key) for entry in step.entries]
        self._placements = _placements(stored[["height", "width"]].tolist(), flips, size, form.stacked)
        self.samples = [
            Sample.of(entry, *name, flipped)
            for entry, name, flipped in zip(step.entries, data.names(numbers), flips, strict=True)
        ]
        objects, owners = data.objects_of(numbers)
        boxes, growth = geometry.move_boxes(objects["box"], owners, self._placements)
        # A crowd's box is no object's, and detectors raise on a box without area.
        kept = has_area(boxes) & ~objects["crowd"]
        areas = (objects["area"] * growth).astype(np.float32)
        self._objects = Objects(boxes[kept], objects["label"][kept].astype(np.int64), areas[kept], owners[kept])
        self._wanted, self._numbers = wanted, numbers
        self._places = (np.arange(len(owners)) - owners.searchsorted(owners))[kept]
        self._members = data.read_members(numbers, "labels") if wanted[0] or wanted[1] else []
        self._extras: list[dict[str, Any]] = [{} for _ in numbers]

    def _label(self, place: int) -> None:
        with_masks, counts, orders = self._wanted
        height, width, tall, wide, top, left, *canvas, mirrored = self._placements[place]
        move = planar.Map(wide / width, 0, left, 0, tall / height, top)
        move = planar.Map(-1, 0, width).then(move) if mirrored else move
        own, listed = self._objects.owners == place, annotations_in(self._members[place])
        chosen = [listed[each] for each in self._places[own]]
        try:
            if with_masks:
                self._extras[place]["masks"] = out = np.zeros((len(chosen), *canvas), np.uint8)
                for plane, each in zip(out, chosen, strict=True):
                    visible = planar.corners(left, top, left + wide, top + tall)
                    window, values = masks.stencil(CPU, each.runs(height, width), height, move, visible)
                    plane[window.slices] = values
            if counts:
                self._extras[place]["keypoints"] = points = np.zeros((len(chosen), max(counts), 3), np.float32)
                for row, each, label in zip(points, chosen, self._objects.labels[own], strict=True):
                    row[: counts[label]] = each.points(counts[label])
                    row[:] = row[orders[label]] if mirrored else row
                points[..., :2] = move.move_points(points[..., :2]) * (points[..., 2:] > 0)
        except ValueError as error:
            raise self._data.fault(self._numbers[place], f"an annotation is unusable: {error}") from error

    def render(self, images: list[Array], threads: int) -> None:
        device = device_of(images[0])
        for_each(CPU, threads, self._label, range(len(self._members)))
        starts = [0, *itertools.accumulate(3 * each.canvas_height * each.canvas_width for each in self._placements)]
        self._pixels, canvases = memory.allocate(device, self._target, starts[-1], self._form.dtype)

        def render_sample(place: int) -> None:
            placement, mutation = self._placements[place], self._mutations[place]
            image = self._upright(images, place, self._orientations[place], *placement[:2])
            image = device.xp.ascontiguousarray(image)
            image = mutation.apply(device, image) if mutation else image
            geometry.place(device, image, placement, canvases[starts[place] : starts[place + 1]])

        # The slow samples go first, so that the threads finish together.
        for_each(
            device, threads, render_sample, sorted(range(len(images)), key=lambda place: self._mutations[place] is None)
        )

    def collate(self) -> Any:
        batch = self._form.collate(memory.hand_over(self._pixels), self._objects, self._placements, self.samples)
        for target, extras in zip(batch[1], self._extras, strict=True) if self._members else ():
            target |= {name: memory.send(values, self._target) for name, values in extras.items()}
        return batch


class DetectionLoader(Loader[Sample]):
    """Streams images and boxes from shards. One pass over it is one epoch.

    Args:
        shards: A folder or URL that `gses-stream convert` wrote; a list of them; or a dict with each one's repeats.
        batch_size: Samples per batch on this rank. An epoch's last batch may be shorter.
        size: The side of a square letterbox, or None to keep each image's size.
        augment: `GSES` and `Flip` operators. Nothing is augmented unless listed.
        train: Shuffle, and give every rank as many steps. False gives stored order, each sample once.
        seed: Decides the order and every draw. Give all ranks the same one.
        device: Defaults to this rank's GPU if there is one, else the CPU.
        rank: Defaults to that of `torch.distributed`, or of torchrun's variables.
        world_size: Defaults likewise.
        num_threads: Defaults to this rank's share of the cores, at most 16.
        remote: How shards at a URL are cached, shuffled and fetched.
        max_bad_samples: How many unreadable samples this rank replaces by others before it raises.
        format: "torchvision" yields `(images, targets)`; "yolo" yields Ultralytics' dict.
    """

    _OPERATORS = (GSES, Flip)
    _TASKS = ("detection", "images")

    def __init__(
        self,
        shards: Shards,
        *,
        batch_size: int,
        size: int | None = None,
        augment: Iterable[GSES | Flip] = (),
        train: bool = True,
        seed: int = 0,
        device: str | int | torch.device | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        num_threads: int | None = None,
        remote: Remote | None = None,
        max_bad_samples: int = 0,
        format: Literal["torchvision", "yolo"] = "torchvision",
        masks: bool = False,
        keypoints: bool = False,
    ) -> None:
        self.format = options.choice("format", format, FORMATS)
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
        self.masks, self.keypoints = options.flag("masks", masks), options.flag("keypoints", keypoints)
        if (masks or keypoints) and format != "torchvision":
            raise OptionError('masks and keypoints need format="torchvision"')
        counts = [len(each.get("keypoints") or ()) for each in self._data.classes] if keypoints else []
        if keypoints and not any(counts):
            raise OptionError(f"no class of {self._data.place} has keypoints")
        flips = keypoints and (flip := self._operator(Flip)) and flip.p
        self._wanted = masks, counts, poses.mirror_orders(self._data.classes, counts, None) if flips else None

    def _job_maker(self) -> Callable[[Step], _DetectionJob]:
        form = FORMATS[self.format]
        return functools.partial(
            _DetectionJob, self._data, self.size, self._operator(Flip), form, self._wanted, self.device
        )
