"""Train a torchvision detector on COCO shards with GSES, and score it with COCO's own evaluation.

    python pipelines/train_coco.py shards/train shards/val

It learns boxes, and masks or keypoints if the model has them.
For several GPUs, start it with `torchrun --nproc-per-node N --`, srun or mpirun.
"""

import argparse
import contextlib
import functools
import io
import itertools
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchvision
from pycocotools.coco import COCO
from torch.nn.parallel import DistributedDataParallel

import gses_stream as gs
from gses_stream.evaluate.saved.runs import WEIGHTS, Detector
from gses_stream.labels.truth import completed
from gses_stream.trainers.scores import CocoScores
from gses_stream.trainers.torchvision import adapt, evaluate

EPOCHS = 12
WARM_UP_STEPS = 500


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path, help="the training shards")
    parser.add_argument("val", type=Path, help="the validation shards")
    parser.add_argument(
        "annotations", type=Path, nargs="?", help="a COCO file to score on; default: the shards' labels"
    )
    models = torchvision.models.list_models(torchvision.models.detection)
    parser.add_argument("--model", default="fasterrcnn_resnet50_fpn", choices=models, metavar="NAME")
    parser.add_argument("--from-scratch", action="store_true", help="don't download ImageNet weights for the backbone")
    parser.add_argument("--policy", choices=("hflip", "multiscale", "lsj", "ssd", "ssdlite"), help="default: flips")
    parser.add_argument("--sigmas", type=float, nargs="+", help="one for each keypoint; default: the shards' or COCO's")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=int, help=f"default: {EPOCHS}; --augment makes an epoch longer")
    length.add_argument("--steps", type=int, help="an exact total, for comparing one --augment with another")
    parser.add_argument("--batch-size", type=int, default=4, help="on each rank")
    parser.add_argument("--lr", type=float, help="default: 0.02 for every 16 images of the global batch")
    parser.add_argument("--augment", choices=("gses", "distort", "none"), default="gses", help="how to distort images")
    parser.add_argument("--p", type=float, help="distorted samples as a share of the images (default: 0.5)")
    parser.add_argument("--tau", type=float, help="the share of the pixels that GSES replaces (default: 0.75)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/coco"), help="a new folder for the weights and scores")
    parser.add_argument("--resume", action="store_true", help="carry on from the checkpoint in --out, if it has one")
    parser.add_argument("--save-every", type=int, default=1000, metavar="STEPS", help="0: only after each epoch")
    given = parser.parse_args()
    if given.sigmas and not given.model.startswith("keypoint"):
        parser.error("--sigmas is for Keypoint R-CNN")
    if given.policy == "multiscale" and given.model.startswith("ssd"):
        parser.error("SSD resizes every image to one size, which would undo --policy multiscale")
    if any(each is not None and each < 1 for each in (given.epochs, given.steps)) or given.save_every < 0:
        parser.error("--epochs and --steps must be at least 1, and --save-every at least 0")
    if (given.tau is not None and given.augment != "gses") or (given.p is not None and given.augment == "none"):
        parser.error("--tau is for --augment gses, and --p for gses or distort")
    return given


def distorting(arguments: argparse.Namespace) -> list[gs.Operator]:
    given = {name: value for name in ("p", "tau") if (value := vars(arguments)[name]) is not None}
    return [] if arguments.augment == "none" else [{"gses": gs.GSES, "distort": gs.Distort}[arguments.augment](**given)]


def schedule(loader: gs.DetectionLoader, arguments: argparse.Namespace) -> tuple[int, int]:
    """The steps of the warm-up, and of the whole run. With --steps, neither depends on an epoch's length."""
    if arguments.steps:
        return min(WARM_UP_STEPS, math.ceil(arguments.steps / EPOCHS)), arguments.steps
    return min(WARM_UP_STEPS, len(loader)), (arguments.epochs or EPOCHS) * len(loader)


def steps_done(loader: gs.DetectionLoader) -> int:
    """From the loader's position, so that it holds after a resume with another batch size."""
    return loader.epoch * len(loader) + int(loader.state_dict()["delivered"]) // (loader.batch_size * loader.world_size)


