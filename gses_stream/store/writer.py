"""Writes records as shards, an index and a manifest."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from gses_stream import keys
from gses_stream.errors import OptionError
from gses_stream.records import ExifRule, Record, Source
from gses_stream.store import layout
from gses_stream.store.images import CheckedImage, check_image
from gses_stream.store.staging import staged
from gses_stream.store.tar import TarWriter

_READ_AHEAD_PER_THREAD = 4
_ROUNDING_SLACK = 0.02  # COCO rounds to two decimals, so boxes on the edge overshoot by up to this


@dataclass(frozen=True)
class Report:
    manifest: layout.Manifest
    objects: int
    images_without_objects: int
    clipped_boxes: int
    empty_boxes: int
    assumed_orientations: int


def _checked_in_order(records: list[Record], exif: ExifRule, threads: int) -> Generator[tuple[Record, CheckedImage]]:
    pending: deque[Future[CheckedImage]] = deque()
    unread = iter(records)
    with ThreadPoolExecutor(threads) as pool:
        for record in records:
            room = threads * _READ_AHEAD_PER_THREAD - len(pending)
            pending.extend(pool.submit(check_image, ahead, exif) for ahead in itertools.islice(unread, room))
            yield record, pending.popleft().result()


def _labels_json(record: Record, image: CheckedImage) -> bytes:
    labels = {
        "width": image.width,
        "height": image.height,
        "orientation": image.orientation,
        "image": record.image,
        "annotations": [each.annotation for each in record.objects],
    }
    return msgspec.json.format(msgspec.json.encode(labels), indent=-1)


class _Index:
    """The index, filled in one sample at a time."""

    def __init__(self, records: list[Record]) -> None:
        self.samples = np.zeros(len(records), layout.SAMPLE)
        fields = ((each.box, each.area, each.label, each.crowd) for record in records for each in record.objects)
        self.objects = np.fromiter(fields, layout.OBJECT)
        self.names = bytearray()
        self.filled = 0
        self._objects_filled = 0

    def add(self, record: Record, image: CheckedImage, shard: int, members: list[tuple[int, int, int]]) -> None:
        name = msgspec.json.encode([record.image_id, record.source])
        spans = (self._objects_filled, len(record.objects)), (len(self.names), len(name))
        self.samples[self.filled] = (shard, *members, image.width, image.height, image.orientation, *spans)
        self.names += name
        self.filled += 1
        self._objects_filled += len(record.objects)

    def clip_boxes(self) -> int:
        sizes = np.stack([self.samples["width"], self.samples["height"]] * 2, axis=1).astype(np.float32)
        boxes = self.objects["box"]
        clipped = boxes.clip(0, sizes.repeat(self.samples["objects"]["count"], axis=0))
        moved = (np.abs(clipped - boxes) > _ROUNDING_SLACK).any(axis=1) & layout.has_area(clipped)
        boxes[:] = clipped
        return int(moved.sum())

    def save(self, folder: Path) -> dict[str, str]:
        arrays = self.samples, self.objects, np.frombuffer(self.names, np.uint8)
        for name, array in zip(layout.INDEX_FILES, arrays, strict=True):
            np.save(folder / name, array)
        return {name: layout.file_checksum(folder / name) for name in layout.INDEX_FILES}


def write_dataset(
    source: Source,
    folder: Path,
    *,
    seed: int | None = 0,
    shard_bytes: int = 256 * 10**6,
    exif: ExifRule = "stored",
    threads: int | None = None,
    on_sample: Callable[[], object] = lambda: None,
) -> Report:
    """`seed=None` keeps the source's order."""
    records = source.records
    if seed is not None:
        records = [records[place] for place in keys.permutation(keys.derive(seed, keys.Use.STORED_ORDER), len(records))]
    index = _Index(records)
    shards: list[layout.Shard] = []
    assumed_orientations = 0
    checked = _checked_in_order(records, exif, threads or len(os.sched_getaffinity(0)))
    with staged(folder) as staging, closing(checked):
        while (first := index.filled) < len(records):
            if len(shards) == layout.MAX_SHARDS:
                raise OptionError(f"the limit is {layout.MAX_SHARDS:,} shards; choose larger ones")
            name = layout.shard_name(len(shards))
            with (staging / name).open("wb") as file:
                tar = TarWriter(file)
                for record, image in checked:
                    parts = {image.extension: image.content, "json": _labels_json(record, image)}
                    members = [tar.add(f"{index.filled:09d}.{extension}", part) for extension, part in parts.items()]
                    index.add(record, image, len(shards), members)
                    assumed_orientations += image.orientation_assumed
                    on_sample()
                    if tar.size >= shard_bytes:
                        break
                tar.finish()
            shards.append(layout.Shard(name, index.filled - first, tar.size, tar.checksum.hexdigest()))
        clipped_boxes = index.clip_boxes()
        manifest = layout.Manifest(
            format=layout.FORMAT,
            version=layout.VERSION,
            task="detection",
            samples=len(records),
            classes=source.classes,
            metadata=source.metadata,
            shards=shards,
            index=index.save(staging),
        )
        (staging / layout.MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    return Report(
        manifest=manifest,
        objects=len(index.objects),
        images_without_objects=sum(not record.objects for record in records),
        clipped_boxes=clipped_boxes,
        empty_boxes=int((~layout.has_area(index.objects["box"])).sum()),
        assumed_orientations=assumed_orientations,
    )
