"""Which objects and images a loader yields, and how it numbers their classes."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gses_stream import options
from gses_stream.errors import DataError, OptionError, SampleError, some_of
from gses_stream.labels.refusals import Refusals
from gses_stream.store.annotations import annotations_of, is_difficult
from gses_stream.store.class_maps import class_name, name_of, with_pose
from gses_stream.store.layout import has_area
from gses_stream.store.mixture import Mixture
from gses_stream.store.reader import Rows
from gses_stream.store.records import Id
from gses_stream.store.runs import Numbers

_READ_AT_ONCE = 1024
_PROBED_AT_ONCE = 16


def _listed(name: str, values: Any) -> tuple[Any, ...]:
    if isinstance(values, Mapping):
        raise OptionError(
            f"{name} must be a list, not a dict, whose values would be ignored. List them in the order that you want"
        )
    ordered = isinstance(values, Iterable) and not isinstance(values, str | bytes | set | frozenset)
    if not (listed := tuple(values) if ordered else ()):
        raise OptionError(f"{name} must be a list with at least one value, not {values!r}")
    return listed


def _name_or_id(value: object) -> Id:
    return value if isinstance(value, str) else options.whole("a class", value, -(2**63))


@dataclass(frozen=True, kw_only=True)
class Labels:
    """Chooses which classes, objects and images a loader yields. Pass it as the loader's `labels`.

    `DetectionLoader` takes every option. `ClassificationLoader` takes `classes` and `rename`.

    Args:
        classes: The classes to keep, each given by its name or by its category id in the source. They are numbered in
            this order, which `loader.classes`, `class_ids` and `categories` also follow. The default is all classes.
        rename: A dict from a class's name or id to its new name. Classes that end up with the same name are merged.
            `classes` uses the new names.
        source_ids: Yield the source's category ids as the labels, in every format. torchvision's and DETR's COCO
            weights expect this.
        keep_crowds: Also yield crowd regions, marked by `iscrowd`. Leave it off for a trainer that ignores that mark.
            The "yolo" format has no such mark, and refuses this option.
        keep_difficult: Yield the objects that are marked `difficult`, as in Pascal VOC.
        keep_empty: Yield images that have no object of the kept classes. Crowd regions do not count as objects here.
        skip_unusable: Leave out objects whose mask or keypoints are unusable, instead of raising an error. It needs a
            loader with `masks=True` or `keypoints=True`.
        allow_no_objects: Accept a training dataset that has no object at all, such as one of backgrounds.
        flip_idx: For each keypoint, the index of the keypoint that takes its place in a mirror image. It overrides what
            the dataset says, and needs `keypoints=True`.
        mask_ratio: How many times smaller than the image the masks are, like Ultralytics' `mask_ratio`. It needs
            `format="yolo"` and `masks=True`.
        overlap_masks: Yield one map of object numbers for each image instead of one mask for each object, like
            Ultralytics' `overlap_mask`. It needs `format="yolo"` and `masks=True`.
    """

    classes: Sequence[Id] | None = None
    rename: Mapping[Any, str] | None = dataclasses.field(default=None, hash=False)
    source_ids: bool = False
    keep_crowds: bool = False
    keep_difficult: bool = True
    keep_empty: bool = True
    skip_unusable: bool = False
    allow_no_objects: bool = False
    flip_idx: Sequence[int] | None = None
    mask_ratio: int = 4
    overlap_masks: bool = True

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is bool:
                options.flag(field.name, getattr(self, field.name))
        options.settle(self, mask_ratio=options.whole("mask_ratio", self.mask_ratio, 1, 64))
        if self.classes is not None:
            options.settle(self, classes=tuple(map(_name_or_id, _listed("classes", self.classes))))
        if (rename := self.rename) is not None:
            if not isinstance(rename, Mapping) or not all(isinstance(name, str) and name for name in rename.values()):
                raise OptionError(f'rename must be a dict such as {{"aeroplane": "airplane"}}, not {rename!r}')
            options.settle(self, rename={_name_or_id(old): str(new) for old, new in rename.items()} or None)
        if self.flip_idx is not None:
            places = _listed("flip_idx", self.flip_idx)
            options.settle(self, flip_idx=tuple(options.whole("flip_idx", place, 0) for place in places))

    def _given(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) != field.default]

    def settings(self) -> dict[str, Any]:
        """What a loader's state holds of it."""
        deciding = "classes", "rename", "keep_empty", "keep_difficult", "skip_unusable"
        return {f"Labels.{name}": getattr(self, name) for name in self._given() if name in deciding}

    def check_fits_whole_images(self) -> None:
        if others := [name for name in self._given() if name not in ("classes", "rename")]:
            raise OptionError(f"Labels({others[0]}=) is for a DetectionLoader; leave it out")

    def check_fit(self, *, yolo: bool, masks: bool, keypoints: bool) -> None:
        """Refuses what a loader with these options would ignore."""
        if self.keep_crowds and yolo:
            raise OptionError(
                'the "yolo" format cannot mark crowd regions, so they would be taken for objects. If that is what '
                "they are, convert the dataset again with --crowds-as-objects"
            )
        for name in ("mask_ratio", "overlap_masks"):
            if getattr(self, name) != getattr(Labels, name) and not (yolo and masks):
                raise OptionError(f'{name} needs format="yolo" and masks=True; leave it out')
        if self.skip_unusable and not (masks or keypoints):
            raise OptionError("skip_unusable needs masks=True or keypoints=True; leave it out")
        if self.flip_idx and not keypoints:
            raise OptionError("flip_idx needs keypoints=True; leave it out")


