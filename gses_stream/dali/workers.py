"""Spreads the work of a Python operator over the device that it runs on."""

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gses_stream.augment.mutator import Change
from gses_stream.distortions import COSTS
from gses_stream.kernels.device import Device

_WORTH_THREADS = 2**16  # below this mean weight, handing the interpreter's lock about costs more than the kernels


class Task(NamedTuple):
    weight: int  # about the time of copying this many pixels
    work: Callable[[int], None]
    place: int


def weight_of(height: int, width: int, *changes: Change | None) -> int:
    """Of painting an image of this size, after these distortions."""
    return height * width * (1 + sum(COSTS[change.distortion] for change in changes if change))


def run_tasks(device: Device, threads: int, tasks: Iterable[Task]) -> None:
    """DALI calls a Python operator serially. So the CPU needs threads of ours, while a GPU only queues launches.

    The threads last for one call, so there is no pool to shut down, and none that refuses work at exit.
    """
    ordered = sorted(tasks, key=lambda task: -task.weight)  # so that the threads finish together
    waiting = iter(ordered)
    errors: list[Exception] = []

    def take_turns() -> None:
        try:
            for _, work, place in waiting:
                work(place)
        except Exception as error:
            errors.append(error)

    is_light = sum(task.weight for task in ordered) < _WORTH_THREADS * len(ordered)
    extra = 0 if device.is_gpu or is_light else min(threads, len(ordered)) - 1
    others = [threading.Thread(target=take_turns, name="gses-stream-pixels") for _ in range(extra)]
    for thread in others:
        thread.start()
    take_turns()
    for thread in others:  # DALI frees the inputs on return, so even a failure waits for the others
        thread.join()
    if errors:
        raise errors[0]
