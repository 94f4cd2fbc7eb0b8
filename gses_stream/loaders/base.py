"""What every loader shares: its data, its plan, its place in the epoch, and its state."""

import dataclasses
import math
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch

from gses_stream import keys, limits, options
from gses_stream.errors import OptionError
from gses_stream.loaders import environment, states
from gses_stream.loaders.faults import BadSamples
from gses_stream.loaders.feed import Feed
from gses_stream.loaders.job import unstackable
from gses_stream.loaders.spec import AnySample, Spec
from gses_stream.loaders.stats import Stats
from gses_stream.ops.distorting import Mutator
from gses_stream.ops.draws import Draws, Surroundings
from gses_stream.ops.flips import QuarterTurn
from gses_stream.ops.operator import Operator, compose, refuse_repeats
from gses_stream.plan.epochs import Entries, Plan, Position, Share, rarest_classes
from gses_stream.plan.orders import Streams, default_stream_count
from gses_stream.remote import Remote
from gses_stream.store.opening import Shards, open_shards
from gses_stream.store.records import Id, Task

LOADER_NAMES = {
    "detection": "DetectionLoader",
    "classification": "ClassificationLoader",
    "images": "ClassificationLoader",
    "pairs": "RestorationLoader",
}
_Operator = TypeVar("_Operator")
_TRIAL_SCENES = 1024


def _checked_operators(augment: Any, offers: str | None) -> tuple[Operator, ...]:
    operators = tuple(augment) if isinstance(augment, Iterable) else () if augment is None else (augment,)
    for operator in operators:
        if not isinstance(operator, Operator):
            raise OptionError(f"augment must list operators, such as gs.Flip(), and {operator!r} is none")
        for part in operator.parts():
            if part.needs not in (None, offers):
                home = LOADER_NAMES["pairs" if part.needs == "pairs" else "detection"]
                name = type(part).__name__
                raise OptionError(f"augment must list operators for this loader, and {name} works only in gs.{home}")
    refuse_repeats(operators, "augment")
    if sum(isinstance(operator, Mutator) for operator in operators) > 1:
        raise OptionError("augment may list only one operator that distorts, such as GSES or Distort")
    return operators


