"""A dataset that is being written: its finished shards, and at the end its index and manifest."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from gses_stream.errors import DataError, OptionError
from gses_stream.progress import Progress
from gses_stream.store import census, layout, shrinking
from gses_stream.store.index import Part, PartBuilder, distinct_shapes, joined_rows, save_index
from gses_stream.store.records import ExifRule, Record, Source
from gses_stream.store.samples import Outcome, Settings
from gses_stream.store.staging import PART_SUFFIX, keep_only
from gses_stream.store.tar import TarWriter

_RULES_VERSION = 3  # rises when the same source gives other shards, so that a stopped run's are not kept
_WRITE_BUFFER = 2**20
_SENT_AT_ONCE = 2**24


def _send_to_disk(file: BinaryIO, start: int) -> int:
    """Starts writing the rest of it, so that the sync at the end has little to wait for. Returns its length."""
    file.flush()
    os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)
    return file.tell()


@dataclass(frozen=True)
class Report:
    """What `gs.convert` or `gs.write_shards` wrote. The counts are those of the command's summary.

    Attributes:
        manifest: The contents of `manifest.json`, such as `samples`, `classes`, `shards` and `skipped`.
        image_folder: The folder from which the images were read.
        first_files: The path of the source's first image and, for pairs, of its clean image.
        exif: How rotated photos were taken where their size did not tell: "stored" or "displayed".
        remarks: What was assumed or left out while the source was read, as a dict from a description to a count.
        reused_shards: Shards that were kept from an earlier run that stopped.
        objects: All objects, including crowd regions.
        crowds: Objects that are crowd regions.
        difficult: Objects that are marked `difficult`.
        unusable_masks: Objects that a loader with `masks=True` would refuse. It is 0 if no object has a segmentation.
        unusable_keypoints: Objects that a loader with `keypoints=True` would refuse.
        images_without_objects: Images that have no object.
        clipped_boxes: Boxes that pass the image's edge, which loaders clip.
        empty_boxes: Boxes with no area inside the image, which loaders skip.
        assumed_orientations: Rotated photos that were taken as `exif` says.
        transcoded_images: Images that DALI cannot read, and that were stored as PNG.
        ignored_xmp_orientations: Images whose orientation is given outside EXIF, and was not applied.
        jpegs_with_stray_bytes: JPEGs with stray bytes after their last row, which were kept.
        jpegs_without_end_marker: JPEGs to which the missing end marker was added.
        pngs_with_large_metadata: PNGs with a very large colour profile or text, which were kept.
        flattened_images: Transparent images that were put on a white or black background.
        images_with_dropped_alpha: Transparent images whose alpha channel loaders drop.
        trimmed_pairs: Pairs of which loaders leave out an edge, to align the two images.
        shrunk_as_jpeg: Images that `max_side` shrank and stored as JPEG.
        shrunk_losslessly: Images that `max_side` shrank and stored as PNG or as tiles.
    """

    manifest: layout.Manifest
    image_folder: Path
    first_files: list[Path]
    exif: ExifRule
    remarks: dict[str, int]
    reused_shards: int
    objects: int = 0
    crowds: int = 0
    difficult: int = 0
    unusable_masks: int = 0
    unusable_keypoints: int = 0
    images_without_objects: int = 0
    clipped_boxes: int = 0
    empty_boxes: int = 0
    assumed_orientations: int = 0
    transcoded_images: int = 0
    ignored_xmp_orientations: int = 0
    jpegs_with_stray_bytes: int = 0
    jpegs_without_end_marker: int = 0
    pngs_with_large_metadata: int = 0
    flattened_images: int = 0
    images_with_dropped_alpha: int = 0
    trimmed_pairs: int = 0
    shrunk_as_jpeg: int = 0
    shrunk_losslessly: int = 0


class Build:
    def __init__(self, source: Source, staging: Path, settings: Settings, progress: Progress) -> None:
        self.exif = settings.exif or source.exif
        self._source, self._staging, self._settings, self._progress = source, staging, settings, progress
        deciding = settings.shard_bytes, self.exif, settings.storage, settings.scale, settings.centre_crop
        self._stamp = msgspec.msgpack.encode([layout.VERSION, _RULES_VERSION, *deciding, settings.max_side])
        self._parts: list[Part] = []
        self._skipped: list[str] = []
        self._scales: dict[int, str] = {}
        self._stored = self._reused = 0

    @property
    def next_shard(self) -> Path:
        if len(self._parts) == layout.MAX_SHARDS:
            raise OptionError(f"the limit is {layout.MAX_SHARDS:,} shards; choose larger ones")
        return self._staging / layout.shard_name(len(self._parts))

    def reuse(self, records: Iterable[Record]) -> Iterator[Record]:
        """Take over the shards that a stopped run made from the same input. Returns the records after them."""
        unread = iter(records)
        while part := Part.load(Path(f"{self.next_shard}{PART_SUFFIX}")):
            held = list(itertools.islice(unread, part.records))
            if not self._still_holds(part, held):
                unread = itertools.chain(held, unread)
                break
            self._append(part)
            self._progress(part.records)
        self._reused = len(self._parts)
        keep_only(self._staging, {part.shard.name for part in self._parts})
        return unread

    def _still_holds(self, part: Part, records: list[Record]) -> bool:
        is_opaque = not part.counts.keys() & {"flattened_images", "images_with_dropped_alpha"}
        return (
            (is_opaque or part.alpha == self._settings.alpha)
            and (self._settings.skip_damaged or not part.skipped)
            and part.stamp == layout.checksum(self._stamp + b"".join(record.stamp() for record in records))
            and self.next_shard.exists()
            and layout.file_checksum(self.next_shard) == part.shard.xxh3
        )

    def start_part(self) -> PartBuilder:
        return PartBuilder(self._stamp, self._settings.alpha)

    def write_shard(self, outcomes: Iterator[Outcome], full_size: float) -> Part:
        """Ends with the first sample that takes the shard to `full_size`."""
        builder, path = self.start_part(), self.next_shard
        with path.open("xb", _WRITE_BUFFER) as file:
            tar, sent = TarWriter(file), 0
            for outcome in outcomes:
                self._progress(1)
                if sample := builder.take(outcome):
                    key = f"{self._stored + len(builder.samples):09d}"
                    builder.add(sample, [tar.add(f"{key}.{suffix}", each) for suffix, each in sample.members().items()])
                    self._check_scales(builder.scales)
                    if tar.size - sent >= _SENT_AT_ONCE:
                        sent = _send_to_disk(file, sent)
                    if tar.size >= full_size:
                        break
            tar.finish()
            _send_to_disk(file, sent)
        return builder.finish(path.name, tar.size, tar.checksum.hexdigest())

    def _check_scales(self, scales: dict[int, str]) -> None:
        if len(both := scales | self._scales) > 1:
            found = " and ".join(f"{name!r} has the scale {scale}" for scale, name in both.items())
            raise DataError(f"{found}. A batch needs one scale, so convert each scale on its own")

    def accept(self, part: Part, reusable: bool) -> None:
        if not part.shard.samples:
            self.next_shard.unlink()
            self._skipped += part.skipped
            return
        if reusable:
            part.save(Path(f"{self.next_shard}{PART_SUFFIX}"))
        self._append(part)

    def _append(self, part: Part) -> None:
        self._check_scales(part.scales)
        self._scales |= part.scales
        self._parts.append(part)
        self._skipped += part.skipped
        self._stored += part.shard.samples

    def finish(self, foreign: bool = False) -> Report:
        source, storage = self._source, self._settings.storage
        if not self._parts:
            raise DataError(f"no image is usable: {self._skipped[0]}" if self._skipped else "there are no images")
        shapes = joined_rows(self._parts, layout.SHAPES_FILE)
        counts: Counter[str] = sum((Counter(part.counts) for part in self._parts), Counter())
        max_side, shrunk = self._settings.max_side, (counts["shrunk_as_jpeg"], counts["shrunk_losslessly"])
        is_plain = (source.task, storage, foreign) == ("detection", "original", False)
        manifest = layout.Manifest(
            format=layout.FORMAT,
            # The lowest version that describes the dataset, so that older releases open all that they can.
            version=3 if any(shrunk) else 1 if is_plain else 2,
            task=source.task,
            samples=self._stored,
            classes=source.classes,
            class_ids_xxh3=layout.class_ids_checksum(source.classes) if source.classes else None,
            metadata=source.metadata,
            shards=[part.shard for part in self._parts],
            index=save_index(self._parts, self._staging, any(shrunk)),
            storage=storage,
            bits=max(part.bits for part in self._parts),
            scale=next(iter(self._scales), 1),
            foreign=foreign,
            skipped=self._skipped,
            shapes=distinct_shapes(shapes) if source.task == "detection" else None,
            difficult=counts["difficult"] if source.task == "detection" else None,
            grey=int(joined_rows(self._parts, layout.GREY_FILE).sum()),
            shrinking=shrinking.for_manifest(max_side, *shrunk) if max_side else None,
        )
        (self._staging / layout.MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        if manifest.shapes:
            objects = joined_rows(self._parts, layout.OBJECTS_FILE)
            counts.update(census.counts_for_report(objects, shapes, source.classes))
        first = [each.path for record in source.records[:1] for each in (record, record.clean) if each]
        return Report(manifest, source.image_folder, first, self.exif, source.remarks, self._reused, **counts)
