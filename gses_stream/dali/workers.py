"""Spreads a batch's samples over the device that a Python operator runs on."""

import threading
from collections.abc import Callable, Sequence

from gses_stream.kernels.device import Device


def for_each(device: Device, threads: int, work: Callable[[int], None], places: Sequence[int]) -> None:
    """DALI calls a Python operator serially. So the CPU needs threads of ours, while a GPU only queues launches.

    The threads last for one batch, so there is no pool to shut down, and none that refuses work at exit.
    """
    waiting = iter(places)
    errors: list[Exception] = []

    def take_turns() -> None:
        try:
            for place in waiting:
                work(place)
        except Exception as error:
            errors.append(error)

    extra = 0 if device.is_gpu else min(threads, len(places)) - 1
    others = [threading.Thread(target=take_turns, name="gses-stream-pixels") for _ in range(extra)]
    for thread in others:
        thread.start()
    take_turns()
    for thread in others:  # DALI frees the inputs on return, so even a failure waits for the others
        thread.join()
    if errors:
        raise errors[0]
