"""Opens a folder of shards, and reads samples from it by position."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from gses_stream.errors import DataError
from gses_stream.frames import Window
from gses_stream.records import Id
from gses_stream.store import layout, tiles
from gses_stream.store.manifest import locate, read_manifest

Rows = NDArray[np.void]
Read = Callable[[int, int], bytes]  # takes an offset and a length
_NAME = msgspec.json.Decoder(tuple[Id, str])


def _verified(read: Read, offset: int, size: int, checksum: int) -> bytes:
    content = read(offset, size)
    if layout.checksum(content) != checksum:
        raise OSError("its checksum is wrong, so the shard is damaged or was replaced")
    return content


class Dataset:
    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder)
        self.folder = folder.absolute()  # the program may change directory later
        self.samples, self.objects, self._names = (self._map_index(name) for name in layout.REQUIRED_INDEX_FILES)
        # The rows of each sample's image, and then those of any clean one.
        self.sides = [self.samples, *([self._map_index(layout.PAIRS_FILE)] if self.manifest.task == "pairs" else [])]
        self._tilings = self._map_index(layout.TILES_FILE) if self.manifest.storage == "tiles" else None
        # These two files cover every member's checksum.
        self.fingerprint = "".join(
            self.manifest.index.get(name, "") for name in (layout.SAMPLES_FILE, layout.PAIRS_FILE)
        )
        self.shard_paths = [self._path(shard.name) for shard in self.manifest.shards]

    def _path(self, name: str) -> Path:
        if Path(name).name != name:
            raise DataError(f"the manifest in {self.folder} is damaged: it lists {name!r}")
        return locate(self.folder, name)

    def _check_present(self, path: Path) -> None:
        if not path.is_file():
            link = f": it links to {path.readlink()}, which is gone" if path.is_symlink() else ""
            raise DataError(f"{path.name} is missing from {self.folder}{link}")

    def check_shard(self, number: int) -> None:
        path, expected = self.shard_paths[number], self.manifest.shards[number].bytes
        self._check_present(path)
        if (size := path.stat().st_size) != expected:
            raise DataError(f"{path} has {size:,} bytes, and the manifest says {expected:,}")

    def _map_index(self, name: str) -> Rows:
        self._check_present(path := self._path(name))
        if layout.file_checksum(path) != self.manifest.index.get(name):
            raise DataError(f"{path} is damaged, or belongs to another dataset: its checksum is not the manifest's")
        return np.asarray(np.load(path, mmap_mode="r"))

    def __len__(self) -> int:
        return len(self.samples)

    def names(self, rows: Rows) -> list[tuple[Id, str]]:
        """Each row's image id and source file."""
        return [_NAME.decode(self._names[start : start + count].data) for start, count in rows["name"].tolist()]

    def objects_of(self, samples: Rows) -> tuple[Rows, NDArray[np.intp]]:
        """The objects of all these samples, and for each its sample's place among them."""
        starts, counts = (samples["objects"][field].astype(np.intp) for field in ("start", "count"))
        owners = np.arange(len(samples)).repeat(counts)
        return self.objects[np.arange(len(owners)) + (starts - (counts.cumsum() - counts))[owners]], owners

    @contextlib.contextmanager
    def _reading(self, shard: int, rows: Rows, place: int) -> Iterator[Read]:
        """Opened for each read: that costs microseconds, and any number of shards then needs one descriptor."""
        try:
            descriptor = os.open(self.shard_paths[shard], os.O_RDONLY)
            try:
                yield lambda offset, length: os.pread(descriptor, length, offset)
            finally:
                os.close(descriptor)
        except OSError as error:
            ((_, source),) = self.names(rows[place : place + 1])
            raise DataError(f"cannot read {source!r} from {self.shard_paths[shard]}: {error}") from error

    def read_members(self, samples: Rows, field: str = "image") -> list[NDArray[np.uint8]]:
        members = []
        for place, (shard, member) in enumerate(zip(samples["shard"].tolist(), samples[field].tolist(), strict=True)):
            with self._reading(shard, samples, place) as read:
                members.append(np.frombuffer(_verified(read, *member), np.uint8))
        return members

    def covering(self, window: Window, height: int, width: int) -> Window:
        """The least of an image of this size that can be decoded alone, and that holds `window`."""
        return Window(0, 0, height, width) if self._tilings is None else window.grown(0, tiles.SIDE, height, width)

    def read_window(self, sample: int, side: int, window: Window) -> NDArray[np.uint8]:
        """An image file of a window that `covering` gave."""
        row = self.sides[side][sample]
        with self._reading(int(self.samples["shard"][sample]), self.sides[side], sample) as read:
            member = row["image"].item()
            if self._tilings is None or (window.height, window.width) == (row["height"], row["width"]):
                return np.frombuffer(_verified(read, *member), np.uint8)
            table, channels, bits = self._tilings[sample * len(self.sides) + side].item()

            def read_within(offset: int, length: int) -> bytes:
                return read(member[0] + offset, length)

            content = tiles.cut(_verified(read, *table), read_within, int(row["width"]), channels, bits, window)
        return np.frombuffer(content, np.uint8)
