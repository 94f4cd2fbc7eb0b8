"""The names and record types of the shard format."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

FORMAT = "gses-stream"
VERSION = 1
MANIFEST = "manifest.json"
SAMPLES_FILE = "index-samples.npy"
OBJECTS_FILE = "index-objects.npy"
NAMES_FILE = "index-names.npy"
INDEX_FILES = (SAMPLES_FILE, OBJECTS_FILE, NAMES_FILE)
SHARD_PATTERN = f"shard-{'[0-9]' * 6}.tar"
MAX_SHARDS = 10**6
UNFINISHED = ".unfinished"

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

Checksum = xxhash.xxh3_64


class Header(msgspec.Struct):
    """The part of the manifest that every version has."""

    format: str
    version: int


class Shard(msgspec.Struct):
    name: str
    samples: int
    bytes: int
    xxh3: str


class Manifest(Header):
    task: str
    samples: int
    classes: list[dict[str, Any]]
    metadata: dict[str, Any]
    shards: list[Shard]
    index: dict[str, str]  # each file's checksum


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def has_area(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1]))


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, Checksum).hexdigest()
