"""What `--max-side` does to an image. Its annotations stay in the source's pixels, and are scaled as they are read."""

from typing import NamedTuple

import imagecodecs
import numpy as np
from PIL import Image

from gses_stream.errors import OptionError
from gses_stream.frames import Orientation, Window
from gses_stream.store import layout
from gses_stream.store.alignment import Alignment, Size
from gses_stream.store.decoding import Pixels

_FILTER = Image.Resampling.BICUBIC  # Pillow's is antialiased
# On two 12-megapixel photos shrunk to 1280, these settings give 380 kB, decode in 5.3 ms and have 44.2 dB at 640.
# Quality 95 at 4:4:4 gives 670 kB, 8.9 ms and 52.0 dB. Quality 75 at 4:2:0 gives 220 kB, 4.0 ms and 41.0 dB.
_JPEG_QUALITY, _JPEG_SUBSAMPLING = 90, "4:2:0"


class Shrink(NamedTuple):
    """Both are of the upright image."""

    window: Window  # what is kept of the source: all, or a pair's aligned part
    size: Size


def _fitted(size: Size, max_side: int) -> Size:
    height, width = (max(round(side * min(max_side / max(size), 1)), 1) for side in size)
    return height, width


def of_image(size: Size, max_side: int | None) -> Shrink | None:
    return Shrink(Window(0, 0, *size), _fitted(size, max_side)) if max_side and max(size) > max_side else None


def of_pair(aligned: Alignment, max_side: int) -> tuple[Shrink, Shrink, Alignment]:
    """The two windows show the same, so they still do at any two sizes that keep the scale."""
    scale, top, left, height, width, clean_top, clean_left = aligned
    if max_side < scale:
        raise OptionError(f"--max-side must be at least the pairs' scale, which is {scale}")
    tall, wide = _fitted((height, width), max_side // scale)
    return (
        Shrink(Window(top, left, height, width), (tall, wide)),
        Shrink(Window(clean_top, clean_left, scale * height, scale * width), (scale * tall, scale * wide)),
        Alignment(scale, 0, 0, tall, wide, 0, 0),
    )


def _resized(pixels: Pixels, size: Size, extent: tuple[float, float]) -> Pixels:
    def resize(values: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(values).resize(size[::-1], _FILTER, (0, 0, *extent[::-1])))

    if pixels.dtype == np.uint8:
        return np.atleast_3d(resize(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
    planes = [resize(plane.astype(np.float32)) for plane in np.moveaxis(pixels, -1, 0)]  # Pillow has no deep colour
    return np.asarray(np.rint(np.dstack(planes)).clip(0, 2**16 - 1), np.uint16)


def shrunk(colours: Pixels, turn: Orientation, shrink: Shrink, reduction: float) -> Pixels:
    """Upright. `colours` are as the file stores them, decoded at `reduction` times its size, which is rounded up."""
    kept = colours if reduction < 1 else turn.inverse().view(turn.view(colours)[shrink.window.slices])
    height, width = turn.size(shrink.window.height, shrink.window.width)
    return turn.view(_resized(kept, turn.size(*shrink.size), (height * reduction, width * reduction)))


def as_jpeg(pixels: Pixels) -> bytes:
    subsampling = _JPEG_SUBSAMPLING.replace(":", "") if pixels.shape[2] == 3 else None
    return bytes(imagecodecs.jpeg8_encode(pixels.copy(), _JPEG_QUALITY, subsampling=subsampling))


def for_manifest(max_side: int, as_jpeg: int, lossless: int) -> layout.Shrinking:
    return layout.Shrinking(max_side, _FILTER.name.lower(), as_jpeg, lossless, _JPEG_QUALITY, _JPEG_SUBSAMPLING)
