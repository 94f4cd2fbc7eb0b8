"""Who joins a sample in a mosaic or a mix, and the decoded images that are kept for that."""

import math
import weakref
from dataclasses import dataclass

import numpy as np

from gses_stream import keys
from gses_stream.augment.mutator import Change
from gses_stream.kernels.language import Array
from gses_stream.plan.epochs import Entry, Epoch, Plan, Step

_CANDIDATES = 16
_STRIDE = 8  # entries this far apart fall to the same rank of 1, 2, 4 or 8
_SHELF_BYTES = 2**29

Version = tuple[int, Change | None]  # a sample, and what GSES does to it


@dataclass(slots=True)
class Picture:
    """An image after GSES. The job that first needs it fills it in, before any later job is rendered."""

    position: int
    size: int  # in bytes
    pixels: Array = None


class Partners:
    """Recent partners are a function of the position alone. The shelf only spares decoding them again."""

    def __init__(self, plan: Plan) -> None:
        self._count = len(plan)
        stride = math.lcm(_STRIDE, plan.streams.count if plan.streams else 1)
        self._stride = stride if self._count >= 2 * _CANDIDATES * stride else 1
        # A stream that starts anew makes its own `Epoch`, so it never meets a picture that was left unfilled.
        self._shelves: weakref.WeakKeyDictionary[Epoch, dict[Version, Picture]] = weakref.WeakKeyDictionary()

    def recent(self, step: Step, entry: Entry, key: int, count: int) -> list[Entry]:
        """Different ones among the few before the entry, or at an epoch's start after it."""
        own, reach = entry.position % self._count, _CANDIDATES * self._stride
        first = max(own - reach, own % self._stride)
        near = [each for each in range(first, min(first + reach + 1, self._count), self._stride) if each != own]
        drawn = [near.pop(keys.below(keys.derive(key, turn), len(near))) if near else own for turn in range(count)]
        partners = step.epoch.entries(np.array(drawn))
        return [each if step.usable(each.sample) else step.partner(entry, turn) for turn, each in enumerate(partners)]

    def shelf(self, step: Step) -> dict[Version, Picture]:
        return self._shelves.get(step.epoch, {})

    def shelve(self, step: Step, pictures: dict[Version, Picture]) -> None:
        """Keep those that later steps may ask for. Nothing may fail in a job's making after this."""
        oldest, room, kept = step.start - _CANDIDATES * self._stride, _SHELF_BYTES, {}
        for version, picture in sorted((self.shelf(step) | pictures).items(), key=lambda item: -item[1].position):
            if picture.position < oldest or (room := room - picture.size) < 0:
                break
            kept[version] = picture
        self._shelves[step.epoch] = kept