class Loader(ABC, Generic[AnySample]):
    _OFFERS: ClassVar[str | None] = None  # for `Operator.needs`
    _TASKS: ClassVar[tuple[Task, ...]]

    def __init__(
        self,
        shards: Shards,
        *,
        batch_size: int,
        size: int | None,
        augment: Iterable[object],
        train: bool,
        seed: int,
        device: str | int | torch.device | None,
        rank: int | None,
        world_size: int | None,
        num_threads: int | None,
        remote: Remote | None,
        max_bad_samples: int,
    ) -> None:
        self.batch_size = options.whole("batch_size", batch_size, 1, 2**20)
        self.size = None if size is None else options.whole("size", size, 1, limits.MAX_LETTERBOX)
        self.augment = _checked_operators(augment, self._OFFERS)
        self.train = options.flag("train", train)
        self.seed = options.seed(seed)
        self.rank, self.world_size = environment.rank_and_world_size(rank, world_size)
        self.device = environment.device(device)
        self.num_threads = environment.thread_count(num_threads)
        if not isinstance(remote, Remote | None):
            raise OptionError(f"remote must be a gs.Remote(...), not a {type(remote).__name__}")
        self._data = data = open_shards(shards, remote)
        if data.task not in self._TASKS:
            raise OptionError(
                f"{data.place} is of the kind {data.task!r}; open it with gs.{LOADER_NAMES.get(data.task)}"
            )
        self._bad = BadSamples(data, options.whole("max_bad_samples", max_bad_samples, 0))
        for dataset in () if max_bad_samples else data.datasets:
            dataset.check_shards()
        self.classes: list[str] = [entry["name"] for entry in data.classes]
        self.class_ids: list[Id] = [entry["id"] for entry in data.classes]
        self.last_samples: list[AnySample] = []
        self._divide_the_work(remote or (Remote() if data.is_remote else None))
        self._position = Position(0, 0)
        self._resuming = False
        self._mixing_stops: int | None = None
        self._feed: Feed[AnySample] | None = None
        self._stats, self._fetched_before = Stats(), 0

    @abstractmethod
    def _spec(self) -> Spec[AnySample]: ...

    def _adapt_plan(self, plan: Plan) -> Plan:
        return plan

    def _own_settings(self) -> dict[str, Any]:
        """What else decides the samples, and so must match when a state is loaded."""
        return {}

    def _check_stackable(self) -> None:
        """Tries the operators on the images of extreme shapes, so that a mistake shows before training starts."""
        if self.batch_size == 1:
            return
        extremes = [0]
        for numbers in () if self.size else self._data.scan():
            rows = self._data.rows(numbers, 1)["aligned"] if self._data.side_count > 1 else self._data.rows(numbers)
            measures = np.array([rows["height"], rows["width"], rows["width"] / rows["height"]])
            extremes += [*numbers[measures.argmin(axis=1)], *numbers[measures.argmax(axis=1)]]
        samples = np.resize(extremes, max(len(extremes), _TRIAL_SCENES))
        trial_keys, zeros = keys.derive_each(0, np.arange(len(samples))), samples * 0
        start = self._spec().start(Entries(samples, zeros - 1, trial_keys, trial_keys, zeros > 0, zeros, zeros))
        scenes = compose(self.augment, start.scenes, Draws(trial_keys, zeros, Surroundings(1, 1)))
        if np.ptp(scenes.height) or np.ptp(scenes.width):
            is_stored = np.ptp(start.scenes.height) or np.ptp(start.scenes.width)
            when = "" if is_stored else " once turned" if self._operator(QuarterTurn) else " after augment"
            raise unstackable(f"differ in size{when}")

    def _operator(self, kind: type[_Operator]) -> _Operator | None:
        return next((operator for operator in self.augment if isinstance(operator, kind)), None)

    def _make_plan(self, streams: Streams | None) -> Plan:
        mutator, data, strata = self._operator(Mutator), self._data, None  # type: ignore[type-abstract]
        if mutator and mutator.mode == "append" and not self.train:
            raise OptionError(
                f'train=False yields each sample once, so {type(mutator).__name__} cannot append; use mode="replace"'
            )
        if mutator and mutator.class_aware:
            strata = rarest_classes(self._classes_held, len(data.classes), len(data))
        return self._adapt_plan(Plan(len(data), self.seed, self.train, mutator, strata, streams=streams))

    def _classes_held(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for numbers in self._data.scan():
            objects, owners = self._data.objects_of(numbers)
            single = ~objects["crowd"]
            yield objects["label"][single].astype(np.intp), numbers[owners[single]]

    def _divide_the_work(self, remote: Remote | None) -> None:
        streams, nodes = None, environment.node_count(self.world_size)
        if remote:
            starts = self._data.block_starts
            streams = Streams(starts, remote.streams or default_stream_count(len(starts) - 1), remote.window)
        plan = self._make_plan(streams if self.train else None)
        self._share = Share(plan, self.batch_size, self.rank, self.world_size)
        if plan.streams and self._share.deals_in_turn:  # neighbouring ranks, and so a node's, share their streams
            kinds = math.gcd(self.world_size, plan.streams.count)
            kind, place = divmod(self.rank, self.world_size // kinds)
            self._share = dataclasses.replace(self._share, rank=place * kinds + kind)
        self._read_ahead = None
        if streams and self._data.is_remote:
            from gses_stream.loaders.read_ahead import ReadAhead  # local shards need no fsspec

            self._read_ahead = ReadAhead(self._data, self._share, streams, nodes)

    def __len__(self) -> int:
        """This rank's number of batches in a whole epoch."""
        return len(self._share)

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch. An evaluation pass starts over, unless a state was just loaded."""
        if not self.train and not self._resuming:
            self._seek(Position(self.epoch, 0))
        self._resuming = False
        while self._share.positions(self._position.delivered):
            batch = self._next_batch()
            ends_epoch, handed_over = self._position.delivered == 0, time.perf_counter()
            yield batch
            self._stats.consuming += time.perf_counter() - handed_over
            if ends_epoch:
                return
        self._seek(Position(self.epoch + 1, 0))  # in evaluation, only other ranks have samples left

    def _next_batch(self) -> Any:
        if self._feed is None:
            parts = self._share, self.device, self.num_threads, self._bad, self._read_ahead, self._mixing_stops
            self._feed = Feed(self._spec(), *parts)
            weakref.finalize(self, self._feed.stop)
        try:
            batch, samples, following = self._feed.next(self._position, self._stats)
            self._stats.batches += 1
            self._stats.samples += len(samples)
            self._position, self.last_samples = following, samples
        except BaseException:
            self.close()  # the position stands, so the next pass starts from this batch
            raise
        return batch

    def _seek(self, position: Position) -> None:
        if position != self._position:
            self.close()
            self._position = position

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Naming the current epoch keeps the position."""
        if options.whole("epoch", epoch, 0, 2**63) != self.epoch:
            self._seek(Position(int(epoch), 0))

    def seek(self, epoch: int, step: int) -> None:
        """Go to where `step` batches of `epoch` have been delivered, for a trainer that keeps count by itself."""
        delivered = options.whole("step", step, 0, max(len(self) - 1, 0)) * self.batch_size * self.world_size
        self._seek(Position(options.whole("epoch", epoch, 0, 2**63), delivered))
        self._resuming = True

    @property
    def samples_per_epoch(self) -> int:
        """Over all ranks, with GSES's new samples and without padding."""
        return len(self._share.plan)

    @property
    def bad_samples(self) -> list[str]:
        """What is wrong with each sample that this rank has replaced, with its shard and source file."""
        return list(self._bad.reasons.values())

    def stats(self, *, reset: bool = False) -> Stats:
        """Whether the loop waits for data, and on what, since the loader was made or last reset."""
        fetched = sum(dataset.files.fetched_bytes for dataset in self._data.datasets)
        stats = dataclasses.replace(self._stats, fetched_bytes=fetched - self._fetched_before)
        if reset:
            self._stats, self._fetched_before = Stats(), fetched
        return stats

    def _settings(self) -> dict[str, Any]:
        settings = {"dataset": self._data.fingerprint, "seed": self.seed, "train": self.train, "size": self.size}
        if streams := self._share.plan.streams:
            settings |= {"Remote.streams": streams.count, "Remote.window": streams.window}
        return settings | self._own_settings()

    def state_dict(self) -> dict[str, Any]:
        """The whole job's position, as plain JSON values. It counts delivered samples, never prefetched ones."""
        return states.save(self._position, self._settings(), self.augment)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state, with any number of ranks and any batch size."""
        self._seek(states.load(state, self._settings(), self.augment, len(self._share.plan)))
        self._resuming = True

    def close(self) -> None:
        """Release the pipeline and its threads. Iterating again starts a new one at the same position."""
        if self._feed:
            self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
