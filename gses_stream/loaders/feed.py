"""Keeps a pipeline running from a position: its jobs, their faults, and the time that it is waited for."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic

from gses_stream.dali.bundles import images_wanted
from gses_stream.dali.decoding import Decoding, first_undecodable
from gses_stream.dali.stream import BundleError, DecodingError, Stream
from gses_stream.errors import DataError, SampleError
from gses_stream.loaders.faults import BadSamples
from gses_stream.loaders.job import AnySample, Job
from gses_stream.loaders.memory import Spares
from gses_stream.loaders.read_ahead import ReadAhead
from gses_stream.loaders.stats import Stats
from gses_stream.plan.epochs import Position, Share, Step
from gses_stream.store.mixture import Mixture


class Feed(Generic[AnySample]):
    """The reading thread refers to it, so it must not refer to the loader, which could then never be dropped."""

    def __init__(
        self,
        data: Mixture,
        share: Share,
        make_job: Callable[[Step], Job[AnySample]],
        decoding: Decoding,
        bad: BadSamples,
        read_ahead: ReadAhead | None,
    ) -> None:
        self._data, self._share, self._make_job, self._decoding = data, share, make_job, decoding
        self._bad, self._read_ahead = bad, read_ahead
        self._stream: Stream[Job[AnySample]] | None = None
        self._in_use = threading.Lock()
        self._closing = False

    def _jobs(self, start: Position) -> Iterator[Job[AnySample]]:
        if self._read_ahead:
            self._read_ahead.restart()
        # They last as long as the stream. A bundle's batches, of up to two buffers each, are made all at once.
        spares = Spares(2 * (images_wanted(self._decoding) // self._decoding.most_images + 2))
        for step in self._share.steps(start):
            self._data.check_index()
            if self._read_ahead:
                self._read_ahead.pass_by(step)
            job = self._job(step)
            job.spares = spares
            self._data.check_index()
            yield job
            self._data.release_index()
            del step  # it holds its epoch's order, and the next epoch's may be built now

    def _job(self, step: Step) -> Job[AnySample]:
        while True:
            try:
                return self._make_job(self._bad.replaced_in(step))
            except SampleError as error:
                self._bad.add(error)

    def _rendered(self, position: Position, stats: Stats, singles: int) -> tuple[Job[AnySample], Any]:
        began, is_new = time.perf_counter(), self._stream is None or not self._stream.running
        if is_new or self._stream is None:
            self._close()  # an earlier close may have been interrupted
            files = [dataset.files for dataset in self._data.datasets]
            self._stream = Stream(self._jobs(position), self._decoding, files, singles)
            self._stream.start()
        job, reading, rendering = self._stream.next()
        rendered = time.perf_counter()
        batch = job.collate()
        if is_new:
            stats.starting += time.perf_counter() - began
        else:
            stats.reading += reading
            stats.decoding += max(rendered - began - reading - rendering, 0)
            stats.augmenting += rendering + time.perf_counter() - rendered
        return job, batch

    def _culprit(self, error: DecodingError) -> SampleError:
        job: Job[AnySample] = error.job
        if not (found := first_undecodable(job.encoded, self._decoding)):
            raise DataError(f"DALI could not decode a batch of {self._data.place}: {error}") from error
        number, side = job.origins[found[0]]
        return self._data.fault(number, f"DALI could not decode it: {found[1]}", side)

    def next(self, position: Position, stats: Stats) -> tuple[Job[AnySample], Any]:
        """The job at `position`, and its batch. After an error, the next call starts from that position again."""
        with self._in_use:
            try:
                return self._sound(position, stats)
            finally:
                if self._closing:
                    self._close()

    def _sound(self, position: Position, stats: Stats) -> tuple[Job[AnySample], Any]:
        singles = 1  # so that the first batch comes soon
        while True:
            try:
                return self._rendered(position, stats, singles)
            except BundleError as error:
                self._close()
                singles = error.jobs
                continue
            except BaseException as error:
                self._close()
                if not isinstance(error, DecodingError | SampleError):
                    raise
                fault = self._culprit(error) if isinstance(error, DecodingError) else error
            self._bad.add(fault)

    def stop(self) -> None:
        """Safe on any thread, and within the garbage collector."""
        if self._stream:
            self._stream.stop()

    def close(self) -> None:
        """From a signal handler or another thread while a batch is awaited, it takes effect after that batch."""
        self._closing = True
        if not self._in_use.locked():
            with self._in_use:
                self._close()

    def _close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream, self._closing = None, False
