"""The subset of Python that both Numba and cupyx.jit compile. docs/design.md gives its rules.

A kernel loops over `rows(height)`, and within a row over `lanes(width)`. On the CPU both are plain
ranges. On a GPU the rows are shared among blocks, and the lanes among the threads of a block.
"""

import math
import types
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Generic, ParamSpec, TypeAlias, TypeVar, get_args, get_origin

import numpy as np

Array: TypeAlias = Any  # NumPy's or CuPy's

# Inside a kernel an array is a flat pointer, with neither shape nor negative indices.
Bytes: TypeAlias = Annotated[Any, np.uint8]
Words: TypeAlias = Annotated[Any, np.uint16]
Levels: TypeAlias = Annotated[Any, np.unsignedinteger]  # Bytes, or an array's type in `Kernel.for_levels_of`
Ints: TypeAlias = Annotated[Any, np.int32]
Floats: TypeAlias = Annotated[Any, np.float32]
Key: TypeAlias = Annotated[int, "64 random bits"]

u8: Callable[[Any], int] = np.uint8  # type: ignore[assignment]
u16: Callable[[Any], int] = np.uint16  # type: ignore[assignment]
u32: Callable[[Any], int] = np.uint32  # type: ignore[assignment]
i32: Callable[[Any], int] = np.int32  # type: ignore[assignment]
f32: Callable[[Any], float] = np.float32  # type: ignore[assignment]

_Parameters = ParamSpec("_Parameters")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_helpers: set[Callable[..., Any]] = set()


def rows(count: int) -> range:
    """The rows that this worker computes."""
    return range(count)


def lanes(count: int) -> range:
    """The positions within a row that this thread computes: the same ones in every loop."""
    return range(count)


def worker() -> int:
    """Which slice of a scratch array is this worker's."""
    return 0


def barrier() -> None:
    """Stands between a write and another lane's read of it, and between that read and the next write."""


def at(array: Array, offset: int) -> Array:
    """The array from `offset` on."""
    return array[offset:]


def sqrt(value: float) -> float:
    return math.sqrt(value)


def helper(function: _Function) -> _Function:
    """Lets kernels call `function`. It stays callable from Python."""
    _helpers.add(function)
    return function


class Kernel(Generic[_Parameters]):
    """A function that `Device.run` can launch. Its annotations are its compiled signature."""

    def __init__(self, function: Callable[_Parameters, None], levels: type = np.uint8) -> None:
        self.function: Any = function
        self.parameters = [kind for name, kind in function.__annotations__.items() if name != "return"]
        self.element_types = [levels if kind == Levels else _element_type(kind) for kind in self.parameters]
        self.arrays = [(place, element) for place, element in enumerate(self.element_types) if element]
        self._variants = {levels: self}

    def for_levels_of(self, image: Array) -> "Kernel[_Parameters]":
        levels = image.dtype.type
        return self._variants.get(levels) or self._variants.setdefault(levels, Kernel(self.function, levels))

    def check(self, arguments: tuple[Any, ...]) -> None:
        """Compiled code sees bare pointers, so a wrong array has to be caught here."""
        if len(arguments) != len(self.parameters):
            raise TypeError(f"{self.function.__name__} takes {len(self.parameters)} arguments")
        for place, element_type in self.arrays:
            if not (arguments[place].dtype.type is element_type and arguments[place].flags.c_contiguous):
                raise TypeError(f"{self.function.__name__} needs a contiguous {element_type.__name__} array")


def _element_type(annotation: Any) -> type | None:
    return get_args(annotation)[1] if get_origin(annotation) is Annotated and annotation != Key else None


def rebind(function: Any, primitives: Mapping[Any, Any], compile_helper: Callable[[Any], Any]) -> Any:
    """A copy of `function` that calls one back end's primitives and helpers."""
    scope = dict(function.__globals__)
    for name in function.__code__.co_names:
        value = scope.get(name)
        if isinstance(value, types.FunctionType):
            scope[name] = compile_helper(value) if value in _helpers else primitives[value]
    return types.FunctionType(function.__code__, scope, function.__name__)
