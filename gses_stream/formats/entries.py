"""Makes and edits the COCO entries that records carry."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def entry(fields: Mapping[str, Any]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(fields))


def edited(original: msgspec.Raw, **changes: Any) -> msgspec.Raw:
    """The other fields keep their text and their order."""
    return entry(_FIELDS.decode(original) | changes)


def class_name(text: str) -> str:
    """macOS writes an accent as a character of its own, and other systems don't."""
    return unicodedata.normalize("NFC", text)


def categories(names: Iterable[str], first_id: int) -> list[dict[str, Any]]:
    return [{"id": number, "name": name} for number, name in enumerate(names, first_id)]


def counted(remarks: Mapping[str, int]) -> dict[str, int]:
    return {what: count for what, count in remarks.items() if count}
