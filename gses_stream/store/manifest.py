"""Finds and reads a dataset's manifest."""

from pathlib import Path

import msgspec

from gses_stream import limits
from gses_stream.errors import DataError
from gses_stream.store import layout


def locate(folder: Path, name: str) -> Path:
    """Where a dataset's file is. If a replacement was killed at its very end, the old files have moved aside."""
    aside = folder / layout.REPLACED / name
    return aside if not (folder / layout.MANIFEST).exists() and aside.exists() else folder / name


def _check_fields(manifest: layout.Manifest) -> None:
    has_pairs, has_tiles = (name in manifest.index for name in (layout.PAIRS_FILE, layout.TILES_FILE))
    for name, possible in {
        "task": ["pairs"] if has_pairs else ["detection", "classification", "images"],
        "storage": ["tiles" if has_tiles else "original"],
        "bits": [8, 16],
        "scale": range(1, limits.MAX_SIDE + 1 if has_pairs else 2),
    }.items():
        if getattr(manifest, name) not in possible:  # type: ignore[operator]
            raise msgspec.ValidationError(f"its {name} cannot be {getattr(manifest, name)!r} with this index")
    if manifest.shapes is not None and (len(manifest.shapes) > 1) != (layout.SHAPES_FILE in manifest.index):
        raise msgspec.ValidationError("its shapes do not fit its index")
    if (manifest.grey not in (None, 0, manifest.samples)) != (layout.GREY_FILE in manifest.index):
        raise msgspec.ValidationError("its count of grey images does not fit its index")
    if bool(manifest.shrinking and manifest.shrinking.images) != (layout.ORIGINALS_FILE in manifest.index):
        raise msgspec.ValidationError("its shrinking does not fit its index")
    if not all("id" in each and "name" in each for each in manifest.classes):
        raise msgspec.ValidationError("one of its classes lacks an id or a name")
    if manifest.class_ids_xxh3 not in (None, layout.class_ids_checksum(manifest.classes)):
        raise msgspec.ValidationError(
            "its classes have been reordered, added, removed or given other ids, so the labels would get wrong names. "
            "Restore them, or convert the dataset again with --classes"
        )


def parse_manifest(content: bytes, place: object) -> layout.Manifest:
    try:
        text = content.decode("utf-8-sig")
        header = msgspec.json.decode(text, type=layout.Header)
        if header.format != layout.FORMAT or not 1 <= header.version <= layout.VERSION:
            raise DataError(
                f"{place} is in the format {header.format} {header.version}, and this release reads "
                f"{layout.FORMAT} up to {layout.VERSION}; upgrade gses-stream"
            )
        manifest = msgspec.json.decode(text, type=layout.Manifest)
        if [shard.name for shard in manifest.shards] != [*map(layout.shard_name, range(len(manifest.shards)))]:
            raise msgspec.ValidationError("its shards are not numbered in order")
        if {shard.samples > 0 for shard in manifest.shards} != {True}:
            raise msgspec.ValidationError("it lists no shards, or an empty one")
        _check_fields(manifest)
        return manifest
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DataError(f"{place} is damaged, or is not a gses-stream manifest: {error}") from error


def read_manifest(folder: Path) -> layout.Manifest:
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder; name the one that `gses-stream convert` wrote")
    path = locate(folder, layout.MANIFEST)
    if not path.is_file():
        if (folder / layout.UNFINISHED).exists():
            raise DataError(f"the conversion into {folder} has not finished; if it was stopped, run it again")
        raise DataError(f"{folder} holds no shards (it has no {layout.MANIFEST}); make them with `gses-stream convert`")
    return parse_manifest(path.read_bytes(), path)
