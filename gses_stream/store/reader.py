"""Reads the samples of one dataset by their numbers."""

import functools
import mmap
import os
import weakref
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from gses_stream.columns import bounds_of, ranges
from gses_stream.errors import DataError, SampleError
from gses_stream.frames import Window
from gses_stream.store import layout, tiles
from gses_stream.store.files import Block, Files, block_count
from gses_stream.store.records import Id
from gses_stream.store.runs import Content, Numbers, Runs, split

Rows = NDArray[np.void]
_RESIDENT_INDEX_BYTES = 32 * 10**6
_NAMES = msgspec.json.Decoder(list[tuple[Id, str]])
_WIDER_THAN_ANY_IMAGE = 2**32
_BAD_MEMBER = "its checksum is wrong, so the shard is damaged or was replaced"
_BAD_TILE = "a tile's checksum is wrong, so the shard is damaged"


class _Map(NamedTuple):
    name: str
    memory: mmap.mmap
    file: BinaryIO
    state: tuple[int, int]


def _file_state(file: BinaryIO) -> tuple[int, int]:
    state = os.fstat(file.fileno())
    return state.st_size, state.st_mtime_ns


class _Batch(NamedTuple):
    numbers: Numbers
    sides: Numbers
    shards: Numbers


class StoredDataset:
    def __init__(self, files: Files) -> None:
        self.files, self.manifest = files, files.manifest
        self._maps: list[_Map] = []
        self.samples, self.objects, self._names = (self._map_index(name) for name in layout.REQUIRED_INDEX_FILES)
        # The rows of each sample's image, and then those of any clean one.
        self.sides = [self.samples, *([self._map_index(layout.PAIRS_FILE)] if self.manifest.task == "pairs" else [])]
        self.tilings = self._map_index(layout.TILES_FILE) if self.manifest.storage == "tiles" else None
        self.is_shrunk = layout.ORIGINALS_FILE in self.manifest.index
        self._originals = self._map_index(layout.ORIGINALS_FILE) if self.is_shrunk else None
        self._grey = self._map_index(layout.GREY_FILE) if layout.GREY_FILE in self.manifest.index else None
        # Windows on this grid can be decoded alone.
        self.grid = _WIDER_THAN_ANY_IMAGE if self.tilings is None else tiles.SIDE
        # These two files cover the checksums of the images and of their JSON.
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

    @functools.cached_property
    def shapes(self) -> Rows | None:
        """A row for each object. None if the release that wrote the dataset did not record them."""
        if (kinds := self.manifest.shapes) is None or (not kinds and len(self.objects)):
            return None
        if layout.SHAPES_FILE in self.manifest.index:
            return self._map_index(layout.SHAPES_FILE)
        return np.broadcast_to(np.array(kinds[:1], layout.SHAPE), len(self.objects))

    def are_grey(self, numbers: Numbers) -> NDArray[np.bool_]:
        """Whether each sample's image has equal channels in every pixel. Of a pair, that is the degraded one."""
        if self._grey is not None:
            return np.asarray(self._grey.take(numbers), bool)
        if self.manifest.grey is not None:
            return np.full(len(numbers), self.manifest.grey > 0)
        is_known, is_grey = self._found_grey
        if len(new := np.unique(numbers[~is_known[numbers]])):
            is_grey[new] = self._look_for_grey(new)
            is_known[new] = True
        return np.asarray(is_grey[numbers])

    @functools.cached_property
    def _found_grey(self) -> NDArray[np.bool_]:
        """For a dataset whose release did not record it: which images have been looked at, and which are grey."""
        return np.zeros((2, len(self)), bool)

    def _look_for_grey(self, numbers: Numbers) -> NDArray[np.bool_]:
        """A tiled image is read whole only if the tile in its middle is grey."""
        from gses_stream.store.grey import are_grey_tiles, is_grey_file  # they load the image libraries

        if self.tilings is None:
            return np.array([*map(is_grey_file, self.read_members(numbers))])
        found = np.asarray(self.tilings.take(numbers * len(self.sides))["channels"] == 1)
        if len(rows := np.flatnonzero(~found)):
            height, width = (self.samples.take(numbers[rows])[side].astype(np.intp) for side in ("height", "width"))
            middles = Window(height // 2, width // 2, 1, 1).grown(0, self.grid, height, width)
            for row, tile in zip(rows, self.read_windows(numbers[rows], 0 * rows, middles), strict=True):
                found[row] = are_grey_tiles(tile) and are_grey_tiles(*self.read_members(numbers[[row]]))
        return found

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
        names, spans = self._names.data, self.sides[side].take(numbers)["name"].tolist()
        return _NAMES.decode(b"[%b]" % b",".join([names[start : start + count] for start, count in spans]))

    def originals(self, numbers: Numbers, side: int = 0) -> Window:
        """What each image shows of its source, in whose pixels the annotations are. `--max-side` stores it smaller."""
        if self._originals is None:
            rows = self.sides[side].take(numbers)
            return Window(0 * numbers, 0 * numbers, rows["height"].astype(np.intp), rows["width"].astype(np.intp))
        rows = self._originals.take(numbers * len(self.sides) + side)
        return Window(*[rows[name].astype(np.intp) for name in Window._fields])

    def labelled_size(self, number: int) -> tuple[int, int]:
        _, _, (height,), (width,) = self.originals(np.array([number]))
        return int(height), int(width)

    def objects_of(self, numbers: Numbers) -> tuple[Rows, Numbers]:
        """The objects of all these samples, and for each its sample's place among them."""
        spans = self.samples.take(numbers)["objects"]
        starts, counts = spans["start"].astype(np.intp), spans["count"].astype(np.intp)
        return self.objects.take(ranges(starts, counts)), np.arange(len(numbers)).repeat(counts)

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

    def _read(self, batch: _Batch, buffer: Content, runs: Runs, complaint: str) -> None:
        if self.files.read_at_once(buffer, batch.shards, runs):
            return
        memory, (owners, offsets, places, firsts, bounds, checksums) = buffer.data, [each.tolist() for each in runs]

        def read_block(block: Block, its_runs: list[int], failures: int = 0) -> None:
            run = its_runs[0]
            try:
                with self.files.opened(block) as read:
                    for run in its_runs:
                        first, end = firsts[run], firsts[run + 1]
                        shift = places[run] - bounds[first]
                        if read(memory[places[run] : shift + bounds[end]], offsets[run]) < bounds[end] - bounds[first]:
                            raise OSError(complaint)
                        for span in range(first, end):
                            content = memory[shift + bounds[span] : shift + bounds[span + 1]]
                            if layout.checksum(content) != checksums[span]:
                                raise OSError(complaint)
            except OSError as error:
                if self.files.discard(block, failures + 1):  # the fault may be the transfer's or the cache's
                    return read_block(block, its_runs, failures + 1)
                raise self.fault(int(batch.numbers[owners[run]]), error, batch.sides[owners[run]]) from error

        block_ends = self.block_starts.searchsorted(batch.numbers, "right").tolist()
        runs_of_blocks: dict[int, list[int]] = {}
        for run, owner in enumerate(owners):
            runs_of_blocks.setdefault(block_ends[owner] - 1, []).append(run)
        for place, its_runs in runs_of_blocks.items():
            read_block(self.block(place), its_runs)

    def _read_end_to_end(self, batch: _Batch, members: Rows) -> tuple[Content, Numbers]:
        bounds, each = bounds_of(members["bytes"]), np.arange(len(members) + 1)
        buffer, offsets = np.empty(bounds[-1], np.uint8), members["offset"].astype(np.intp)
        self._read(
            batch, buffer, Runs(each[:-1], offsets, bounds[:-1], each, bounds, members["xxh3"].copy()), _BAD_MEMBER
        )
        return buffer, bounds

    def read_members(self, numbers: Numbers, field: str = "image", side: int = 0) -> list[Content]:
        """`field` is "image" or "labels"."""
        rows = self.samples.take(numbers)
        batch = _Batch(numbers, np.full(len(numbers), side), rows["shard"].astype(np.intp))
        return split(*self._read_end_to_end(batch, (self.sides[side].take(numbers) if side else rows)[field]))

    def read_windows(self, numbers: Numbers, sides: Numbers, windows: Window) -> list[Content]:
        """An image file for each of these windows, which lie on the grid."""
        first, last = self.samples.take(numbers), self.sides[-1].take(numbers)
        batch = _Batch(numbers, sides, first["shard"].astype(np.intp))
        images = np.where(sides, last["image"], first["image"])
        if self.tilings is None:
            return split(*self._read_end_to_end(batch, images))
        heights, widths = (np.where(sides, last[name], first[name]).astype(np.intp) for name in ("height", "width"))
        whole = (windows.height == heights) & (windows.width == widths)
        if whole.all():
            return split(*self._read_end_to_end(batch, images))
        if whole.any():
            groups = [
                iter(self.read_windows(numbers[chosen], sides[chosen], windows.take(chosen)))
                for chosen in (~whole, whole)
            ]
            return [next(groups[is_whole]) for is_whole in whole.tolist()]
        tilings = self.tilings.take(numbers * len(self.sides) + sides)
        tables = self._read_end_to_end(batch, tilings["table"])
        cut = tiles.Cut(*tables, images["offset"].astype(np.intp), widths, windows)
        self._read(batch, cut.buffer, cut.runs, _BAD_TILE)
        return cut.files(tilings["channels"], tilings["bits"])
