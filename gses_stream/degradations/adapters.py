"""Operators of `augment` that also serve as steps: the named distortions, and a user's function."""

from abc import ABC
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gses_stream.degradations.step import Degradation, Drawn, Values, Work
from gses_stream.distortions.record import Frame
from gses_stream.errors import OptionError
from gses_stream.frames import Window
from gses_stream.kernels.launches import Launches
from gses_stream.ops.distorting import Mutator
from gses_stream.ops.draws import Draws
from gses_stream.ops.functions import Apply
from gses_stream.ops.operator import Operator
from gses_stream.render.calling import called
from gses_stream.render.distorting import Context, distorted
from gses_stream.render.images import Images

Possible = frozenset[bool]  # the answers that different images may have


@dataclass(frozen=True)
class Adapter(Degradation, ABC):
    """As in `augment`, the operator gets whole levels unless those would clip some noise."""

    cost: ClassVar[int] = 0  # the operator's launches weigh themselves

    operator: Operator
    unclipped: Possible

    @property
    def name(self) -> str:
        return type(self.operator).__name__

    def takes(self, stored: type, is_first: bool) -> type:
        return np.float32 if any(self.unclipped) else stored


@dataclass(frozen=True)
class Distorted(Adapter):
    """Like a call of the operator, it distorts every image."""

    keeps_grey: ClassVar[bool] = True

    operator: Mutator

    def __post_init__(self) -> None:
        if self.operator.chooses_images or self.operator.at == "output":
            raise OptionError(
                f"in degrade, {self.name} distorts every image at its place in the list, so leave out p, mode, "
                "fixed, class_aware and at"
            )

    def values(self, draws: Draws) -> Values:
        names, severities = self.operator.seeded_changes(draws.sample_keys).described()
        return {"distortion": np.array(names), "severity": np.array(severities)}

    def needed(self, drawn: Drawn, wanted: Window) -> Window:
        return Context.of([self.operator.seeded_changes(drawn.key)], wanted, *drawn.size).held

    def add(self, launches: Launches, drawn: Drawn, work: Work) -> Images:
        changes = self.operator.seeded_changes(drawn.key)._replace(for_pairs=True, grey=work.grey)
        height, width = drawn.size
        return distorted(launches, work.images, [changes], [Frame(height, width, work.held, work.wanted)])


@dataclass(frozen=True)
class Applied(Adapter):
    operator: Apply

    def __post_init__(self) -> None:
        if self.operator.both:
            raise OptionError("degrade makes only the input, so gs.Apply(both=True) belongs in augment")

    @property
    def chance(self) -> float:
        return self.operator.p

    def values(self, draws: Draws) -> Values:
        return {}

    def add(self, launches: Launches, drawn: Drawn, work: Work) -> Images:
        return called(launches, self.operator.function, work.images, drawn.key, work.name)
