"""Runs a list of steps on a batch: draws them forwards, finds backwards what each must compute, then launches them.

So a crop costs only itself and its margins. Pairs of values here are down, then across.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream import keys
from gses_stream.columns import Integers, where
from gses_stream.degradations.adapters import Applied, Distorted, Possible
from gses_stream.degradations.resizing import MAX_SCALE
from gses_stream.degradations.step import Degradation, Drawn, Work
from gses_stream.errors import OptionError
from gses_stream.frames import Window
from gses_stream.kernels.launches import Launches
from gses_stream.ops.advice import listed
from gses_stream.ops.distorting import Mutator
from gses_stream.ops.draws import Draws, Surroundings
from gses_stream.ops.functions import Apply
from gses_stream.ops.operator import OneOf, Operator, refuse_others, turning_points
from gses_stream.render.depths import converted
from gses_stream.render.images import Images
from gses_stream.render.scenes import check_canvases

STORED, TARGET, INPUT = range(3)  # an image's role: a real pair's images stay as they are stored
_TYPES: tuple[type, ...] = np.uint8, np.uint16, np.float32
_ALONE = Surroundings(1, 1)
_NEVER = frozenset([False])


class _Choice(NamedTuple):
    operator: OneOf
    branches: list["_Steps"]


_Steps = Sequence[Degradation | _Choice]
_NOTHING = _Choice(OneOf(choices=[[]]), [[]])


def _step(operator: Operator, unclipped: Possible, epoch: int) -> Degradation | _Choice:
    if not operator.acts_in(epoch):
        return _NOTHING  # it keeps the place, on which the later steps' draws depend
    if isinstance(operator, OneOf):
        return _Choice(operator, [_steps(choice, unclipped, epoch) for choice in operator.choices])
    if isinstance(operator, Mutator):
        return Distorted(operator, unclipped)
    if isinstance(operator, Apply):
        return Applied(operator, unclipped)
    if not isinstance(operator, Degradation):
        name = type(operator).__name__
        raise OptionError(f"degrade must list steps such as gs.Downscale(4), and {name} belongs in augment")
    return operator


def _steps(operators: Iterable[Operator], unclipped: Possible, epoch: int) -> _Steps:
    steps = []
    for operator in operators:
        steps.append(_step(operator, unclipped, epoch))
        _, unclipped = _outcome(steps[-1:], None, unclipped)
    return steps


def _leaves(steps: _Steps) -> Iterator[Degradation]:
    for step in steps:
        yield from [leaf for each in step.branches for leaf in _leaves(each)] if isinstance(step, _Choice) else [step]


def _outcome(steps: _Steps, share: float | None = 1.0, unclipped: Possible = _NEVER) -> tuple[float | None, Possible]:
    """The result's share of the clean sides, unless chance decides it, and whether it holds unclipped noise."""
    for step in steps:
        if isinstance(step, _Choice):
            shares, flags = zip(*[_outcome(each, share, unclipped) for each in step.branches], strict=True)
            share = shares[0] if all(each and math.isclose(each, shares[0] or 0) for each in shares) else None
            unclipped = frozenset().union(*flags)
        else:
            share = step.share_after(share)
            unclipped = frozenset(map(step.leaves_unclipped, unclipped)).union(unclipped if step.chance < 1 else ())
    return share, unclipped


class Chain:
    def __init__(self, operators: Any, epoch: int = 0) -> None:
        if isinstance(operators, Set | Mapping):
            raise OptionError(f"degrade must list steps in their order, not be a {type(operators).__name__}")
        self.operators: tuple[Operator, ...] = listed(operators)
        refuse_others(self.operators, "degrade")
        self.steps = _steps(self.operators, _NEVER, epoch)
        share, self._unclipped = _outcome(self.steps)
        self.is_unclipped = any(self._unclipped)
        self.scale = round(1 / share) if share else 0
        if not (share and math.isclose(share * self.scale, 1) and self.scale <= MAX_SCALE):
            raise OptionError(
                f"degrade must always end at the clean size divided by one whole number up to {MAX_SCALE}, not at "
                f"{f'{share:g} of it' if share else 'a random size'}; put a step such as gs.Rescale(1 / 4) after the "
                "last that resizes"
            )
        self.changes_target = any(each.changes_target for each in _leaves(self.steps))
        self.keeps_grey = any(each.keeps_grey for each in _leaves(self.steps))
        later = [each for place, each in enumerate(self.steps) if place or isinstance(each, _Choice)]
        if any(each.changes_target for each in _leaves(later)):
            raise OptionError("only the first step of degrade may have target=True, and not within a OneOf")

    @property
    def lone_distorter(self) -> Mutator | None:
        """If it is no more than that, in every epoch."""
        if turning_points(self.operators) != [0]:
            return None
        return self.steps[0].operator if len(self.steps) == 1 and isinstance(self.steps[0], Distorted) else None

    @property
    def distorters(self) -> list[Mutator]:
        return [each.operator for each in _leaves(self.steps) if isinstance(each, Distorted)]

    def distorts_clean_floats(self, is_result_distorted: bool) -> bool:
        """Whether a distortion is given floats that may hold no noise. It would leave their low bits as they are."""
        given = [each.unclipped for each in _leaves(self.steps) if isinstance(each, Distorted)]
        return any(len(each) > 1 for each in given + [self._unclipped] * is_result_distorted)

    def levels(self, stored: type) -> type:
        """Of its results. Like a file of them, they have whole levels unless that would clip their noise."""
        return np.float32 if self.is_unclipped else stored


