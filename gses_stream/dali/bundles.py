"""Joins small batches for one run of a pipeline, since DALI finishes each step of a run before it starts the next."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from gses_stream.augment.arrays import device_of
from gses_stream.dali.decoding import Decoding
from gses_stream.dali.workers import Task, run_tasks
from gses_stream.kernels.language import Array

_IMAGES_A_THREAD = 8
_ENOUGH_BYTES = 2**27  # about three bundles are alive at once


class Job(Protocol):
    """One batch on its way through the pipeline."""

    encoded: list[NDArray[np.uint8]]
    size: int  # about the bytes of its decoded images and of its batch

    def stages(self, images: list[Array], threads: int) -> Sequence[Sequence[Task]]:
        """What makes the batch's pixels from the decoded images. A stage may need those of earlier jobs."""


AnyJob = TypeVar("AnyJob", bound=Job)


def images_wanted(decoding: Decoding) -> int:
    """Enough to keep the CPU's threads busy. A GPU needs no threads, and its memory is the model's."""
    return _IMAGES_A_THREAD * decoding.threads if decoding.gpu_index is None and decoding.threads > 1 else 1


def bundles(jobs: Iterator[AnyJob], decoding: Decoding, singles: int) -> Iterator[list[AnyJob]]:
    """The first `singles` jobs come alone. An error comes after the jobs before it."""
    yield from ([job] for job in itertools.islice(jobs, singles))
    bundle: list[AnyJob] = []
    try:
        for job in jobs:
            bundle.append(job)
            images, size = sum(len(each.encoded) for each in bundle), sum(each.size for each in bundle)
            if images >= images_wanted(decoding) or size >= _ENOUGH_BYTES:
                yield bundle
                bundle = []
    except Exception:
        yield from [bundle] if bundle else []
        raise


def render(bundle: Sequence[Job], images: list[Array], threads: int) -> None:
    """The images last only for the call."""
    unclaimed = iter(images)
    stages = [job.stages(list(itertools.islice(unclaimed, len(job.encoded))), threads) for job in bundle]
    for tasks in zip(*stages, strict=True):
        run_tasks(device_of(images[0]), threads, itertools.chain(*tasks))
