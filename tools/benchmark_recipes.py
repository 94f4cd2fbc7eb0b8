"""Time the detection recipes beside torchvision's and Ultralytics' own loaders, on the same cores.

    python tools/benchmark_recipes.py annotations/instances_val2017.json val2017

The Ultralytics part needs `pip install ultralytics`.
"""

import argparse
import contextlib
import functools
import importlib.util
import io
import itertools
import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil
import recipe_peers
import timing

import gses_stream as gs

IMAGES = 1500  # far more than either side's store of decoded images holds
Loaders = dict[str, Callable[[], Iterable[Any]]]


def lay_out(annotations: Path, images: Path, folder: Path) -> list[str]:
    """The same samples as a COCO file, as YOLO labels and as shards. A small dataset is repeated under new names."""
    coco = json.loads(annotations.read_bytes())
    by_image: dict[Any, list[dict[str, Any]]] = defaultdict(list)
    for annotation in coco["annotations"]:
        by_image[annotation["image_id"]] += [] if annotation.get("iscrowd") else [annotation]
    labels = {category["id"]: label for label, category in enumerate(coco["categories"])}
    entries: list[dict[str, Any]] = []
    objects: list[dict[str, Any]] = []
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for number, entry in zip(range(IMAGES), itertools.cycle(coco["images"])):
        (folder / "images" / f"{number}.jpg").write_bytes((images / entry["file_name"]).read_bytes())
        entries.append(entry | {"id": number, "file_name": f"{number}.jpg"})
        rows = []
        for annotation in by_image[entry["id"]]:
            objects.append(annotation | {"id": len(objects) + 1, "image_id": number})
            (x, y, wide, tall), width, height = annotation["bbox"], entry["width"], entry["height"]
            shares = (x + wide / 2) / width, (y + tall / 2) / height, wide / width, tall / height
            rows.append(" ".join(map(str, [labels[annotation["category_id"]], *shares])))
        (folder / "labels" / f"{number}.txt").write_text("\n".join(rows))
    (folder / "coco.json").write_text(json.dumps(coco | {"images": entries, "annotations": objects}))
    gs.convert("coco", folder / "coco.json", folder / "shards", images=folder / "images")
    return [category["name"] for category in coco["categories"]]


def cpu_seconds() -> float:
    """Of this process and its live workers."""
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def with_cpu_times(make: Callable[[], Iterable[Any]], batch_size: int, costs: list[float]) -> Iterator[Any]:
    """Endless batches. At the end, `costs` gets the milliseconds of CPU time that an image took."""
    with contextlib.redirect_stdout(io.StringIO()):
        loader = make()
    batches, count, start = (batch for _ in itertools.count() for batch in loader), 0, 0.0
    try:
        for count, batch in enumerate(batches, start=-7):
            start = start if count else cpu_seconds()
            yield batch
    finally:
        costs.append(1000 * (cpu_seconds() - start) / max(count * batch_size, 1))


def compare(loaders: Loaders, batch_size: int, duration: float) -> list[float]:
    costs: dict[str, list[float]] = defaultdict(list)
    metered = {name: functools.partial(with_cpu_times, make, batch_size, costs[name]) for name, make in loaders.items()}
    rates = timing.compare(dict(metered), duration)
    for name, each in costs.items():
        print(f"{name:64}{sorted(each)[len(each) // 2]:8.1f} ms of CPU time an image")
    return rates


def ours(folder: Path, devices: list[str], recipe: gs.recipes.Recipe, **options: Any) -> Loaders:
    return {
        f"gses_stream on {device}, GSES {'on' if gses else 'off'}": functools.partial(
            gs.DetectionLoader, folder / "shards", augment=[*gses, *recipe], device=device, **options
        )
        for device in devices
        for gses in ([gs.GSES()], [])
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", type=Path, help="a COCO instances file")
    parser.add_argument("images", type=Path, help="the folder of its JPEG photos")
    parser.add_argument("--seconds", type=float, default=8, help="for each round of each loader")
    parser.add_argument("--only", choices=["lsj", "yolo"])
    arguments = parser.parse_args()
    devices, cores = timing.describe_machine(), len(os.sched_getaffinity(0))
    theirs: Callable[[], Iterable[Any]]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ |= {"YOLO_CONFIG_DIR": name, "YOLO_VERBOSE": "false"}
        classes = lay_out(arguments.annotations, arguments.images, folder)
        if arguments.only != "yolo":
            theirs = functools.partial(recipe_peers.torchvision_lsj, folder / "coco.json", folder / "images", 4, cores)
            kept = gs.Labels(keep_empty=False)
            loaders = ours(folder, devices, gs.recipes.torchvision("lsj"), batch_size=4, masks=True, labels=kept)
            peer, on, *_ = compare({"CocoDetection + transforms v2": theirs, **loaders}, 4, arguments.seconds)
            timing.verdict("Large-scale jitter with masks, GSES on", f"{on / peer:.2f}x", "2x", on >= 2 * peer)
        if arguments.only != "lsj" and not importlib.util.find_spec("ultralytics"):
            print("Ultralytics is not installed, so its part is skipped")
        elif arguments.only != "lsj":
            theirs = functools.partial(recipe_peers.ultralytics_default, folder / "images", classes, 16, cores)
            loaders = ours(folder, devices, gs.recipes.yolo(), batch_size=16, format="yolo")
            peer, on, off, *_ = compare({"Ultralytics": theirs, **loaders}, 16, arguments.seconds)
            timing.verdict("YOLO's recipe, GSES on", f"{on / peer:.2f}x", "over 1x", on > peer)
            timing.verdict("YOLO's recipe, GSES off", f"{off / peer:.2f}x", "2x", off >= 2 * peer)


if __name__ == "__main__":
    main()
