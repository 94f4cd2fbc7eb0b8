"""Ultralytics' validators on shards. Each class here goes before the one for the model's task."""

from typing import Any

import torch

from gses_stream.errors import from_extra
from gses_stream.evaluate import difficult
from gses_stream.trainers import checks, yolo_settings
from gses_stream.trainers.yolo_feed import Feed
from gses_stream.trainers.yolo_source import Source, with_folders

with from_extra("ultralytics"):
    from ultralytics.models.yolo.detect import DetectionValidator
    from ultralytics.utils.checks import check_imgsz


class Scoring(DetectionValidator):  # type: ignore[misc]
    """VOC's difficult objects count neither way. The loader leaves them out, and this the predictions that hit them."""

    dataloader: Any

    def update_metrics(self, preds: list[dict[str, Any]], batch: Any) -> None:
        rows = [torch.column_stack([each["bboxes"], each["conf"], each["cls"]]) for each in preds]
        keeps = difficult.counted(self.dataloader.dataset.stored, self.dataloader.loader, rows)
        counted = [
            {name: values[kept] for name, values in each.items()} for each, kept in zip(preds, keeps, strict=True)
        ]
        super().update_metrics(counted, batch)


class Standalone(Scoring):
    """For `model.val`."""

    source: Source

    def __init__(self, args: dict[str, Any], _callbacks: Any = None) -> None:
        self.source = self.source.under(args)
        super().__init__(args=args | {"rect": False}, _callbacks=_callbacks)  # `model.val` always asks for rectangles
        yolo_settings.check_supported(self.args)

    def __call__(self, model: Any) -> Any:
        data = self.source.described(self.source.open(self.args, "val", batch_size=1))
        if "kpt_shape" in data and not data["kpt_oks_sigmas"]:
            data["kpt_oks_sigmas"] = getattr(model, "kpt_oks_sigmas", None)
        with with_folders(data) as self.args.data:
            try:
                return super().__call__(model=model)
            finally:
                if self.dataloader is not None:
                    self.dataloader.close()

    def get_dataloader(self, dataset_path: str, batch_size: int) -> Feed:
        size = check_imgsz(self.args.imgsz, max(int(self.stride), 32), max_dim=1)
        return Feed(self.source.open(self.args, "val", batch_size=batch_size, size=size, device=self.device), lambda: 0)

    def init_metrics(self, model: Any) -> None:
        checks.check_classes(model, self.dataloader.loader, len(model.names), "nc", "train it with trainer_for")
        super().init_metrics(model)
