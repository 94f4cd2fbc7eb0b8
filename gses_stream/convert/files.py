"""Lists a dataset's files, and reads its text files."""

import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from gses_stream import limits
from gses_stream.errors import DataError, some_of

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .bmp .dib .tif .tiff .webp .gif .avif .jp2 .ppm .pgm .pbm .pnm .tga".split()  # noqa: SIM905
) | {".heic", ".heif", ".jxl"}  # these cannot be read, but must not be passed over in silence


def is_litter(name: str) -> bool:
    """What macOS, Jupyter, git and Synology leave in folders, such as `._photo.jpg`."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def has_suffix(name: str, suffixes: Collection[str] = IMAGE_SUFFIXES) -> bool:
    return name[name.rfind(".") :].lower() in suffixes


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    real = folder.resolve()
    if real in above:  # a link back to a folder that is being listed
        return
    if len(above) > limits.MAX_NESTING:
        raise DataError(f"{folder} is deeper than the limit of {limits.MAX_NESTING} folders")
    with os.scandir(folder) as scan:
        entries = [(entry.name, entry.is_dir()) for entry in scan if not is_litter(entry.name)]
    for name, is_folder in entries:
        yield from _walk(folder / name, f"{prefix}{name}/", above | {real}) if is_folder else [prefix + name]


def files_and_others(folder: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> tuple[list[str], list[str]]:
    """The sorted paths, relative to `folder`, of the files with these suffixes in any case, and those of the rest."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    names: list[str] = []
    others: list[str] = []
    for name in sorted(_walk(folder, "", frozenset())):
        (names if has_suffix(name, suffixes) else others).append(name)
    if unreadable := [name for name in names if name.encode(errors="replace").decode() != name]:
        raise DataError(f"these names in {folder} are not UTF-8; rename them: {some_of(unreadable)}")
    return names, others


def files_under(folder: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[str]:
    """Links are followed."""
    return files_and_others(folder, suffixes)[0]


def read_annotations(path: Path) -> bytes:
    if path.stat().st_size > limits.MAX_ANNOTATION_BYTES:
        raise DataError(f"{path} is larger than the limit of {limits.MAX_ANNOTATION_BYTES >> 30} GiB")
    return path.read_bytes()


def read_text(path: Path) -> str:
    content = read_annotations(path)
    try:
        return content.decode(json.detect_encoding(content))  # it goes by the byte order mark
    except UnicodeError as error:
        raise DataError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8 ({error})") from error
