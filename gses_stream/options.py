"""Checks of users' arguments. Each returns the value as a plain Python one."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from gses_stream.errors import OptionError


def number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise OptionError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
    return float(value)


def whole(name: str, value: object, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise OptionError(f"{name} must be a whole number {span}, not {value!r}")
    return int(value)


def seed(value: object) -> int:
    return whole("seed", value, 0, 2**64 - 1)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{name} must be True or False, not {value!r}")
    return value


def choice(name: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise OptionError(f"unknown {name} {value!r}; choose from {', '.join(known)}")
    return str(value)