def checked_labels(labels: object) -> Labels:
    if not isinstance(labels, Labels | None):
        raise OptionError(f"labels must be a gs.Labels(...), not {labels!r}")
    return labels or Labels()


def _positions(classes: list[dict[str, Any]], wanted: Sequence[Id]) -> Iterator[int]:
    by_name: dict[Id, list[int]] = defaultdict(list)
    by_id: dict[Id, list[int]] = defaultdict(list)
    for place, category in enumerate(classes):
        by_name[str(category["name"])].append(place)
        by_id[category["id"]].append(place)
    for each in wanted:
        if len(found := by_name[each] or by_id[each]) > 1:
            raise OptionError(f"several classes are named {each!r}; give the id of one instead")
        if not found:
            names = some_of([category["name"] for category in classes])
            raise OptionError(f"no class has the name or id {each!r}; the names are {names}")
        yield found[0]


def _renamed(classes: list[dict[str, Any]], rename: Mapping[Id, str]) -> tuple[list[dict[str, Any]], Numbers]:
    """The classes under their new names, and for each the one that it joins: that which had the name, or the first."""
    names = dict(zip(_positions(classes, list(rename)), rename.values(), strict=True))
    if len(names) < len(rename):
        raise OptionError(f"rename names a class twice: {rename!r}")
    renamed, heads = list(classes), np.arange(len(classes))
    for place, name in names.items():
        renamed[place] = classes[place] | {"name": name}
    bearers: dict[str, list[int]] = {class_name(name): [] for name in names.values()}
    for place, category in enumerate(renamed):
        bearers.get(name_of(category), []).append(place)
    for name, places in bearers.items():
        heads[places] = next((place for place in places if name_of(classes[place]) == name), places[0])
    return renamed, heads


def _check_poses_agree(classes: list[dict[str, Any]], heads: Numbers, counts: Numbers) -> None:
    for place in np.flatnonzero(heads != np.arange(len(heads))):
        with_pose(classes[head := heads[place]], classes[place])
        if counts[place] != counts[head]:
            raise OptionError(
                f"rename joins classes with {counts[head]} and {counts[place]} keypoints as {classes[head]['name']!r}; "
                "keep them apart, or do without keypoints=True"
            )


