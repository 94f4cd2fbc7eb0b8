"""What an image file holds, and whether DALI reads it rightly. A fault raises whatever Pillow raises."""

import io
import re
import struct
from typing import NamedTuple

import imagecodecs
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin

from gses_stream import limits
from gses_stream.frames import UPRIGHT, Orientation

Pixels = NDArray[np.unsignedinteger]
_Tag = ExifTags.Base
# What DALI decodes. Pillow calls a JPEG with several frames MPO.
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "BMP": "bmp", "TIFF": "tiff", "WEBP": "webp"}
# Listed, since Pillow would otherwise hand some files to other programs.
_OPENED = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "JPEG2000", "PPM", "DIB", "TGA")
_TIFF_MODES = ("L", "I;16", "P", "RGB", "RGBA")
_TIFF_COMPRESSIONS = ("raw", "packbits", "tiff_lzw", "tiff_deflate", "tiff_adobe_deflate", "jpeg", "zstd")
_SEPARATE_PLANES = 2
_ZERO_IS_WHITE = 0
_PREMULTIPLIED = 1
_START_OF_SCAN = 0xDA
_PNG_DEPTH_AT = 24
_BMP_DEPTH_AT = 28
# libjpeg's warnings that mean lost pixels. Some cameras pad a sound scan with a few bytes.
_JPEG_DAMAGE = re.compile(
    r"premature end|bad Huffman|bad arithmetic|instead of RST|\d{3,} extraneous bytes before marker 0xd", re.I
)


class Facts(NamedTuple):
    extension: str | None  # None if DALI would fail on the file, or misread it
    width: int  # as stored
    height: int
    orientation: int
    bits: int


def _jpeg_header_is_tidy(content: bytes) -> bool:
    """libjpeg skips stray bytes between header segments, and DALI does not."""
    position = 2
    while content[position] == 0xFF and (marker := content[position + 1]) != _START_OF_SCAN:
        position += 1 if marker == 0xFF else 2 + int.from_bytes(content[position + 2 : position + 4])
    return content[position] == 0xFF


def _dali_reads(image: Image.Image, content: bytes) -> bool:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return (
            image.mode in _TIFF_MODES
            and image.info["compression"] in _TIFF_COMPRESSIONS
            and image.tag_v2.get(_Tag.BitsPerSample, (1,))[0] in (8, 16)
            and image.tag_v2.get(_Tag.PlanarConfiguration) != _SEPARATE_PLANES
            and image.tag_v2.get(_Tag.PhotometricInterpretation) != _ZERO_IS_WHITE
            and image.tag_v2.get(_Tag.FillOrder, 1) == 1
            and _PREMULTIPLIED not in image.tag_v2.get(_Tag.ExtraSamples, ())
        )
    if image.format == "BMP":
        return content[_BMP_DEPTH_AT] != 16
    if image.format in ("JPEG", "MPO"):
        return _jpeg_header_is_tidy(content)
    return image.format in _EXTENSIONS


def _bits(image: Image.Image, content: bytes) -> int:
    """8 or 16. Pillow's mode does not tell, since it cuts deep colour to 8 bits."""
    bits = 8
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        bits = image.tag_v2.get(_Tag.BitsPerSample, (1,))[0]
        if bits <= 16 and bits not in range(9, 16) and set(image.tag_v2.get(_Tag.SampleFormat, (1,))) == {1}:
            return max(bits, 8)
        bits = 32
    elif image.format == "PNG":
        return max(content[_PNG_DEPTH_AT], 8)
    elif image.format == "PPM":
        if image.mode == "I":
            return 16
        *_, arguments = image.tile[0]  # type: ignore[attr-defined]
        bits = 16 if image.mode == "F" or (isinstance(arguments, tuple) and arguments[-1] > 255) else 8
    elif image.format in ("AVIF", "JPEG2000"):
        bits = 8 * (imagecodecs.avif_decode if image.format == "AVIF" else imagecodecs.jpeg2k_decode)(content).itemsize
    if bits > 8:
        raise ValueError("its values are not plain levels of 8 or 16 bits; save it as a 16-bit PNG")
    return bits


def _exif_orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(_Tag.Orientation, UPRIGHT)
    except (SyntaxError, struct.error):  # viewers, too, show a photo with damaged EXIF as it is stored
        return UPRIGHT
    return int(orientation) if orientation in range(1, 9) else UPRIGHT


def _jpeg_is_flawless(content: bytes, mode: str) -> bool:
    """False if only a more lenient decoder can tell. It reads to the end, but barely computes the pixels."""
    try:
        simplejpeg.decode_jpeg(content, "CMYK" if mode == "CMYK" else "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        if _JPEG_DAMAGE.search(str(error)):
            raise
        return False
    return True


def _open(content: bytes) -> Image.Image:
    return Image.open(io.BytesIO(content), formats=_OPENED)


def examine(content: bytes, *, to_the_end: bool = True) -> Facts:
    """`to_the_end` decodes the file, which a caller that goes on to `pixels` can spare."""
    with _open(content) as image:
        width, height = image.size
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # for TIFF alone, Pillow's size is the displayed one
            width, height = image.tag_v2[_Tag.ImageWidth], image.tag_v2[_Tag.ImageLength]
        if not limits.image_fits(height, width):
            raise ValueError(f"it is {width} x {height}, and the limit is {limits.IMAGE_LIMIT}")
        extension = _EXTENSIONS[str(image.format)] if _dali_reads(image, content) else None
        facts = Facts(extension, width, height, bits=_bits(image, content), orientation=_exif_orientation(image))
        if image.format == "PNG":
            _open(content).verify()  # decoding alone passes over the checksums
        is_read = image.format in ("JPEG", "MPO") and _jpeg_is_flawless(content, image.mode)
        if to_the_end and not is_read:
            image.load()
        return facts


def pixels(content: bytes, facts: Facts) -> Pixels:
    """As stored, in HWC order: grey or RGB, with any alpha last."""
    with _open(content) as image:
        is_tiff = isinstance(image, TiffImagePlugin.TiffImageFile)
        if facts.bits == 16 and image.format == "PNG":
            values = imagecodecs.png_decode(content)
        elif facts.bits == 16 and image.mode in ("RGB", "RGBA"):
            values = imagecodecs.tiff_decode(content)
            planar = image.tag_v2.get(_Tag.PlanarConfiguration) == _SEPARATE_PLANES  # type: ignore[attr-defined]
            values = np.moveaxis(values, 0, -1) if planar else values
        else:
            is_inverted = is_tiff and image.getexif().get(_Tag.PhotometricInterpretation) == _ZERO_IS_WHITE
            if facts.bits == 16 and (is_inverted or not image.mode.startswith("I")):
                raise ValueError("it is an unusual kind of 16-bit image; save it as a 16-bit PNG")
            mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
            values = np.asarray(image).astype(np.uint16) if facts.bits == 16 else np.asarray(image.convert(mode))
            if is_tiff:  # which Pillow turns as it loads
                values = Orientation.of_exif(facts.orientation).inverse().view(values)
    return np.atleast_3d(values)
