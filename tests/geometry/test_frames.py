"""The eight orientations move maps as they move pixels."""

import numpy as np
import pytest
from pairs import noise

from gses_stream.frames import Orientation, Window
from gses_stream.geometry.maps import Map


@pytest.mark.parametrize("tag", range(1, 9))
def test_an_orientation_moves_windows_as_it_moves_pixels(tag):
    image, window, orientation = noise(7, 9), Window(1, 2, 3, 5), Orientation.of_exif(tag)
    turned, move = orientation.view(image), Map.of_orientation(orientation, 7, 9)
    (left, top), (right, bottom) = np.sort(move.move_points(np.array([[2, 1], [7, 4]])), axis=0).astype(int)
    np.testing.assert_array_equal(turned[top:bottom, left:right], orientation.view(image[window.slices]))
    np.testing.assert_array_equal(orientation.inverse().view(turned), image)
    assert move.orientation == orientation


@pytest.mark.parametrize("quarters", range(4))
def test_turns_are_anticlockwise(quarters):
    image = noise(7, 9)
    np.testing.assert_array_equal(Orientation.of_turns(quarters).view(image), np.rot90(image, quarters))
