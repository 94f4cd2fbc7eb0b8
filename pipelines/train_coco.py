"""Train a torchvision detector on COCO shards with GSES, and score it with COCO's own evaluation.

    python pipelines/train_coco.py shards/train shards/val

Start it with torchrun to train on several GPUs.
"""

import argparse
import contextlib
import io
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchvision
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.nn.parallel import DistributedDataParallel

import gses_stream as gs

WARM_UP_STEPS = 500


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path, help="the training shards")
    parser.add_argument("val", type=Path, help="the validation shards")
    parser.add_argument(
        "annotations", type=Path, nargs="?", help="a COCO file to score on; default: the shards' labels"
    )
    models = torchvision.models.list_models(torchvision.models.detection)
    box_models = [name for name in models if not name.startswith(("mask", "keypoint"))]
    parser.add_argument("--model", default="fasterrcnn_resnet50_fpn", choices=box_models, metavar="NAME")
    parser.add_argument("--from-scratch", action="store_true", help="don't download ImageNet weights for the backbone")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=4, help="on each rank")
    parser.add_argument("--lr", type=float, help="default: 0.02 for every 16 images of the global batch")
    parser.add_argument("--p", type=float, default=0.5, help="GSES's ratio; 0 turns it off")
    parser.add_argument("--tau", type=float, default=0.75)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/coco"), help="a new folder for the weights and scores")
    return parser.parse_args()


def train_epoch(
    model: torch.nn.Module,
    loader: gs.DetectionLoader,
    schedule: torch.optim.lr_scheduler.LRScheduler,
    needs_two_images: bool,
) -> float:
    model.train()
    total = torch.zeros((), device=loader.device)
    for images, targets in loader:
        if len(images) == 1 and needs_two_images:
            images, targets = images * 2, targets * 2
        loss = torch.stack(list(model(images, targets).values())).sum()
        schedule.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        schedule.optimizer.step()
        schedule.step()
        total += loss.detach()
    return total.item() / len(loader)


@torch.inference_mode()
def detect(model: torch.nn.Module, loader: gs.DetectionLoader) -> list[dict[str, Any]]:
    """Every rank's detections as COCO results."""
    model.eval()
    results = [result for images, _ in loader for result in loader.to_coco(model(images))]
    if not dist.is_initialized():
        return results
    gathered: list[Any] = [None] * loader.world_size
    dist.all_gather_object(gathered, results)
    return [result for part in gathered for result in part]


def read_ground_truth(path: Path) -> COCO:
    truth = COCO()
    truth.dataset = {"info": {}} | json.loads(path.read_bytes())
    # pycocotools takes annotation 0 for "no match", and needs fields that some exports leave out.
    for number, annotation in enumerate(truth.dataset["annotations"], start=1):
        annotation["id"] = number
        annotation["bbox"] = [float(value) for value in annotation["bbox"]]
        annotation.setdefault("iscrowd", 0)
        annotation.setdefault("area", annotation["bbox"][2] * annotation["bbox"][3])
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
    return truth


def score(truth: COCO, results: list[dict[str, Any]]) -> dict[str, float]:
    if not results:  # pycocotools cannot load an empty list
        return {"mAP": 0.0, "mAP50": 0.0}
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"mAP": float(evaluation.stats[0]), "mAP50": float(evaluation.stats[1])}


def main(arguments: argparse.Namespace) -> None:
    augment: list[gs.GSES | gs.Flip] = [gs.GSES(p=arguments.p, tau=arguments.tau), gs.Flip()]
    train = gs.DetectionLoader(arguments.train, batch_size=arguments.batch_size, augment=augment, seed=arguments.seed)
    val = gs.DetectionLoader(arguments.val, batch_size=arguments.batch_size, train=False)
    stored = val.ground_truth()
    truth = read_ground_truth(arguments.annotations) if arguments.annotations else stored
    if train.class_ids != val.class_ids:
        sys.exit(f"{arguments.train} and {arguments.val} have different categories")
    if (arguments.out / "scores.jsonl").exists():
        sys.exit(f"{arguments.out} already holds a run; name another folder with --out")
    if not stored.imgs.keys() <= truth.imgs.keys():
        sys.exit(f"{arguments.val} holds images that {arguments.annotations} does not list")
    arguments.out.mkdir(parents=True, exist_ok=True)
    on_gpu = train.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(train.device)

    torch.manual_seed(arguments.seed)
    backbone = None if arguments.from_scratch else "DEFAULT"
    detector = torchvision.models.get_model(
        arguments.model, weights_backbone=backbone, num_classes=len(train.classes) + 1
    )
    model = detector.to(train.device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if on_gpu else "gloo")
        model = DistributedDataParallel(detector)
    rate = arguments.lr or 0.02 * arguments.batch_size * train.world_size / 16
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=1e-4)
    steps = arguments.epochs * len(train)
    warm_up = min(WARM_UP_STEPS, len(train))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1) * (1 + math.cos(math.pi * step / max(steps, 1))) / 2
    )

    for epoch in range(1, arguments.epochs + 1):
        start = time.perf_counter()
        # SSDLite's batch norm needs two images, and an epoch's last batch may have one.
        loss = train_epoch(model, train, schedule, needs_two_images=arguments.model.startswith("ssdlite"))
        seconds = round(time.perf_counter() - start, 1)
        results = detect(detector, val)
        if train.rank == 0:
            torch.save(detector.state_dict(), arguments.out / "model.partial")
            (arguments.out / "model.partial").replace(arguments.out / "model.pt")
            line = json.dumps({"epoch": epoch, "loss": round(loss, 4), "seconds": seconds} | score(truth, results))
            print(line, flush=True)
            with (arguments.out / "scores.jsonl").open("a") as file:
                print(line, file=file)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (gs.GsesError, OSError, json.JSONDecodeError) as error:
        sys.exit(f"error: {error}")
