"""The API reference lists every public name, and each docstring describes the arguments that there are."""

import importlib
import inspect
import re
import runpy
from pathlib import Path

import griffe
import pytest

import gses_stream as gs
from gses_stream.ops.operator import EPOCH_FIELDS

ROOT = Path(__file__).parents[1]
ENTRY = runpy.run_path(str(ROOT / "tools/manual.py"))["ENTRY"]
LISTED = dict(entry for page in sorted(ROOT.glob("docs/api/*.md")) for entry in ENTRY.findall(page.read_text()))
ARGS = griffe.DocstringSectionParameters
SUBMODULES = ("dali", "extending", "recipes")


def defined(name):
    return getattr(importlib.import_module(LISTED[name].replace("/", ".")), name.rpartition(".")[2])


def public_names():
    """As users type them. An adapter is public if it has an `__all__`."""
    adapters = [path for path in ROOT.glob("gses_stream/trainers/*.py") if "\n__all__" in path.read_text()]
    modules = {"gs": gs} | {f"gs.{name}": getattr(gs, name) for name in SUBMODULES}
    modules |= {name: importlib.import_module(name) for name in (f"gses_stream.trainers.{p.stem}" for p in adapters)}
    return {
        f"{prefix}.{name}": getattr(module, name)
        for prefix, module in modules.items()
        for name in module.__all__
        if not (module is gs and name in SUBMODULES)
    }


PUBLIC = public_names()
WITH_DOCSTRINGS = {
    name: thing
    for name in LISTED
    if (inspect.isclass(thing := defined(name)) or inspect.isfunction(thing)) and thing.__module__ != "numpy"
}


def parameters(thing):
    """An exception, or a subclass of dict, has no signature to look up."""
    if inspect.isclass(thing) and issubclass(thing, Exception | dict):
        return {}
    is_own = inspect.isclass(thing) and inspect.isfunction(thing.__init__)  # an operator's `__new__` takes anything
    return inspect.signature(thing.__init__ if is_own else thing).parameters


def in_section(thing, kind):
    sections = griffe.Docstring(thing.__doc__).parse("google", warnings=False)
    return {each.name.lstrip("*") for section in sections if isinstance(section, kind) for each in section.value}


def described(thing):
    """Its Args and Attributes, the names that its text quotes, and the arguments of public names that it refers to."""
    quoted = set(re.findall(r"`(?:gs\.)?(\w+)", thing.__doc__))
    others = [each for name, each in WITH_DOCSTRINGS.items() if name.rpartition(".")[2] in quoted]
    borrowed = {name for each in others for name in in_section(each, ARGS)}
    return quoted | borrowed | in_section(thing, ARGS | griffe.DocstringSectionAttributes)


def test_every_public_name_is_listed_with_the_file_that_defines_it():
    assert sorted(set(PUBLIC) - set(LISTED)) == []
    assert [name for name in PUBLIC if defined(name) is not PUBLIC[name]] == []


@pytest.mark.parametrize("name", sorted(WITH_DOCSTRINGS))
def test_the_docstring_matches_the_signature(name):
    thing = WITH_DOCSTRINGS[name]
    assert thing.__doc__
    assert not thing.__doc__.startswith(f"{thing.__name__}(")  # what a dataclass writes by itself
    taken = parameters(thing)
    assert in_section(thing, ARGS) <= set(taken)
    # Users construct neither a run's result nor the names that are not public, and a kernel's arithmetic needs no Args.
    if name in PUBLIC and name != "gs.Robustness" and not thing.__module__.startswith("gses_stream.kernels."):
        named = {each.name for each in taken.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
        assert sorted(named - described(thing) - {"self", *EPOCH_FIELDS}) == []
