"""Reads explicit lists of pairs: one file with two columns, or two files that go line by line."""

import csv
import shlex
from pathlib import Path

from gses_stream.errors import DataError
from gses_stream.formats.files import IMAGE_SUFFIXES, read_text
from gses_stream.formats.pair_names import role_of

Names = tuple[str, str]  # degraded, clean


def _lines(path: Path) -> list[tuple[int, str]]:
    numbered = enumerate((line.strip().replace("\\", "/") for line in read_text(path).splitlines()), start=1)
    lines = [(number, line) for number, line in numbered if line.strip(',; \t"') and not line.startswith("#")]
    if not lines:
        raise DataError(f"{path} lists no images")
    return lines


def _splittings(line: str) -> list[list[str]]:
    """Each way in which the line has exactly two fields."""
    try:
        ways = [next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in "\t,;"]
        ways.append(shlex.split(line.replace("'", "\0")))  # an apostrophe is part of a name
    except (csv.Error, ValueError):
        return []
    trimmed = [[field.strip().replace("\0", "'") for field in way if field.strip()] for way in ways]
    return [way for way in trimmed if len(way) == 2]


def _is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def read_columns(path: Path) -> tuple[list[Names], str]:
    """The pairs, and which column was taken for which side."""
    rows: list[Names] = []
    header: list[str] = []
    for number, line in _lines(path):
        ways = _splittings(line)
        if fields := next((way for way in ways if all(map(_is_image, way))), None):
            rows.append((fields[0], fields[1]))
        elif ways and not (rows or header or any(map(_is_image, ways[0]))):
            header = ways[0]
        else:
            raise DataError(
                f"{path}, line {number}: expected a degraded and a clean image, with a comma, a tab or a space "
                f"between them, not {line[:200]!r}. For a list of degraded images alone, name the other with --clean"
            )
    if not rows:
        raise DataError(f"{path} lists no images")
    # RealBlur's lists have the clean image first.
    roles = {tuple(map(role_of, header))} if any(map(role_of, header)) else {tuple(map(role_of, row)) for row in rows}
    if roles <= {("clean", "degraded"), ("clean", None), (None, "degraded")}:
        return [(second, first) for first, second in rows], "the list, whose first column is named as the clean one"
    if {("clean", "degraded"), ("degraded", "clean")} <= roles:
        raise DataError(f"{path} has the clean image first on some lines and second on others; use one order")
    return rows, "the list, with the degraded image first"


def read_in_step(degraded: Path, clean: Path) -> list[Names]:
    firsts, seconds = ([line.strip('"') for _, line in _lines(path)] for path in (degraded, clean))
    if len(firsts) != len(seconds):
        raise DataError(f"{degraded} lists {len(firsts):,} images and {clean} lists {len(seconds):,}")
    return list(zip(firsts, seconds, strict=True))
