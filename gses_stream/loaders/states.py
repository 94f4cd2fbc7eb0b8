"""A loader's saved position, and the settings that must match for it to mean the same samples."""

import ast
import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch

import gses_stream as gs
from gses_stream import options
from gses_stream.distortions.record import Distortion
from gses_stream.errors import OptionError
from gses_stream.ops.libraries import library_of
from gses_stream.ops.operator import EARLIER, EPOCH_FIELDS, NONE_MEANS, Operator
from gses_stream.plan.epochs import Position

STATE_VERSION = 2
_KIND = "operator"
_UNORDERED_IN_VERSION_1 = ("AspectGroups", "BoxFilter", "Corrupt", "Distort", "GSES")
_DERIVED_IN_VERSION_1 = {
    "Corrupt": ("distortions", "severities", "p", "mode", "fixed", "class_aware"),
    "CutBlur": ("beta",),
}


class _State(msgspec.Struct):
    version: int
    epoch: int
    delivered: int
    settings: dict[str, Any]
    labels: str | None = None  # their fingerprint, which states before 0.4.0 lack


def _meant(field: dataclasses.Field[Any], value: Any) -> Any:
    return field.metadata.get(NONE_MEANS) if value is None else value


def _settings_of(operator: Operator) -> dict[str, Any]:
    return {each.name: _meant(each, getattr(operator, each.name)) for each in dataclasses.fields(operator) if each.init}


def _described(value: Any) -> Any:
    if isinstance(value, Operator):
        fields = _settings_of(value)
        # Runs of earlier releases lack these, and `completed` cannot add them to a user's operator.
        unset = {name for name, default in EPOCH_FIELDS.items() if fields[name] is default}
        return {_KIND: type(value).__name__} | {name: _described(fields[name]) for name in fields if name not in unset}
    if isinstance(value, options.Default):
        return float(value)
    if isinstance(value, Distortion):
        return value.name
    if isinstance(value, dict):
        return {name: _described(each) for name, each in value.items()}
    return [_described(each) for each in value] if isinstance(value, tuple | list) else value


def _plain(value: Any) -> Any:
    """`repr` would abbreviate an array, and give a function's address in this process."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.tolist()
    if library := library_of(value):
        return library.described(value)
    return value.__qualname__ if inspect.isroutine(value) else options.described(value)


def _as_json(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(_described(value), enc_hook=_plain))


def _in_state_order(operators: Sequence[Operator]) -> list[Operator]:
    """Those whose place means nothing come first, by name."""
    return sorted(operators, key=lambda each: (1, "") if each.in_order else (0, type(each).__name__))


def save(position: Position, settings: dict[str, Any], labels: str, operators: Sequence[Operator]) -> dict[str, Any]:
    described = _as_json(settings) | {"operators": _as_json(_in_state_order(operators))}
    return msgspec.structs.asdict(_State(STATE_VERSION, *position, described, labels))


def _parsed(node: ast.expr) -> Any:
    """An operator's `repr`, as `_described` gives it."""
    if isinstance(node, ast.Call):
        return {_KIND: ast.unparse(node.func)} | {str(each.arg): _parsed(each.value) for each in node.keywords}
    return [_parsed(each) for each in node.elts] if isinstance(node, ast.Tuple) else ast.literal_eval(node)


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had `Operator.field` among the settings, and the order as a "recipe" of reprs or as names."""
    if "operators" in settings:
        return settings
    rest: dict[str, Any] = {}
    flat: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        kind, dot, name = key.partition(".")
        if not dot or kind in ("Remote", "Labels"):
            rest[key] = value
        elif name not in _DERIVED_IN_VERSION_1.get(kind, ()):
            flat.setdefault(kind, {_KIND: kind})[name] = value
    unordered = [flat.pop(kind) for kind in _UNORDERED_IN_VERSION_1 if kind in flat]
    ordered = [flat[kind] for kind in rest.pop("augment", flat) if kind in flat]
    if "recipe" in rest:
        ordered = [_parsed(ast.parse(text, mode="eval").body) for text in rest.pop("recipe")]
    return rest | {"operators": unordered + ordered}


def completed(described: Any) -> Any:
    """Our own operators' descriptions, with the default for each field that is newer than they are."""
    if isinstance(described, list):
        return [completed(each) for each in described]
    if not isinstance(described, dict) or not dataclasses.is_dataclass(
        kind := getattr(gs, str(described.get(_KIND)), 0)
    ):
        return described
    fields = (each for each in dataclasses.fields(kind) if each.init and each.default is not dataclasses.MISSING)
    newer = {each.name: _as_json(_meant(each, each.default)) for each in fields if each.name not in described}
    return {name: completed(each) for name, each in described.items()} | newer


