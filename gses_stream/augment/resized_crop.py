"""The crops of ImageNet training and evaluation, with the rules of torchvision's transforms."""

import math

from gses_stream import keys
from gses_stream.augment.resize import Resizing
from gses_stream.frames import Window

_WIDEST = 4 / 3
_TRIES = 10


def _centred(tall: int, wide: int, height: int, width: int) -> Window:
    return Window(round((height - tall) / 2), round((width - wide) / 2), tall, wide)


def _random_window(key: int, areas: tuple[float, float], height: int, width: int) -> Window:
    for attempt in range(_TRIES):
        key = keys.derive(key, attempt)
        area = height * width * (areas[0] + (areas[1] - areas[0]) * (key >> 32) / 2**32)
        ratio = _WIDEST ** ((key & 0xFFFFFFFF) / 2**31 - 1)
        tall, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < tall <= height and 0 < wide <= width:
            key = keys.derive(key)
            return Window(
                keys.below(key, height - tall + 1), keys.below(keys.derive(key), width - wide + 1), tall, wide
            )
    return _centred(min(height, round(width * _WIDEST)), min(width, round(height * _WIDEST)), height, width)


def random_crop(key: int, areas: tuple[float, float], size: int, height: int, width: int) -> Resizing:
    window = _random_window(keys.derive(key, keys.Use.RESIZED_CROP), areas, height, width)
    return Resizing(window, size, size, Window(0, 0, size, size))


def centre_crop(share: float, size: int, height: int, width: int) -> Resizing:
    """`share` is how much of the shorter side the crop takes."""
    shorter = round(size / share)
    tall, wide = (shorter * side // min(height, width) for side in (height, width))
    return Resizing(Window(0, 0, height, width), tall, wide, _centred(size, size, tall, wide))
