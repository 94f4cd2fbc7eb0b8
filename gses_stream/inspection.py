"""Describes and verifies shards. Neither needs torch or DALI."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from gses_stream import cores
from gses_stream.errors import DataError, SampleError
from gses_stream.frames import Orientation
from gses_stream.progress import progress_bar
from gses_stream.remote import Remote
from gses_stream.store import agreement, census, decoding, layout
from gses_stream.store.annotations import annotations_in, is_difficult
from gses_stream.store.files import Files
from gses_stream.store.mixture import Mixture
from gses_stream.store.opening import Place, open_files
from gses_stream.store.reader import Rows, StoredDataset
from gses_stream.store.runs import Numbers
from gses_stream.store.shapes import survey

_CHECKED_AT_ONCE = 256
_AREA_BOUNDS = 32**2, 96**2  # between COCO's small, medium and large
_NOT_READ = 255  # in place of a `Mask`


def _spread(counts: Counter[int]) -> dict[str, int]:
    values = sorted(counts)
    middle = np.searchsorted(np.cumsum([counts[value] for value in values]), counts.total() / 2)
    return {"least": values[0], "median": values[middle], "most": values[-1]}


class _BoxSizes:
    """Of the boxes that have an area and are no crowd's, in the source images' pixels."""

    def __init__(self) -> None:
        self._widths, self._heights, self._classes = Counter[int](), Counter[int](), np.zeros(3, int)

    def add(
        self, dataset: StoredDataset, numbers: Numbers, rows: Rows, objects: Rows, counted: NDArray[np.bool_]
    ) -> None:
        boxes, source = objects["box"], dataset.originals(numbers)
        sides = [boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]]
        if dataset.is_shrunk:
            scales = np.array([source.width / rows["width"], source.height / rows["height"]])
            sides = [*np.round(sides * scales.repeat(rows["objects"]["count"], axis=1), 2)]
        width, height = (each[counted] for each in sides)
        for counts, values in (self._widths, width), (self._heights, height):
            tally = np.bincount(np.rint(values).astype(np.intp))
            counts.update(dict(zip(np.flatnonzero(tally).tolist(), tally[tally > 0].tolist(), strict=True)))
        self._classes -= np.diff([len(width), *(np.count_nonzero(width * height >= each) for each in _AREA_BOUNDS), 0])

    def described(self) -> dict[str, Any]:
        spreads = {"box_width": self._widths, "box_height": self._heights}
        classes = dict(zip(("small", "medium", "large"), self._classes.tolist(), strict=True))
        return {name: _spread(counts) for name, counts in spreads.items() if counts} | {"box_sizes": classes}


def info(shards: Place, *, remote: Remote | None = None) -> dict[str, Any]:
    """Describes a dataset from its manifest and index, as `gses-stream info --json` does.

    Args:
        shards: The folder or URL of the shards.
        remote: The settings for reading a URL.

    Returns:
        A dict of plain JSON values: the task, the numbers of samples and objects, the sizes of images and boxes, and
            the counts for each class.
    """
    dataset = StoredDataset(open_files(shards, remote))
    agreement.check_agreement(dataset, probes=False)
    data, manifest = Mixture([dataset], [1]), dataset.manifest
    objects_of_class, images_of_class = np.zeros((2, len(manifest.classes)), int)
    spreads: dict[str, Counter[int]] = {"width": Counter(), "height": Counter(), "objects_per_image": Counter()}
    crowds, empty, box_sizes = 0, 0, _BoxSizes()
    for numbers in data.scan():
        rows, (objects, owners) = data.rows(numbers), data.objects_of(numbers)
        for counts, values in zip(
            spreads.values(), (rows["width"], rows["height"], rows["objects"]["count"]), strict=True
        ):
            counts.update(values.tolist())
        np.add.at(objects_of_class, objects["label"], 1)
        np.add.at(images_of_class, np.unique(owners << 32 | objects["label"]) & 0xFFFFFFFF, 1)
        crowds += int(objects["crowd"].sum())
        empty += int((~(has_area := layout.has_area(objects["box"]))).sum())
        box_sizes.add(dataset, numbers, rows, objects, has_area & ~objects["crowd"])
    described: dict[str, Any] = {
        "task": manifest.task,
        "format_version": manifest.version,
        "samples": len(dataset),
        "shards": len(manifest.shards),
        "bytes": sum(shard.bytes for shard in manifest.shards),
        "storage": manifest.storage,
        "bits": manifest.bits,
        "width": _spread(spreads["width"]),
        "height": _spread(spreads["height"]),
        "skipped_images": len(manifest.skipped),
    }
    if manifest.shrinking:
        described["shrinking"] = msgspec.to_builtins(manifest.shrinking)
    if manifest.task == "pairs":
        described["scale"] = manifest.scale
    if manifest.task == "detection":
        per_image = spreads["objects_per_image"]
        described |= {"objects": len(dataset.objects), "objects_per_image": _spread(per_image)}
        described |= {"images_without_objects": per_image[0], "crowds": crowds}
        described |= {"difficult": census.difficult_count(dataset), "boxes_without_area": empty} | box_sizes.described()
    columns = manifest.classes, images_of_class.tolist(), objects_of_class.tolist()
    described["classes"] = [
        {"name": category["name"], "id": category["id"], "images": images, "objects": count}
        for category, images, count in zip(*columns, strict=True)
    ]
    return described


def _image_fault(dataset: StoredDataset, number: int, side: int, depths: set[int]) -> str | None:
    row = dataset.sides[side][number]
    size = int(row["height"]), int(row["width"])
    content = dataset.read_members(np.array([number]), side=side)[0].tobytes()
    try:
        facts = decoding.examine(content)
    except Exception as error:  # Pillow raises many kinds for a damaged file
        return f"it does not decode: {error}"
    depths.add(facts.bits)
    if not facts.extension:
        return "DALI cannot read this kind of image; convert the dataset again"
    found = Orientation.of_exif(int(row["orientation"])).size(facts.height, facts.width)
    return None if found == size else "it is {1} x {0}, and the index says {3} x {2}".format(*found, *size)


def _label_fault(dataset: StoredDataset, number: int, found: Rows, difficult: Numbers) -> str | None:
    """Puts its objects' shapes in their rows of `found`, and its count in `difficult`, if its labels are sound."""
    row, numbers = dataset.samples[number], np.array([number])
    (content,), (objects, _) = dataset.read_members(numbers, "labels"), dataset.objects_of(numbers)
    if (objects["label"] >= len(dataset.manifest.classes)).any():
        return f"it has the label {objects['label'].max()}, and there are {len(dataset.manifest.classes)} classes"
    if not ((objects["box"] >= 0) & (objects["box"] <= [row["width"], row["height"]] * 2)).all():
        return "a box in the index lies outside the image"
    if dataset.manifest.task != "detection":
        return None
    try:
        annotations = msgspec.json.decode(content.tobytes().decode("utf-8-sig"))["annotations"]
        shapes, disagreement = annotations_in(content), agreement.class_disagreement(dataset, content, objects)
    except (msgspec.DecodeError, UnicodeError, KeyError, TypeError) as error:
        return f"its labels are not valid: {error}"
    surveyed = survey(shapes, dataset.labelled_size(number))
    if surveyed.damage:
        return surveyed.damage
    if len(annotations) != len(objects):
        return f"it has {len(annotations)} annotations, and {len(objects)} objects in the index"
    found[row["objects"]["start"] :][: len(objects)] = np.array(surveyed.rows, layout.SHAPE)
    difficult[number] = sum(is_difficult(each.difficult) for each in shapes)
    return disagreement


