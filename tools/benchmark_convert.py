"""Time `gses-stream convert` beside a webdataset.ShardWriter script, and on annotation files as large as COCO's.

    python tools/benchmark_convert.py annotations/instances_val2017.json

docs/performance.md explains the method.
"""

import argparse
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image
from timing import ROUNDS, describe_machine, verdict

from gses_stream.formats.coco import read_coco
from gses_stream.records import Source

PHOTOS = 10_000
TRAIN_IMAGES, TRAIN_OBJECTS = 118_000, 860_000
COMMAND = [sys.executable, "-m", "gses_stream"]


def run(*command: object) -> tuple[float, int]:
    """Its seconds, and its peak memory in bytes. A small process starts it, or it would inherit this process's peak."""
    start = time.perf_counter()
    measuring = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
    measuring += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    peak = int(subprocess.check_output([sys.executable, "-S", "-c", measuring, *map(str, command)]))
    return time.perf_counter() - start, 1024 * peak


def write_annotations(source: Source, path: Path, files: list[Path], images: int, objects: int) -> Path:
    """The source's own annotations, polygons and all, dealt over `images` entries that name `files` in turn."""
    annotations = [json.loads(bytes(each.annotation)) for record in source.records for each in record.objects]
    for number, file in enumerate(files):
        (path.parent / f"{number}.jpg").unlink(missing_ok=True)
        shutil.copy(file, path.parent / f"{number}.jpg")
    with path.open("w") as text:
        entries = [{"id": number, "file_name": f"{number % len(files)}.jpg"} for number in range(images)]
        text.write(json.dumps({"categories": source.classes, "images": entries})[:-1] + ', "annotations": [')
        for number, annotation in zip(range(objects), itertools.cycle(annotations)):
            text.write("," * bool(number) + json.dumps(annotation | {"id": number, "image_id": number % images}))
        text.write("]}")
    return path


def against_the_peer(source: Source, folder: Path) -> None:
    files = [record.path for record in source.records[:PHOTOS]]
    annotations = write_annotations(
        source, folder / "photos.json", files, PHOTOS, PHOTOS * TRAIN_OBJECTS // TRAIN_IMAGES
    )
    commands = {
        "gses-stream convert coco": [*COMMAND, "convert", "coco"],
        "ShardWriter, Pillow's load": [sys.executable, str(Path(__file__).with_name("peer_shard_writer.py")), "load"],
        "ShardWriter, Pillow's draft and load": [
            sys.executable,
            str(Path(__file__).with_name("peer_shard_writer.py")),
            "draft",
        ],
    }
    rates: dict[str, list[float]] = {name: [] for name in commands}
    for _, (name, command) in itertools.product(range(ROUNDS), commands.items()):
        rates[name].append(PHOTOS / run(*command, annotations, folder / "out")[0])
        shutil.rmtree(folder / "out")
    for name, found in rates.items():
        print(f"{name:48}{statistics.median(found):8,.0f} images/s ({min(found):,.0f} to {max(found):,.0f})")
    ours, plain, drafting = map(statistics.median, rates.values())
    figure = f"{ours / drafting:.2f}x with the same check, {ours / plain:.2f}x against a plain load"
    verdict("Converting against the ShardWriter script", figure, "1.7x", ours >= 1.7 * drafting)


def at_cocos_size(source: Source, folder: Path) -> None:
    Image.new("RGB", (16, 16)).save(tiny := folder / "tiny.jpg")
    results = []
    for share in (0.1, 1):
        sizes = round(share * TRAIN_IMAGES), round(share * TRAIN_OBJECTS)
        annotations = write_annotations(source, folder / "large.json", [tiny], *sizes)
        results.append(run(*COMMAND, "convert", "coco", annotations, folder / f"out-{share}"))
        print(f"{sizes[0]:,} tiny images, {annotations.stat().st_size / 1e6:,.0f} MB of JSON: {results[-1][0]:.1f} s")
    (short, _), (long, peak) = results
    verdict("Peak memory for COCO train's counts", f"{peak / 1e9:.2f} GB", "4 GB", peak < 4e9)
    verdict("Time for ten times as much", f"{long / short:.1f}x", "linear", long < 12 * short)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", type=Path, help="a COCO file whose images are JPEGs")
    source = read_coco(parser.parse_args().annotations)
    describe_machine()
    for part in (against_the_peer, at_cocos_size):
        with tempfile.TemporaryDirectory() as folder:
            part(source, Path(folder))
    answer = statistics.median(run(*COMMAND, "--help")[0] for _ in range(9))
    verdict("gses-stream --help", f"{answer:.2f} s", "0.3 s", answer < 0.3)


if __name__ == "__main__":
    main()
