"""The horizontal flip."""

from dataclasses import dataclass
from typing import TypeVar

from gses_stream import keys, options
from gses_stream.augment.arrays import apply_to_array

_Image = TypeVar("_Image")


@dataclass(frozen=True, kw_only=True)
class Flip:
    """Mirrors a sample left to right, labels included, with probability `p`."""

    p: float = 0.5

    def __post_init__(self) -> None:
        object.__setattr__(self, "p", options.number("p", self.p, 0, 1))

    def __call__(self, image: _Image, *, seed: int) -> _Image:
        """A copy of a uint8 HWC or grey image, mirrored with probability `p`."""
        step = -1 if self.draw(options.seed(seed)) else 1
        flipped: _Image = apply_to_array(lambda _, pixels: pixels[:, ::step].copy(), image)
        return flipped

    def draw(self, key: int) -> bool:
        return keys.chance(keys.derive(key, keys.Use.FLIP), self.p)
