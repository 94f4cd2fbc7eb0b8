"""A user's own samples, as records."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image

from gses_stream import limits
from gses_stream.convert.coco import Annotation
from gses_stream.convert.entries import entry, refuse_fractions
from gses_stream.errors import DataError, OptionError
from gses_stream.store.class_maps import class_name
from gses_stream.store.decoding import as_png
from gses_stream.store.records import Id, Object, Record, Source, Task

Picture = str | os.PathLike[str] | bytes | np.ndarray | Image.Image


@dataclass(frozen=True)
class Example:
    """One sample for `gs.write_shards`.

    Give `label` for classification, `boxes` and `labels` for detection, or `clean` for restoration. With none of them,
    the sample is a plain image.

    Args:
        image: A file's path or bytes, a Pillow image, or a uint8 or uint16 array in HWC order. Pillow images and arrays
            are stored as PNG.
        name: What loaders report as the sample's `source`. The default is the image's path, or else its `image_id`.
        image_id: A whole number or text that no other example has. The default is the example's position, from 0.
        label: The image's class: a name in `classes`, or its position there, from 0.
        boxes: An [N, 4] array of left, top, right and bottom, in pixels. Pass `[]` for an image without objects.
        labels: The class of each box, given in the same way as `label`.
        annotations: For each box, a dict of more COCO fields, such as `segmentation`, `keypoints`, `iscrowd` and
            `difficult`. A `bbox`, `category_id` or `image_id` in it must agree with the example's own values.
        fields: A dict of anything else that is known about the image, such as its video or the weather. Loaders yield
            these values on request.
        clean: The target of which `image` is the degraded version, given in the same way as `image`.
    """

    image: Picture
    _: KW_ONLY
    name: str | None = None
    image_id: Id | None = None
    label: str | int | None = None
    boxes: ArrayLike | None = None
    labels: Sequence[str | int] | ArrayLike = ()
    annotations: Sequence[Mapping[str, Any]] | None = None
    fields: Mapping[str, Any] | None = None
    clean: Picture | None = None


class _HeldRecord(Record, kw_only=True, gc=False):
    """It holds a copy of the user's bytes or pixels, which may be overwritten for the next example."""

    content: bytes
    array: tuple[str, tuple[int, ...]] | None = None  # the type and shape of raw pixels

    @property
    def place(self) -> str:
        return f"the example {self.source!r}"

    def read(self) -> bytes:
        self._check_length(len(self.content))
        if self.array is None:
            return self.content
        return as_png(np.frombuffer(self.content, self.array[0]).reshape(self.array[1]))

    def _file_state(self) -> tuple[int, ...]:
        return ()


