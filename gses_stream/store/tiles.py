"""Tiled storage: a TIFF file whose tiles can be read and verified alone, and passed on as a smaller TIFF."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream.frames import Window
from gses_stream.store.layout import checksum

SIDE = 64
_ZSTD, _ZSTD_LEVEL = 50000, 1  # higher levels do not shrink photos
_HORIZONTAL_DIFFERENCES = 2
_SHORT, _LONG = 3, 4
_TAG_COUNT = 13
_DEPTHS_AT = 8 + 2 + 12 * _TAG_COUNT + 4
TABLE_AT = _DEPTHS_AT + 6
_TABLE_BYTES_PER_TILE = 4 + 4 + 8


class Tiling(NamedTuple):
    channels: int
    bits: int
    table_bytes: int


def _file(height: int, width: int, channels: int, bits: int, tiles: list[Any], checksums: bytes) -> bytes:
    """The header and tags, the table (each tile's offset, then its length, then `checksums`), and the tiles."""
    count, lengths = len(tiles), [len(tile) for tile in tiles]
    offsets = np.cumsum([TABLE_AT + 8 * count + len(checksums), *lengths[:-1]]).tolist()
    tags = (
        *(256, _LONG, 1, width),
        *(257, _LONG, 1, height),
        *(258, _SHORT, channels, bits if channels == 1 else _DEPTHS_AT),
        *(259, _SHORT, 1, _ZSTD),
        *(262, _SHORT, 1, 1 if channels == 1 else 2),  # grey or RGB
        *(277, _SHORT, 1, channels),
        *(284, _SHORT, 1, 1),  # interleaved channels
        *(317, _SHORT, 1, _HORIZONTAL_DIFFERENCES),
        *(322, _SHORT, 1, SIDE),
        *(323, _SHORT, 1, SIDE),
        *(324, _LONG, count, offsets[0] if count == 1 else TABLE_AT),
        *(325, _LONG, count, lengths[0] if count == 1 else TABLE_AT + 4 * count),
        *(339, _SHORT, 1, 1),  # unsigned
    )
    form = f"<4sIH{'HHII' * _TAG_COUNT}I3H{2 * count}I"
    head = struct.pack(form, b"II*\0", 8, _TAG_COUNT, *tags, 0, bits, bits, bits, *offsets, *lengths)
    return b"".join([head, checksums, *tiles])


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
    tiling = Tiling(channels, bits, _TABLE_BYTES_PER_TILE * len(tiles))
    return _file(height, width, channels, bits, tiles, checksums), tiling


def cut(table: bytes, read: Callable[[int, int], bytes], width: int, channels: int, bits: int, window: Window) -> bytes:
    """A TIFF of a window on the grid of tiles. `read(offset, length)` reads from the whole image's file."""
    count, across = len(table) // _TABLE_BYTES_PER_TILE, -(width // -SIDE)
    first, wanted = window.left // SIDE, -(window.width // -SIDE)
    tiles = []
    for row in range(window.top // SIDE, -((window.top + window.height) // -SIDE)):
        place = row * across + first
        (offset,) = struct.unpack_from("<I", table, 4 * place)
        lengths = struct.unpack_from(f"<{wanted}I", table, 4 * (count + place))
        run = memoryview(read(offset, sum(lengths)))
        for length, expected in zip(
            lengths, struct.unpack_from(f"<{wanted}Q", table, 8 * (count + place)), strict=True
        ):
            tile, run = run[:length], run[length:]
            if checksum(tile) != expected:
                raise OSError("a tile's checksum is wrong, so the shard is damaged")
            tiles.append(tile)
    return _file(window.height, window.width, channels, bits, tiles, b"")
