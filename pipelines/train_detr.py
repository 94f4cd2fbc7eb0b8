"""Fine-tune DETR or RT-DETR with GSES, under Hugging Face's Trainer.

    python pipelines/train_detr.py shards/train shards/val --model facebook/detr-resnet-50

Start it with torchrun, srun or mpirun for several GPUs. Run again, it carries on from its last checkpoint.
"""

import argparse
import sys
from pathlib import Path
from typing import Literal

import torch
from transformers import AutoConfig, AutoModelForObjectDetection, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import gses_stream as gs
from gses_stream.trainers.hugging_face import Trainer, label_options


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path, help="the training shards")
    parser.add_argument("val", type=Path, help="the validation shards")
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="a name on the Hub, or a folder")
    parser.add_argument("--augment", choices=("gses", "distort", "none"), default="gses", help="how to distort images")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=4, help="on each rank")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--out", type=Path, default=Path("runs/detr"))
    return parser.parse_args()


def main(given: argparse.Namespace) -> None:
    checkpoint = get_last_checkpoint(given.out) if given.out.exists() else None
    if checkpoint and (rate := torch.load(Path(checkpoint, "scheduler.pt"))["base_lrs"][0]) != given.lr:
        sys.exit(f"{checkpoint} carries on at its own rate; pass --lr {rate}, or name another folder with --out")
    is_detr = AutoConfig.from_pretrained(given.model).model_type == "detr"
    form: Literal["detr", "rt-detr"] = "detr" if is_detr else "rt-detr"
    recipe = gs.recipes.detr if is_detr else gs.recipes.rt_detr
    distorting: dict[str, list[gs.Operator]] = {"gses": [gs.GSES()], "distort": [gs.Distort()], "none": []}
    augment = [*distorting[given.augment], *recipe()]
    train = gs.DetectionLoader(given.train, batch_size=given.batch_size, augment=augment, format=form)
    val = gs.DetectionLoader(
        given.val, batch_size=given.batch_size, augment=recipe(train=False), format=form, train=False
    )
    gs.launch().join("nccl" if train.device.type == "cuda" else "gloo")
    model = AutoModelForObjectDetection.from_pretrained(
        given.model, ignore_mismatched_sizes=True, **label_options(train)
    )
    arguments = TrainingArguments(
        str(given.out),
        num_train_epochs=given.epochs,
        learning_rate=given.lr,
        weight_decay=1e-4,
        max_grad_norm=0.1,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=2,
        use_cpu=train.device.type == "cpu",
        report_to="none",
    )
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=val)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except gs.GsesError as error:
        sys.exit(f"error: {error}")
