"""Tells a JPEG file whose pixels are all there from one that has lost some."""

import bisect
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from gses_stream import limits

_END = b"\xff\xd9"
_START_OF_SCAN = 0xDA
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_HUFFMAN_FRAMES = (*_SEQUENTIAL_FRAMES, 0xC2)
_RESTART_INTERVAL = b"\xff\xdd\0\4"
_MOST_UNITS = 2**16 - 1  # in a restart interval
_ROOMY_SIDE = 4096  # of a frame that has that many
_FEW_STRAY_BYTES = 99
_COEFFICIENTS = 64
_FILLER_THAT_MAY_BE_DATA = 8  # bytes
_READ_AHEAD = 8  # bytes that libjpeg may have taken, and so does not count as stray
_MOST_TRIMS = 3
_FIRST_BYTES = 4096  # of a scan
_UP_TO_LAST_RESTART = re.compile(rb".*\xff[\xd0-\xd7]", re.DOTALL)
# libjpeg's warnings. It reports only the first.
_NO_END = "Premature end of JPEG file"
_DAMAGE = re.compile(
    r"premature end|bad Huffman|bad arithmetic|instead of RST|\d{3,} extraneous bytes before marker 0xd[0-7a]", re.I
)
_DAMAGE_UNLESS_IN_HEADER = re.compile(r"\d{3,} extraneous bytes before marker 0xc4")  # the next scan's tables
_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0xd9")


class NoEndMarkerError(ValueError):
    """That is all that the file lacks, and DALI refuses it for that."""

    def __init__(self, ended: bytes) -> None:
        super().__init__("it has no end marker")
        self.ended = ended


class Reading(NamedTuple):
    is_flawless: bool  # if not, only a more lenient decoder can tell whether it is sound
    has_stray_bytes: bool = False  # after a scan's last row
    small: NDArray[np.uint8] | None = None  # a flawless file's pixels at an eighth of its size, in RGB or CMYK


def _header(content: bytes) -> Iterator[tuple[int, int]]:
    """Each marker and its position, up to the first scan's, or up to a stray byte."""
    position = 2
    while content[position] == 0xFF:
        yield (marker := content[position + 1]), position
        if marker == _START_OF_SCAN:
            return
        position += 1 if marker == 0xFF else 2 + int.from_bytes(content[position + 2 : position + 4])


def header_is_tidy(content: bytes) -> bool:
    """libjpeg skips stray bytes between header segments, and DALI does not."""
    return _START_OF_SCAN in dict(_header(content))


def _smallest(content: bytes, is_cmyk: bool) -> NDArray[np.uint8]:
    """It reads to the end, but barely computes the pixels."""
    colours = "CMYK" if is_cmyk else "RGB"
    return np.asarray(simplejpeg.decode_jpeg(content, colours, min_height=1, min_width=1, strict=True))


def _warning(content: bytes, is_cmyk: bool) -> str | None:
    try:
        _smallest(content, is_cmyk)
    except ValueError as error:
        return str(error)
    return None


def _stray_bytes(warning: str) -> int:
    return int(found[1]) if (found := _STRAY_BYTES.search(warning)) else 0


def _has_every_scan(content: bytes) -> bool:
    """libjpeg misses a cut between two scans, and any cut in arithmetic coding."""
    positions = dict(_header(content))
    frames = [positions[marker] for marker in _HUFFMAN_FRAMES if marker in positions]
    if not frames or _START_OF_SCAN not in positions:
        return False
    finished = 0
    for scan in re.finditer(rb"\xff\xda..(.)", content[positions[_START_OF_SCAN] :], re.DOTALL):
        components = scan[1][0]
        first, last, precision = scan.string[(at := scan.end() + 2 * components) : at + 3]
        finished += components * (last - first + 1) * (precision & 0xF == 0)
    return finished == _COEFFICIENTS * content[frames[0] + 9]


def _is_whole(data: bytes, left_over: int, is_cmyk: bool) -> bool:
    """`data` ends before the end marker. The warning about its stray bytes hides any later one, so they are cut off."""
    for _ in range(_MOST_TRIMS):
        data = data[: len(data) - left_over]
        if (warning := _warning(data + _END, is_cmyk)) is None:
            return _has_every_scan(data + _END)
        if not (left_over := _stray_bytes(warning)):
            break
    return False


