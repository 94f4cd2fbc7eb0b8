"""One detection batch, from its entries to its tensors."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from gses_stream.augment import geometry, painting
from gses_stream.augment.arrays import device_of
from gses_stream.augment.masks import Stencil
from gses_stream.augment.output import Writer
from gses_stream.augment.scene import GREY, Piece, Scene, Source
from gses_stream.dali.workers import Task, run_tasks, weight_of
from gses_stream.kernels.cpu import CPU
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array
from gses_stream.loaders import memory
from gses_stream.loaders.detection_formats import Format, Rendered
from gses_stream.loaders.detection_objects import Labeller, Labelling
from gses_stream.loaders.detection_samples import DetectionSample, canvas_sizes
from gses_stream.loaders.job import Job
from gses_stream.loaders.partners import Picture, Version
from gses_stream.loaders.selection import Labels
from gses_stream.loaders.staging import Recipe, Stage
from gses_stream.loaders.yolo_masks import yolo_masks
from gses_stream.plan.epochs import Entry, Step
from gses_stream.store.mixture import Mixture
from gses_stream.store.records import Id


class Setup(NamedTuple):
    recipe: Recipe
    labelling: Labelling
    labels: Labels
    form: Format
    writer: Writer


class DetectionJob(Job[DetectionSample]):
    _pixels: torch.Tensor

    def __init__(self, data: Mixture, setup: Setup, target: torch.device, step: Step) -> None:
        super().__init__(data, target, step)
        self._setup = setup
        stage = Stage(data, setup.labelling.selection, setup.recipe, step)
        self._scenes, self._entries, self._orientations = stage.scenes, stage.entries, stage.orientations
        self._canvases = canvas_sizes([scene[:2] for scene in self._scenes], setup.form.stride)
        names, pieces = data.names([entry.sample for entry in self._entries]), [each.pieces for each in self._scenes]
        self.samples = [_record(*parts, names) for parts in zip(step.entries, self._scenes, pieces, strict=True)]
        shown = [(owner, piece) for owner, own in enumerate(pieces) for piece in own if piece.outline]
        shown = shown or [(0, pieces[0][0])]
        numbers = [self._entries[piece.source.number].sample for _, piece in shown]
        self._labeller = Labeller(data, setup.labelling, [each for _, each in shown], numbers, [at for at, _ in shown])
        self._rows: list[list[int]] = [[] for _ in self._scenes]  # of the objects that each sample keeps
        self._masks: list[Any] = [None] * len(self._scenes)
        self._read(step, [piece.source for _, piece in shown])
        area = sum(height * width for height, width in self._canvases)
        planes = 3 * np.dtype(setup.writer.stored_as).itemsize
        planes += len(self._labeller.objects.boxes) // len(self._scenes) if setup.labelling.masks else 0
        self.size = planes * area + 3 * sum(height * width for _, height, width in self._decoded)

    def _version(self, source: Source) -> Version:
        entry = self._entries[source.number]
        return entry.sample, entry.mutation

    def _read(self, step: Step, sources: list[Source]) -> None:
        self._pictures: dict[Version, Picture] = {}
        is_mixed = len(self._entries) > len(self._scenes)
        if partners := self._setup.recipe.partners if is_mixed else None:
            shelf, missing = partners.shelf(step), []
            for source in sources:
                if (version := self._version(source)) not in self._pictures:
                    fresh = Picture(self._entries[source.number].position, 3 * source.height * source.width)
                    self._pictures[version] = shelf.get(version, fresh)
                    missing += [] if version in shelf else [source]
            sources = missing or sources[:1]  # DALI refuses an empty batch
        self._decoded = {source: place for place, source in enumerate(sources)}
        self._read_images([self._entries[source.number].sample for source in sources])
        if partners:
            partners.shelve(step, self._pictures)

    def _develop(self, device: Device, images: list[Array], source: Source, is_kept: bool) -> Array:
        image = self._upright(images, self._decoded[source], self._orientations[source.number], *source[1:])
        mutation = self._entries[source.number].mutation
        # A picture outlives this call, and DALI's image does not.
        image = image.copy() if is_kept and not mutation else device.xp.ascontiguousarray(image)
        return mutation.apply(device, image) if mutation else image

    def _weight(self, source: Source) -> int:
        return weight_of(source.height, source.width, self._entries[source.number].mutation)

    def stages(self, images: list[Array], threads: int) -> list[list[Task]]:
        device, sources = device_of(images[0]), list(self._decoded)
        pictures, self._pictures = self._pictures, {}  # a finished job must not hold them
        starts = [0, *itertools.accumulate(3 * height * width for height, width in self._canvases)]
        self._pixels, values = self._allocate(device, starts[-1], self._setup.writer.stored_as)

        def fill_picture(place: int) -> None:
            picture = pictures[self._version(sources[place])]
            if picture.pixels is None:
                picture.pixels = self._develop(device, images, sources[place], is_kept=True)

        def picture_of(source: Source) -> Array:
            if pictures:
                return pictures[self._version(source)].pixels
            return self._develop(device, images, source, is_kept=False)

        def render_sample(place: int) -> None:
            self._paint(device, place, picture_of, values[starts[place] : starts[place + 1]])
            if self._labeller.has_shapes:
                self._store_masks(device, place, stencils[place] if device.is_gpu else self._label(place))

        def label(place: int) -> None:
            stencils[place] = self._label(place)

        stencils: dict[int, list[Stencil]] = {}
        weights = [height * width for height, width in self._canvases]
        if self._labeller.has_shapes and device.is_gpu:  # the host's work, which one thread would hold up
            run_tasks(CPU, threads, [Task(weight, label, place) for place, weight in enumerate(weights)])
        filling = [Task(self._weight(each), fill_picture, place) for place, each in enumerate(sources) if pictures]
        if not pictures:
            for source in sources:
                weights[source.number] += self._weight(source)
        return [filling, [Task(weight, render_sample, place) for place, weight in enumerate(weights)]]

    def _paint(self, device: Device, place: int, pictures: painting.Pictures, out: Array) -> None:
        scene, canvas, writer = self._scenes[place], self._canvases[place], self._setup.writer
        is_padded = canvas != scene[:2]
        if scene.placement and writer.is_plain and (not is_padded or writer.blank == GREY):
            placement = geometry.Placement(*scene.placement[:6], *canvas, scene.placement.mirrored)
            geometry.place(device, pictures(Source(place, *placement[:2])), placement, out)
        elif writer.is_plain and writer.dtype == "uint8" and not is_padded:
            painting.paint(device, scene, pictures, out.reshape(3, *canvas))
        else:
            writer.write(device, out, canvas, painting.paint(device, scene, pictures))

    def _label(self, place: int) -> list[Stencil]:
        rows, stencils = self._labeller.shapes(place)
        if self._setup.labelling.masks and self._setup.form.small_masks:
            labels, wanted = self._labeller.objects.labels[rows], self._setup.labels
            order, self._masks[place] = yolo_masks(
                stencils, labels, self._canvases[place], wanted.mask_ratio, wanted.overlap_masks
            )
            rows = [rows[each] for each in order]
        self._rows[place] = rows
        return stencils

    def _store_masks(self, device: Device, place: int, stencils: list[Stencil]) -> None:
        if self._setup.labelling.masks and not self._setup.form.small_masks:
            self._masks[place], masks = memory.zeros(device, self._target, (len(stencils), *self._canvases[place]))
            for number, (window, values) in enumerate(stencils):
                masks[number][window.slices] = device.xp.asarray(values)

    def collate(self) -> Any:
        objects, masks, (_, labelling, _, form, writer) = self._labeller.objects, None, self._setup
        if self._labeller.has_shapes:
            objects = objects.take(np.fromiter(itertools.chain(*self._rows), np.intp))
        if labelling.masks:
            masks = self._masks if form.small_masks else [memory.hand_over(each) for each in self._masks]
        return form.collate(
            Rendered(memory.hand_over(self._pixels), self._canvases, writer, objects, masks, self.samples, self.spares)
        )


def _record(entry: Entry, scene: Scene, pieces: list[Piece], names: list[tuple[Id, str]]) -> DetectionSample:
    own, move, mutation = pieces[0].source, pieces[0].move, entry.mutation
    image_id, source = names[own.number]
    partners = tuple([names[piece.source.number][1] for piece in pieces[1:] if piece.outline]) if pieces[1:] else ()
    distortion, severity = (mutation.distortion, mutation.severity) if mutation else (None, None)
    what = source, image_id, distortion, severity, move.growth < 0, entry.padding
    return DetectionSample(*what, entry.sample, own[1:], scene[:2], move, partners)
