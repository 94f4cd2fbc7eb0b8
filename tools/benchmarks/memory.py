"""A loader's memory, its workers' included. This module imports no loader, so that each brings only its own."""

import importlib
import re
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.clock import endless, in_a_new_process

_SECONDS = 4


def megabytes(file: str, field: str) -> float:
    """From a file in /proc."""
    return 1024e-6 * int(re.findall(rf"^{field}:\s*(\d+) kB", Path("/proc", file).read_text(), re.MULTILINE)[0])


def _peak_megabytes(module: str, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> float:
    """In a new process: private and shared memory, and the libraries' resident code. A page counts once."""
    shared_before = megabytes("meminfo", "Shmem")  # a batch in a worker's queue is mapped by no process
    batches = endless(getattr(importlib.import_module(module), name)(*arguments, **options))
    held, readings, start = [next(batches)], [], time.perf_counter()
    while time.perf_counter() - start < _SECONDS:
        for _ in range(16):
            held[0] = next(batches)
        time.sleep(0.25)  # as a model would, which lets the queues fill
        processes = [each.pid for each in (psutil.Process(), *psutil.Process().children(recursive=True))]
        private = sum(megabytes(f"{pid}/smaps_rollup", "Pss_Anon") for pid in processes)
        code = max(megabytes(f"{pid}/status", "RssFile") for pid in processes)
        readings.append(private + code + megabytes("meminfo", "Shmem") - shared_before)
    return max(readings)


def megabytes_of(make: Any) -> float:
    """The peak of a loader that this `functools.partial` makes."""
    return in_a_new_process(_peak_megabytes, make.func.__module__, make.func.__name__, make.args, make.keywords)
