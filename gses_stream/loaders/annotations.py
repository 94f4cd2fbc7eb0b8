"""The masks and keypoints in a sample's JSON member."""

from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from gses_stream import limits
from gses_stream.augment import masks
from gses_stream.store.runs import Content


class _Rle(msgspec.Struct, gc=False):
    counts: str | list[Annotated[int, msgspec.Meta(ge=0, le=limits.MAX_PIXELS)]]
    size: tuple[int, int]


class Annotation(msgspec.Struct, gc=False):
    """A field is parsed only when it is wanted. Its methods raise a ValueError that says what is wrong."""

    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    keypoints: msgspec.Raw = msgspec.Raw(b"null")

    def runs(self, height: int, width: int) -> masks.Runs:
        shape = _SEGMENTATION.decode(self.segmentation)
        if isinstance(shape, _Rle):
            return masks.runs_of_rle(shape.counts, shape.size, height, width)
        if not shape:
            raise ValueError("it has no segmentation, which masks=True needs")
        return masks.runs_of_polygons(shape, height, width)

    def numbers(self) -> list[float]:
        return _KEYPOINTS.decode(self.keypoints) or []

    def points(self, count: int) -> NDArray[np.float64]:
        """Rows of x, y and visibility. An object without keypoints has none labelled."""
        numbers = self.numbers()
        numbers = numbers if any(numbers) else [0.0] * (3 * count)
        if len(numbers) != 3 * count:
            raise ValueError(f"it has {len(numbers)} keypoint values, and its class calls for 3 x {count}")
        return np.array(numbers).reshape(count, 3)


class _Labels(msgspec.Struct, gc=False):
    annotations: list[Annotation]


_LABELS = msgspec.json.Decoder(_Labels)
_SEGMENTATION = msgspec.json.Decoder(list[list[float]] | _Rle | None, strict=False)
_KEYPOINTS = msgspec.json.Decoder(list[float] | None, strict=False)


def annotations_in(member: Content) -> list[Annotation]:
    return _LABELS.decode(member.data).annotations
