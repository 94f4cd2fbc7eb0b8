"""The decoding end of a loader's graph."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, tensors, types

Encoded = list[NDArray[np.uint8]]
_SMALL_FILE_BYTES = 2**13


def as_batch(files: Encoded) -> Any:
    """DALI's own conversion of a list takes twice as long. Small files are quicker to copy than to share."""
    are_small = sum(map(len, files)) < _SMALL_FILE_BYTES * len(files)
    return tensors.TensorListCPU(list(map(tensors.TensorCPU, files)), contiguous=are_small)


def _after_parsing(files: Any) -> Any:
    """The same files, once their headers have passed.

    In a batch of 32 or more, a header that the decoder cannot parse may end the process. `peek_image_shape` raises
    instead, and a reshape that depends on it and changes nothing makes it run first.
    """
    heights = fn.peek_image_shape(files, adjust_orientation=False)[:1]
    return fn.reshape(files, fn.full_like(heights, np.int32(-1)))


class Decoding(NamedTuple):
    most_images: int  # in one batch
    bits: int
    gpu_index: int | None
    threads: int

    def images(self, source: Callable[[], Encoded]) -> Any:
        """A node of HWC RGB images, within a pipeline's definition."""
        return fn.decoders.image(
            _after_parsing(fn.external_source(lambda: as_batch(source()), dtype=types.UINT8, ndim=1, no_copy=True)),
            device="cpu" if self.gpu_index is None else "mixed",
            dtype=types.UINT8 if self.bits == 8 else types.UINT16,
            adjust_orientation=False,  # it is per sample, from the index
            jpeg_fancy_upsampling=True,  # makes nvJPEG treat chroma as libjpeg does
        )


def _complaint(files: Encoded, decoding: Decoding) -> str | None:
    pipeline = Pipeline(len(files), decoding.threads, decoding.gpu_index, prefetch_queue_depth=1)
    with pipeline:
        pipeline.set_outputs(decoding.images(lambda: files))
    try:
        pipeline.run()
    except RuntimeError as error:
        return " ".join(re.split(r"encountered:|Current pipeline|Stacktrace", str(error))[:2][-1].split())
    finally:
        pipeline._shutdown()
    return None


def first_undecodable(files: Sequence[NDArray[np.uint8]], decoding: Decoding) -> tuple[int, str] | None:
    """Its place and DALI's complaint, found by halving, since DALI rarely names the sample."""
    start, end = 0, len(files)
    while end - start > 1:
        middle = (start + end) // 2
        start, end = (start, middle) if _complaint(list(files[start:middle]), decoding) else (middle, end)
    complaint = _complaint([files[start]], decoding)
    return (start, complaint) if complaint else None
