"""Guards pipelines that have a Python operator. The garbage collector can then run on DALI's own thread, and freeing
a pipeline there aborts the process. In a forked child its threads are gone, so freeing it there hangs."""

import atexit
import ctypes
import os
import threading
import weakref
from typing import Any, NamedTuple

_EXIT_PATIENCE = 10  # seconds


class _Guard(NamedTuple):
    pipeline: weakref.ref[Any]
    freed: threading.Event


_guards: dict[int, _Guard] = {}


def shut_down(pipeline: Any) -> None:
    """Not on one of DALI's threads."""
    pipeline._shutdown()
    if own := _guards.pop(id(pipeline), None):
        own.freed.set()


def _free(pipeline: Any) -> None:
    if pipeline._pipe is None or id(pipeline) not in _guards or threading.get_ident() == threading.main_thread().ident:
        shut_down(pipeline)
    else:
        threading.Thread(target=shut_down, args=(pipeline,), daemon=False).start()


def guard(pipeline: Any) -> None:
    kind = type(pipeline)
    if kind.__del__ is not _free:
        pipeline.__class__ = type(kind.__name__, (kind,), {"__del__": _free})
        _guards[id(pipeline)] = _Guard(weakref.ref(pipeline), threading.Event())


@atexit.register
def _await_collected_pipelines() -> None:
    """DALI shuts down live pipelines at exit, but not one that is being collected just then."""
    for each in list(_guards.values()):
        if each.pipeline() is None:
            each.freed.wait(_EXIT_PATIENCE)


def _abandon_all() -> None:
    """Leaks them."""
    while _guards:
        if (pipeline := _guards.popitem()[1].pipeline()) is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline._pipe))
            pipeline._pipe = None


os.register_at_fork(after_in_child=_abandon_all)
