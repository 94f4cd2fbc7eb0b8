"""Train a small U-Net with copy-blend, score it, and draw what it restores.

    python pipelines/train_restorer.py shards/lol shards/lol-eval
    python pipelines/train_restorer.py shards/div2k shards/set5 --scale 4

Start it with torchrun, srun or mpirun to train on several GPUs.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torchvision.utils import save_image

import gses_stream as gs
from gses_stream.evaluate.saved.runs import WEIGHTS, Restorer
from gses_stream.evaluate.saved.unet import UNet, enlarged
from gses_stream.options import parse_size

PICTURED_PAIRS = 5
PICTURE_WIDTH = 400
BLENDS: dict[str, list[gs.CopyBlend | gs.Cutout]] = {
    "copy-blend": [gs.CopyBlend()],
    "cutblur": [gs.CutBlur()],
    "cutout": [gs.Cutout()],
    "none": [],
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path, help="the training shards")
    parser.add_argument("val", type=Path, help="the validation shards")
    parser.add_argument("--scale", type=int, help="for super-resolution from clean images; pairs have their own")
    parser.add_argument("--blend", choices=BLENDS, default="copy-blend")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch-size", type=int, default=8, help="on each rank")
    parser.add_argument("--size", type=parse_size, default=96, help="a crop's side or HEIGHTxWIDTH, in clean pixels")
    parser.add_argument("--crops", type=int, default=2, help="from each decoded pair")
    parser.add_argument("--fraction", type=float, default=1.0, help="the share of the training pairs to use")
    parser.add_argument("--channels", type=int, default=16, help="of the network's first level")
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/restorer"), help="a new folder for the results")
    return parser.parse_args()


def train(model: nn.Module, loader: gs.RestorationLoader, steps: int, rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    batches = (batch for _ in itertools.count() for batch in loader)
    for step, (degraded, clean) in enumerate(itertools.islice(batches, steps), start=1):
        loss = functional.l1_loss(model(degraded), clean)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if loader.rank == 0 and (step == 1 or step % 100 == 0):
            print(f"step {step} of {steps}: L1 loss {loss.item():.4f}", flush=True)


def degrading(shards: Path, scale: int | None) -> list[gs.Downscale] | None:
    if gs.info(shards)["task"] == "pairs":
        return None
    if scale in (None, 1):
        sys.exit(f"{shards} has no pairs; for super-resolution from clean images, pass a --scale of 2 or more")
    return [gs.Downscale(scale)]


@torch.inference_mode()
def draw(model: nn.Module, loader: gs.RestorationLoader, picture: Path) -> None:
    """A row for each of the first pairs: input, result, target."""
    rows = []
    for degraded, clean in itertools.islice(loader, PICTURED_PAIRS):
        images = enlarged(degraded, loader.scale).clamp(0, 1), model(degraded).clamp(0, 1), clean
        size = max(PICTURE_WIDTH * clean.shape[2] // clean.shape[3], 1), PICTURE_WIDTH
        rows.append(torch.cat([functional.interpolate(each, size, mode="area") for each in images], 3))
    save_image(torch.cat(rows, dim=2), picture)


def summary(before: gs.Score, after: gs.Score) -> dict[str, Any]:
    sides = {"input_": before, "": after}
    scores = {side + metric.lower(): round(value, 4) for side in sides for metric, value in sides[side].items()}
    return scores | {"convention": str(after.convention)}


def main(arguments: argparse.Namespace) -> None:
    is_square = isinstance(arguments.size, int)
    loader = gs.RestorationLoader(
        arguments.train,
        batch_size=arguments.batch_size,
        size=arguments.size,
        augment=[gs.Flip(), gs.QuarterTurn() if is_square else gs.VerticalFlip(), *BLENDS[arguments.blend]],
        degrade=degrading(arguments.train, arguments.scale),
        crops=arguments.crops,
        fraction=arguments.fraction,
        seed=arguments.seed,
    )
    scale = loader.scale
    if arguments.scale not in (None, scale):
        sys.exit(f"{arguments.train} has the scale {scale}, not {arguments.scale}")
    degrade = degrading(arguments.val, scale)
    val = gs.RestorationLoader(arguments.val, batch_size=1, train=False, world_size=1, degrade=degrade)
    if scale != val.scale:
        sys.exit(f"{arguments.train} has the scale {scale}, and {arguments.val} has {val.scale}")
    if (arguments.out / WEIGHTS).exists():
        sys.exit(f"{arguments.out} already holds a run; name another folder with --out")
    arguments.out.mkdir(parents=True, exist_ok=True)
    on_gpu = loader.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(loader.device)

    torch.manual_seed(arguments.seed)
    network = UNet(arguments.channels, scale).to(loader.device)
    gs.launch().join("nccl" if on_gpu else "gloo")
    # Super-resolution papers score Y, and leave out a border as wide as the scale.
    described = Restorer(arguments.channels, scale, y_channel=scale > 1, crop_border=scale if scale > 1 else 0)
    scoring: dict[str, Any] = {
        "degrade": degrade,
        "y_channel": described.y_channel,
        "crop_border": described.crop_border,
    }
    before = gs.score(network, arguments.val, predict=lambda _, batch: enlarged(batch[0], scale), **scoring)
    train(DistributedDataParallel(network) if dist.is_initialized() else network, loader, arguments.steps, arguments.lr)
    if loader.rank == 0:
        described.save(arguments.out)
        torch.save(network.state_dict(), arguments.out / WEIGHTS)
    after = gs.score(network, arguments.val, **scoring)
    if dist.is_initialized():
        dist.destroy_process_group()
    if loader.rank == 0:
        draw(network, val, arguments.out / "before-after.png")
        scores = json.dumps(summary(before, after))
        (arguments.out / "scores.json").write_text(scores + "\n")
        print(scores)


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (gs.GsesError, OSError) as error:
        sys.exit(f"error: {error}")
