"""What is known of Ultralytics' models. That library is imported only to run one of them."""

import copy
import math
import sys
from typing import Any

import torch

from gses_stream import options
from gses_stream.errors import OptionError

_TASKS_WITH_BOXES = ("detect", "segment", "pose")
_DEFAULT_SIDE = 640
_THRESHOLDS = {"conf_thres": 0.001, "iou_thres": 0.7, "multi_label": True}  # those of its own validation


def is_wrapper(model: object) -> bool:
    """Such as `YOLO(...)`: a module whose `train` starts a training run, and whose call reads files."""
    engine = sys.modules.get("ultralytics.engine.model")
    return engine is not None and isinstance(model, engine.Model)


def is_detector(model: Any) -> bool:
    return is_wrapper(model) and type(model).__name__ == "YOLO" and model.task in _TASKS_WITH_BOXES


def check_weights(model: Any) -> None:
    if is_wrapper(model) and not isinstance(model.model, torch.nn.Module):
        raise OptionError(f"{model.model} is an exported model; load the .pt file that it was made from")


def check_wrapped(model: object) -> None:
    """The bare network has names, so it would be refused for its numbering, with advice that cannot help."""
    tasks = sys.modules.get("ultralytics.nn.tasks")
    if tasks is not None and isinstance(model, tasks.BaseModel):
        raise OptionError('pass the YOLO itself and not its .model, or else format="yolo" and predict=')


def input_size(model: Any, size: options.Size | None) -> options.Size:
    """By default the square that it was trained at."""
    stride = int(model.model.stride.max())
    if size is not None and any(side % stride for side in options.size("size", size)):
        raise OptionError(f"size must be a multiple of this model's stride, {stride}, not {size}")
    trained = int(torch.tensor(model.overrides.get("imgsz", _DEFAULT_SIDE)).max())
    return math.ceil(trained / stride) * stride if size is None else size


def _layout(device: torch.device) -> torch.memory_format:
    return torch.channels_last if device.type == "cpu" else torch.contiguous_format


def for_inference(model: Any) -> Any:
    """A copy of its network with the batch norms fused, as in its own validation, which does that for good."""
    network = copy.deepcopy(model.model).fuse(verbose=False).eval()
    return network.to(memory_format=_layout(next(network.parameters()).device))


def detect(network: Any, batch: dict[str, Any]) -> list[torch.Tensor]:
    """A YOLO's own `predict` would keep only confident boxes."""
    import torchvision  # noqa: F401  (without it, Ultralytics takes an NMS that is 20 times as slow)
    from ultralytics.utils.nms import non_max_suppression

    images, weight = batch["img"], next(network.parameters())
    scaled = images.contiguous(memory_format=_layout(weight.device)).to(weight.dtype)
    output = network(scaled if images.is_floating_point() else scaled / 255)
    shape = {"nc": len(network.names), "end2end": getattr(network, "end2end", False)}
    while isinstance(output, tuple | list):
        output = output[0]
    # With a time limit, a busy machine would lose the batch's later images.
    return [rows[:, :6] for rows in non_max_suppression(output, max_time_img=math.inf, **shape, **_THRESHOLDS)]
