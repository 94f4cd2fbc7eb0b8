"""The forms in which trainers take a detection batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gses_stream.augment.geometry import Placement
from gses_stream.loaders.job import Sample
from gses_stream.loaders.memory import send


class Objects(NamedTuple):
    """The objects of a whole batch, in the order of their samples."""

    boxes: NDArray[np.float32]  # xyxy, in the canvas's pixels
    labels: NDArray[np.int64]  # from 0
    areas: NDArray[np.float32]
    owners: NDArray[np.intp]


class Format(NamedTuple):
    dtype: type
    stacked: bool
    # `pixels` is flat, and holds each sample's CHW canvas in turn.
    collate: Callable[[torch.Tensor, Objects, list[Placement], list[Sample]], Any]


def _torchvision(
    pixels: torch.Tensor, objects: Objects, placements: list[Placement], samples: list[Sample]
) -> tuple[list[torch.Tensor], list[dict[str, Any]]]:
    shapes = [(3, placement.canvas_height, placement.canvas_width) for placement in placements]
    canvases = pixels.split_with_sizes([3 * height * width for _, height, width in shapes])
    counts = np.bincount(objects.owners, minlength=len(samples)).tolist()
    columns = objects.boxes, objects.labels + 1, objects.areas, np.zeros_like(objects.labels)
    split = (send(column, pixels.device).split_with_sizes(counts) for column in columns)
    targets = [
        {"boxes": boxes, "labels": labels, "image_id": sample.image_id, "area": areas, "iscrowd": crowds}
        for sample, boxes, labels, areas, crowds in zip(samples, *split, strict=True)
    ]
    return [canvas.view(shape) for canvas, shape in zip(canvases, shapes, strict=True)], targets


def _yolo(pixels: torch.Tensor, objects: Objects, placements: list[Placement], samples: list[Sample]) -> dict[str, Any]:
    height, width = placements[0].canvas_height, placements[0].canvas_width
    corners = objects.boxes / np.array([width, height, width, height])
    centred = np.concatenate([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], axis=1)
    columns = {"cls": objects.labels[:, None], "bboxes": centred, "batch_idx": objects.owners}
    return {
        "img": pixels.view(len(samples), 3, height, width),
        **{name: send(column.astype(np.float32), pixels.device) for name, column in columns.items()},
        "im_file": [sample.source for sample in samples],
        "ori_shape": [(each.source_height, each.source_width) for each in placements],
        "resized_shape": [(height, width)] * len(samples),
        "ratio_pad": [
            ((each.height / each.source_height, each.width / each.source_width), (each.left, each.top))
            for each in placements
        ],
    }


FORMATS = {"torchvision": Format(np.float32, False, _torchvision), "yolo": Format(np.uint8, True, _yolo)}