def _shape_faults(dataset: StoredDataset, found: Rows) -> Iterator[str]:
    """What a loader would refuse under masks=True or keypoints=True: the first of each in a sample."""
    rows = np.flatnonzero(found["mask"] != _NOT_READ)
    objects, shapes = dataset.objects.take(rows), found.take(rows)
    if dataset.shapes is not None and (dataset.shapes[rows] != shapes).any():
        yield agreement.described(dataset, "its shapes are not those of the annotations")
    tally = census.tally_keypoints(objects["label"], shapes["keypoints"])
    counts, starts = census.keypoint_counts(dataset.manifest.classes, tally), dataset.samples["objects"]["start"]
    for of_mask, faulty in zip((True, False), census.unusable(objects, shapes, counts), strict=True):
        numbers, firsts = np.unique(starts.astype(np.intp).searchsorted(rows[faulty], "right") - 1, return_index=True)
        for number, row in zip(numbers.tolist(), rows[faulty][firsts].tolist(), strict=True):
            count = None if of_mask else int(counts[dataset.objects["label"][row]])
            reason = census.described(census.survey_sample(dataset, number), row - int(starts[number]), count)
            yield str(dataset.fault(number, reason))


def _sample_faults(
    dataset: StoredDataset, depths: set[int], shapes: Rows, difficult: Numbers, number: int
) -> list[str]:
    """Adds its images' bits to `depths`."""
    faults = []
    for side in [*range(len(dataset.sides)), None]:
        try:
            reason = (
                _label_fault(dataset, number, shapes, difficult)
                if side is None
                else _image_fault(dataset, number, side, depths)
            )
            if reason:
                raise dataset.fault(number, reason, side or 0)
        except SampleError as error:
            faults.append(str(error))
    return list(dict.fromkeys(faults))


