"""Train YOLO11n from scratch on BCCD with each augmentation, for equal steps, and score its robustness.

    python tools/reproduce_bccd.py BCCD runs/bccd
    python tools/reproduce_bccd.py BCCD runs/bccd --arms gses --p 0.25 1 --seeds 0 1

The first folder is in Pascal VOC's layout, with the splits trainval and test. Finished runs are kept in the second,
and are not run again. docs/reproductions.md has the method and the results. Ultralytics is under the AGPL.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import torch
from spread import mean_and_deviation
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils import LOGGER

import gses_stream as gs
from gses_stream.convert.api import convert

BATCH_SIZE = 8
RATE = 2e-3
Augment = list[gs.Operator]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bccd", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--arms", nargs="+", choices=("none", "gses", "distort"), default=["none", "gses", "distort"])
    parser.add_argument("--p", type=float, nargs="+", default=[gs.GSES.p])
    parser.add_argument("--tau", type=float, nargs="+", default=[gs.GSES.tau])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--width", type=int, default=256, help="of the input, a multiple of 128")
    parser.add_argument("--severities", type=int, nargs="+", default=[1, 3, 5])
    return parser.parse_args()


def arms(given: argparse.Namespace) -> Iterator[tuple[str, Augment]]:
    if "none" in given.arms:
        yield "none", []
    if "gses" in given.arms:
        for p, tau in itertools.product(given.p, given.tau):
            yield f"gses-p{p:g}-tau{tau:g}", [gs.GSES(p=p, tau=tau)]
    if "distort" in given.arms:
        for p in given.p:
            yield f"distort-p{p:g}", [gs.Distort(p=p)]


def shards_of(bccd: Path, split: str, out: Path) -> Path:
    if not (out / split).exists():
        convert("voc", bccd, out / split, split=split)
    return out / split


def train(shards: Path, augment: Augment, size: tuple[int, int], steps: int, seed: int, checkpoint: Path) -> None:
    """Ultralytics' own trainer counts in epochs, whose length differs between the arms."""
    torch.manual_seed(seed)
    with gs.DetectionLoader(
        shards,
        batch_size=BATCH_SIZE,
        size=size,
        augment=[*augment, gs.Flip()],
        format="yolo",
        seed=seed,
        drop_last=True,
    ) as loader:
        network = DetectionModel("yolo11n.yaml", nc=len(loader.classes), verbose=False)
        network.names, network.args = dict(enumerate(loader.classes)), get_cfg()
        network.to(loader.device, memory_format=torch.channels_last)
        optimiser = torch.optim.AdamW(network.parameters(), RATE, weight_decay=5e-4, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, RATE, total_steps=steps, pct_start=0.1, anneal_strategy="linear", cycle_momentum=False
        )
        for batch in itertools.islice((batch for _ in itertools.count() for batch in loader), steps):
            losses, _ = network(batch | {"img": (batch["img"] / 255).contiguous(memory_format=torch.channels_last)})
            optimiser.zero_grad()
            losses.sum().backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 10)
            optimiser.step()
            schedule.step()
    network.criterion = None
    torch.save({"model": network.cpu(), "train_args": {"task": "detect", "imgsz": max(size)}}, checkpoint)


def main(given: argparse.Namespace) -> None:
    LOGGER.setLevel("WARNING")  # its notes would land inside the table
    training, test = (shards_of(given.bccd, split, given.out) for split in ("trainval", "test"))
    size = given.width * 3 // 4, given.width  # BCCD's own shape, so there are no bars

    def scores(arm: str, augment: Augment, seed: int) -> tuple[float, float, float]:
        run = given.out / f"{arm}-width{given.width}-steps{given.steps}-seed{seed}"
        if not (checkpoint := run.with_name(run.name + ".pt")).exists():
            train(training, augment, size, given.steps, seed, checkpoint)
        found = gs.robustness(
            checkpoint,
            test,
            out=run,
            size=size,
            distortions=gs.DISTORTIONS + gs.HELD_OUT_DISTORTIONS,
            severities=given.severities,
        )
        return found.clean["mAP"], found.mpc["mAP"], found.held_out_mean["mAP"]

    print("| Arm | Clean | mPC | Held out |\n|---|---|---|---|")
    for arm, augment in arms(given):
        columns = zip(*(scores(arm, augment, seed) for seed in given.seeds), strict=True)
        print(f"| {arm} | {' | '.join(map(mean_and_deviation, columns))} |", flush=True)


if __name__ == "__main__":
    main(parse_arguments())
