"""JPEG at any quality."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gses_stream import options
from gses_stream.columns import where
from gses_stream.degradations.step import Drawn, Occasional, Values, Work
from gses_stream.distortions import jpeg
from gses_stream.distortions.record import Group
from gses_stream.frames import Window
from gses_stream.kernels.launches import Launches
from gses_stream.ops.draws import Draws
from gses_stream.options import ends
from gses_stream.render.images import Images

_BLOCK = 16
_MARGIN = 4  # a pixel takes chroma from its neighbours, and libjpeg treats any narrower image in another way


@dataclass(frozen=True)
class JPEG(Occasional):
    """Compresses the input as a JPEG and decodes it again, as libjpeg does with 4:2:0 chroma subsampling.

    JPEG has 8 bits, so this step clips and rounds its input to those.

    Args:
        quality: libjpeg's quality, a whole number from 1 to 100, or a range to draw from.
        p: The chance that an image is compressed.
    """

    cost: ClassVar[int] = 8

    quality: tuple[int, int] | int

    def __post_init__(self) -> None:
        super().__post_init__()
        options.span("quality", self.quality, 1, 100)
        options.settle(
            self, quality=tuple(options.whole("quality", q, 1) for q in options.several("", self.quality, 2))
        )

    def takes(self, stored: type, is_first: bool) -> type:
        return np.uint8

    def leaves_unclipped(self, was: bool) -> bool:
        return False

    def values(self, draws: Draws) -> Values:
        return {"quality": draws.whole(*ends(self.quality))}

    def needed(self, drawn: Drawn, wanted: Window) -> Window:
        return wanted.grown(_MARGIN, _BLOCK, *drawn.size)

    def add(self, launches: Launches, drawn: Drawn, work: Work) -> Images:
        own = work.images
        if len(loose := where(own.stride != 3 * own.width)):
            own = own.replaced(loose, own.take(loose).copied(launches))
        out = Images.temporary(launches, own.height, own.width, own.chain, np.uint8)
        images = out.address, own.address, own.height, own.width, own.chain
        jpeg.compress(launches, Group(*images, drawn.values["quality"], drawn.key))
        return out.window(work.wanted.within(work.held))
