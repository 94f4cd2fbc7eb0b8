"""Gives each image of a batch its own distortion, whole or as GSES.

A draw from a Gaussian KDE is one of its points, chosen uniformly, plus Gaussian noise. So a value that GSES
selects is what one fresh version of the distortion holds there, plus noise as wide as the bandwidth.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gses_stream import keys
from gses_stream.distortions.ready import (
    RUN,
    first_start,
    noise_gain,
    ready_normals,
    second_start,
    shuffled,
    with_deep_noise,
    with_noise,
)
from gses_stream.distortions.record import Distortion, Frame, Group
from gses_stream.frames import Window
from gses_stream.kernels.draws import high_half, low_half, random_bits
from gses_stream.kernels.language import (
    Fixed,
    Kernel,
    Key,
    Levels,
    Words,
    as_element,
    at,
    helper,
    lanes,
    rows,
    u16,
)
from gses_stream.kernels.launches import Column, Launches
from gses_stream.kernels.pixels import word_sum

UNCHANGED = -1
_CHANCES = 2**13
_CHANCE_BITS = 15


def _ready_chances() -> NDArray[np.uint16]:
    """Two sets of evenly spread 16-bit numbers, repeated for each channel. Their sums wrap, and so are uniform."""
    places, step = np.arange(_CHANCES), 2**16 // _CHANCES
    spread = step * places, step * places + places % step
    return np.array([shuffled(each, 2 + number) for number, each in enumerate(spread)], np.uint16).repeat(3)


@helper
def _is_selected(first_chance: int, second_chance: int, threshold: int) -> bool:
    return u16(word_sum(first_chance, second_chance) >> u16(16 - _CHANCE_BITS)) < u16(threshold)


@helper
def _smoothed_byte(drawn: int, first_normal: int, second_normal: int, gain: int) -> int:
    return with_noise(drawn, first_normal, second_normal, gain, 1)


@Kernel
def select_and_smooth(
    drawn: Levels,
    image: Levels,
    count: int,
    threshold: int,
    gain: int,
    chances: Words,
    normals: Words,
    key: Key,
    peak: Fixed,
) -> None:
    for run in rows((count + RUN - 1) // RUN):
        bits = random_bits(key, 2 * run)
        first_chance = at(chances, 3 * (high_half(bits) % _CHANCES))
        second_chance = at(chances, 3 * (_CHANCES + RUN + low_half(bits) % _CHANCES))
        bits = random_bits(key, 2 * run + 1)
        first_normal = at(normals, first_start(bits))
        second_normal = at(normals, second_start(bits))
        values = at(drawn, run * RUN)
        originals = at(image, run * RUN)
        for j in lanes(min(count - run * RUN, RUN)):
            selected = as_element(drawn, peak if _is_selected(first_chance[j], second_chance[j], threshold) else 0)
            original = originals[j]
            if peak == 255:
                noisy = as_element(drawn, _smoothed_byte(values[j], first_normal[j], second_normal[j], gain))
            else:
                noisy = as_element(drawn, with_deep_noise(values[j], first_normal[j], second_normal[j], gain))
            values[j] = as_element(drawn, original ^ ((original ^ noisy) & selected))


_SELECTIONS: dict[type, Kernel] = {
    np.uint8: select_and_smooth.variant(np.uint8, peak=255),
    np.uint16: select_and_smooth.variant(np.uint16, peak=65535),
}


class Kde(NamedTuple):
    tau: float
    bandwidth: float


class Changes(NamedTuple):
    """Everything that decides the distorted pixels of some images."""

    distortions: Sequence[Distortion]
    kind: Column  # a place among them, or `UNCHANGED`
    severity: Column
    key: Column
    kde: Kde | None = None  # None makes whole versions
    for_pairs: bool = False  # of a restorer's inputs, where windows of one image that share a key still draw apart
    grey: NDArray[np.bool_] | None = None  # which of those are grey images, and so stay grey

    def take(self, rows: Column) -> "Changes":
        columns, grey = (self.kind[rows], self.severity[rows], self.key[rows]), self.grey
        return Changes(self.distortions, *columns, self.kde, self.for_pairs, None if grey is None else grey[rows])

    def described(self) -> tuple[list[Any], list[Any]]:
        """Each image's distortion by name, and its severity; None for both where it is unchanged."""
        names = np.array([*(each.name for each in self.distortions), None], object)
        severities = self.severity.astype(object)
        severities[self.kind == UNCHANGED] = None
        return names[self.kind].tolist(), severities.tolist()

    def flags(self, name: str) -> NDArray[np.bool_]:
        """Whether each image's distortion has this field set."""
        return np.asarray(np.array([bool(getattr(each, name)) for each in self.distortions])[self.kind])

    def _groups(self, whole: Group) -> Iterator[tuple[Distortion, Group]]:
        if not isinstance(self.kind, np.ndarray):
            yield self.distortions[self.kind], whole
            return
        order, start, frame = self.kind.argsort(kind="stable"), 0, whole.within
        framing = (*frame[:2], *frame.held, *frame.shown) if frame else ()
        columns, own_keys = np.array([*whole[:6], *framing]).take(order, axis=1), whole.key[order]
        for distortion, count in zip(self.distortions, np.bincount(self.kind).tolist(), strict=False):
            if count:
                own, key = columns[:, start : start + count], own_keys[start : start + count]
                values, key = (own[:, 0].tolist(), int(key[0])) if count == 1 else (list(own), key)
                within = Frame(values[6], values[7], Window(*values[8:12]), Window(*values[12:])) if frame else None
                yield distortion, Group._make([*values[:6], key, within, whole.levels])
            start += count

    def draw(
        self,
        launches: Launches,
        out: Column,
        image: Column,
        height: Column,
        width: Column,
        chain: Column,
        within: Frame | None = None,
        levels: type = np.uint8,
    ) -> None:
        """Distorts every value. None of the images may be `UNCHANGED`."""
        key = keys.derive(self.key, keys.Use.VERSION) if self.kde else self.key
        whole = Group(out, image, height, width, chain, self.severity, key, within, levels)
        for distortion, group in self._groups(whole):
            add = distortion.sample if self.kde else distortion.version or distortion.sample
            add(launches, group)  # type: ignore[misc]
        if isinstance(chain, np.ndarray):
            area = within.shown.height * within.shown.width if within else height * width
            launches.weigh(chain, np.array([each.cost for each in self.distortions])[self.kind] * area)

    def select(
        self, launches: Launches, drawn: Column, image: Column, count: Column, chain: Column, levels: type = np.uint8
    ) -> None:
        """For GSES: smooths the drawn values that it selects, and puts the image's back in the place of the others."""
        if self.kde:
            kde = round(self.kde.tau * 2**_CHANCE_BITS), noise_gain(self.kde.bandwidth)
            draws = *map(launches.constant, (_ready_chances, ready_normals)), keys.derive(self.key, keys.Use.KDE)
            launches.add(_SELECTIONS[levels], chain, drawn, image, count, *kde, *draws)

    def add(self, launches: Launches, out: Column, image: Column, height: Column, width: Column, chain: Column) -> None:
        """For whole 8-bit images."""
        self.draw(launches, out, image, height, width, chain)
        self.select(launches, out, image, 3 * height * width, chain)
