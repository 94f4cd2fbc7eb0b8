"""RandAugment and TrivialAugment, which draw among Pillow's operations. The ranges are torchvision's and timm's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from gses_stream import keys, options
from gses_stream.columns import Integers, where
from gses_stream.geometry.maps import Map
from gses_stream.geometry.outlines import Reals
from gses_stream.ops.draws import Draws
from gses_stream.ops.operator import Operator
from gses_stream.options import ends
from gses_stream.render.regions import Colour
from gses_stream.render.scenes import Backdrop, Scenes
from gses_stream.render.tints import Contrast, LevelMix
from gses_stream.render.tones import LEVELS, LookUp, Sharpening, Spreading

# Those that share a step are neighbours. Stored states depend on the order.
SHEAR_X, SHEAR_Y, ROTATE, SHIFT_X, SHIFT_Y, BRIGHTNESS, COLOUR, CONTRAST, SHARPNESS = range(9)
AUTOCONTRAST, EQUALIZE, POSTERIZE, SOLARIZE, INVERT, SOLARIZE_ADD, IDENTITY = range(9, 16)
_SLACK = 1e-9  # so that a product that should be whole is not truncated to the number below


def _truncated(values: Any) -> Integers:
    return np.asarray(values * (1 + _SLACK)).astype(np.int64)


class Policy(NamedTuple):
    """What the operations do at full strength, or as functions of the strength, which runs from 0 to 1."""

    operations: tuple[int, ...] = (*range(INVERT), IDENTITY)
    chance: float = 1.0  # that a drawn operation is applied
    top_magnitude: int = 30
    shear: float = 0.3
    degrees: float = 30
    enhancement: float = 0.9
    shift: Callable[[Integers], Any] = lambda side: side * (150 / 331)
    bits: Callable[[Reals], Any] = lambda strength: np.rint(8 - 4 * strength)
    threshold: Callable[[Reals], Any] = lambda strength: 255 * (1 - strength) - _SLACK


_POLICIES = {
    "torchvision": Policy(),
    "timm": Policy(  # its "inc1" set
        operations=tuple(range(IDENTITY)),
        chance=0.5,
        top_magnitude=10,
        shift=lambda side: side * 0.45,
        bits=lambda strength: 4 - _truncated(4 * strength),
        threshold=lambda strength: 256 - _truncated(256 * strength),
    ),
}
_WIDE = Policy(
    shear=0.99, degrees=135, enhancement=0.99, shift=lambda side: 32, bits=lambda strength: np.rint(8 - 6 * strength)
)


class Turn(NamedTuple):
    """One operation for each scene."""

    operation: Integers
    strength: Reals  # from -1 to 1. Operations that have no direction ignore the sign.

    @classmethod
    def drawn(cls, draws: Draws, policy: Policy, magnitude: Any) -> "Turn":
        operation = np.array(policy.operations)[draws.whole(0, len(policy.operations) - 1)]
        strength = (2 * draws.chance(0.5) - 1) * np.clip(magnitude / policy.top_magnitude, 0, 1)
        return cls(np.where(draws.chance(policy.chance), operation, IDENTITY), strength)

    def rows(self, first: int, last: int) -> Integers:
        return where((self.operation >= first) & (self.operation <= last))

    def of(self, operation: int) -> Reals:
        """The strengths, with 0 for scenes that have another operation."""
        return np.where(self.operation == operation, self.strength, 0)


def _moved(scenes: Scenes, turn: Turn, policy: Policy, fill: Colour) -> Scenes:
    """Shears keep the top left corner, and turns the centre."""
    if not len(rows := turn.rows(SHEAR_X, SHIFT_Y)):
        return scenes
    angle, x, y = np.radians(policy.degrees * turn.of(ROTATE)), scenes.width / 2, scenes.height / 2
    cosine, sine = np.cos(angle), np.sin(angle)
    right = _truncated(turn.of(SHIFT_X) * policy.shift(scenes.width)) + (x - cosine * x - sine * y)
    down = _truncated(turn.of(SHIFT_Y) * policy.shift(scenes.height)) + (y + sine * x - cosine * y)
    across, along = policy.shear * turn.of(SHEAR_X), policy.shear * turn.of(SHEAR_Y)
    # A warp neither antialiases nor takes a cubic, so the earlier resizes are painted first.
    scenes = scenes.fixed(turn.rows(SHEAR_X, ROTATE))
    moved = scenes.framed(Map(cosine, sine + across, right, along - sine, cosine, down), scenes.height, scenes.width)
    return moved.with_layer(Backdrop(fill), rows)


def _tables(turn: Turn, policy: Policy) -> NDArray[np.uint8]:
    """For those of the turn's operations that change each level by itself."""
    operation, strength, levels = turn.operation[:, None], np.abs(turn.strength)[:, None], np.arange(LEVELS)
    dropped = np.where(operation == POSTERIZE, 8 - policy.bits(strength), 0).astype(np.int64)
    threshold = np.where(operation == SOLARIZE, policy.threshold(strength), LEVELS * (operation != INVERT))
    added = (operation == SOLARIZE_ADD) * _truncated(110 * strength) * (levels < LEVELS // 2)
    return np.where(levels < threshold, (levels >> dropped << dropped) + added, LEVELS - 1 - levels).astype(np.uint8)


def _applied(scenes: Scenes, turn: Turn, policy: Policy, fill: Colour) -> Scenes:
    scenes, factor = _moved(scenes, turn, policy, fill), 1 + policy.enhancement * turn.strength
    if len(rows := turn.rows(POSTERIZE, SOLARIZE_ADD)):
        tables = np.empty((len(factor), LEVELS), np.uint8)
        tables[rows] = _tables(Turn(turn.operation[rows], turn.strength[rows]), policy)
        scenes = scenes.with_layer(LookUp(tables), rows)
    for step, first, last in (
        (LevelMix(factor, grey=(1 - factor) * (turn.operation == COLOUR)), BRIGHTNESS, COLOUR),
        (Contrast(factor, mean=1 - factor), CONTRAST, CONTRAST),
        (Sharpening(factor), SHARPNESS, SHARPNESS),
        (Spreading(turn.operation == EQUALIZE), AUTOCONTRAST, EQUALIZE),
    ):
        scenes = scenes.with_layer(step, turn.rows(first, last))
    return scenes


@dataclass(frozen=True, kw_only=True)
class PolicyAugment(Operator, ABC):
    needs: ClassVar = "labels"  # a pair's two images would get different tables

    fill: int | Colour = 0

    def __post_init__(self) -> None:
        options.settle(self, fill=options.colour(self.fill))

    @property
    @abstractmethod
    def _policy(self) -> Policy: ...

    def edit(self, scenes: Scenes, drawn: list[Turn]) -> Scenes:
        for turn in drawn:
            scenes = _applied(scenes, turn, self._policy, ends(self.fill))
        return scenes


@dataclass(frozen=True, kw_only=True)
class TrivialAugment(PolicyAugment):
    """Applies one random operation at a random strength (Müller and Hutter, 2021).

    The operations and their ranges are those of torchvision's `TrivialAugmentWide`.

    Args:
        fill: The colour of the parts that a rotation, a shear or a shift uncovers.
    """

    @property
    def _policy(self) -> Policy:
        return _WIDE

    def draw(self, draws: Draws, scenes: Scenes) -> list[Turn]:
        return [Turn.drawn(draws, _WIDE, draws.whole(0, _WIDE.top_magnitude))]


@dataclass(frozen=True, kw_only=True)
class RandAugment(PolicyAugment):
    """Applies several random operations in turn, at a set strength (Cubuk et al., 2020).

    Args:
        fill: The colour of the parts that a rotation, a shear or a shift uncovers.
        num_ops: The number of operations that each sample draws, up to 16.
        magnitude: Their strength, out of 30 in torchvision's policy and out of 10 in timm's.
        magnitude_std: The standard deviation of normal noise that is added to each operation's magnitude.
        policy: Whose operations and ranges to use: "torchvision", or "timm" for timm's "inc1" set. With "timm", each
            operation that is drawn is applied half of the time.
    """

    num_ops: int = 2
    magnitude: float = 9.0
    magnitude_std: float = 0.0
    policy: str = "torchvision"

    def __post_init__(self) -> None:
        super().__post_init__()
        top = _POLICIES[options.choice("policy", self.policy, _POLICIES)].top_magnitude
        options.settle(
            self,
            num_ops=options.whole("num_ops", self.num_ops, 1, 16),
            magnitude=options.number("magnitude", self.magnitude, 0, top),
            magnitude_std=options.number("magnitude_std", self.magnitude_std, 0, top),
        )

    @property
    def _policy(self) -> Policy:
        return _POLICIES[self.policy]

    def draw(self, draws: Draws, scenes: Scenes) -> list[Turn]:
        noises = [self.magnitude_std * special.ndtri(keys.fraction(draws.key())) for _ in range(self.num_ops)]
        return [Turn.drawn(draws, self._policy, self.magnitude + noise) for noise in noises]
