"""Train one of torchvision's detectors with GSES: boxes, masks or keypoints.

    python pipelines/train_torchvision.py shards/train shards/val --model maskrcnn_resnet50_fpn --policy lsj

Start it with torchrun to train on several GPUs. Run again, it carries on from its last checkpoint.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torchvision
from torch.nn.parallel import DistributedDataParallel

import gses_stream as gs
from gses_stream.trainers.torchvision import adapt, evaluate

WARM_UP_STEPS = 500


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path, help="the training shards")
    parser.add_argument("val", type=Path, help="the validation shards")
    parser.add_argument("--model", default="fasterrcnn_resnet50_fpn", help="an R-CNN, RetinaNet or FCOS")
    parser.add_argument("--from-scratch", action="store_true", help="don't download ImageNet weights for the backbone")
    parser.add_argument("--policy", default="hflip", choices=("hflip", "multiscale", "lsj"))
    parser.add_argument("--sigmas", type=float, nargs="+", help="one for each keypoint; default: COCO's 17")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=2, help="on each rank")
    parser.add_argument("--save-every", type=int, default=1000, metavar="STEPS")
    parser.add_argument("--out", type=Path, default=Path("runs/torchvision"))
    return parser.parse_args()


def main(given: argparse.Namespace) -> None:
    masks, keypoints = given.model.startswith("mask"), given.model.startswith("keypoint")
    recipe = gs.recipes.torchvision(given.policy)
    train = gs.DetectionLoader(
        given.train, batch_size=given.batch_size, augment=[gs.GSES(), *recipe], masks=masks, keypoints=keypoints
    )
    val = gs.DetectionLoader(given.val, batch_size=given.batch_size, train=False, masks=masks, keypoints=keypoints)
    heads = {"num_classes": len(train.classes) + 1} | ({"num_keypoints": len(given.sigmas)} if given.sigmas else {})
    torch.manual_seed(0)
    backbone = None if given.from_scratch else "DEFAULT"
    detector = adapt(torchvision.models.get_model(given.model, weights_backbone=backbone, **heads), train, val)
    model = detector.to(train.device).train()
    if on_gpu := train.device.type == "cuda":
        torch.cuda.set_device(train.device)
    if train.world_size > 1:
        if not dist.is_initialized():
            dist.init_process_group("nccl" if on_gpu else "gloo")
        model = DistributedDataParallel(detector)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=1e-4)
    peak_rate = 0.02 * given.batch_size * train.world_size / 16

    parts: dict[str, torch.nn.Module | torch.optim.Optimizer | gs.DetectionLoader]
    parts, path = {"model": detector, "optimizer": optimizer, "loader": train}, given.out / "checkpoint.pt"
    if path.exists():
        for name, state in torch.load(path, map_location="cpu").items():
            parts[name].load_state_dict(state)

    def save() -> None:
        if train.rank == 0:
            given.out.mkdir(parents=True, exist_ok=True)
            torch.save({name: part.state_dict() for name, part in parts.items()}, path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)

    for epoch in range(train.epoch, given.epochs):
        for step, (images, targets) in enumerate(train, start=1):
            done = train.epoch + train.state_dict()["delivered"] / train.samples_per_epoch  # in epochs
            warmth = min(done * len(train) / WARM_UP_STEPS, 1)
            optimizer.param_groups[0]["lr"] = peak_rate * warmth * (1 + math.cos(math.pi * done / given.epochs)) / 2
            optimizer.zero_grad()
            torch.stack(list(model(images, targets).values())).sum().backward()
            optimizer.step()
            if step % given.save_every == 0 and train.epoch == epoch:
                save()
        scores = evaluate(model, val, keypoint_sigmas=given.sigmas)
        if train.rank == 0:
            print(json.dumps({"epoch": epoch + 1} | scores), flush=True)
        save()


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except gs.GsesError as error:
        sys.exit(f"error: {error}")
    if dist.is_initialized():
        dist.destroy_process_group()
