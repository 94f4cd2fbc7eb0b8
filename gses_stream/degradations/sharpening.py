"""Real-ESRGAN's unsharp mask, with its constants: detail is strengthened wherever there is much of it nearby."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from gses_stream import options
from gses_stream.degradations.blur import mirrored
from gses_stream.degradations.step import Degradation, Drawn, Values, Work
from gses_stream.distortions.tables import centred_bell
from gses_stream.frames import Window
from gses_stream.kernels.language import (
    Array,
    Bytes,
    Floats,
    FloatScratch,
    Kernel,
    at,
    barrier,
    f32,
    helper,
    lanes,
    rows,
    u8,
)
from gses_stream.kernels.launches import Launches
from gses_stream.kernels.pixels import TAP_GROUP, add_across, add_four, clear, lerp
from gses_stream.ops.draws import Draws
from gses_stream.render.images import Images

_RADIUS, _SIGMA, _THRESHOLD = 25, 8.0, 10 / 255
_TAPS = 2 * _RADIUS + 2  # a whole number of groups


def _bell() -> NDArray[np.float32]:
    return np.append(centred_bell(_SIGMA, _RADIUS), 0).astype(np.float32)


@helper
def _blur_row(
    total: Floats, image: Array, tall: int, wide: int, stride: int, y: int, left: int, width: int, weights: Floats
) -> None:
    """`total` has room for this row of the result, and for a row of the image with its margins."""
    row = at(total, 3 * (width + _RADIUS))
    barrier()
    clear(row, 3 * wide)
    for tap in range(0, _TAPS, TAP_GROUP):
        first = at(image, mirrored(y + tap - _RADIUS, tall) * stride)
        second = at(image, mirrored(y + tap + 1 - _RADIUS, tall) * stride)
        third = at(image, mirrored(y + tap + 2 - _RADIUS, tall) * stride)
        fourth = at(image, mirrored(y + tap + 3 - _RADIUS, tall) * stride)
        add_four(row, 3 * wide, at(weights, tap), first, second, third, fourth)
    barrier()
    for beyond in lanes(_TAPS):
        x = beyond - _RADIUS + (wide if beyond >= _RADIUS else 0)
        for channel in range(3):
            row[3 * x + channel] = row[3 * mirrored(x, wide) + channel]
    barrier()
    clear(total, 3 * width)
    add_across(total, at(row, 3 * (left - _RADIUS)), width, weights, _TAPS)


@Kernel
def find_detail(
    detail: Floats,
    mask: Bytes,
    top: int,
    left: int,
    height: int,
    width: int,
    image: Floats,
    tall: int,
    wide: int,
    stride: int,
    weights: Floats,
    total: FloatScratch,
) -> None:
    for y in rows(height):
        _blur_row(total, image, tall, wide, stride, top + y, left, width, weights)
        source = at(image, (top + y) * stride + 3 * left)
        for j in lanes(3 * width):
            own = source[j] - total[j]
            detail[3 * width * y + j] = own
            mask[3 * width * y + j] = u8(1 if max(own, -own) > f32(_THRESHOLD) else 0)


@Kernel
def add_detail(
    out: Floats,
    image: Floats,
    stride: int,
    top: int,
    left: int,
    height: int,
    width: int,
    detail: Floats,
    mask: Bytes,
    tall: int,
    wide: int,
    weights: Floats,
    amount: float,
    total: FloatScratch,
) -> None:
    for y in rows(height):
        _blur_row(total, mask, tall, wide, 3 * wide, top + y, left, width, weights)
        source = at(image, y * stride)
        own = at(detail, 3 * ((top + y) * wide + left))
        for j in lanes(3 * width):
            sharp = min(max(source[j] + amount * own[j], f32(0)), f32(1))
            out[3 * width * y + j] = lerp(source[j], sharp, total[j])


@dataclass(frozen=True, kw_only=True)
class Sharpen(Degradation):
    """Sharpens the input with Real-ESRGAN's unsharp mask, which strengthens detail where there is much of it nearby.

    Args:
        amount: How much of the detail is added, from 0 to 10. The detail is the image minus a blurred copy of it.
        target: Sharpen the target too. The step must then be the first of `degrade`, and not within a `OneOf`.
    """

    cost: ClassVar[int] = 60

    amount: float = 0.5
    target: bool = False

    def __post_init__(self) -> None:
        amount = options.number("amount", self.amount, 0, 10)
        options.settle(self, amount=amount, target=options.flag("target", self.target))

    @property
    def changes_target(self) -> bool:
        return self.target

    def values(self, draws: Draws) -> Values:
        return {"amount": np.full(len(draws.sample_keys), self.amount)}

    def needed(self, drawn: Drawn, wanted: Window) -> Window:
        return wanted.grown(2 * _RADIUS, 1, *drawn.size)

    def add(self, launches: Launches, drawn: Drawn, work: Work) -> Images:
        images, out, middle = work.images, work.empty(launches), work.wanted.grown(_RADIUS, 1, *drawn.size)
        count, weights = 3 * middle.height * middle.width, launches.constant(_bell)
        found, room = (launches.temporary(4 * count), launches.temporary(count)), 3 * (2 * images.width + _TAPS)
        source = images.address, images.height, images.width, images.stride
        launches.add(find_detail, out.chain, *found, *middle.within(work.held), *source, weights, room)
        inner, window = images.window(work.wanted.within(work.held)), work.wanted.within(middle)
        rest = middle.height, middle.width, weights, self.amount, room
        launches.add(add_detail, out.chain, out.address, inner.address, inner.stride, *window, *found, *rest)
        return out
