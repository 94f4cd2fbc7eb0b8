"""The trainers' adapters, each feeding a model that does nothing, beside the bare loader."""

import functools
import logging
import os
import time
from collections.abc import Iterator
from typing import Any

import torch

import gses_stream as gs
from benchmarks.clock import Clock, endless, images_in
from benchmarks.detection import ours, warm_up, yolo
from benchmarks.inputs import Inputs
from benchmarks.report import Report

_STEPS, _WARM_UP_STEPS = 56, 6


class _Idle(torch.nn.Module):
    """Notes when each batch arrives."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.arrivals: list[tuple[float, int]] = []

    def forward(self, **batch: Any) -> dict[str, torch.Tensor]:
        self.arrivals.append((time.perf_counter(), images_in(batch)))
        return {"loss": self.weight * 0}

    def rate(self) -> float:
        (start, _), *later = self.arrivals[_WARM_UP_STEPS:]
        return sum(count for _, count in later) / (later[-1][0] - start)


def _lightning(loader: gs.DetectionLoader) -> float:
    import lightning

    from gses_stream.trainers.lightning import DataModule

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def training_step(self, batch: Any) -> Any:
            return model(images=batch[0])

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(model.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    model = _Idle()
    lightning.Trainer(max_steps=_STEPS, accelerator="cpu", barebones=True).fit(Module(), DataModule(loader))
    return model.rate()


def _hugging_face(inputs: Inputs, loader: gs.DetectionLoader) -> float:
    from transformers import TrainingArguments

    from gses_stream.trainers.hugging_face import Trainer

    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    model, arguments = _Idle(), TrainingArguments(str(inputs.work / "trainer"), max_steps=_STEPS, **quiet)
    Trainer(model, arguments, train_dataset=loader).train()
    return model.rate()


def _ultralytics(inputs: Inputs) -> Any:
    """Its trainer cannot run without a real model, so this is the loader that the trainer gets."""
    os.environ |= {"YOLO_CONFIG_DIR": str(inputs.work), "YOLO_VERBOSE": "false"}
    from ultralytics import YOLO

    from gses_stream.trainers.ultralytics import trainer_for

    kind = trainer_for(YOLO("yolo11n.yaml"), inputs.shards(), inputs.shards(), augment=[gs.GSES()])
    settings = {"model": "yolo11n.yaml", "device": "cpu", "project": str(inputs.work / "yolo"), "exist_ok": True}
    return kind(overrides=settings).get_dataloader("", 16)


def _torchvision(loader: gs.DetectionLoader) -> Iterator[Any]:
    """`adapt` changes only the model's own first step, so this runs that step: normalising and stacking."""
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn

    from gses_stream.trainers.torchvision import adapt

    model = fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None, num_classes=len(loader.classes) + 1)
    transform = adapt(model, loader).transform
    return ((transform(images, targets)[0].tensors,) for images, targets in endless(loader))


def adapters(inputs: Inputs, clock: Clock) -> Report:
    lists, detr = (ours(inputs.shards(), gs.GSES(), format=form) for form in ("torchvision", "detr"))
    mosaics = yolo(inputs.shards(), gs.GSES())
    cases = {
        "Lightning's `fit`": (lambda: _lightning(lists()), lists),
        "Hugging Face's `train`": (lambda: _hugging_face(inputs, detr()), detr),
        "The loader of Ultralytics' trainer": (lambda: clock.rate(lambda: _ultralytics(inputs)), mosaics),
        "torchvision's `model.transform`, adapted": (lambda: clock.rate(lambda: _torchvision(lists())), lists),
    }
    report, rows, threads = Report(), [], torch.get_num_threads()
    warm_up(inputs)
    for case, (adapted, bare) in cases.items():
        rates = clock.at_most(3).in_turns({"adapted": adapted, "bare": functools.partial(clock.rate, bare)})
        rows.append((case, *rates.values(), report.gap(case, rates["adapted"], None, rates["bare"])[1]))
    torch.set_num_threads(threads)  # Ultralytics changes it
    report.table(("Images/s", "Through the trainer", "The bare loader", "Ratio"), rows)
    return report
