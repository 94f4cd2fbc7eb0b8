"""Tiled storage: a TIFF file whose tiles can be read and verified alone, and passed on as a smaller TIFF."""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream.columns import bounds_of, ranges
from gses_stream.frames import Window
from gses_stream.store.layout import checksum
from gses_stream.store.runs import Content, Numbers, Runs, split

SIDE = 64
_ZSTD, _ZSTD_LEVEL = 50000, 1  # higher levels do not shrink photos
_HORIZONTAL_DIFFERENCES = 2
_SHORT, _LONG = 3, 4
_TAG_COUNT = 13
_START = struct.pack("<4sIH", b"II*\0", 8, _TAG_COUNT)
_HEAD = np.dtype([("start", f"S{len(_START)}"), ("tags", "<u4", (_TAG_COUNT, 3)), ("end", "<u4"), ("depths", "<u2", 3)])
TABLE_AT = _HEAD.itemsize
_DEPTHS_AT = TABLE_AT - _HEAD["depths"].itemsize
_CHECKSUM_BYTES = 8
_TABLE_BYTES_PER_TILE = 4 + 4 + _CHECKSUM_BYTES


class Tiling(NamedTuple):
    channels: int
    bits: int
    table_bytes: int


def _tiles_in(pixels: Numbers) -> Numbers:
    return (pixels + (SIDE - 1)) // SIDE


def _at_every_byte(buffer: Content, dtype: str) -> np.ndarray:
    return np.ndarray(len(buffer) - np.dtype(dtype).itemsize + 1, dtype, buffer, strides=(1,))


class _Tiffs:
    """Files end to end. Each has its head, a table (tiles' offsets, lengths and any checksums), and its tiles."""

    def __init__(self, counts: Numbers, lengths: NDArray[np.integer], table_bytes_per_tile: int) -> None:
        self._counts, self._lengths, self.tile_bounds = counts, lengths, bounds_of(lengths)
        self._first_tiles = bounds_of(counts)
        self._tiles_at = TABLE_AT + table_bytes_per_tile * counts
        earlier_tiles = self.tile_bounds[self._first_tiles]
        self.bounds = bounds_of(self._tiles_at) + earlier_tiles
        self.offsets = self.tile_bounds[:-1] + (self._tiles_at - earlier_tiles[:-1]).repeat(counts)

    def describe(self, buffer: Content, heights: Numbers, widths: Numbers, channels: Numbers, bits: Numbers) -> None:
        """Write all that comes before the checksums."""
        counts, starts, firsts = self._counts, self.bounds[:-1], self._first_tiles[:-1]
        grey, single = channels == 1, counts == 1
        tags = (
            (256, _LONG, 1, widths),
            (257, _LONG, 1, heights),
            (258, _SHORT, channels, np.where(grey, bits, _DEPTHS_AT)),
            (259, _SHORT, 1, _ZSTD),
            (262, _SHORT, 1, np.where(grey, 1, 2)),  # grey or RGB
            (277, _SHORT, 1, channels),
            (284, _SHORT, 1, 1),  # interleaved channels
            (317, _SHORT, 1, _HORIZONTAL_DIFFERENCES),
            (322, _SHORT, 1, SIDE),
            (323, _SHORT, 1, SIDE),
            (324, _LONG, counts, np.where(single, self._tiles_at, TABLE_AT)),
            (325, _LONG, counts, np.where(single, self._lengths[firsts], TABLE_AT + 4 * counts)),
            (339, _SHORT, 1, 1),  # unsigned
        )
        heads = np.zeros(len(counts), _HEAD)
        heads["start"], heads["depths"] = _START, bits[:, None]
        words = heads["tags"].T
        for place, (code, kind, count, value) in enumerate(tags):
            words[0, place], words[1, place], words[2, place] = code | kind << 16, count, value
        _at_every_byte(buffer, f"V{TABLE_AT}")[starts] = heads.view(f"V{TABLE_AT}")
        table, places = _at_every_byte(buffer, "<u4"), ranges(starts + TABLE_AT, counts, 4)
        table[places] = self.offsets
        table[places + (4 * counts).repeat(counts)] = self._lengths


def encode(pixels: NDArray[np.unsignedinteger]) -> tuple[bytes, Tiling]:
    """From HWC pixels of 8 or 16 bits, with 1 or 3 channels."""
    import imagecodecs  # loaders, which only cut windows, do not need it

    height, width, channels = pixels.shape
    tiles = []
    for top in range(0, height, SIDE):
        band = pixels[top : top + SIDE]
        differences = np.zeros((SIDE, width + -width % SIDE, channels), pixels.dtype.newbyteorder("<"))
        np.subtract(band[:, 1:], band[:, :-1], out=differences[: len(band), 1:width])
        differences[: len(band), :width:SIDE] = band[:, ::SIDE]
        blocks = np.ascontiguousarray(differences.reshape(SIDE, -1, SIDE * channels).swapaxes(0, 1))
        tiles += [imagecodecs.zstd_encode(block, _ZSTD_LEVEL) for block in blocks]
    checksums = np.array([checksum(tile) for tile in tiles], "<u8").tobytes()
    bits = 8 * pixels.itemsize
    tiff = _Tiffs(np.array([len(tiles)]), np.array([len(tile) for tile in tiles]), _TABLE_BYTES_PER_TILE)
    head = np.empty(tiff.offsets[0] - len(checksums), np.uint8)
    tiff.describe(head, *np.array([[height], [width], [channels], [bits]]))
    return b"".join([head.data, checksums, *tiles]), Tiling(channels, bits, _TABLE_BYTES_PER_TILE * len(tiles))


class Cut:
    """Windows on the grid of tiles. Once their `runs`, each a row of tiles, are in `buffer`, they become TIFF files."""

    def __init__(self, tables: Content, bounds: Numbers, offsets: Numbers, widths: Numbers, windows: Window) -> None:
        """Of whole images: their tables end to end with the bounds of those, their files' offsets, and their widths."""
        across, tall, wide = _tiles_in(widths), _tiles_in(windows.height), _tiles_in(windows.width)
        owners, in_row = np.arange(len(widths)).repeat(tall), wide.repeat(tall)
        first_tiles = ranges(windows.top // SIDE, tall) * across[owners] + (windows.left // SIDE)[owners]
        starts, stored = bounds[owners], ((bounds[1:] - bounds[:-1]) // _TABLE_BYTES_PER_TILE)[owners]
        words, offsets_at = tables.view("<u4"), starts // 4 + first_tiles
        lengths = words[ranges(offsets_at + stored, in_row)]
        checksums = tables.view("<u8")[ranges(starts // _CHECKSUM_BYTES + stored + first_tiles, in_row)]
        self._windows = windows
        self._tiffs = tiffs = _Tiffs(tall * wide, lengths, _TABLE_BYTES_PER_TILE - _CHECKSUM_BYTES)
        self.buffer = np.empty(tiffs.bounds[-1], np.uint8)
        first_spans = bounds_of(in_row)
        places = tiffs.bounds[owners] + tiffs.offsets[first_spans[:-1]]
        self.runs = Runs(owners, offsets[owners] + words[offsets_at], places, first_spans, tiffs.tile_bounds, checksums)

    def files(self, channels: Numbers, bits: Numbers) -> list[Content]:
        self._tiffs.describe(self.buffer, self._windows.height, self._windows.width, channels, bits)
        return split(self.buffer, self._tiffs.bounds)
