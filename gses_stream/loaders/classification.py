"""The loader for image classifiers."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gses_stream import keys, options
from gses_stream.columns import Integers
from gses_stream.errors import OptionError
from gses_stream.frames import Window
from gses_stream.kernels.launches import Launches
from gses_stream.labels.fields import Wanted
from gses_stream.labels.kind import Labelled
from gses_stream.labels.selection import Labels, Selection, checked_labels
from gses_stream.loaders import previewing
from gses_stream.loaders.base import Loader
from gses_stream.loaders.sources import Sources
from gses_stream.loaders.spec import Draft, Rendered, Sample, Shown, Spec, Start
from gses_stream.ops.operator import Operator
from gses_stream.plan.epochs import Entries, Plan
from gses_stream.plan.sampling import Sampling
from gses_stream.remote import Remote
from gses_stream.render.filters import INTERPOLATIONS
from gses_stream.render.output import Output, Writer
from gses_stream.render.regions import Colour
from gses_stream.render.scenes import Scenes, fitting
from gses_stream.store.opening import Shards

UNLABELLED = -1
_WIDEST = 4 / 3
_TRIES = 10
_CROP_AREA, _CENTRE_SHARE = (0.08, 1.0), 0.875
_CENTRE_MODES = "crop", "squash", "border"
# A state names these only if they differ, since those of earlier releases lack them.
_LATER_DEFAULTS = {"interpolation": "bilinear", "centre_mode": "crop", "label_smoothing": 0.0}


def _centred(tall: Any, wide: Any, height: Integers, width: Integers) -> Integers:
    """As torchvision's `CenterCrop` places a window, which may be the larger."""
    margins = np.array([height - tall, width - wide]) / 2
    return np.asarray(np.where(margins < 0, np.ceil(margins), np.rint(margins)), np.int64)


def random_windows(
    key: keys.Keys, areas: tuple[float, float], height: Integers, width: Integers, shape: float = 1
) -> Window:
    """By the rules of torchvision's `RandomResizedCrop`, with ratios of width to height around `shape`."""
    sides, rows = np.array([height, width]), np.arange(len(key))
    sizes = np.clip(np.rint(sides[::-1] * _WIDEST * [[1 / shape], [shape]]), 1, sides).astype(np.int64)
    corners, key = _centred(sizes[0], sizes[1], height, width), keys.derive(key, keys.Use.RESIZED_CROP)
    last_keys, is_drawn = key.copy(), np.zeros(len(key), bool)
    for attempt in range(_TRIES):
        key = keys.derive(key, attempt)
        area = height[rows] * width[rows] * (areas[0] + (areas[1] - areas[0]) * (key >> 32) / 2**32)
        ratio = shape * _WIDEST ** ((key & 0xFFFFFFFF) / 2**31 - 1)
        drawn = np.rint(np.sqrt([area / ratio, area * ratio]))
        fits = ((drawn > 0) & (drawn <= sides[:, rows])).all(axis=0)
        sizes[:, rows[fits]], last_keys[rows[fits]], is_drawn[rows[fits]] = drawn[:, fits], key[fits], True
        if not len(rows := rows[~fits]):
            break
        key = key[~fits]
    down = keys.derive(last_keys)
    anywhere = keys.below(np.array([down, keys.derive(down)]), sides - sizes + 1)
    return Window(*np.where(is_drawn, anywhere, corners), *sizes)


