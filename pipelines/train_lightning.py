"""Train a torchvision detector with GSES, under Lightning, on all of this machine's GPUs.

    python pipelines/train_lightning.py shards/train shards/val

Under torchrun, srun or mpirun it takes one for each process. Run again, it carries on from its last checkpoint.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

import gses_stream as gs
from gses_stream.evaluate.saved import runs
from gses_stream.options import parse_size
from gses_stream.trainers.lightning import DataModule, LogCocoScores
from gses_stream.trainers.torchvision import adapt


class Detector(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, model: torch.nn.Module, rate: float) -> None:
        super().__init__()
        self.model, self.rate = model, rate

    def training_step(self, batch: Any) -> torch.Tensor:
        loss = torch.stack(list(self.model(*batch).values())).sum()
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Any) -> Any:
        return self.model(batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.rate)

    def on_train_start(self) -> None:
        self.optimizers().param_groups[0]["lr"] = self.rate  # a checkpoint brings its own


def launched_devices(on_gpu: bool) -> dict[str, Any]:
    """The trainer's options for processes that a launcher has started. Without one, Lightning starts its own."""
    if (job := gs.launch()).world_size == 1:
        return {}
    job.join("nccl" if on_gpu else "gloo")
    nodes = job.world_size // job.local_size
    return {"devices": job.local_size, "num_nodes": nodes, "plugins": [TorchElasticEnvironment()]}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path, help="the training shards")
    parser.add_argument("val", type=Path, help="the validation shards")
    parser.add_argument("--model", default="fasterrcnn_resnet50_fpn", help="a Faster R-CNN, RetinaNet or FCOS")
    parser.add_argument("--from-scratch", action="store_true", help="don't download ImageNet weights for the backbone")
    parser.add_argument("--size", type=parse_size, default=640, help="a side, or HEIGHTxWIDTH")
    parser.add_argument("--augment", choices=("gses", "distort", "none"), default="gses", help="how to distort images")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=4, help="on each rank")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--out", type=Path, default=Path("runs/lightning"))
    return parser.parse_args()


def main(given: argparse.Namespace) -> None:
    loader = partial(gs.DetectionLoader, batch_size=given.batch_size, size=given.size)
    distorting: dict[str, list[gs.Operator]] = {"gses": [gs.GSES()], "distort": [gs.Distort()], "none": []}
    train, val = loader(given.train, augment=[*distorting[given.augment], gs.Flip()]), loader(given.val, train=False)
    described = runs.Detector(given.model, train.classes, given.from_scratch, size=given.size)
    model = described.build(len(train.classes))
    if model.transform.fixed_size:
        sys.exit(f"{given.model} resizes every image to one size, which would undo --size; use train_coco.py for it")
    best = ModelCheckpoint(given.out, "best", monitor="val_mAP", mode="max", enable_version_counter=False)
    last = ModelCheckpoint(given.out, "last", enable_version_counter=False)
    trainer = lightning.Trainer(
        max_epochs=given.epochs,
        callbacks=[LogCocoScores(), best, last],
        logger=CSVLogger(given.out, name="logs"),
        **launched_devices(train.device.type == "cuda"),
    )
    checkpoint = given.out / "last.ckpt"
    trainer.fit(
        Detector(adapt(model, train, val), given.lr),
        DataModule(train, val),
        ckpt_path=checkpoint if checkpoint.exists() else None,
    )
    if trainer.is_global_zero:  # in the form that `gses-stream robustness` loads
        torch.save(model.state_dict(), given.out / runs.WEIGHTS)
        described.save(given.out)


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except gs.GsesError as error:
        sys.exit(f"error: {error}")
