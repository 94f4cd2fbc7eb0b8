"""Joins sources into one, and moves a source to another class map.

A record whose labels are fractions keeps them in `objects` like any other, so nothing here treats it apart.
"""

import dataclasses
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from gses_stream.errors import DataError, OptionError
from gses_stream.formats.entries import annotation_id, class_name, edited, in_id_order
from gses_stream.formats.files import some_of
from gses_stream.formats.finder import absolute, common_folder, name_within
from gses_stream.records import Id, Record, Source

_Class = dict[str, Any]
_POSE_FIELDS = ("keypoints", "skeleton", "flip_idx")


def _name(category: _Class) -> str:
    return class_name(str(category["name"]))


def _numbers_above(ids: Iterable[object]) -> Iterator[int]:
    return itertools.count(max((int(text) for text in map(str, ids) if text.isdecimal()), default=0) + 1)


def _positions_by_name(classes: Sequence[_Class]) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for position, category in enumerate(classes):
        positions[_name(category)].append(position)
    return dict(positions)


def _labels_in(target: Sequence[_Class], classes: Sequence[_Class]) -> list[int | None]:
    """By name. Where the target has a name twice, as Roboflow's files may, the id decides."""
    positions = _positions_by_name(target)
    labels = []
    for category in classes:
        alike = positions.get(_name(category), [])
        if len(alike) > 1:
            alike = [position for position in alike if str(target[position]["id"]) == str(category["id"])]
        labels.append(alike[0] if alike else None)
    return labels


def _with_pose(target: _Class, category: _Class) -> _Class:
    ours, theirs = target.get("keypoints"), category.get("keypoints")
    if ours and theirs and ours != theirs:
        raise DataError(
            f"the class {target['name']!r} has the keypoints {some_of(theirs)} in one place and {some_of(ours)} in "
            "another; give it the same ones, in the same order"
        )
    return target | {field: category[field] for field in _POSE_FIELDS if category.get(field) and not target.get(field)}


def _used_labels(source: Source) -> set[int]:
    labels = {each.label for record in source.records for each in record.objects}
    return labels | {record.label for record in source.records if record.label is not None}


def _relabelled(record: Record, labels: dict[int, int], new_ids: dict[int, Id]) -> Record:
    objects = [
        replace(
            each,
            label=labels[each.label],
            annotation=edited(each.annotation, category_id=new_ids[each.label])
            if each.label in new_ids
            else each.annotation,
        )
        for each in record.objects
    ]
    return replace(record, objects=objects, label=None if record.label is None else labels[record.label])


def _check_class_map(classes: Sequence[_Class]) -> None:
    for position, category in enumerate(classes):
        if not (isinstance(category, dict) and isinstance(category.get("id"), int | str) and "name" in category):
            raise DataError(f"entry {position} of the class map (--classes) needs an id and a name: {category!r}")
    if repeated := [text for text, count in Counter(str(each["id"]) for each in classes).items() if count > 1]:
        raise DataError(f"the class map (--classes) has these ids twice: {some_of(repeated)}")


def with_classes(source: Source, classes: list[_Class]) -> Source:
    """`source` with the labels and category ids that `classes` has for its class names."""
    if source.task not in ("detection", "classification"):
        raise DataError(f"the images of {source.image_folder} have no classes; leave out --classes")
    _check_class_map(classes)
    labels = {old: new for old, new in enumerate(_labels_in(classes, source.classes)) if new is not None}
    if lacking := [_name(source.classes[label]) for label in sorted(_used_labels(source) - labels.keys())]:
        raise DataError(
            f"{source.image_folder} uses classes that the class map lacks or has twice: {some_of(lacking)}. "
            "Give --classes a map that has each once"
        )
    classes = list(classes)
    for old, new in labels.items():
        classes[new] = _with_pose(classes[new], source.classes[old])
    new_ids = {
        old: classes[new]["id"] for old, new in labels.items() if classes[new]["id"] != source.classes[old]["id"]
    }
    records = [_relabelled(record, labels, new_ids) for record in source.records]
    return dataclasses.replace(source, records=records, classes=classes)


def _all_classes(sources: Sequence[Source]) -> list[_Class]:
    """A class keeps the id that it first has, unless another class came to that id before."""
    classes = list(sources[0].classes)
    fresh_ids = _numbers_above(category["id"] for source in sources for category in source.classes)
    for source in sources[1:]:
        ids, positions = {str(category["id"]) for category in classes}, _positions_by_name(classes)
        for category, label in zip(source.classes, _labels_in(classes, source.classes), strict=True):
            if label is not None:
                classes[label] = _with_pose(classes[label], category)
            elif _name(category) not in positions:
                positions[_name(category)] = [len(classes)]
                classes.append(category | {"id": next(fresh_ids)} if str(category["id"]) in ids else category)
    return in_id_order(classes)


