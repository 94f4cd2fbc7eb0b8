"""Defocus blur: a correlation with a soft disk."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from gses_stream.distortions.record import SEVERITIES, Distortion, Group, by_severity
from gses_stream.distortions.tables import centred_bell
from gses_stream.kernels.language import (
    Bytes,
    Floats,
    FloatScratch,
    Kernel,
    at,
    barrier,
    f32,
    helper,
    i32,
    lanes,
    rows,
)
from gses_stream.kernels.launches import Launches
from gses_stream.kernels.pixels import TAP_GROUP, add_across, clear, floor_level

_RADIUS_AND_SOFTNESS = ((3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5))
_NEGLIGIBLE = 1e-6


def _lower_half_of_disk(severity: int) -> NDArray[np.float32]:
    """The centre row, halved because it is added to itself, and the rows below it."""
    radius, softness = _RADIUS_AND_SOFTNESS[severity - 1]
    # The reference softens within a fixed square, which brightens the two largest disks slightly.
    side = np.arange(-max(radius, 8), max(radius, 8) + 1)
    disk = (side[:, None] ** 2 + side**2 <= radius**2).astype(float)
    disk /= disk.sum()
    for axis in (0, 1):
        disk = ndimage.correlate1d(disk, centred_bell(softness, 1 if radius <= 8 else 2), axis, mode="mirror")
    used = disk.max(axis=0) > _NEGLIGIBLE
    half = np.where(disk > _NEGLIGIBLE, disk, 0)[used & (side >= 0)][:, used]
    half[0] /= 2
    return np.pad(half, ((0, 0), (0, TAP_GROUP))).astype(np.float32)  # a chord's last group of taps runs over


_HALF_SHAPES = by_severity([_lower_half_of_disk(severity).shape for severity in SEVERITIES])


@helper
def _mirror(position: int, length: int) -> int:
    """Reflect about the first and last pixel, as often as a small image needs."""
    period = max(2 * length - 2, 1)
    folded = position % period
    return min(folded, period - folded)


@Kernel
def disk_blur(
    out: Bytes, image: Bytes, height: int, width: int, weights: Floats, reach: int, taps: int, total: FloatScratch
) -> None:
    pair = at(total, 3 * width)
    inside = at(pair, 3 * reach)
    for y in rows(height):
        clear(total, 3 * width)
        for distance in range(reach + 1):
            # The disk is symmetric, so two rows share one pass of taps.
            above = at(image, 3 * width * _mirror(y - distance, height))
            below = at(image, 3 * width * _mirror(y + distance, height))
            barrier()
            for j in lanes(3 * width):
                inside[j] = f32(i32(above[j]) + i32(below[j]))
            barrier()
            for margin in lanes(taps):
                x = margin if margin < reach else margin + width
                for channel in range(3):
                    pair[3 * x + channel] = inside[3 * _mirror(x - reach, width) + channel]
            barrier()
            chord = at(weights, distance * taps)
            skipped = 0
            while chord[skipped] == f32(0):
                skipped += 1
            used = 2 * (reach - skipped) + 1
            add_across(total, at(pair, 3 * skipped), width, at(chord, skipped), used)
        for j in lanes(3 * width):
            out[3 * width * y + j] = floor_level(total[j])


def sample(launches: Launches, group: Group) -> None:
    weights, (height, taps) = launches.constant(_lower_half_of_disk, group.severity), _HALF_SHAPES[:, group.severity]
    launches.add(disk_blur, group.chain, *group.pixels, weights, height - 1, taps, 3 * (2 * group.width + taps))


DEFOCUS = Distortion("defocus_blur", sample, reach=int(_HALF_SHAPES[0].max()) - 1, cost=20)
