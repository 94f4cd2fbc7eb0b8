"""Puts drawn tiles side by side, and shows or saves the sheet."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from gses_stream import options
from gses_stream.drawing.tiles import TAG_HEIGHT, Font, Tile, class_colour, fitted, legible_name, tag
from gses_stream.errors import OptionError

TILE_SIDE = 400
_GAP = 6
_CAPTION_HEIGHT = 24
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def _legend(tiles: Sequence[Tile], font: Font, width: int) -> list[tuple[Image.Image, int, int]]:
    """A tag for each class that shows, with its left and its line. A crowded image cannot name all its objects."""
    names = {mark.number: mark.name for tile in tiles for mark in tile.marks if mark.name}
    placed, left, line = [], _GAP, 0
    for number, name in sorted(names.items()):
        picture = tag(legible_name(name, number, font), class_colour(number), font, width - 2 * _GAP)
        if left + picture.width + _GAP > width:
            left, line = _GAP, line + 1
        placed.append((picture, left, line))
        left += picture.width + _GAP
    return placed


def contact_sheet(tiles: Sequence[Tile], columns: int, font: Font, cell_width: int = 0) -> Image.Image:
    """Of tiles that are already drawn."""
    cell_width, columns = max(cell_width, *(tile.image.width for tile in tiles)), min(columns, len(tiles))
    rows = [tiles[start : start + columns] for start in range(0, len(tiles), columns)]
    heights = [_CAPTION_HEIGHT + max(tile.image.height for tile in row) + _GAP for row in rows]
    legend = _legend(tiles, font, width := columns * (cell_width + _GAP) + _GAP)
    lines = legend[-1][2] + 1 if legend else 0
    sheet = Image.new("RGB", (width, sum(heights) + lines * (TAG_HEIGHT + _GAP)), "white")
    pen = ImageDraw.Draw(sheet)
    for place, tile in enumerate(tiles):
        left, top = _GAP + place % columns * (cell_width + _GAP), _CAPTION_HEIGHT + sum(heights[: place // columns])
        pen.text((left, top - 4), fitted(tile.caption, font, cell_width), "black", font, "ld")
        sheet.paste(tile.image, (left, top))
    for picture, left, line in legend:
        sheet.paste(picture, (left, sum(heights) + line * (TAG_HEIGHT + _GAP)))
    return sheet


@dataclass(frozen=True, repr=False)
class Preview:
    """The picture that `loader.preview()` returns. A notebook displays it by itself.

    Attributes:
        image: The samples side by side, as one Pillow image.
        samples: The record of each sample in the picture, as in `loader.last_samples`.
        labels: For each sample, a dict of plain values. A classified image has its `class`. A detection sample has
            `objects`, each with a `class` and a `box`. Any extra `fields` and `annotations` are included.
    """

    image: Image.Image
    samples: Sequence[Any] = ()
    labels: Sequence[dict[str, Any]] = ()

    def __repr__(self) -> str:
        return f"<gs.Preview of {len(self.samples)} samples; call .save(path), or use .image>"

    def _encoded(self, suffix: str) -> bytes:
        self.image.save(file := io.BytesIO(), Image.registered_extensions()[suffix], quality=95)
        return file.getvalue()

    def _repr_png_(self) -> bytes:
        return self._encoded(".png")

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the picture to a file.

        Args:
            path: The file's name. Its suffix decides the format: .png, .jpg, .jpeg or .webp.
            overwrite: Replace the file if it exists. Otherwise an existing file is refused.
        """
        mode = "wb" if options.flag("overwrite", overwrite) else "xb"
        content = self._encoded(options.choice("the file's suffix", Path(path).suffix.lower(), _SUFFIXES))
        try:
            with Path(path).open(mode) as file:
                file.write(content)
        except FileExistsError:
            raise OptionError(f"{path} exists; name a new file, or pass overwrite=True") from None
