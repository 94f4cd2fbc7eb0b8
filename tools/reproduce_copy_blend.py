"""Train one small U-Net on pairs that are made from photos, with each setting of copy-blend and with none.

    PYTHONPATH=pipelines python tools/reproduce_copy_blend.py runs/copy-blend photos more-photos

The folders after the first hold JPEG photos. Finished runs are kept in the first, and are not run again.
docs/reproductions.md has the method and the results.
"""

import argparse
import contextlib
import itertools
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from scipy import ndimage
from spread import mean_and_deviation
from train_restorer import train

import gses_stream as gs
from gses_stream.evaluate.saved.unet import UNet

SIDE, CROP, BATCH_SIZE, RATE = 128, 48, 8, 2e-3
GAMMA = 2.2
ARMS: dict[str, list[gs.CopyBlend]] = {
    "none": [],
    "default": [gs.CopyBlend()],
    "fixed": [gs.CopyBlend(side=0.2)],
    "larger": [gs.CopyBlend(side=0.4)],
    "two": [gs.CopyBlend(patches=2)],
    "cutblur": [gs.CutBlur()],
    "both": [gs.CopyBlend(direction="both")],
}

Pixels = NDArray[np.floating]  # HWC, in [0, 1]


def low_light(clean: Pixels, random: np.random.Generator) -> Pixels:
    """Less light on the sensor, with its shot noise and its read noise."""
    light = clean**GAMMA * random.uniform(0.03, 0.08)
    noisy: Pixels = random.normal(light, np.sqrt(2e-4 * light + 1e-7)).clip(0) ** (1 / GAMMA)
    return noisy


def blur(clean: Pixels, random: np.random.Generator) -> Pixels:
    blurred: Pixels = ndimage.gaussian_filter(clean, (*random.uniform(0.8, 1.8, 2), 0))
    return blurred


def haze(clean: Pixels, random: np.random.Generator) -> Pixels:
    """The scattering model, with a transmission that varies smoothly over the image."""
    transmission = ndimage.zoom(random.uniform(0.25, 0.9, (4, 4)), SIDE / 4, order=3).clip(0.1, 1)[..., None]
    hazy: Pixels = clean * transmission + random.uniform(0.75, 1) * (1 - transmission)
    return hazy


TASKS: dict[str, Callable[[Pixels, np.random.Generator], Pixels]] = {"low-light": low_light, "blur": blur, "haze": haze}


def pairs(photos: Sequence[Path], task: str, seed: int) -> Iterator[gs.Example]:
    """Two from each photo: the squares at its two ends."""
    random = np.random.default_rng(seed)
    for photo, end in itertools.product(photos, (0, 1)):
        clean = np.array(ImageOps.fit(Image.open(photo).convert("RGB"), (SIDE, SIDE), centering=(end, end)))
        degraded = np.rint(255 * TASKS[task](clean / 255, random).clip(0, 1)).astype(np.uint8)
        yield gs.Example(degraded, clean=clean)


def shards_of(photos: Sequence[Path], task: str, out: Path) -> tuple[Path, Path]:
    """Every fifth photo is for testing, so no scene is on both sides."""
    tested = photos[::5]
    splits = {"train": [each for each in photos if each not in tested], "test": tested}
    for seed, (split, own) in enumerate(splits.items()):
        if not (out / task / split).exists():
            gs.write_shards(pairs(own, task, seed), out / task / split)
    return out / task / "train", out / task / "test"


def trained(shards: Path, arm: str, fraction: float, channels: int, steps: int, seed: int) -> torch.nn.Module:
    """One seed gives every arm the same first weights, pairs, crops and flips."""
    torch.manual_seed(seed)
    with gs.RestorationLoader(
        shards,
        batch_size=BATCH_SIZE,
        size=CROP,
        augment=[gs.Flip(), gs.QuarterTurn(), *ARMS[arm]],
        fraction=fraction,
        seed=seed,
        drop_last=True,
        memory_cache_gb=0.5,
    ) as loader:
        network: torch.nn.Module = UNet(channels, scale=1)
        network.to(loader.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        with contextlib.redirect_stdout(sys.stderr):
            train(network, loader, steps, RATE)
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--arms", nargs="+", choices=list(ARMS)[1:], default=list(ARMS)[1:])
    parser.add_argument("--fractions", type=float, nargs="+", default=[1.0, 0.2])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--channels", type=int, default=8, help="of the network's first level")
    given = parser.parse_args()
    photos = [each for folder in given.photos for each in sorted(folder.glob("*.jpg"))]

    def psnr(task: str, fraction: float, arm: str, seed: int) -> float:
        training, test = shards_of(photos, task, given.out)
        path = (
            given.out / task / f"{arm}-fraction{fraction:g}-channels{given.channels}-steps{given.steps}-seed{seed}.json"
        )
        if not path.exists():
            network = trained(training, arm, fraction, given.channels, given.steps, seed)
            path.write_text(json.dumps(gs.score(network, test, batch_size=BATCH_SIZE, progress=False)))
        return float(json.loads(path.read_text())["PSNR"])

    print(f"| Task | Data | Input | No blending | {' | '.join(given.arms)} |\n{'|---' * (4 + len(given.arms))}|")
    for task, fraction in itertools.product(given.tasks, given.fractions):
        before = gs.score(torch.nn.Identity(), shards_of(photos, task, given.out)[1], progress=False)["PSNR"]
        plain = {seed: psnr(task, fraction, "none", seed) for seed in given.seeds}
        gains = ([psnr(task, fraction, arm, seed) - plain[seed] for seed in plain] for arm in given.arms)
        cells = " | ".join(mean_and_deviation(each, 2) for each in ([*plain.values()], *gains))
        print(f"| {task} | {fraction:.0%} | {before:.2f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
