"""Reads explicit lists of pairs: one file with two columns of images, or two files that go line by line."""

import csv
import shlex
from pathlib import Path

from gses_stream.convert.files import has_suffix, read_text
from gses_stream.convert.finder import slashed
from gses_stream.convert.pairs.names import match, orders
from gses_stream.errors import DataError

Names = tuple[str, str]  # degraded, clean
_SEPARATORS = "\t,; "


def _lines(path: Path) -> list[tuple[int, str]]:
    numbered = enumerate((slashed(line.strip(" ")) for line in read_text(path).splitlines()), start=1)
    lines = [(number, line) for number, line in numbered if line.strip(f'{_SEPARATORS}"') and not line.startswith("#")]
    if not lines:
        raise DataError(f"{path} lists no images")
    return lines


def _fields(line: str, separator: str) -> list[str]:
    try:
        if separator == " ":  # an apostrophe is part of a name
            return [field.replace("\0", "'") for field in shlex.split(line.replace("'", "\0"))]
        return [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except (csv.Error, ValueError):
        return []


def _two_images(line: str) -> tuple[Names, str, list[int]] | None:
    """The images, the separator, and their columns. A table may have more columns, but a plain line may not."""
    for separator in _SEPARATORS:
        fields = _fields(line, separator)
        columns = [place for place, field in enumerate(fields) if has_suffix(field)]
        if len(columns) == 2 and (separator != " " or len(fields) == 2):
            return (fields[columns[0]], fields[columns[1]]), separator, columns
    return None


def read_columns(path: Path) -> tuple[list[Names], str]:
    """The pairs, and which column was taken for which side."""
    lines = _lines(path)
    has_header = len(lines) > 1 and "." not in lines[0][1]
    rows, titles = [], []
    for number, line in lines[has_header:]:
        if not (found := _two_images(line)):
            raise DataError(
                f"{path}, line {number}: expected a degraded and a clean image, with a comma, a tab or a space "
                f"between them, not {line[:200]!r}. For a list of degraded images alone, name the other with --clean"
            )
        rows.append(found[0])
        if has_header and len(rows) == 1 and len(header := _fields(lines[0][1], found[1])) > found[2][1]:
            titles = [(header[found[2][0]].casefold(), header[found[2][1]].casefold())]
    evidence = orders(titles if titles and {*titles[0]} == {"degraded", "clean"} else titles + rows)
    if len(evidence) > 1:
        raise DataError(
            f"the names in {path} put the clean image first in some places and second in others. "
            "If the columns are right, give them the titles degraded and clean"
        )
    if evidence == {"clean first"}:  # as in RealBlur's lists
        return [(second, first) for first, second in rows], "the list, whose first column is named as the clean one"
    return rows, "the list, with the degraded image first"


def read_in_step(degraded: Path, clean: Path) -> list[Names]:
    firsts, seconds = ([line.strip(f'{_SEPARATORS}"') for _, line in _lines(path)] for path in (degraded, clean))
    if len(firsts) != len(seconds):
        raise DataError(f"{degraded} lists {len(firsts):,} images and {clean} lists {len(seconds):,}")
    by_name = match(firsts, seconds).pairs
    if len(by_name) == len(firsts) and (strays := [place for place, other in by_name.items() if place != other]):
        raise DataError(
            f"{degraded} and {clean} seem to be in different orders: {firsts[strays[0]]!r} stands against "
            f"{seconds[strays[0]]!r}. Sort them alike, or write each pair on one line"
        )
    return list(zip(firsts, seconds, strict=True))
