"""One run of the pipeline: a batch, or several small ones. Making a job does all but the pixels, and lists those."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic

import numpy as np

from gses_stream import keys
from gses_stream.columns import Integers, where
from gses_stream.dali.decoding import BLANK
from gses_stream.dali.tensors import Tensors
from gses_stream.distortions.changes import UNCHANGED
from gses_stream.errors import GsesError, OptionError, SampleError
from gses_stream.frames import Window
from gses_stream.kernels.launches import Launches
from gses_stream.labels.fields import image_columns
from gses_stream.loaders.fetching import Fetch, Supply
from gses_stream.loaders.flats import with_working_flats
from gses_stream.loaders.framing import Framing, Rules, framed
from gses_stream.loaders.midway import Midway, rehearsed, whole_pieces
from gses_stream.loaders.partners import Partners
from gses_stream.loaders.sources import KeptImages, Reading
from gses_stream.loaders.spec import AnySample, Draft, Rendered, Spec
from gses_stream.ops.distorting import Corrupt
from gses_stream.ops.operator import compose
from gses_stream.plan.epochs import Position, Step, Usable
from gses_stream.render.distorting import Distorting
from gses_stream.render.erasing import refine_erasures
from gses_stream.render.flattening import Painter, SourceImages, is_flattened, paint, source_pieces
from gses_stream.render.images import Images
from gses_stream.render.layout import Layout, Painted
from gses_stream.render.regions import Canvases
from gses_stream.render.scenes import Marks, Scenes, check_canvases


def unstackable(reason: str) -> OptionError:
    """Padding them would silently change a model's scores."""
    remedy = "pass batch_size=1, or size= for crops, or end augment with gs.Resize(exact=...)"
    return OptionError(f"the images {reason}, so they cannot be stacked; {remedy}")


def _pictures(spec: Spec[Any], composed: Scenes) -> Window:
    """Where these canvases lie once finished, which leaves out a letterbox's bars."""
    starts, ends = spec.finish(Scenes.of(composed.height, composed.width)).pieces.outlines.pixels()
    return Window(*starts[::-1], *(ends - starts)[::-1])


def _draft(spec: Spec[Any], steps: Sequence[Step], partners: Partners, is_rehearsal: bool = False) -> Draft:
    bounds = [0, *itertools.accumulate(len(step.entries.sample) for step in steps)]
    scenes, sample_keys, sources = spec.start(partners.entries)
    composed = compose(spec.operators, scenes, partners.draws(sample_keys))
    scenes, sources = spec.finish(composed), spec.with_greyness(sources)
    for distorter, changes in zip(spec.distorters, sources.stages, strict=True):
        if distorter.at == "output":
            own, crop = changes.take(slice(bounds[-1])), partners.entries.crop[: bounds[-1]]
            own = own._replace(key=np.where(crop, keys.derive(own.key, crop), own.key))  # a pair's crops share one
            scenes = scenes.with_layer(Distorting(own), where(own.kind != UNCHANGED), _pictures(spec, composed))
    layout = Layout.of(bounds, scenes.height, scenes.width, 1 if spec.stacks else spec.stride)
    check_canvases(max(spec.scales) * layout.height, max(spec.scales) * layout.width)
    if (
        spec.stacks
        and not is_rehearsal
        and np.count_nonzero(layout.height * layout.width - scenes.height * scenes.width)
    ):
        raise unstackable("differ in size after augment")
    if len(partners.entries.sample) > bounds[-1]:
        sources = spec.with_greyness(spec.start(partners.entries).sources)
    scenes, pieces = with_working_flats(scenes, spec, sources), scenes.pieces
    shown = pieces.take(where(pieces.is_shown))
    return Draft(partners.entries, sources, scenes, shown, layout, partners.shares, partners.carried)


def _framing(spec: Spec[Any], draft: Draft, shown: Marks) -> tuple[Framing, Integers]:
    """Of each view's pieces in turn, with their chains."""
    views, before = len(spec.scales), [each for each in spec.distorters if each.at != "output"]
    rows = np.concatenate([shown.item + view * len(draft.entries.sample) for view in range(views)])
    sources, pieces = (
        draft.sources._replace(stages=draft.sources.stages[: len(before)]),
        Marks.joined([shown] * views),
    )
    is_fixed = any(each.fixed or (isinstance(each, Corrupt) and views == 1) for each in before)
    rules = Rules(any(each.at == "stored" for each in before), spec.shares_whole_images, views > 1, is_fixed)
    return framed(sources.take(rows), pieces, rules), pieces.owner


def _painted(
    launches: Launches, spec: Spec[Any], draft: Draft, views: Sequence[SourceImages], shown: Marks
) -> list[list[Painted]]:
    """Each view's batches, from its images of those pieces."""
    layout, dtype, outs, outputs = draft.layout, spec.writer.stored_as, [], []
    for scale in spec.scales:
        size = scale * layout.height, scale * layout.width
        painted, addresses = layout.allocate(launches, dtype, 3, *size)
        outs.append(Canvases(addresses, *size, dtype))
        outputs.append(painted)
    if shown is not draft.shown:
        Painter.of(launches, views, shown).paint(draft.scenes, outs, spec.writer)
    else:
        paint(launches, draft.scenes, views, outs, spec.writer)
    refine_erasures(launches, draft.scenes, outs[0], spec.scales[0])
    return outputs