def _shard_faults(files: Files, shard: int) -> Iterator[str]:
    """Also covers what no sample does, such as the tar's headers."""
    try:
        files.check_shard(shard)
        if files.shard_checksum(shard) != files.manifest.shards[shard].xxh3:
            raise OSError("its checksum is not the manifest's")
    except OSError as error:
        yield f"{files.shard_place(shard)}: {error}"


def verify(shards: Place, *, remote: Remote | None = None, progress: bool = False) -> list[str]:
    """Checks every checksum, decodes every image and checks every label, as `gses-stream verify` does.

    Args:
        shards: The folder or URL of the shards.
        remote: The settings for reading a URL.
        progress: Show a progress bar.

    Returns:
        A message for each fault. The list is empty if the dataset is sound.
    """
    files, faults = open_files(shards, remote), []
    for name in files.manifest.index:
        try:
            files.index_file(name)
        except DataError as error:
            faults.append(str(error))
    if faults:
        return [
            *faults,
            *(fault for shard in range(len(files.manifest.shards)) for fault in _shard_faults(files, shard)),
        ]
    dataset, depths = StoredDataset(files), set[int]()
    shapes = np.full(len(dataset.objects), np.array((_NOT_READ, 0), layout.SHAPE))
    disagreements, difficult = [*agreement.index_disagreements(dataset)], np.zeros(len(dataset), np.intp)
    with (
        ThreadPoolExecutor(cores.usable()) as pool,
        progress_bar("Verifying", len(dataset), progress) as advance,
    ):
        for shard, (first, end) in enumerate(itertools.pairwise(dataset.shard_starts.tolist())):
            faults += _shard_faults(files, shard)
            for start in range(first, end, _CHECKED_AT_ONCE):
                numbers = range(start, min(start + _CHECKED_AT_ONCE, end))
                faults += itertools.chain(
                    *pool.map(functools.partial(_sample_faults, dataset, depths, shapes, difficult), numbers)
                )
                advance(len(numbers))
            dataset.release_index()
    if not faults and (counted := files.manifest.difficult) not in (None, difficult.sum()):
        disagreements.append(f"it counts {counted:,} difficult objects, and the labels have {difficult.sum():,}")
    faults += _shape_faults(dataset, shapes)
    deepest = max(depths, default=0)
    if deepest > files.manifest.bits or (deepest < files.manifest.bits and not faults):  # it may be a damaged one
        disagreements.append(agreement.depth_disagreement(dataset, deepest))
    return [agreement.described(dataset, each) for each in dict.fromkeys(disagreements)] + faults
