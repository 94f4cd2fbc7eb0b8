"""Each source format's reader, with the options that users give it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gses_stream import options
from gses_stream.formats.coco import read_coco
from gses_stream.formats.folders import read_folders
from gses_stream.formats.pairs import read_pairs
from gses_stream.records import Source


def _folder(images: Any) -> Path | None:
    return None if images is None else options.path("images", images)


def _coco(sources: list[Path], images: Any = None) -> Source:
    return read_coco(sources[0], _folder(images))


def _folders(sources: list[Path], split: str | None = None, plain: bool = False) -> Source:
    return read_folders(sources[0], split, options.flag("plain", plain))


def _pairs(sources: list[Path], clean: Any = None, images: Any = None, skip_unmatched: bool = False) -> Source:
    cleans = [] if clean is None else options.paths("clean", clean)
    return read_pairs(sources, cleans, _folder(images), options.flag("skip_unmatched", skip_unmatched))


READERS: dict[str, Callable[..., Source]] = {"coco": _coco, "folders": _folders, "pairs": _pairs}
