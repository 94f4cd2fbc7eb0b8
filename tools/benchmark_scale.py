"""Measure the loader at scale: a 10-million-sample index, a long run, and S3 on loopback.

    python tools/benchmark_scale.py annotations/instances_val2017.json

docs/performance.md explains the method. The large index needs 3 GB of disk.
"""

import argparse
import dataclasses
import gc
import itertools
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import boto3
import msgspec
import numpy as np
import psutil
from PIL import Image
from timing import ROUNDS, describe_machine, verdict

import gses_stream as gs
from gses_stream.formats.coco import read_coco
from gses_stream.plan import Epoch, Plan
from gses_stream.records import Source
from gses_stream.store import layout
from gses_stream.store.files import LocalFiles
from gses_stream.store.reader import Dataset
from gses_stream.store.samples import Settings
from gses_stream.store.writer import write_dataset

LARGE = 10**7
LONG_RUN = 200_000
S3_SAMPLES = 2048


def write_large_index(source: Source, folder: Path) -> None:
    """Real shards, linked over and over, under an index with a row for each sample and each object."""
    write_dataset(source, folder / "small")
    small = Dataset(LocalFiles(folder / "small"))
    per_shard = 1600 // len(small) * len(small)  # as in 256 MB of COCO
    shards = -(-LARGE // per_shard)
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
        samples=len(samples),
        shards=[
            layout.Shard(layout.shard_name(number), per_shard, shard.bytes, shard.xxh3) for number in range(shards)
        ],
        index={name: layout.file_checksum(folder / name) for name in layout.REQUIRED_INDEX_FILES},
    )
    (folder / layout.MANIFEST).write_bytes(msgspec.json.encode(manifest))


def memory_status() -> dict[str, float]:
    """In GB."""
    rows = [line.split() for line in Path("/proc/self/status").read_text().splitlines() if line.endswith(" kB")]
    return {name.rstrip(":"): int(size) * 1024 / 1e9 for name, size, _ in rows}


def start_large(folder: Path, in_streams: bool, resumed: bool) -> None:
    """In a process of its own, for its peak memory."""
    make = gs.DetectionLoader
    imports, start = memory_status()["VmRSS"], time.perf_counter()
    remote = gs.Remote() if in_streams else None
    with make(folder, batch_size=16, size=640, augment=[gs.GSES()], rank=3, world_size=8, remote=remote) as loader:
        if resumed:
            loader.load_state_dict(loader.state_dict() | {"epoch": 7, "delivered": 14_000_000})
        batches = iter(loader)
        next(batches)
        delay = time.perf_counter() - start
        for _ in itertools.islice(batches, 100):
            pass
    status = memory_status()
    private = status["VmHWM"] - status["RssFile"]  # the rest is libraries and index pages, which ranks share
    order = "in streams" if in_streams else "shuffled globally"
    what = f"10 million samples, {order}, {'resuming' if resumed else 'starting'}"
    figure = f"{delay:.1f} s, {private:.2f} GB private; {status['VmHWM']:.2f} resident, {imports:.2f} after imports"
    verdict(what, figure, "5 s and 1 GB", delay < 5 and private < 1)


def in_a_new_process(work: Callable[..., None], *arguments: object) -> None:
    process = multiprocessing.get_context("spawn").Process(target=work, args=arguments)
    process.start()
    process.join()


def large_index(source: Source, folder: Path) -> None:
    in_a_new_process(write_large_index, dataclasses.replace(source, records=source.records[:50]), folder)
    for in_streams, resumed in itertools.product((False, True), repeat=2):
        in_a_new_process(start_large, folder, in_streams, resumed)
    order = Epoch(Plan(LARGE, 0, True), 0).samples(np.arange(LARGE))
    correlation = abs(np.corrcoef(order, np.arange(LARGE))[0, 1])
    verdict("Rank correlation of the shuffled with the stored order", f"{correlation:.5f}", "0.01", correlation < 0.01)


