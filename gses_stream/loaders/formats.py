"""The forms in which trainers take a detection batch."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gses_stream import options
from gses_stream.geometry.maps import Map
from gses_stream.labels.boxes import Objects
from gses_stream.labels.fields import OBJECTS_PREFIX, object_fields
from gses_stream.loaders.spec import Rendered, Sample
from gses_stream.render.regions import Colour
from gses_stream.render.scenes import GREY

_YOLO_STRIDE = 32
_KINDS = ("masks", "keypoints")  # the labels beyond boxes that a batch may have
Size = tuple[int, int]  # height and width


class DetectionSample(Sample, frozen=True, gc=False):
    """The record of a `DetectionLoader`'s sample. It also has the attributes of `Sample`.

    Attributes:
        number: The image's place in the loader's data, counted from 0.
        stored_size: The source image's (height, width), even if `--max-side` stored the image smaller.
        size: The yielded image's (height, width), before any padding to the batch's size.
        move: The affine map from the source's pixels to the yielded ones, as the six numbers of a 2 x 3 matrix, row by
            row. It is None after a `Transform`.
        partners: The sources of the other images that a mosaic or a mixup shows.
    """

    number: int
    stored_size: Size
    size: Size
    move: Map | None
    partners: tuple[str, ...]


class Batch(NamedTuple):
    """What a `DetectionLoader` passes to your own `format` function.

    Each attribute is a list with one item for each sample, and the tensors are on the loader's device. Below, N is the
    sample's number of objects.

    Attributes:
        images: RGB images of shape [3, H, W]. They are float32 in [0, 1], unless the loader's `output` says otherwise.
        boxes: float32 [N, 4]: left, top, right and bottom, in the image's pixels.
        labels: int64 [N]: each object's class, counted from 0 unless `gs.Labels(source_ids=True)` is given.
        areas: float32 [N]: each object's area, in the image's pixels.
        crowds: int64 [N]: 1 for a crowd region, and otherwise 0.
        masks: uint8 [N, H, W]. The attribute is `None` unless the loader has `masks=True`.
        keypoints: float32 [N, K, 3]: x, y and visibility. The attribute is `None` unless the loader has
            `keypoints=True`.
        samples: Each sample's record, as in `loader.last_samples`.
        fields: A dict with the image's extra fields, by name. The attribute is `None` unless the loader has `fields=`.
        annotations: A dict with the objects' extra fields, by name, each as a tensor or list of N values. The attribute
            is `None` unless the loader has `annotations=`.
    """

    images: list[torch.Tensor]
    boxes: list[torch.Tensor]
    labels: list[torch.Tensor]
    areas: list[torch.Tensor]
    crowds: list[torch.Tensor]
    masks: list[torch.Tensor] | None
    keypoints: list[torch.Tensor] | None
    samples: list[DetectionSample]
    fields: list[dict[str, Any]] | None = None
    annotations: list[dict[str, Any]] | None = None


class Format(NamedTuple):
    collate: Callable[[Rendered], Any]
    first_label: int = 0
    dtype: str = "float32"
    normalize: bool = False
    stride: int | None = None  # images are padded to one size, a multiple of this; None leaves them a list
    blank: Colour | None = None  # that padding's colour; None is 0 after normalising
    as_ultralytics: bool = False  # small masks, and keypoints as shares
    pixel_mask: bool = False


def _fields_by_sample(rendered: Rendered, counts: list[int]) -> dict[str, Sequence[Any]]:
    def parted(column: Any) -> Sequence[Any]:
        if isinstance(column, torch.Tensor):
            return column.split_with_sizes(counts)
        return [column[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(counts)])]

    of_objects = {name: parted(each) for name, each in rendered.columns(object_fields(rendered.labels)).items()}
    groups = {"fields": rendered.columns(rendered.fields), "annotations": of_objects}
    return {name: _targets(group, {}) for name, group in groups.items() if group}


def _by_sample(rendered: Rendered, boxes: NDArray[np.float32] | None = None) -> dict[str, Sequence[Any]]:
    """Each kind of label as a tensor for each sample, under the names of `Batch`."""
    objects: Objects = rendered.labels["objects"]
    counts = np.bincount(objects.owners, minlength=len(rendered.samples)).tolist()
    columns: dict[str, Any] = {
        "boxes": objects.corners.T if boxes is None else boxes,
        "labels": objects.labels,
        "areas": objects.areas,
    }
    columns |= {"crowds": objects.crowds} | {name: rendered.labels[name] for name in _KINDS if name in rendered.labels}
    tensors: dict[str, Sequence[Any]] = {name: rendered.each(column, counts) for name, column in columns.items()}
    return tensors | _fields_by_sample(rendered, counts)


def _targets(columns: dict[str, Sequence[Any]], names: dict[str, str]) -> list[dict[str, Any]]:
    keys = [names.get(name, name) for name in columns]
    return [dict(zip(keys, row, strict=False)) for row in zip(*columns.values(), strict=True)]


def _torchvision(rendered: Rendered) -> tuple[list[torch.Tensor], list[dict[str, Any]]]:
    columns: dict[str, Sequence[Any]] = {"image_id": [sample.image_id for sample in rendered.samples]}
    return rendered.images(), _targets(_by_sample(rendered) | columns, {"areas": "area", "crowds": "iscrowd"})


def _as_batch(rendered: Rendered) -> Batch:
    columns: dict[str, Any] = dict.fromkeys(_KINDS) | {name: list(each) for name, each in _by_sample(rendered).items()}
    return Batch(rendered.images(), **columns, samples=rendered.samples)


def _centred_shares(objects: Objects, sizes: NDArray[np.int64]) -> NDArray[np.float32]:
    """`sizes` has each sample's height and width."""
    starts, ends = objects.corners.reshape(2, 2, -1) / sizes.T[::-1].take(objects.owners, axis=1)
    return np.concatenate([(starts + ends) / 2, ends - starts], dtype=np.float32).T


