"""Converts a dataset on disk to shards: what `gses-stream convert` does, for Python."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Sequence, Sized
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, overload

from gses_stream import limits, options
from gses_stream.convert.all_splits import (
    check_room,
    read_splits,
    reading_options,
    refuse_other_classes,
    wanted_splits,
    write_splits,
)
from gses_stream.convert.examples import Example, read_examples
from gses_stream.convert.files import refuse_archive
from gses_stream.convert.parquet.unpacking import write_rows
from gses_stream.convert.readers import FORMATS, class_map
from gses_stream.convert.splits import short_names
from gses_stream.convert.wds.index import index_tars
from gses_stream.errors import OptionError
from gses_stream.progress import progress_bar
from gses_stream.store import layout
from gses_stream.store.alpha import AlphaRule
from gses_stream.store.build import Report
from gses_stream.store.images import Storage
from gses_stream.store.records import ExifRule, Record, Source
from gses_stream.store.samples import Settings
from gses_stream.store.staging import check_vacant
from gses_stream.store.writer import write_dataset, write_records

_Place = str | os.PathLike[str]
_Places = _Place | Sequence[_Place]


class Writing(TypedDict, total=False):
    """The options of every way to write shards. They are those of the command line."""

    shard_mb: float
    storage: Storage
    exif: ExifRule | None
    alpha: AlphaRule | None
    max_side: int | None
    scale: int | None
    centre_crop: bool
    skip_damaged: bool
    overwrite: bool
    threads: int | None


def checked_settings(seed: int | None, **writing: Unpack[Writing]) -> Settings:
    checks: dict[str, Callable[[Any], Any]] = {
        "shard_mb": lambda value: round(options.number("the shard size in MB", value, 0.001, 10**6) * 10**6),
        "storage": lambda value: options.choice("storage", value, ("original", "tiles")),
        "exif": lambda value: options.choice("exif", value, ("stored", "displayed")),
        "alpha": lambda value: options.choice("alpha", value, ("drop", "white", "black")),
        "max_side": lambda value: options.whole("max_side", value, 8, limits.MAX_SIDE),
        "scale": lambda value: options.whole("scale", value, 1, 1024),
        "threads": lambda value: options.whole("threads", value, 1, 1024),
    }
    checked: dict[str, Any] = {}
    for name, value in writing.items():
        options.choice("option", name, Writing.__annotations__)
        if value is not None:
            checked[name.replace("shard_mb", "shard_bytes")] = (
                checks[name](value) if name in checks else options.flag(name, value)
            )
    return Settings(seed=seed, **checked)


def _check_alignment_applies(settings: Settings, source: Source) -> None:
    if source.task != "pairs" and (settings.scale or settings.centre_crop):
        raise OptionError(
            f"--scale and --centre-crop align pairs, and these samples are for {source.task}; leave them out"
        )


def _refuse_to_replace_sources(records: Iterable[Record], out: Path) -> None:
    """Replacing a dataset deletes its shards, which must therefore not be what is being read."""
    shards = {path.resolve() for path in out.glob("*.tar") if not path.is_symlink()}
    for path in {record.path for record in records if record.path.suffix == ".tar"}:
        if path.resolve() in shards or path.parent.resolve() == out.resolve():
            raise OptionError(f"{path} is a source, so {out} cannot be replaced; name another folder")


def _options_of(function: Callable[..., object]) -> list[str]:
    """Of a reader, or of what lists a format's splits. They follow the sources, and precede any `*`."""
    return inspect.getfullargspec(function).args[1:]


def _check_source(dataset: Source, folders: Iterable[Path], settings: Settings) -> None:
    _check_alignment_applies(settings, dataset)
    for folder in folders:
        if (folder / layout.MANIFEST).exists() or settings.overwrite:
            _refuse_to_replace_sources(dataset.records, folder)


def _write(format: str, settings: Settings, shown: bool, dataset: Source, folder: Path, overwrite: bool) -> Report:
    settings = dataclasses.replace(settings, overwrite=overwrite)
    if format == "parquet":
        return write_rows(dataset, folder, settings, shown)
    with progress_bar("Converting", len(dataset.records), shown) as advance:
        return (index_tars if format == "webdataset" else write_dataset)(dataset, folder, settings, advance)


