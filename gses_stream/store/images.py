"""Checks a source image, works out which way up its labels were made, and brings it to its stored form."""

import contextlib
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from PIL import UnidentifiedImageError

from gses_stream.errors import DataError
from gses_stream.frames import UPRIGHT, Orientation
from gses_stream.store import alpha, decoding, jpeg, shrinking, tiles
from gses_stream.store.alpha import AlphaRule
from gses_stream.store.records import ExifRule, Record
from gses_stream.store.shrinking import Shrink

Storage = Literal["original", "tiles"]
# Files that Pillow does not know, by how they start.
_ADVICE = {
    rb"....ftyp(....){0,8}he[iv][cxms]": "is in the HEIC format; save it as JPEG or PNG first, as with heif-convert",
    rb"\xff\x0a|....JXL ": "is in the JPEG XL format; save it as JPEG or PNG first, as with djxl",
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the image with `git lfs pull`",
    rb"": "is not an image file of a known format, or is damaged",
}
_ABOUT_KEPT_FILES = ("jpegs_with_stray_bytes", "jpegs_without_end_marker", "pngs_with_large_metadata")


class UnusableImageError(DataError):
    """A fault of one image, which the user may choose to skip."""


class Rules(NamedTuple):
    exif: ExifRule
    storage: Storage
    alpha: AlphaRule | None
    is_of_pair: bool
    max_side: int | None


class CheckedImage(NamedTuple):
    content: bytes
    extension: str
    width: int  # after `orientation`, and before `shrink`
    height: int
    orientation: int  # the EXIF orientation to apply so that the labels fit
    bits: int
    tag: int  # the orientation that the source file's EXIF data states
    transcoded: bool = False  # `content` is not the source file's
    counts: tuple[str, ...] = ()  # the fields of the report that it adds to
    tiling: tiles.Tiling | None = None
    shrink: Shrink | None = None
    is_grey: bool = False

    @property
    def stored_size(self) -> tuple[int, int]:
        return self.shrink.size if self.shrink else (self.height, self.width)


def _as_labelled(record: Record, content: bytes, facts: decoding.Facts, exif: ExifRule) -> CheckedImage:
    stored = facts.width, facts.height
    displayed = stored if facts.orientation == UPRIGHT else Orientation.of_exif(facts.orientation).size(*stored)
    declared = record.declared_size or (None, None)
    fits_stored, fits_displayed = (
        all(said in (None, side) for said, side in zip(declared, size, strict=True)) for size in (stored, displayed)
    )
    if not (fits_stored or fits_displayed):
        raise UnusableImageError(
            "{} is {} x {}, but the annotations say {} x {}, so its boxes would not fit".format(
                record.place, *displayed, *(side or "?" for side in declared)
            )
        )
    assumed = facts.orientation != UPRIGHT and fits_stored and fits_displayed
    rule = record.known_exif or (exif if facts.is_exif_orientation else "stored")
    turn = rule == "displayed" if assumed else fits_displayed
    (width, height), orientation = (displayed, facts.orientation) if turn else (stored, UPRIGHT)
    noticed = {
        "assumed_orientations": assumed and not record.known_exif and facts.is_exif_orientation,
        "ignored_xmp_orientations": assumed and not record.known_exif and not facts.is_exif_orientation,
        "jpegs_with_stray_bytes": facts.has_stray_bytes,
        "pngs_with_large_metadata": facts.has_large_notes,
    }
    tag = facts.orientation if facts.is_exif_orientation else UPRIGHT
    counts = tuple(name for name, holds in noticed.items() if holds)
    return CheckedImage(content, facts.extension or "", width, height, orientation, facts.bits, tag, counts=counts)


def _counted(image: CheckedImage, name: str) -> CheckedImage:
    return image._replace(counts=(*image.counts, name))


def _encoded_anew(image: CheckedImage, stored: decoding.Pixels, storage: Storage) -> CheckedImage:
    pixels = Orientation.of_exif(image.orientation).view(stored)
    if storage == "tiles":
        content, tiling = tiles.encode(alpha.colours(pixels))
        return image._replace(content=content, extension="tiff", orientation=UPRIGHT, tiling=tiling)
    return image._replace(content=decoding.as_png(pixels), extension="png", orientation=UPRIGHT, transcoded=True)


