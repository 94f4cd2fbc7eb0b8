"""Reaches what a direct call hides: an operator's draws and scenes, and a distortion's own launches."""

import numpy as np

from gses_stream.distortions.record import Group
from gses_stream.ops.arrays import EIGHT_BITS, apply_to_arrays
from gses_stream.ops.draws import Draws, Surroundings
from gses_stream.ops.operator import compose
from gses_stream.render.scenes import Scenes


def start(seeds, height, width):
    """The draws and scenes of a call with each seed, as one batch."""
    rows = np.arange(len(seeds))
    draws = Draws(np.array(seeds, np.uint64), rows, Surroundings(height, width))
    return draws, Scenes.of(0 * rows + height, 0 * rows + width)


def scenes_after(operators, seeds, height, width):
    draws, scenes = start(seeds, height, width)
    return compose(operators, scenes, draws)


def distorted(add_launches, image, severity, key):
    def change(launches, empty, own):
        size = own.height, own.width
        add_launches(launches, Group(empty(*size).address, own.address, *size, own.chain, severity, key))

    return apply_to_arrays(change, EIGHT_BITS, image)
