"""Makes a dataset appear in its folder whole or not at all."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from gses_stream.errors import DataError
from gses_stream.store import layout


def _dataset_parts(folder: Path) -> list[Path]:
    return [path for pattern in (layout.SHARD_PATTERN, *layout.INDEX_FILES) for path in folder.glob(pattern)]


def _half_published(folder: Path) -> list[Path]:
    """What a conversion had moved into place when it stopped. It moves nothing before its manifest is staged."""
    return _dataset_parts(folder) if (folder / layout.UNFINISHED / layout.MANIFEST).exists() else []


def check_vacant(folder: Path) -> None:
    """A folder is vacant if it holds nothing, or only what a killed conversion left."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise DataError(f"{folder} is a file; name a new or empty folder")
    if (folder / layout.MANIFEST).exists():
        raise DataError(f"{folder} already holds a dataset; name a new or empty folder")
    leftovers = {folder / layout.UNFINISHED, *_half_published(folder)}
    if any(path not in leftovers for path in folder.iterdir() if path.name != "lost+found"):
        raise DataError(f"{folder} is not empty; name a new or empty folder")


def _discard(folder: Path) -> None:
    if (folder / layout.UNFINISHED).exists():
        for path in _half_published(folder):
            path.unlink()
        shutil.rmtree(folder / layout.UNFINISHED)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


def _publish(staging: Path, folder: Path) -> None:
    """The manifest moves last, and only once everything else is on disk."""
    for path in list(staging.iterdir()):
        _sync(path)
    for path in _dataset_parts(staging):
        path.rename(folder / path.name)
    _sync(folder)
    (staging / layout.MANIFEST).rename(folder / layout.MANIFEST)
    staging.rmdir()
    _sync(folder)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder to write in. Its files move into `folder` if the block ends without an error."""
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # dies with the process, however that ends
        except BlockingIOError as error:
            raise DataError(f"another conversion is writing to {folder}") from error
        check_vacant(folder)
        _discard(folder)
        staging = folder / layout.UNFINISHED
        staging.mkdir()
        try:
            yield staging
            _publish(staging, folder)
        except BaseException as error:
            if not (folder / layout.MANIFEST).exists():
                _discard(folder)
                if created:
                    folder.rmdir()
            if isinstance(error, OSError) and error.filename is None:
                error.filename = str(folder)  # a failed write names no file
            raise