def _refuse_to_lose_alpha(record: Record, pixels: decoding.Pixels, is_of_pair: bool) -> None:
    """Not a fault of the image, so it is never skipped as damaged."""
    choice = (
        "--alpha white or --alpha black to lay such images on that ground, or --alpha drop to keep only the colours"
    )
    if is_of_pair:
        raise DataError(
            f"{record.place} has an alpha or fourth channel that is not opaque, and loaders yield RGB. If it is raw "
            f"data such as RGGB, make RGB images of it first. Otherwise pass {choice}"
        )
    if alpha.holds_shapes(pixels):
        raise DataError(
            f"{record.place} has shapes that only its transparency shows, and loaders yield RGB. Pass {choice}"
        )


def _examined(record: Record, content: bytes, rules: Rules) -> tuple[CheckedImage, decoding.Facts]:
    try:
        facts = decoding.examine(
            content, to_the_end=rules.storage == "original", max_side=rules.max_side, reduces=not rules.is_of_pair
        )
    except jpeg.NoEndMarkerError as error:
        image, facts = _examined(record, error.ended, rules)
        return _counted(image._replace(transcoded=True), "jpegs_without_end_marker"), facts
    except UnidentifiedImageError as error:
        advice = next(text for start, text in _ADVICE.items() if re.match(start, content, re.DOTALL))
        raise UnusableImageError(f"{record.place} {advice}") from error
    return _as_labelled(record, content, facts, rules.exif), facts


def _shrunk(image: CheckedImage, pixels: decoding.Pixels, facts: decoding.Facts, storage: Storage) -> CheckedImage:
    assert image.shrink
    small = shrinking.shrunk(
        alpha.colours(pixels), Orientation.of_exif(image.orientation), image.shrink, facts.reduction
    )
    counts = tuple(name for name in image.counts if name not in _ABOUT_KEPT_FILES)
    image = image._replace(orientation=UPRIGHT, counts=counts)
    if storage == "tiles" or not facts.is_lossy:
        return _encoded_anew(_counted(image, "shrunk_losslessly"), small, storage)
    return _counted(image, "shrunk_as_jpeg")._replace(
        content=shrinking.as_jpeg(small), extension="jpg", transcoded=True
    )


def _in_stored_form(record: Record, image: CheckedImage, facts: decoding.Facts, rules: Rules) -> CheckedImage:
    is_kept = rules.storage == "original" and facts.extension and not image.shrink
    if is_kept and not facts.may_be_clear:
        return image._replace(is_grey=decoding.is_grey(image.content, facts))
    pixels, is_flattened = decoding.pixels(image.content, facts), False
    if not alpha.is_opaque(pixels):
        if rules.alpha in ("white", "black"):
            pixels, is_flattened = alpha.flattened(pixels, rules.alpha), True
        elif rules.alpha is None:
            _refuse_to_lose_alpha(record, pixels, rules.is_of_pair)
        image = _counted(image, "flattened_images" if is_flattened else "images_with_dropped_alpha")
    image = image._replace(is_grey=not decoding.has_colour(pixels))
    if image.shrink:
        # A restorer would learn a pair's new JPEG artefacts.
        is_lossy = facts.is_lossy and not (is_flattened or rules.is_of_pair)
        return _shrunk(image, pixels, facts._replace(is_lossy=is_lossy), rules.storage)
    if is_flattened or rules.storage == "tiles":
        return _encoded_anew(image, pixels, rules.storage)
    return image if is_kept else _encoded_anew(_counted(image, "transcoded_images"), pixels, rules.storage)


@contextlib.contextmanager
def _blaming(record: Record) -> Iterator[None]:
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # Pillow raises many kinds for a damaged file
        raise UnusableImageError(f"cannot use {record.place}: {error}") from error


class SourceImage:
    """In two steps, since how a pair's image is shrunk depends on its partner's size."""

    def __init__(self, record: Record, rules: Rules) -> None:
        self._record, self._rules = record, rules
        with _blaming(record):
            self._image, self._facts = _examined(record, record.read(), rules)
        self.size, self.tag = (self._image.height, self._image.width), self._image.tag

    def stored(self, shrink: Shrink | None) -> CheckedImage:
        with _blaming(self._record):
            return _in_stored_form(self._record, self._image._replace(shrink=shrink), self._facts, self._rules)
