"""Large datasets: an index of 10 million samples, which needs 3 GB of disk; a long run; and COCO train's counts."""

import dataclasses
import functools
import gc
import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import msgspec
import numpy as np
import psutil
from PIL import Image

import gses_stream as gs
from benchmarks.clock import Clock, Spread, endless, in_a_new_process
from benchmarks.commands import COMMAND
from benchmarks.inputs import Inputs
from benchmarks.memory import megabytes
from benchmarks.report import Report
from gses_stream.plan.epochs import Epoch, Plan
from gses_stream.store import layout
from gses_stream.store.files import LocalFiles
from gses_stream.store.reader import StoredDataset
from gses_stream.store.records import Source
from gses_stream.store.writer import write_dataset

LARGE = 10**7
LONG_RUN = 200_000
TRAIN_IMAGES, TRAIN_OBJECTS = 118_000, 860_000


def write_large_index(source: Source, folder: Path, total: int = LARGE) -> None:
    """Real shards, linked over and over, under an index with a row for each sample and each object."""
    write_dataset(source, folder / "small")
    small = StoredDataset(LocalFiles(folder / "small"))
    per_shard = 1600 // len(small) * len(small)  # as in 256 MB of COCO
    shards = -(-total // per_shard)
    samples = np.resize(small.samples, shards * per_shard)
    samples["shard"] = np.arange(shards).repeat(per_shard)
    copies = np.arange(len(samples), dtype=np.uint64) // len(small)
    names = np.load(folder / "small" / layout.NAMES_FILE)
    samples["objects"]["start"] += copies * len(small.objects)
    samples["name"]["start"] += copies * len(names)
    count = len(samples) // len(small)
    for name, array in zip(
        layout.REQUIRED_INDEX_FILES, (samples, np.tile(small.objects, count), np.tile(names, count)), strict=True
    ):
        np.save(folder / name, array)
    (shard,) = small.manifest.shards
    for number in range(shards):
        (folder / layout.shard_name(number)).symlink_to(folder / "small" / shard.name)
    manifest = msgspec.structs.replace(
        small.manifest,
        grey=0,
        samples=len(samples),
        shapes=None,
        shards=[
            layout.Shard(layout.shard_name(number), per_shard, shard.bytes, shard.xxh3) for number in range(shards)
        ],
        index={name: layout.file_checksum(folder / name) for name in layout.REQUIRED_INDEX_FILES},
    )
    (folder / layout.MANIFEST).write_bytes(msgspec.json.encode(manifest))


def _start_large(folder: Path, in_streams: bool) -> tuple[float, float, float]:
    """Seconds to resume, and the peaks of private and of resident memory. The process ends after it."""
    private = []

    def watch() -> None:  # the system keeps only the resident peak, which has index pages that come and go
        while True:
            private.append(megabytes("self/status", "RssAnon"))
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    make, start, remote = gs.DetectionLoader, time.perf_counter(), gs.Remote() if in_streams else None
    with make(folder, batch_size=16, size=640, augment=[gs.GSES()], rank=3, world_size=8, remote=remote) as loader:
        loader.load_state_dict(loader.state_dict() | {"epoch": 7, "delivered": 14_000_000})
        batches = iter(loader)
        next(batches)
        delay = time.perf_counter() - start
        for _ in itertools.islice(batches, 50):
            pass
    return delay, max(private) / 1e3, megabytes("self/status", "VmHWM") / 1e3


def _large_index(inputs: Inputs, clock: Clock, report: Report) -> None:
    source, rows = dataclasses.replace(inputs.source, records=inputs.source.records[:50]), []
    folder = inputs.made("large", functools.partial(write_large_index, source))
    for order, in_streams in (("A global shuffle", False), ("[Streams](reference/remote.md#the-order)", True)):
        runs = [in_a_new_process(_start_large, folder, in_streams) for _ in range(clock.at_most(3).rounds)]
        delays, private, resident = zip(*runs, strict=True)
        rows.append((order, Spread.of(delays), round(max(private), 2), round(max(resident), 2)))
    report.table(("10 million samples", "Seconds to resume", "Private GB", "Resident GB"), rows)
    delay, private_peak = max(row[1].median for row in rows), max(row[2] for row in rows)
    figure, met = f"{delay:.1f} s and {private_peak} GB", delay < 5 and private_peak < 1
    report.target("10 million samples resume within 5 s and 1 GB of private memory", figure, met)
    shuffled = Epoch(Plan(LARGE, 0, True), 0).samples(np.arange(LARGE))
    correlation = abs(np.corrcoef(shuffled, np.arange(LARGE))[0, 1])
    report.target(
        "Their order's correlation with the stored one is under 0.01", f"{correlation:.4f}", correlation < 0.01
    )


def _write_mixed_sizes(photo: Image.Image, folder: Path) -> None:
    """Small images of many sizes, so that a leak for each sample or each size would show."""
    sizes = np.random.default_rng(0).integers(16, 160, (10_000, 2)).tolist()

    def example(number: int) -> gs.Example:
        photo.resize(sizes[number]).save(file := folder / "photo.jpg")
        return gs.Example(file.read_bytes(), boxes=[[1, 1, 9, 9]] * (number % 9), labels=[0] * (number % 9))

    gs.write_shards(map(example, range(len(sizes))), folder / "shards", classes=["thing"], shard_mb=0.1)


def _long_run(shards: Path) -> list[tuple[float, int]]:
    """Megabytes and open files after each fifth of the run."""
    process, readings = psutil.Process(), []
    with gs.DetectionLoader(shards, batch_size=50, augment=[gs.GSES(), gs.Flip()], device="cpu") as loader:
        batches = endless(loader)
        for _ in range(5):
            for _ in itertools.islice(batches, LONG_RUN // 5 // loader.batch_size):
                pass
            gc.collect()
            readings.append((process.memory_info().rss / 1e6, process.num_fds()))
    return readings


def _convert_tiny_images(inputs: Inputs, images: int, objects: int) -> tuple[float, float]:
    """Seconds and peak GB, with the source's own annotations, polygons and all."""
    annotations = itertools.cycle([each for _, own in inputs.samples for each in own])
    # A small process starts the command, which would otherwise inherit this process's peak.
    measuring = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
    measuring += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    with tempfile.TemporaryDirectory(dir=inputs.work) as folder:
        Image.new("RGB", (16, 16)).save(Path(folder, "tiny.jpg"))
        with Path(folder, "coco.json").open("w") as text:
            entries = [{"id": number, "file_name": "tiny.jpg"} for number in range(images)]
            text.write(json.dumps({"categories": inputs.source.classes, "images": entries})[:-1] + ', "annotations": [')
            for number, annotation in zip(range(objects), annotations, strict=False):
                text.write("," * bool(number) + json.dumps(annotation | {"id": number, "image_id": number % images}))
            text.write("]}")
        start, command = time.perf_counter(), [*COMMAND, "convert", "coco", "coco.json", "shards"]
        peak = int(subprocess.check_output([sys.executable, "-S", "-c", measuring, *command], cwd=folder))
        return time.perf_counter() - start, 1024 * peak / 1e9


def large_datasets(inputs: Inputs, clock: Clock) -> Report:
    report = Report()
    _large_index(inputs, clock, report)
    mixed = inputs.made("mixed", functools.partial(_write_mixed_sizes, Image.fromarray(inputs.photos[0])))
    (memory, files), *_, (last_memory, last_files) = in_a_new_process(_long_run, mixed / "shards")
    figure = f"{memory:.0f} to {last_memory:.0f} MB, {files} to {last_files} files"
    is_flat = last_memory - memory < 20 and last_files <= files + 1
    report.target("Memory and open files stay flat from 40,000 to 200,000 samples of mixed sizes", figure, is_flat)
    (tenth, _), (whole, peak) = (
        _convert_tiny_images(inputs, TRAIN_IMAGES // by, TRAIN_OBJECTS // by) for by in (10, 1)
    )
    claim = "COCO train's 118,000 images (tiny) and 860,000 objects convert within 4 GB, in linear time"
    report.target(claim, f"{peak:.1f} GB, {whole:.0f} s; a tenth in {tenth:.1f} s", peak < 4 and whole < 12 * tenth)
    return report
