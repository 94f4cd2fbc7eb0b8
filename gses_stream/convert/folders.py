"""Reads a folder of plain images, or of one folder for each class."""

from collections.abc import Sequence
from pathlib import Path

from gses_stream.convert.entries import categories, counted, entry
from gses_stream.convert.files import files_and_others, files_under
from gses_stream.convert.splits import choose_split, sibling_splits, split_folders, split_metadata, split_names
from gses_stream.errors import DataError, some_of
from gses_stream.store.class_maps import class_name
from gses_stream.store.records import Record, Source

_NOT_CLASSES = frozenset(["images", "imgs", "img", "jpegimages", "data", "unknown", "unlabeled", "unlabelled"])

_Folders = list[list[str]]  # for each image, the folders that lead to it


def _folders(names: Sequence[str]) -> _Folders:
    return [name.split("/")[:-1] for name in names]


def _only_folder(folders: _Folders) -> str | None:
    """The folder that holds every image, if one does."""
    firsts = {parts[0] if parts else None for parts in folders}
    return firsts.pop() if len(firsts) == 1 else None


def _class_of_each(folders: _Folders, *, is_split: bool) -> list[str | None]:
    while only := _only_folder(folders):
        # A split may have a single class. A whole dataset in one folder of folders is an unpacked archive.
        is_wrapper = not is_split and all(len(parts) > 1 for parts in folders)
        if not (is_wrapper or only.lower() in _NOT_CLASSES or split_names([only])):
            break
        folders = [parts[1:] for parts in folders]
    return [class_name(parts[0]) if parts else None for parts in folders]


def _classes_by_split(names: list[str], *, is_split: bool) -> dict[str | None, dict[str, str | None]]:
    """Each image's class, under its split or, where there are no splits, under None."""
    depth, splits = split_folders(names)
    if not splits:
        return {None: dict(zip(names, _class_of_each(_folders(names), is_split=is_split), strict=True))}
    above = {tuple(parts[:depth]) for group in splits.values() for parts in _folders(group)}
    shared = next((level for level in range(depth) if len({parts[level] for parts in above}) > 1), depth)
    classes: dict[str | None, dict[str, str | None]] = {}
    for split, group in splits.items():
        folders = [parts[shared:depth] + parts[depth + 1 :] for parts in _folders(group)]
        classes[split] = dict(zip(group, _class_of_each(folders, is_split=True), strict=True))
    return classes


def _record(root: Path, number: int, name: str, label: int | None) -> Record:
    return Record(number, name, root / name, None, entry({"id": number, "file_name": name}), [], label)


def read_folders(root: Path, split: str | None = None, plain: bool = False) -> Source:
    names, others = files_and_others(root)
    if not names:
        raise DataError(f"{root} holds no images")
    siblings = [] if plain else sibling_splits(root)
    splits = _classes_by_split(names, is_split=bool(siblings))
    chosen = choose_split(root, [name for name in splits if name], split)
    images, metadata = splits[chosen], split_metadata(chosen)
    remarks = {"images outside the splits' folders, left out": len(names) - sum(map(len, splits.values()))}
    others = [name for name in others if "/" in name]  # beside the folders are files such as LICENSE
    remarks[f"files in the folders that are not named as images, left out: {some_of(others)}"] = len(others)
    if plain or not any(images.values()):
        records = [_record(root, number, name, None) for number, name in enumerate(images, 1)]
        return Source(records, [], metadata, root, "images", "displayed", counted(remarks))

    classed = {name: found for name, found in images.items() if found}
    loose = [name for name in images if name not in classed]
    if len(loose) >= len(classed):
        raise DataError(
            f"{len(loose):,} of the {len(images):,} images in {root} are in no class folder: {some_of(loose)}. "
            "Move them, or pass --plain to take all images without classes"
        )
    groups = [*splits.values()]
    for sibling in siblings:
        groups += _classes_by_split(files_under(sibling), is_split=True).values()
    classes = sorted({found for group in groups for found in group.values() if found})
    labels = {name: label for label, name in enumerate(classes)}
    records = [_record(root, number, name, labels[found]) for number, (name, found) in enumerate(classed.items(), 1)]
    named_like_splits = split_names(classes)
    remarks |= {
        "images beside the class folders, left out (see --plain)": len(loose),
        "classes that a split lacks, kept for the other splits": len(classes) - len(set(classed.values())),
        f"folders taken for classes, though named like splits: {some_of(named_like_splits)}": len(named_like_splits),
    }
    return Source(records, categories(classes, 0), metadata, root, "classification", "displayed", counted(remarks))
