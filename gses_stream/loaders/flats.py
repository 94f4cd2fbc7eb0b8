"""Paints the flattened parts of large photos' scenes at their working size, where a distortion keeps its strength."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gses_stream.columns import Integers, where
from gses_stream.distortions.changes import UNCHANGED
from gses_stream.geometry.maps import Map, then
from gses_stream.geometry.outlines import Reals
from gses_stream.kernels.launches import Launches
from gses_stream.loaders.framing import WORKING_SIDE, working_sizes
from gses_stream.loaders.sources import Sources
from gses_stream.loaders.spec import Spec
from gses_stream.render.filters import CUBIC
from gses_stream.render.flattening import inner_scenes, is_flattened
from gses_stream.render.images import Images
from gses_stream.render.resample import resized
from gses_stream.render.scenes import PIECES, Change, Flat, Marks, Scenes, unchanged, unforeseen

_SLACK = 1e-6


def _stretched(launches: Launches, images: Images, old: Integers, new: Integers) -> Images:
    """From canvases of the `old` sides. Antialiasing would smooth a distortion that is already at its size."""
    if not len(rows := where((old != new).any(axis=0))):
        return images
    own, step = images.take(rows), (old / new)[::-1, rows]
    height, width = np.array([own.height, own.width]) // old[:, rows] * new[:, rows]
    out = Images.temporary(launches, height, width, own.chain, own.levels)
    resized(launches, own, out, step / 2, step, 0 * rows + CUBIC)
    launches.weigh(own.chain, height * width)
    return images.replaced(rows, out)


def _at_full_size(
    change: Change,
    items: Integers,
    sides: Integers,
    working: Integers,
    launches: Launches,
    views: Sequence[Images],
    rows: Integers,
) -> list[Images]:
    """A user's step may count on its image's size."""
    full, small = sides[:, rows], working[:, rows]
    given = [_stretched(launches, each, small, full) for each in views]
    changed = zip(views, given, change(launches, given, items[rows]), strict=True)
    return [view if new is old else _stretched(launches, new, full, small) for view, old, new in changed]


def _scales(marks: Marks) -> Reals:
    return np.asarray(np.hypot(marks.move[0, :2], marks.move[1, :2]).max(axis=0))


def _shown(scenes: Scenes, longer: Integers) -> Reals:
    """For each scene, the least longer side at which it shows a large photo. It is 0 with any other image."""
    marks, least = scenes.marks.take(where(scenes.marks.spent == 0)), np.full(len(scenes.height), np.inf)
    sides = longer[(pieces := marks.take(where(marks.layer == PIECES))).item]
    np.minimum.at(least, pieces.owner, (sides > WORKING_SIDE) * sides * _scales(pieces))
    for inner, own in inner_scenes(scenes, marks):
        np.minimum.at(least, own.owner, _shown(inner, longer) * _scales(own))
    return np.where(np.isfinite(least), least, 0)


def _working(scenes: Scenes, change: Change, own: Marks, longer: Integers, is_distorted: Any) -> Integers:
    """No image on a canvas falls below its own working size. A user's step gets all that an undistorted one has."""
    sides, pieces = np.array([scenes.height, scenes.width]), scenes.pieces
    if change is unforeseen:
        return sides
    may_shrink = np.bincount(pieces.owner, is_distorted[pieces.item] | (change is unchanged), len(own.item)) > 0
    shown = np.maximum(_shown(scenes, longer), WORKING_SIDE)
    least = np.ceil(sides.max(axis=0) * WORKING_SIDE / shown - _SLACK)
    return np.where(may_shrink & (least < sides.max(axis=0)), working_sizes(sides, own.move, least), sides)


def _shrunk(scenes: Scenes, longer: Integers, is_distorted: Any) -> Scenes:
    marks, layers = scenes.marks._replace(item=scenes.marks.item.copy(), move=scenes.marks.move.copy()), {}
    for number, flat in scenes.layers.items():
        if not (isinstance(flat, Flat) and flat.scenes and len(rows := where((marks.layer == number) > marks.spent))):
            continue
        own = marks.take(rows := rows[marks.item[rows].argsort()])
        inner, change = flat.scenes.take(own.item), flat.change
        sides, working = np.array([inner.height, inner.width]), _working(inner, change, own, longer, is_distorted)
        down, across = sides / working
        filters = inner.marks.filter | (own.filter * (working != sides).any(axis=0))[inner.marks.owner]
        # Without its layers, or the resize would flatten it again.
        bare = Scenes(inner.height, inner.width, inner.marks._replace(filter=filters), {})
        small = bare.resized(*working)._replace(layers=inner.layers)
        if change is not unchanged:
            change = functools.partial(_at_full_size, change, own.item, sides, working)
        layers[number] = flat._replace(scenes=_shrunk(small, longer, is_distorted), change=change)
        marks.move[..., rows] = then(Map(xx=across, yy=down).table(len(rows)), own.move)
        marks.item[rows] = np.arange(len(rows))
    return scenes._replace(marks=marks, layers={**scenes.layers, **layers})


def with_working_flats(scenes: Scenes, spec: Spec[Any], sources: Sources) -> Scenes:
    """For scenes that are about to be painted. Their pieces, and so their labels, stay as they are."""
    if not is_flattened(scenes) or any(each.at == "stored" for each in spec.distorters):
        return scenes
    if (longer := np.maximum(sources.height, sources.width)).max() <= WORKING_SIDE:
        return scenes
    is_distorted = np.zeros(len(longer), bool)
    for distorter, changes in zip(spec.distorters, sources.stages, strict=True):
        is_distorted |= (changes.kind != UNCHANGED) & distorter.is_at_working_size
    return _shrunk(scenes, longer, is_distorted)
