"""What every loader shares: its data, its plan, its place in the epoch, and its state."""

import copy
import dataclasses
import hashlib
import itertools
import logging
import math
import os
import weakref
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch

from gses_stream import limits, options
from gses_stream.drawing.sheet import TILE_SIDE, Preview
from gses_stream.errors import DataError, OptionError
from gses_stream.labels.fields import Wanted, settled, wanted_fields
from gses_stream.loaders import environment, launchers, previewing, states, trials
from gses_stream.loaders.augment import checked_operators, refuse_foreign_arguments
from gses_stream.loaders.faults import BadSamples
from gses_stream.loaders.feed import Feed
from gses_stream.loaders.memory_cache import MemoryCache
from gses_stream.loaders.passes import Passes
from gses_stream.loaders.spec import AnySample, Shown, Spec
from gses_stream.loaders.stats import Stats
from gses_stream.ops.distorting import Mutator
from gses_stream.plan.epochs import Plan, Position, Share
from gses_stream.plan.orders import Streams, default_stream_count
from gses_stream.plan.sampling import Sampling, rarest_classes, weighted
from gses_stream.plan.schedule import ORIGIN, Anchor, Leg, Sizes, Stage, Timeline
from gses_stream.remote import Remote
from gses_stream.store.mixture import Mixture
from gses_stream.store.opening import Shards, anchored, open_shards, remote_of
from gses_stream.store.overlap import report_overlap
from gses_stream.store.records import Id, Task

LOADER_NAMES = {
    "detection": "DetectionLoader",
    "classification": "ClassificationLoader",
    "images": "ClassificationLoader",
    "pairs": "RestorationLoader",
}
_Operator = TypeVar("_Operator")


