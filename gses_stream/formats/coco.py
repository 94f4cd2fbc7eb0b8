"""Reads a COCO instances or keypoints file."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from gses_stream.errors import DataError
from gses_stream.formats.files import read_annotations
from gses_stream.formats.image_folder import check_present, find_image_folder
from gses_stream.records import Id, Object, Record, Source

_Entry = TypeVar("_Entry")
_Finite = Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)]


class _File(msgspec.Struct):
    images: list[msgspec.Raw]
    categories: list[msgspec.Raw]
    annotations: list[msgspec.Raw] = []
    info: Any = None
    licenses: Any = None


class _Category(msgspec.Struct):
    id: Id
    name: str | int


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    width: int | None = None
    height: int | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[_Finite, _Finite, _Finite, _Finite]
    area: _Finite | None = None
    iscrowd: bool | float | None = None


def _load(path: Path) -> _File:
    if path.is_dir():
        raise DataError(f"{path} is a folder; name the annotation file, such as annotations/instances_train2017.json")
    content = read_annotations(path)
    try:
        content = content.decode(json.detect_encoding(content)).encode()
        return msgspec.json.decode(content, type=_File)
    except msgspec.ValidationError as error:
        raise DataError(f"{path} does not fit COCO's detection format: {error}") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}{_excerpt(content, error)}") from error


def _excerpt(content: bytes, error: Exception) -> str:
    if not (found := re.search(r"\(byte (\d+)\)", str(error))):
        return ""
    place = int(found[1])
    line = content.count(b"\n", 0, place) + 1
    return f", on line {line}, near {content[max(place - 24, 0) : place + 12].decode(errors='replace')!r}"


def _parse(path: Path, section: str, entries: list[msgspec.Raw], kind: type[_Entry]) -> Iterable[_Entry]:
    decoder = msgspec.json.Decoder(kind, strict=False)  # some tools write numbers as text, or ids as 1.0
    for position, entry in enumerate(entries):
        try:
            yield decoder.decode(entry)
        except msgspec.DecodeError as error:
            raise DataError(f"{path}: {section}[{position}] does not fit COCO's detection format: {error}") from error


def _positions_by_id(path: Path, section: str, ids: Iterable[Id]) -> dict[str, int]:
    """Keyed by text, since tools write the same id as 7 in one place and as "7" in another."""
    positions: dict[str, int] = {}
    for position, entry_id in enumerate(ids):
        if positions.setdefault(str(entry_id), position) != position:
            raise DataError(f"{path}: two {section} have the id {entry_id!r}")
    return positions


def _id_order(text: str) -> tuple[int, Id]:
    return (0, int(text)) if re.fullmatch(r"-?[0-9]{1,20}", text) else (1, text)


def _classes(path: Path, entries: list[msgspec.Raw]) -> list[dict[str, Any]]:
    """In the order of their ids, so that files which list the same categories agree on the labels."""
    classes = [
        msgspec.json.decode(entry) | {"id": category.id, "name": str(category.name)}
        for entry, category in zip(entries, _parse(path, "categories", entries, _Category), strict=True)
    ]
    return sorted(classes, key=lambda entry: _id_order(str(entry["id"])))


def _objects_by_image(
    path: Path, file: _File, images: list[_Image], classes: list[dict[str, Any]]
) -> list[list[Object]]:
    positions = _positions_by_id(path, "images", (image.id for image in images))
    labels = _positions_by_id(path, "categories", (entry["id"] for entry in classes))
    objects: list[list[Object]] = [[] for _ in images]
    for number, annotation in enumerate(_parse(path, "annotations", file.annotations, _Annotation)):
        position, label = positions.get(str(annotation.image_id)), labels.get(str(annotation.category_id))
        if position is None or label is None:
            field = "image_id" if position is None else "category_id"
            unknown = getattr(annotation, field)
            raise DataError(f"{path}: annotations[{number}] has the {field} {unknown!r}, which the file does not list")
        left, top, width, height = annotation.bbox
        area = width * height if annotation.area is None else annotation.area
        box = left, top, left + width, top + height
        objects[position].append(Object(box, area, label, bool(annotation.iscrowd), file.annotations[number]))
    return objects


def _refuse_fractions(path: Path, objects: list[list[Object]]) -> None:
    sides = [max(each.box[2] - each.box[0], each.box[3] - each.box[1]) for group in objects for each in group]
    if sides and 0 < max(sides) <= 1 and any(0 < side < 1 for side in sides):
        raise DataError(f"{path}: no box is over one pixel wide. COCO boxes are in pixels, not fractions of the image")


def read_coco(path: Path, image_folder: Path | None = None) -> Source:
    file = _load(path)
    images = list(_parse(path, "images", file.images, _Image))
    if not images:
        raise DataError(f"{path} lists no images")
    classes = _classes(path, file.categories)
    objects = _objects_by_image(path, file, images, classes)
    _refuse_fractions(path, objects)
    names = [image.file_name.replace("\\", "/") for image in images]
    folder = image_folder or find_image_folder(path, names)
    check_present(folder, names)
    records = [
        Record(image.id, image.file_name, folder / name, _declared_size(image), entry, group)
        for image, name, entry, group in zip(images, names, file.images, objects, strict=True)
    ]
    return Source(records, classes, {"info": file.info, "licenses": file.licenses}, folder)


def _declared_size(image: _Image) -> tuple[int, int] | None:
    return (image.width, image.height) if image.width and image.height else None
