"""What an epoch holds, in which order, and each rank's part of it: a pure function of the seed and the epoch."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gses_stream import keys
from gses_stream.columns import Integers
from gses_stream.keys import Use
from gses_stream.plan.orders import Groups, Streams
from gses_stream.plan.weights import Weights

Indices = NDArray[np.integer]
_ENTRIES_AT_ONCE = 256  # for fewer, NumPy's calls cost more than their work


class Position(NamedTuple):
    epoch: int
    delivered: int  # entries of that epoch, over all ranks


class Mutating(Protocol):
    """What a plan needs of an operator such as GSES."""

    @property
    def p(self) -> float: ...
    @property
    def appends(self) -> bool: ...
    @property
    def fixed(self) -> bool: ...
    @property
    def cell_count(self) -> int: ...
    def acts_in(self, epoch: int) -> bool: ...


class Entries(NamedTuple):
    sample: Integers
    cell: Integers  # which distortion and severity the sample gets, or -1
    pixel_key: keys.Keys  # for that distortion's draws
    key: keys.Keys  # for the draws of the other operators
    padding: NDArray[np.bool_]
    crop: Integers  # which of the sample's crops this is
    position: Integers


Usable = Callable[[Indices], NDArray[np.bool_]]  # of samples


class Step(NamedTuple):
    entries: Entries
    start: int  # the entries that were delivered before it
    following: Position
    epoch: "Epoch"
    is_last: bool  # this rank's, of the epoch. In evaluation other ranks may have one more.


@dataclass(frozen=True)
class Plan:
    sample_count: int
    seed: int
    train: bool
    mutator: Mutating | None = None
    strata: Indices | None = None
    fraction: float = 1.0
    crops: int = 1  # each entry comes this many times in a row
    subset: Indices | None = None  # the only samples that may take part, in rising order
    streams: Streams | None = None  # None shuffles globally
    groups: Groups | None = None
    weights: Weights | None = None  # of the used samples; None takes each once

    @functools.cached_property
    def _used(self) -> Indices | None:
        """The samples that take part, unless all do. With one seed, a smaller fraction is within a larger one."""
        if self.fraction == 1:
            return self.subset
        count = self.sample_count if self.subset is None else len(self.subset)
        places = keys.permutation(keys.derive(self.seed, Use.FRACTION), count)[: max(round(self.fraction * count), 1)]
        return np.sort(places if self.subset is None else self.subset[places])

    @functools.cached_property
    def used_count(self) -> int:
        return self.sample_count if self._used is None else len(self._used)

    def used(self, places: Indices) -> Indices:
        """The samples at these places among those that take part."""
        return places if self._used is None else self._used[places]

    @functools.cached_property
    def member_count(self) -> int:
        """An epoch's members are the used samples, each as often as it comes in that epoch."""
        return self.weights.total if self.weights else self.used_count

    @functools.cached_property
    def _queue(self) -> Indices:
        """The order in which the used samples take their turns. A share of remote ones lies in few blocks."""
        assert self.weights
        key, count = keys.derive(self.seed, Use.SAMPLING_ORDER), self.used_count
        if self.streams:
            return self.weights.by_kind(self.streams.block_by_block(key, self.used(np.arange(count, dtype=np.int32))))
        return self.weights.by_kind(keys.permutation(key, count))

    def members(self, epoch: int) -> Indices | None:
        """The samples, unless they are the used ones."""
        if not self.weights:
            return None
        key = keys.derive(self.seed, Use.SAMPLING_SHARE, epoch)
        return self.used(self._queue[self.weights.places(key, epoch)])

    def samples_at(self, places: Indices, members: Indices | None) -> Indices:
        return self.used(places) if members is None else members[places]

    @functools.cached_property
    def mutated_count(self) -> int:
        return round(self.mutator.p * self.member_count) if self.mutator else 0

    @functools.cached_property
    def appends(self) -> bool:
        return self.mutator is not None and self.mutator.appends

    def __len__(self) -> int:
        return (self.member_count + self.mutated_count * self.appends) * self.crops

    def chosen(self, draw: int, members: Indices | None = None) -> Indices:
        """The places, among the members, that yield a mutated one, in the order of their turns."""
        if not self.mutated_count:
            return np.arange(0, dtype=np.int32)
        count = self.member_count
        shuffled = keys.permutation(keys.derive(self.seed, Use.CHOICE, draw), count)
        if self.strata is None:
            return shuffled[: self.mutated_count].copy()
        # Even strides through the samples, grouped by stratum, take each stratum's share to within one.
        grouped = shuffled[self.strata[self.samples_at(shuffled, members)].argsort(kind="stable")]
        start = keys.derive(self.seed, Use.STRATA_START, draw) % count
        return grouped[(start + np.arange(self.mutated_count) * count) // self.mutated_count]

    def turns(self, draw: int, members: Indices | None) -> Indices:
        """For each member, its turn among those that are mutated, or -1."""
        if members is not None and self.mutator and self.mutator.fixed:  # a sample's fate holds whenever it comes
            places = members if self._used is None else self._used.searchsorted(members)
            return replace(self, weights=None).turns(draw, None)[places]
        chosen, turns = self.chosen(draw, members), np.full(self.member_count, -1, np.int32)
        turns[chosen] = np.arange(len(chosen), dtype=np.int32)
        return turns


class Epoch:
    """The first entries are the members. Appended mutations follow them."""

    def __init__(self, plan: Plan, number: int) -> None:
        self.plan, self.number = plan, number
        number = number if plan.train else 0
        self._is_fixed = plan.mutator is not None and plan.mutator.fixed
        self._is_plain = plan.mutator is None or not plan.mutator.acts_in(number)
        draw = 0 if self._is_fixed else number
        self._members = members = plan.members(number)
        self._appended: Indices = np.arange(0, dtype=np.int32)  # samples
        self._turns = None
        if plan.appends:
            members = members if draw == number else plan.members(draw)
            self._appended = plan.samples_at(plan.chosen(draw, members), members)
        elif plan.mutated_count:
            self._turns = plan.turns(draw, members)
        self.streams = plan.streams
        if plan.streams and self._members is not None:
            self.streams = plan.streams.holding(np.concatenate([self._members, self._appended]))
        # Each draw carries on from the last one's turn, so the distortions left short rotate.
        self._first_turn = keys.derive(plan.seed, Use.CELL) + draw * plan.mutated_count
        self._pixel_key = keys.derive(keys.derive(plan.seed, Use.PIXELS, draw))
        self._entry_key = keys.derive(plan.seed, Use.ENTRY, number)
        self._order = self._ordered(keys.derive(plan.seed, Use.EPOCH_ORDER, number))

    def _samples(self, numbers: Indices) -> Indices:
        count = self.plan.member_count
        samples, is_appended = self.plan.samples_at(np.minimum(numbers, count - 1), self._members), numbers >= count
        samples[is_appended] = self._appended[numbers[is_appended] - count]
        return samples

    def _ordered(self, key: int) -> Indices:
        plan, count = self.plan, len(self.plan) // self.plan.crops
        if not plan.train:
            return np.arange(count, dtype=np.int32)
        if not (plan.streams or plan.groups):
            return keys.permutation(key, count)
        samples = self._samples(np.arange(count, dtype=np.int32))
        order = self.streams.order(key, samples) if self.streams else keys.permutation(key, count)
        return plan.groups.regroup(order, samples, self.number) if plan.groups else order

    def _numbers(self, positions: Indices) -> Indices:
        return self._order[positions % len(self.plan) // self.plan.crops]

    def samples(self, positions: Indices) -> Indices:
        return self._samples(self._numbers(positions))

    def entries(self, positions: Integers) -> Entries:
        """Positions past the end wrap round, as padding."""
        plan, numbers = self.plan, self._numbers(positions)
        samples, cell_count = self._samples(numbers).astype(np.int64), plan.mutator.cell_count if plan.mutator else 1
        turns = (numbers - plan.member_count if self._turns is None else self._turns[numbers]).astype(np.int64)
        # Outside the mutator's epochs its appended entries stay, unchanged, so that all epochs have one length.
        cells = np.where((turns < 0) | self._is_plain, -1, (self._first_turn % cell_count + turns) % cell_count)
        # A sample that comes several times gets other pixels each time.
        distinct = numbers if plan.weights and not self._is_fixed else samples
        own_keys = keys.derive_each(self._pixel_key, distinct), keys.derive_each(self._entry_key, numbers)
        return Entries(samples, cells, *own_keys, positions >= len(plan), positions % plan.crops, positions)

    def nearby(self, positions: Integers, key: keys.Keys, usable: Usable | None) -> Integers:
        """For each, a random usable entry's position. With remote data the node has its bytes at about that time."""
        plan, count = self.plan, len(self._order)
        found, rows = positions.copy(), np.arange(len(positions))
        places, crops = np.divmod(positions % len(plan), plan.crops)
        for attempt in range(10_000):
            key = keys.derive(key, attempt)
            # After a few tries, the neighbours are likely to be as bad as the entry.
            streams = self.streams if attempt < 8 else None
            others = (streams.near(places[rows], count, key) if streams else keys.below(key, count)) * plan.crops
            is_usable = usable(self.samples(others)) if usable else np.ones(len(rows), bool)
            found[rows[is_usable]] = (others + crops[rows])[is_usable]
            if not len(rows := rows[~is_usable]):
                break
            key = key[~is_usable]
        return found


@dataclass(frozen=True)
class Share:
    """One rank's part of a plan. Each step takes the next global batch, and deals it round the ranks."""

    plan: Plan
    batch_size: int
    rank: int
    world_size: int
    drop_last: bool = False

    def positions(self, delivered: int) -> range:
        """This rank's positions in the rest of the epoch. Training pads or drops, so that every rank has as many."""
        end = len(self.plan)
        if self.drop_last:
            end -= (end - delivered) % self.global_batch
        elif self.plan.train:
            end += (delivered - end) % self.world_size
        return range(delivered + self.rank, end, self.world_size)

    def steps_left(self, delivered: int) -> int:
        return -(-len(self.positions(delivered)) // self.batch_size)

    def __len__(self) -> int:
        return self.steps_left(0)

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @property
    def deals_in_turn(self) -> bool:
        return self.plan.crops == 1 and not self.plan.groups

    def dealt(self, positions: range) -> Integers:
        """What the rank takes for some whole steps of `positions`."""
        dealt = np.arange(positions.start, positions.stop, positions.step)
        if self.deals_in_turn:
            return dealt
        # As many from each step, but adjacent ones, so that a sample's crops or a group stay with one rank.
        total, global_batch = len(self.plan), self.global_batch
        steps, places = np.divmod(np.arange(len(dealt)), self.batch_size)
        firsts = positions.start - self.rank + steps * global_batch
        each, extra = np.divmod(np.minimum(global_batch, total - firsts), self.world_size)
        return np.where(dealt < total, firsts + self.rank * each + np.minimum(self.rank, extra) + places, dealt)

    def steps(self, start: Position) -> Iterator[Step]:
        """Every step from `start` on, through all later epochs."""
        number, delivered = start
        at_once = self.batch_size * max(_ENTRIES_AT_ONCE // self.batch_size, 1)
        while remaining := self.positions(delivered):
            epoch, end = Epoch(self.plan, number), min(remaining.stop, len(self.plan))
            while remaining:
                run, remaining = remaining[:at_once], remaining[at_once:]
                entries = epoch.entries(self.dealt(run))
                for first in range(0, len(run), self.batch_size):
                    before, delivered = delivered, delivered + self.global_batch
                    # In evaluation the other ranks may have a step left, and a state speaks for them too.
                    following = Position(number, delivered) if delivered < end else Position(number + 1, 0)
                    own = Entries._make([column[first : first + self.batch_size] for column in entries])
                    yield Step(own, before, following, epoch, not remaining and first + self.batch_size >= len(run))
            number, delivered = number + 1, 0
            del epoch  # before the next is built, since each takes some bytes for every sample
