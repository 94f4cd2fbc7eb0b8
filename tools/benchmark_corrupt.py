"""Time `gs.corrupt` beside `imagecorruptions` on one core, on a folder of JPEG photos.

    python tools/benchmark_corrupt.py coco/val2017

Each photo has a size that has not come before, so nothing that is cached by size helps.
"""

import argparse
import itertools
import os
import statistics
from pathlib import Path

import cv2
import imagecorruptions
import numpy as np
from benchmark import MOST_PHOTOS, of_new_sizes
from PIL import Image
from timing import ROUNDS, seconds, verdict

import gses_stream as gs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    paths = sorted(parser.parse_args().photos.glob("*.jpg"))[:MOST_PHOTOS]
    if not paths:
        parser.error("the folder has no .jpg files")
    photos = [np.array(Image.open(path).convert("RGB")) for path in paths]
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    cv2.setNumThreads(0)
    imagecorruptions.corrupt(photos[0], 1, "glass_blur")  # compiles its Numba loop
    unseen, rows = of_new_sizes(photos), {}
    for name in gs.DISTORTIONS:
        times: list[tuple[float, float]] = []
        for severity in range(1, 6):
            gs.corrupt(photos[0], name, severity=severity, seed=0)  # compiles the kernels and builds the tables
            for photo in itertools.islice(unseen, ROUNDS):
                ours = seconds(gs.corrupt, photo, name, severity=severity, seed=len(times))
                times.append((ours, seconds(imagecorruptions.corrupt, photo, severity, name)))
        rows[name] = [1e3 * statistics.mean(column) for column in zip(*times, strict=True)]
    ours, theirs = means = [statistics.mean(column) for column in zip(*rows.values(), strict=True)]
    print(f"{'One core, ms a photo':24}{'gs.corrupt':>12}{'imagecorruptions':>18}{'ratio':>8}")
    for name, (mine, peer) in (rows | {"mean of the 15": means}).items():
        print(f"{name:24}{mine:12.1f}{peer:18.1f}{peer / mine:8.1f}")
    verdict("gs.corrupt against imagecorruptions", f"{theirs / ours:.1f}x", "8x", theirs >= 8 * ours)


if __name__ == "__main__":
    main()
