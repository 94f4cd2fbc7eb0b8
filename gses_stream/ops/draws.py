"""An operator's random draws for a batch, and what it may ask about the data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gses_stream import keys
from gses_stream.columns import Integers
from gses_stream.render.output import Writer
from gses_stream.render.scenes import Scenes, unforeseen


class Surroundings:
    """The samples beyond the scenes. This one stands for a lone image without objects."""

    writer = Writer.of(None, "float32", False, None)  # how the samples are yielded
    epoch = 0
    mixing_stops: int | None = None  # the epoch that overrules a mixing operator's `until_epoch`

    def __init__(self, height: int, width: int, epoch: int = 0) -> None:
        self._size, self.epoch = (height, width), epoch

    def step_keys(self, draws: "Draws", length: int) -> keys.Keys:
        """For each scene, a key that its whole step shares. So do all steps that start within one run of entries."""
        return draws.sample_keys[:1].repeat(len(draws.sample_keys))

    def name(self, source: int) -> str:
        """For an error."""
        return "the image"

    def transformed(self, scenes: Scenes, run: Any) -> Scenes:
        """Through a transform's `Run`. Where there are no pixels yet, the scenes stand in for the result."""
        return scenes.flattened(unforeseen, np.arange(len(scenes.height)), takes_floats=False)

    def partners(self, leaders: Integers, key: keys.Keys, count: int, recent: bool) -> Scenes:
        """`count` fresh scenes for each leading source in turn."""
        height, width = np.array(self._size)[:, None].repeat(count * len(leaders), axis=1)
        return Scenes.of(height, width, height * 0)

    def reweigh(self, sources: Integers, factors: NDArray[np.float64]) -> None:
        """Scales these sources' shares in their samples' soft labels."""

    def objects(self, sources: Integers) -> tuple[NDArray[np.float32], Integers, Integers]:
        """The boxes that a crop should heed, their sources' places among these, and theirs among a source's objects."""
        return np.empty((0, 4), np.float32), np.arange(0), np.arange(0)


class Draws:
    """The random values that an operator's `draw` method uses.

    Each call gives an array with a new value for every scene. A bound may be one number, or an array with one for each
    scene. A scene's values depend only on its sample, the operator's place in the list and the order of the calls. So
    make the same calls for every batch.
    """

    def __init__(
        self,
        sample_keys: keys.Keys,
        leaders: Integers,
        surroundings: Surroundings,
        earlier: Sequence[Any] = (),
        last: keys.Keys | None = None,
        outer: Sequence[Any] = (),
    ) -> None:
        self.sample_keys = sample_keys
        self.leaders = leaders  # the source of the sample that each scene is for, or will join
        self.surroundings = surroundings
        self.earlier = earlier  # the operators before this one
        self.outer = outer  # within a `OneOf`, the operators before that
        self._last = last

    def take(self, rows: Integers) -> "Draws":
        """Carries on for some of the scenes."""
        last = None if self._last is None else self._last[rows]
        return Draws(self.sample_keys[rows], self.leaders[rows], self.surroundings, self.earlier, last, self.outer)

    def for_each_step(self, length: int = 1) -> "Draws":
        """Gives draws that are the same for all scenes of a training step, on all ranks.

        Args:
            length: As in `MultiScale`, all steps that start within one run of this many samples share their values.

        Returns:
            An object with the same methods as this one.
        """
        return Draws(self.surroundings.step_keys(self, length), self.leaders, self.surroundings, self.earlier)

    def namer(self, scenes: Scenes) -> Callable[[int], str]:
        """Tells the sample that leads a scene, for an error."""
        return lambda row: self.surroundings.name(int(scenes.pieces.item[scenes.pieces.owner.searchsorted(row)]))

    def key(self) -> keys.Keys:
        """Draws 64 random bits for each scene, to pass to a kernel's `Key` parameter."""
        if self._last is None:
            self._last = keys.derive(self.sample_keys, keys.Use.RECIPE, len(self.earlier))
        self._last = keys.derive(self._last)
        return self._last

    def uniform(self, low: Any = 0, high: Any = 1) -> NDArray[np.float64]:
        """Draws a real number between `low` and `high` for each scene."""
        return np.asarray(low + (self.key() >> 11) * ((high - low) / 2**53))

    def whole(self, low: Any, high: Any) -> Integers:
        """Draws a whole number from `low` to `high` for each scene, with both ends included."""
        return np.asarray(low + keys.below(self.key(), high - low + 1))

    def chance(self, probability: float) -> NDArray[np.bool_]:
        """Draws True or False for each scene. True has the given `probability`."""
        return np.asarray(keys.chance(self.key(), probability))