def long_run(source: Source, folder: Path) -> None:
    """Small images of many sizes, so that a leak for each sample or each size would show."""
    draws, photo = np.random.default_rng(0), Image.open(source.records[0].path).convert("RGB")

    def example(number: int) -> gs.Example:
        photo.resize(draws.integers(16, 160, 2).tolist()).save(file := folder / "photo.jpg")
        return gs.Example(file.read_bytes(), boxes=[[1, 1, 9, 9]] * (number % 9), labels=[0] * (number % 9))

    gs.write_shards(map(example, range(10_000)), folder / "shards", classes=["thing"], shard_mb=0.1)
    process, readings, count = psutil.Process(), [], 0
    with gs.DetectionLoader(folder / "shards", batch_size=50, augment=[gs.GSES(), gs.Flip()]) as loader:
        while count < LONG_RUN:
            for images, _ in loader:
                count += len(images)
                if count % 20_000 == 0:
                    gc.collect()
                    readings.append((process.memory_info().rss / 1e6, process.num_fds()))
    print("Every 20,000 samples, MB and open files:", ", ".join(f"{memory:.0f} {files}" for memory, files in readings))
    growth = readings[-1][0] - readings[1][0]
    is_flat = growth < 20 and readings[-1][1] <= readings[0][1] + 1
    verdict("Growth from 40,000 to 200,000 samples", f"{growth:.0f} MB", "flat", is_flat)


def cold_rate(make: Callable[[], Iterable[Any]], count: int) -> float:
    """From the making of the loader to its n-th image."""
    start, seen = time.perf_counter(), 0
    for batch in make():
        if (seen := seen + len(batch["img"])) >= count:
            break
    return seen / (time.perf_counter() - start)


def from_s3(source: Source, folder: Path) -> None:
    from peers import webdataset_loader

    records = list(itertools.islice(itertools.cycle(source.records), S3_SAMPLES))
    write_dataset(dataclasses.replace(source, records=records), folder / "shards", Settings(shard_bytes=32 * 10**6))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    os.environ |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_ENDPOINT_URL": endpoint}
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)) and server.poll() is None:
                time.sleep(0.1)
            client = boto3.client("s3", region_name="us-east-1")
            client.create_bucket(Bucket="bucket")
            for path in (folder / "shards").iterdir():
                client.put_object(Bucket="bucket", Key=path.name, Body=path.read_bytes(), ACL="public-read")
            urls = [f"{endpoint}/bucket/{path.name}" for path in sorted((folder / "shards").glob("*.tar"))]

            def ours(*augment: gs.GSES) -> Callable[[], Iterable[Any]]:
                options: Any = {"batch_size": 16, "size": 640, "augment": augment, "format": "yolo"}
                return lambda: gs.DetectionLoader(
                    "s3://bucket", remote=gs.Remote(cache=tempfile.mkdtemp(dir=folder)), **options
                )

            def peer(share: float) -> Callable[[], Iterable[Any]]:
                workers = len(os.sched_getaffinity(0))
                return lambda: webdataset_loader(urls, batch_size=16, size=640, workers=workers, corrupted_share=share)

            loaders = {
                "gses_stream, GSES at p = 0.5": (ours(gs.GSES()), S3_SAMPLES * 3 // 2),
                "webdataset, one masked imagecorruptions call on a third": (peer(1 / 3), S3_SAMPLES // 2),
                "gses_stream, no augmentation": (ours(), S3_SAMPLES),
                "webdataset, no augmentation": (peer(0), S3_SAMPLES),
            }
            cold_rate(*next(iter(loaders.values())))  # loads the kernels and the libraries
            rounds = [[cold_rate(*each) for each in loaders.values()] for _ in range(ROUNDS)]
        finally:
            server.terminate()
    for name, rates in zip(loaders, zip(*rounds, strict=True), strict=True):
        print(f"{name:64}{statistics.median(rates):8,.0f} images/s ({min(rates):,.0f} to {max(rates):,.0f})")
    mutating, corrupting, plain, peer_plain = map(statistics.median, zip(*rounds, strict=True))
    figure = f"{mutating / corrupting:.1f}x ({plain / peer_plain:.1f}x with no augmentation on either side)"
    verdict("From S3 with a cold cache, against webdataset", figure, "2x", mutating >= 2 * corrupting)


def main() -> None:
    parts = {"index": large_index, "long": long_run, "s3": from_s3}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", type=Path, help="a COCO file whose images are JPEGs")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    describe_machine()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](read_coco(arguments.annotations), Path(folder))


if __name__ == "__main__":
    main()