def _plain(value: Any) -> Any:
    """NumPy's and torch's values, and pycocotools' RLE, as JSON's."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return value.decode() if isinstance(value, bytes) else value.tolist() if hasattr(value, "tolist") else value


def _record(image: Picture, name: str | None, image_id: Id) -> Record:
    path = os.fspath(image) if isinstance(image, str | os.PathLike) else ""
    source = name or path or str(image_id)
    fields = image_id, source, Path(path), None, entry({"id": image_id, "file_name": source})
    if path:
        return Record(*fields, [])
    if isinstance(image, bytes | bytearray | memoryview):
        return _HeldRecord(*fields, [], content=bytes(image))
    if isinstance(image, Image.Image):
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            raise ValueError(
                "the Pillow image has an EXIF orientation; give its file, or ImageOps.exif_transpose of it"
            )
        if image.mode.startswith("I;16"):
            image = np.asarray(image).astype(np.uint16)
        elif image.has_transparency_data:
            image = image.convert("RGBA")
        elif image.mode not in ("L", "RGB", "I", "F"):
            image = image.convert("RGB")
    pixels = np.asarray(image)
    is_shaped = pixels.size and pixels.ndim >= 2 and pixels.shape[2:] in ((), (1,), (3,), (4,))
    if pixels.dtype not in (np.uint8, np.uint16) or not is_shaped:
        raise ValueError(f"an array must be uint8 or uint16, in HWC order, not {pixels.dtype} {pixels.shape}")
    return _HeldRecord(*fields, [], content=pixels.tobytes(), array=(pixels.dtype.name, pixels.shape))


def _task(example: object) -> Task:
    if not isinstance(example, Example):
        raise ValueError(f"it must be a gs.Example, not a {type(example).__name__}")
    marks: dict[Task, object] = {"classification": example.label, "detection": example.boxes, "pairs": example.clean}
    tasks = [task for task, mark in marks.items() if mark is not None]
    if len(tasks) > 1 or (example.boxes is None and (len(_plain(example.labels)) or example.annotations)):
        raise ValueError("give it only one of label, boxes with their labels, and clean")
    return tasks[0] if tasks else "images"


def _check_agreement(fields: dict[str, Any], own: dict[str, Any]) -> None:
    """Whole COCO annotations may be given, if they say what the example says."""
    for name, argument in {"image_id": "image_id", "category_id": "labels and classes", "bbox": "boxes"}.items():
        if name not in fields:
            continue
        given, kept = fields[name], own[name]
        if not (np.allclose(given, kept, atol=limits.BOX_SLACK) if name == "bbox" else str(given) == str(kept)):
            raise ValueError(
                f"an annotation has the {name} {given!r}, but it is {kept!r} by {argument}; make them agree"
            )


def _with_fields(record: Record, fields: object) -> msgspec.Raw:
    if not isinstance(fields, Mapping) or not all(isinstance(name, str) for name in fields):
        raise ValueError(f"its fields must be a dict from names to values, not {fields!r:.80}")
    given, own = _plain(fields), {"id": record.image_id, "file_name": record.source}
    for name, argument in {"id": "image_id", "file_name": "name"}.items():
        if str(given.get(name, own[name])) != str(own[name]):
            raise ValueError(
                f"its fields have the {name} {given[name]!r}, but it is {own[name]!r}; pass {argument}= too"
            )
    return entry(own | given | own)


def _longest_side(record: Record) -> float:
    return max((max(each.box[2] - each.box[0], each.box[3] - each.box[1]) for each in record.objects), default=0)


class _Reader:
    def __init__(self, classes: list[dict[str, Any]]) -> None:
        self._classes = classes
        names = [class_name(category["name"]) for category in classes]
        counts = Counter(names)
        self._positions = {name: position for position, name in enumerate(names) if counts[name] == 1}
        self.widest: list[Record] = []  # the one with the largest box so far
        self._annotation_ids = itertools.count(1)
        self._image_ids: set[str] = set()

    def _label(self, label: object) -> int:
        label = _plain(label)
        position = self._positions.get(class_name(label)) if isinstance(label, str) else label
        if not isinstance(position, Integral) or not 0 <= int(position) < len(self._classes):
            raise ValueError(
                f"its label {label!r} is not a name in classes= (or is there twice), nor a position there (from 0)"
            )
        return int(position)

    def _objects(self, example: Example, image_id: Id) -> Iterator[Object]:
        if isinstance(example.labels, str | Mapping) or isinstance(example.annotations, Mapping):
            raise ValueError("its labels and annotations must be lists, with an item for each box")
        boxes, labels = np.array(_plain(example.boxes), float), _plain(example.labels)
        more = _plain(example.annotations) or [{}] * len(labels)
        if boxes.shape not in ((len(labels), 4), (0,)) or not len(boxes) == len(labels) == len(more):
            raise ValueError(
                f"it has boxes of the shape {boxes.shape}, {len(labels)} labels and {len(more)} annotations"
            )
        for (left, top, right, bottom), label, fields in zip(boxes.tolist(), labels, more, strict=True):
            if not (-1e15 < left <= right < 1e15 and -1e15 < top <= bottom < 1e15):
                raise ValueError(f"its box {[left, top, right, bottom]} is not left, top, right and bottom")
            position, width, height = self._label(label), right - left, bottom - top
            own = {
                "image_id": image_id,
                "category_id": self._classes[position]["id"],
                "bbox": [left, top, width, height],
            }
            _check_agreement(fields, own)
            annotation = {"id": next(self._annotation_ids), "area": width * height, "iscrowd": 0} | fields | own
            whole = entry(annotation)
            yield msgspec.json.decode(whole, type=Annotation, strict=False).as_object(position, whole)

    def record(self, number: int, example: Example) -> Record:
        image_id = number if example.image_id is None else _plain(example.image_id)
        if not isinstance(image_id, int | str) or str(image_id) in self._image_ids:
            raise ValueError(f"its image_id {image_id!r} is an earlier one's, or is neither a whole number nor text")
        self._image_ids.add(str(image_id))
        record = _record(example.image, example.name, image_id)
        if example.fields is not None:
            record.image = _with_fields(record, example.fields)
        if example.label is not None:
            record.label = self._label(example.label)
        if example.boxes is not None:
            record.objects += self._objects(example, image_id)
            self.widest = [max([*self.widest, record], key=_longest_side)]
        if example.clean is not None:
            record.clean = _record(
                example.clean, None if isinstance(example.clean, str | os.PathLike) else example.name, image_id
            )
        return record


def read_examples(examples: Iterable[Example], classes: list[dict[str, Any]]) -> tuple[Source, Iterator[Record]]:
    """The source has no records: they come one by one, so that any number of them fits in memory."""
    reader, unread = _Reader(classes), iter(examples)
    tasks: list[Task] = []

    def convert(number: int, example: Example) -> Record:
        try:
            tasks[1:] = [_task(example)]
            if tasks[-1] != tasks[0]:
                raise ValueError(f"it is for {tasks[-1]}, and the first is for {tasks[0]}")
            return reader.record(number, example)
        except (ValueError, TypeError) as error:
            raise DataError(f"cannot use example {number}: {error}") from error

    def all_records() -> Iterator[Record]:
        yield from itertools.starmap(convert, enumerate(unread))
        refuse_fractions("the examples", reader.widest)

    records = all_records()
    if not (first := list(itertools.islice(records, 1))):
        raise DataError("there are no examples")
    if classes and tasks[0] in ("images", "pairs"):
        raise OptionError("classes= is given, but the first example has neither a label nor boxes; leave it out")
    exif = "stored" if tasks[0] == "detection" else "displayed"
    return Source([], classes, {}, Path(), tasks[0], exif), itertools.chain(first, records)  # type: ignore[arg-type]
