"""Keeps a pipeline running from a position: its jobs, their faults, and the time that it is waited for."""

import functools
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic

import numpy as np
import torch

from gses_stream.dali.decoding import Decoding, first_undecodable
from gses_stream.dali.stream import RunError, Stream
from gses_stream.errors import GsesError, SampleError
from gses_stream.loaders.devices import LoaderCpu
from gses_stream.loaders.faults import BadSamples
from gses_stream.loaders.fetching import Supply
from gses_stream.loaders.framing import WORTH_A_WINDOW
from gses_stream.loaders.job import Job
from gses_stream.loaders.memory_cache import MemoryCache
from gses_stream.loaders.sources import KeptImages
from gses_stream.loaders.spec import AnySample, Spec
from gses_stream.loaders.stats import Stats
from gses_stream.plan.epochs import Position, Share, Step

if TYPE_CHECKING:
    from gses_stream.loaders.read_ahead import ReadAhead

# Small batches share a job, which spreads Python's work, and keeps the threads busy to the end of DALI's steps.
_SAMPLES_A_THREAD = 8
_SAMPLES_ON_A_GPU = 32
_LEAST_SAMPLES = 64  # from local shards on the CPU, and with a transform, whose workers wait during a job's Python
_SMALL_SAMPLES, _SMALL_BYTES = 512, 2**23  # up to both, a job takes more still
_MOST_CROPS = 8  # that count as one sample there, since they are decoded once
_ENOUGH_BYTES = 2**27  # about three jobs are alive at once


def _windows_may_pay(spec: Spec[Any]) -> bool:
    """They change no pixel, so the first images may decide. On small ones DALI's work for each window would show."""
    if spec.transforms and not (spec.stacks and spec.size):  # such a job takes whole sources, or the loader's own crops
        return False
    rows = spec.data.rows(np.arange(min(len(spec.data), _SMALL_SAMPLES)))
    is_large = (rows["height"].astype(int) * rows["width"]).mean() >= WORTH_A_WINDOW
    return bool(is_large) and spec.bits == 8 and spec.may_crop and not spec.shares_whole_images