class _Pass(NamedTuple):
    step: Degradation
    rows: Integers
    drawn: Drawn
    is_first: bool


def _passes(steps: _Steps, rows: Integers, key: keys.Keys, sizes: Integers, is_first: bool) -> Iterator[_Pass]:
    """`key` has one for each of the `rows`. `sizes` has all images' clean ones, and then those that they have now."""
    for place, step in enumerate(steps if len(rows) else ()):
        own_rows, own_key = rows, keys.derive(key, place)
        if isinstance(step, _Choice):
            chosen = step.operator.chosen(Draws(own_key, rows, _ALONE))
            for number, branch in enumerate(step.branches):
                own = where(chosen == number)
                yield from _passes(branch, rows[own], own_key[own], sizes, is_first and not place)
            continue
        if step.chance < 1:
            own = where(keys.chance(keys.derive(own_key, keys.Use.CHOICE), step.chance))
            own_rows, own_key = rows[own], own_key[own]
        if len(own_rows):
            values, (clean, size) = step.values(Draws(own_key, own_rows, _ALONE)), sizes[..., own_rows]
            sizes[1][:, own_rows] = new_size = step.new_size(values, size, clean)
            yield _Pass(step, own_rows, Drawn(values, own_key, size, new_size), is_first and not place)


class Degrading(NamedTuple):
    """A chain, and the columns that decide what it makes of some stored images."""

    chain: Chain
    role: Integers
    key: keys.Keys
    height: Integers  # as stored
    width: Integers
    grey: NDArray[np.bool_]

    def take(self, rows: Integers | slice) -> "Degrading":
        columns = self.role[rows], self.key[rows], self.height[rows], self.width[rows], self.grey[rows]
        return Degrading(self.chain, *columns)

    def passes(self) -> list[_Pass]:
        """The last rows and columns, which no pixel of the result would cover, are left out from the start."""
        chain, stored = self.chain, np.array([self.height, self.width])
        sizes, inputs = np.array([stored - stored % chain.scale] * 2), where(self.role == INPUT)
        targets = where((self.role == TARGET) & chain.changes_target)
        passes = [*_passes(chain.steps, inputs, self.key[inputs], sizes, True)]
        return [*passes, *_passes(chain.steps[:1], targets, self.key[targets], sizes, True)]

    def described(self) -> list[tuple[dict[str, Any], ...]]:
        """For each image, the steps that it gets, with their draws."""
        steps: list[tuple[dict[str, Any], ...]] = [()] * len(self.role)
        for step, rows, drawn, _ in self.passes():
            names, columns = ["step", *drawn.values], [each.tolist() for each in drawn.values.values()]
            for row, *values in zip(rows.tolist(), [step.name] * len(rows), *columns, strict=True):
                steps[row] += (dict(zip(names, values, strict=True)),)
        return steps

    def planned(self, wanted: Window) -> "Planned":
        windows, planned = np.array(wanted), []
        for each in self.passes()[::-1]:
            result = Window(*windows[:, each.rows])
            windows[:, each.rows] = held = each.step.needed(each.drawn, result)
            check_canvases(held.height, held.width)
            planned.append((each, held, result))
        return Planned(self.chain, Window(*windows), planned[::-1], self.grey)


def _as_type(launches: Launches, images: Images, types: Integers, levels: type) -> Images:
    """`types` has each image's place in `_TYPES`."""
    for number in np.unique(types).tolist():
        if _TYPES[number] is not levels:
            rows = where(types == number)
            own = images.take(rows)._replace(levels=_TYPES[number])
            images = images.replaced(rows, converted(launches, own, levels))
    return images._replace(levels=levels)


def _name_among(name: Callable[[int], str], rows: Integers, place: int) -> str:
    return name(int(rows[place]))


class Planned(NamedTuple):
    chain: Chain
    needed: Window  # of the stored images
    passes: list[tuple[_Pass, Window, Window]]  # with the windows that each reads and computes
    grey: NDArray[np.bool_]

    def applied(self, launches: Launches, images: Images, name: Callable[[int], str]) -> Images:
        """The wanted windows of the results, from the `needed` ones."""
        stored, types = images.levels, np.full(len(images.chain), _TYPES.index(images.levels))
        for (step, rows, drawn, is_first), held, wanted in self.passes:
            own = _as_type(launches, images.take(rows), types[rows], step.takes(stored, is_first))
            own_name = functools.partial(_name_among, name, rows)
            result = step.add(launches, drawn, Work(own, held, wanted, self.grey[rows], own_name, stored))
            images, types[rows] = images.replaced(rows, result), _TYPES.index(result.levels)
            launches.weigh(own.chain, step.cost * own.height * own.width)
        return _as_type(launches, images, types, self.chain.levels(stored))
