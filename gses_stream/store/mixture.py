"""The datasets of one loader, or selections from them, with their repeats, under one numbering and one class map."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from gses_stream.errors import OptionError, SampleError
from gses_stream.frames import Window
from gses_stream.store.class_maps import joined_classes, labels_in
from gses_stream.store.layout import OBJECTS_FILE, Checksum
from gses_stream.store.reader import Rows, StoredDataset
from gses_stream.store.records import Id
from gses_stream.store.runs import Content, Numbers

_Value = TypeVar("_Value")
_Places = Numbers | slice
_SCANNED_AT_ONCE = 2**18
Chosen = NDArray[np.int32] | None  # a dataset's own numbers for some of its samples, in rising order; None for all


def _fingerprint(dataset: StoredDataset, chosen: Chosen, repeats: float) -> str:
    selection = "" if chosen is None else f" ({len(chosen)} samples, {Checksum(chosen.data).hexdigest()})"
    return dataset.fingerprint + selection + f" x {repeats}" * (repeats != 1)


class Mixture:
    """The chosen samples are numbered through each repeat of each dataset in turn.

    A fraction of a repeat has numbers for all of them, and the plan takes a share of those in each epoch.
    """

    def __init__(
        self,
        datasets: Sequence[StoredDataset],
        repeats: Sequence[float],
        chosen: Sequence[Chosen] | None = None,
        adds_to_pairs: bool = False,
    ) -> None:
        """If it `adds_to_pairs`, they may be joined by lone images, each of which is both sides of its sample."""
        self.datasets, self.repeats, self._copies = datasets, repeats, [*map(math.ceil, repeats)]
        self._chosen = chosen or [None] * len(datasets)
        self.have_pairs = np.array([len(each.sides) > 1 for each in datasets])
        alike = (
            [*itertools.compress(datasets, self.have_pairs)] if adds_to_pairs and self.have_pairs.any() else datasets
        )
        first, self._row_types = alike[0].manifest, [each.dtype for each in alike[0].sides]
        for other in alike[1:]:
            if (other.manifest.task, other.manifest.scale) != (first.task, first.scale):
                kinds = (
                    f"{each.files.place} is {each.manifest.task} at the scale {each.manifest.scale}"
                    for each in (alike[0], other)
                )
                raise OptionError(f"one loader's datasets must be of one kind, but {' and '.join(kinds)}")
        self.task, self.scale, self.side_count = first.task, first.scale, len(self._row_types)
        self.bits = max(each.manifest.bits for each in datasets)
        self.place = ", ".join(each.files.place for each in datasets)
        self.is_remote = any(each.files.is_remote for each in datasets)
        maps = [each.manifest.classes for each in datasets]
        self.classes: list[dict[str, Any]] = joined_classes(maps) if len(maps) > 1 else maps[0]
        self._labels = [self._labels_of(each) for each in datasets]
        self.lengths = np.array([len(each if own is None else own) for each, own in self._selections()])
        self.starts = np.cumsum([0, *(self.lengths * self._copies)])
        self._grids = np.array([each.grid for each in datasets])
        self.fingerprint = " + ".join(map(_fingerprint, datasets, self._chosen, repeats))

    def _selections(self) -> Iterator[tuple[StoredDataset, Chosen]]:
        return zip(self.datasets, self._chosen, strict=True)

    @functools.cached_property
    def label_fingerprint(self) -> str:
        """What `fingerprint` leaves out: classified images' labels, and what each label stands for."""
        manifests = (each.manifest for each in self.datasets)
        labels = [(each.index[OBJECTS_FILE], [(own["id"], own["name"]) for own in each.classes]) for each in manifests]
        return Checksum(msgspec.json.encode(labels)).hexdigest()

    def _labels_of(self, dataset: StoredDataset) -> Numbers:
        if dataset.manifest.classes is self.classes:
            return np.arange(len(self.classes))
        labels = labels_in(self.classes, dataset.manifest.classes)
        if None in labels:
            name = dataset.manifest.classes[labels.index(None)]["name"]
            raise OptionError(
                f"several classes are named {name!r}, so those of {dataset.files.place} cannot be matched"
            )
        return np.array(labels, np.intp)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def _locate(self, numbers: int | Sequence[int] | Numbers) -> tuple[Any, Any]:
        """Each sample's dataset, or one for them all, and the sample's place among that dataset's chosen ones."""
        numbers = np.asarray(numbers, np.intp)
        if len(self.datasets) == 1:
            return 0, numbers % self.lengths[0]
        parts = self.starts.searchsorted(numbers, "right") - 1
        return parts, (numbers - self.starts[parts]) % self.lengths[parts]

    def _own(self, part: int, places: Numbers) -> Numbers:
        return places if (chosen := self._chosen[part]) is None else chosen[places].astype(np.intp)

    def _places(self, part: int, own: Any) -> Any:
        """The reverse of `_own`. A sample that is not chosen gets the place of the next that is."""
        return own if (chosen := self._chosen[part]) is None else chosen.searchsorted(np.int32(own))

    def datasets_of(self, numbers: Sequence[int] | Numbers) -> Numbers:
        """The place of each sample's dataset among `datasets`."""
        return np.broadcast_to(self._locate(numbers)[0], len(numbers))

    def parts(self, numbers: Sequence[int] | Numbers) -> list[tuple[int, _Places, Numbers]]:
        """Each dataset that has some of the samples, their places among `numbers`, and its own numbers for them."""
        parts, within = self._locate(numbers)
        if len(self.datasets) == 1 or not len(within):
            return [(0, slice(None), self._own(0, within))]
        return [
            (part, places := np.flatnonzero(parts == part), self._own(part, within[places]))
            for part in np.unique(parts).tolist()
        ]

    def first_numbers(self, numbers: Sequence[int] | Numbers) -> Numbers:
        """The numbers that the same samples have in their datasets' first repeats."""
        parts, within = self._locate(numbers)
        return np.asarray(self.starts[parts] + within)

    def _renumbered(self, part: int, error: SampleError) -> SampleError:
        return SampleError(str(error), int(self.starts[part] + self._places(part, error.number)))

    def _listed(
        self, numbers: Sequence[int] | Numbers, get: Callable[[StoredDataset, Numbers, _Places], list[_Value]]
    ) -> list[_Value]:
        values: list[Any] = [None] * len(numbers)
        for part, places, own in self.parts(numbers):
            try:
                own_values = get(self.datasets[part], own, places)
            except SampleError as error:
                raise self._renumbered(part, error) from error.__cause__
            if isinstance(places, slice):
                return own_values
            for place, value in zip(places.tolist(), own_values, strict=True):
                values[place] = value
        return values

    def _own_rows(self, dataset: StoredDataset, own: Numbers, side: int) -> Rows:
        if side < len(dataset.sides):
            return dataset.sides[side].take(own)
        lone, rows = dataset.samples.take(own), np.zeros(len(own), self._row_types[side])
        for name in "image", "width", "height", "orientation", "name":
            rows[name] = lone[name]
        for name in "height", "width":
            rows["aligned"][name] = lone[name] // self.scale
        return rows

    def rows(self, numbers: Sequence[int] | Numbers, side: int = 0) -> Rows:
        # Assigning rows goes field by field, and is many times slower than `take`.
        parts = [(places, self._own_rows(self.datasets[part], own, side)) for part, places, own in self.parts(numbers)]
        if len(parts) == 1:
            return parts[0][1]
        rows = np.empty(len(numbers), self._row_types[side])
        for places, own_rows in parts:
            rows[places] = own_rows
        return rows

    def names(self, numbers: Sequence[int] | Numbers, side: int = 0) -> list[tuple[Id, str]]:
        """Each sample's image id and source file."""
        return self._listed(numbers, lambda dataset, own, _: dataset.names(own, min(side, len(dataset.sides) - 1)))

    def are_grey(self, numbers: Sequence[int] | Numbers) -> NDArray[np.bool_]:
        return np.array(self._listed(numbers, lambda dataset, own, _: dataset.are_grey(own).tolist()), bool)

    def identities(self, numbers: Sequence[int] | Numbers) -> list[tuple[str, int]]:
        """What tells each stored sample in any mixture."""
        return self._listed(
            numbers, lambda dataset, own, _: [*zip(itertools.repeat(dataset.fingerprint), own.tolist())]
        )

    def read_members(self, numbers: Sequence[int] | Numbers, field: str = "image") -> list[Content]:
        """`field` is "image" or "labels". The labels list a sample's annotations in the order of its objects."""
        return self._listed(numbers, lambda dataset, own, _: dataset.read_members(own, field))

    def objects_of(self, numbers: Sequence[int] | Numbers) -> tuple[Rows, Numbers]:
        """The objects of all these samples in their order, and for each its sample's place among them."""
        if len(self.datasets) == 1:
            return self.datasets[0].objects_of(self._own(0, self._locate(numbers)[1]))
        groups, owners = [], []
        for part, places, own in self.parts(numbers):
            objects, own_owners = self.datasets[part].objects_of(own)
            objects["label"] = self._labels[part][objects["label"]]
            groups.append(objects)
            owners.append(np.arange(len(numbers))[places][own_owners])
        order = np.concatenate(owners).argsort(kind="stable")
        return np.concatenate(groups).take(order), np.concatenate(owners)[order]

    def covering(self, numbers: Sequence[int] | Numbers, windows: Window, heights: Numbers, widths: Numbers) -> Window:
        """The least of each image of these sizes that can be decoded alone, and that holds its window."""
        return windows.grown(0, self._grids[self._locate(numbers)[0]], heights, widths)

    def read_windows(self, numbers: Sequence[int] | Numbers, sides: Numbers, windows: Window) -> list[Content]:
        """An image file for each of the windows that `covering` gave."""
        return self._listed(
            numbers, lambda dataset, own, places: dataset.read_windows(own, sides[places], windows.take(places))
        )

    def fault(self, number: int, reason: object, side: int = 0) -> SampleError:
        ((part, _, (own,)),) = self.parts([number])
        return self._renumbered(part, self.datasets[part].fault(int(own), reason, side))

    def check_index(self) -> None:
        for dataset in self.datasets:
            dataset.check_index()

    def release_index(self) -> None:
        for dataset in self.datasets:
            dataset.release_index()

    def scan(self) -> Iterator[Numbers]:
        """All the numbers, a run at a time, so that a pass over a large index takes little memory."""
        for start in range(0, len(self), _SCANNED_AT_ONCE):
            yield np.arange(start, min(start + _SCANNED_AT_ONCE, len(self)))
            self.release_index()

    def classes_held(self) -> Iterator[tuple[Numbers, Numbers]]:
        """The labels of the objects that are no crowds, and their samples, a run of samples at a time."""
        for numbers in self.scan():
            objects, owners = self.objects_of(numbers)
            single = ~objects["crowd"]
            yield objects["label"][single].astype(np.intp), numbers[owners[single]]

    def image_checksums(self) -> list[NDArray[np.uint64]]:
        """For each dataset, those of its chosen samples' image files."""
        checksums = [
            np.array(each.samples["image"]["xxh3"][slice(None) if own is None else own])
            for each, own in self._selections()
        ]
        self.release_index()
        return checksums

    @functools.cached_property
    def block_starts(self) -> Numbers:
        """The first sample of each block that has a chosen one, and then the number of samples."""
        starts = [
            np.add.outer(
                self.starts[part] + self.lengths[part] * np.arange(self._copies[part]),
                np.unique(self._places(part, dataset.block_starts))[:-1],
            ).ravel()
            for part, dataset in enumerate(self.datasets)
        ]
        return np.concatenate([*starts, [len(self)]])

    def blocks_of(self, numbers: Numbers) -> list[tuple[StoredDataset, int]]:
        """The blocks that hold these samples, in the order in which they are first needed."""
        blocks, firsts = np.unique(self.block_starts.searchsorted(numbers, "right") - 1, return_index=True)

        def blocks_in(dataset: StoredDataset, own: Numbers, _: _Places) -> list[tuple[StoredDataset, int]]:
            return [(dataset, end - 1) for end in dataset.block_starts.searchsorted(own, "right").tolist()]

        return self._listed(self.block_starts[blocks[firsts.argsort()]], blocks_in)
