"""Sizes and batch sizes that change at given steps of a run, and where in the epochs each step falls."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gses_stream import limits, options
from gses_stream.errors import OptionError
from gses_stream.plan.epochs import Position, Share


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A change of the crop size or the batch size in progressive training, for a `RestorationLoader`'s `schedule`.

    Args:
        from_step: The number of batches that each rank takes before the stage begins, counted over all epochs.
        size: The loader's `size` from that step on. None keeps the earlier one.
        batch_size: The loader's `batch_size` from that step on. None keeps the earlier one.
    """

    from_step: int
    size: options.Size | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        options.settle(self, from_step=options.whole("from_step", self.from_step, 1))
        if self.size is None and self.batch_size is None:
            raise OptionError("a Stage needs a size, a batch_size or both")
        if self.size is not None:
            options.settle(self, size=options.short_size("size", self.size))
        if self.batch_size is not None:
            options.settle(self, batch_size=options.whole("batch_size", self.batch_size, 1, limits.MAX_BATCH))


def checked_schedule(schedule: object) -> tuple[Stage, ...]:
    stages = tuple(schedule) if isinstance(schedule, Iterable) else () if schedule is None else (schedule,)
    if not all(isinstance(each, Stage) for each in stages):
        raise OptionError(f"schedule must list stages, as in [gs.Stage(from_step=1000, size=160)], not {schedule!r}")
    if any(earlier.from_step >= later.from_step for earlier, later in itertools.pairwise(stages)):
        raise OptionError("schedule must list its stages by rising from_step")
    return stages


class Sizes(NamedTuple):
    """A `Stage` with nothing left open."""

    from_step: int
    size: options.Size | None
    batch_size: int

    def followed_by(self, stage: Stage) -> "Sizes":
        return Sizes(stage.from_step, stage.size or self.size, stage.batch_size or self.batch_size)


class Anchor(NamedTuple):
    """A position, and the number of steps that led to it."""

    position: Position
    step: int


ORIGIN = Anchor(Position(0, 0), 0)


class Leg(NamedTuple):
    """The steps of one stage."""

    start: Anchor
    share: Share
    size: options.Size | None

    def position_at(self, step: int) -> Position:
        (epoch, delivered), share, count = self.start.position, self.share, step - self.start.step
        if not count or count < share.steps_left(delivered):
            return Position(epoch, delivered + count * share.global_batch)
        epochs, rest = divmod(count - share.steps_left(delivered), len(share))
        return Position(epoch + 1 + epochs, rest * share.global_batch)

    def step_at(self, position: Position) -> int:
        ((epoch, delivered), step), share = self.start, self.share
        if position.epoch > epoch:
            step, delivered = step + share.steps_left(delivered) + (position.epoch - epoch - 1) * len(share), 0
        return step + (position.delivered - delivered) // share.global_batch


class Timeline:
    """A rank's steps from an anchor on. A state that was saved with other global batches needs an anchor of its own."""

    def __init__(self, share: Share, stages: Sequence[Sizes], anchor: Anchor = ORIGIN) -> None:
        self._share, self._stages, self._anchor = share, stages, anchor
        current = sum(each.from_step <= anchor.step for each in stages) - 1
        self.legs: list[Leg] = []
        for step, size, batch_size in stages[current:]:
            start = Anchor(self.legs[-1].position_at(step), step) if self.legs else anchor
            self.legs.append(Leg(start, dataclasses.replace(share, batch_size=batch_size), size))

    def through(self, anchor: Anchor) -> "Timeline":
        """Itself, if it has that step at that position."""
        if anchor == self._anchor:
            return self
        leg = self.leg_at(anchor.position)
        is_own = leg.step_at(anchor.position) == anchor.step and leg.position_at(anchor.step) == anchor.position
        return self if is_own else Timeline(self._share, self._stages, anchor)

    def leg_at(self, position: Position) -> Leg:
        return self.legs[sum(each.start.position <= position for each in self.legs[1:])]

    def step_at(self, position: Position) -> int:
        return self.leg_at(position).step_at(position)

    def _parts(self, epoch: int) -> Iterator[tuple[int, int, Share]]:
        """For each stage in an epoch: the entries before it, its number of steps, and its share."""
        first, ends = self._anchor.position, [each.start.position for each in self.legs[1:]]
        if first.epoch == epoch and first.delivered:  # as if the steps before the anchor had been like those after
            yield 0, -(first.delivered // -self.legs[0].share.global_batch), self.legs[0].share
        for leg, end in itertools.zip_longest(self.legs, ends):
            start, share = max(leg.start.position, Position(epoch, 0)), leg.share
            if start.epoch == epoch and (end is None or end.epoch > epoch):
                yield start.delivered, share.steps_left(start.delivered), share
            elif start.epoch == epoch and end > start:
                yield start.delivered, (end.delivered - start.delivered) // share.global_batch, share

    def steps_in(self, epoch: int) -> int:
        return sum(steps for _, steps, _ in self._parts(epoch))

    def room_in(self, epoch: int) -> int:
        """For samples, if all its steps are whole."""
        return sum(steps * share.global_batch for _, steps, share in self._parts(epoch))

    def position_in(self, epoch: int, step: int) -> Position:
        """After this many of the epoch's steps, which must be fewer than it has."""
        for delivered, steps, share in self._parts(epoch):
            if step < steps:
                return Position(epoch, delivered + step * share.global_batch)
            step -= steps
        return Position(epoch, 0)  # in evaluation, a rank may have no step
