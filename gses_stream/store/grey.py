"""Finds which stored images are grey, in shards whose index does not say.

A grey image has equal channels in every pixel. One coloured pixel settles it, so a small part is looked at first.
"""

import contextlib
import zlib

import imagecodecs
import numpy as np

from gses_stream.store import decoding, jpeg
from gses_stream.store.runs import Content

_FIRST_ROWS = 8
_PNG_HEADER, _PNG_HEIGHT, _PNG_INTERLACING, _PNG_HEADER_END = 12, 20, 28, 29  # positions in the file


def _first_rows(content: bytes) -> decoding.Pixels | None:
    """Of a JPEG or a PNG, by decoding it as if its header said that it ends there."""
    if content.startswith(b"\xff\xd8"):
        return jpeg.first_rows(content, _FIRST_ROWS)
    if content.startswith(b"IHDR", _PNG_HEADER) and not content[_PNG_INTERLACING]:
        height = min(content[_PNG_HEIGHT : _PNG_HEIGHT + 4], _FIRST_ROWS.to_bytes(4))
        header = content[_PNG_HEADER:_PNG_HEIGHT] + height + content[_PNG_HEIGHT + 4 : _PNG_HEADER_END]
        short = content[:_PNG_HEADER], header, zlib.crc32(header).to_bytes(4), content[_PNG_HEADER_END + 4 :]
        with decoding.opened(b"".join(short)) as image:
            return np.atleast_3d(np.asarray(image))
    return None


def is_grey_file(file: Content) -> bool:
    """False for a damaged file, which the loader's own decoder then reports."""
    content = file.tobytes()
    with contextlib.suppress(Exception):  # Pillow raises many kinds
        if (rows := _first_rows(content)) is not None and decoding.has_colour(rows):
            return False
        if decoding.stores_grey(content):
            return True
    with contextlib.suppress(Exception):
        return decoding.is_grey(content, decoding.examine(content, to_the_end=False))
    return False


def are_grey_tiles(tiff: Content) -> bool:
    return not decoding.has_colour(imagecodecs.tiff_decode(tiff.tobytes()))