class Loader(Passes, Generic[AnySample]):
    """The methods and attributes that the three loaders share. One pass over a loader is one epoch.

    `len(loader)` is this rank's number of batches in a whole epoch. Each argument of a loader is also a read-only
    attribute. A loader is a context manager, which calls `close` on leaving.

    Attributes:
        last_samples: A record for each sample of the batch just yielded, which says where the sample came from and what
            was done to it. The records are `Sample`s, `DetectionSample`s or `PairSample`s.
    """

    _OFFERS: ClassVar[str | None] = None  # for `Operator.needs`
    _TASKS: ClassVar[tuple[Task, ...]]
    _READ_ONLY: ClassVar[frozenset[str]] = frozenset(
        {"shards", "batch_size", "size", "augment", "train", "seed", "drop_last", "remote", "max_bad_samples"}
        | {"device", "rank", "world_size", "num_threads", "memory_cache_gb", "categories", "classes", "class_ids"}
        | {"epoch", "samples_per_epoch", "bad_samples", "sampling", "sampler", "batch_sampler", "fields"}
    )

    def __new__(cls, *_: Any, **arguments: Any) -> Self:
        refuse_foreign_arguments(cls, arguments)
        return super().__new__(cls)

    def __init__(
        self,
        shards: Shards,
        *,
        batch_size: int,
        size: options.Size | None,
        augment: Iterable[object],
        train: bool,
        seed: int | None,
        drop_last: bool,
        sampling: Sampling | None,
        device: environment.Device,
        rank: int | None,
        world_size: int | None,
        num_threads: int | None,
        remote: Remote | None,
        max_bad_samples: int,
        memory_cache_gb: float,
        fields: Wanted,
        schedule: tuple[Stage, ...] = (),
    ) -> None:
        super().__init__()
        self.batch_size = options.whole("batch_size", batch_size, 1, limits.MAX_BATCH)
        self.size = None if size is None else options.short_size("size", size)
        first = Sizes(0, self.size, self.batch_size)
        self._stages = tuple(itertools.accumulate(schedule, Sizes.followed_by, initial=first))
        self.train, self.drop_last = options.flag("train", train), options.flag("drop_last", drop_last)
        self.augment = checked_operators(augment, self._OFFERS, self.train)
        if drop_last and not train:
            raise OptionError("drop_last=True needs train=True, since it would leave samples out of a score")
        self.sampling, wanted = sampling, wanted_fields("fields", fields)
        self._seed = 0 if seed is None else options.seed(seed)
        self._has_own_seed, self._has_loaded, self._is_compared = seed is not None, False, False
        self._placement = environment.Placement(rank, world_size, device, num_threads)
        if not isinstance(remote, Remote | None):
            raise OptionError(f"remote must be a gs.Remote(...), not a {type(remote).__name__}")
        self.remote, self.max_bad_samples = remote, options.whole("max_bad_samples", max_bad_samples, 0)
        self.memory_cache_gb = options.number("memory_cache_gb", memory_cache_gb, 0, limits.MAX_CACHE_GB)
        self._data = data = open_shards(shards, remote, "pairs" in self._TASKS)
        self.shards, self._fingerprints = anchored(shards), (data.fingerprint, data.label_fingerprint)
        if data.task not in self._TASKS:
            raise OptionError(
                f"{data.place} is of the kind {data.task!r}; open it with gs.{LOADER_NAMES.get(data.task)}"
            )
        for dataset in () if max_bad_samples else data.datasets:
            dataset.check_shards()
        report_overlap(data)
        self.last_samples: list[AnySample] = []
        self._mixing_stops: int | None = None
        self._feed: Feed[AnySample] | None = None
        self._fed: tuple[options.Size | None, int] | None = None  # its size and batch size
        self._divided_for: tuple[environment.Place, int] | None = None
        self._fetched_before, self._is_preview, self._has_one_pass = 0, False, False
        self._current_timeline(relied_on=False)
        self._fields = settled(wanted, data, self._plan.subset)
        self.fields = tuple(each.name for each in wanted)

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._READ_ONLY and (hasattr(type(self), name) or vars(self).get(name, value) != value):
            remedy = "call set_epoch" if name == "epoch" else "make a new loader"
            raise OptionError(f"a loader's {name} cannot be changed; {remedy}")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the cached properties, which hold all that comes from the shards. A copy opens those again."""
        kind = type(self)
        kept = {name: each for name, each in vars(self).items() if type(getattr(kind, name, 0)) is not cached_property}
        kept |= dict.fromkeys(["_feed", "_fed", "_share", "_timeline", "_read_ahead", "_divided_for", "_peeks"])
        return kept | {"_position": self._next_position, "_stats": Stats(), "_fetched_before": 0, "_is_compared": False}

    @cached_property
    def _data(self) -> Mixture:
        data = open_shards(self.shards, self.remote, "pairs" in self._TASKS)
        if (data.fingerprint, data.label_fingerprint) != self._fingerprints:
            raise DataError(f"{data.place} has changed since the loader was made")
        return data

    @cached_property
    def _bad(self) -> BadSamples:
        return BadSamples(self._data, self.max_bad_samples)

    @cached_property
    def _cache(self) -> MemoryCache | None:
        return MemoryCache(round(1e9 * self.memory_cache_gb)) if self.memory_cache_gb else None

    @property
    def categories(self) -> list[dict[str, Any]]:
        """Each class's record, in the order of the labels: its `id`, its `name`, and what else the source says."""
        return self._data.classes

    @cached_property
    def classes(self) -> list[str]:
        """The class names, in the order of the labels."""
        return [each["name"] for each in self.categories]

    @cached_property
    def class_ids(self) -> list[Id]:
        """The source's id of each class, in the order of the labels."""
        return [each["id"] for each in self.categories]

    @property
    def rank(self) -> int:
        """This loader's rank. Once the rank has been read, it cannot change."""
        return self._placement.current(relied_on=True).rank

    @property
    def world_size(self) -> int:
        """The number of ranks that share each epoch. Once the number has been read, it cannot change."""
        return self._placement.current(relied_on=True).world_size

    @property
    def device(self) -> torch.device:
        """The device on which images are decoded and augmented, and on which batches arrive."""
        return self._placement.current(relied_on=False).device

    @property
    def num_threads(self) -> int:
        """The number of CPU threads that the loader works with."""
        return self._placement.current(relied_on=False).threads

    @property
    def seed(self) -> int:
        """The seed in use: the loader's own, a loaded state's, a trainer's, or else 0."""
        return self._seed

    def adopt_seed(self, seed: int) -> None:
        """Offers a trainer's seed to the loader. Call it before the first batch.

        Only a training loader that has no seed of its own and has loaded no state takes the seed.

        Args:
            seed: The trainer's seed, which must be the same on every rank.
        """
        if options.seed(seed) != self._seed and self.train and not (self._has_own_seed or self._has_loaded):
            self._seed = int(seed)
            self._jump(Position(self._before_peeks.epoch, 0))

    @abstractmethod
    def _spec(self) -> Spec[AnySample]: ...

    def _adapt_plan(self, plan: Plan) -> Plan:
        return plan

    def _own_settings(self) -> dict[str, Any]:
        """What else decides the samples, and so must match when a state is loaded."""
        return {}

    def _shapes(self, numbers: np.ndarray) -> np.ndarray:
        """Rows with each sample's height and width. A pair's are of the degraded image's part that is aligned."""
        return self._data.rows(numbers, 1)["aligned"] if self._data.side_count > 1 else self._data.rows(numbers)

    def _check_stackable(self) -> None:
        for size in dict.fromkeys(each.size for each in self._stages if each.batch_size > 1):
            trials.check_stackable(dataclasses.replace(self._spec(), size=size), self._shapes)

    def _operator(self, kind: type[_Operator]) -> _Operator | None:
        return next((operator for operator in self.augment if isinstance(operator, kind)), None)

    @cached_property
    def _streams(self) -> Streams | None:
        if not (remote := remote_of(self.shards, self.remote) or (Remote() if self._data.is_remote else None)):
            return None
        starts = self._data.block_starts
        return Streams(starts, remote.streams or default_stream_count(len(starts) - 1), remote.window)

    @cached_property
    def _plan(self) -> Plan:
        """For the seed 0."""
        mutator, data, strata = self._operator(Mutator), self._data, None  # type: ignore[type-abstract]
        if mutator and mutator.appends and not self.train:
            raise OptionError(
                f'train=False yields each sample once, so {type(mutator).__name__} cannot append; use mode="replace"'
            )
        if mutator and mutator.class_aware:
            if not data.classes:
                raise OptionError(f"class_aware=True needs classes, and {data.place} has none")
            strata = rarest_classes(self._classes_held, len(data.classes), len(data))
        streams = self._streams if self.train else None
        plan = self._adapt_plan(Plan(len(data), 0, self.train, mutator, strata, streams=streams))
        return weighted(plan, data, self.sampling, self._classes_held)

    def _classes_held(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return self._data.classes_held()

    def _current_timeline(self, *, relied_on: bool = True) -> Timeline:
        """This rank's steps, by the process's place and the seed as they are now."""
        place = self._placement.current(relied_on=relied_on)
        if (place, self._seed) != self._divided_for:
            self._divide_the_work(place)
            self.close()
            if self._divided_for and place.device != self._divided_for[0].device:
                vars(self).pop("_cache", None)
            self._feed, self._divided_for = None, (place, self._seed)
            self._jump(self._before_peeks)
        return self._timeline

    def _divide_the_work(self, place: environment.Place) -> None:
        plan = dataclasses.replace(self._plan, seed=self._seed)
        self._share = Share(plan, self.batch_size, place.rank, place.world_size, self.drop_last)
        if self.drop_last and (shortfall := self._shortfall()):
            raise OptionError(f"drop_last=True leaves no batch: {shortfall}")
        if plan.streams and self._share.deals_in_turn:  # neighbouring ranks, and so a node's, share their streams
            kinds = math.gcd(place.world_size, plan.streams.count)
            kind, turn = divmod(place.rank, place.world_size // kinds)
            self._share = dataclasses.replace(self._share, rank=turn * kinds + kind)
        self._timeline = Timeline(self._share, self._stages)
        # The largest steps need the most of a remote cache, so that one which is too small is refused now.
        self._prepare_reading(
            max((each.share for each in self._timeline.legs), key=lambda each: each.batch_size), place
        )

    def _shortfall(self) -> str | None:
        """What to say if an epoch is shorter than a step."""
        samples, step = len(self._plan), self._share.world_size * max(each.batch_size for each in self._stages)
        if not 0 < samples < step:
            return None
        return (
            f"an epoch has {samples:,} samples, and a step takes {step:,} over all ranks. To fill it, repeat the "
            f"dataset, as in {{shards: {-(step // -samples) * math.ceil(max(self._data.repeats))}}}"
        )

    def _prepare_reading(self, share: Share, place: environment.Place) -> None:
        self._read_ahead = None
        if self._streams and self._data.is_remote and not self._is_preview:  # which needs no later blocks
            from gses_stream.loaders.read_ahead import ReadAhead  # local shards need no fsspec

            self._read_ahead = ReadAhead(self._data, share, self._streams, place.nodes)

    def _check_ranks_agree(self) -> None:
        """With a seed each, the ranks would take their shares of different orders. A trainer's seed is rank 0's."""
        if self._is_compared or not (self.train and self._has_own_seed):
            return
        self._is_compared = True
        if self.world_size == 1 or (self.rank, self.world_size) != launchers.process_group():
            return
        alike = self.batch_size, self.state_dict()["settings"] | {"seed": None}
        first = launchers.first_offer(hashlib.sha256(repr(alike).encode()).hexdigest(), str(self._seed))
        if first != str(self._seed):
            raise OptionError(
                f"this loader has seed={self._seed} on rank {self.rank} and seed={first} on another, so the ranks "
                "would repeat some samples and miss others. Give all ranks the same seed: each still gets its own "
                "samples and draws. If a rank reads by itself, give its loader world_size=1"
            )

    def _new_feed(self, leg: Leg) -> Feed[AnySample]:
        if self.train:
            self._placement.check_is_alone_or_joined()
        if self.train and not (self._fed or self.rank or self._is_preview) and (shortfall := self._shortfall()):
            logging.getLogger("gses_stream").warning("Batches will be short: %s", shortfall)
        self._prepare_reading(leg.share, self._placement.current(relied_on=True))
        spec = dataclasses.replace(self._spec(), size=leg.size, fields=self._fields, is_preview=self._is_preview)
        trials.check_working_size(spec)
        parts = leg.share, self.device, self.num_threads, self._bad, self._read_ahead, self._mixing_stops
        weakref.finalize(self, (feed := Feed(spec, *parts, self._cache, self._has_one_pass)).stop)
        return feed

    def _next_batch(self) -> Any:
        leg = self._timeline.through(self._anchor).leg_at(self._position)
        if self._feed is None or self._fed != (leg.size, leg.share.batch_size):
            self.close()  # what it has read ahead has the last stage's sizes
            self._feed, self._fed = self._new_feed(leg), (leg.size, leg.share.batch_size)
        try:
            batch, samples, following = self._feed.next(self._position, self._stats)
            self._stats.batches += 1
            self._stats.samples += len(samples)
            self._position, self.last_samples = following, samples
        except BaseException:
            self.close()  # the position stands, so the next pass starts from this batch
            raise
        return batch

    def _only_pass(self, cache: MemoryCache | None) -> Iterator[Any]:
        """For a loader that is then dropped, so it reads nothing ahead for a next pass. The cache outlasts it."""
        vars(self).update(_cache=cache or self._cache, _has_one_pass=True)
        return iter(self)

    def _twin(self) -> Self:
        """At the same position. It opens the shards by itself, since closing a pipeline interrupts its downloads."""
        twin = copy.copy(self)
        vars(twin).update(_placement=copy.copy(self._placement), _plan=self._plan, _cache=None, _is_preview=True)
        twin._bad.reasons |= self._bad.reasons
        twin._current_timeline()
        return twin

    def _coming(self) -> Iterator[Shown]:
        while self._has_a_batch() or self._has_a_batch():  # the second looks in the next epoch
            yield from self._next_batch()

    def preview(self, count: int = 16, *, side: int = TILE_SIDE, font: str | os.PathLike[str] | None = None) -> Preview:
        """Draws the samples that come next on this rank, with their labels. It changes nothing in the loader.

        Args:
            count: The number of samples. They may reach into the next epoch, but are never more than an epoch has.
            side: The longer side of each picture, in pixels.
            font: A TrueType or OpenType file, for names that are not in Latin letters.

        Returns:
            The pictures, on one sheet.
        """
        count = options.whole("count", count, 1, limits.MAX_PREVIEWED)
        with self._twin() as twin:
            if not (held := len(twin._share.positions(0))):
                raise OptionError(f"rank {twin.rank} has no sample to draw")
            return previewing.drawn_sheet(itertools.islice(twin._coming(), min(count, held)), side, font)

    @property
    def samples_per_epoch(self) -> int:
        """The number of samples in an epoch, over all ranks.

        It includes the samples that GSES adds. It excludes padding, and the samples that `drop_last` leaves out.
        """
        return self._own_timeline().room_in(self.epoch) if self.drop_last else len(self._plan)

    @property
    def bad_samples(self) -> list[str]:
        """A message for each bad sample that this rank has replaced, with the fault, the shard and the source file."""
        return list(self._bad.reasons.values())

    def stats(self, *, reset: bool = False) -> Stats:
        """Tells whether the training loop waits for data, and for which stage.

        Args:
            reset: Start counting from zero after this call.

        Returns:
            The counts and times since the loader was made or last reset.
        """
        fetched = sum(dataset.files.fetched_bytes for dataset in self._data.datasets)
        stats = dataclasses.replace(self._stats, fetched_bytes=fetched - self._fetched_before)
        stats.cached_bytes = self._cache.bytes if self._cache else 0
        if reset:
            self._stats, self._fetched_before = Stats(), fetched
        return stats

    def _settings(self) -> dict[str, Any]:
        settings = {"dataset": self._data.fingerprint, "seed": self.seed, "train": self.train, "size": self.size}
        if streams := self._plan.streams:
            settings |= {"Remote.streams": streams.count, "Remote.window": streams.window}
        if later := self._stages[1:]:  # without the batch sizes, which may differ as `batch_size` may
            settings["schedule"] = [{"from_step": each.from_step, "size": each.size} for each in later]
        return settings | (self.sampling.settings() if self.sampling else {}) | self._own_settings()

    def state_dict(self) -> dict[str, Any]:
        """Saves the position of the whole job, so any one rank's state serves all ranks.

        Returns:
            Plain JSON values: the epoch, the number of samples delivered in it, and the settings that decide the
                samples. Batches that were only prepared ahead do not count.
        """
        state = states.save(self._next_position, self._settings(), self._data.label_fingerprint, self.augment)
        if len(self._stages) > 1:
            state["step"] = self._own_timeline(relied_on=False).step_at(self._next_position)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from a saved position. A loader that was given no seed takes the state's.

        Args:
            state: What `state_dict` returned, on any number of ranks and with any batch size.

        Raises:
            OptionError: If the state is from other data, or from settings that give other samples.
        """
        settings = self._settings() | ({} if self._has_own_seed else {"seed": None})
        position, seed = states.load(state, settings, self._data.label_fingerprint, self.augment, len(self._plan))
        is_staged = len(self._stages) > 1
        anchor = Anchor(position, options.whole("the state's step", state.get("step"), 0)) if is_staged else ORIGIN
        self._jump(position)
        self._seed, self._anchor = seed, anchor
        self._resuming = self._has_loaded = True

    def close(self) -> None:
        """Releases the pipeline and its threads. Iterating again starts a new pipeline at the same position."""
        if self._feed:
            self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
