"""Distorts some of a batch's images, or windows of them, at any depth."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from gses_stream import keys
from gses_stream.columns import Integers, where
from gses_stream.distortions.changes import UNCHANGED, Changes
from gses_stream.distortions.record import Frame
from gses_stream.frames import Window
from gses_stream.geometry.maps import Map
from gses_stream.kernels.launches import Launches
from gses_stream.render.depths import Stretch, converted, with_change
from gses_stream.render.grey import keep_grey
from gses_stream.render.images import Images
from gses_stream.render.regions import Regions
from gses_stream.render.resample import resample
from gses_stream.render.scenes import PixelStep

_JPEG_GRID = 16
_WHOLE = 2**20  # a margin that takes in any image


class Context(NamedTuple):
    """What gives some windows the law that they would have in whole images."""

    held: Window  # what `distorted` must be given
    frames: tuple[Frame, ...]  # one for each stage

    @classmethod
    def of(cls, stages: Sequence[Changes], windows: Window, height: Integers, width: Integers) -> "Context":
        frames = []
        for changes in stages[::-1]:
            frames.append(Frame(height, width, held := _held(changes, windows, height, width), windows))
            windows = held
        return cls(windows, tuple(frames[::-1]))


def _held(changes: Changes, shown: Window, height: Integers, width: Integers) -> Window:
    reaches = np.array([*(_WHOLE if each.reach is None else each.reach for each in changes.distortions), 0])
    grid = np.where(changes.kind != UNCHANGED, _JPEG_GRID, 1)
    held = np.array(shown.grown(reaches[changes.kind], grid, height, width))
    for kind in set(changes.kind.tolist()) - {UNCHANGED}:
        if reads := changes.distortions[kind].reads:
            own = where(changes.kind == kind)
            held[:, own] = reads(shown.take(own), height[own], width[own], changes.severity[own])
    return Window(*held)


def _packed(launches: Launches, images: Images) -> Images:
    loose = where(images.stride != 3 * images.width)
    return images.replaced(loose, images.take(loose).copied(launches)) if len(loose) else images


def _placed(changes: Changes, frame: Frame) -> tuple[Changes, Changes, Frame]:
    """The changes with the keys to draw by and to select by, and the frame with all that is computed as `shown`.

    Only a distortion that follows the frame counts its draws from the whole image's corner. The selection never does.
    """
    follows = changes.flags("reads")
    frame = frame._replace(shown=frame.shown.where(follows, frame.held))
    if not changes.for_pairs:
        return changes, changes, frame
    top, left, _, _ = frame.shown
    drawing = changes._replace(key=keys.derive(changes.key, top * ~follows, left * ~follows))
    return drawing, changes._replace(key=keys.derive(changes.key, top, left)), frame


def _through(launches: Launches, images: Images, changes: Changes, frame: Frame | None) -> Images:
    """Of 16-bit images, either all the distortions take that depth or none does."""
    drawing, selecting, computed = _placed(changes, frame) if frame else (changes, changes, None)
    stretch = None
    if images.levels is np.uint16 and not changes.flags("takes_16_bits").all():
        stretch = Stretch.of(launches, images, changes.flags("is_linear"), changes.flags("is_sparse"))
    given = stretch.shallow(launches, images) if stretch else (images := _packed(launches, images))
    own = images.window(computed.shown.within(computed.held)) if computed else images
    out = Images.temporary(launches, own.height, own.width, own.chain, given.levels)
    drawing.draw(launches, out.address, given.address, images.height, images.width, own.chain, computed, given.levels)
    out = stretch.deep(launches, out, own) if stretch else out
    if changes.kde:
        originals = _packed(launches, own).address
        selecting.select(launches, out.address, originals, own.height * out.stride, own.chain, own.levels)
    if changes.grey is not None and len(grey := where(changes.grey)):
        keep_grey(launches, out.take(grey), images.take(grey))
    return out.window(frame.shown.within(computed.shown)) if frame and computed else out


def _alike(changes: Changes, levels: type) -> list[Integers]:
    """The rows that change, parted by the depth at which their distortions compute."""
    chosen = where(changes.kind != UNCHANGED)
    if levels is not np.uint16:
        return [chosen]
    is_deep = changes.flags("takes_16_bits")[chosen]
    return [chosen[is_deep], chosen[~is_deep]]


def distorted(launches: Launches, images: Images, stages: Sequence[Changes], frames: Sequence[Frame] = ()) -> Images:
    """With a context's frames, this takes what the context holds and gives its windows. Else the images are whole."""
    groups = [(place, rows) for place, each in enumerate(stages) for rows in _alike(each, images.levels) if len(rows)]
    for place, chosen in groups:
        own, frame = images.take(chosen), frames[place].take(chosen) if frames else None
        before = converted(launches, own, np.uint8) if own.levels is np.float32 else own
        after = _through(launches, before, stages[place].take(chosen), frame)
        if own.levels is np.float32:
            if frame:
                own, before = (each.window(frame.shown.within(frame.held)) for each in (own, before))
            after = with_change(launches, own, _packed(launches, before), _packed(launches, after))
        images = images.replaced(chosen, after)
    return images


@dataclass(frozen=True)
class Distorting(PixelStep):
    """Distorts the input as it has been painted. The changes have a row for each scene."""

    takes_floats: ClassVar[bool] = True

    changes: Changes

    def add(self, launches: Launches, views: Sequence[Regions]) -> None:
        own = views[0]
        painted = Images.temporary(launches, own.height, own.width, own.chain, own.dtype)
        painted.gather(launches, own.canvas, (own.stride, 1, own.plane))
        changed = distorted(launches, painted, [self.changes.take(own.item)])
        in_place = own._replace(maps=Map(x0=own.left, y0=own.top).table(len(own.chain)))
        resample(launches, in_place, changed, 0 * own.chain)
