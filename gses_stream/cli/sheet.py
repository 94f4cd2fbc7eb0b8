"""Draws labelled samples side by side."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

_GAP = 6
_CAPTION_HEIGHT = 24


class Tile(NamedTuple):
    caption: str
    image: Image.Image
    boxes: list[list[float]]  # xyxy
    names: list[str]


def contact_sheet(tiles: Sequence[Tile], columns: int) -> Image.Image:
    cell_width = max(tile.image.width for tile in tiles) + _GAP
    cell_height = max(tile.image.height for tile in tiles) + _CAPTION_HEIGHT + _GAP
    sheet = Image.new("RGB", (columns * cell_width + _GAP, -(-len(tiles) // columns) * cell_height), "white")
    pen = ImageDraw.Draw(sheet)
    for place, tile in enumerate(tiles):
        left, top = _GAP + place % columns * cell_width, _CAPTION_HEIGHT + place // columns * cell_height
        pen.text((left, top - 4), tile.caption, "black", anchor="ld", font_size=15)
        sheet.paste(tile.image, (left, top))
        for (x0, y0, x1, y1), name in zip(tile.boxes, tile.names, strict=True):
            pen.rectangle((left + x0, top + y0, left + x1, top + y1), outline="lime", width=2)
            pen.text((left + x0 + 4, top + y0 + 2), name, "lime", font_size=13, stroke_width=1, stroke_fill="black")
    return sheet