class Selection:
    def __init__(self, data: Mixture, labels: Labels, first_label: int, refusals: Refusals | None = None) -> None:
        self._data, self._labels, self.has_source_ids = data, labels, labels.source_ids
        self._refusals, wanted, rename = refusals, labels.classes, labels.rename
        classes, self._heads = (
            _renamed(data.classes, rename) if rename else (data.classes, np.arange(len(data.classes)))
        )
        if refusals and refusals.keypoint_counts is not None:
            _check_poses_agree(classes, self._heads, refusals.keypoint_counts)
        positions = np.unique(self._heads).tolist()
        if wanted:
            positions = [positions[place] for place in _positions([classes[each] for each in positions], wanted)]
        if len(set(positions)) < len(positions):
            raise OptionError(f"classes names a class twice: {wanted!r}")
        self.categories = [classes[position] for position in positions]
        places = np.full(len(classes), -1)
        places[positions] = np.arange(len(positions))
        self.places = places[self._heads]  # among the kept classes, for each of the dataset's
        self.yielded = np.arange(len(positions)) + first_label  # each kept class's label
        if labels.source_ids:
            ids = [category["id"] for category in self.categories]
            if not all(isinstance(each, int) and 0 <= each < 2**63 for each in ids):
                raise OptionError(f"source_ids=True needs whole numbers from 0 as ids, not {some_of(ids)}")
            if first_label and 0 in ids:
                raise OptionError("a class has the id 0, which torchvision takes for background; drop source_ids=True")
            self.yielded = np.array(ids, np.int64)

    def _by_index(self, numbers: Sequence[int] | Numbers, crowds: bool) -> tuple[Rows, Numbers, Numbers]:
        objects, owners = self._data.objects_of(numbers)
        # A crowd's box is no object's, and detectors raise on a box without area.
        keeps = has_area(objects["box"]) & (self.places[objects["label"]] >= 0)
        kept = np.flatnonzero(keeps if crowds else keeps & ~objects["crowd"])
        return objects.take(kept), owners[kept], kept - owners.searchsorted(owners[kept])

    def objects_of(self, numbers: Sequence[int] | Numbers, crowds: bool) -> tuple[Rows, Numbers, Numbers]:
        """The kept objects; their samples' places among `numbers`; and their own among their samples' objects."""
        objects, owners, places = self._by_index(numbers, crowds)
        if self._labels.keep_difficult and not self._labels.skip_unusable:
            return objects, owners, places
        samples = np.asarray(numbers)[owners]
        left_out = self.are_skipped(samples, places, objects)
        if not self._labels.keep_difficult:
            left_out |= self.are_difficult(samples, places)
        return objects[~left_out], owners[~left_out], places[~left_out]

    def are_skipped(self, samples: Numbers, places: Numbers, objects: Rows) -> NDArray[np.bool_]:
        if self._labels.skip_unusable and self._refusals:
            return self._refusals.among(samples, places, objects["label"])
        return np.zeros(len(samples), bool)

    def _refused(self, refusals: Refusals) -> Iterator[tuple[Numbers, Numbers]]:
        for numbers in refusals.census.known_samples():
            objects, owners, places = self._by_index(numbers, self._labels.keep_crowds)
            rows = np.flatnonzero(refusals.among(numbers[owners], places, objects["label"]))
            if not self._labels.keep_difficult:
                rows = rows[~self.are_difficult(numbers[owners[rows]], places[rows])]
            yield numbers[owners[rows]], places[rows]

    def check_usable(self, max_bad_samples: int) -> None:
        refusals = self._refusals
        if refusals and not self._labels.skip_unusable and refusals.are_possible(np.flatnonzero(self.places >= 0)):
            refusals.check(self._refused(refusals), max_bad_samples)

    def _has_objects(self, crowds: bool) -> bool:
        """It stops at the first, which is nearly always among the first samples."""
        for numbers in itertools.chain([np.arange(min(len(self._data), _PROBED_AT_ONCE))], self._data.scan()):
            objects, owners, places = self._by_index(numbers, crowds)
            samples = numbers[owners]
            if self._refusals and self._refusals.census.is_recorded:
                samples = samples[~self.are_skipped(samples, places, objects)]
            holders = np.unique(samples)
            for start in range(0, len(holders), _PROBED_AT_ONCE):
                try:
                    if len(self.objects_of(holders[start : start + _PROBED_AT_ONCE], crowds)[0]):
                        return True
                except (SampleError, ValueError):  # a bad sample is dealt with when its turn comes
                    return True
        return False

    def check_not_empty(self) -> None:
        """Training on backgrounds alone shows no error, and learns to find nothing."""
        if self._labels.allow_no_objects or self._has_objects(self._labels.keep_crowds):
            return
        if self._has_objects(crowds=True):
            cause = (
                "all are marked `iscrowd`, as in CVAT's exports of masks, and loaders leave out crowd regions. To "
                "train on them, convert the dataset again with --crowds-as-objects"
            )
        elif any(self._data.rows(numbers)["objects"]["count"].any() for numbers in self._data.scan()):
            cause = "each has a box without area, or is left out by labels=gs.Labels(...). Check those options"
        else:
            cause = "it has none. Convert a split that has labels, or pass train=False"
        raise DataError(
            f"this training loader would yield no object of {self._data.place}: {cause}. For backgrounds alone, pass "
            "labels=gs.Labels(allow_no_objects=True)"
        )

    def are_difficult(self, samples: Numbers, places: Numbers) -> NDArray[np.bool_]:
        """The index does not say, so this reads the labels of the objects' samples."""
        flags = np.zeros(len(samples), bool)
        for start in range(0, len(samples), _READ_AT_ONCE):
            run = slice(start, start + _READ_AT_ONCE)
            flags[run] = [
                is_difficult(each.difficult) for each in annotations_of(self._data, samples[run], places[run])
            ]
        return flags

    def classes_held(self) -> Iterator[tuple[Numbers, Numbers]]:
        """The dataset's labels of the kept objects, and their samples, a run of samples at a time."""
        for numbers in self._data.scan():
            objects, owners, _ = self.objects_of(numbers, crowds=False)
            yield self._heads[objects["label"]], numbers[owners]

    def subset(self) -> NDArray[np.int32] | None:
        """The samples that take part, unless all do."""
        if self._labels.keep_empty:
            return None
        samples = np.concatenate([np.unique(held).astype(np.int32) for _, held in self.classes_held()])
        if not len(samples):
            crowds = "; all objects are crowd regions (see --crowds-as-objects)" * self._has_objects(crowds=True)
            option = "keep_empty=False" if self._data.task != "classification" else f"classes={self._labels.classes}"
            raise OptionError(f"{option} leaves no image of {self._data.place}{crowds}")
        return samples
