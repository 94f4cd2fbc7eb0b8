"""Checks a source image, and works out which way up its labels were made."""

import io
from typing import Literal, NamedTuple

from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from gses_stream import limits
from gses_stream.errors import DataError
from gses_stream.records import Record

ExifRule = Literal["stored", "displayed"]
UPRIGHT = 1
_SWAPS_SIDES = (5, 6, 7, 8)
# What DALI decodes. Pillow calls a JPEG with several frames MPO.
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "BMP": "bmp", "TIFF": "tiff", "WEBP": "webp"}


class CheckedImage(NamedTuple):
    content: bytes
    extension: str
    width: int  # after `orientation`
    height: int
    orientation: int  # the EXIF orientation to apply so that the labels fit
    orientation_assumed: bool


def _decode(content: bytes) -> tuple[str, tuple[int, int], int]:
    """The extension, stored size and EXIF orientation of a file that decodes to its end."""
    with Image.open(io.BytesIO(content)) as image:
        if image.format not in _EXTENSIONS or image.mode in ("F", "I"):
            kind = f"32-bit {image.format}" if image.format in _EXTENSIONS else image.format
            raise ValueError(f"the loader does not read {kind} files; save it as PNG or JPEG")
        size = image.size
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # for TIFF alone, Pillow's size is the displayed one
            size = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        if not limits.image_fits(*size):
            raise ValueError(f"it is {size[0]} x {size[1]}, and the limit is {limits.IMAGE_LIMIT}")
        orientation = image.getexif().get(ExifTags.Base.Orientation, UPRIGHT)
        image.draft("L", (1, 1))  # a JPEG is still read to its end, but its pixels are barely computed
        image.load()
        return _EXTENSIONS[image.format], size, int(orientation) if orientation in range(1, 9) else UPRIGHT


def check_image(record: Record, exif: ExifRule) -> CheckedImage:
    if record.path.stat().st_size > limits.MAX_IMAGE_BYTES:
        raise DataError(f"{record.path} is larger than the limit of {limits.MAX_IMAGE_BYTES >> 30} GiB")
    content = record.path.read_bytes()
    try:
        extension, stored, orientation = _decode(content)
    except UnidentifiedImageError as error:
        raise DataError(f"{record.path} is not an image file, or is damaged") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"cannot use {record.path}: {error}") from error

    displayed = stored[::-1] if orientation in _SWAPS_SIDES else stored
    if record.declared_size not in (None, stored, displayed):
        raise DataError(
            "{} is {} x {}, but the annotations say {} x {}, so its boxes would not fit".format(
                record.path, *displayed, *record.declared_size or ()
            )
        )
    assumed = orientation != UPRIGHT and (record.declared_size is None or stored == displayed)
    turn = exif == "displayed" if assumed else record.declared_size == displayed
    width, height = displayed if turn else stored
    return CheckedImage(content, extension, width, height, orientation if turn else UPRIGHT, assumed)
