"""The loader for object detectors."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from pycocotools.coco import COCO

from gses_stream import limits, options
from gses_stream.augment.boxes import BoxFilter
from gses_stream.augment.colour import HSVJitter, PhotometricDistort
from gses_stream.augment.composing import Composable, OneOf, SceneOperator, may_mirror
from gses_stream.augment.cropping import FixedCrop, IoUCrop, PadCrop, RandomCrop, ZoomOut
from gses_stream.augment.flip import Flip, QuarterTurn, VerticalFlip
from gses_stream.augment.gses import GSES
from gses_stream.augment.mixing import MixUp, Mosaic
from gses_stream.augment.mutator import Mutator
from gses_stream.augment.output import Output, Writer
from gses_stream.augment.scaling import Affine, Resize, ScaleJitter
from gses_stream.errors import OptionError
from gses_stream.loaders.base import Loader
from gses_stream.loaders.detection_coco import Prediction, Translator
from gses_stream.loaders.detection_formats import Batch, find_format
from gses_stream.loaders.detection_job import DetectionJob, Setup
from gses_stream.loaders.detection_objects import Labelling
from gses_stream.loaders.detection_samples import DetectionSample
from gses_stream.loaders.grouping import AspectGroups
from gses_stream.loaders.partners import Partners
from gses_stream.loaders.poses import find_poses
from gses_stream.loaders.selection import Labels, Selection
from gses_stream.loaders.staging import Recipe
from gses_stream.plan.epochs import Plan, Step
from gses_stream.remote import Remote
from gses_stream.store.opening import Shards

Operator = Mutator | Composable | BoxFilter | AspectGroups
_GEOMETRIC = (Resize, ScaleJitter, Affine, FixedCrop, RandomCrop, PadCrop, ZoomOut, IoUCrop)


class DetectionLoader(Loader[DetectionSample]):
    """Streams images and their objects from shards. One pass over it is one epoch.

    Args:
        shards: A folder or URL that `gses-stream convert` wrote; a list of them; or a dict with each one's repeats.
        batch_size: Samples per batch on this rank. An epoch's last batch may be shorter.
        size: The side of a square letterbox, which comes after `augment`. None keeps each image's size.
        augment: Operators, such as a list from `gs.recipes`. GSES runs first. Nothing is augmented unless listed.
        train: Shuffle, and give every rank as many steps. False gives stored order, each sample once.
        seed: Decides the order and every draw. Give all ranks the same one.
        device: Defaults to this rank's GPU if there is one, else the CPU.
        rank: Defaults to that of `torch.distributed`, or of torchrun's variables.
        world_size: Defaults likewise.
        num_threads: Defaults to this rank's share of the cores, at most 16.
        remote: How shards at a URL are cached, shuffled and fetched.
        max_bad_samples: How many unreadable samples this rank replaces by others before it raises.
        format: "torchvision" yields `(images, targets)`; "yolo" Ultralytics' dict; "detr" and "rt-detr" Hugging
            Face's, the first normalised. A function is given a `gs.Batch`, and the loader yields what it returns.
        masks: Also yield instance masks.
        keypoints: Also yield keypoints.
        labels: Which classes, objects and images to yield, and how to number the classes.
        output: The images' type, normalisation and memory layout.
    """

    _REPEATABLE = (*_GEOMETRIC, HSVJitter, PhotometricDistort, OneOf)
    _OPERATORS = (GSES, Flip, VerticalFlip, QuarterTurn, *_REPEATABLE, Mosaic, MixUp, BoxFilter, AspectGroups)
    _TASKS = ("detection", "images")

    def __init__(
        self,
        shards: Shards,
        *,
        batch_size: int,
        size: int | None = None,
        augment: Iterable[Operator] = (),
        train: bool = True,
        seed: int = 0,
        device: str | int | torch.device | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        num_threads: int | None = None,
        remote: Remote | None = None,
        max_bad_samples: int = 0,
        format: Literal["torchvision", "yolo", "detr", "rt-detr"] | Callable[[Batch], Any] = "torchvision",
        masks: bool = False,
        keypoints: bool = False,
        labels: Labels | None = None,
        output: Output | None = None,
    ) -> None:
        self.format, form = format, find_format(format)
        self._form = form._replace(stride=1) if size and form.stride else form
        self._writer = Writer.of(output, form.dtype, form.normalize, form.blank)
        self.masks, self.keypoints = options.flag("masks", masks), options.flag("keypoints", keypoints)
        self.labels = Labels() if labels is None else labels
        if not isinstance(self.labels, Labels):
            raise OptionError(f"labels must be a gs.Labels(...), not {labels!r}")
        if self.labels.keep_crowds and format == "yolo":
            raise OptionError('the "yolo" format cannot mark crowd regions, so they would be taken for objects')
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
        self.categories = categories = self._selection.categories
        self.classes, self.class_ids = [each["name"] for each in categories], [each["id"] for each in categories]
        mirrors = any(map(may_mirror, self.augment))
        poses = find_poses(self._data, categories, mirrors, self.labels.flip_idx) if keypoints else None
        self._labelling = Labelling(self._selection, self.labels.keep_crowds, self._operator(BoxFilter), masks, poses)
        self._translator = Translator(self._data, self._labelling, self._share.plan, self._form.stride)
        self._mixing_stops: int | None = None

    @functools.cached_property
    def _selection(self) -> Selection:
        return Selection(self._data, self.labels, self._form.first_label)

    def _classes_held(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return self._selection.classes_held() if self.labels.classes else super()._classes_held()

    def _adapt_plan(self, plan: Plan) -> Plan:
        grouping = self._operator(AspectGroups)
        groups = grouping.groups(self._data) if grouping and self.train else None
        return dataclasses.replace(plan, subset=self._selection.subset(), groups=groups)

    def _own_settings(self) -> dict[str, Any]:
        settings = {
            f"Labels.{name}": getattr(self.labels, name)
            for name in ("classes", "keep_empty")
            if getattr(self.labels, name) != getattr(Labels, name)
        }
        steps = [repr(operator) for operator in self.augment if isinstance(operator, Composable)]
        is_plain = all(isinstance(operator, Mutator | Flip) for operator in self.augment)
        return settings if is_plain else settings | {"recipe": steps}

    def _images_and_bits(self) -> tuple[int, int]:
        return math.prod(each.images for each in self.augment if isinstance(each, SceneOperator)), 8

    def _job_maker(self) -> Callable[[Step], DetectionJob]:
        partners = Partners(self._share.plan) if self._images_and_bits()[0] > 1 else None
        operators = [operator for operator in self.augment if isinstance(operator, Composable)]
        recipe = Recipe(operators, self.size, partners, self._mixing_stops)
        setup = Setup(recipe, self._labelling, self.labels, self._form, self._writer)
        return functools.partial(DetectionJob, self._data, setup, self.device)

    def stop_mixing(self, epoch: int | None = None) -> None:
        """Leave out `Mosaic` and `MixUp` from this epoch on, by default the current one, whatever they say."""
        epoch = self.epoch if epoch is None else options.whole("epoch", epoch, 0, 2**63)
        if epoch != self._mixing_stops:
            self.close()
            self._mixing_stops, self._feed = epoch, None

    def state_dict(self) -> dict[str, Any]:
        """The whole job's position, as plain JSON values. It counts delivered samples, never prefetched ones."""
        return super().state_dict() | ({} if self._mixing_stops is None else {"mixing_stops": self._mixing_stops})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state, with any number of ranks and any batch size. This loader's `stop_mixing` stands."""
        super().load_state_dict(state)
        if self._mixing_stops is None and state.get("mixing_stops") is not None:
            self.stop_mixing(state["mixing_stops"])

    def to_coco(
        self, predictions: Sequence[Prediction], samples: Sequence[DetectionSample] | None = None
    ) -> list[dict[str, Any]]:
        """COCO results, in the stored images' pixels and with the source's ids.

        Args:
            predictions: For each sample a dict with `boxes` (xyxy, in the yielded image's pixels), `labels` (as this
                loader numbers them) and perhaps `scores`, `masks` and `keypoints`; or rows of box, score and label.
            samples: The batch's `last_samples`, if another batch has been yielded since.
        """
        return self._translator.results(predictions, self.last_samples if samples is None else samples)

    def ground_truth(self) -> COCO:
        """The labels of all ranks' images as a pycocotools `COCO`, crowd regions included, to score `to_coco` on."""
        return self._translator.ground_truth()
