"""What a DALI Python operator is handed, read straight from its DLPack capsules. No object is made for each image."""

import ctypes
import itertools
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import ops

from gses_stream.columns import Integers
from gses_stream.kernels.cpu import compiled_holding_lock, words_at

_DATA, _KIND, _SHAPE, _OFFSET = 0, 2, 3, 5  # among the 64-bit words of DLPack's `DLTensor`
_NUMBERS = {0: "int", 1: "uint", 2: "float"}
_prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)
_pointer_in = _prototype(("PyCapsule_GetPointer", ctypes.pythonapi))


class Tensors(NamedTuple):
    """DALI's are dense, and last only for the operator's call."""

    addresses: Integers
    shapes: Integers  # [axes, count]
    dtype: str


@compiled_holding_lock
def _read(headers: Integers, addresses: Integers, shapes: Integers) -> None:
    for row in range(len(headers)):
        header = words_at(headers[row])
        addresses[row] = header[_DATA] + header[_OFFSET]
        for axis in range(len(shapes)):
            shapes[axis, row] = words_at(header[_SHAPE])[axis]


def tensors_in(capsules: list[Any]) -> Tensors:
    headers = np.fromiter(map(_pointer_in, capsules, itertools.repeat(b"dltensor")), np.int64, len(capsules))
    kind = ctypes.string_at(int(headers[0]) + 8 * _KIND, 6)  # the number of axes, then that of the type, and its bits
    _read(headers, addresses := np.empty_like(headers), shapes := np.empty((kind[0], len(headers)), np.int64))
    return Tensors(addresses, shapes, f"{_NUMBERS.get(kind[4], 'another type of ')}{kind[5]}")


def current_stream() -> int:
    """Within an operator on a GPU: the stream on which its inputs are ready, and in whose order they are reused."""
    return int(ops.PythonFunction.current_stream().ptr)
