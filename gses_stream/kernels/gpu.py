"""Compiles kernels with cupyx.jit. A launch is queued on CuPy's current stream."""

import functools
import warnings
from typing import Any

import cupy
import numpy as np
from cupy._core import core
from cupyx import jit
from cupyx.jit import _compile, _cuda_types, _internal_types

from gses_stream.kernels import language
from gses_stream.kernels.device import Device, Launch
from gses_stream.kernels.language import Array, Kernel, Key

THREADS_PER_BLOCK = 256
MAX_BLOCKS = 1024
_SCALARS: dict[Any, Any] = {int: np.int32, float: np.float32, Key: np.uint64}


class _StridedRange(_internal_types.BuiltinFunc):  # type: ignore[misc]
    def __init__(self, start: Any, step: Any) -> None:
        self._start, self._step = start.ctype.x(start), step.ctype.x(step)

    def call(self, env: Any, count: Any) -> Any:
        return _internal_types.Range(
            self._start, _internal_types.Data.init(count, env), self._step, _cuda_types.int32, True
        )


def _block_index() -> int:
    return language.i32(jit.blockIdx.x)


def _offset_pointer(pointer: Array, offset: int) -> Array:
    return pointer + offset


@functools.cache
def _primitives() -> dict[Any, Any]:
    return {
        language.rows: _StridedRange(jit.blockIdx, jit.gridDim),
        language.lanes: _StridedRange(jit.threadIdx, jit.blockDim),
        language.worker: jit.rawkernel(device=True)(_block_index),
        language.barrier: jit.syncthreads,
        language.at: jit.rawkernel(device=True)(_offset_pointer),
        language.sqrt: cupy.sqrt,
    }


@functools.cache
def _compile_helper(function: Any) -> Any:
    return jit.rawkernel(device=True)(language.rebind(function, _primitives(), _compile_helper))


@functools.cache
def _pointer_type(element: type) -> Any:
    """One object for each element type, since cupyx.jit compares pointer types by identity."""
    return _cuda_types.Ptr(_cuda_types.Scalar(element))


def build(kernel: Kernel[...]) -> Any:
    """The kernel, compiled for the current GPU or taken from CuPy's disk cache.

    A `jit.rawkernel` infers its argument types again at every launch, which takes longer than these
    kernels run. So each is transpiled once, for its annotated signature, and then launched directly.
    """
    signature = [
        _pointer_type(element) if element else _cuda_types.Scalar(_SCALARS[parameter])
        for parameter, element in zip(kernel.parameters, kernel.element_types, strict=True)
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cupyx.jit.rawkernel is experimental|Decorator (Kernel|helper) may not")
        function = language.rebind(kernel.function, _primitives(), _compile_helper)
        source = _compile.transpile(function, ['extern "C"', "__global__"], "cuda", signature, _cuda_types.void)
    # cupyx.jit's own options add C++ tuples, whose header takes a second a kernel. So kernels use no tuples.
    return core.compile_with_cache(source.code).get_function(source.func_name)


class Gpu(Device):
    xp = cupy
    is_gpu = True

    def finish(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def _workers(self, row_count: int) -> int:
        return min(row_count, MAX_BLOCKS)

    def _prepare(self, kernel: Kernel[...]) -> Launch:
        compiled = build(kernel)
        casts = [_SCALARS.get(parameter, _address) for parameter in kernel.parameters]

        def launch(row_count: int, args: tuple[Any, ...]) -> None:
            values = tuple([cast(arg) for cast, arg in zip(casts, args, strict=True)])
            compiled((self._workers(row_count), 1, 1), (THREADS_PER_BLOCK, 1, 1), values)

        return launch


def _address(array: Array) -> np.uint64:
    return np.uint64(array.data.ptr)