class Feed(Generic[AnySample]):
    """The reading thread refers to it, so it must not refer to the loader, which could then never be dropped."""

    def __init__(
        self,
        spec: Spec[AnySample],
        share: Share,
        target: torch.device,
        threads: int,
        bad: BadSamples,
        read_ahead: "ReadAhead | None",
        mixing_stops: int | None,
        cache: MemoryCache | None,
        has_one_pass: bool = False,
    ) -> None:
        self._spec, self._data, self._share, self._bad, self._read_ahead = spec, spec.data, share, bad, read_ahead
        self._mixing_stops, self._cache, self._has_one_pass = mixing_stops, cache, has_one_pass
        self._spec_in = functools.lru_cache(maxsize=1)(spec.in_epoch)
        samples = _SAMPLES_ON_A_GPU if target.type == "cuda" else _SAMPLES_A_THREAD * threads
        if spec.transforms or (target.type == "cpu" and not read_ahead):
            samples = max(samples, _LEAST_SAMPLES)
        self._busy_steps = -(samples * min(share.plan.crops, _MOST_CROPS) // -share.batch_size)
        # Reading that far ahead would outrun the blocks that a remote cache has room for.
        self._most_steps = max(self._busy_steps, 0 if read_ahead else _SMALL_SAMPLES // share.batch_size)
        most_samples = min(self._most_steps * share.batch_size, len(share.plan))
        takes_windows = target.type == "cpu" and _windows_may_pay(spec)
        self._decoding = Decoding(spec.images_a_sample * most_samples, spec.bits, target.index, threads, takes_windows)
        self._stream: Stream[Job[AnySample]] | None = None
        self._job: Job[AnySample] | None = None
        self._in_use = threading.Lock()
        self._closing = False

    def _device(self) -> Any:
        """Its memory lasts as long as the stream. A job's batches, of up to two buffers each, are made all at once."""
        if self._decoding.gpu_index is None:
            return LoaderCpu(self._decoding.threads, 2 * (self._busy_steps + 2))
        from gses_stream.loaders.gpu_device import LoaderGpu

        return LoaderGpu(self._decoding.gpu_index, self._decoding.threads)

    def _fill_a_job(self, steps: list[Step], step_bytes: int) -> bool:
        """`step_bytes` is the most that a step has taken so far."""
        if len(steps) < min(self._busy_steps, round(_ENOUGH_BYTES / step_bytes)):
            return False
        if len(steps) >= min(self._most_steps, _SMALL_BYTES // step_bytes):
            return True
        rows = self._data.rows(steps[-1].entries.sample)  # large photos may follow small ones
        return 3 * int(rows["height"].astype(int) @ rows["width"]) > 2 * step_bytes

    def _jobs(self, device: Any, start: Position, singles: int) -> Iterator[Job[AnySample]]:
        """The first `singles` steps are jobs of their own."""
        if self._read_ahead:
            self._read_ahead.restart()
        steps: list[Step] = []
        kept, step_bytes = KeptImages(), 1
        for step in self._share.steps(start):
            if self._read_ahead:
                self._read_ahead.pass_by(step)
            steps.append(step)
            ends_epoch, singles = step.is_last, singles - 1
            del step  # it holds its epoch's order, and the next epoch's may be built soon
            if ends_epoch or singles >= 0 or self._fill_a_job(steps, step_bytes):
                self._data.check_index()
                for job in self._sound_jobs(device, steps, kept):
                    self._data.check_index()
                    step_bytes = max(step_bytes, job.size // job.step_count)
                    yield job
                self._data.release_index()
                if ends_epoch and self._has_one_pass:
                    return
                steps, kept = [], KeptImages() if ends_epoch else kept

    def _sound_jobs(self, device: Any, steps: list[Step], kept: KeptImages) -> Iterator[Job[AnySample]]:
        """After an error the steps are made apart, so that the batches before it are delivered."""
        supply = Supply(self._cache, self._decoding.takes_windows, device.lasting)
        while True:
            mark = self._cache.mark if self._cache else 0
            try:
                replaced = [self._bad.replaced_in(step) for step in steps]
                job = Job(
                    self._spec_in(steps[0].epoch.number),
                    device,
                    replaced,
                    self._bad.usable,
                    self._mixing_stops,
                    kept,
                    supply,
                )
            except GsesError as error:
                if self._cache:
                    self._cache.undo(mark)
                if len(steps) > 1:
                    break
                if not isinstance(error, SampleError):
                    raise
                self._bad.add(error)
            else:
                yield job
                return
        for step in steps:
            yield from self._sound_jobs(device, [step], kept)

    def _rendered(self, position: Position, stats: Stats, singles: int) -> tuple[Any, list[AnySample], Position]:
        began, is_new = time.perf_counter(), self._stream is None or not self._stream.running
        if is_new or self._stream is None:
            self._close()  # an earlier close may have been interrupted
            files, device = [dataset.files for dataset in self._data.datasets], self._device()
            if self._cache:
                self._cache.undo(self._cache.delivered)
            self._stream = Stream(self._jobs(device, position, singles), self._decoding, files, device.use)
            self._stream.start()
        reading = rendering = 0.0
        if not (self._job and self._job.has_batches):
            self._job, reading, rendering = self._stream.next()
            stats.cache_hits += self._job.hits
            stats.cache_misses += self._job.misses
            if self._cache:
                self._cache.delivered = self._job.cache_mark
        rendered = time.perf_counter()
        delivered = self._job.next_batch()
        if is_new:
            stats.starting += time.perf_counter() - began
        else:
            stats.reading += reading
            stats.decoding += max(rendered - began - reading - rendering, 0)
            stats.augmenting += rendering + time.perf_counter() - rendered
        return delivered

    def _culprit(self, error: RunError) -> BaseException:
        job: Job[AnySample] = error.work
        if not error.is_decoding:
            return error.__cause__  # type: ignore[return-value]
        if found := first_undecodable(job.encoded, self._decoding):
            return job.fault(found[0], f"DALI could not decode it: {found[1]}")
        return GsesError(
            f"DALI could not decode a batch of {self._data.place}, though each of its images decodes on the CPU, "
            f"so memory may have run out: {error.__cause__}"
        )

    def next(self, position: Position, stats: Stats) -> tuple[Any, list[AnySample], Position]:
        """As `Job.next_batch`, at `position`. After an error, the next call starts from that position again."""
        with self._in_use:
            try:
                return self._sound(position, stats)
            finally:
                if self._closing:
                    self._close()

    def _sound(self, position: Position, stats: Stats) -> tuple[Any, list[AnySample], Position]:
        singles = 1  # so that the first batch comes soon
        while True:
            try:
                return self._rendered(position, stats, singles)
            except BaseException as error:
                self._close()
                if isinstance(error, RunError) and error.work.step_count > 1:
                    singles = error.work.step_count  # only running them apart tells which one failed
                    continue
                fault = self._culprit(error) if isinstance(error, RunError) else error
            if not isinstance(fault, SampleError):
                raise fault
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
            for transform in self._spec.transforms:
                transform.workers.release()
        self._stream, self._job, self._closing = None, None, False
