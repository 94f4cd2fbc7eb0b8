"""Operators as nodes of a user's DALI pipeline."""

import itertools
import secrets
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from nvidia.dali import Pipeline, fn
from nvidia.dali.data_node import DataNode

from gses_stream import keys, options
from gses_stream.augment.arrays import apply_on
from gses_stream.augment.gses import GSES
from gses_stream.dali.workers import Workers
from gses_stream.errors import OptionError
from gses_stream.kernels.language import Array

_node_numbers: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


def _seed_from(pipeline: Any) -> int:
    """As with DALI's random operators: each node has its own draws, which repeat if the pipeline has a seed."""
    if pipeline.seed is None or pipeline.seed < 0:
        return secrets.randbits(64)
    return keys.derive(pipeline.seed, next(_node_numbers.setdefault(pipeline, itertools.count())))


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
    workers = Workers((pipeline.device_id or 0) if images.device == "gpu" else None, pipeline.num_threads)
    sample_numbers = itertools.count()

    def mutate_batch(batch: list[Array]) -> list[Array]:
        sample_keys = [keys.derive(node_seed, next(sample_numbers)) for _ in batch]

        def mutate(place: int) -> Array:
            if not keys.chance(keys.derive(sample_keys[place], keys.Use.CHOICE), operator.p):
                return batch[place]
            return apply_on(workers.device, operator.draw(sample_keys[place]).apply, batch[place])

        return workers.map(mutate, range(len(batch)))

    return fn.python_function(images, function=mutate_batch, batch_processing=True, output_layouts="HWC")
