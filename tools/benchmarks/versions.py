"""Runs a measure on this checkout and on an earlier release, each in a process of its own that stays warm.

What is sent there must come from a module that imports with both: `clock`, `memory`, `calls`, `stubbed`, `training`.
"""

import dataclasses
import functools
import gc
import io
import multiprocessing
import pickle
import sys
import tomllib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).parents[2]
_Result = TypeVar("_Result")


def _public(name: str, fields: dict[str, Any] | None = None) -> Any:
    found = getattr(sys.modules["gses_stream"], name)
    return found if fields is None else found(**fields)


class _ByPublicName(pickle.Pickler):
    """Loaders and operators travel as a user would write them, since their modules differ between versions."""

    def reducer_override(self, value: Any) -> Any:
        kind = value if isinstance(value, type) else type(value)
        if not kind.__module__.startswith("gses_stream."):
            return NotImplemented
        if value is kind:
            return _public, (kind.__name__,)
        given = [(field, getattr(value, field.name)) for field in dataclasses.fields(value) if field.init]
        return _public, (kind.__name__, {field.name: each for field, each in given if each != field.default})


def _run(root: Path, pickled: bytes) -> Any:
    if "gses_stream" not in sys.modules:
        sys.path.insert(0, str(root))
    if not Path(found := str(__import__("gses_stream").__file__)).is_relative_to(root):
        raise RuntimeError(f"{found} was imported, and not the package in {root}")
    try:
        return pickle.loads(pickled)()
    finally:
        gc.collect()  # a dropped loader must not run into the other version's turn


class Version:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        _ByPublicName(pickled := io.BytesIO()).dump(functools.partial(work, *arguments))
        result: _Result = self._worker.submit(_run, self.root, pickled.getvalue()).result()
        return result


class Versions(dict[str, Version]):
    """By their columns' names: ours, and then any baseline."""

    def __init__(self, baseline: Path | None) -> None:
        self["This version"] = Version(ROOT)
        if baseline:
            number = tomllib.loads((baseline / "pyproject.toml").read_text())["project"]["version"]
            self[f"Release {number}"] = Version(baseline)

    @property
    def baseline(self) -> str | None:
        return next(iter(list(self)[1:]), None)

    def measures(self, work: Callable[..., _Result], *arguments: object) -> dict[str, Callable[[], _Result]]:
        return {name: functools.partial(version.call, work, *arguments) for name, version in self.items()}

    def each(self, work: Callable[..., _Result], *arguments: object) -> list[_Result]:
        return [version.call(work, *arguments) for version in self.values()]
