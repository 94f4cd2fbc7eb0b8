"""Ultralytics' YOLO detection, segmentation and pose trainers. Ultralytics is under the AGPL."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import yaml

from gses_stream.errors import OptionError
from gses_stream.labels.keypoints import find_poses
from gses_stream.labels.selection import Labels
from gses_stream.loaders.detection import DetectionLoader
from gses_stream.ops.operator import Operator
from gses_stream.remote import Remote
from gses_stream.store.opening import Shards, open_shards
from gses_stream.trainers import checks, yolo_settings
from gses_stream.trainers.extras import from_extra
from gses_stream.trainers.yolo_feed import Feed

with from_extra("ultralytics"):
    from ultralytics.models.yolo.detect import DetectionTrainer
    from ultralytics.models.yolo.pose import PoseTrainer
    from ultralytics.models.yolo.segment import SegmentationTrainer
    from ultralytics.utils import RANK

__all__ = ["trainer_for"]


class _Source(NamedTuple):
    shards: dict[str, Shards]  # by Ultralytics' mode
    augment: tuple[Operator, ...]
    labels: Labels
    remote: Remote | None
    num_threads: int | None
    max_bad_samples: int


class _FromShards(DetectionTrainer):  # type: ignore[misc]
    source: _Source  # on the class, since only that and the arguments reach the processes of a run on several GPUs

    def _open(self, mode: str, **options: Any) -> DetectionLoader:
        source, args = self.source, self.args
        return DetectionLoader(
            source.shards[mode],
            train=mode == "train",
            seed=args.seed,
            format="yolo",
            masks=args.task == "segment",
            keypoints=args.task == "pose",
            labels=dataclasses.replace(source.labels, mask_ratio=args.mask_ratio, overlap_masks=args.overlap_mask),
            remote=source.remote,
            num_threads=source.num_threads,
            max_bad_samples=source.max_bad_samples if mode == "train" else 0,  # a stand-in would be scored twice
            **options,
        )

    def get_dataset(self) -> dict[str, Any]:
        yolo_settings.check_supported(self.args)
        train, val = (self._open(mode, batch_size=1, device="cpu") for mode in ("train", "val"))
        checks.check_same_classes(train, val)
        # The last validation wants a YAML whose folders exist, though it reads nothing from them.
        data = {"train": self.wdir.name, "val": self.wdir.name, "names": dict(enumerate(map(str, train.classes)))}
        if train.keypoints:
            stored = open_shards(self.source.shards["train"], self.source.remote)
            data["kpt_shape"] = [find_poses(stored, train.categories, False, None).most, 3]
        path = self.save_dir.resolve() / "shards.yaml"
        if RANK <= 0:
            path.write_text(yaml.safe_dump(data))
        self.args.data = str(path)
        return data | {"nc": len(train.classes), "channels": 3}

    def get_dataloader(self, dataset_path: str, batch_size: int = 16, rank: int = 0, mode: str = "train") -> Feed:
        loader = self._open(
            mode,
            batch_size=batch_size,
            size=None if mode == "train" else self.args.imgsz,
            augment=[*self.source.augment, *yolo_settings.recipe(self.args)] if mode == "train" else (),
            device=self.device if self.device.type == "cuda" else "cpu",
        )
        checks.check_rank(loader, max(RANK, 0), max(self.world_size, 1))
        checks.check_every_rank_has_samples(loader)
        stored = open_shards(self.source.shards[mode], self.source.remote)
        return Feed(loader, stored, lambda: int(getattr(self, "epoch", 0)))  # int8 calibration reads before epoch 0


def trainer_for(
    model: Any,
    train: Shards,
    val: Shards,
    *,
    augment: Operator | Iterable[Operator] = (),
    labels: Labels | None = None,
    remote: Remote | None = None,
    num_threads: int | None = None,
    max_bad_samples: int = 0,
) -> type:
    """The class to pass as `model.train(trainer=...)`, which then needs no `data=`.

    Args:
        model: An `ultralytics.YOLO`.
        augment: Such as `[gs.GSES()]`. It comes before the mosaic, warp, jitter and flips that Ultralytics'
            own arguments set.

    The others are `DetectionLoader`'s.
    """
    own = model.task_map[model.task]["trainer"] if hasattr(model, "task_map") else None
    if own not in (DetectionTrainer, SegmentationTrainer, PoseTrainer):
        found = getattr(own, "__name__", type(model).__name__)
        raise OptionError(f"trainer_for takes a YOLO model for detection, segmentation or pose, not one for {found}")
    labels = Labels() if labels is None else labels
    if not isinstance(labels, Labels) or labels.source_ids:
        raise OptionError(f"labels must be a gs.Labels(...) without source_ids, as YOLO counts from 0, not {labels!r}")
    operators = tuple(augment) if isinstance(augment, Iterable) else (augment,)
    source = _Source({"train": train, "val": val}, operators, labels, remote, num_threads, max_bad_samples)
    return type(f"Shards{own.__name__}", (_FromShards, own), {"source": source})
