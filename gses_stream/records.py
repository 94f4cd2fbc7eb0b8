"""The one form that every source format is read into, and that the shard writer takes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

Id = int | str


class Object(msgspec.Struct, gc=False):
    box: tuple[float, float, float, float]  # left, top, right, bottom, in pixels
    area: float
    label: int  # a position in `Source.classes`
    crowd: bool
    annotation: msgspec.Raw  # all of its fields, as a COCO annotation


class Record(msgspec.Struct, gc=False):
    image_id: Id
    source: str  # the file's name as the annotations give it
    path: Path
    declared_size: tuple[int, int] | None  # width, height
    image: msgspec.Raw  # all of its fields, as a COCO image entry
    objects: list[Object]


@dataclass(frozen=True)
class Source:
    records: list[Record]
    classes: list[dict[str, Any]]  # COCO categories
    metadata: dict[str, Any]
    image_folder: Path
