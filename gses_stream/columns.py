"""Tables as named tuples of arrays, whose last axis is the row."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
_Table = TypeVar("_Table", bound=tuple[Any, ...])


def take(table: _Table, rows: Integers) -> _Table:
    taken: _Table = table._make([column.take(rows, -1) for column in table])  # type: ignore[attr-defined]
    return taken


def joined(tables: Sequence[_Table]) -> _Table:
    if len(tables) == 1:
        return tables[0]
    whole: _Table = tables[0]._make([np.concatenate(parts, -1) for parts in zip(*tables, strict=True)])  # type: ignore[attr-defined]
    return whole


def where(condition: NDArray[Any]) -> Integers:
    """The rows at which it holds."""
    return condition.nonzero()[0]


def pick(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`np.where` for whole numbers, which leaves plain numbers plain."""
    return otherwise + condition * (chosen - otherwise)


def distinct(*columns: NDArray[Any]) -> tuple[Integers, Integers]:
    """The first row of each distinct combination of values, and each row's place among those."""
    order = np.lexsort(columns[::-1])
    ordered = np.array(columns, np.int64).take(order, axis=1)
    is_new = np.ones(len(order), bool)
    is_new[1:] = (ordered[:, 1:] != ordered[:, :-1]).any(axis=0)
    places = np.empty_like(order)
    places[order] = is_new.cumsum() - 1
    return order[is_new], places


def bounds_of(lengths: NDArray[np.integer]) -> Integers:
    """Where each of these lengths starts when they are put end to end, and then their sum."""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    bounds[1:] = lengths
    return np.add.accumulate(bounds)


def ranges(starts: Integers | int, counts: Integers, step: int = 1) -> Integers:
    """The values of a range from each start, one range after another."""
    bounds = step * bounds_of(counts)
    values: Integers = (starts - bounds[:-1]).repeat(counts)
    return values + np.arange(0, bounds[-1], step)