def _kinds(described: Any) -> Any:
    if isinstance(described, list):
        return [_kinds(each) for each in described if isinstance(each, list | dict)]
    return described.get(_KIND)


def _differences(name: str, saved: Any, now: Any) -> Iterator[str]:
    """A field that the state lacks is newer than the state, and so had its default or its `EARLIER` value."""
    described = _as_json(now)
    if isinstance(now, Operator) and isinstance(saved, dict) and saved.get(_KIND) == described[_KIND]:
        for field in dataclasses.fields(now):
            if field.init and field.name not in saved:
                default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
                if EARLIER in field.metadata and getattr(now, field.name) == field.metadata[EARLIER]:
                    default = field.metadata[EARLIER]
                if getattr(now, field.name) is default:
                    saved = saved | {field.name: _as_json(_meant(field, default))}
                elif default is not dataclasses.MISSING:
                    settled = getattr(dataclasses.replace(now, **{field.name: default}), field.name)
                    saved = saved | {field.name: _as_json(_meant(field, settled))}
        for key in (saved | described).keys() - {_KIND}:
            yield from _differences(f"{described[_KIND]}.{key}", saved.get(key), _settings_of(now).get(key))
    elif isinstance(saved, list) and isinstance(now, tuple | list) and (_kinds(saved) or _kinds(described)):
        if _kinds(saved) != _kinds(described):
            yield f"{name} was {_kinds(saved)} and is now {_kinds(described)}"
        else:
            for own_saved, own_now in zip(saved, now, strict=False):
                yield from _differences(name, own_saved, own_now)
    elif saved != described:
        yield f"{name} was {saved!r} and is now {described!r}"


def load(
    state: Mapping[str, Any], settings: dict[str, Any], labels: str, operators: Sequence[Operator], epoch_length: int
) -> tuple[Position, int]:
    """Also gives the seed, for which any will do if the settings have None."""
    try:
        saved = msgspec.convert(state, _State)
        if not 1 <= saved.version <= STATE_VERSION:
            raise OptionError(f"the state has version {saved.version}, and this release reads up to {STATE_VERSION}")
        earlier = upgraded(_as_json(saved.settings))
    except OptionError:
        raise
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:  # the last two from deep nesting
        raise OptionError(f"this is not a loader's state: {error}") from error
    seed = options.whole("the state's seed", earlier.get("seed"), 0, 2**64 - 1)
    settings = settings | ({"seed": seed} if settings["seed"] is None else {})
    differences = [*_differences("the recipe", earlier.pop("operators"), _in_state_order(operators))]
    for name in settings | earlier:
        differences += _differences(name, earlier.get(name), settings.get(name))
    if saved.labels not in (None, labels):
        differences.append(f"the fingerprint of the labels and classes was {saved.labels!r} and is now {labels!r}")
    if differences:
        remedy = "Restore those settings"
        if any(".direction was 'both'" in each for each in differences):
            remedy += ' (name direction="both", which was the default before 0.4.0)'
        raise OptionError(
            f"the state is from another loader: {'; '.join(sorted(differences))}. {remedy}, "
            "or call set_epoch to start an epoch afresh"
        )
    epoch = options.whole("the state's epoch", saved.epoch, 0, 2**63)
    return Position(epoch, options.whole("the state's position", saved.delivered, 0, epoch_length - 1)), seed
