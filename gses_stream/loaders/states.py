"""A loader's saved position."""

from collections.abc import Mapping
from typing import Any

import msgspec

from gses_stream import options
from gses_stream.errors import OptionError
from gses_stream.plan.epochs import Position

STATE_VERSION = 1


class _State(msgspec.Struct):
    version: int
    epoch: int
    delivered: int
    settings: dict[str, Any]


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    return msgspec.json.decode(msgspec.json.encode(settings), type=dict)


def save(position: Position, settings: dict[str, Any]) -> dict[str, Any]:
    return msgspec.structs.asdict(_State(STATE_VERSION, *position, _as_json(settings)))


def load(state: Mapping[str, Any], settings: dict[str, Any], epoch_length: int) -> Position:
    try:
        saved = msgspec.convert(state, _State)
    except msgspec.ValidationError as error:
        raise OptionError(f"this is not a loader's state: {error}") from error
    if saved.version != STATE_VERSION:
        raise OptionError(f"the state has version {saved.version}, and this release reads {STATE_VERSION}")
    settings = _as_json(settings)
    differences = [
        f"{name} was {saved.settings.get(name)!r} and is now {settings.get(name)!r}"
        for name in settings | saved.settings
        if saved.settings.get(name) != settings.get(name)
    ]
    if differences:
        raise OptionError(
            f"the state is from another loader: {'; '.join(differences)}. Restore those settings, "
            "or call set_epoch to start an epoch afresh"
        )
    epoch = options.whole("the state's epoch", saved.epoch, 0, 2**63)
    return Position(epoch, options.whole("the state's position", saved.delivered, 0, epoch_length - 1))
