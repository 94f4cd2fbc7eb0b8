"""One running DALI pipeline: a thread reads ahead, DALI decodes, and a Python operator makes each batch's pixels."""

import atexit
import ctypes
import os
import threading
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, types

from gses_stream.augment.arrays import gpu_device
from gses_stream.errors import DataError, GsesError
from gses_stream.kernels.language import Array

_READ_AHEAD = 2
_DECODE_AHEAD = 2


class Job(Protocol):
    """One batch on its way through the pipeline."""

    encoded: list[NDArray[np.uint8]]

    def render(self, images: list[Array], threads: int) -> None:
        """Make the batch's pixels from the decoded images, which last only for the call."""

    def describe(self) -> str: ...


_Job = TypeVar("_Job", bound=Job)


class _Conveyor(Generic[_Job]):
    """What DALI's callbacks share. It must not refer to the pipeline, or neither would ever be freed."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.requests: SimpleQueue[bool] = SimpleQueue()  # True to read one more job, False to stop
        self.read: SimpleQueue[_Job | Exception] = SimpleQueue()
        self.to_render: deque[_Job] = deque()
        self.to_deliver: deque[_Job] = deque()
        self.read_error: Exception | None = None
        self.render_errors: dict[int, Exception] = {}

    def feed(self) -> list[NDArray[np.uint8]]:
        job = self.read.get()
        if isinstance(job, Exception):
            self.read_error = job
            raise StopIteration  # so that the sound batches before it are delivered first
        self.requests.put(True)
        self.to_render.append(job)
        self.to_deliver.append(job)
        return job.encoded

    def render(self, images: list[Array]) -> list[Array]:
        job = self.to_render.popleft()
        try:
            job.render(images, self.threads)
        except Exception as error:  # DALI would keep only its text
            self.render_errors[id(job)] = error
        # The pixels are already in the batch's own memory, which saves DALI's copy of them. DALI gets a token
        # for each sample. It is queued after the kernels, so its arrival shows that they have finished.
        return [images[0][0, 0]] * len(images)


# A pipeline that the garbage collector frees on DALI's own thread aborts the process. So each is held here
# until its reading thread shuts it down.
_running: set["Stream[Any]"] = set()
_inherited: list["Stream[Any]"] = []


class Stream(Generic[_Job]):
    def __init__(self, jobs: Iterator[_Job], batch_size: int, bits: int, gpu_index: int | None, threads: int) -> None:
        if _inherited:  # the fork may have copied DALI's lock on Python operators while it was held
            raise GsesError('this process was forked while a loader ran, so DALI would hang; start it with "spawn"')
        conveyor: _Conveyor[_Job] = _Conveyor(threads)
        pipeline = Pipeline(batch_size, threads, gpu_index, prefetch_queue_depth=_DECODE_AHEAD)
        with pipeline:
            encoded = fn.external_source(conveyor.feed, dtype=types.UINT8, ndim=1, no_copy=True)
            decoder = "cpu" if gpu_index is None else "mixed"
            # Orientation is per sample, from the index. Fancy upsampling makes nvJPEG treat chroma as libjpeg does.
            dtype = types.UINT8 if bits == 8 else types.UINT16
            images = fn.decoders.image(
                encoded, device=decoder, dtype=dtype, adjust_orientation=False, jpeg_fancy_upsampling=True
            )
            pipeline.set_outputs(fn.python_function(images, function=conveyor.render, batch_processing=True))
        pipeline.build()
        self._conveyor, self._pipeline, self._gpu_index = conveyor, pipeline, gpu_index
        for _ in range(_READ_AHEAD):
            conveyor.requests.put(True)
        self._reader = threading.Thread(target=self._read, args=(jobs,), name="gses-stream-reader", daemon=True)

    def start(self) -> None:
        """Apart from construction, so that the owner holds the stream before it has a thread to leak."""
        _running.add(self)
        self._reader.start()

    @property
    def running(self) -> bool:
        return self in _running

    def next(self) -> _Job:
        """The next job, rendered. After an error the stream can only be closed."""
        conveyor = self._conveyor
        try:
            self._pipeline.run()
        except StopIteration:
            raise conveyor.read_error from conveyor.read_error.__cause__  # type: ignore[misc, union-attr]
        except RuntimeError as error:
            if "decoders.image" not in str(error):
                raise
            raise DataError(
                f"DALI could not decode one of {conveyor.to_deliver[0].describe()}. It says: {error}"
            ) from error
        job = conveyor.to_deliver.popleft()
        if id(job) in conveyor.render_errors:
            raise conveyor.render_errors.pop(id(job))
        return job

    def stop(self) -> None:
        """Ask the stream to end. Safe on any thread, and within the garbage collector."""
        self._conveyor.requests.put(False)

    def close(self) -> None:
        self.stop()
        if self._reader.is_alive():
            self._reader.join()

    def _read(self, jobs: Iterator[_Job]) -> None:
        conveyor = self._conveyor
        while conveyor.requests.get():
            try:
                conveyor.read.put(next(jobs))
            except Exception as error:
                conveyor.read.put(error)
        self._pipeline._shutdown()
        if self._gpu_index is not None:  # kernels may still be writing batches that will never be delivered
            gpu_device(self._gpu_index).xp.cuda.Device(self._gpu_index).synchronize()
        _running.discard(self)

    def _abandon(self) -> None:
        """Leak the pipeline in a forked child: its threads are not there, so shutting it down would hang."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._pipeline._pipe))
        self._pipeline._pipe = None


@atexit.register
def _close_all() -> None:
    for stream in list(_running):
        stream.close()


def _abandon_all() -> None:
    while _running:
        _inherited.append(_running.pop())
        _inherited[-1]._abandon()


os.register_at_fork(after_in_child=_abandon_all)
