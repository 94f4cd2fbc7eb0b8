"""Opens a folder of shards, and reads samples from it by position."""

import os
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from gses_stream.errors import DataError
from gses_stream.records import Id
from gses_stream.store import layout

_NAME = msgspec.json.Decoder(tuple[Id, str])


def _read_manifest(folder: Path) -> layout.Manifest:
    path = folder / layout.MANIFEST
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder; name the one that `gses-stream convert` wrote")
    if not path.is_file():
        if (folder / layout.UNFINISHED).exists():
            raise DataError(f"the conversion into {folder} has not finished; if it was stopped, run it again")
        raise DataError(f"{folder} holds no shards (it has no {layout.MANIFEST}); make them with `gses-stream convert`")
    try:
        text = path.read_text(encoding="utf-8-sig")
        header = msgspec.json.decode(text, type=layout.Header)
        if (header.format, header.version) != (layout.FORMAT, layout.VERSION):
            raise DataError(
                f"{folder} is in the format {header.format} {header.version}, and this release reads "
                f"{layout.FORMAT} {layout.VERSION}; upgrade gses-stream"
            )
        return msgspec.json.decode(text, type=layout.Manifest)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DataError(f"{path} is damaged, or is not a gses-stream manifest: {error}") from error


class Dataset:
    def __init__(self, folder: Path) -> None:
        self.manifest = _read_manifest(folder)
        self.folder = folder.absolute()  # the program may change directory later
        self.shard_paths = [self._existing(shard.name) for shard in self.manifest.shards]
        for path, shard in zip(self.shard_paths, self.manifest.shards, strict=True):
            if (size := path.stat().st_size) != shard.bytes:
                raise DataError(f"{path} has {size:,} bytes, and the manifest says {shard.bytes:,}")
        self.samples, self.objects, self._names = (self._map_index(name) for name in layout.INDEX_FILES)
        self.fingerprint = self.manifest.index[layout.SAMPLES_FILE]  # covers every member's checksum

    def _existing(self, name: str) -> Path:
        if Path(name).name != name or not (self.folder / name).is_file():
            raise DataError(f"{name} is missing from {self.folder}")
        return self.folder / name

    def _map_index(self, name: str) -> NDArray[np.void]:
        path = self._existing(name)
        if layout.file_checksum(path) != self.manifest.index.get(name):
            raise DataError(f"{path} is damaged, or belongs to another dataset: its checksum is not the manifest's")
        return np.asarray(np.load(path, mmap_mode="r"))

    def __len__(self) -> int:
        return len(self.samples)

    def names(self, samples: NDArray[np.void]) -> list[tuple[Id, str]]:
        """Each sample's image id and source file."""
        return [_NAME.decode(self._names[start : start + count].data) for start, count in samples["name"].tolist()]

    def objects_of(self, samples: NDArray[np.void]) -> tuple[NDArray[np.void], NDArray[np.intp]]:
        """The objects of all these samples, and for each its sample's place among them."""
        starts, counts = (samples["objects"][field].astype(np.intp) for field in ("start", "count"))
        owners = np.arange(len(samples)).repeat(counts)
        return self.objects[np.arange(len(owners)) + (starts - (counts.cumsum() - counts))[owners]], owners

    def read_images(self, samples: NDArray[np.void]) -> list[NDArray[np.uint8]]:
        images: list[NDArray[np.uint8]] = []
        for shard, member in zip(samples["shard"].tolist(), samples["image"].tolist(), strict=True):
            try:
                images.append(_read_member(self.shard_paths[shard], *member))
            except OSError as error:
                _, source = self.names(samples)[len(images)]
                raise DataError(f"cannot read {source!r} from {self.shard_paths[shard]}: {error}") from error
        return images


def _read_member(path: Path, offset: int, size: int, checksum: int) -> NDArray[np.uint8]:
    # Opened for each read: that costs microseconds, and any number of shards then needs one descriptor.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)
    if layout.Checksum(content).intdigest() != checksum:
        raise OSError("its checksum is wrong, so the shard is damaged or was replaced")
    return np.frombuffer(content, np.uint8)
