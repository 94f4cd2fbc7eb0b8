"""What an epoch holds, in which order, and each rank's part of it: a pure function of the seed and the epoch."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream import keys
from gses_stream.augment.gses import GSES
from gses_stream.augment.mutation import Mutation
from gses_stream.keys import Use

Indices = NDArray[np.intp]


class Position(NamedTuple):
    epoch: int
    delivered: int  # entries of that epoch, over all ranks


class Entry(NamedTuple):
    sample: int
    mutation: Mutation | None
    key: int  # for the draws of the other operators
    padding: bool
    crop: int  # which of the sample's crops this is


class Step(NamedTuple):
    entries: list[Entry]
    following: Position


def rarest_classes(labels: Indices, owners: Indices, sample_count: int) -> Indices:
    """For each sample, the rank of its class that fewest samples hold. Samples without objects rank last."""
    class_count = int(labels.max(initial=-1)) + 1
    held = np.unique(owners * class_count + labels) % max(class_count, 1)
    rarity = np.bincount(held, minlength=class_count).argsort(kind="stable").argsort()
    strata = np.full(sample_count, class_count)
    np.minimum.at(strata, owners, rarity[labels])
    return strata


@dataclass(frozen=True)
class Plan:
    sample_count: int
    seed: int
    train: bool
    gses: GSES | None = None
    strata: Indices | None = None
    fraction: float = 1.0
    crops: int = 1  # each entry comes this many times in a row

    @functools.cached_property
    def used(self) -> Indices:
        """The samples that take part. With one seed, a smaller fraction is within a larger one."""
        if self.fraction == 1:
            return np.arange(self.sample_count)
        shuffled = keys.permutation(keys.derive(self.seed, Use.FRACTION), self.sample_count)
        return np.sort(shuffled[: max(round(self.fraction * self.sample_count), 1)])

    @functools.cached_property
    def mutated_count(self) -> int:
        return round(self.gses.p * len(self.used)) if self.gses else 0

    @functools.cached_property
    def appends(self) -> bool:
        return self.gses is not None and self.gses.mode == "append"

    def __len__(self) -> int:
        return (len(self.used) + self.mutated_count * self.appends) * self.crops

    def chosen(self, draw: int) -> Indices:
        """The places in `used` that yield a mutated sample, in the order in which they take the distortions."""
        if not self.mutated_count:
            return np.arange(0)
        count = len(self.used)
        shuffled = keys.permutation(keys.derive(self.seed, Use.CHOICE, draw), count)
        if self.strata is None:
            return shuffled[: self.mutated_count].copy()
        # Even strides through the samples, grouped by stratum, take each stratum's share to within one.
        grouped = shuffled[self.strata[self.used[shuffled]].argsort(kind="stable")]
        start = keys.derive(self.seed, Use.STRATA_START, draw) % count
        return grouped[(start + np.arange(self.mutated_count) * count) // self.mutated_count]


class Epoch:
    """The first entries are the samples in use. Appended mutations follow them."""

    def __init__(self, plan: Plan, number: int) -> None:
        self._plan = plan
        number = number if plan.train else 0
        draw = 0 if plan.gses and plan.gses.fixed else number
        chosen, count = plan.chosen(draw), len(plan) // plan.crops
        self._samples = np.concatenate([plan.used, plan.used[chosen]]) if plan.appends else plan.used
        self._turns = np.full(count, -1, np.int32)
        self._turns[slice(len(plan.used), None) if plan.appends else chosen] = np.arange(plan.mutated_count)
        # Each draw carries on from the last one's turn, so the distortions left short rotate.
        self._first_turn = keys.derive(plan.seed, Use.CELL) + draw * plan.mutated_count
        self._pixel_key = keys.derive(plan.seed, Use.PIXELS, draw)
        self._entry_key = keys.derive(plan.seed, Use.ENTRY, number)
        order_key = keys.derive(plan.seed, Use.EPOCH_ORDER, number)
        self._order = keys.permutation(order_key, count) if plan.train else np.arange(count)

    def entries(self, positions: Indices) -> list[Entry]:
        """Positions past the end wrap round, as padding."""
        places, crops = np.divmod(positions % len(self._plan), self._plan.crops)
        numbers, gses = self._order[places], self._plan.gses
        samples = self._samples[numbers].tolist()
        mutations = [
            gses.mutation(self._first_turn + turn, keys.derive(self._pixel_key, sample)) if gses and turn >= 0 else None
            for sample, turn in zip(samples, self._turns[numbers].tolist(), strict=True)
        ]
        entry_keys, paddings = keys.derive_each(self._entry_key, numbers), positions >= len(self._plan)
        return list(map(Entry, samples, mutations, entry_keys.tolist(), paddings.tolist(), crops.tolist()))


@dataclass(frozen=True)
class Share:
    """One rank's part of a plan. Each step takes the next global batch, and deals it round the ranks."""

    plan: Plan
    batch_size: int
    rank: int
    world_size: int

    def positions(self, delivered: int) -> range:
        """This rank's positions in the rest of the epoch. Training pads so that every rank has as many."""
        total = len(self.plan)
        end = total + (delivered - total) % self.world_size if self.plan.train else total
        return range(delivered + self.rank, end, self.world_size)

    def __len__(self) -> int:
        return -(-len(self.positions(0)) // self.batch_size)

    def _in_runs(self, dealt: range) -> Indices:
        """As many positions of the same step, but adjacent ones, so that one rank cuts a sample's crops."""
        first, total = dealt.start - self.rank, len(self.plan)
        each, extra = divmod(min(self.batch_size * self.world_size, total - first), self.world_size)
        positions = np.array(dealt)
        real = positions < total
        positions[real] = first + self.rank * each + min(self.rank, extra) + np.arange(real.sum())
        return positions

    def steps(self, start: Position) -> Iterator[Step]:
        """Every step from `start` on, through all later epochs."""
        number, delivered = start
        while remaining := self.positions(delivered):
            epoch = Epoch(self.plan, number)
            while remaining:
                batch, remaining = remaining[: self.batch_size], remaining[self.batch_size :]
                delivered += self.batch_size * self.world_size
                if not remaining:
                    number, delivered = number + 1, 0
                positions = self._in_runs(batch) if self.plan.crops > 1 else np.array(batch)
                yield Step(epoch.entries(positions), Position(number, delivered))
