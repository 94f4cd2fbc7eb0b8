"""A selection of stored samples. It holds a bit for each, and copies nothing."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gses_stream import options
from gses_stream.datasets import splits
from gses_stream.datasets.samples import Run, StoredSample
from gses_stream.errors import OptionError, some_of
from gses_stream.plan.epochs import Indices
from gses_stream.remote import Remote
from gses_stream.store.annotations import LOOSE
from gses_stream.store.fields import as_array, checked_name
from gses_stream.store.files import LocalFiles
from gses_stream.store.mixture import Mixture
from gses_stream.store.opening import Place, Subset, Subsets, anchored, subsets_of
from gses_stream.store.reader import StoredDataset
from gses_stream.store.records import Id
from gses_stream.store.runs import Numbers

Places = Place | Subsets | Sequence[Place | Subsets]
Group = Callable[[StoredSample], Hashable] | str | Iterable[Hashable]
_RUN = 512  # samples whose labels may be in memory at once


def _not_a_group(position: int, value: object) -> OptionError:
    return OptionError(f"a group must be a number, text or a tuple, and sample {position} has {value!r}")


class Dataset(Subsets):
    """A selection of the samples in some shards. Loaders and `gs.robustness` take one in place of a path.

    It works like a read-only list, in the stored order: `len(data)` counts the samples, `data[3]` is one sample,
    `data[:100]` is a smaller `gs.Dataset`, and a loop visits every sample. Selecting never copies or changes shards.

    Args:
        shards: A folder or URL that `gses-stream convert` wrote, another `gs.Dataset`, or a list of those.
        remote: The settings for reading shards from a URL. A loader without a `remote` of its own uses this one.
    """

    def __init__(self, shards: Places, *, remote: Remote | None = None) -> None:
        if isinstance(shards, Mapping):
            raise OptionError("a gs.Dataset holds each sample once; give it a list, and the loader a dict of repeats")
        if not isinstance(remote, Remote | None):
            raise OptionError(f"remote must be a gs.Remote(...), not a {type(remote).__name__}")
        subsets = [subset for subset, _ in subsets_of(shards, remote)]
        stored = [subset.open(LocalFiles) for subset in subsets]
        self._subsets = tuple(
            dataclasses.replace(subset, place=anchored(subset.place), fingerprint=each.fingerprint)
            for subset, each in zip(subsets, stored, strict=True)
        )
        self._data = self._mixed(stored)

    def _mixed(self, stored: Sequence[StoredDataset]) -> Mixture:
        return Mixture(stored, [1] * len(stored), [subset.chosen() for subset in self._subsets])

    @cached_property
    def _data(self) -> Mixture:
        """A copy from a pickle opens the shards when it needs them."""
        return self._mixed([subset.open(LocalFiles) for subset in self._subsets])

    def __getstate__(self) -> dict[str, tuple[Subset, ...]]:
        return {"_subsets": self._subsets}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dataset) and self._subsets == other._subsets

    def __hash__(self) -> int:
        return hash(self._subsets)

    def __repr__(self) -> str:
        stored = sum(map(len, self._data.datasets))
        return f"<gs.Dataset: {len(self):,} of the {stored:,} samples in {self._data.place}>"

    def __len__(self) -> int:
        return len(self._data)

    @property
    def task(self) -> str:
        """What the samples are for: "detection", "classification", "pairs", or "images" if they have no labels."""
        return self._data.task

    @property
    def classes(self) -> list[str]:
        """The names of all classes in the shards. Every selection has them all, and so numbers them alike."""
        return [each["name"] for each in self._data.classes]

    def _runs(self) -> Iterator[Run]:
        for numbers in self._data.scan():
            yield from (Run(self._data, numbers[start : start + _RUN]) for start in range(0, len(numbers), _RUN))

    def __iter__(self) -> Iterator[StoredSample]:
        runs = (map(StoredSample, itertools.repeat(run), range(len(run.numbers))) for run in self._runs())
        return itertools.chain.from_iterable(runs)

    @overload
    def __getitem__(self, position: int) -> StoredSample: ...
    @overload
    def __getitem__(self, position: slice) -> Self: ...
    def __getitem__(self, position: int | slice) -> StoredSample | Self:
        if isinstance(position, slice):
            if position.indices(len(self))[2] < 0:
                raise OptionError("a gs.Dataset keeps the stored order, so a slice cannot run backwards")
            return self._kept(np.arange(*position.indices(len(self))))
        if isinstance(position, bool) or not isinstance(position, Integral):
            raise OptionError(
                f"a position is a whole number, not a {type(position).__name__}; by_id takes an id or a file's name, "
                "and select takes several positions"
            )
        if not -len(self) <= position < len(self):
            raise IndexError(f"there is no position {position} among {len(self):,} samples; by_id takes an id")
        return StoredSample(Run(self._data, np.array([int(position) % len(self)])), 0)

    @cached_property
    def _name_hashes(self) -> Indices:
        """Of each sample's id as text, and of its source. They take far less memory than a dict would."""
        hashes = (hash(str(name)) for run in self._runs() for names in run.names for name in names)
        return np.fromiter(hashes, np.int64, 2 * len(self)).reshape(-1, 2).T.copy()

    def by_id(self, image_id: Id) -> StoredSample:
        """Finds one sample by its id or file name.

        Args:
            image_id: The id that the image had in the source. If no sample has that id, it is tried as a file name.

        Returns:
            The sample.

        Raises:
            OptionError: No sample matches, or several do.
        """
        text = str(image_id)
        for hashes, field in zip(self._name_hashes, ("image_id", "source"), strict=True):
            alike = (self[position] for position in np.flatnonzero(hashes == hash(text)).tolist())
            if len(found := [sample for sample in alike if str(getattr(sample, field)) == text]) > 1:
                positions = some_of([sample.position for sample in found])
                raise OptionError(f"several samples have the {field} {image_id!r}; their positions are {positions}")
            if found:
                return found[0]
        raise OptionError(f"no sample of {self!r} has the id or the source {image_id!r}")

    def _kept(self, positions: Numbers) -> Self:
        stored, own = self._data.datasets, {part: own for part, _, own in self._data.parts(positions)}
        kept = object.__new__(type(self))
        kept._subsets = tuple(
            subset.narrowed(len(stored[part]), own.get(part, positions[:0]))
            for part, subset in enumerate(self._subsets)
        )
        kept._data = kept._mixed(stored)
        return kept

    def select(self, positions: ArrayLike) -> Self:
        """Selects samples by position.

        Args:
            positions: Positions in this dataset, from 0. Each may be given only once.

        Returns:
            A dataset of those samples. They keep their stored order, whatever the order of `positions`.
        """
        given = np.asarray([*positions] if isinstance(positions, set | frozenset | Iterator) else positions)
        if given.ndim != 1 or (len(given) and given.dtype.kind not in "iu"):
            raise OptionError(
                f"positions must be a list of whole numbers, not {given.dtype} of the shape {given.shape}"
            )
        if len(outside := given[(given < 0) | (given >= len(self))]):
            raise OptionError(f"there is no position {outside[0]} among {len(self):,} samples")
        if len(kept := self._kept(given.astype(np.intp))) < len(given):
            raise OptionError("positions names a sample twice; to repeat samples, give the loader a dict of repeats")
        return kept

    def filter(self, function: Callable[[StoredSample], object]) -> Self:
        """Selects the samples that pass a test.

        Args:
            function: Takes a sample and returns whether to keep it. It is called right away, once for each sample, so
                it need not be picklable.

        Returns:
            A dataset of the samples that passed.
        """
        if not callable(function):
            raise OptionError(f"filter takes a function of one sample, not a {type(function).__name__}")
        return self._kept(np.flatnonzero(np.fromiter(map(bool, self._results(function)), bool, len(self))))

    def _results(self, function: Callable[[StoredSample], Any]) -> Iterator[Any]:
        for sample in self:
            try:
                yield function(sample)
            except Exception as error:
                error.add_note(f"It was raised for {sample!r}")
                raise

    def _are_in(self, other: Places) -> NDArray[np.bool_]:
        other = other if isinstance(other, Dataset) else Dataset(other)
        own, others = (np.concatenate(each._data.image_checksums()) for each in (self, other))
        return np.isin(own, others)

    def overlap(self, other: Places) -> Self:
        """Selects the samples whose image file is also in another dataset, byte for byte.

        Args:
            other: A `gs.Dataset`, or anything that `gs.Dataset` can open.

        Returns:
            A dataset of those samples.
        """
        return self._kept(np.flatnonzero(self._are_in(other)))

    def without(self, other: Places) -> Self:
        """Leaves out the samples whose image file is also in another dataset, byte for byte.

        Args:
            other: A `gs.Dataset`, or anything that `gs.Dataset` can open.

        Returns:
            A dataset of the remaining samples.
        """
        return self._kept(np.flatnonzero(~self._are_in(other)))

    def _field_values(self, name: str) -> Iterator[list[Any]]:
        for run in self._runs():
            if None in (values := LOOSE.decode(as_array(run.descriptions.of_images(name)))):
                sample = StoredSample(run, row := values.index(None))
                names = ", ".join(run.descriptions.image_names(row))
                raise OptionError(f"the image {sample.source!r} has no field {name!r}; it has {names}")
            yield values

    def _group_values(self, group: Group) -> Iterable[Any]:
        if isinstance(group, str):
            return itertools.chain.from_iterable(self._field_values(checked_name("group", group)))
        if callable(group):
            return self._results(group)
        if isinstance(group, Mapping | set | frozenset) or not isinstance(group, Iterable):
            raise OptionError(f"group must be a function, a field's name or a list, not a {type(group).__name__}")
        return group.tolist() if hasattr(group, "tolist") else group  # a tensor's items each differ from the others

    def _groups(self, group: Group | None) -> Indices:
        if group is None:
            return np.arange(len(self), dtype=np.int32)
        numbers: dict[Any, int] = {}
        groups: list[int] = []
        for value in self._group_values(group):
            try:
                groups.append(numbers.setdefault(value, len(numbers)))
            except TypeError:
                raise _not_a_group(len(groups), value) from None
        for value, number in numbers.items():
            # A missing value would make one group of unrelated samples, and each NaN or tensor a group of its own.
            if value is None or value != value or hasattr(value, "__dlpack__"):
                raise _not_a_group(groups.index(number), value)
        if len(groups) != len(self):
            raise OptionError(f"group must have a value for each of the {len(self):,} samples, not {len(groups):,}")
        return np.array(groups, np.int32)

    def _dealt(self, shares: Sequence[float], seed: int, stratify: bool, group: Group | None) -> Indices:
        seed, stratify, groups = options.seed(seed), options.flag("stratify", stratify), self._groups(group)
        count = int(groups.max(initial=-1)) + 1
        strata = splits.strata_of(self._data, groups, count) if stratify else np.zeros(count, np.intp)
        return splits.deal(groups, strata, shares, seed)

    def split(
        self, *shares: float, seed: int = 0, stratify: bool = True, group: Group | None = None
    ) -> tuple[Self, ...]:
        """Divides the samples at random into parts, such as a training set and a validation set.

        Args:
            *shares: The share of the samples that each part gets, between 0 and 1. Any rest makes one more part, so
                `split(0.8)` gives two parts and `split(0.8, 0.1)` gives three.
            seed: Decides which samples go where. The same shards and arguments give the same parts on every machine.
            stratify: Give each part its share of every class.
            group: Keeps related samples, such as a video's frames, in the same part. Give a function that returns a
                sample's group, the name of one of the images' `fields` such as `"video_id"`, or a list with a value for
                each sample.

        Returns:
            A dataset for each part.
        """
        checked = [options.number("each share", share, 1e-9, 1 - 1e-9) for share in shares]
        if not checked or (rest := 1 - math.fsum(checked)) < -1e-9:
            raise OptionError(f"split takes shares that add up to at most 1, as in split(0.8), not {shares}")
        checked += [rest] * (rest > 1e-9)
        parts = self._dealt(checked, seed, stratify, group)
        return tuple(self._kept(np.flatnonzero(parts == part)) for part in range(len(checked)))

    def fold(
        self, number: int, *, of: int, seed: int = 0, stratify: bool = True, group: Group | None = None
    ) -> tuple[Self, Self]:
        """Makes one fold of a k-fold cross-validation. Each sample is held out in exactly one of the folds.

        Args:
            number: Which fold to make, from 0.
            of: The number of folds.
            seed: As in `split`. Use the same seed for all folds.
            stratify: As in `split`.
            group: As in `split`.

        Returns:
            The fold's training dataset and its validation dataset.
        """
        count = options.whole("of", of, 2, max(len(self), 2))
        number = options.whole("the fold's number", number, 0, count - 1)
        is_held_out = self._dealt([1 / count] * count, seed, stratify, group) == number
        return self._kept(np.flatnonzero(~is_held_out)), self._kept(np.flatnonzero(is_held_out))
