"""The names and record types of the shard format."""

import hashlib
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import xxhash

FORMAT = "gses-stream"
VERSION = 3
MANIFEST = "manifest.json"
SAMPLES_FILE = "index-samples.npy"
OBJECTS_FILE = "index-objects.npy"
NAMES_FILE = "index-names.npy"
PAIRS_FILE = "index-pairs.npy"
TILES_FILE = "index-tiles.npy"
SHAPES_FILE = "index-shapes.npy"
ORIGINALS_FILE = "index-originals.npy"
GREY_FILE = "index-grey.npy"
REQUIRED_INDEX_FILES = (SAMPLES_FILE, OBJECTS_FILE, NAMES_FILE)
SHARD_PATTERN = f"shard-{'[0-9]' * 6}.tar"
MAX_SHARDS = 10**6
UNFINISHED = ".unfinished"
REPLACED = f"{UNFINISHED}/replaced"

MEMBER = np.dtype([("offset", "<u8"), ("bytes", "<u4"), ("xxh3", "<u8")])
SPAN = np.dtype([("start", "<u8"), ("count", "<u4")])
SAMPLE = np.dtype(
    [
        ("shard", "<u4"),
        ("image", MEMBER),
        ("labels", MEMBER),
        ("width", "<u4"),
        ("height", "<u4"),
        ("orientation", "u1"),
        ("objects", SPAN),
        ("name", SPAN),
    ]
)
OBJECT = np.dtype([("box", "<f4", 4), ("area", "<f4"), ("label", "<u4"), ("crowd", "?")])
# A `shapes.Mask`, and the number of keypoint values, which is 0 if no point is labelled.
SHAPE = np.dtype([("mask", "u1"), ("keypoints", "<i4")])
ALIGNMENT = np.dtype([(name, "<u4") for name in ("top", "left", "height", "width", "clean_top", "clean_left")])
PAIR = np.dtype(
    [
        ("image", MEMBER),
        ("width", "<u4"),
        ("height", "<u4"),
        ("orientation", "u1"),
        ("name", SPAN),
        ("aligned", ALIGNMENT),
    ]
)
TILING = np.dtype([("table", MEMBER), ("channels", "u1"), ("bits", "u1")])
# The window of a source image that its stored image shows.
ORIGINAL = np.dtype([(name, "<u4") for name in ("top", "left", "height", "width")])
INDEX_FILES: dict[str, np.dtype[Any]] = {
    SAMPLES_FILE: SAMPLE,
    OBJECTS_FILE: OBJECT,
    NAMES_FILE: np.dtype(np.uint8),
    PAIRS_FILE: PAIR,
    TILES_FILE: TILING,
    SHAPES_FILE: SHAPE,
    ORIGINALS_FILE: ORIGINAL,
    GREY_FILE: np.dtype(bool),
}

_Shape = tuple[Annotated[int, msgspec.Meta(ge=0, le=2)], Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]]

Checksum = xxhash.xxh3_64
checksum = xxhash.xxh3_64_intdigest


class Header(msgspec.Struct):
    """The part of the manifest that every version has."""

    format: str
    version: int


class Shard(msgspec.Struct):
    name: str
    samples: int
    bytes: int
    xxh3: str


class Shrinking(msgspec.Struct):
    """What `--max-side` did."""

    max_side: int
    filter: str
    as_jpeg: int  # this and the next count the images that were shrunk
    lossless: int
    jpeg_quality: int
    jpeg_subsampling: str

    @property
    def images(self) -> int:
        return self.as_jpeg + self.lossless

    def described(self) -> dict[str, int]:
        """Each count, under what it counts."""
        shrunk = f"images shrunk to at most {self.max_side} a side ({self.filter})"
        jpeg = f"JPEG at quality {self.jpeg_quality}, {self.jpeg_subsampling}"
        counts = {f"{shrunk}, re-encoded as {jpeg}": self.as_jpeg, f"{shrunk}, re-encoded losslessly": self.lossless}
        return {what: count for what, count in counts.items() if count} or {shrunk: 0}


class Manifest(Header, omit_defaults=True):
    task: str
    samples: int
    classes: list[dict[str, Any]]
    metadata: dict[str, Any]
    shards: list[Shard]
    index: dict[str, str]  # each file's checksum
    class_ids_xxh3: str | None = None  # absent without classes, and from earlier releases' shards
    storage: str = "original"
    bits: int = 8  # of the deepest image
    scale: int = 1  # of a pair's clean image to its degraded one
    foreign: bool = False  # the shards may be another tool's tars
    skipped: list[str] = []  # why each damaged image was left out
    # The different rows of `SHAPES_FILE`, which is left out unless there are several. None if they were not recorded.
    shapes: list[_Shape] | None = None
    shrinking: Shrinking | None = None
    difficult: int | None = None  # how many objects are marked so; None if that was not recorded
    # How many samples' images are grey; None if that was not recorded. `GREY_FILE` is left out for all and for none.
    grey: int | None = None


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def class_ids_checksum(classes: list[dict[str, Any]]) -> str:
    """Labels are positions in this order. The names are left out, so that they can be corrected."""
    return Checksum(msgspec.json.encode([str(each["id"]) for each in classes])).hexdigest()


def has_area(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1]))


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, Checksum).hexdigest()
