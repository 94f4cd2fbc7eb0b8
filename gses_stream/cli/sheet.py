"""Draws labelled samples side by side."""

import colorsys
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from gses_stream.errors import OptionError

_GAP = 6
_CAPTION_HEIGHT = 24
_FONT_SIZE = 15
_MASK_OPACITY = 110
_GOLDEN_SECTION = 0.618  # keeps the hues of neighbouring objects apart


class Mark(NamedTuple):
    box: list[float]  # xyxy
    name: str
    mask: Image.Image | None = None  # of the image's size
    points: Sequence[Sequence[float]] = ()


class Tile(NamedTuple):
    caption: str
    image: Image.Image
    marks: Sequence[Mark] = ()


def as_picture(shares: Any) -> Image.Image:
    """From a loader's CHW tensor."""
    return Image.fromarray((255 * shares).round().byte().permute(1, 2, 0).cpu().numpy())


def sheet_path(wanted: Path | None, default_stem: str) -> Path:
    if wanted is None:
        names = itertools.chain([f"{default_stem}.png"], (f"{default_stem}-{n}.png" for n in itertools.count(2)))
        return next(path for path in map(Path, names) if not path.exists())
    if wanted.exists() or wanted.suffix.lower() != ".png" or not wanted.parent.is_dir():
        raise OptionError(f"--sheet must name a new .png file in an existing folder, not {wanted}")
    return wanted


def drawn(tile: Tile, longest_side: int | None = None) -> Tile:
    """With its marks on its image. It is scaled first, so that lines and names keep their size."""
    scale = longest_side / max(tile.image.size) if longest_side else 1
    size = max(round(scale * tile.image.width), 1), max(round(scale * tile.image.height), 1)
    image = tile.image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX)
    pen = ImageDraw.Draw(image)
    hues = ((1 / 3 + number * _GOLDEN_SECTION) % 1 for number in range(len(tile.marks)))
    colours = [tuple(round(255 * share) for share in colorsys.hsv_to_rgb(hue, 0.8, 1)) for hue in hues]
    for mark, colour in zip(tile.marks, colours, strict=True):
        if mark.mask:
            image.paste(colour, mask=mark.mask.point(lambda value: _MASK_OPACITY * (value > 0)).resize(size))
    for mark, colour in zip(tile.marks, colours, strict=True):
        left, top, right, bottom = (scale * side for side in mark.box)
        pen.rectangle((left, top, right, bottom), outline=colour, width=2)
        pen.text((left + 4, top + 2), mark.name, colour, font_size=13, stroke_width=1, stroke_fill="black")
        for x, y in mark.points:
            pen.circle((scale * x, scale * y), 3, colour, "black")
    return Tile(tile.caption, image)


def _fitted(caption: str, pen: ImageDraw.ImageDraw, width: int) -> str:
    """Cut in the middle, since a file name's end tells it apart as often as its start."""
    for kept in range(min(len(caption), width), 0, -1):
        text = (
            caption
            if kept == len(caption)
            else f"{caption[: kept - kept // 3]}...{caption[len(caption) - kept // 3 :]}"
        )
        if pen.textlength(text, font_size=_FONT_SIZE) <= width:
            return text
    return ""


def contact_sheet(tiles: Sequence[Tile], columns: int) -> Image.Image:
    """Of tiles that are already drawn."""
    cell_width = max(tile.image.width for tile in tiles) + _GAP
    cell_height = max(tile.image.height for tile in tiles) + _CAPTION_HEIGHT + _GAP
    sheet = Image.new("RGB", (columns * cell_width + _GAP, -(-len(tiles) // columns) * cell_height), "white")
    pen = ImageDraw.Draw(sheet)
    for place, tile in enumerate(tiles):
        left, top = _GAP + place % columns * cell_width, _CAPTION_HEIGHT + place // columns * cell_height
        caption = _fitted(" ".join(tile.caption.split()), pen, cell_width - _GAP)
        pen.text((left, top - 4), caption, "black", anchor="ld", font_size=_FONT_SIZE)
        sheet.paste(tile.image, (left, top))
    return sheet