@overload
def convert(
    format: str, source: _Places, out: _Place, *, all_splits: Literal[True], **more: Any
) -> dict[str, Report]: ...
@overload
def convert(
    format: str, source: _Places, out: _Place, *, all_splits: Literal[False] = False, **more: Any
) -> Report: ...
def convert(
    format: str,
    source: _Places,
    out: _Place,
    *,
    all_splits: bool = False,
    skip_split: str | Sequence[str] | None = None,
    seed: int | None = None,
    keep_order: bool = False,
    progress: bool = False,
    **more: Any,
) -> Report | dict[str, Report]:
    """Writes a dataset as shards, as the command `gses-stream convert` does.

    Args:
        format: How the source is laid out: "coco", "voc", "yolo", "folders", "pairs", "webdataset" or "parquet".
        source: The dataset's file or folder, or a list of several to merge.
        out: A new or empty folder for the shards.
        all_splits: Convert every split, each into a folder of its own within `out`.
        skip_split: The name of a split that `all_splits` leaves out, or a list of such names.
        seed: Decides the shuffled order in which the samples are stored. `None` means 0.
        keep_order: Store the samples in the source's order instead of shuffling them.
        progress: Show a progress bar.
        **more: The command's other options, spelled with underscores, as in `split="val"` or `shard_mb=64`. `classes`
            may also be a list of names or of COCO categories. With `all_splits`, `labels` is a dict such as `{"val":
            path}`.

    Returns:
        A report of what was written. With `all_splits`, a dict from the name of each split's folder to its report.
    """
    read, list_splits = FORMATS[options.choice("format", format, FORMATS)]
    for name in more:
        options.choice(f"option for {format}", name, [*_options_of(read), *Writing.__annotations__])
    reading = {name: more.pop(name) for name in _options_of(read) if name in more}
    if options.flag("keep_order", keep_order) and seed is not None:
        raise OptionError("seed decides a shuffled order, so it cannot go with keep_order")
    if format == "webdataset" and (seed is not None or more.get("shard_mb") is not None):
        raise OptionError("tars are indexed as they are, in their own order and sizes; leave out --seed and --shard-mb")
    if options.flag("all_splits", all_splits) and reading.get("split") is not None:
        raise OptionError("--all-splits cannot go with --split; leave out one of them")
    if skip_split is not None and not all_splits:
        raise OptionError("--skip-split goes with --all-splits")
    settings = checked_settings(None if keep_order else options.seed(0 if seed is None else seed), **more)
    sources, folder = options.paths("source", source), options.path("out", out)
    write = functools.partial(_write, format, settings, options.flag("progress", progress))
    for path in sources:
        refuse_archive(path, reads_tars=format == "webdataset")
    if not all_splits:
        check_vacant(folder, settings.overwrite)
        dataset = read(sources, **reading)
        _check_source(dataset, [folder], settings)
        return write(dataset, folder, settings.overwrite)

    found = list_splits(sources, **{name: reading.get(name) for name in _options_of(list_splits)})
    every = short_names(found)
    names = wanted_splits(sources, every, skip_split)
    check_room(folder, names, every, settings.overwrite)
    shared: dict[str, Any] = {"scanned": {}} if format == "webdataset" else {}
    splits = read_splits(functools.partial(read, sources, **shared), reading_options(names, reading))
    refuse_other_classes(folder, splits, every)
    for dataset in splits.values():
        _check_source(dataset, [folder / name for name in names], settings)
    return write_splits(splits, folder, settings.overwrite, write)


def write_shards(
    examples: Iterable[Example],
    out: str | os.PathLike[str],
    *,
    classes: Sequence[str | dict[str, Any]] | str | os.PathLike[str] = (),
    progress: bool = False,
    **writing: Unpack[Writing],
) -> Report:
    """Writes your own samples as shards, in the order in which they come.

    Args:
        examples: A `gs.Example` for each sample, all for the same task. A generator is read one item at a time, so the
            images need not fit in memory.
        out: A new or empty folder for the shards.
        classes: The classes, for examples that have a label or boxes. Give a list of names or of COCO categories, or
            the path of other shards, of a COCO file or of a text file with one name on each line.
        progress: Show a progress bar.
        **writing: Any of `shard_mb`, `storage`, `max_side`, `exif`, `alpha`, `scale`, `centre_crop`, `skip_damaged`,
            `overwrite` and `threads`. They mean the same as the options of `gses-stream convert`.

    Returns:
        A report of what was written.
    """
    settings, folder = checked_settings(None, **writing), options.path("out", out)
    shown = options.flag("progress", progress)
    check_vacant(folder, settings.overwrite)
    source, records = read_examples(examples, class_map(classes))
    _check_alignment_applies(settings, source)
    with progress_bar("Writing", len(examples) if isinstance(examples, Sized) else None, shown) as advance:
        return write_records(records, source, folder, settings, advance)
