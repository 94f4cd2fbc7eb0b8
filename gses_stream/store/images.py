"""Checks a source image, works out which way up its labels were made, and brings it to its stored form."""

from typing import Literal, NamedTuple

import imagecodecs
from PIL import UnidentifiedImageError

from gses_stream.errors import DataError
from gses_stream.frames import UPRIGHT, Orientation
from gses_stream.store import decoding, tiles
from gses_stream.store.records import ExifRule, Record

Storage = Literal["original", "tiles"]


class UnusableImageError(DataError):
    """A fault of one image, which the user may choose to skip."""


class CheckedImage(NamedTuple):
    content: bytes
    extension: str
    width: int  # after `orientation`
    height: int
    orientation: int  # the EXIF orientation to apply so that the labels fit
    orientation_assumed: bool
    bits: int
    tag: int  # the orientation that the source file states
    transcoded: bool = False
    tiling: tiles.Tiling | None = None


def _as_labelled(record: Record, content: bytes, facts: decoding.Facts, exif: ExifRule) -> CheckedImage:
    stored = facts.width, facts.height
    displayed = Orientation.of_exif(facts.orientation).size(*stored)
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
    turn = (record.known_exif or exif) == "displayed" if assumed else fits_displayed
    (width, height), orientation = (displayed, facts.orientation) if turn else (stored, UPRIGHT)
    assumed = assumed and not record.known_exif
    return CheckedImage(
        content, facts.extension or "", width, height, orientation, assumed, facts.bits, facts.orientation
    )


def _encoded_anew(image: CheckedImage, facts: decoding.Facts, storage: Storage) -> CheckedImage:
    pixels = Orientation.of_exif(image.orientation).view(decoding.pixels(image.content, facts))
    if storage == "tiles":
        content, tiling = tiles.encode(pixels[..., : 1 if pixels.shape[2] < 3 else 3])
        return image._replace(content=content, extension="tiff", orientation=UPRIGHT, tiling=tiling)
    content = bytes(imagecodecs.png_encode(pixels.copy()))
    return image._replace(content=content, extension="png", orientation=UPRIGHT, transcoded=True)


def check_image(record: Record, exif: ExifRule, storage: Storage) -> CheckedImage:
    try:
        content = record.read()
        facts = decoding.examine(content, to_the_end=storage == "original")
        image = _as_labelled(record, content, facts, exif)
        return image if storage == "original" and facts.extension else _encoded_anew(image, facts, storage)
    except (DataError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise UnusableImageError(f"{record.place} is not an image file of a known format, or is damaged") from error
    except Exception as error:  # Pillow raises many kinds for a damaged file
        raise UnusableImageError(f"cannot use {record.place}: {error}") from error
