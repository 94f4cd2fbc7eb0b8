"""Checks of users' arguments. Each returns the value as a plain Python one."""

import argparse
import inspect
import math
import os
import re
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from gses_stream import limits
from gses_stream.errors import OptionError

Size = int | tuple[int, int]  # a square's side, or (height, width)


class Default(float):
    """A default that can be told from the same number given by a user, also after a copy or a pickle."""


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
    return value if type(value) is int and 0 <= value < 2**64 else whole("seed", value, 0, 2**64 - 1)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{name} must be True or False, not {value!r}")
    return value


def choice(name: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise OptionError(f"unknown {name} {value!r}; choose from {', '.join(known)}")
    return str(value)


def function(name: str, value: Any, *parameters: str) -> None:
    try:
        inspect.signature(value).bind(*parameters)
    except ValueError:  # a compiled one may not tell its parameters
        pass
    except TypeError as error:
        raise OptionError(f"{name} takes a function({', '.join(parameters)}), not {value!r}: {error}") from None


def path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise OptionError(f"{name} must be one path, not {value!r}")
    return Path(value).expanduser()


def paths(name: str, value: object) -> list[Path]:
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [path(name, each) for each in listed or [value]]


def several(name: str, value: object, count: int) -> tuple[object, ...]:
    """One value stands for all."""
    values = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,) * count
    if len(values) != count:
        raise OptionError(f"{name} must be one value or {count}, not {value!r}")
    return values


def span(name: str, value: object, low: float, high: float) -> tuple[float, float]:
    least, most = (number(name, end, low, high) for end in several(name, value, 2))
    if least > most:
        raise OptionError(f"{name} must go from its least value to its greatest, not {value!r}")
    return least, most


def size(name: str, value: object) -> tuple[int, int]:
    height, width = (whole(name, side, 1, limits.MAX_LETTERBOX) for side in several(name, value, 2))
    return height, width


def short_size(name: str, value: object) -> Size:
    """A square is its side, as in the states of releases that knew only squares."""
    height, width = size(name, value)
    return height if height == width else (height, width)


def parse_size(text: str) -> Size:
    """A command line's, such as 640 or 736x1280."""
    if not re.fullmatch(r"\d+(x\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a side nor HEIGHTxWIDTH, such as 736x1280")
    height, *_, width = map(int, text.split("x") * 2)
    return height if height == width else (height, width)


def colour(value: object) -> tuple[int, int, int]:
    red, green, blue = (whole("fill", level, 0, 255) for level in several("fill", value, 3))
    return red, green, blue


def described(value: object) -> str:
    """Its `repr`, without the addresses that differ between processes."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def ends(settled: object) -> Any:
    """A field that users may give as one number, once `settle` has made it a tuple."""
    return settled


def settle(frozen: object, **checked: object) -> None:
    """Put checked values in place of a frozen dataclass's own."""
    for name, value in checked.items():
        object.__setattr__(frozen, name, value)
