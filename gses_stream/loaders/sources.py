"""From stored images to those that scenes show: read, turned upright, distorted, cropped, and kept for partners."""

from collections import deque
from typing import NamedTuple

import numpy as np

from gses_stream import columns
from gses_stream.columns import Integers, where
from gses_stream.distortions.changes import Changes
from gses_stream.frames import UPRIGHT, Orientation, Window
from gses_stream.kernels.launches import Buffer, Launches
from gses_stream.render.distorting import distorted
from gses_stream.render.images import Images, image_bytes
from gses_stream.store.mixture import Mixture
from gses_stream.store.reader import Rows

_KEPT_BYTES = 2**29


class Sources(NamedTuple):
    sample: Integers
    side: Integers
    exif: Integers
    height: Integers  # of the upright image
    width: Integers
    stages: tuple[Changes, ...]
    part: Window | None = None  # what is read and distorted, if not all
    crop: Window | None = None  # what the scene shows of the image, if not all
    least_side: Integers | None = None  # a smaller crop is mirrored out to this

    @classmethod
    def of(cls, samples: Integers, rows: Rows, stages: tuple[Changes, ...]) -> "Sources":
        exif, height, width = np.array([rows["orientation"], rows["height"], rows["width"]], np.int64)
        return cls(samples, samples * 0, exif, height, width, stages)

    @property
    def stored(self) -> tuple[Integers, ...]:
        return self.sample, self.side, self.exif, self.height, self.width

    def take(self, rows: Integers) -> "Sources":
        windows = [None if each is None else each.take(rows) for each in (self.part, self.crop, self.least_side)]
        stages = tuple([each.take(rows) for each in self.stages])
        return Sources._make([*[each[rows] for each in self.stored], stages, *windows])

    @property
    def versions(self) -> Integers:
        """Within an epoch a sample has at most one mutation, so this tells whole images apart."""
        return 2 * self.sample + sum(each.kind >= 0 for each in self.stages)


class KeptImages:
    """An epoch's recent images after GSES, which spares decoding partners again. Jobs are rendered in their order."""

    def __init__(self) -> None:
        self.places: dict[int, tuple[Buffer, int]] = {}  # by version
        self._buffers: deque[tuple[int, Buffer, list[int]]] = deque()  # each with its last useful position

    def keep(self, buffer: Buffer, versions: list[int], offsets: list[int], start: int, useful_until: int) -> None:
        self.places.update([(version, (buffer, offset)) for version, offset in zip(versions, offsets, strict=True)])
        self._buffers.append((useful_until, buffer, versions))
        while self._buffers and (
            self._buffers[0][0] < start or sum(each.size for _, each, _ in self._buffers) > _KEPT_BYTES
        ):
            for version in self._buffers.popleft()[-1]:
                del self.places[version]


class Reading:
    """A job's files, and `images` for each source. If it `shares`, sources that are alike are made once."""

    def __init__(
        self,
        launches: Launches,
        data: Mixture,
        levels: type,
        sources: Sources,
        chains: Integers,
        shares: bool,
        kept: KeptImages | None,
    ) -> None:
        self._launches, self._data, self._levels = launches, data, levels
        self.fresh: tuple[Buffer, list[int], list[int]] | None = None  # for `KeptImages.keep`
        if shares:
            stages = [column for each in sources.stages for column in (each.kind, each.key)]
            firsts, places = columns.distinct(sources.sample, sources.side, *sources.part or (), *stages)
            alike = sources.take(firsts)
            images = self._kept_or_made(alike, kept) if kept else self._made(alike, np.arange(len(firsts)))
            images = images.take(places)._replace(chain=chains)
            launches.wait()
        else:
            images = self._made(sources, chains)
        if sources.crop:
            images = images.window(sources.crop.within(sources.part) if sources.part else sources.crop)
        if (least := sources.least_side) is not None and len(
            small := where(np.minimum(images.height, images.width) < least)
        ):
            larger = Images.temporary(launches, least[small], least[small], chains[small], levels)
            images.take(small).copy(launches, larger)
            images = images.replaced(small, larger)
        self.images = images

    def _kept_or_made(self, sources: Sources, kept: KeptImages) -> Images:
        launches, versions = self._launches, sources.versions
        places = list(map(kept.places.get, versions.tolist()))
        addresses = np.array([launches.within(place[0]) + place[1] if place else -1 for place in places])
        missing = where(addresses < 0)
        read = missing if len(missing) else np.arange(1)  # DALI refuses an empty batch
        made = self._made(sources.take(read), np.arange(len(read)))
        if len(missing):
            buffer, addresses[missing] = launches.output(image_bytes(made.height, made.width, self._levels))
            made.copy(launches, Images.packed(addresses[missing], made.height, made.width, made.chain, self._levels))
            launches.weigh(made.chain, made.height * made.width // 4)
            self.fresh = buffer, versions[missing].tolist(), (addresses[missing] - launches.within(buffer)).tolist()
        return Images.packed(addresses, sources.height, sources.width, addresses, self._levels)

    def _read(self, sources: Sources) -> tuple[Integers, Window]:
        """The address of each source's decoded file, and the window of the image that it holds."""
        data, count = self._data, len(sources.sample)
        files, places, read = sources, slice(None), Window(0, 0, sources.height, sources.width)
        if sources.part is None:
            self.encoded, held = data.read_members(sources.sample), read
        else:
            read = data.covering(sources.sample, sources.part, sources.height, sources.width)
            firsts, places = columns.distinct(sources.sample, sources.side, *read)  # type: ignore[assignment]
            files, held, count = sources.take(firsts), read.take(firsts), len(firsts)
            self.encoded = data.read_windows(files.sample, files.side, held)
        self.samples, self.sides = files.sample, files.side
        is_turned = files.exif >= 5
        self.sizes = np.where(is_turned, [held.width, held.height], [held.height, held.width])  # as they decode
        return self._launches.inputs(count)[places], read

    def _made(self, sources: Sources, chains: Integers) -> Images:
        addresses, read = self._read(sources)
        images = Images.packed(addresses, read.height, read.width, chains, self._levels)
        if len(turned := where(sources.exif != UPRIGHT)):
            orientation, own = Orientation.of_exif(sources.exif[turned]), images.take(turned)
            stored = Images.packed(own.address, *orientation.size(own.height, own.width), own.chain, self._levels)
            images = images.replaced(turned, stored.copied(self._launches, orientation))
        if sources.part:
            images = images.window(sources.part.within(read))
        return distorted(self._launches, images, sources.stages)
