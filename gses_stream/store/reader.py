"""Reads the samples of one dataset by their numbers."""

import contextlib
import functools
import itertools
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from gses_stream.errors import DataError, SampleError
from gses_stream.frames import Window
from gses_stream.store import layout, tiles
from gses_stream.store.files import Block, Files, LocalFiles, Read, block_count
from gses_stream.store.records import Id

Rows = NDArray[np.void]
Numbers = NDArray[np.intp]
Content = NDArray[np.uint8]
_RESIDENT_INDEX_BYTES = 32 * 10**6
_NAME = msgspec.json.Decoder(tuple[Id, str])


class _Map(NamedTuple):
    name: str
    memory: mmap.mmap
    file: BinaryIO
    state: tuple[int, int]


def _file_state(file: BinaryIO) -> tuple[int, int]:
    state = os.fstat(file.fileno())
    return state.st_size, state.st_mtime_ns


def _verified(offset: int, size: int, checksum: int, read: Read) -> bytes:
    content = read(offset, size)
    if layout.checksum(content) != checksum:
        raise OSError("its checksum is wrong, so the shard is damaged or was replaced")
    return content


def _read_together(files: LocalFiles, shards: list[int], members: list[tuple[int, int, int]]) -> list[Content]:
    """Opens each shard once, which halves the cost of a small image."""
    contents: list[Any] = [None] * len(shards)
    for shard, places in itertools.groupby(sorted(range(len(shards)), key=shards.__getitem__), shards.__getitem__):
        with files.opened(shard) as read:
            for place in places:
                contents[place] = np.frombuffer(_verified(*members[place], read), np.uint8)
    return contents


