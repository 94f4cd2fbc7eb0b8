"""Makes and edits the COCO entries that records carry."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from gses_stream.errors import DataError
from gses_stream.store.records import Object, Record


class _Identified(msgspec.Struct):
    id: msgspec.Raw = msgspec.Raw(b"null")


ORIENTED = "oriented boxes are not supported; export the labels as upright boxes"
_ID = msgspec.json.Decoder(_Identified)
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def entry(fields: Mapping[str, Any]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(fields))


def edited(original: msgspec.Raw, **changes: Any) -> msgspec.Raw:
    """The other fields keep their text and their order."""
    return entry(_FIELDS.decode(original) | changes)


def categories(names: Iterable[str], first_id: int) -> list[dict[str, Any]]:
    return [{"id": number, "name": name} for number, name in enumerate(names, first_id)]


def coco_object(label: int, fields: dict[str, Any]) -> Object:
    left, top, width, height = fields["bbox"]
    return Object((left, top, left + width, top + height), fields["area"], label, False, entry(fields))


def refuse_fractions(source: Path | str, records: Iterable[Record]) -> None:
    boxes = (each.box for record in records for each in record.objects)
    sides = [max(right - left, bottom - top) for left, top, right, bottom in boxes]
    if sides and 0 < max(sides) <= 1 and any(0 < side < 1 for side in sides):
        raise DataError(f"{source}: no box is over one pixel wide. Boxes must be pixels, not fractions of the image")


def annotation_id(annotation: msgspec.Raw) -> str | None:
    """As text, since tools write the same id as 7 in one place and as "7" in another."""
    text = bytes(_ID.decode(annotation).id).decode()
    return None if text == "null" else text.strip('"')


def counted(remarks: Mapping[str, int]) -> dict[str, int]:
    return {what: count for what, count in remarks.items() if count}
