"""A size-bounded folder of downloads that processes share. Its only locks are flock's, which die with a process."""

import contextlib
import fcntl
import math
import os
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from gses_stream.errors import OptionError

_WHOLE, _PARTIAL = ".gses", ".gses-part"
_locking: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def _open_private(path: Path) -> BinaryIO:
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)
    _locking.add(file)
    return file


def _close_inherited() -> None:
    """A forked child would otherwise keep its parent's locks alive."""
    for file in list(_locking):
        file.close()


os.register_at_fork(after_in_child=_close_inherited)


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def default_folder() -> Path:
    """On the node's own disk, since a cluster's home folders are shared and small."""
    folder = Path(tempfile.gettempdir(), f"gses-stream-cache-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise OptionError(f"{folder} is another user's; name a folder with gs.Remote(cache=...)")
    return folder


class Cache:
    def __init__(self, folder: Path, limit: int, pause: Callable[[], None]) -> None:
        """`pause` is called while waiting for another process, and may raise to end the wait."""
        self.folder, self.limit, self._pause = folder.absolute(), limit, pause
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise OptionError(f"cannot use {folder} as the cache: {error}") from error

    def path(self, key: str) -> Path:
        return self.folder / f"{key}{_WHOLE}"

    def touch(self, key: str) -> bool:
        """Mark an entry as in use, if it is there."""
        try:
            os.utime(self.path(key), ns=(time.time_ns(),) * 2)
        except FileNotFoundError:
            return False
        return True

    def drop(self, key: str) -> None:
        self.path(key).unlink(missing_ok=True)

    def open(self, key: str, fetch: Callable[[], Iterable[bytes]], patience: float = math.inf) -> BinaryIO:
        """Once open, an entry stays readable even if it is evicted."""
        deadline = time.monotonic() + patience
        while True:
            with contextlib.suppress(FileNotFoundError):
                return self.path(key).open("rb", buffering=0)
            if not self.fill(key, fetch):
                if time.monotonic() > deadline:  # whoever is fetching it may be frozen, so let this process take over
                    (self.folder / f"{key}{_PARTIAL}").unlink(missing_ok=True)
                    deadline += patience
                self._pause()

    def pin(self, key: str, fetch: Callable[[], Iterable[bytes]]) -> BinaryIO:
        """The entry is not evicted until the file is closed."""
        while True:
            file = self.open(key, fetch)
            fcntl.flock(file, fcntl.LOCK_SH)
            if _is_at(file, self.path(key)):
                return file
            file.close()

    def fill(self, key: str, fetch: Callable[[], Iterable[bytes]]) -> bool:
        """False if another thread or process is at it."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # temporary folders get swept during long runs
        partial = self.folder / f"{key}{_PARTIAL}"
        with _open_private(partial) as file:
            if not (_try_lock(file) and _is_at(file, partial)):
                return False
            try:
                if not self.path(key).exists():
                    file.truncate(0)
                    for piece in fetch():
                        with self._locked():
                            self._make_room(len(piece))
                            os.posix_fallocate(file.fileno(), file.tell(), max(len(piece), 1))
                        file.write(piece)
                    file.truncate()
                    with self._locked():  # or a count of the folder could miss it under both names
                        if _is_at(file, partial):
                            partial.rename(self.path(key))
                            self.touch(key)
            finally:
                if _is_at(file, partial):
                    partial.unlink()
        return True

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """No entry grows or changes its name meanwhile."""
        with _open_private(self.folder / "gses.lock") as lock:
            while not _try_lock(lock):
                self._pause()
            yield

    def _make_room(self, length: int) -> None:
        """Evict what was used longest ago."""
        entries = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                if entry.name.endswith((_WHOLE, _PARTIAL)):
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        excess = sum(size for _, size, _ in entries) + length - self.limit
        for _, size, name in sorted(entries):
            if excess <= 0:
                break
            with contextlib.suppress(FileNotFoundError), (self.folder / name).open("r+b", buffering=0) as file:
                if _try_lock(file) and _is_at(file, self.folder / name):  # neither pinned nor being written
                    (self.folder / name).unlink()
                    excess -= size
