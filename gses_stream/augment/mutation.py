"""GSES on one image.

A draw from a Gaussian KDE is one of its points, chosen uniformly, plus Gaussian noise. So a selected
value is what one fresh version of the distortion holds there, plus noise as wide as the bandwidth.
"""

from typing import NamedTuple

from gses_stream import keys
from gses_stream.distortions import SAMPLERS
from gses_stream.kernels.device import Device
from gses_stream.kernels.draws import high_half, low_half, normal, random_bits
from gses_stream.kernels.language import Array, Bytes, Kernel, Key, at, f32, helper, i32, lanes, rows, u8
from gses_stream.kernels.pixels import nearest_level


@helper
def _kde_draw(level: int, bandwidth: float, half_bits: int) -> int:
    return nearest_level(f32(level) + bandwidth * normal(half_bits))


@Kernel
def select_and_smooth(
    drawn: Bytes, image: Bytes, height: int, width: int, threshold: int, bandwidth: float, key: Key
) -> None:
    for y in rows(height):
        for x in lanes(width):
            position = y * width + x
            pixel = at(drawn, 3 * position)
            original = at(image, 3 * position)
            first = random_bits(key, 2 * position)
            second = random_bits(key, 2 * position + 1)
            red = original[0]
            green = original[1]
            blue = original[2]
            new_red = _kde_draw(pixel[0], bandwidth, low_half(first))
            new_green = _kde_draw(pixel[1], bandwidth, high_half(second))
            new_blue = _kde_draw(pixel[2], bandwidth, low_half(second))
            selected = high_half(first) < i32(threshold)
            pixel[0] = u8(new_red if selected else red)
            pixel[1] = u8(new_green if selected else green)
            pixel[2] = u8(new_blue if selected else blue)


class Mutation(NamedTuple):
    """Everything that decides the pixels of one new sample."""

    distortion: str
    severity: int
    tau: float
    bandwidth: float
    key: int

    def apply(self, device: Device, image: Array) -> Array:
        """A new image from a contiguous uint8 HWC RGB one."""
        height, width, _ = image.shape
        drawn = SAMPLERS[self.distortion](device, image, self.severity, keys.derive(self.key, keys.Use.VERSION))
        threshold, key = round(self.tau * 2**16), keys.derive(self.key, keys.Use.KDE)
        device.run(select_and_smooth, height, drawn, image, height, width, threshold, self.bandwidth, key)
        return drawn
