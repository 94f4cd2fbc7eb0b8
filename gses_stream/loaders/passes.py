"""A loader's one position, and what its iterators, peeks and seeks do to that."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gses_stream import options
from gses_stream.errors import GsesError
from gses_stream.loaders.stats import Stats
from gses_stream.plan.epochs import Position
from gses_stream.plan.schedule import ORIGIN, Timeline

_UNDONE_PEEKS = 2  # in a row


class _Peeks(NamedTuple):
    """Passes in a row that have each taken one batch."""

    start: Position
    passes: int
    are_over: bool = False  # the last one's iterator is gone, so it is no loop in its first step


class _Sampler(NamedTuple):
    set_epoch: Callable[[int], None]


class Passes(ABC):
    train: bool
    batch_sampler = None  # Lightning reads it wherever there is a `sampler`

    def __init__(self) -> None:
        self._position, self._anchor = ORIGIN.position, ORIGIN
        self._resuming = False
        self._latest_pass = self._callers_lead = 0
        self._peeks: _Peeks | None = None
        self._stats = Stats()

    @abstractmethod
    def _current_timeline(self, *, relied_on: bool = True) -> Timeline:
        """From the run's start."""

    @abstractmethod
    def _next_batch(self) -> Any:
        """Moves the position on."""

    @abstractmethod
    def _check_ranks_agree(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def _own_timeline(self, *, relied_on: bool = True) -> Timeline:
        """From the state that was loaded, if any."""
        return self._current_timeline(relied_on=relied_on).through(self._anchor)

    def __len__(self) -> int:
        """This rank's number of batches in a whole epoch. With a schedule, that is in the current one."""
        return self._own_timeline().steps_in(self.epoch)

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch. An evaluation pass starts over, unless a state was just loaded."""
        self._current_timeline()  # it may move the position
        start, peeks, _ = self._begin_pass()
        own_pass, first = self._latest_pass, self._position
        if not self._has_a_batch():
            return
        batch, second = self._next_batch(), self._position
        ends_epoch = first == start and not second.delivered
        if self.train:
            self._peeks = _Peeks(start, peeks + 1)
        try:
            yield from self._hand_over(batch, own_pass, ends_epoch)
        except GeneratorExit:
            if self._peeks and own_pass == self._latest_pass:
                self._peeks = self._peeks._replace(are_over=True)
            raise
        self._check_ranks_agree()  # only now, since one rank may peek at any loader
        if self._peeks and own_pass == self._latest_pass:
            self._jump(second if first == start else start)  # after a run of peeks, it owes the batches they passed
        while not ends_epoch and self._has_a_batch():
            batch = self._next_batch()
            if self._position == first != start:
                self._seek(second)
            ends_epoch = not self._position.delivered
            yield from self._hand_over(batch, own_pass, ends_epoch)

    def _begin_pass(self) -> _Peeks:
        """A peek is undone. A run of them moves on, since it may be a loop that trains on one batch of each pass."""
        if not self.train and not self._resuming:
            self._seek(Position(self.epoch, 0))
        peeks, self._peeks = self._peeks or _Peeks(self._position, 0), None
        self._resuming, self._latest_pass = False, self._latest_pass + 1
        if peeks.passes <= _UNDONE_PEEKS:
            self._seek(peeks.start)
        return peeks if peeks.start.epoch == self.epoch else peeks._replace(start=self._position)

    def _has_a_batch(self) -> bool:
        """If not, the epoch ends: only other ranks have samples left, or `drop_last` takes them."""
        if not (left := self._own_timeline().leg_at(self._position).share.positions(self._position.delivered)):
            self._jump(Position(self.epoch + 1, 0))
        return bool(left)

    def _hand_over(self, batch: Any, own_pass: int, is_last: bool) -> Iterator[Any]:
        handed_over = time.perf_counter()
        yield batch
        self._stats.consuming += time.perf_counter() - handed_over
        if own_pass != self._latest_pass and not is_last:
            raise GsesError(
                "another pass over this loader has begun since this one's last batch, as next(iter(loader)) within "
                "the loop would do. A loader has one position, so make a second loader for that"
            )

    def _seek(self, position: Position) -> None:
        if position != self._position:
            self.close()
            self._position = position

    def _jump(self, position: Position) -> None:
        """The next pass starts here, whatever was peeked at."""
        self._seek(position)
        self._peeks = None
        if position < self._anchor.position:
            self._anchor = ORIGIN

    @property
    def _before_peeks(self) -> Position:
        return self._peeks.start if self._peeks else self._position

    @property
    def _next_position(self) -> Position:
        is_undone = self._peeks and self._peeks.are_over and self._peeks.passes <= _UNDONE_PEEKS
        return self._before_peeks if is_undone else self._position

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._next_position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of an epoch. A loop need not call it, since each whole pass advances the epoch.

        Args:
            epoch: The epoch, counted from 0. Naming the current epoch keeps the position.
        """
        if options.whole("epoch", epoch, 0, 2**63) != self._before_peeks.epoch:
            self._jump(Position(int(epoch), 0))

    @property
    def sampler(self) -> _Sampler:
        """Offers `loader.sampler.set_epoch(n)`, for Lightning and for loops written for `DistributedSampler`.

        That call is like `set_epoch`, but it never leaves an epoch that was just resumed halfway. It takes `n` as the
        caller's name for that epoch, and counts later epochs on from there.
        """
        return _Sampler(self._follow_epoch)

    def _follow_epoch(self, epoch: int) -> None:
        """Lightning names the next epoch on resuming one that `max_steps` cut short, and stays ahead from then on."""
        epoch = options.whole("epoch", epoch, 0, 2**63)
        if self._resuming and self._position.delivered:
            self._callers_lead = epoch - self.epoch
        elif not epoch:  # another run
            self._callers_lead = 0
        self.set_epoch(max(epoch - self._callers_lead, 0))

    def seek(self, epoch: int, step: int) -> None:
        """Goes to a step within an epoch, for a trainer that keeps count by itself.

        Args:
            epoch: The epoch, counted from 0.
            step: The number of the epoch's batches that count as delivered.
        """
        epoch = options.whole("epoch", epoch, 0, 2**63)
        anchor = self._anchor if self._anchor.position <= (epoch, 0) else ORIGIN
        timeline = self._current_timeline().through(anchor)
        step = options.whole("step", step, 0, max(timeline.steps_in(epoch) - 1, 0))
        self._jump(timeline.position_in(epoch, step))
        self._anchor, self._resuming = anchor, True
