"""Train a torchvision detector with GSES, under Lightning, on all of this machine's GPUs.

    python pipelines/train_lightning.py shards/train shards/val

Run again, it carries on from its last checkpoint.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
import torchvision
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import gses_stream as gs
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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path, help="the training shards")
    parser.add_argument("val", type=Path, help="the validation shards")
    parser.add_argument("--model", default="fasterrcnn_resnet50_fpn", help="a Faster R-CNN, RetinaNet or FCOS")
    parser.add_argument("--from-scratch", action="store_true", help="don't download ImageNet weights for the backbone")
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=4, help="on each rank")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--out", type=Path, default=Path("runs/lightning"))
    return parser.parse_args()


def main(given: argparse.Namespace) -> None:
    loader = partial(gs.DetectionLoader, batch_size=given.batch_size, size=given.size)
    train, val = partial(loader, given.train, augment=[gs.GSES(), gs.Flip()]), partial(loader, given.val, train=False)
    backbone = None if given.from_scratch else "DEFAULT"
    model = torchvision.models.get_model(given.model, weights_backbone=backbone, num_classes=len(train().classes) + 1)
    best = ModelCheckpoint(given.out, "best", monitor="val_mAP", mode="max", enable_version_counter=False)
    last = ModelCheckpoint(given.out, "last", enable_version_counter=False)
    trainer = lightning.Trainer(
        max_epochs=given.epochs, callbacks=[LogCocoScores(), best, last], logger=CSVLogger(given.out, name="logs")
    )
    checkpoint = given.out / "last.ckpt"
    trainer.fit(
        Detector(adapt(model, train(), val()), given.lr),
        DataModule(train, val),
        ckpt_path=checkpoint if checkpoint.exists() else None,
    )


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except gs.GsesError as error:
        sys.exit(f"error: {error}")
