"""For the kernels that compute at an image's own depth, 8 bits or 16. Their constants count levels of 255 at either."""

from typing import Any

from gses_stream.kernels.language import Levels, as_element, f32, helper, i32
from gses_stream.kernels.pixels import floor_level

DEEPER = 257  # 65535 / 255


@helper
def level_size(image: Levels) -> int:
    """How many of its values make a level of 255. The compiler knows the answer."""
    return DEEPER if i32(as_element(image, i32(256))) != 0 else 1


@helper
def floor_value(out: Levels, value: float) -> Any:
    """As `floor_level`, at the depth of `out`."""
    if level_size(out) == 1:
        return as_element(out, i32(floor_level(value)))
    # No nudge: at this size it is a mere rounding error, which would depend on a pixel's place in its row.
    return as_element(out, i32(min(max(value, f32(0)), f32(255 * DEEPER))))