def _refuse_unlike(sources: Sequence[Source]) -> None:
    first = sources[0]
    for source in sources[1:]:
        places = f"{first.image_folder} and {source.image_folder}"
        if source.task != first.task:
            raise DataError(f"{places} are for different tasks, {first.task} and {source.task}; convert them apart")
        if source.exif != first.exif:
            raise DataError(
                f"the formats of {places} take rotated photos differently, as {first.exif} and as {source.exif}; "
                "give both one rule with dataclasses.replace(source, exif=...)"
            )


def _refuse_repeated_images(sources: Sequence[Source]) -> None:
    owners: dict[str, int] = {}
    for number, source in enumerate(sources, 1):
        for record in source.records:
            if (owner := owners.setdefault(os.path.realpath(record.path), number)) != number:
                raise DataError(f"sources {owner} and {number} both hold {record.path}; give each image once")


def _with_image_id(record: Record, image_id: Id) -> Record:
    objects = [replace(each, annotation=edited(each.annotation, image_id=image_id)) for each in record.objects]
    return replace(record, image_id=image_id, image=edited(record.image, id=image_id), objects=objects)


def _with_distinct_image_ids(records: list[Record]) -> Iterator[Record]:
    all_ids = {str(record.image_id) for record in records}
    fresh_numbers = _numbers_above(all_ids)
    seen = set()
    for record in records:
        if (text := str(record.image_id)) not in seen:
            seen.add(text)
            yield record
        elif isinstance(record.image_id, int):
            yield _with_image_id(record, next(fresh_numbers))
        else:
            fresh = next(name for copy in itertools.count(2) if (name := f"{text}-{copy}") not in all_ids)
            all_ids.add(fresh)
            yield _with_image_id(record, fresh)


def _with_distinct_annotation_ids(records: list[Record]) -> Iterator[Record]:
    """pycocotools keeps one annotation for each id."""
    ids = [[annotation_id(each.annotation) for each in record.objects] for record in records]
    fresh_numbers = _numbers_above(itertools.chain.from_iterable(ids))
    seen: set[str | None] = set()
    for record, texts in zip(records, ids, strict=True):
        objects = []
        for each, text in zip(record.objects, texts, strict=True):
            is_taken = text is not None and text in seen
            objects.append(
                replace(each, annotation=edited(each.annotation, id=next(fresh_numbers))) if is_taken else each
            )
            seen.add(text)
        yield replace(record, objects=objects)


def _with_distinct_names(sources: Sequence[Source]) -> list[Record]:
    """If two sources have a name in common, every name starts from the folder that holds them all."""
    names = [{record.source for record in source.records} for source in sources]
    if len(set().union(*names)) == sum(map(len, names)):
        return [record for source in sources for record in source.records]
    top = common_folder(source.image_folder for source in sources)
    records = []
    for source in sources:
        prefix = name_within(top, absolute(source.image_folder))
        for record in source.records:
            name = f"{prefix}/{record.source}" if prefix else record.source
            records.append(replace(record, source=name, image=edited(record.image, file_name=name)))
    return records


def _metadata(sources: Sequence[Source]) -> dict[str, Any]:
    every = [source.metadata for source in sources]
    shared = {key: value for key, value in every[0].items() if all(each.get(key) == value for each in every)}
    splits = " + ".join(dict.fromkeys(each["split"] for each in every if "split" in each))
    return shared | ({"split": splits} if splits else {}) | {"sources": every}


def merge(sources: Sequence[Source]) -> Source:
    """One source with all their images. Classes are matched by name."""
    if not sources:
        raise OptionError("there is no source to merge")
    if len(sources) == 1:
        return sources[0]
    _refuse_unlike(sources)
    _refuse_repeated_images(sources)
    if classes := _all_classes(sources):
        sources = [with_classes(source, classes) for source in sources]
    named = _with_distinct_names(sources)
    records = list(_with_distinct_annotation_ids(list(_with_distinct_image_ids(named))))
    remarks = sum((Counter(source.remarks) for source in sources), Counter[str]())
    if renumbered := sum(old.image_id != new.image_id for old, new in zip(named, records, strict=True)):
        remarks["images given a new id, since an earlier source has theirs"] = renumbered
    folder = common_folder(source.image_folder for source in sources)
    return Source(records, classes, _metadata(sources), folder, sources[0].task, sources[0].exif, dict(remarks))
