"""The subset of Python that both Numba and cupyx.jit compile. docs/internals.md gives its rules.

A kernel loops over `rows(height)`, and within a row over `lanes(width)`. On the CPU both are plain ranges, and
threads may each take a band of the rows. On a GPU, blocks share the rows, and a block's threads the lanes.
"""

import functools
import inspect
import math
import struct
import types
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar, get_args

import numpy as np

from gses_stream.errors import OptionError

Array: TypeAlias = Any  # NumPy's, CuPy's or torch's; in a helper, a pointer of any type


class Parameter(NamedTuple):
    role: Literal["array", "scratch", "int", "float", "key", "fixed"]
    detail: Any = None  # the type of the elements, or a fixed parameter's value


Bytes: TypeAlias = Annotated[Any, Parameter("array", np.uint8)]
"""A flat array of uint8, such as an 8-bit image. Within a kernel, an array has no shape and no negative indices."""
Words: TypeAlias = Annotated[Any, Parameter("array", np.uint16)]
Ints: TypeAlias = Annotated[Any, Parameter("array", np.int32)]
"""A flat array of int32, such as a table."""
Longs: TypeAlias = Annotated[Any, Parameter("array", np.int64)]
Floats: TypeAlias = Annotated[Any, Parameter("array", np.float32)]
"""A flat array of float32, such as a table."""
Reals: TypeAlias = Annotated[Any, Parameter("array", np.float64)]
Levels: TypeAlias = Annotated[Any, Parameter("array")]
"""A flat array of the image's own type, so that one kernel serves both 8-bit and 16-bit images."""
WordScratch: TypeAlias = Annotated[Any, Parameter("scratch", np.uint16)]
IntScratch: TypeAlias = Annotated[Any, Parameter("scratch", np.int32)]
"""Working memory of int32, which each worker has for itself. The argument to pass for it is its length."""
LongScratch: TypeAlias = Annotated[Any, Parameter("scratch", np.int64)]
FloatScratch: TypeAlias = Annotated[Any, Parameter("scratch", np.float32)]
"""Working memory of float32, which each worker has for itself. The argument to pass for it is its length."""
LevelScratch: TypeAlias = Annotated[Any, Parameter("scratch")]
Key: TypeAlias = Annotated[int, Parameter("key")]
"""64 random bits, which seed `random_bits`."""
Fixed: TypeAlias = Annotated[int, Parameter("fixed")]  # `Kernel.variant` gives it, so the compiler knows it

u8: Callable[[Any], int] = np.uint8  # type: ignore[assignment]
"""Casts a number to uint8, without rounding or clipping."""
u16: Callable[[Any], int] = np.uint16  # type: ignore[assignment]
u32: Callable[[Any], int] = np.uint32  # type: ignore[assignment]
"""Casts a number to uint32."""
i32: Callable[[Any], int] = np.int32  # type: ignore[assignment]
"""Casts a number to int32. A fraction is cut off."""
i64: Callable[[Any], int] = np.int64  # type: ignore[assignment]
f32: Callable[[Any], float] = np.float32  # type: ignore[assignment]
"""Casts a number to float32. Use it on every float literal, which would otherwise have 64 bits on the CPU."""
f64: Callable[[Any], float] = np.float64

_Function = TypeVar("_Function", bound=Callable[..., Any])
_helpers: set[Callable[..., Any]] = set()


def rows(count: int) -> range:
    """Loops over `count` rows, which the workers share. Only a kernel's own body may call it, not a helper."""
    return range(count)


def lanes(count: int) -> range:
    """Loops over `count` positions in a row, which a GPU's threads share. A thread gets the same ones in every loop."""
    return range(count)


def barrier() -> None:
    """Waits for the other lanes. Call it before a lane reads what another wrote, and again before the next write."""


def at(array: Array, offset: int) -> Array:
    """The part of `array` from the index `offset` on, without a copy."""
    return array[offset:]


def as_element(array: Array, value: float) -> Any:
    """Casts `value` to the type of the elements of `array`."""
    return array.dtype.type(value)


def sqrt(value: float) -> float:
    """The square root of `value`."""
    return math.sqrt(value)


def helper(function: _Function) -> _Function:
    """A decorator that lets kernels call `function`. The function stays callable from Python."""
    _helpers.add(function)
    return function


class Kernel:
    """A decorator that makes a function a kernel, which is compiled for the CPU or the GPU when it first runs.

    The function's annotations are its compiled signature. Each is `int`, `float`, `Key`, or an array such as `Bytes`.

    Args:
        function: The kernel's code, which returns nothing.
        levels: The type of its `Levels` arrays. A loader sets this to the images' type.
        **details: For built-in kernels: by a parameter's name, an array's type or a `Fixed` parameter's value.
    """

    def __init__(self, function: Callable[..., None], levels: type = np.uint8, **details: Any) -> None:
        self.function: Any = function
        self.parameters: dict[str, Parameter] = {}
        self.__module__, annotations = function.__module__, inspect.get_annotations(function, eval_str=True)
        for name in function.__code__.co_varnames[: function.__code__.co_argcount]:
            kind = annotations.get(name)
            parameter = Parameter(kind.__name__) if kind in (int, float) else [None, *get_args(kind)][-1]
            if not isinstance(parameter, Parameter):
                raise OptionError(f"annotate the {name} of {self!r} as int, float, Key, or an array such as Bytes")
            detail = levels if kind in (Levels, LevelScratch) else parameter.detail
            self.parameters[name] = Parameter(parameter.role, details.get(name, detail))
        columns = [each for each in self.parameters.values() if each.role != "fixed"]
        self.is_float = [each.role == "float" for each in columns]
        self.scratches = [
            (at, np.dtype(each.detail).itemsize) for at, each in enumerate(columns) if each.role == "scratch"
        ]
        self.row = struct.Struct("".join({"float": "d", "key": "Q"}.get(each.role, "q") for each in columns))

    def __repr__(self) -> str:
        return f"the kernel {self.function.__qualname__}"

    def __reduce__(self) -> str:
        """By name, like a function."""
        return str(self.function.__qualname__)

    @functools.cache  # noqa: B019
    def variant(self, levels: type = np.uint8, **details: Any) -> "Kernel":
        """With another type for all `Levels`. By name, it takes an array's type or a `Fixed` parameter's value."""
        return Kernel(self.function, levels, **details)


def files_of_helpers(function: Any) -> set[str]:
    called = (function.__globals__.get(name) for name in function.__code__.co_names)
    helpers = [each for each in called if isinstance(each, types.FunctionType) and each in _helpers]
    helpers = [each for each in helpers if each.__module__.startswith("gses_stream.")]  # a user's may have no file
    return {file for each in helpers for file in (each.__code__.co_filename, *files_of_helpers(each))}


def rebind(function: Any, primitives: Mapping[Any, Any], compile_helper: Callable[[Any], Any]) -> Any:
    """A copy of `function` that calls one back end's primitives and helpers."""
    scope = dict(function.__globals__)
    for name in function.__code__.co_names:
        value = scope.get(name)
        if isinstance(value, types.FunctionType):
            if value not in _helpers and value not in primitives:
                raise OptionError(f"{function.__name__} calls {name}, so mark that @helper")
            scope[name] = compile_helper(value) if value in _helpers else primitives[value]
    return types.FunctionType(function.__code__, scope, function.__name__)