@dataclass(frozen=True)
class ClassificationSpec(Spec[Sample]):
    areas: tuple[float, float] | None  # of a random crop; None takes the centre
    centre_share: float
    selection: Selection
    centre_mode: str
    interpolation: str
    smoothing: float | None  # None for labels that are numbers

    @property
    def shares_whole_images(self) -> bool:
        return super().shares_whole_images and not self.size  # a partner keeps its entry's crop

    def _centre_crops(self, scenes: Scenes) -> Scenes:
        """torchvision's `Resize` and `CenterCrop`, and timm's other ways."""
        down, across = (round(side / self.centre_share) for side in self.sides)
        fill: Colour | None = (0, 0, 0) if self.centre_share > 1 else None
        if self.centre_mode == "border":
            tall, wide = fitting(scenes.height, scenes.width, (down, across))
            fill = options.colour([round(255 * each) for each in self.writer.mean])
        elif self.centre_mode == "squash":
            tall, wide = np.array([[down], [across]]).repeat(len(scenes.height), axis=1)
        else:
            sides = np.array([scenes.height, scenes.width])
            tall, wide = down * across * sides // np.minimum(scenes.height * across, scenes.width * down)
        top, left = _centred(*self.sides, tall, wide)
        return scenes.resized(tall, wide, True, self.interpolation).cropped(Window(top, left, *self.sides), fill)

    def start(self, entries: Entries) -> Start:
        sources = Sources.of(entries.sample, self.data.rows(entries.sample), self._mutations(entries))
        if self.size and self.areas:
            crop = random_windows(entries.key, self.areas, sources.height, sources.width, self.sides[1] / self.sides[0])
            scenes = Scenes.of(crop.height, crop.width).resized(*self.sides, True, self.interpolation)
            return Start(scenes, entries.key, sources._replace(crop=crop))
        scenes = Scenes.of(sources.height, sources.width)
        return Start(self._centre_crops(scenes) if self.size else scenes, entries.key, sources)

    def records(self, draft: Draft) -> list[Sample]:
        return list(map(Sample, *self._common_fields(draft, draft.own_moves(), self.data.names(draft.entries.sample))))

    def labels(self, launches: Launches, draft: Draft) -> Labelled:
        (objects, owners), labels = (
            self.data.objects_of(draft.entries.sample),
            np.full(len(draft.entries.sample), UNLABELLED),
        )
        labels[owners] = self.selection.places[objects["label"]]
        yielded = labels if self.smoothing is None else self._softened(labels, draft, self.smoothing)
        return [{"labels": yielded[rows]} for rows in draft.layout.batches]

    def _softened(self, labels: Integers, draft: Draft, smoothing: float) -> NDArray[np.float32]:
        """An image without a class adds nothing to its sample's."""
        pieces, count, classes = draft.scenes.pieces, len(draft.scenes.height), len(self.selection.categories)
        shares = draft.shares[pieces.item] * (labels[pieces.item] != UNLABELLED)
        soft = np.empty((count, classes), np.float32)
        soft[:] = np.bincount(pieces.owner, shares, count)[:, None] * smoothing / classes
        np.add.at(soft, (pieces.owner, labels[pieces.item]), (1 - smoothing) * shares)
        return soft

    def collate(self, rendered: Rendered) -> Any:
        return rendered.with_fields(rendered.stacked(), rendered.whole(rendered.labels["labels"]))

    def shown(self, rendered: Rendered) -> Iterator[Shown]:
        return previewing.classified(rendered, self.selection.categories)


