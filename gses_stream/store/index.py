"""Builds the index one shard at a time. A finished shard's part of it is what lets a conversion carry on."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gses_stream import limits
from gses_stream.frames import Window
from gses_stream.store import layout, tiles
from gses_stream.store.samples import Outcome, Sample

Member = tuple[int, int, int]  # the fields of `layout.MEMBER`


class Part(msgspec.Struct):
    """All that is known of one shard. Spans in its rows count from its own start."""

    shard: layout.Shard
    records: int  # skipped ones included
    stamp: int  # of the settings and of those records
    rows: dict[str, bytes]  # for each index file
    counts: dict[str, int]
    skipped: list[str]
    bits: int
    scales: dict[int, str]  # each scale, and a pair that has it
    alpha: str | None = None  # the setting, which matters only to a shard with images that are not opaque

    def save(self, path: Path) -> None:
        content = msgspec.msgpack.encode(self)
        path.write_bytes(layout.Checksum(content).digest() + content)

    @staticmethod
    def load(path: Path) -> "Part | None":
        """None if it was not written to its end."""
        saved = path.read_bytes() if path.exists() else b""
        whole = layout.Checksum(saved[8:]).digest() == saved[:8]
        return msgspec.msgpack.decode(saved[8:], type=Part) if whole else None


class PartBuilder:
    def __init__(self, settings_stamp: bytes, alpha: str | None) -> None:
        self.samples: list[tuple[Any, ...]] = []
        self.scales: dict[int, str] = {}
        self._objects: list[tuple[Any, ...]] = []
        self._shapes: list[tuple[int, int]] = []
        self._pairs: list[tuple[Any, ...]] = []
        self._tilings: list[tuple[Any, ...]] = []
        self._originals: list[Window] = []
        self._grey: list[bool] = []
        self._sizes: list[tuple[int, int]] = []  # in which each sample was labelled
        self._names = bytearray()
        self._counts: Counter[str] = Counter()
        self._skipped: list[str] = []
        self._stamp = layout.Checksum(settings_stamp)
        self._bits, self._alpha = 8, alpha

    def take(self, outcome: Outcome) -> Sample | None:
        """The sample, to be stored and then passed to `add`, unless it is skipped."""
        self._stamp.update(outcome.stamp)
        if isinstance(outcome.result, str):
            self._skipped.append(outcome.result)
            return None
        return outcome.result

    def _name(self, *fields: object) -> tuple[int, int]:
        start = len(self._names)
        self._names += msgspec.json.encode(fields)
        return start, len(self._names) - start

    def add(self, sample: Sample, members: Sequence[Member]) -> None:
        """`members` has the images, and then the labels."""
        record, images, alignment, shapes, difficult = sample
        self._counts["difficult"] += difficult
        image = images[0]
        objects = [(each.box, each.area, each.label, each.crowd) for each in record.objects]
        if record.label is not None:
            objects = [((0, 0, image.width, image.height), image.width * image.height, record.label, False)]
        self._sizes.append((image.width, image.height))
        spans = (len(self._objects), len(objects)), self._name(record.image_id, record.source)
        self.samples.append((0, members[0], members[len(images)], *image.stored_size[::-1], image.orientation, *spans))
        self._objects += objects
        self._shapes += shapes
        self._grey.append(image.is_grey)
        if record.clean and alignment:
            clean, name = images[1], self._name(record.clean.image_id, record.clean.source)
            self._pairs.append((members[1], *clean.stored_size[::-1], clean.orientation, name, alignment[1:]))
            self.scales.setdefault(alignment.scale, record.source)
            shown = image.shrink.window if image.shrink else alignment
            kept = shown.height * shown.width
            areas = image.width * image.height, clean.width * clean.height
            self._counts["trimmed_pairs"] += areas != (kept, kept * alignment.scale**2)
        for each, (offset, _, _) in zip(images, members, strict=False):
            self._bits = max(self._bits, each.bits)
            self._counts.update(each.counts)
            self._originals.append(each.shrink.window if each.shrink else Window(0, 0, each.height, each.width))
            if each.tiling:
                table = each.content[tiles.TABLE_AT : tiles.TABLE_AT + each.tiling.table_bytes]
                member = offset + tiles.TABLE_AT, len(table), layout.checksum(table)
                self._tilings.append((member, each.tiling.channels, each.tiling.bits))

    def _fit_objects(self, samples: np.ndarray, objects: np.ndarray) -> None:
        """Clips the boxes to their images, and brings them and the areas to the stored pixels."""
        boxes, counts = objects["box"], samples["objects"]["count"]
        sizes = np.tile(np.array(self._sizes, float).reshape(-1, 2), 2).repeat(counts, axis=0)
        stored = np.stack([samples["width"], samples["height"]] * 2, axis=1).repeat(counts, axis=0)
        clipped = boxes.clip(0, sizes.astype(np.float32))
        visible = layout.has_area(clipped)
        self._counts["clipped_boxes"] = int(((np.abs(clipped - boxes) > limits.BOX_SLACK).any(axis=1) & visible).sum())
        self._counts["empty_boxes"] = int((~visible).sum())
        boxes[:] = clipped * (stored / sizes)
        objects["area"] *= (stored / sizes)[:, :2].prod(axis=1)

    def finish(self, name: str, size: int, checksum: str) -> Part:
        samples, objects = np.array(self.samples, layout.SAMPLE), np.array(self._objects, layout.OBJECT)
        self._fit_objects(samples, objects)
        self._counts["objects"] = len(objects)
        self._counts["crowds"] = int(objects["crowd"].sum())
        self._counts["images_without_objects"] = int((samples["objects"]["count"] == 0).sum())
        rows = {
            layout.SAMPLES_FILE: samples.tobytes(),
            layout.OBJECTS_FILE: objects.tobytes(),
            layout.NAMES_FILE: bytes(self._names),
            layout.PAIRS_FILE: np.array(self._pairs, layout.PAIR).tobytes(),
            layout.TILES_FILE: np.array(self._tilings, layout.TILING).tobytes(),
            layout.SHAPES_FILE: np.array(self._shapes, layout.SHAPE).tobytes(),
            layout.ORIGINALS_FILE: np.array(self._originals, np.dtype("<u4")).tobytes(),
            layout.GREY_FILE: bytes(self._grey),
        }
        shard, records = layout.Shard(name, len(samples), size, checksum), len(samples) + len(self._skipped)
        stamp = self._stamp.intdigest()
        return Part(
            shard, records, stamp, rows, dict(self._counts), self._skipped, self._bits, self.scales, self._alpha
        )


def joined_rows(parts: Sequence[Part], name: str) -> np.ndarray:
    return np.frombuffer(bytearray().join(part.rows[name] for part in parts), layout.INDEX_FILES[name])


def distinct_shapes(shapes: np.ndarray) -> list[tuple[int, int]]:
    codes = np.unique(shapes["keypoints"].astype(np.int64) << 8 | shapes["mask"])  # rows sort far more slowly
    return [(code & 255, code >> 8) for code in codes.tolist()]


def save_index(parts: Sequence[Part], folder: Path, is_shrunk: bool) -> dict[str, str]:
    """Join the parts into the index files, and return their checksums."""
    arrays = {name: joined_rows(parts, name) for name in layout.INDEX_FILES}
    if not is_shrunk:
        del arrays[layout.ORIGINALS_FILE]
    if len(distinct_shapes(arrays[layout.SHAPES_FILE])) < 2:  # the manifest says it all
        del arrays[layout.SHAPES_FILE]
    if arrays[layout.GREY_FILE].all() or not arrays[layout.GREY_FILE].any():
        del arrays[layout.GREY_FILE]
    samples, pairs = arrays[layout.SAMPLES_FILE], arrays[layout.PAIRS_FILE]
    samples["shard"] = np.arange(len(parts)).repeat([part.shard.samples for part in parts])

    def starts(name: str) -> np.ndarray:
        lengths = [len(part.rows[name]) // layout.INDEX_FILES[name].itemsize for part in parts]
        return np.cumsum([0, *lengths], dtype=np.uint64).take(samples["shard"])

    samples["objects"]["start"] += starts(layout.OBJECTS_FILE)
    samples["name"]["start"] += starts(layout.NAMES_FILE)
    pairs["name"]["start"] += starts(layout.NAMES_FILE)[: len(pairs)]
    saved = [name for name, array in arrays.items() if len(array) or name in layout.REQUIRED_INDEX_FILES]
    for name in saved:
        np.save(folder / name, arrays[name])
    return {name: layout.file_checksum(folder / name) for name in saved}
