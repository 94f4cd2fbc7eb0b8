"""Time the restoration loader beside a BasicSR-style DataLoader, on PNG pairs of LOL's size and of GoPro's.

    python tools/benchmark_pairs.py LOLdataset/eval15/low LOLdataset/eval15/high

docs/performance.md explains the method.
"""

import argparse
import dataclasses
import functools
import itertools
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from peers import basicsr_loader
from PIL import Image
from timing import compare, describe_machine, seconds, verdict

import gses_stream as gs
from gses_stream.formats.pairs import read_pairs
from gses_stream.kernels.cpu import CPU
from gses_stream.records import Source
from gses_stream.store.samples import Settings
from gses_stream.store.writer import write_dataset

CROP, BATCH_SIZE = 256, 16
GOPRO = 720, 1280
DATASET_SIZE = 256  # the pairs are repeated up to this count
MOST_PAIRS = 32


def at_gopros_size(source: Source, folder: Path) -> Source:
    """Each image is mirrored outwards, which keeps its noise and so its cost to decode."""
    for number, record in enumerate(source.records[:MOST_PAIRS]):
        for side, each in {"blur": record, "sharp": record.clean or record}.items():
            pixels = np.array(Image.open(each.path).convert("RGB"))
            larger = np.pad(pixels, [(0, GOPRO[0]), (0, GOPRO[1]), (0, 0)], "symmetric")[: GOPRO[0], : GOPRO[1]]
            (folder / side).mkdir(exist_ok=True)
            Image.fromarray(larger).save(folder / side / f"{number}.png")
    return read_pairs([folder / "blur"], [folder / "sharp"])


def blending_seconds() -> float:
    """The mean cost of copy-blend's draws and pixels for one pair, on one core."""
    operator, count = gs.CopyBlend(), 20_000
    degraded, clean = np.random.default_rng(0).integers(0, 256, (2, CROP, CROP, 3), np.uint8)

    def blend_all() -> None:
        for key in range(count):
            if blend := operator.draw(key, CROP, CROP):
                blend.apply(CPU, degraded, clean)

    blend_all()
    return seconds(blend_all) / count


def time_loaders(name: str, source: Source, folder: Path, device: str, duration: float) -> None:
    records = list(itertools.islice(itertools.cycle(source.records), DATASET_SIZE))
    files = [(record.path, (record.clean or record).path) for record in records]
    sizes = [sum(path.stat().st_size for pair in files for path in pair)]
    for settings in (Settings(), Settings(storage="tiles")):
        report = write_dataset(dataclasses.replace(source, records=records), folder / settings.storage, settings)
        sizes.append(sum(shard.bytes for shard in report.manifest.shards))
    print(
        "{}: MB a pair: {:.3f} as files, {:.3f} as shards, {:.3f} as tiles".format(
            name, *np.divide(sizes, 1e6 * len(files))
        )
    )

    def ours(storage: str, *blends: gs.CopyBlend, crops: int = 1) -> Any:
        augment: Any = [gs.Flip(), gs.QuarterTurn(), *blends]
        options: Any = {"batch_size": BATCH_SIZE, "size": CROP, "augment": augment, "crops": crops, "device": device}
        return functools.partial(gs.RestorationLoader, folder / storage, **options)

    cores = len(os.sched_getaffinity(0))
    loaders = {
        "BasicSR-style DataLoader": functools.partial(basicsr_loader, files, BATCH_SIZE, CROP, cores),
        f"{device}, original files": ours("original", gs.CopyBlend()),
        f"{device}, tiles": ours("tiles", gs.CopyBlend()),
        f"{device}, tiles, no copy-blend": ours("tiles"),
        f"{device}, original files, 8 crops a pair": ours("original", gs.CopyBlend(), crops=8),
    }
    peer, original, tiles, unblended, _ = compare(loaders, duration)
    verdict("Original files against the peer", f"{original / peer:.2f}x", "1x", original >= peer)
    verdict("Tiles against the peer", f"{tiles / peer:.2f}x", "3x", tiles >= 3 * peer)
    loss = 1 - tiles / unblended
    verdict("Copy-blend's cost to the rate with tiles", f"{loss:.1%}", "3%", loss < 0.03)
    if device == "cpu":  # the two rates differ by less than they vary, so it is also timed alone
        alone = blending_seconds()
        print(f"Copy-blend alone: {1e6 * alone:.0f} us a pair, {alone * tiles / cores:.1%} of the loader's time\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("degraded", type=Path, help=f"a folder of PNG images, at least {CROP} pixels a side")
    parser.add_argument("clean", type=Path, help="their clean images, of the same size")
    parser.add_argument("--seconds", type=float, default=10, help="how long to time each loader in each round")
    arguments = parser.parse_args()
    given = read_pairs([arguments.degraded], [arguments.clean])
    for device, name in itertools.product(describe_machine(), ("As given", "1280 x 720")):
        with tempfile.TemporaryDirectory() as folder:
            source = given if name == "As given" else at_gopros_size(given, Path(folder))
            time_loaders(name, source, Path(folder), device, arguments.seconds)


if __name__ == "__main__":
    main()
