"""The record of a detection sample, and the canvases that a batch of them takes."""

from collections.abc import Sequence

from gses_stream.augment.planar import Map
from gses_stream.loaders.job import Sample

Size = tuple[int, int]  # height and width


class DetectionSample(Sample, frozen=True, gc=False):
    number: int  # its place in the loader's data
    stored_size: Size
    size: Size  # of the yielded image, before any padding to the batch's size
    move: Map  # from stored pixels to yielded ones
    partners: tuple[str, ...]  # the sources of the other images that a mosaic or a mix shows


def canvas_sizes(sizes: Sequence[Size], stride: int | None) -> list[Size]:
    """With a stride, all are padded to one size that is a multiple of it."""
    if stride is None:
        return list(sizes)
    tallest, widest = (max(sides) + -max(sides) % stride for sides in zip(*sizes, strict=True))
    return [(tallest, widest)] * len(sizes)
