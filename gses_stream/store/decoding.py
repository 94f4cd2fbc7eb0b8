"""What an image file holds, and whether DALI reads it rightly. A fault raises whatever Pillow raises."""

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from gses_stream import limits
from gses_stream.frames import UPRIGHT, Orientation
from gses_stream.store import jpeg

Pixels = NDArray[np.unsignedinteger]
_Tag = ExifTags.Base
# What DALI decodes. Pillow calls a JPEG with several frames MPO.
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "BMP": "bmp", "TIFF": "tiff", "WEBP": "webp"}
# Listed, since Pillow would otherwise hand some files to other programs.
_OPENED = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "JPEG2000", "PPM", "DIB", "TGA")
_SIGNATURE_BYTES = 16
_NOT_THIS_FORMAT = SyntaxError, IndexError, TypeError, struct.error  # what Pillow's readers raise to say so
_TIFF_MODES = ("L", "I;16", "P", "RGB", "RGBA")
_TIFF_COMPRESSIONS = ("raw", "packbits", "tiff_lzw", "tiff_deflate", "tiff_adobe_deflate", "jpeg", "zstd")
_SEPARATE_PLANES = 2
_ZERO_IS_WHITE = 0
_PREMULTIPLIED = 1
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_NOTES = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")  # a colour profile, and text
_LARGEST_PNG_NOTE = 7_900_000  # DALI's decoder refuses a chunk of 8 million bytes
_PNG_DEPTH_AT = 24
_BMP_DEPTH_AT = 28
_WEBP_CHUNKS_AT = 12
_BAND = 32  # rows, so that the search for a colour can stop early
_GLANCE = 16, 16  # the pixels among which most images show a colour


class Facts(NamedTuple):
    extension: str | None  # None if DALI would fail on the file, or misread it
    width: int  # as stored
    height: int
    orientation: int
    bits: int
    is_exif_orientation: bool = True  # or else it is only in XMP or in a PNG's text, where few programs look
    may_be_clear: bool = False  # only `pixels` can tell
    has_stray_bytes: bool = False
    has_large_notes: bool = False
    decoded: Pixels | None = None  # what `pixels` gives, if it will be asked and the check has them already
    reduction: float = 1  # the size of those, over the file's
    is_lossy: bool = False
    is_grey: bool | None = None  # None if only `pixels` can tell


def _png_chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each one's kind, and all of its bytes."""
    start, kind = len(_PNG_SIGNATURE), b""
    while start < len(content) and kind != b"IEND":
        end, kind = start + 12 + int.from_bytes(content[start : start + 4]), content[start + 4 : start + 8]
        yield kind, memoryview(content)[start:end]
        start = end


def _without_notes(png: bytes) -> bytes:
    return b"".join([_PNG_SIGNATURE, *(chunk for kind, chunk in _png_chunks(png) if kind not in _PNG_NOTES)])


def _is_lossy_webp(content: bytes) -> bool:
    start = _WEBP_CHUNKS_AT
    while start < len(content) and content[start : start + 4] != b"VP8 ":
        length = int.from_bytes(content[start + 4 : start + 8], "little")
        start += 8 + length + length % 2
    return start < len(content)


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
        return jpeg.header_is_tidy(content)
    if image.format == "PNG" and len(content) > _LARGEST_PNG_NOTE:
        return all(len(chunk) <= _LARGEST_PNG_NOTE for kind, chunk in _png_chunks(content) if kind != b"IDAT")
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


def _orientation(image: Image.Image) -> tuple[int, bool]:
    """The one that Pillow would apply, and whether the EXIF data itself gives it."""
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:  # saves time on small files
        return UPRIGHT, True
    try:
        orientation = image.getexif().get(_Tag.Orientation, UPRIGHT)
        if orientation not in range(2, 9):
            return UPRIGHT, True
        exif = Image.Exif()
        exif.load(image.info.get("exif", b""))
        return int(orientation), _Tag.Orientation in getattr(image, "tag_v2", exif)
    except (SyntaxError, struct.error):  # viewers, too, show a photo with damaged EXIF as it is stored
        return UPRIGHT, True


def _has_unnamed_channel(image: Image.Image) -> bool:
    """Pillow leaves out a TIFF's fourth channel unless the file calls it alpha."""
    is_rgb_tiff = isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode == "RGB"
    return is_rgb_tiff and image.tag_v2.get(_Tag.SamplesPerPixel, 3) > 3  # type: ignore[attr-defined]


def _may_be_clear(image: Image.Image, may_load: bool) -> bool:
    if may_load and image.mode in ("LA", "RGBA"):
        return bool(np.asarray(image.getchannel("A")).min() < 255)
    return image.has_transparency_data or _has_unnamed_channel(image)


def has_colour(values: Pixels) -> bool:
    """Of HWC pixels, grey or RGB, with any alpha last."""
    bands = (values[top : top + _BAND] for top in range(0, len(values), _BAND)) if values.shape[2] > 2 else ()
    return any(np.count_nonzero(band[..., 1] != band[..., other]) for band in bands for other in (0, 2))


def _greyness(image: Image.Image, small: Pixels | None, is_loaded: bool = False) -> bool | None:
    """As far as it shows without more decoding. `small` is any reduced copy of its pixels."""
    if Image.getmodebase(image.mode) == "L":
        return True
    if image.mode not in ("RGB", "RGBA"):
        return None
    small = np.asarray(image.resize(_GLANCE, Image.Resampling.NEAREST)) if is_loaded else small
    return False if small is not None and has_colour(small) else None


