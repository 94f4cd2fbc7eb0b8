"""Random draws inside kernels: a hash of a key and of the value's position."""

from gses_stream.kernels.language import Key, f32, helper, i32, sqrt, u32
from gses_stream.kernels.narrow import xor_shifted


@helper
def random_bits(key: Key, position: int) -> int:
    """32 random bits, which depend only on `key` and `position`. Give each draw its own position.

    The multipliers and shifts are from Chris Wellons' hash-prospector.
    """
    bits = u32(u32(position) + u32(key))
    bits = u32(xor_shifted(bits, 16) * u32(0x21F0AAAD))
    bits = u32(bits ^ u32(key >> u32(32)))
    bits = u32(xor_shifted(bits, 15) * u32(0x735A2D97))
    return xor_shifted(bits, 15)


@helper
def high_half(bits: int) -> int:
    """The upper 16 of the 32 `bits`, as a number from 0 to 65,535."""
    return i32(bits >> u32(16))


@helper
def low_half(bits: int) -> int:
    """The lower 16 of the 32 `bits`, as a number from 0 to 65,535."""
    return i32(bits & u32(0xFFFF))


@helper
def normal(half_bits: int) -> float:
    """A standard normal value from `half_bits`, which `high_half` or `low_half` gives.

    It is a rational fit to the quantile function, within 0.008 up to three sigma. Unlike a table or a logarithm, it
    vectorises on the CPU.
    """
    u = (f32(half_bits) - f32(32767.5)) * f32(1 / 32768)
    s = sqrt((f32(1) - u) * (f32(1) + u))
    return (
        u
        * (f32(4.718855) + s * (f32(156.3672) + s * f32(38.79884)))
        / (f32(1) + s * (f32(53.222) + s * f32(104.02647)))
    )
