"""What makes one loader differ from another: where its scenes start, and what it yields beside their pixels."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from gses_stream import keys, options
from gses_stream.columns import Integers
from gses_stream.distortions.changes import Changes
from gses_stream.drawing.tiles import Tile
from gses_stream.geometry.maps import Map
from gses_stream.kernels.launches import Launches
from gses_stream.labels.carried import Carried
from gses_stream.labels.fields import Columns, Field
from gses_stream.labels.kind import Labelled
from gses_stream.loaders.devices import Delivery
from gses_stream.loaders.sources import Sources
from gses_stream.ops.distorting import Mutator
from gses_stream.ops.operator import Operator
from gses_stream.ops.transform import Transform
from gses_stream.plan.epochs import Entries
from gses_stream.render.layout import Layout, Painted
from gses_stream.render.output import Writer
from gses_stream.render.scenes import Marks, Scenes
from gses_stream.store.mixture import Mixture
from gses_stream.store.records import Id


class Sample(msgspec.Struct, frozen=True, gc=False):
    """Where one sample of a batch came from, and what was done to it. `loader.last_samples` holds these records.

    Attributes:
        source: The name of the image's source file.
        image_id: The image's id in the source, a number or a text.
        distortion: The name of the last distortion that the sample got, or None if it got none.
        severity: That distortion's severity, from 1 to 5, or None.
        flipped: Whether the sample is a mirror image of its source.
        padding: Whether the sample is a repeat, which fills a rank's last batch or stands in for a bad sample.
    """

    source: str
    image_id: Id
    distortion: str | None
    severity: int | None
    flipped: bool
    padding: bool


AnySample = TypeVar("AnySample", bound=Sample)


class Start(NamedTuple):
    scenes: Scenes
    sample_keys: keys.Keys
    sources: Sources  # the entries' for the first view, then for any second


class Draft(NamedTuple):
    """A job's samples once the operators have run."""

    entries: Entries  # the samples' own, then their partners
    sources: Sources
    scenes: Scenes
    shown: Marks  # the pieces that are not cut off
    layout: Layout
    shares: NDArray[np.float64]  # of each entry in its sample's soft label
    carried: Carried | None = None

    def partners(self, names: Sequence[tuple[Id, str]]) -> list[tuple[str, ...]]:
        """For each sample, the other sources that it shows. `names` are the entries'."""
        shown, count = self.shown, len(self.scenes.height)
        partners: list[tuple[str, ...]] = [()] * count
        for owner, item in np.array([shown.owner, shown.item])[:, shown.item >= count].T.tolist():
            partners[owner] += (names[item][1],)
        return partners

    def own_moves(self) -> Map:
        """From each sample's own source to its canvas."""
        pieces, count = self.scenes.pieces, len(self.scenes.height)
        return Map.of(pieces.move.take(pieces.owner.searchsorted(np.arange(count)), -1))


class Shown(NamedTuple):
    """One sample of a preview."""

    sample: Any
    tiles: list[Tile]
    labels: dict[str, Any]


class Rendered(NamedTuple):
    """One batch, ready for its format."""

    views: list[Painted]
    labels: dict[str, Any]
    samples: list[Any]
    writer: Writer
    device: Delivery
    fields: Columns  # of the images

    def _flat(self, painted: Painted) -> torch.Tensor:
        return self.device.tensor(painted.buffer.memory).view(getattr(torch, painted.dtype.__name__))

    def whole(self, values: Painted | NDArray[Any]) -> torch.Tensor:
        """Labels as one tensor. Painted ones have planes of one size."""
        if isinstance(values, Painted):
            return self._flat(values).view(-1, *values.shapes[0, 1:].tolist())
        return self.device.send(values)

    def each(self, values: Painted | NDArray[Any], counts: list[int]) -> Sequence[torch.Tensor]:
        """Labels as a tensor for each sample, which has these numbers of objects."""
        if isinstance(values, Painted) and (values.shapes[:, 1:] != values.shapes[0, 1:]).any():
            parts = self._flat(values).split_with_sizes(values.shapes.prod(axis=1).tolist())
            return list(map(torch.Tensor.view, parts, values.shapes.tolist()))
        return self.whole(values).split_with_sizes(counts)

    def columns(self, columns: Columns) -> dict[str, Any]:
        """Of fields: a tensor for numbers, and a list for other values."""
        return {name: each.tolist() if each.dtype == object else self.whole(each) for name, each in columns.items()}

    def with_fields(self, *batch: Any) -> tuple[Any, ...]:
        return (*batch, self.columns(self.fields)) if self.fields else batch

    def stacked(self, view: int = 0) -> torch.Tensor:
        painted = self.views[view]
        return self._as_images(self._values(painted), len(painted.shapes), *painted.shapes[0].tolist())

    def images(self) -> list[torch.Tensor]:
        (painted,) = self.views
        if (painted.shapes == painted.shapes[0]).all():  # one call, where each view would cost microseconds
            return list(self.stacked().unbind())
        parts = self._values(painted).split_with_sizes(painted.shapes.prod(axis=1).tolist())
        return [self._as_images(part, *shape) for part, shape in zip(parts, painted.shapes.tolist(), strict=True)]

    def _values(self, painted: Painted) -> torch.Tensor:
        return self.device.tensor(painted.buffer.memory).view(getattr(torch, self.writer.dtype))

    def _as_images(self, values: torch.Tensor, *shape: int) -> torch.Tensor:
        """`shape` ends in the channels, the height and the width."""
        return (
            values.view(*shape[:-3], *shape[-2:], 3).movedim(-1, -3)
            if self.writer.channels_last
            else values.view(shape)
        )


