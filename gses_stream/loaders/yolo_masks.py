"""Masks as Ultralytics takes them: smaller than the image, and by default all of an image's in one map."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream.augment.masks import Stencil
from gses_stream.frames import Window
from gses_stream.loaders.detection_samples import Size


class SmallMasks(NamedTuple):
    masks: NDArray[Any]  # [N, h, w] of 0 and 1, or [1, h, w] of objects' numbers from 1
    classes: NDArray[np.float32]  # [h, w], 0 where there is no object


def _shrunk(stencil: Stencil, ratio: int, size: Size) -> Stencil:
    """Each block of pixels takes the value of its middle one."""
    top, left = ((start - ratio // 2 + ratio - 1) // ratio for start in stencil.window[:2])
    skipped = top * ratio + ratio // 2 - stencil.window.top, left * ratio + ratio // 2 - stencil.window.left
    values = stencil.values[skipped[0] :: ratio, skipped[1] :: ratio][: max(size[0] - top, 0), : max(size[1] - left, 0)]
    return Stencil(Window(top, left, *values.shape), values)


def yolo_masks(
    stencils: list[Stencil], labels: NDArray[np.int64], canvas: Size, ratio: int, overlap: bool
) -> tuple[list[int], SmallMasks]:
    """Also returns the order that the objects must take. Where they overlap, the smaller lies on top."""
    size = max(canvas[0] // ratio, 1), max(canvas[1] // ratio, 1)
    shrunk = [_shrunk(stencil, ratio, size) for stencil in stencils]
    order = sorted(range(len(shrunk)), key=lambda place: -np.count_nonzero(shrunk[place].values))
    numbers = np.zeros((1, *size), np.uint8 if len(order) < 256 else np.int32)
    for number, place in enumerate(order, start=1):
        window, values = shrunk[place]
        np.copyto(numbers[0][window.slices], number, where=values.view(bool))
    classes = np.append(0, labels[order]).astype(np.float32).take(numbers[0])
    if overlap:
        return order, SmallMasks(numbers, classes)
    masks = np.zeros((len(shrunk), *size), np.uint8)
    for mask, (window, values) in zip(masks, shrunk, strict=True):
        mask[window.slices] = values
    return list(range(len(shrunk))), SmallMasks(masks, classes)
