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

    @functools.cached_property
    def mutated_count(self) -> int:
        return round(self.gses.p * self.sample_count) if self.gses else 0

    @functools.cached_property
    def appends(self) -> bool:
        return self.gses is not None and self.gses.mode == "append"

    def __len__(self) -> int:
        return self.sample_count + self.mutated_count * self.appends

    def chosen(self, draw: int) -> Indices:
        """The samples that yield a mutated one, in the order in which they take the distortions."""
        if not self.mutated_count:
            return np.arange(0)
        shuffled = keys.permutation(keys.derive(self.seed, Use.CHOICE, draw), self.sample_count)
        if self.strata is None:
            return shuffled[: self.mutated_count].copy()
        # Even strides through the samples, grouped by stratum, take each stratum's share to within one.
        grouped = shuffled[self.strata[shuffled].argsort(kind="stable")]
        start = keys.derive(self.seed, Use.STRATA_START, draw) % self.sample_count
        return grouped[(start + np.arange(self.mutated_count) * self.sample_count) // self.mutated_count]


class Epoch:
    """Entries below the sample count are the stored samples. Appended mutations follow them."""

    def __init__(self, plan: Plan, number: int) -> None:
        self._plan = plan
        number = number if plan.train else 0
        draw = 0 if plan.gses and plan.gses.fixed else number
        self._chosen = plan.chosen(draw)
        self._turns = np.full(len(plan), -1, np.int32)
        self._turns[slice(plan.sample_count, None) if plan.appends else self._chosen] = np.arange(plan.mutated_count)
        # Each draw carries on from the last one's turn, so the distortions left short rotate.
        self._first_turn = keys.derive(plan.seed, Use.CELL) + draw * plan.mutated_count
        self._pixel_key = keys.derive(plan.seed, Use.PIXELS, draw)
        self._entry_key = keys.derive(plan.seed, Use.ENTRY, number)
        order_key = keys.derive(plan.seed, Use.EPOCH_ORDER, number)
        self._order = keys.permutation(order_key, len(plan)) if plan.train else np.arange(len(plan))

    def entries(self, positions: Indices) -> list[Entry]:
        """Positions past the end wrap round, as padding."""
        numbers = self._order[positions % len(self._order)]
        turns, entry_keys = self._turns[numbers].tolist(), keys.derive_each(self._entry_key, numbers).tolist()
        paddings = (positions >= len(self._order)).tolist()
        gses, entries = self._plan.gses, []
        for number, turn, key, padding in zip(numbers.tolist(), turns, entry_keys, paddings, strict=True):
            if gses and turn >= 0:
                sample = int(self._chosen[turn])
                mutation = gses.mutation(self._first_turn + turn, keys.derive(self._pixel_key, sample))
                entries.append(Entry(sample, mutation, key, padding))
            else:
                entries.append(Entry(number, None, key, padding))
        return entries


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
                yield Step(epoch.entries(np.array(batch)), Position(number, delivered))
