"""Gives each image of a batch its own distortion, whole or as GSES.

A draw from a Gaussian KDE is one of its points, chosen uniformly, plus Gaussian noise. So a value that GSES
selects is what one fresh version of the distortion holds there, plus noise as wide as the bandwidth.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gses_stream import keys
from gses_stream.distortions.record import Distortion, Group
from gses_stream.kernels.draws import high_half, low_half, normal, random_bits
from gses_stream.kernels.language import Bytes, Kernel, Key, at, f32, helper, i32, lanes, rows, u8
from gses_stream.kernels.launches import Column, Launches
from gses_stream.kernels.pixels import nearest_level

UNCHANGED = -1


@helper
def _kde_draw(level: int, bandwidth: float, half_bits: int) -> int:
    return nearest_level(f32(level) + bandwidth * normal(half_bits))


@Kernel
def select_and_smooth(
    drawn: Bytes, image: Bytes, height: int, width: int, threshold: int, bandwidth: float, key: Key
) -> None:
    for y in rows(height):
        for x in lanes(width):
            position = y * width + x
            pixel = at(drawn, 3 * position)
            original = at(image, 3 * position)
            first = random_bits(key, 2 * position)
            second = random_bits(key, 2 * position + 1)
            red = original[0]
            green = original[1]
            blue = original[2]
            new_red = _kde_draw(pixel[0], bandwidth, low_half(first))
            new_green = _kde_draw(pixel[1], bandwidth, high_half(second))
            new_blue = _kde_draw(pixel[2], bandwidth, low_half(second))
            selected = high_half(first) < i32(threshold)
            pixel[0] = u8(new_red if selected else red)
            pixel[1] = u8(new_green if selected else green)
            pixel[2] = u8(new_blue if selected else blue)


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

    def take(self, rows: Column) -> "Changes":
        return Changes(self.distortions, self.kind[rows], self.severity[rows], self.key[rows], self.kde)

    def described(self) -> tuple[list[Any], list[Any]]:
        """Each image's distortion by name, and its severity; None for both where it is unchanged."""
        names = np.array([*(each.name for each in self.distortions), None], object)
        severities = self.severity.astype(object)
        severities[self.kind == UNCHANGED] = None
        return names[self.kind].tolist(), severities.tolist()

    def _groups(self, whole: Group) -> Iterator[tuple[Distortion, Group]]:
        if not isinstance(self.kind, np.ndarray):
            yield self.distortions[self.kind], whole
            return
        order, start = self.kind.argsort(kind="stable"), 0
        columns, own_keys = np.array(whole[:-1]).take(order, axis=1), whole.key[order]
        for distortion, count in zip(self.distortions, np.bincount(self.kind).tolist(), strict=False):
            if count == 1:
                yield distortion, Group._make([*columns[:, start].tolist(), int(own_keys[start])])
            elif count:
                yield distortion, Group._make([*columns[:, start : start + count], own_keys[start : start + count]])
            start += count

    def add(self, launches: Launches, out: Column, image: Column, height: Column, width: Column, chain: Column) -> None:
        """None of the images may be `UNCHANGED`."""
        key = keys.derive(self.key, keys.Use.VERSION) if self.kde else self.key
        for distortion, group in self._groups(Group(out, image, height, width, chain, self.severity, key)):
            add = distortion.sample if self.kde else distortion.version or distortion.sample
            add(launches, group)  # type: ignore[misc]
        if self.kde:
            selection = round(self.kde.tau * 2**16), self.kde.bandwidth, keys.derive(self.key, keys.Use.KDE)
            launches.add(select_and_smooth, chain, out, image, height, width, *selection)
        if isinstance(chain, np.ndarray):
            launches.weigh(chain, np.array([each.cost for each in self.distortions])[self.kind] * height * width)
