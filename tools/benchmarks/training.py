"""A training loop that is bound by Python, so that all of a loader's time with the interpreter's lock slows it."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from benchmarks.clock import MakeLoader, endless, images_in, seconds

_TRIAL_CALLS = 10_000
_STEPS_A_TURN = 4


def _train(batches: Iterable[Any], calls: int) -> None:
    for batch in batches:
        values = batch["img"][0, 0, 0].float()
        for _ in range(calls):
            values = values.neg()


def slowdown(make: MakeLoader, pace: float, turns: float) -> float:
    """In percent, against the same loop on one cached batch, where it takes `pace` samples a second."""
    batches = endless(make())
    cached = [next(batches)]
    _train(itertools.islice(batches, 8), _TRIAL_CALLS)  # the loader gets ahead, and then is idle
    trial = min(seconds(_train, cached, _TRIAL_CALLS) for _ in range(20))
    calls, fed, alone = round(_TRIAL_CALLS / trial * images_in(cached[0]) / pace), 0.0, 0.0
    for _ in range(math.ceil(turns)):  # short ones, since the machine drifts by more than the effect
        alone += seconds(_train, cached * (_STEPS_A_TURN + 1), calls)
        # The work that the last fed step sets off may run into the next step.
        fed += seconds(_train, itertools.chain(itertools.islice(batches, _STEPS_A_TURN), cached), calls)
    return 100 * (fed / alone - 1) * (_STEPS_A_TURN + 1) / _STEPS_A_TURN