class ClassificationLoader(Loader[Sample]):
    """Streams images and their classes from shards, for training or evaluating a classifier.

    A batch is `(images, labels)`: float32 BCHW images in [0, 1], and int64 labels from 0. An image without a class has
    the label -1. With `MixUp`, `CutMix` or `label_smoothing`, the labels are float32 probabilities of the shape [B,
    classes].

    The arguments that are not listed here are described under `DetectionLoader`, and the methods under `Loader`.

    Args:
        size: The side or (height, width) of an antialiased resized crop, which is applied before `augment`. The crop is
            random in training and central in evaluation. None keeps the stored size.
        crop_area: The range of a random crop's share of the image's area. The default is (0.08, 1). It needs `size`
            and `train=True`.
        centre_share: The centre crop's share of the image's shorter side. The default is 0.875. Above 1, the image is
            padded with black. It needs `size` and `train=False`.
        centre_mode: How the image is fitted to the centre crop. "crop" cuts off what does not fit. "squash" first
            stretches the image to the crop's shape. "border" pads the image with the colour of `output`'s mean, or with
            black if there is no normalisation. It needs `size` and `train=False`.
        interpolation: The resized crop's filter, "bilinear" or "bicubic". It needs `size`.
        label_smoothing: The share of each label that is spread evenly over all classes. It needs `train=True`.
        labels: A `gs.Labels` with `rename`, which merges classes, or with `classes`, which keeps only the images of
            those classes.
    """

    _OFFERS = "classes"
    _TASKS = ("classification", "images")
    _READ_ONLY = Loader._READ_ONLY | {"crop_area", "centre_share", "labels", "output", *_LATER_DEFAULTS}

    def __init__(
        self,
        shards: Shards,
        *,
        batch_size: int,
        size: int | tuple[int, int] | None = None,
        augment: Iterable[Operator] = (),
        train: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
        sampling: Sampling | None = None,
        device: str | int | torch.device | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        num_threads: int | None = None,
        remote: Remote | None = None,
        max_bad_samples: int = 0,
        memory_cache_gb: float = 0,
        fields: Wanted = (),
        crop_area: tuple[float, float] | float = _CROP_AREA,
        centre_share: float = _CENTRE_SHARE,
        centre_mode: str = "crop",
        interpolation: str = "bilinear",
        label_smoothing: float = 0.0,
        labels: Labels | None = None,
        output: Output | None = None,
    ) -> None:
        self.crop_area = options.span("crop_area", crop_area, 1e-6, 1)
        self.centre_share = options.number("centre_share", centre_share, 0.01, 1.5)
        self.centre_mode = options.choice("centre_mode", centre_mode, _CENTRE_MODES)
        self.interpolation = options.choice("interpolation", interpolation, INTERPOLATIONS)
        self.label_smoothing = options.number("label_smoothing", label_smoothing, 0, 1)
        self.labels = checked_labels(labels)
        self.labels.check_fits_whole_images()
        super().__init__(
            shards,
            batch_size=batch_size,
            size=size,
            augment=augment,
            train=train,
            seed=seed,
            drop_last=drop_last,
            sampling=sampling,
            device=device,
            rank=rank,
            world_size=world_size,
            num_threads=num_threads,
            remote=remote,
            max_bad_samples=max_bad_samples,
            memory_cache_gb=memory_cache_gb,
            fields=fields,
        )
        if self.crop_area != _CROP_AREA and not (size and train):
            raise OptionError("crop_area is for random crops, which need a size and train=True")
        if self.centre_share != _CENTRE_SHARE and not (size and not train):
            raise OptionError("centre_share is for centre crops, which need a size and train=False")
        if self.centre_mode != "crop" and not (size and not train):
            raise OptionError("centre_mode is for centre crops, which need a size and train=False")
        if self.interpolation != "bilinear" and not size:
            raise OptionError("interpolation is for resized crops, which need a size; gs.Resize takes its own")
        if self.label_smoothing and not train:
            raise OptionError("label_smoothing needs train=True")
        if self._has_soft_labels and not self.categories:
            raise OptionError(f"MixUp, CutMix and label_smoothing need classes, and {self._data.place} has none")
        self.output, self._writer = output, Writer.of(output, "float32", False, None)
        self._check_stackable()

    @property
    def _has_soft_labels(self) -> bool:
        return self.label_smoothing > 0 or any(each.images > 1 for each in self.augment)

    @functools.cached_property
    def _selection(self) -> Selection:
        return Selection(self._data, dataclasses.replace(self.labels, keep_empty=not self.labels.classes), 0)

    @property
    def categories(self) -> list[dict[str, Any]]:
        """The record of each class that `labels` keeps, in the order of the labels."""
        return self._selection.categories

    def _classes_held(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return self._selection.classes_held()

    def _adapt_plan(self, plan: Plan) -> Plan:
        return dataclasses.replace(plan, subset=self._selection.subset())

    def _own_settings(self) -> dict[str, Any]:
        crop = {"crop_area": self.crop_area} if self.train else {"centre_share": self.centre_share}
        later = {name: getattr(self, name) for name, each in _LATER_DEFAULTS.items() if getattr(self, name) != each}
        return (crop if self.size else {}) | later | self.labels.settings()

    def _spec(self) -> ClassificationSpec:
        areas = self.crop_area if self.train else None
        shared = self._data, self.augment, self.size, self._writer, areas, self.centre_share, self._selection
        smoothing = self.label_smoothing if self._has_soft_labels else None
        return ClassificationSpec(*shared, self.centre_mode, self.interpolation, smoothing)
