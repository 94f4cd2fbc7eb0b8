"""What the benchmarks share."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

ROUNDS = 3
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_ALBUMENTATIONS_UPDATE": "1", "YOLO_OFFLINE": "1"}


def describe_machine() -> list[str]:
    """Returns its devices."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    print(f"{len(os.sched_getaffinity(0))} cores, {gpu or 'no GPU: the GPU parts are skipped'}\n")
    return ["cpu", "cuda"] if gpu else ["cpu"]


def seconds(work: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - start


def verdict(what: str, figure: str, target: str, met: bool) -> None:
    print(f"{what}: {figure} (target {target}: {'met' if met else 'MISSED'})\n", flush=True)


def images_per_second(loader: Iterable[Any], duration: float) -> float:
    batches = (batch for _ in itertools.count() for batch in loader)
    for _ in itertools.islice(batches, 8):  # start the workers, and use up their head start
        pass
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < duration:
        batch = next(batches)
        count += len(batch["img"] if isinstance(batch, dict) else batch[0])
    return count / elapsed


def compare(loaders: dict[str, Callable[[], Iterable[Any]]], duration: float) -> list[float]:
    """Median rates. The loaders take turns, so that a slow spell of the machine hits them all."""
    rounds = [[images_per_second(make(), duration) for make in loaders.values()] for _ in range(ROUNDS)]
    for name, rates in zip(loaders, zip(*rounds, strict=True), strict=True):
        print(f"{name:64}{statistics.median(rates):8,.0f} images/s ({min(rates):,.0f} to {max(rates):,.0f})")
    return [statistics.median(rates) for rates in zip(*rounds, strict=True)]
