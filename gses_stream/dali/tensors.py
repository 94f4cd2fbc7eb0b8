"""What a DALI Python operator is handed, read straight from its DLPack capsules. No array is made for each image."""

import ctypes
from typing import Any, NamedTuple

from nvidia.dali import ops

_KINDS = {0: "int", 1: "uint", 2: "float"}


class _Header(ctypes.Structure):
    """DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_uint64),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(NamedTuple):
    """DALI's are dense. One lasts only for the operator's call."""

    address: int
    shape: list[int]
    dtype: str


def tensors_in(capsules: list[Any]) -> list[Tensor]:
    headers = [_Header.from_address(_pointer_in(capsule, b"dltensor")) for capsule in capsules]
    dtype = f"{_KINDS.get(headers[0].kind, 'another type of ')}{headers[0].bits}"
    return [Tensor(each.data + each.byte_offset, each.shape[: each.ndim], dtype) for each in headers]


def current_stream() -> int:
    """Within an operator on a GPU: the stream on which its inputs are ready, and in whose order they are reused."""
    return int(ops.PythonFunction.current_stream().ptr)
