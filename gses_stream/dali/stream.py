"""One running DALI pipeline: a thread reads ahead, DALI decodes, and a Python operator makes each batch's pixels."""

import atexit
import ctypes
import math
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn

from gses_stream.augment.arrays import gpu_device
from gses_stream.dali import bundles
from gses_stream.dali.bundles import AnyJob
from gses_stream.dali.decoding import Decoding
from gses_stream.errors import GsesError
from gses_stream.kernels.language import Array
from gses_stream.store.files import Files

_READ_AHEAD = 2
_DECODE_AHEAD = 2


class BundleError(Exception):
    """One of several jobs failed, and only running them apart tells which."""

    def __init__(self, jobs: int) -> None:
        self.jobs = jobs


class DecodingError(Exception):
    def __init__(self, message: str, job: Any) -> None:
        super().__init__(message)
        self.job = job


class _Conveyor(Generic[AnyJob]):
    """What DALI's callbacks share. It must not refer to the pipeline, or neither would ever be freed."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.requests: SimpleQueue[bool] = SimpleQueue()  # True to read one more bundle, False to stop
        self.read: SimpleQueue[list[AnyJob] | Exception] = SimpleQueue()
        self.to_render: deque[list[AnyJob]] = deque()
        self.to_deliver: deque[list[AnyJob]] = deque()
        self.read_error: Exception | None = None
        self.render_errors: dict[int, Exception] = {}
        self.read_waits: list[tuple[float, float]] = []
        self.render_spans: deque[list[float]] = deque(maxlen=2 * _DECODE_AHEAD + 2)

    def feed(self) -> list[NDArray[np.uint8]]:
        began = time.perf_counter()
        bundle = self.read.get()
        self.read_waits.append((began, time.perf_counter()))
        if isinstance(bundle, Exception):
            self.read_error = bundle
            raise StopIteration  # so that the sound batches before it are delivered first
        self.requests.put(True)
        self.to_render.append(bundle)
        self.to_deliver.append(bundle)
        return [file for job in bundle for file in job.encoded]

    def render(self, images: list[Array]) -> list[Array]:
        bundle = self.to_render.popleft()
        self.render_spans.append(span := [time.perf_counter(), math.inf])
        try:
            bundles.render(bundle, images, self.threads)
        except Exception as error:  # DALI would keep only its text
            self.render_errors[id(bundle)] = error
        span[1] = time.perf_counter()
        # The pixels are already in the batch's own memory, which saves DALI's copy of them. DALI gets a token
        # for each sample. It is queued after the kernels, so its arrival shows that they have finished.
        return [images[0][0, 0]] * len(images)

    def clear(self) -> None:
        """A pipeline is a reference cycle, so its batches would otherwise wait for the garbage collector."""
        self.read = SimpleQueue()
        self.to_render.clear()
        self.to_deliver.clear()
        self.render_errors.clear()

    def waits_since(self, began: float) -> tuple[float, float]:
        """How long the consumer has waited for the reading thread, and apart from that for rendering."""
        now, reads, self.read_waits = time.perf_counter(), self.read_waits, []
        spans = [(max(start, began), min(end, now)) for start, end in list(self.render_spans) if end > began]
        during_reads = sum(
            max(min(end, until) - max(start, since), 0) for start, end in spans for since, until in reads
        )
        return sum(end - start for start, end in reads), sum(end - start for start, end in spans) - during_reads


# A pipeline that the garbage collector frees on DALI's own thread aborts the process. So each is held here
# until its reading thread shuts it down.
_running: set["Stream[Any]"] = set()
_inherited: list["Stream[Any]"] = []


class Stream(Generic[AnyJob]):
    def __init__(self, jobs: Iterator[AnyJob], decoding: Decoding, sources: Sequence[Files], singles: int) -> None:
        """The first `singles` jobs run alone."""
        if _inherited:  # the fork may have copied DALI's lock on Python operators while it was held
            raise GsesError('this process was forked while a loader ran, so DALI would hang; start it with "spawn"')
        conveyor: _Conveyor[AnyJob] = _Conveyor(decoding.threads)
        most_images = decoding.most_images + bundles.images_wanted(decoding) - 1
        pipeline = Pipeline(most_images, decoding.threads, decoding.gpu_index, prefetch_queue_depth=_DECODE_AHEAD)
        with pipeline:
            images = decoding.images(conveyor.feed)
            pipeline.set_outputs(fn.python_function(images, function=conveyor.render, batch_processing=True))
        pipeline.build()
        self._conveyor, self._pipeline, self._gpu_index, self._sources = conveyor, pipeline, decoding.gpu_index, sources
        self._stopping, self._ended = False, threading.Event()
        for _ in range(_READ_AHEAD):
            conveyor.requests.put(True)
        self._ready: deque[AnyJob] = deque()
        to_read = bundles.bundles(jobs, decoding, singles)
        self._reader = threading.Thread(target=self._read, args=(to_read,), name="gses-stream-reader", daemon=True)

    def start(self) -> None:
        """Apart from construction, so that the owner holds the stream before it has a thread to leak."""
        _running.add(self)
        self._reader.start()

    @property
    def running(self) -> bool:
        return self in _running and not self._stopping

    def next(self) -> tuple[AnyJob, float, float]:
        """The next job, and the waits for reading and rendering. After an error the stream can only be closed."""
        began = time.perf_counter()
        if not self._ready:
            self._ready.extend(self._run())
        return self._ready.popleft(), *self._conveyor.waits_since(began)

    def _run(self) -> list[AnyJob]:
        conveyor, fault = self._conveyor, None
        try:
            self._pipeline.run()
        except StopIteration:
            raise conveyor.read_error from conveyor.read_error.__cause__  # type: ignore[misc, union-attr]
        except RuntimeError as error:
            if not re.search("decoders.image|peek_image_shape", str(error)):
                raise
            fault = DecodingError(str(error), conveyor.to_deliver[0][0])
        bundle = conveyor.to_deliver.popleft()
        if failure := fault or conveyor.render_errors.pop(id(bundle), None):
            raise failure if len(bundle) == 1 else BundleError(len(bundle))
        return bundle

    def stop(self) -> None:
        """Ask the stream to end. Safe on any thread, and within the garbage collector."""
        if self.running:
            self._stopping = True
            for source in self._sources:
                source.interrupt()
        self._conveyor.requests.put(False)

    def close(self) -> None:
        self.stop()
        if self in _running and self._reader.ident:
            self._ended.wait()  # a join that Ctrl-C interrupts would not wait the next time
        if self._reader.is_alive():
            self._reader.join()

    def _read(self, to_read: Iterator[list[AnyJob]]) -> None:
        conveyor = self._conveyor
        while conveyor.requests.get():
            try:
                conveyor.read.put(next(to_read))
            except Exception as error:
                conveyor.read.put(error)
        try:
            self._pipeline._shutdown()
            if self._gpu_index is not None:  # kernels may still be writing batches that will never be delivered
                gpu_device(self._gpu_index).xp.cuda.Device(self._gpu_index).synchronize()
            conveyor.clear()
        finally:
            for source in self._sources:
                source.settle()
            _running.discard(self)
            self._ended.set()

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
