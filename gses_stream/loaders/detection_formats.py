"""The forms in which trainers take a detection batch."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gses_stream import options
from gses_stream.augment.output import Writer
from gses_stream.augment.regions import Colour
from gses_stream.augment.scene import GREY
from gses_stream.loaders import memory
from gses_stream.loaders.detection_objects import Objects
from gses_stream.loaders.detection_samples import DetectionSample, Size
from gses_stream.loaders.memory import send

_YOLO_STRIDE = 32


class Batch(NamedTuple):
    """What a `format` function is given. Each list has one item for each sample, on the loader's device."""

    images: list[torch.Tensor]  # [3, H, W], RGB
    boxes: list[torch.Tensor]  # float32 [N, 4], xyxy in the image's pixels
    labels: list[torch.Tensor]  # int64 [N]
    areas: list[torch.Tensor]  # float32 [N]
    crowds: list[torch.Tensor]  # int64 [N], 1 for a crowd region
    masks: list[torch.Tensor] | None  # uint8 [N, H, W]
    keypoints: list[torch.Tensor] | None  # float32 [N, K, 3]: x, y and visibility
    samples: list[DetectionSample]


class Rendered(NamedTuple):
    pixels: torch.Tensor  # flat: each sample's canvas in turn
    canvases: list[Size]
    writer: Writer
    objects: Objects
    masks: list[Any] | None  # for each sample: a tensor, or with `Format.small_masks` what `yolo_masks` made
    samples: list[DetectionSample]
    spares: memory.Spares

    def stacked(self) -> torch.Tensor:
        return memory.as_images(self.pixels, (len(self.samples), 3, *self.canvases[0]), self.writer)

    def split(self, column: NDArray[Any]) -> list[torch.Tensor]:
        counts = np.bincount(self.objects.owners, minlength=len(self.samples)).tolist()
        return list(send(column, self.pixels.device).split_with_sizes(counts))

    def as_batch(self) -> Batch:
        if len(set(self.canvases)) == 1:  # one call, where each view would cost microseconds
            images = list(self.stacked().unbind())
        else:
            parts = self.pixels.split_with_sizes([3 * height * width for height, width in self.canvases])
            pairs = zip(parts, self.canvases, strict=True)
            images = [memory.as_images(part, (3, *canvas), self.writer) for part, canvas in pairs]
        boxes, labels, areas, crowds = [self.split(getattr(self.objects, name)) for name in Batch._fields[1:5]]
        keypoints = None if self.objects.keypoints is None else self.split(self.objects.keypoints)
        return Batch(images, boxes, labels, areas, crowds, self.masks, keypoints, self.samples)


class Format(NamedTuple):
    collate: Callable[[Rendered], Any]
    first_label: int = 0
    dtype: str = "float32"
    normalize: bool = False
    stride: int | None = None  # images are padded to one size, a multiple of this; None leaves them a list
    blank: Colour | None = None  # that padding's colour; None is 0 after normalising
    small_masks: bool = False


def _add_shapes(batch: Batch, targets: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for name, column in (("masks", batch.masks), ("keypoints", batch.keypoints)):
        for target, values in zip(targets, column or (), strict=False):
            target[name] = values
    return targets


def _torchvision(rendered: Rendered) -> tuple[list[torch.Tensor], list[dict[str, Any]]]:
    batch = rendered.as_batch()
    targets = [
        {"boxes": boxes, "labels": labels, "image_id": sample.image_id, "area": areas, "iscrowd": crowds}
        for sample, boxes, labels, areas, crowds in zip(batch.samples, *batch[1:5], strict=True)
    ]
    return batch.images, _add_shapes(batch, targets)


def _centred_shares(objects: Objects, sizes: list[Size]) -> NDArray[np.float32]:
    corners = objects.boxes / np.array(sizes)[:, [1, 0, 1, 0]].take(objects.owners, axis=0)
    centred = np.concatenate([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], axis=1)
    return centred.astype(np.float32)


def _pixel_mask(rendered: Rendered) -> torch.Tensor:
    shape = len(rendered.samples), *rendered.canvases[0]
    if rendered.pixels.is_cuda:
        masks = values = rendered.pixels.new_empty(shape, dtype=torch.int64)
    else:  # through NumPy, since torch's threads would spin on the loader's cores afterwards
        masks, values = rendered.spares.take(math.prod(shape), np.int64)
    for mask, (height, width) in zip(values.reshape(shape), [each.size for each in rendered.samples], strict=True):
        mask[:height, :width] = 1
        mask[:height, width:] = mask[height:] = 0
    return masks.view(shape)


def _detr(rendered: Rendered) -> dict[str, Any]:
    samples, device = rendered.samples, rendered.pixels.device
    # DETR's positions are relative to the unmasked part of the canvas, so boxes are too.
    shares = _centred_shares(rendered.objects, [sample.size for sample in samples])
    batch = rendered._replace(objects=rendered.objects._replace(boxes=shares)).as_batch()
    sizes = send(np.array([(sample.size, sample.stored_size) for sample in samples]), device)
    ids = [sample.image_id for sample in samples]
    image_ids = [
        send(np.array([each]), device) if isinstance(each, int) and abs(each) < 2**63 else each for each in ids
    ]
    names = "boxes", "class_labels", "area", "iscrowd", "size", "orig_size", "image_id"
    rows = zip(*batch[1:5], sizes[:, 0], sizes[:, 1], image_ids, strict=True)
    labels = _add_shapes(batch, [dict(zip(names, row, strict=True)) for row in rows])
    return {"pixel_values": rendered.stacked(), "pixel_mask": _pixel_mask(rendered), "labels": labels}


def _ratio_pad(sample: DetectionSample) -> tuple[tuple[float, float], tuple[int, int]]:
    (xx, _, x0, _, yy, y0), (height, width) = sample.move, sample.stored_size
    return (abs(yy), abs(xx)), (round(x0 + min(xx * width, 0)), round(y0 + min(yy * height, 0)))


def _yolo(rendered: Rendered) -> dict[str, Any]:
    objects, samples, (height, width) = rendered.objects, rendered.samples, rendered.canvases[0]
    columns: dict[str, NDArray[Any]] = {
        "cls": objects.labels[:, None].astype(np.float32),
        "bboxes": _centred_shares(objects, rendered.canvases),
        "batch_idx": objects.owners.astype(np.float32),
    }
    if objects.keypoints is not None:
        columns["keypoints"] = objects.keypoints / np.array([width, height, 1], np.float32)
    if rendered.masks is not None:
        masks, semantic = zip(*rendered.masks, strict=True)
        columns |= {"masks": np.concatenate(masks), "sem_masks": np.stack(semantic)}
    return {
        "img": rendered.stacked(),
        **{name: send(column, rendered.pixels.device) for name, column in columns.items()},
        "im_file": [sample.source for sample in samples],
        "ori_shape": [sample.stored_size for sample in samples],
        "resized_shape": rendered.canvases,
        "ratio_pad": [_ratio_pad(sample) for sample in samples],
    }


FORMATS = {
    "torchvision": Format(_torchvision, first_label=1),
    "yolo": Format(_yolo, dtype="uint8", stride=_YOLO_STRIDE, blank=GREY, small_masks=True),
    "detr": Format(_detr, normalize=True, stride=1),
    "rt-detr": Format(_detr, stride=1),
}


def find_format(format: str | Callable[[Batch], Any]) -> Format:
    if callable(function := format):
        return Format(lambda rendered: function(rendered.as_batch()))
    return FORMATS[options.choice("format", format, FORMATS)]
