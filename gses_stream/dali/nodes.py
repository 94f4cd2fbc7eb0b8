"""Operators as nodes of a user's DALI pipeline."""

import atexit
import functools
import itertools
import math
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from nvidia.dali import Pipeline, fn
from nvidia.dali.data_node import DataNode
from nvidia.dali.pipeline import do_not_convert

from gses_stream import keys, options
from gses_stream.augment.arrays import (
    ANY_DEPTH,
    EIGHT_BITS,
    Dtypes,
    RgbStep,
    apply_on,
    check_images,
    device_of,
    require_cupy,
)
from gses_stream.augment.copy_blend import CopyBlend, Direction, Shape
from gses_stream.augment.gses import GSES
from gses_stream.dali.workers import Task, run_tasks
from gses_stream.distortions import COSTS
from gses_stream.errors import OptionError
from gses_stream.kernels.language import Array

StepFor = Callable[[int], RgbStep | None]  # from a sample's key; None leaves the sample as it is
_Function = TypeVar("_Function")
_node_numbers: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


class _Guard(NamedTuple):
    pipeline: weakref.ref[Any]
    freed: threading.Event


_guards: dict[int, _Guard] = {}
_EXIT_PATIENCE = 10  # seconds


def _as_plain_python(function: _Function) -> _Function:
    """With conditionals on, DALI would otherwise rewrite the code that runs for each batch."""
    kept: _Function = do_not_convert(function)
    return kept


def _seed_from(pipeline: Any) -> int:
    """As with DALI's random operators: each node has its own draws, which repeat if the pipeline has a seed."""
    if pipeline.seed is None or pipeline.seed < 0:
        return secrets.randbits(64)
    return keys.derive(int(pipeline.seed), next(_node_numbers.setdefault(pipeline, itertools.count())))


def _shut_down(pipeline: Any) -> None:
    pipeline._shutdown()
    if guard := _guards.pop(id(pipeline), None):
        guard.freed.set()


def _free(pipeline: Any) -> None:
    if pipeline._pipe is None or threading.get_ident() == threading.main_thread().ident:
        _shut_down(pipeline)
    else:
        threading.Thread(target=_shut_down, args=(pipeline,), daemon=False).start()


@atexit.register
def _await_collected_pipelines() -> None:
    """DALI shuts down live pipelines at exit, but not one that is being collected just then."""
    for guard in list(_guards.values()):
        if guard.pipeline() is None:
            guard.freed.wait(_EXIT_PATIENCE)


os.register_at_fork(after_in_child=_guards.clear)


def _free_off_dalis_threads(pipeline: Any) -> None:
    """A Python operator lets the garbage collector run on DALI's thread, and freeing a pipeline there aborts."""
    kind = type(pipeline)
    if kind.__del__ is not _free:
        pipeline.__class__ = type(kind.__name__, (kind,), {"__del__": _free})
        _guards[id(pipeline)] = _Guard(weakref.ref(pipeline), threading.Event())


def _node(name: str, step_for: StepFor, cost: int, seed: int | None, dtypes: Dtypes, *inputs: Any) -> Any:
    """`cost` is a step's weight for each pixel."""
    pipeline = Pipeline.current()
    if pipeline is None or not all(isinstance(each, DataNode) for each in inputs):
        raise OptionError(
            f"gs.dali.{name} takes nodes within a DALI pipeline's definition; for arrays, call the operator"
        )
    if len({each.device for each in inputs}) > 1:
        raise OptionError(f"gs.dali.{name} needs both images on the same device")
    node_seed = _seed_from(pipeline) if seed is None else options.seed(seed)
    if inputs[0].device == "gpu":
        require_cupy()
    _free_off_dalis_threads(pipeline)
    threads, sample_numbers = pipeline.num_threads, itertools.count()

    def change_batch(*batches: list[Array]) -> list[Array]:
        samples = list(zip(*batches, strict=True))
        for images in samples:
            check_images(images, dtypes)
            if images[0].ndim != 3:
                raise OptionError(f"gs.dali.{name} takes HWC images, not the shape {images[0].shape}")
        results, device = list(batches[0]), device_of(batches[0][0])
        steps = [step_for(keys.derive(node_seed, next(sample_numbers))) for _ in samples]

        def change(place: int) -> None:
            results[place] = apply_on(device, steps[place], *samples[place])  # type: ignore[arg-type]

        weights = {place: cost * math.prod(results[place].shape[:2]) for place, step in enumerate(steps) if step}
        run_tasks(device, threads, [Task(weight, change, place) for place, weight in weights.items()])
        return results

    return fn.python_function(*inputs, function=change_batch, batch_processing=True, output_layouts="HWC")


@_as_plain_python
def gses(
    images: Any,
    *,
    p: float = GSES.p,
    tau: float = GSES.tau,
    distortions: Sequence[str] = GSES.distortions,
    severities: Sequence[int] = GSES.severities,
    bandwidth: float = GSES.bandwidth,
    seed: int | None = None,
) -> Any:
    """Mutate each uint8 HWC image with probability `p`, on the device that holds it.

    A node cannot lengthen an epoch, so a mutated image takes its original's place. The other options
    are those of `GSES`. `seed` defaults to one derived from the pipeline's.
    """
    operator = GSES(p=p, tau=tau, distortions=distortions, severities=severities, bandwidth=bandwidth)

    def step_for(key: int) -> RgbStep | None:
        return operator.draw(key).apply if keys.chance(keys.derive(key, keys.Use.CHOICE), operator.p) else None

    return _node("gses", step_for, max(COSTS[name] for name in operator.distortions), seed, EIGHT_BITS, images)


@_as_plain_python
def copy_blend(
    degraded: Any,
    clean: Any,
    *,
    p: float = CopyBlend.p,
    patches: int = CopyBlend.patches,
    shape: Shape = CopyBlend.shape,
    side: tuple[float, float] | float = CopyBlend.side,
    beta: tuple[float, float] | float = CopyBlend.beta,
    direction: Direction = CopyBlend.direction,
    seed: int | None = None,
) -> Any:
    """The new inputs for aligned uint8 or uint16 HWC pairs. The targets are `clean` as it is.

    The options are those of `CopyBlend`. `seed` defaults to one derived from the pipeline's.
    """
    operator = CopyBlend(p=p, patches=patches, shape=shape, side=side, beta=beta, direction=direction)
    return _node("copy_blend", lambda key: functools.partial(operator.apply, key), 1, seed, ANY_DEPTH, degraded, clean)
