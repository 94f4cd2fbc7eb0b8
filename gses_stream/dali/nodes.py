"""Operators as nodes of a user's DALI pipeline."""

import itertools
import secrets
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from nvidia.dali import Pipeline, fn
from nvidia.dali.data_node import DataNode

from gses_stream import keys, options
from gses_stream.augment.arrays import apply_on, check_array, device_of, require_cupy
from gses_stream.augment.gses import GSES
from gses_stream.dali.workers import for_each
from gses_stream.errors import OptionError
from gses_stream.kernels.language import Array

_node_numbers: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


def _seed_from(pipeline: Any) -> int:
    """As with DALI's random operators: each node has its own draws, which repeat if the pipeline has a seed."""
    if pipeline.seed is None or pipeline.seed < 0:
        return secrets.randbits(64)
    return keys.derive(pipeline.seed, next(_node_numbers.setdefault(pipeline, itertools.count())))


def _free(pipeline: Any) -> None:
    if pipeline._pipe is None or threading.get_ident() == threading.main_thread().ident:
        pipeline._shutdown()
    else:
        threading.Thread(target=pipeline._shutdown, daemon=False).start()


def _free_off_dalis_threads(pipeline: Any) -> None:
    """A Python operator lets the garbage collector run on DALI's thread, and freeing a pipeline there aborts."""
    kind = type(pipeline)
    if kind.__del__ is not _free:
        pipeline.__class__ = type(kind.__name__, (kind,), {"__del__": _free})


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
    pipeline = Pipeline.current()
    if pipeline is None or not isinstance(images, DataNode):
        raise OptionError("gs.dali.gses takes a node within a DALI pipeline's definition; for an array, call gs.GSES")
    node_seed = _seed_from(pipeline) if seed is None else options.seed(seed)
    if images.device == "gpu":
        require_cupy()
    _free_off_dalis_threads(pipeline)
    threads, sample_numbers = pipeline.num_threads, itertools.count()

    def mutate_batch(batch: list[Array]) -> list[Array]:
        for image in batch:
            check_array(image.dtype, image.shape)
            if image.ndim != 3:
                raise OptionError(f"gs.dali.gses takes HWC images, not the shape {image.shape}")
        results, sample_keys = list(batch), [keys.derive(node_seed, next(sample_numbers)) for _ in batch]
        chosen = [
            place for place, key in enumerate(sample_keys) if keys.chance(keys.derive(key, keys.Use.CHOICE), operator.p)
        ]

        def mutate(place: int) -> None:
            results[place] = apply_on(device_of(batch[place]), operator.draw(sample_keys[place]).apply, batch[place])

        if chosen:
            for_each(device_of(batch[0]), threads, mutate, chosen)
        return results

    return fn.python_function(images, function=mutate_batch, batch_processing=True, output_layouts="HWC")
