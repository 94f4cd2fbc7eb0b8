"""Compiles kernels with Numba. A launch runs on the calling thread, without the GIL."""

import functools
from pathlib import Path
from typing import Any

import numba
import numpy as np
import xxhash
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from gses_stream.kernels import language
from gses_stream.kernels.device import Device, Launch
from gses_stream.kernels.language import Kernel, Key

# No reordering or reciprocals: results must not depend on how a loop was vectorised.
_OPTIONS = {"fastmath": {"nnan", "ninf", "nsz", "contract"}, "error_model": "numpy"}
_SCALARS = {int: numba.int64, float: numba.float32, Key: numba.uint64}
_inline = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


class _Values(numba.types.CPointer):  # type: ignore[misc]
    """An array that a kernel takes as a bare pointer. Through ctypes, a launch would cost more than a small image."""


register_model(_Values)(models.PointerModel)


def _unbox_values(kind: _Values, array: Any, call: Any) -> Any:
    """The caller holds the array, so its buffer may be released at once."""
    buffer = call.pyapi.alloca_buffer()
    failed = call.builder.trunc(call.pyapi.get_buffer(array, buffer), call.context.get_value_type(numba.boolean))
    pointer = call.builder.load(call.builder.bitcast(buffer, call.context.get_value_type(kind).as_pointer()))
    call.pyapi.release_buffer(buffer)
    return NativeValue(pointer, is_error=failed)


unbox(_Values)(_unbox_values)


def _offset_pointer(_: Any, pointer: Any, offset: Any) -> Any:
    return pointer(pointer, numba.int64), lambda _context, builder, _signature, args: builder.gep(args[0], [args[1]])


_PRIMITIVES = {
    language.rows: range,
    language.lanes: range,
    language.worker: _inline(language.worker),
    language.barrier: _inline(language.barrier),
    language.at: intrinsic(_offset_pointer),
    language.sqrt: np.sqrt,
}


@functools.cache
def _compile_helper(function: Any) -> Any:
    return _inline(language.rebind(function, _PRIMITIVES, _compile_helper))


@functools.cache
def _shared_source_digest() -> str:
    return xxhash.xxh32_hexdigest(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


@functools.cache
def _dispatcher(kernel: Kernel[...]) -> Any:
    function = language.rebind(kernel.function, _PRIMITIVES, _compile_helper)
    # Numba's disk cache watches only the kernel's own file. The name covers the helpers in this folder.
    function.__qualname__ += f"_{_shared_source_digest()}"
    return numba.njit(cache=True, nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


class Cpu(Device):
    xp = np
    is_gpu = False

    def finish(self) -> None:
        """Launches are synchronous."""

    def _workers(self, row_count: int) -> int:
        return 1

    def _prepare(self, kernel: Kernel[...]) -> Launch:
        signature = [
            _Values(numba.from_dtype(element)) if element else _SCALARS[parameter]
            for parameter, element in zip(kernel.parameters, kernel.element_types, strict=True)
        ]
        entry = _dispatcher(kernel).compile(numba.void(*signature))
        return lambda _, args: entry(*args)


CPU = Cpu()