class Job(Generic[AnySample]):
    def __init__(
        self,
        spec: Spec[AnySample],
        device: Any,
        steps: Sequence[Step],
        usable: Usable | None,
        mixing_stops: int | None,
        kept: KeptImages,
        supply: Supply,
    ) -> None:
        """The steps are of one epoch, and so are the `kept` images. `device` is a `Device` and a `Delivery`."""
        self._spec, self._device, self.step_count = spec, device, len(steps)
        self._launches = launches = Launches(device)
        new_partners = functools.partial(Partners, spec, steps, usable, mixing_stops)  # type: ignore[arg-type]
        epoch, partners = steps[0].epoch, new_partners()
        entries, rehearsal = partners.entries, rehearsed(spec, epoch.number)
        if rehearsal:
            shown = whole_pieces(draft := _draft(rehearsal, steps, partners, is_rehearsal=True))
        else:
            draft = _draft(spec, steps, partners)
            shown = source_pieces(draft.scenes) if is_flattened(draft.scenes) else draft.shown
        shares = len(draft.entries.sample) > len(entries.sample) or epoch.plan.crops > 1
        self._fetch = fetch = Fetch(launches, spec.data, np.uint8 if spec.bits == 8 else np.uint16, supply)
        none = np.arange(0)
        images, placings, fresh = Images.packed(none, none, none, none, fetch.levels), None, None
        if len(shown.item):
            framing, chains = _framing(spec, draft, shown)
            recent = kept if partners.reach else None
            reading = Reading(launches, fetch, framing.sources, chains, shares, recent, spec.is_grey)
            images, placings, fresh = framing.shown(launches, reading.images), framing.placings, reading.fresh
        views = SourceImages.of(images, spec.scales, placings)
        self._rest: tuple[Midway, Sequence[Step], Callable[..., Partners]] | None = None
        if rehearsal:
            self._rest = Midway(spec, draft, launches, views, shown), steps, new_partners
        else:
            self._list_batches(launches, steps, draft, views, shown)
        self.encoded, self.windows, self.hits, self.misses = fetch.encoded, fetch.windows, fetch.hits, fetch.misses
        self.size = fetch.bytes + launches.temporary_bytes + launches.output_bytes
        self.cache_mark = supply.cache.mark if supply.cache else 0
        if fresh:  # last, since a job that fails is never rendered
            last = max(int(entries.position.max()), partners.reach)
            kept.keep(*fresh, steps[0].start, last + partners.reach)

    def _list_batches(
        self, launches: Launches, steps: Sequence[Step], draft: Draft, views: Sequence[SourceImages], shown: Marks
    ) -> None:
        spec, outputs = self._spec, _painted(launches, self._spec, draft, views, shown)
        labels, records = spec.labels(launches, draft), spec.records(draft)
        fields = image_columns(spec.fields, spec.data, draft.entries.sample[: len(records)], draft.layout)
        self._batches = deque(
            (step.following, Rendered(own_views, own_labels, records[rows], spec.writer, self._device, own_fields))
            for step, own_labels, own_fields, rows, *own_views in zip(
                steps, labels, fields, draft.layout.batches, *outputs, strict=True
            )
        )

    def _render_rest(
        self, midway: Midway, steps: Sequence[Step], new_partners: Callable[..., Partners], stream: int
    ) -> None:
        launches, render = Launches(self._device), functools.partial(self._device.render, inputs=[], stream=stream)
        draft = _draft(self._spec, steps, new_partners(midway.carried, functools.partial(midway.transformed, render)))
        self._list_batches(launches, steps, draft, midway.views(launches), midway.pieces)
        self._done = render(launches)

    def fault(self, place: int, reason: str) -> SampleError:
        """Of the file at this place in `encoded`."""
        return self._fetch.fault(place, reason)

    def render(self, images: Tensors, stream: int) -> None:
        """The images last only for the call. Kernels trust their sizes, so those are checked here."""
        self._device.use()
        if len(images.addresses) != len(self.encoded):
            raise GsesError("DALI has skipped a run")  # only after a failure, which is reported first
        if len(wrong := where((images.shapes[:2] != self._fetch.sizes).any(axis=0) | (images.shapes[2] != 3))):
            place = int(wrong[0])
            raise self.fault(place, f"it decodes to {tuple(images.shapes[:, place].tolist())}, not to its indexed size")
        inputs = [] if self.encoded[0] is BLANK else images.addresses.tolist()
        self._done = self._device.render(self._launches, inputs, stream)
        del self._launches
        if rest := self._rest:
            self._rest = None
            self._render_rest(*rest, stream)

    @property
    def has_batches(self) -> bool:
        return bool(self._batches)

    def next_batch(self) -> tuple[Any, list[AnySample], Position]:
        """The batch, its records, and the position after it."""
        if len(self._batches) == self.step_count:
            self._device.wait(self._done)
            # They hold files, and other jobs' images. Not sooner: if decoding fails, `render` gets the next job's.
            del self._fetch, self.encoded
        following, rendered = self._batches.popleft()
        form = self._spec.shown if self._spec.is_preview else self._spec.collate
        return form(rendered), rendered.samples, following
