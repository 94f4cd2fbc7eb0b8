"""Checks a source image, and works out which way up its labels were made."""

import io
import struct
from typing import NamedTuple

from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from gses_stream import limits
from gses_stream.errors import DataError
from gses_stream.records import ExifRule, Record

UPRIGHT = 1
_SWAPS_SIDES = (5, 6, 7, 8)
# What DALI decodes. Pillow calls a JPEG with several frames MPO.
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "BMP": "bmp", "TIFF": "tiff", "WEBP": "webp"}
_TIFF_MODES = ("L", "I;16", "P", "RGB", "RGBA", "CMYK")
_TIFF_COMPRESSIONS = ("raw", "packbits", "tiff_lzw", "tiff_deflate", "tiff_adobe_deflate", "jpeg")
_START_OF_SCAN = 0xDA


class CheckedImage(NamedTuple):
    content: bytes
    extension: str
    width: int  # after `orientation`
    height: int
    orientation: int  # the EXIF orientation to apply so that the labels fit
    orientation_assumed: bool


def _jpeg_header_is_tidy(content: bytes) -> bool:
    """libjpeg skips stray bytes between header segments, and DALI does not."""
    position = 2
    while content[position] == 0xFF and (marker := content[position + 1]) != _START_OF_SCAN:
        position += 1 if marker == 0xFF else 2 + int.from_bytes(content[position + 2 : position + 4])
    return content[position] == 0xFF


def _refuse_what_dali_misreads(image: Image.Image, content: bytes) -> None:
    remedy = "save it again as PNG or JPEG"
    if image.format not in _EXTENSIONS:
        raise ValueError(f"the loader does not read {image.format} files; {remedy}")
    if image.format == "TIFF" and (
        image.mode not in _TIFF_MODES or image.info["compression"] not in _TIFF_COMPRESSIONS
    ):
        kind = f"mode {image.mode} and {image.info['compression']} compression"
        raise ValueError(f"the loader does not read a TIFF with {kind}; {remedy}")
    if _EXTENSIONS[image.format] == "jpg" and not _jpeg_header_is_tidy(content):
        raise ValueError(f"its JPEG header has stray bytes; {remedy}")
    if image.format == "PNG":
        Image.open(io.BytesIO(content)).verify()  # decoding alone passes over the checksums


def _exif_orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, UPRIGHT)
    except (SyntaxError, struct.error):  # viewers, too, show a photo with damaged EXIF as it is stored
        return UPRIGHT
    return int(orientation) if orientation in range(1, 9) else UPRIGHT


def _decode(content: bytes) -> tuple[str, tuple[int, int], int]:
    """The extension, stored size and EXIF orientation of a file that decodes to its end."""
    with Image.open(io.BytesIO(content)) as image:
        size = image.size
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # for TIFF alone, Pillow's size is the displayed one
            size = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        if not limits.image_fits(*size):
            raise ValueError(f"it is {size[0]} x {size[1]}, and the limit is {limits.IMAGE_LIMIT}")
        _refuse_what_dali_misreads(image, content)
        orientation = _exif_orientation(image)
        image.draft("L", (1, 1))  # a JPEG is still read to its end, but its pixels are barely computed
        image.load()
        return _EXTENSIONS[str(image.format)], size, orientation


def check_image(record: Record, exif: ExifRule) -> CheckedImage:
    if record.path.stat().st_size > limits.MAX_IMAGE_BYTES:
        raise DataError(f"{record.path} is larger than the limit of {limits.MAX_IMAGE_BYTES >> 30} GiB")
    content = record.path.read_bytes()
    try:
        extension, stored, orientation = _decode(content)
    except UnidentifiedImageError as error:
        raise DataError(f"{record.path} is not an image file, or is damaged") from error
    except Exception as error:  # Pillow raises many kinds for a damaged file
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