@dataclass(frozen=True)
class Spec(ABC, Generic[AnySample]):
    """The reading thread uses it, so it must not refer to the loader, which could then never be dropped."""

    stacks: ClassVar[bool] = True  # a batch's scenes must have one size

    data: Mixture
    operators: Sequence[Operator]
    size: options.Size | None
    writer: Writer
    fields: Sequence[Field] = field(default=(), kw_only=True)  # of the images
    is_preview: bool = field(default=False, kw_only=True)  # its batches are `shown`, and not collated

    @cached_property
    def sides(self) -> tuple[int, int]:
        """The height and width of `size`, if there is one."""
        return options.size("size", self.size)

    @property
    def scales(self) -> tuple[int, ...]:
        """Of each view's pixels to the scene's."""
        return (1,)

    @property
    def bits(self) -> int:
        return 8

    @property
    def is_grey(self) -> bool:
        """Whether the stored images are made grey before anything else."""
        return False

    @property
    def stride(self) -> int | None:
        """As in `Layout.of`."""
        return None

    @property
    def images_a_sample(self) -> int:
        """The most that need decoding."""
        return len(self.scales) * math.prod(each.images for each in self.operators)

    @property
    def may_crop(self) -> bool:
        """It decides only how images are decoded."""
        return bool(self.size) or any(each.in_order for each in self.operators)

    @property
    def shares_whole_images(self) -> bool:
        """Whether several samples may show different parts of one entry's image."""
        return any(each.images > 1 for each in self.operators)

    @functools.cached_property
    def transforms(self) -> list[Transform]:
        return [part for each in self.operators for part in each.parts() if isinstance(part, Transform)]

    @property
    def distorters(self) -> list[Mutator]:
        """The operator behind each of the sources' stages."""
        return [each for each in self.operators if isinstance(each, Mutator)]

    def in_epoch(self, epoch: int) -> Self:
        """For what follows an operator that edits no scene."""
        return self

    @abstractmethod
    def start(self, entries: Entries) -> Start: ...

    def with_greyness(self, sources: Sources) -> Sources:
        """Tells their steps which images must stay grey. Unlike `start`, it may read the shards."""
        return sources

    def finish(self, scenes: Scenes) -> Scenes:
        """After the operators."""
        return scenes

    def objects(self, samples: Integers) -> tuple[NDArray[np.float32], Integers, Integers]:
        """As in `Surroundings`."""
        return np.empty((0, 4), np.float32), samples[:0], samples[:0]

    @abstractmethod
    def records(self, draft: Draft) -> list[AnySample]: ...

    def labels(self, launches: Launches, draft: Draft) -> Labelled:
        return [{} for _ in draft.layout.batches]

    def movable_labels(self, launches: Launches, draft: Draft) -> dict[str, Any]:
        """Those of one batch that a `Transform` must move, in their plainest form."""
        return {}

    @abstractmethod
    def collate(self, rendered: Rendered) -> Any: ...

    @abstractmethod
    def shown(self, rendered: Rendered) -> Iterator[Shown]: ...

    def _mutations(self, entries: Entries) -> tuple[Changes, ...]:
        return tuple(
            [each.changes(entries.cell, entries.pixel_key) for each in self.operators if isinstance(each, Mutator)]
        )

    def _common_fields(self, draft: Draft, moves: Map, names: list[tuple[Id, str]]) -> list[Sequence[Any]]:
        """The columns of `Sample`. The distortion is the last that a sample got."""
        count = len(draft.scenes.height)
        distortions: list[Any] = [None] * count
        severities: list[Any] = [None] * count
        for changes in draft.sources.stages:
            own_distortions, own_severities = changes.take(slice(count)).described()
            distortions = [own or earlier for own, earlier in zip(own_distortions, distortions, strict=True)]
            severities = [own or earlier for own, earlier in zip(own_severities, severities, strict=True)]
        image_ids, sources = zip(*names[:count], strict=True)
        return [
            sources,
            image_ids,
            distortions,
            severities,
            (moves.growth < 0).tolist(),
            draft.entries.padding.tolist(),
        ]