def train_epoch(
    model: torch.nn.Module,
    loader: gs.DetectionLoader,
    batches: Iterator[Any],
    optimizer: torch.optim.Optimizer,
    arguments: argparse.Namespace,
    save_checkpoint: Callable[[], None],
) -> float:
    """The mean loss of the steps that were left in the epoch, or in the run if that ends first."""
    peak_rate = 0.02 * loader.batch_size * loader.world_size / 16 if arguments.lr is None else arguments.lr
    warm_up, steps = schedule(loader, arguments)
    epoch, first = loader.epoch, steps_done(loader)
    model.train()
    total = torch.zeros((), device=loader.device)
    for step, (images, targets) in enumerate(itertools.islice(batches, steps - first), first):
        # SSDLite's batch norm needs two images, and an epoch's last batch may have one.
        if len(images) == 1 and arguments.model.startswith("ssdlite"):
            images, targets = images * 2, targets * 2
        share = min((step + 1) / warm_up, 1) * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.param_groups[0]["lr"] = peak_rate * share
        loss = torch.stack(list(model(images, targets).values())).sum()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()
        total += loss.detach()
        # An epoch's last step is saved only once it has been scored.
        is_last = loader.epoch != epoch or step + 1 == steps
        if arguments.save_every and (step + 1) % arguments.save_every == 0 and not is_last:
            save_checkpoint()
    return total.item() / (step + 1 - first)


def save(state: dict[str, Any], path: Path) -> None:
    torch.save(state, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)


def read_ground_truth(path: Path) -> COCO:
    truth = COCO()
    truth.dataset = {"info": {}} | json.loads(path.read_bytes())
    images = {image["id"]: image for image in truth.dataset["images"]}
    # pycocotools needs distinct ids, and fields that some exports leave out.
    for number, annotation in enumerate(truth.dataset["annotations"], start=1):
        fields = {"iscrowd": 0, "num_keypoints": 0} | annotation | {"id": number}
        annotation |= completed(fields, images.get(annotation["image_id"], {}), 0, states_areas=True)
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
    return truth


def main(arguments: argparse.Namespace) -> None:
    masks, keypoints = arguments.model.startswith("mask"), arguments.model.startswith("keypoint")
    loader = functools.partial(gs.DetectionLoader, batch_size=arguments.batch_size, masks=masks, keypoints=keypoints)
    recipe = gs.recipes.torchvision(arguments.policy) if arguments.policy else [gs.Flip()]
    train = loader(arguments.train, augment=[*distorting(arguments), *recipe], seed=arguments.seed)
    val = loader(arguments.val, train=False)
    stored = val.ground_truth()
    truth = read_ground_truth(arguments.annotations) if arguments.annotations else stored
    checkpoint, log = arguments.out / "checkpoint.pt", arguments.out / "scores.jsonl"
    resumes = arguments.resume and checkpoint.exists()
    if train.class_ids != val.class_ids:
        sys.exit(f"{arguments.train} and {arguments.val} have different categories")
    if not resumes and (log.exists() or checkpoint.exists()):
        hint = ", or pass --resume" if checkpoint.exists() else ""
        sys.exit(f"{arguments.out} already holds a run; name another folder with --out{hint}")
    if not stored.imgs.keys() <= truth.imgs.keys():
        sys.exit(f"{arguments.val} holds images that {arguments.annotations} does not list")
    arguments.out.mkdir(parents=True, exist_ok=True)
    on_gpu = train.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(train.device)
    gs.launch().join("nccl" if on_gpu else "gloo")

    torch.manual_seed(arguments.seed)
    points = len(CocoScores(val, keypoint_sigmas=arguments.sigmas).keypoint_sigmas) if keypoints else None
    described = Detector(arguments.model, train.classes, arguments.from_scratch, points)
    detector = adapt(described.build(len(train.classes)), train, val)
    model = detector.to(train.device)
    if dist.is_initialized():
        model = DistributedDataParallel(detector)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=1e-4)
    parts: dict[str, Any] = {"model": detector, "optimizer": optimizer, "loader": train}
    if resumes:
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)
    if train.rank == 0:
        described.save(arguments.out)

    def save_checkpoint() -> None:
        if train.rank == 0:
            save({name: part.state_dict() for name, part in parts.items()}, checkpoint)

    while steps_done(train) < schedule(train, arguments)[1]:
        epoch, start = train.epoch + 1, time.perf_counter()
        batches = iter(train)  # held until the checkpoint, since a pass that is dropped after one batch is undone
        loss = train_epoch(model, train, batches, optimizer, arguments, save_checkpoint)
        seconds = round(time.perf_counter() - start, 1)
        scores = evaluate(model, val, keypoint_sigmas=arguments.sigmas, truth=truth)
        if train.rank == 0:
            save(detector.state_dict(), arguments.out / WEIGHTS)
            shares = {name: value / 100 for name, value in scores.items()}
            progress = {"epoch": epoch, "steps": steps_done(train), "loss": round(loss, 4), "seconds": seconds}
            line = json.dumps(progress | shares)
            print(line, flush=True)
            with log.open("a") as file:
                print(line, file=file)
        save_checkpoint()


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (gs.GsesError, OSError, json.JSONDecodeError) as error:
        sys.exit(f"error: {error}")
    if dist.is_initialized():
        dist.destroy_process_group()