def _with_end_marker(content: bytes, is_cmyk: bool) -> bytes:
    # A download that stopped may leave zeros in place of the rest, and they would decode.
    data = content[: len(content.rstrip(b"\0")) + _FILLER_THAT_MAY_BE_DATA].removesuffix(_END[:1])
    left_over = _stray_bytes(_warning(data + _END, is_cmyk) or "")
    if left_over > _FILLER_THAT_MAY_BE_DATA or not _is_whole(data, left_over, is_cmyk):
        raise ValueError(f"{_NO_END}, so part of the picture is lost")
    return data + _END


def _is_all_picture(header: bytes, scan: bytes, frame_at: int, is_cmyk: bool) -> bool:
    """Whether the scan has a bad code within the picture, or else ends exactly where a unit of blocks does.

    A restart interval makes libjpeg check every code, and stop after that many units.
    """
    roomy = header[: frame_at + 5] + struct.pack(">HH", _ROOMY_SIDE, _ROOMY_SIDE) + header[frame_at + 9 :]

    def warning(start: bytes, units: int, data: bytes) -> str:
        return _warning(start + _RESTART_INTERVAL + units.to_bytes(2) + data + _END, is_cmyk) or ""

    def runs_out(units: int, data: bytes) -> bool:
        return "premature end" in warning(roomy, units, data)

    if earlier := _UP_TO_LAST_RESTART.match(scan):  # its codes were all checked, and only its last interval is in doubt
        scan = scan[: 2 + int.from_bytes(scan[2:4])] + scan[earlier.end() :]
    elif "bad Huffman" in warning(header, _MOST_UNITS, scan):
        return True
    units = bisect.bisect_left(range(1, _MOST_UNITS + 1), True, key=lambda units: runs_out(units, scan))
    spoiled = scan[-1] | (scan[-1] + 1)  # its last zero, since only ones pad a scan
    return runs_out(units, scan[:-1] + bytes([spoiled]).replace(b"\xff", b"\xff\0"))


def _are_own_data(content: bytes, left_over: int, is_cmyk: bool) -> bool:
    """Damage within a scan can add blocks, so that the picture's last ones are left over, as stray bytes are."""
    if left_over <= _FEW_STRAY_BYTES:
        return False
    positions = dict(_header(content))
    start = positions.get(_START_OF_SCAN, 0)
    scan = content[start : content.index(_END, start)].rstrip(b"\xff")
    if not _is_whole(content[:start] + scan, left_over, is_cmyk):
        return True
    if (filler := len(scan) - len(scan.rstrip(scan[-1:]))) >= left_over:
        return filler - left_over > _READ_AHEAD + _FILLER_THAT_MAY_BE_DATA  # it stands in place of lost data
    return left_over > limits.MAX_STRAY_BYTES or any(
        _is_all_picture(content[:start], scan, positions[marker], is_cmyk)
        for marker in positions.keys() & _SEQUENTIAL_FRAMES
    )


def reduced(content: bytes, size: tuple[int, int], eighths: int, is_grey: bool) -> NDArray[np.uint8] | None:
    """Its pixels at so many eighths of its height and width, rounded up. None unless the file is flawless."""
    height, width = (-(-side * eighths // 8) for side in size)
    try:
        colours = "GRAY" if is_grey else "RGB"
        return np.asarray(simplejpeg.decode_jpeg(content, colours, min_height=height, min_width=width, strict=True))
    except ValueError:
        return None


def first_rows(content: bytes, count: int) -> NDArray[np.uint8]:
    """In RGB, at an eighth of their size. Those that the first `_FIRST_BYTES` do not reach have no colour."""
    positions = dict(_header(content))
    at = min(positions[marker] for marker in _HUFFMAN_FRAMES if marker in positions) + 5
    height, rest = (
        min(content[at : at + 2], count.to_bytes(2)),
        content[at + 2 : positions[_START_OF_SCAN] + _FIRST_BYTES],
    )
    return np.asarray(
        simplejpeg.decode_jpeg(content[:at] + height + rest + _END, min_height=1, min_width=1, strict=False)
    )


def read(content: bytes, is_cmyk: bool) -> Reading:
    """Raises if pixels are lost."""
    try:
        return Reading(is_flawless=True, small=_smallest(content, is_cmyk))
    except ValueError as error:
        warning = str(error)
    if _NO_END in warning:
        raise NoEndMarkerError(_with_end_marker(content, is_cmyk))
    stray_bytes = _stray_bytes(warning)
    is_damage = _DAMAGE.search(warning) or (_DAMAGE_UNLESS_IN_HEADER.search(warning) and header_is_tidy(content))
    if is_damage or (stray_bytes and _are_own_data(content, stray_bytes, is_cmyk)):
        raise ValueError(warning)
    return Reading(is_flawless=False, has_stray_bytes=stray_bytes > 0)
