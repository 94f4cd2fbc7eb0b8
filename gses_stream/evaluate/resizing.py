"""Moves a detector's own resize into the loader. In the model, it would average a large photo's distortions away."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from gses_stream.ops.distorting import Mutator
from gses_stream.ops.operator import Operator
from gses_stream.ops.scaling import Resize


def operators(options: Mapping[str, Any]) -> list[Operator]:
    augment = options.get("augment") or ()
    return list(augment) if isinstance(augment, Iterable) else [augment]


def leaves_size_open(options: Mapping[str, Any]) -> bool:
    """Whether a loader's options at most distort the images. An empty `augment` asks for the stored size."""
    given = operators(options)
    return options.get("augment") is None or (bool(given) and all(isinstance(each, Mutator) for each in given))


def torchvisions(model: torch.nn.Module) -> list[Resize]:
    """What one of torchvision's detectors does to its input in evaluation. It is empty for other models."""
    own: Any = getattr(model, "transform", None)
    transforms = sys.modules.get("torchvision.models.detection.transform")  # torchvision is slow to import
    is_torchvisions = transforms and isinstance(own, transforms.GeneralizedRCNNTransform)
    if not (is_torchvisions and getattr(own, "resizes_in_evaluation", True)):  # `adapt` may have turned that off
        return []
    if own.fixed_size:
        return [Resize(exact=own.fixed_size[::-1], antialias=False)]
    return [Resize(shorter=own.min_size[-1], longer=own.max_size, antialias=False)]
