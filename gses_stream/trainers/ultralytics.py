"""Ultralytics' YOLO detection, segmentation and pose trainers. Ultralytics is under the AGPL."""

from collections.abc import Iterable, Sequence
from typing import Any

from gses_stream.errors import OptionError, from_extra
from gses_stream.labels.selection import Labels, checked_labels
from gses_stream.ops.advice import listed
from gses_stream.ops.operator import Operator
from gses_stream.plan.sampling import Sampling
from gses_stream.remote import Remote
from gses_stream.store.opening import Shards
from gses_stream.trainers import checks, yolo_settings
from gses_stream.trainers.yolo_feed import Feed
from gses_stream.trainers.yolo_source import Source, with_folders, write_for_checkpoints
from gses_stream.trainers.yolo_validators import Scoring, Standalone

with from_extra("ultralytics"):
    from ultralytics.models.yolo.detect import DetectionTrainer
    from ultralytics.models.yolo.pose import PoseTrainer
    from ultralytics.models.yolo.segment import SegmentationTrainer
    from ultralytics.utils import DEFAULT_CFG, RANK

__all__ = ["trainer_for", "validator_for"]


class _Trainer(DetectionTrainer):  # type: ignore[misc]
    source: Source  # on the class, since only that and the arguments reach the processes of a run on several GPUs

    def __init__(self, cfg: Any = DEFAULT_CFG, overrides: dict[str, Any] | None = None, _callbacks: Any = None) -> None:
        self.source = self.source.under(overrides or {})
        super().__init__(cfg, overrides, _callbacks)

    def get_dataset(self) -> dict[str, Any]:
        yolo_settings.check_supported(self.args)
        train, val = (self.source.open(self.args, mode, batch_size=1) for mode in ("train", "val"))
        checks.check_alike(train, val)
        data = self.source.described(train) | {"train": "in-shards", "val": "in-shards"}
        self.args.data = str(write_for_checkpoints(data, self.save_dir))
        return data | {"nc": len(train.classes), "channels": 3}

    def get_dataloader(self, dataset_path: str, batch_size: int = 16, rank: int = 0, mode: str = "train") -> Feed:
        args, settings = self.args, {"size": self.args.imgsz}
        if mode == "train":  # as in Ultralytics' own loader, a compiled model gets batches of one size
            settings = {"augment": yolo_settings.augment(args, self.source.augment), "drop_last": bool(args.compile)}
        loader = self.source.open(args, mode, batch_size=batch_size, device=self.device, **settings)
        checks.check_rank(loader, max(RANK, 0), max(self.world_size, 1))
        checks.check_every_rank_has_samples(loader)
        return Feed(loader, lambda: int(getattr(self, "epoch", 0)))  # int8 calibration reads before epoch 0

    def get_validator(self) -> Any:
        own = super().get_validator()
        return type("Shards" + type(own).__name__, (Scoring, type(own)), {})(
            own.dataloader, own.save_dir, own.args, own.callbacks
        )

    def final_eval(self) -> None:
        with with_folders(self.data) as self.validator.args.data:
            super().final_eval()


def _own_classes(model: Any, function: str) -> Any:
    """Ultralytics' trainer and validator for the model."""
    own = model.task_map[model.task] if hasattr(model, "task_map") else {}
    if own.get("trainer") not in (DetectionTrainer, SegmentationTrainer, PoseTrainer):
        found = own.get("trainer", type(model)).__name__
        raise OptionError(f"{function} takes a YOLO model for detection, segmentation or pose, not one for {found}")
    return own


def trainer_for(
    model: Any,
    train: Shards,
    val: Shards,
    *,
    augment: Operator | Iterable[Operator] = (),
    sampling: Sampling | None = None,
    labels: Labels | None = None,
    keypoint_sigmas: Sequence[float] | None = None,
    remote: Remote | None = None,
    num_threads: int | None = None,
    max_bad_samples: int = 0,
    memory_cache_gb: float = 0,
) -> type:
    """Makes an Ultralytics trainer that reads shards.

    `labels`, `remote` and `num_threads` go to both `DetectionLoader`s. `sampling`, `max_bad_samples` and
    `memory_cache_gb` go only to the training loader. `labels` may not set `source_ids`, and its `rename` may name a
    class that only the training shards or only the validation shards have.

    Args:
        model: An `ultralytics.YOLO` for detection, segmentation or pose.
        train: The training shards, in any form that a loader takes.
        val: The validation shards.
        augment: Operators that come before Ultralytics' own recipe, such as `[gs.GSES()]`. That recipe has a mosaic, a
            mixup, a flip and a box filter already, so a second one is refused.
        keypoint_sigmas: Ultralytics' `kpt_oks_sigmas`, for the loss and the scores. The default is that of the YAML
            file that the shards were made from, or else Ultralytics' own.

    Returns:
        The class to pass as `model.train(trainer=...)`, in place of `data=`.
    """
    own, labels = _own_classes(model, "trainer_for")["trainer"], checked_labels(labels)
    if labels.source_ids:
        raise OptionError("labels must be a gs.Labels(...) without source_ids, as a YOLO model learns classes from 0")
    shared = labels, remote, num_threads, keypoint_sigmas, model.overrides.get("data")
    source = Source({"train": train, "val": val}, *shared, listed(augment), max_bad_samples, sampling, memory_cache_gb)
    return type(f"Shards{own.__name__}", (_Trainer, own), {"source": source})


def validator_for(
    model: Any,
    val: Shards,
    *,
    labels: Labels | None = None,
    keypoint_sigmas: Sequence[float] | None = None,
    remote: Remote | None = None,
    num_threads: int | None = None,
) -> type:
    """Makes an Ultralytics validator that reads shards.

    `labels`, `remote` and `num_threads` go to the `DetectionLoader`.

    Args:
        model: An `ultralytics.YOLO` whose class names agree with those of the shards.
        val: The validation shards, in any form that a loader takes.
        keypoint_sigmas: As in `trainer_for`. If the shards state none, the model's come before Ultralytics' own.

    Returns:
        The class to pass as `model.val(validator=...)`, in place of `data=`.
    """
    own = _own_classes(model, "validator_for")["validator"]
    shared = checked_labels(labels), remote, num_threads, keypoint_sigmas, model.overrides.get("data")
    return type(f"Shards{own.__name__}", (Standalone, own), {"source": Source({"val": val}, *shared)})
