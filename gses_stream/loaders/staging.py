"""Draws the scenes of one step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream import keys
from gses_stream.augment import painting
from gses_stream.augment.composing import Cast, Composable, compose
from gses_stream.augment.flip import Flip
from gses_stream.augment.scene import Scene, Source
from gses_stream.loaders.partners import Partners
from gses_stream.loaders.selection import Selection
from gses_stream.plan.epochs import Entry, Step
from gses_stream.store.mixture import Mixture


class Recipe(NamedTuple):
    operators: Sequence[Composable]
    size: int | None
    partners: Partners | None  # only if an operator mixes
    mixing_stops: int | None  # the epoch, where the loader overrules the operators


class Stage(Cast):
    """A `Source`'s number is a place in `entries`, where partners follow the step's own."""

    def __init__(self, data: Mixture, selection: Selection, recipe: Recipe, step: Step) -> None:
        self._data, self._selection, self._recipe, self._step = data, selection, recipe, step
        self.entries: list[Entry] = []
        self.orientations: list[int] = []
        sources = self._enter(step.entries)
        match recipe.operators:
            case []:
                self.scenes = [Scene.placed(source, recipe.size, False) for source in sources]
            case [Flip() as flip]:
                flips = flip.draw(np.array([entry.key for entry in step.entries], np.uint64)).tolist()
                self.scenes = [Scene.placed(each, recipe.size, flips[each.number]) for each in sources]
            case _:
                self.scenes = [self._composed(source) for source in sources]

    def _enter(self, entries: list[Entry]) -> list[Source]:
        rows, first = self._data.rows([entry.sample for entry in entries]), len(self.entries)
        self.entries += entries
        self.orientations += rows["orientation"].tolist()
        return list(map(Source, range(first, len(self.entries)), rows["height"].tolist(), rows["width"].tolist()))

    def _composed(self, source: Source) -> Scene:
        self.own = source
        scene = compose(self._recipe.operators, Scene.of(source), self.entries[source.number].key, self)
        scene = scene.letterboxed(self._recipe.size) if self._recipe.size else scene
        painting.check_canvas(scene.height, scene.width)
        return scene

    def mixes(self, until_epoch: int | None) -> bool:
        following, stop = self._step.following, self._recipe.mixing_stops
        stop = until_epoch if stop is None else stop
        return stop is None or following.epoch - (following.delivered == 0) < stop

    def partners(self, key: int, count: int, recent: bool) -> list[Source]:
        step, own = self._step, self.entries[self.own.number]
        if recent and self._recipe.partners:
            return self._enter(self._recipe.partners.recent(step, own, key, count))
        return self._enter([step.partner(own, keys.derive(key, turn)) for turn in range(count)])

    def boxes(self, source: Source) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        objects, _, places = self._selection.objects_of([self.entries[source.number].sample], crowds=False)
        return objects["box"], places
