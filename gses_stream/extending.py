"""The names that you need to write a kernel, and to make a distortion from one."""

from gses_stream.distortions.own import distortion
from gses_stream.kernels.draws import high_half, low_half, normal, random_bits
from gses_stream.kernels.language import (
    Bytes,
    Floats,
    FloatScratch,
    Ints,
    IntScratch,
    Kernel,
    Key,
    Levels,
    as_element,
    at,
    barrier,
    f32,
    helper,
    i32,
    lanes,
    rows,
    sqrt,
    u8,
    u32,
)
from gses_stream.kernels.pixels import clamp, lerp, nearest_level

__all__ = [
    "Bytes", "FloatScratch", "Floats", "IntScratch", "Ints", "Kernel", "Key", "Levels", "as_element", "at", "barrier",
    "clamp", "distortion", "f32", "helper", "high_half", "i32", "lanes", "lerp", "low_half", "nearest_level", "normal",
    "random_bits", "rows", "sqrt", "u8", "u32",
]  # fmt: skip