def _detr(rendered: Rendered) -> dict[str, Any]:
    samples, ids = rendered.samples, [sample.image_id for sample in rendered.samples]
    are_numbers = [isinstance(each, int) and abs(each) < 2**63 for each in ids]
    table = np.array(
        [
            (*each.size, *each.stored_size, each.image_id if fits else 0)
            for each, fits in zip(samples, are_numbers, strict=True)
        ]
    )
    # DETR's positions are relative to the unmasked part of the canvas, so boxes are too.
    columns: dict[str, Sequence[Any]] = dict(
        _by_sample(rendered, _centred_shares(rendered.labels["objects"], table[:, :2]))
    )
    sizes, stored_sizes, numbers = (each.unbind() for each in rendered.whole(table).split_with_sizes([2, 2, 1], dim=1))
    image_ids = [number if fits else own for own, number, fits in zip(ids, numbers, are_numbers, strict=True)]
    columns |= {"size": sizes, "orig_size": stored_sizes, "image_id": image_ids}
    labels = _targets(columns, {"labels": "class_labels", "areas": "area", "crowds": "iscrowd"})
    return {
        "pixel_values": rendered.stacked(),
        "pixel_mask": rendered.whole(rendered.labels["pixel_mask"]),
        "labels": labels,
    }


def _ratio_pad(sample: DetectionSample) -> tuple[tuple[float, float], tuple[int, int]] | None:
    if sample.move is None:
        return None
    (xx, _, x0, _, yy, y0), (height, width) = sample.move, sample.stored_size
    return (abs(yy), abs(xx)), (round(x0 + xx * width if xx < 0 else x0), round(y0 + yy * height if yy < 0 else y0))


def _yolo(rendered: Rendered) -> dict[str, Any]:
    columns, samples, canvases = dict(rendered.labels), rendered.samples, rendered.views[0].shapes[:, 1:]
    objects: Objects = columns.pop("objects")
    boxes = {"cls": objects.labels[:, None].astype(np.float32), "bboxes": _centred_shares(objects, canvases)}
    columns = boxes | {"batch_idx": objects.owners.astype(np.float32)} | columns
    fields = {"fields": rendered.fields, "annotations": object_fields(rendered.labels)}
    return {
        "img": rendered.stacked(),
        **{name: rendered.whole(each) for name, each in columns.items() if not name.startswith(OBJECTS_PREFIX)},
        **{name: rendered.columns(group) for name, group in fields.items() if group},
        "im_file": [sample.source for sample in samples],
        "ori_shape": [sample.stored_size for sample in samples],
        "resized_shape": [tuple(canvases[0].tolist())] * len(samples),
        "ratio_pad": list(map(_ratio_pad, samples)),
    }


FORMATS = {
    "torchvision": Format(_torchvision, first_label=1),
    "yolo": Format(_yolo, dtype="uint8", stride=_YOLO_STRIDE, blank=GREY, as_ultralytics=True),
    "detr": Format(_detr, normalize=True, stride=1, pixel_mask=True),
    "rt-detr": Format(_detr, stride=1, pixel_mask=True),
}


def find_format(format: str | Callable[[Batch], Any]) -> Format:
    if callable(function := format):
        return Format(lambda rendered: function(_as_batch(rendered)))
    return FORMATS[options.choice("format", format, FORMATS)]
