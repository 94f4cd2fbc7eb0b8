"""Tries a recipe on the images of extreme sizes, without pixels, so that a mistake shows before training starts."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from gses_stream import keys
from gses_stream.columns import Integers
from gses_stream.errors import OptionError
from gses_stream.loaders.framing import WORKING_SIDE
from gses_stream.loaders.job import unstackable
from gses_stream.loaders.spec import Spec
from gses_stream.ops.distorting import Mutator
from gses_stream.ops.draws import Draws, Surroundings
from gses_stream.ops.flips import QuarterTurn
from gses_stream.ops.operator import compose, turning_points
from gses_stream.ops.transform import Transform
from gses_stream.plan.epochs import Entries
from gses_stream.render.scenes import Scenes
from gses_stream.store.reader import Rows

TRIAL_SCENES = 1024
_FADING_SIDE = 1.4 * WORKING_SIDE  # shrunk from there, a distortion keeps about 0.7 of its strength


def _start(spec: Spec[Any], samples: Any) -> tuple[Scenes, keys.Keys, Integers]:
    samples = np.resize(samples, max(len(samples), TRIAL_SCENES))
    trial_keys, zeros = keys.derive_each(0, np.arange(len(samples))), samples * 0
    return (
        spec.start(Entries(samples, zeros - 1, trial_keys, trial_keys, zeros > 0, zeros, zeros)).scenes,
        trial_keys,
        zeros,
    )


def check_stackable(spec: Spec[Any], shapes: Callable[[Integers], Rows]) -> None:
    """`shapes` gives samples' heights and widths."""
    if spec.transforms:  # only its pixels tell a transform's sizes
        return
    extremes = [0]
    for numbers in () if spec.size else spec.data.scan():
        rows = shapes(numbers)
        measures = np.array([rows["height"], rows["width"], rows["width"] / rows["height"]])
        extremes += [*numbers[measures.argmin(axis=1)], *numbers[measures.argmax(axis=1)]]
    start, trial_keys, zeros = _start(spec, extremes)
    for epoch in turning_points(spec.operators):
        scenes = compose(spec.operators, start, Draws(trial_keys, zeros, Surroundings(1, 1, epoch)))
        if not (np.ptp(scenes.height) or np.ptp(scenes.width)):
            continue
        is_turned = any(isinstance(each, QuarterTurn) for each in spec.operators)
        if isinstance(spec.size, tuple) and is_turned:
            raise OptionError(
                f"QuarterTurn would swap the sides of some crops of size={spec.size}, so they could not be "
                "stacked; use gs.Flip() and gs.VerticalFlip(), or a square size"
            )
        when = "" if np.ptp(start.height) or np.ptp(start.width) else " once turned" if is_turned else " after augment"
        raise unstackable(f"differ in size{when}" + f" in the epoch {epoch}" * (epoch > 0))


def check_working_size(spec: Spec[Any]) -> None:
    """A transform may shrink a large photo or crop it, and only the user knows which."""
    distorter = next((each for each in spec.operators if isinstance(each, Mutator) and each.is_at_working_size), None)
    if not (spec.transforms and distorter):
        return
    longest, sample = 0, 0
    for numbers in spec.data.scan():
        rows = spec.data.rows(numbers)
        sides = np.maximum(rows["height"], rows["width"])
        longest, sample = max((longest, sample), (int(sides.max()), int(numbers[sides.argmax()])))
    earlier = [
        *itertools.takewhile(lambda each: not any(isinstance(own, Transform) for own in each.parts()), spec.operators)
    ]
    start, trial_keys, zeros = _start(spec, [sample])
    scenes = compose(earlier, start, Draws(trial_keys, zeros, Surroundings(1, 1)))
    if longest > _FADING_SIDE and np.maximum(scenes.height, scenes.width).min() >= longest:
        name = type(distorter).__name__
        raise OptionError(
            f"gs.Transform would get photos of up to {longest:,} pixels, and if it shrinks them, {name}'s distortions "
            f'fade away. List gs.Resize(longer=...) before it, or pass at="output" to {name}. If it only crops them, '
            'pass at="stored"'
        )