class Dataset:
    def __init__(self, files: Files) -> None:
        self.files, self.manifest = files, files.manifest
        self._maps: list[_Map] = []
        self.samples, self.objects, self._names = (self._map_index(name) for name in layout.REQUIRED_INDEX_FILES)
        # The rows of each sample's image, and then those of any clean one.
        self.sides = [self.samples, *([self._map_index(layout.PAIRS_FILE)] if self.manifest.task == "pairs" else [])]
        self._tilings = self._map_index(layout.TILES_FILE) if self.manifest.storage == "tiles" else None
        # These two files cover every member's checksum.
        covering = layout.SAMPLES_FILE, layout.PAIRS_FILE
        self.fingerprint = "".join(self.manifest.index.get(name, "") for name in covering)
        self.shard_starts = np.cumsum([0, *(shard.samples for shard in self.manifest.shards)])
        if self.shard_starts[-1] != len(self.samples):
            raise files.stale_index(layout.SAMPLES_FILE)
        self._blocks: dict[int, Block] = {}

    def _map_index(self, name: str) -> Rows:
        path = self.files.index_file(name)
        if path.stat().st_size <= _RESIDENT_INDEX_BYTES:
            return np.asarray(np.load(path))
        mapped, file = np.load(path, mmap_mode="r"), path.open("rb")
        weakref.finalize(self, file.close)
        self._maps.append(_Map(name, mapped.base, file, _file_state(file)))
        return np.asarray(mapped)

    def check_index(self) -> None:
        """A mapped file that is written over would give wrong labels, or end the process."""
        for mapped in self._maps:
            if _file_state(mapped.file) != mapped.state:
                raise DataError(f"{self.files.place}/{mapped.name} has been written to since the loader opened it")

    def release_index(self) -> None:
        """Unmap the pages that have been read, or an epoch would bring all of a large index into the process."""
        for mapped in self._maps:
            mapped.memory.madvise(mmap.MADV_DONTNEED)

    def __len__(self) -> int:
        return len(self.samples)

    def names(self, numbers: Numbers, side: int = 0) -> list[tuple[Id, str]]:
        """Each sample's image id and source file."""
        names = self._names.data
        return [
            _NAME.decode(names[start : start + count])
            for start, count in self.sides[side].take(numbers)["name"].tolist()
        ]

    def objects_of(self, numbers: Numbers) -> tuple[Rows, Numbers]:
        """The objects of all these samples, and for each its sample's place among them."""
        spans = self.samples.take(numbers)["objects"]
        starts, counts = spans["start"].astype(np.intp), spans["count"].astype(np.intp)
        owners = np.arange(len(numbers)).repeat(counts)
        return self.objects.take(np.arange(len(owners)) + (starts - (counts.cumsum() - counts))[owners]), owners

    @functools.cached_property
    def block_starts(self) -> Numbers:
        """The first sample of each block, and then the number of samples."""
        starts = []
        for first, shard in zip(self.shard_starts.tolist(), self.manifest.shards, strict=False):
            count = block_count(shard)
            starts.append(first + np.arange(count) * shard.samples // count)
        return np.concatenate([*starts, [len(self)]])

    def block(self, place: int) -> Block:
        if place not in self._blocks:
            run = slice(*self.block_starts[place : place + 2])
            members = np.concatenate([self.samples["labels"][run], *(side["image"][run] for side in self.sides)])
            members = members[members["bytes"] > 0]
            start, end = members["offset"].min(), (members["offset"] + members["bytes"]).max()
            self._blocks[place] = Block(int(self.samples["shard"][run.start]), int(start), int(end))
        return self._blocks[place]

    def fault(self, number: int, reason: object, side: int = 0) -> SampleError:
        ((_, source),) = self.names(np.array([number]), side)
        shard = self.files.shard_place(int(self.samples["shard"][number]))
        return SampleError(f"cannot read {source!r} from {shard}: {reason}", number)

    def check_shards(self) -> None:
        for shard in range(len(self.manifest.shards)):
            try:
                self.files.check_shard(shard)
            except OSError as error:
                raise self.fault(int(self.shard_starts[shard]), error) from error

    def _read(self, number: int, shard: int, side: int, take: Callable[[Read], bytes], afresh: bool = False) -> Content:
        def block() -> Block:
            return self.block(int(self.block_starts.searchsorted(number, "right")) - 1)

        try:
            with self.files.opened(shard, block, afresh) as read:
                return np.frombuffer(take(read), np.uint8)
        except OSError as error:
            if self.files.is_remote and not afresh:  # the fault may be the transfer's or the cache's
                return self._read(number, shard, side, take, afresh=True)
            raise self.fault(number, error, side) from error

    def read_members(self, numbers: Numbers, field: str = "image") -> list[Content]:
        """`field` is "image" or "labels"."""
        rows = self.samples.take(numbers)
        shards, members = rows["shard"].tolist(), rows[field].tolist()
        if isinstance(self.files, LocalFiles):
            with contextlib.suppress(OSError):  # one by one, the sample at fault is found
                return _read_together(self.files, shards, members)
        return [
            self._read(number, shard, 0, functools.partial(_verified, *member))
            for number, shard, member in zip(numbers.tolist(), shards, members, strict=True)
        ]

    def covering(self, window: Window, height: int, width: int) -> Window:
        """The least of an image of this size that can be decoded alone, and that holds `window`."""
        return Window(0, 0, height, width) if self._tilings is None else window.grown(0, tiles.SIDE, height, width)

    def read_whole(self, number: int, side: int) -> Content:
        member = self.sides[side]["image"][number].item()
        return self._read(number, int(self.samples["shard"][number]), side, functools.partial(_verified, *member))

    def read_window(self, number: int, side: int, window: Window) -> Content:
        """An image file of a window that `covering` gave."""
        row = self.sides[side][number]
        if self._tilings is None or window == (0, 0, row["height"], row["width"]):
            return self.read_whole(number, side)
        shard, member = int(self.samples["shard"][number]), row["image"].item()
        table, channels, bits = self._tilings[number * len(self.sides) + side].item()

        def cut(read: Read) -> bytes:
            def read_within(offset: int, length: int) -> bytes:
                return read(member[0] + offset, length)

            return tiles.cut(
                _verified(table[0], table[1], table[2], read), read_within, int(row["width"]), channels, bits, window
            )

        return self._read(number, shard, side, cut)
