"""Operators as nodes of a user's DALI pipeline."""

import contextlib
import itertools
import secrets
import weakref
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from nvidia.dali import Pipeline, fn
from nvidia.dali.data_node import DataNode
from nvidia.dali.pipeline import do_not_convert

from gses_stream import keys, options
from gses_stream.columns import where
from gses_stream.dali import lifetime, tensors
from gses_stream.errors import OptionError
from gses_stream.kernels.cpu import Cpu
from gses_stream.kernels.language import Array
from gses_stream.kernels.launches import Column, Device, Launches
from gses_stream.ops.arrays import check_images, require_cupy
from gses_stream.ops.distorting import GSES, Named
from gses_stream.ops.operator import Operator
from gses_stream.ops.patches import CopyBlend, Direction, Shape
from gses_stream.render.images import Images, image_bytes

_Function = TypeVar("_Function")
_node_numbers: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


def _as_plain_python(function: _Function) -> _Function:
    """With conditionals on, DALI would otherwise rewrite the code that runs for each batch."""
    kept: _Function = do_not_convert(function)
    return kept


def _seed_from(pipeline: Any) -> int:
    """As with DALI's random operators: each node has its own draws, which repeat if the pipeline has a seed."""
    if pipeline.seed is None or pipeline.seed < 0:
        return secrets.randbits(64)
    return keys.derive(int(pipeline.seed), next(_node_numbers.setdefault(pipeline, itertools.count())))


def _as_rgb(launches: Launches, images: tensors.Tensors, levels: type) -> Images:
    """Grey images go through as RGB."""
    height, width, channels = images.shapes
    address, chains = launches.at(images.addresses.tolist()), np.arange(len(height))
    packed = Images.packed(address, height, width, chains, levels)
    if len(grey := where(channels == 1)):
        spread = Images.temporary(launches, height[grey], width[grey], grey, levels)
        spread.gather(launches, address[grey], (width[grey], 1, 0))
        packed = packed.replaced(grey, spread)
    return packed


def _changed(
    device: Device, operator: Operator, sample_keys: keys.Keys, levels: type, batches: list[tensors.Tensors]
) -> list[Array]:
    launches, results = Launches(device), []

    def empty(height: Column, width: Column) -> Images:
        buffer, address = launches.output(image_bytes(height, width, levels))
        results.append(buffer)
        launches.weigh(chains := np.arange(len(height)), height * width)
        return Images.packed(address, height, width, chains, levels)

    operator.change_images(sample_keys, launches, empty, *[_as_rgb(launches, each, levels) for each in batches])
    launches.run()
    values, images, start = results[0].memory.view(levels), [], 0
    for height, width, channels in batches[0].shapes.T.tolist():
        image = values[start : (start := start + 3 * height * width)].reshape(height, width, 3)
        images.append(image if channels == 3 else image[:, :, 1:2].copy())
    return images


@contextlib.contextmanager
def _on_dalis_stream(device: Any) -> Iterator[None]:
    """DALI's own wrapper for CuPy lets an exception destroy its stream."""
    from gses_stream.kernels.gpu import borrowed_stream

    device.use()
    with borrowed_stream(tensors.current_stream()):
        yield


def _device(pipeline: Any, is_gpu: bool) -> Device:
    if not is_gpu:
        return Cpu(pipeline.num_threads)
    require_cupy()
    from gses_stream.kernels.gpu import Gpu

    return Gpu(pipeline.device_id, own_pool=True)


def _node(name: str, operator: Operator, share: float, seed: int | None, *inputs: Any) -> Any:
    """Calls the operator on that share of the samples."""
    pipeline = Pipeline.current()
    if pipeline is None or not all(isinstance(each, DataNode) for each in inputs):
        raise OptionError(
            f"gs.dali.{name} takes nodes within a DALI pipeline's definition; for arrays, call the operator"
        )
    if len({each.device for each in inputs}) > 1:
        raise OptionError(f"gs.dali.{name} needs both images on the same device")
    node_key = keys.derive(_seed_from(pipeline) if seed is None else options.seed(seed))
    device, seen = _device(pipeline, inputs[0].device == "gpu"), 0
    lifetime.guard(pipeline)

    def change_batch(*capsules: list[Any]) -> list[Any]:
        nonlocal seen
        batches, results = [tensors.tensors_in(each) for each in capsules], list(capsules[0])
        for shapes in set(zip(*[map(tuple, batch.shapes.T.tolist()) for batch in batches], strict=True)):
            images = [
                SimpleNamespace(shape=shape, dtype=each.dtype) for shape, each in zip(shapes, batches, strict=True)
            ]
            levels = check_images(images, operator.depths)
            if len(shapes[0]) != 3:
                raise OptionError(f"gs.dali.{name} takes HWC images, not the shape {shapes[0]}")
        sample_keys = keys.derive_each(node_key, np.arange(seen, seen := seen + len(results)))
        if chosen := where(keys.chance(keys.derive(sample_keys, keys.Use.CHOICE), share)).tolist():
            with _on_dalis_stream(device) if device.is_gpu else contextlib.nullcontext():
                own = [tensors.Tensors(each.addresses[chosen], each.shapes[:, chosen], each.dtype) for each in batches]
                for place, image in zip(
                    chosen, _changed(device, operator, sample_keys[chosen], levels, own), strict=True
                ):
                    results[place] = image.__dlpack__(stream=-1 if device.is_gpu else None)  # -1 synchronises nothing
        return results

    return fn.dl_tensor_python_function(
        *inputs, function=change_batch, batch_processing=True, synchronize_stream=False, output_layouts="HWC"
    )


@_as_plain_python
def gses(
    images: Any,
    *,
    p: float = GSES.p,
    tau: float = GSES.tau,
    distortions: Sequence[Named] = GSES.distortions,
    severities: Sequence[int] = GSES.severities,
    bandwidth: float = GSES.bandwidth,
    seed: int | None = None,
) -> Any:
    """Applies GSES within your own DALI pipeline, on the device that holds the images.

    A node cannot lengthen an epoch, so a mutated image takes its original's place. `tau`, `distortions`, `severities`
    and `bandwidth` are described under `GSES`.

    Args:
        images: A DALI node of uint8 HWC images.
        p: The chance that an image is mutated.
        seed: Decides the random draws, together with the number of images that the node has seen. By default, each node
            derives its own seed from the pipeline's, or takes a random one if the pipeline has none.

    Returns:
        A node with the images, of which some are mutated.
    """
    operator = GSES(p=p, tau=tau, distortions=distortions, severities=severities, bandwidth=bandwidth)
    return _node("gses", operator, operator.p, seed, images)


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
    """Applies copy-blend within your own DALI pipeline. Put it after any crop.

    The arguments from `p` to `direction` are described under `CopyBlend`.

    Args:
        degraded: A DALI node of uint8 or uint16 HWC images.
        clean: A node with the aligned clean images, on the same device.
        seed: Decides the random draws, as in `gses`.

    Returns:
        A node with the new inputs. The targets are `clean`, unchanged.
    """
    operator = CopyBlend(p=p, patches=patches, shape=shape, side=side, beta=beta, direction=direction)
    return _node("copy_blend", operator, 1, seed, degraded, clean)
