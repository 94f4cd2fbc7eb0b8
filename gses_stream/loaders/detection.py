"""The loader for object detectors."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pycocotools.coco import COCO

from gses_stream import options
from gses_stream.columns import Integers
from gses_stream.errors import OptionError
from gses_stream.geometry.maps import Map
from gses_stream.kernels.launches import Launches
from gses_stream.labels.boxes import Objects, Passes, placed_objects
from gses_stream.labels.fields import ObjectFields, Wanted, settled, wanted_fields
from gses_stream.labels.keypoints import Keypoints, Poses, class_keypoints, find_poses
from gses_stream.labels.kind import LabelKind, Labelled, Pieces, annotated
from gses_stream.labels.masks import Masks
from gses_stream.labels.originals import Originals
from gses_stream.labels.pixel_mask import pixel_masks
from gses_stream.labels.refusals import Refusals
from gses_stream.labels.selection import Labels, Selection, checked_labels
from gses_stream.loaders import previewing
from gses_stream.loaders.base import Loader
from gses_stream.loaders.coco import Prediction, Translator
from gses_stream.loaders.formats import Batch, DetectionSample, Format, find_format
from gses_stream.loaders.sources import Sources
from gses_stream.loaders.spec import Draft, Rendered, Shown, Spec, Start
from gses_stream.ops.choosing import AspectGroups, BoxFilter
from gses_stream.ops.flips import Reorientation
from gses_stream.ops.operator import Operator
from gses_stream.ops.scaling import MultiScale, Resize
from gses_stream.plan.epochs import Entries, Plan
from gses_stream.plan.sampling import Sampling
from gses_stream.remote import Remote
from gses_stream.render.output import Output, Writer
from gses_stream.render.scenes import Scenes
from gses_stream.store.census import Census
from gses_stream.store.opening import Shards


@dataclass(frozen=True)
class DetectionSpec(Spec[DetectionSample]):
    stacks: ClassVar[bool] = False

    form: Format
    selection: Selection
    crowds: bool
    passes: Passes | None
    kinds: Sequence[LabelKind]

    @property
    def stride(self) -> int | None:
        return self.form.stride

    @property
    def may_crop(self) -> bool:
        whole = Reorientation | Resize | MultiScale
        return any(each.in_order and not isinstance(each, whole) for each in self.operators)

    def in_epoch(self, epoch: int) -> Self:
        if not any(isinstance(each, BoxFilter) and not each.acts_in(epoch) for each in self.operators):
            return self
        kinds = [dataclasses.replace(kind, passes=None) if isinstance(kind, Masks) else kind for kind in self.kinds]
        return dataclasses.replace(self, passes=None, kinds=kinds)

    def start(self, entries: Entries) -> Start:
        sources = Sources.of(entries.sample, self.data.rows(entries.sample), self._mutations(entries))
        return Start(Scenes.of(sources.height, sources.width), entries.key, sources)

    def finish(self, scenes: Scenes) -> Scenes:
        return scenes.letterboxed(*self.sides) if self.size else scenes

    def objects(self, samples: Integers) -> tuple[NDArray[np.float32], Integers, Integers]:
        objects, holders, places = self.selection.objects_of(samples, crowds=False)
        return objects["box"], holders, places

    def records(self, draft: Draft) -> list[DetectionSample]:
        entries, scenes, moves = draft.entries, draft.scenes, draft.own_moves()
        names, count = self.data.names(entries.sample), len(scenes.height)
        originals = Originals.of(self.data, entries.sample[:count])
        sizes = (zip(each.height.tolist(), each.width.tolist(), strict=True) for each in (originals.window, scenes))
        from_sources = originals.moves(np.reshape(moves, (2, 3, count))).reshape(6, count)
        maps: list[Map | None] = list(map(Map._make, from_sources.T.tolist()))
        if draft.carried:
            maps = [None if row in draft.carried.sizes else each for row, each in enumerate(maps)]
        own = entries.sample.tolist(), *sizes, maps, draft.partners(names)
        return list(map(DetectionSample, *self._common_fields(draft, moves, names), *own))

    def labels(self, launches: Launches, draft: Draft) -> Labelled:
        entries, scenes, shown, layout, items = draft.entries, draft.scenes, draft.shown, draft.layout, draft.shown.item
        objects = placed_objects(
            self.selection, self.crowds, self.passes, scenes, shown, entries.sample[items], draft.carried
        )
        labels: list[dict[str, Any]] = [{} for _ in layout.batches]
        if self.kinds:
            pieces = Pieces.of(shown, self.data, entries.sample[items], draft.carried)
            objects = annotated(objects, pieces) if any(kind.reads_shapes for kind in self.kinds) else objects
            for kind in self.kinds:
                objects, own = kind.add(launches, objects, pieces, layout)
                labels = [earlier | each for earlier, each in zip(labels, own, strict=True)]
        if self.form.pixel_mask:
            for batch, mask in zip(labels, pixel_masks(launches, scenes, layout), strict=True):
                batch["pixel_mask"] = mask
        for batch, rows, first in zip(labels, layout.parted(objects.owners), layout.bounds, strict=False):
            batch["objects"] = Objects._make([each[..., rows] for each in objects])._replace(
                owners=objects.owners[rows] - first
            )
        return labels

    def movable_labels(self, launches: Launches, draft: Draft) -> dict[str, Any]:
        poses = next((each.poses for each in self.kinds if isinstance(each, Keypoints)), None)
        kinds: list[LabelKind] = [Masks(None) for each in self.kinds if isinstance(each, Masks)]
        kinds += [Keypoints(poses, False)] if poses else []
        plain = dataclasses.replace(self, form=self.form._replace(pixel_mask=False), passes=None, kinds=kinds)
        return plain.labels(launches, draft)[0] | {"poses": poses}

    def collate(self, rendered: Rendered) -> Any:
        return self.form.collate(rendered)

    def shown(self, rendered: Rendered) -> Iterator[Shown]:
        overlap = any(isinstance(kind, Masks) and kind.overlap for kind in self.kinds)
        return previewing.detections(rendered, self.selection.categories, self.form.as_ultralytics, overlap)


class DetectionLoader(Loader[DetectionSample]):
    """Streams images and their objects from shards, for training or evaluating a detector.

    The arguments from `shards` to `fields` are common to all three loaders, and so are the methods and attributes of
    `Loader`. An argument that could have no effect together with the others is refused.

    Args:
        shards: The data: a folder or URL of converted shards, or a `gs.Dataset`. A list mixes several datasets. A dict
            also says how many times each one comes in an epoch, which may be a fraction.
        batch_size: The number of samples in a batch on this rank. An epoch's last batch may be shorter.
        size: The side or (height, width) of a letterbox, which is applied after `augment`. A side may be up to 8,192,
            and must be a multiple of 32 for the "yolo" format. None keeps each image's size.
        augment: A list of operators, such as `[gs.GSES(), gs.Flip()]` or one from `gs.recipes`. Nothing is augmented
            unless it is listed.
        train: True shuffles each epoch and gives all ranks the same number of steps. False is for evaluation: it yields
            each sample once, in the stored order.
        seed: Decides the order and every random draw. Give all ranks the same seed. None takes the seed of a loaded
            state or of a trainer, or else 0.
        drop_last: End a training epoch at its last whole batch. Evaluation refuses it.
        sampling: `gs.RepeatFactor(...)` or `gs.ClassBalanced()`, to show the images of rare classes more often.
        device: Where images are decoded and augmented, and where the batches arrive. The default is this rank's GPU if
            there is one, or else the CPU.
        rank: This process's rank. The default comes from `torch.distributed`, or else from torchrun's variables.
        world_size: The number of ranks, with its default from the same place. Pass 1 to give this process all the
            samples.
        num_threads: The number of CPU threads. The default is this rank's share of the node's cores, within any cgroup
            quota, and at most 16.
        remote: A `gs.Remote`, which sets how shards at a URL are cached, shuffled and fetched.
        max_bad_samples: How many unreadable samples this rank replaces by others before it raises.
        memory_cache_gb: How many gigabytes of decoded images this rank may keep on its device.
        fields: Extra fields of each image to yield: a list of names, or a dict from names to defaults or types.
        format: The form of a batch. "torchvision" is `(images, targets)`, and "yolo" is Ultralytics' dict. "detr" and
            "rt-detr" are Hugging Face's dict, with normalised images for "detr". A function is given a `gs.Batch`, and
            the loader yields what the function returns.
        masks: Also yield instance masks.
        keypoints: Also yield keypoints.
        annotations: Extra fields of each object to yield, given in the same way as `fields`.
        labels: A `gs.Labels`, which chooses the classes, objects and images to yield, and how classes are numbered.
        output: A `gs.Output`, which sets the images' type, normalisation and memory layout.
    """

    _OFFERS = "objects"
    _TASKS = ("detection", "images")
    _READ_ONLY = Loader._READ_ONLY | {"format", "masks", "keypoints", "annotations", "labels", "output"}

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
        format: Literal["torchvision", "yolo", "detr", "rt-detr"] | Callable[[Batch], Any] = "torchvision",
        masks: bool = False,
        keypoints: bool = False,
        annotations: Wanted = (),
        labels: Labels | None = None,
        output: Output | None = None,
    ) -> None:
        self.format, self.output, form = format, output, find_format(format)
        self._writer = Writer.of(output, form.dtype, form.normalize, form.blank)
        self.masks, self.keypoints = options.flag("masks", masks), options.flag("keypoints", keypoints)
        self.labels, wanted = checked_labels(labels), wanted_fields("annotations", annotations)
        self.labels.check_fit(yolo=form.as_ultralytics, masks=self.masks, keypoints=self.keypoints)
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
        if self.size and form.stride:
            self._check_stride(np.array(self.size), form.stride)
        if self.size and any(isinstance(part, MultiScale) for each in self.augment for part in each.parts()):
            raise OptionError(f"the letterbox of size={self.size} would undo MultiScale, so leave size out")
        _ = self._translator  # so that labels which do not fit are refused now
        self._selection.check_usable(self.max_bad_samples)
        if self.train and self._data.task == "detection":
            self._selection.check_not_empty()
        if wanted and self._data.task != "detection":
            raise OptionError(f"annotations= is for objects, and {self._data.place} has none; fields= is for images")
        objects_of = functools.partial(self._selection.objects_of, crowds=self.labels.keep_crowds)
        self._annotations = settled(wanted, self._data, self._plan.subset, objects_of)
        self.annotations = tuple(each.name for each in wanted)

    def _check_stride(self, size: Integers, stride: int) -> None:
        if (size % stride).any():
            around = size - size % stride, size + -size % stride
            nearest = " or ".join(str(options.short_size("size", each.tolist())) for each in around if each.all())
            raise OptionError(
                f"format={self.format!r} needs a size that is a multiple of {stride}, such as {nearest}, "
                f"not {self.size}"
            )

    @functools.cached_property
    def _form(self) -> Format:
        return find_format(self.format)

    @property
    def categories(self) -> list[dict[str, Any]]:
        """The record of each class that `labels` keeps, in the order of the labels."""
        return self._selection.categories

    @functools.cached_property
    def _poses(self) -> Poses | None:
        mirrors = any(part.mirrors for each in self.augment for part in each.parts())
        counts = self._refusals.keypoint_counts if self._refusals else None
        return (
            None if counts is None else find_poses(self._data, self.categories, mirrors, self.labels.flip_idx, counts)
        )

    @functools.cached_property
    def _refusals(self) -> Refusals | None:
        if not (self.masks or self.keypoints):
            return None
        census = Census(self._data)
        return Refusals(self._data, census, self.masks, class_keypoints(self._data, census) if self.keypoints else None)

    @functools.cached_property
    def _translator(self) -> Translator:
        return Translator(self._data, self._selection, self._poses, self._plan, self._form.stride)

    @functools.cached_property
    def _selection(self) -> Selection:
        return Selection(self._data, self.labels, self._form.first_label, self._refusals)

    def _classes_held(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        selects = self.sampling or self.labels.settings().keys() - {"Labels.keep_empty"}
        return self._selection.classes_held() if selects else super()._classes_held()

    def _adapt_plan(self, plan: Plan) -> Plan:
        grouping = self._operator(AspectGroups)
        groups = grouping.groups(self._data, self.drop_last) if grouping else None
        return dataclasses.replace(plan, subset=self._selection.subset(), groups=groups)

    def _own_settings(self) -> dict[str, Any]:
        order = {"drop_last": True} if self.drop_last and self._plan.groups else {}
        return order | self.labels.settings()

    def _spec(self) -> DetectionSpec:
        form, labels, box_filter = self._form, self.labels, self._operator(BoxFilter)
        passes, kinds = box_filter.passes if box_filter else None, list[LabelKind]()
        if self.masks:
            kinds.append(
                Masks(passes, labels.mask_ratio, labels.overlap_masks) if form.as_ultralytics else Masks(passes)
            )
        if self._poses:
            kinds.append(Keypoints(self._poses, form.as_ultralytics))
        if self._annotations:
            kinds.append(ObjectFields(self._annotations))
        shared = self._data, self.augment, self.size, self._writer
        return DetectionSpec(*shared, form, self._selection, labels.keep_crowds, passes, kinds)

    def stop_mixing(self, epoch: int | None = None) -> None:
        """Ends `Mosaic` and `MixUp` at an epoch, in place of their own `until_epoch`. The state records the change.

        Args:
            epoch: The first epoch without mixing. The default is the current epoch.
        """
        epoch = self.epoch if epoch is None else options.whole("epoch", epoch, 0, 2**63)
        if epoch != self._mixing_stops:
            self.close()
            self._mixing_stops, self._feed = epoch, None

    def state_dict(self) -> dict[str, Any]:
        """Saves the position as `Loader.state_dict` does, together with any epoch given to `stop_mixing`."""
        return super().state_dict() | ({} if self._mixing_stops is None else {"mixing_stops": self._mixing_stops})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues as `Loader.load_state_dict` does. An earlier call of `stop_mixing` overrules the state's."""
        stops = state.get("mixing_stops") if isinstance(state, Mapping) else None
        stops = None if stops is None else options.whole("the state's mixing_stops", stops, 0, 2**63)
        super().load_state_dict(state)
        if self._mixing_stops is None and stops is not None:
            self.stop_mixing(stops)

    def to_coco(
        self, predictions: Sequence[Prediction], samples: Sequence[DetectionSample] | None = None
    ) -> list[dict[str, Any]]:
        """Turns a batch's predictions into COCO results.

        Args:
            predictions: One item for each sample. An item is an [N, 6] array of box, score and label, or a dict with
                `boxes` and `labels`, and optionally `scores`, `masks` and `keypoints`. Boxes are xyxy in the yielded
                image's pixels, and labels are numbered as this loader numbers them.
            samples: The batch's `last_samples`, if another batch has been yielded since.

        Returns:
            A dict for each detection, in the source image's pixels and with the source's ids.
        """
        if self._plan.weights:
            raise OptionError("sampling= and fractions of repeats would change a score; use a loader with train=False")
        return self._translator.results(predictions, self.last_samples if samples is None else samples)

    def ground_truth(self) -> COCO:
        """Gives the labels on which to score the results of `to_coco`.

        Returns:
            A pycocotools `COCO` with the images of all ranks, crowd regions included.
        """
        return self._translator.ground_truth()
