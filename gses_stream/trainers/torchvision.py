"""torchvision's detectors: Faster, Mask and Keypoint R-CNN, RetinaNet, FCOS and SSD."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from pycocotools.coco import COCO

from gses_stream.errors import OptionError, from_extra
from gses_stream.evaluate import models
from gses_stream.loaders.detection import DetectionLoader
from gses_stream.ops.mixing import Mosaic
from gses_stream.ops.scaling import Affine, MultiScale, Resize, ScaleJitter
from gses_stream.trainers import checks
from gses_stream.trainers.scores import CocoScores, validate

with from_extra("cpu"):
    from torchvision.models.detection.transform import GeneralizedRCNNTransform

__all__ = ["adapt", "evaluate"]

_Model = TypeVar("_Model", bound=torch.nn.Module)
_ANEW = "leave out source_ids=True, and make the model with num_classes=len(loader.classes) + 1"
_UNCHANGED = (0, 0, 0), (1, 1, 1)  # as a mean and a deviation


class _Transform(GeneralizedRCNNTransform):  # type: ignore[misc]
    """torchvision's own switch for this is private, and holds in training only."""

    def __init__(self, own: Any, resizes_in_training: bool, resizes_in_evaluation: bool, keypoints: int | None) -> None:
        super().__init__(own.min_size, own.max_size, own.image_mean, own.image_std, own.size_divisible)
        self.resizes_in_training, self.resizes_in_evaluation = resizes_in_training, resizes_in_evaluation
        self.keypoints = keypoints
        self.train(own.training)

    def resize(self, image: torch.Tensor, target: Any = None) -> Any:
        # torchvision's loss takes fewer keypoints than the model has, and pairs them with the wrong outputs.
        if (
            self.keypoints
            and target
            and "keypoints" in target
            and (count := target["keypoints"].shape[1]) != self.keypoints
        ):
            raise OptionError(
                f"the labels have {count} keypoints, so the model needs num_keypoints={count}, not {self.keypoints}"
            )
        resizes = self.resizes_in_training if self.training else self.resizes_in_evaluation
        return super().resize(image, target) if resizes else (image, target)


def _leaves_scale_open(loader: DetectionLoader) -> bool:
    scaling = Resize | MultiScale | ScaleJitter | Affine | Mosaic
    return not (loader.size or any(isinstance(part, scaling) for each in loader.augment for part in each.parts()))


def _check_fit(model: torch.nn.Module, loader: DetectionLoader, *, train: bool) -> None:
    checks.check_role(loader, train=train)
    checks.check_format(loader, "torchvision")
    count = models.foreground_class_count(model := models.unwrapped(model))
    checks.check_classes(model, loader, None if count is None else count + 1, "num_classes", _ANEW)
    own: Any = getattr(model, "transform", None)
    normalises = (
        isinstance(own, GeneralizedRCNNTransform) and (tuple(own.image_mean), tuple(own.image_std)) != _UNCHANGED
    )
    if normalises and checks.value_range(loader)[1:] != _UNCHANGED:
        raise OptionError("this model normalises its images itself, so leave normalize, mean and std out of output=")


def adapt(model: _Model, train: DetectionLoader, val: DetectionLoader | None = None) -> _Model:
    """Checks that a detector fits its loaders, and stops it from resizing images whose scale a loader has set.

    The model is changed in place, so call this before you wrap the model. Its state dict stays that of a plain model.

    Args:
        model: One of torchvision's detectors.
        train: The training loader, in the "torchvision" format.
        val: The validation loader. Without it, the model still resizes its input in evaluation.

    Returns:
        The same model.
    """
    transform: Any = getattr(model, "transform", None)
    if not isinstance(transform, GeneralizedRCNNTransform):
        raise OptionError(f"adapt takes one of torchvision's detectors, unwrapped, not a {type(model).__name__}")
    _check_fit(model, train, train=True)
    heads = getattr(model, "roi_heads", None)
    for head, option in (("mask_predictor", "masks"), ("keypoint_predictor", "keypoints")):
        if getattr(heads, head, None) is not None and not getattr(train, option):
            raise OptionError(f"this model learns {option}, so the training loader needs {option}=True")
    if val is not None:
        _check_fit(model, val, train=False)
        checks.check_alike(train, val)
    if transform.fixed_size is None:  # SSD's heads fit one size only
        keypoints = getattr(getattr(heads, "keypoint_predictor", None), "out_channels", None)
        model.transform = _Transform(
            transform, _leaves_scale_open(train), val is None or _leaves_scale_open(val), keypoints
        )
    return model


def evaluate(
    model: torch.nn.Module,
    loader: DetectionLoader,
    *,
    keypoint_sigmas: Sequence[float] | None = None,
    truth: COCO | None = None,
) -> dict[str, float]:
    """Scores a detector over the validation images of all ranks. Call it on every rank.

    `keypoint_sigmas` and `truth` are described under `CocoScores`.

    Args:
        model: The detector, or its `DistributedDataParallel` wrapper.
        loader: A loader with `train=False`, in the "torchvision" format.

    Returns:
        The scores of `CocoScores.compute`, on every rank.
    """
    _check_fit(model, loader, train=False)
    scores = CocoScores(loader, keypoint_sigmas=keypoint_sigmas, truth=truth)
    return validate(model, loader, lambda detector, batch: detector(batch[0]), scores)