def _stored_size(image: Image.Image) -> tuple[int, int]:
    if isinstance(image, TiffImagePlugin.TiffImageFile):  # for TIFF alone, Pillow's size is the displayed one
        return image.tag_v2[_Tag.ImageWidth], image.tag_v2[_Tag.ImageLength]
    return image.size


def _identified(content: bytes) -> Image.Image:
    """Not by `Image.open`: Ultralytics replaces that with one that installs a package when a file is no image."""
    Image.preinit()
    for name in _OPENED:
        if name not in Image.OPEN:
            Image.init()
        opener, accepts = Image.OPEN[name]
        with contextlib.suppress(*_NOT_THIS_FORMAT):
            if accepts is None or accepts(content[:_SIGNATURE_BYTES]) is True:
                return opener(io.BytesIO(content), "")
    raise UnidentifiedImageError("it is not an image")


def opened(content: bytes) -> Image.Image:
    """Reads only the header, and refuses an image past the limit before any memory is spent on it."""
    width, height = _stored_size(image := _identified(content))
    if not limits.image_fits(height, width):
        raise ValueError(f"it is {width} x {height}, and the limit is {limits.IMAGE_LIMIT}")
    return image


def examine(content: bytes, *, to_the_end: bool = True, max_side: int | None = None, reduces: bool = False) -> Facts:
    """`to_the_end` decodes the file, which a caller that goes on to `pixels` can spare.

    It must go on if the image is longer than `max_side`. If it `reduces`, those pixels may be only a little longer.
    """
    try:
        return _examine(content, content, to_the_end, max_side, reduces)
    except ValueError as error:
        if "MAX_TEXT" not in str(error):  # Pillow's limits on a PNG's notes, which hold for the whole process
            raise
        return _examine(content, _without_notes(content), to_the_end, max_side, reduces)._replace(has_large_notes=True)


def _examine(content: bytes, for_pillow: bytes, to_the_end: bool, max_side: int | None, reduces: bool) -> Facts:
    with opened(for_pillow) as image:
        width, height = _stored_size(image)
        extension = _EXTENSIONS[str(image.format)] if _dali_reads(image, content) else None
        bits, (orientation, is_exif) = _bits(image, content), _orientation(image)
        if image.format == "PNG":
            opened(for_pillow).verify()  # decoding alone passes over the checksums
        is_jpeg = image.format in ("JPEG", "MPO")
        is_lossy = is_jpeg or (image.format == "WEBP" and _is_lossy_webp(content))
        facts = Facts(extension, width, height, orientation, bits, is_exif, is_lossy=is_lossy)
        if max_side and max(width, height) > max_side:
            to_the_end, eighths = False, -(-8 * max_side // max(width, height))
            if reduces and is_jpeg and image.mode != "CMYK":  # one decoding is both the check and the pixels
                decoded = jpeg.reduced(content, (height, width), eighths, image.mode == "L")
                if decoded is not None:
                    return facts._replace(decoded=decoded, reduction=eighths / 8)
        reading = jpeg.read(content, image.mode == "CMYK") if is_jpeg else jpeg.Reading(is_flawless=False)
        if is_loaded := to_the_end and not reading.is_flawless:
            image.load()
        may_be_clear, grey = _may_be_clear(image, to_the_end), _greyness(image, reading.small, is_loaded)
        facts = facts._replace(may_be_clear=may_be_clear, has_stray_bytes=reading.has_stray_bytes, is_grey=grey)
        is_at_hand = to_the_end and may_be_clear and (image.format, image.mode, bits) == ("PNG", "RGBA", 8)
        return facts._replace(decoded=np.asarray(image)) if is_at_hand else facts


def pixels(content: bytes, facts: Facts) -> Pixels:
    """As stored, in HWC order: grey or RGB, with any alpha last."""
    if facts.decoded is not None:
        return facts.decoded
    content = _without_notes(content) if facts.has_large_notes else content
    with opened(content) as image:
        is_tiff = isinstance(image, TiffImagePlugin.TiffImageFile)
        if facts.bits == 16 and image.format == "PNG":
            values = imagecodecs.png_decode(content)
        elif (facts.bits == 16 and image.mode in ("RGB", "RGBA")) or _has_unnamed_channel(image):
            values = imagecodecs.tiff_decode(content)
            planar = image.tag_v2.get(_Tag.PlanarConfiguration) == _SEPARATE_PLANES  # type: ignore[attr-defined]
            values = (np.moveaxis(values, 0, -1) if planar else values)[..., :4]
        else:
            is_inverted = is_tiff and image.getexif().get(_Tag.PhotometricInterpretation) == _ZERO_IS_WHITE
            if facts.bits == 16 and (is_inverted or not image.mode.startswith("I")):
                raise ValueError("it is an unusual kind of 16-bit image; save it as a 16-bit PNG")
            mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
            values = np.asarray(image).astype(np.uint16) if facts.bits == 16 else np.asarray(image.convert(mode))
            if is_tiff:  # which Pillow turns as it loads
                values = Orientation.of_exif(facts.orientation).inverse().view(values)
    return np.atleast_3d(values)


def stores_grey(content: bytes) -> bool:
    """Whether its header says that it has one channel, besides any alpha."""
    with opened(content) as image:
        return bool(_greyness(image, None))


def is_grey(content: bytes, facts: Facts) -> bool:
    """Whether the channels are equal in every pixel, however many the file stores."""
    return not has_colour(pixels(content, facts)) if facts.is_grey is None else facts.is_grey


def as_png(values: Pixels) -> bytes:
    # The encoder's own estimate leaves out the byte that starts each row, and is too small for a narrow image.
    room = (values.nbytes + len(values)) * 9 // 8 + 1024
    return bytes(imagecodecs.png_encode(values.copy(), out=room))
