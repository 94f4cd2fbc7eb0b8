"""Time GSES and the loader beside their peers, on the photos of a COCO file.

    python tools/benchmark.py annotations/instances_val2017.json

The GPU parts run wherever torch sees a GPU. docs/performance.md explains the method.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from timing import ROUNDS, compare, describe_machine, seconds, verdict

import gses_stream as gs
from gses_stream.formats.coco import read_coco
from gses_stream.store.samples import Settings
from gses_stream.store.writer import write_dataset

SIZE = 640
CELLS = list(itertools.product(gs.DISTORTIONS, range(1, 6)))
MOST_PHOTOS = 100
# The photos are repeated up to this count, so that epochs are long and have whole batches.
DATASET_SIZE = 2048

Photo = NDArray[np.uint8]


def of_new_sizes(photos: list[Photo]) -> Iterator[Photo]:
    """The photos in turn, each cropped by a few pixels to a size that has not come before."""
    seen = {photo.shape[:2] for photo in photos}
    for photo in itertools.cycle(photos):
        height, width, _ = photo.shape
        sizes = ((height - rows, width - cut + rows) for cut in itertools.count() for rows in range(cut + 1))
        height, width = next(size for size in sizes if size not in seen)
        seen.add((height, width))
        yield np.ascontiguousarray(photo[:height, :width])


def operators(photo: Any) -> dict[tuple[str, int], gs.GSES]:
    """One for each cell, with its kernels compiled and its tables built."""
    cells = {(name, severity): gs.GSES(distortions=[name], severities=[severity]) for name, severity in CELLS}
    for operator in cells.values():
        operator(photo, seed=0)
    return cells


def cpu_operator(photos: list[Photo]) -> None:
    import cv2
    import imagecorruptions

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    cv2.setNumThreads(0)
    imagecorruptions.corrupt(photos[0], 1, "glass_blur")  # compiles its Numba loop
    unseen = of_new_sizes(photos)
    ours, theirs = {}, {}
    for (name, severity), operator in operators(photos[0]).items():
        trials = list(itertools.islice(unseen, ROUNDS))
        ours[name, severity] = 1e3 * statistics.mean(seconds(operator, photo, seed=1) for photo in trials)
        theirs[name, severity] = 1e3 * statistics.mean(
            seconds(imagecorruptions.corrupt, photo, severity, name) for photo in trials
        )
    os.sched_setaffinity(0, cores)
    print(f"{'One core, ms a photo':24}{'GSES':>8}{'imagecorruptions':>18}")
    for name in gs.DISTORTIONS:
        mine, peer = (statistics.mean(times[name, severity] for severity in range(1, 6)) for times in (ours, theirs))
        print(f"{name:24}{mine:8.1f}{peer:18.1f}")
    mine, peer = statistics.mean(ours.values()), statistics.mean(theirs.values())
    print(f"{'mean of the 75 cells':24}{mine:8.1f}{peer:18.1f}")
    print(f"slowest cell: {max(ours, key=ours.__getitem__)}, {max(ours.values()):.1f} ms")
    verdict("GSES against one imagecorruptions call", f"{peer / mine:.1f}x", "10x", peer >= 10 * mine)


def gpu_operator(photos: list[Photo]) -> None:
    import cupy

    cells = operators(cupy.asarray(photos[0]))
    unseen = map(cupy.asarray, of_new_sizes(photos))
    warm_up, timed = (list(zip([*cells.values()] * 10, unseen, strict=False)) for _ in range(2))

    def mutate_all(work: list[tuple[gs.GSES, Any]]) -> None:
        for seed, (operator, photo) in enumerate(work):
            operator(photo, seed=seed)
        cupy.cuda.Device().synchronize()

    mutate_all(warm_up)  # fills CuPy's memory pool
    each = 1e3 * seconds(mutate_all, timed) / len(timed)
    verdict("GSES on the GPU, launches included", f"{each:.3f} ms a photo", "0.1 ms", each < 0.1)


def our_loader(shards: Path, device: str, batch_size: int, p: float, form: Any = "yolo") -> Callable[[], Iterable[Any]]:
    augment = [gs.GSES(p=p)] if p else []

    def make() -> gs.DetectionLoader:
        return gs.DetectionLoader(shards, batch_size=batch_size, size=SIZE, augment=augment, device=device, format=form)

    with make() as loader:  # one epoch compiles every kernel and builds every table
        for _ in loader:
            pass
    return make


def cpu_loader(shards: Path, duration: float) -> None:
    from peers import webdataset_loader

    def peer(corrupted_share: float) -> Callable[[], Iterable[Any]]:
        workers = len(os.sched_getaffinity(0))
        return lambda: webdataset_loader(
            [*map(str, sorted(shards.glob("*.tar")))],
            batch_size=16,
            size=SIZE,
            workers=workers,
            corrupted_share=corrupted_share,
        )

    loaders = {
        "CPU, GSES at p = 0.5, yolo (uint8)": our_loader(shards, "cpu", 16, 0.5),
        "CPU, GSES at p = 0.5, torchvision (float32)": our_loader(shards, "cpu", 16, 0.5, "torchvision"),
        "CPU, no augmentation, yolo": our_loader(shards, "cpu", 16, 0),
        "webdataset, one masked imagecorruptions call on a third (uint8)": peer(1 / 3),
        "webdataset, no augmentation (uint8)": peer(0),
    }
    levels, shares, _, corrupting, _ = compare(loaders, duration)
    figure = f"{levels / corrupting:.1f}x as yolo, {shares / corrupting:.1f}x as torchvision"
    verdict("The CPU loader against the corrupting peer", figure, "4x", min(levels, shares) >= 4 * corrupting)


def gpu_loader(shards: Path, duration: float) -> None:
    loaders = {
        "GPU, GSES at p = 0.5, yolo": our_loader(shards, "cuda", 64, 0.5),
        "GPU, no augmentation, yolo": our_loader(shards, "cuda", 64, 0),
    }
    mutated, plain = compare(loaders, duration)
    verdict("The GPU loader with GSES against without", f"{mutated / plain:.0%}", "80%", mutated >= 0.8 * plain)


def first_batch(shards: Path, device: str) -> None:
    """From the start of a new process, imports included."""
    program = (
        "import sys, time, gses_stream as gs\n"
        "shards, device = sys.argv[1:]\n"
        "next(iter(gs.DetectionLoader(shards, batch_size=64, size=640, device=device, augment=[gs.GSES()])))\n"
        "print(time.time())"
    )
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache, "CUPY_CACHE_DIR": cache}
        for state, limit in (("no kernels", 30), ("cached kernels", 5)):
            start = time.time()
            delay = (
                float(subprocess.check_output([sys.executable, "-c", program, shards, device], env=environment)) - start
            )
            verdict(f"First batch on {device} with {state}", f"{delay:.1f} s", f"{limit} s", delay <= limit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", type=Path, help="a COCO file whose images are JPEGs")
    parser.add_argument("--images", type=Path, help="the images' folder (default: found near the file)")
    parser.add_argument("--seconds", type=float, default=10, help="how long to time each loader in each round")
    parts = ("operator", "loader", "start")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--devices", nargs="+", choices=("cpu", "cuda"), help="default: all that this machine has")
    arguments = parser.parse_args()
    devices = describe_machine()
    source = read_coco(arguments.annotations, arguments.images)
    photos = [np.array(Image.open(record.path).convert("RGB")) for record in source.records[:MOST_PHOTOS]]
    source.records[:] = itertools.islice(itertools.cycle(source.records), DATASET_SIZE)
    with tempfile.TemporaryDirectory() as folder:
        shards = Path(folder)
        write_dataset(source, shards, Settings(shard_bytes=32 * 10**6))
        for device in arguments.devices or devices:
            if "operator" in arguments.parts:
                (cpu_operator if device == "cpu" else gpu_operator)(photos)
            if "loader" in arguments.parts:
                (cpu_loader if device == "cpu" else gpu_loader)(shards, arguments.seconds)
            if "start" in arguments.parts:
                first_batch(shards, device)


if __name__ == "__main__":
    main()
