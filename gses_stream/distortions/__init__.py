"""The 15 common distortions of `imagecorruptions` (Michaelis et al., 2019; Hendrycks and Dietterich, 2019).

A function in `VERSIONS` returns one whole distorted version of an image. One in `SAMPLERS` draws every value,
independently, from what the versions hold at that position. The constants of each severity are those of
`imagecorruptions`.
"""

from collections.abc import Callable

from gses_stream.distortions import defocus, elastic, fog, frost, glass, jpeg, motion, noise, pixelate, snow, tone, zoom
from gses_stream.kernels.device import Device
from gses_stream.kernels.language import Array

# (device, contiguous uint8 HWC RGB image, severity, key) -> a new image
Sampler = Callable[[Device, Array, int, int], Array]

SAMPLERS: dict[str, Sampler] = {
    "gaussian_noise": noise.gaussian,
    "shot_noise": noise.shot,
    "impulse_noise": noise.impulse,
    "defocus_blur": defocus.sample,
    "glass_blur": glass.sample,
    "motion_blur": motion.sample,
    "zoom_blur": zoom.sample,
    "snow": snow.sample,
    "frost": frost.sample,
    "fog": fog.sample,
    "brightness": tone.brightness,
    "contrast": tone.contrast,
    "elastic_transform": elastic.sample,
    "pixelate": pixelate.sample,
    "jpeg_compression": jpeg.sample,
}
DISTORTIONS = tuple(SAMPLERS)
# The paper keeps these out of training and of mPC. They have no kernels, and `library` runs them.
HELD_OUT_DISTORTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
PLAIN_DISTORTIONS = DISTORTIONS + HELD_OUT_DISTORTIONS
SEVERITIES = (1, 2, 3, 4, 5)

# The others are deterministic, or independent from value to value already.
VERSIONS: dict[str, Sampler] = SAMPLERS | {
    "glass_blur": glass.version,
    "motion_blur": motion.version,
    "snow": snow.version,
    "frost": frost.version,
    "fog": fog.version,
    "elastic_transform": elastic.version,
}

# Roughly, in the time that painting the image takes. They decide only how a batch is spread over threads.
COSTS = dict.fromkeys(DISTORTIONS, 8) | dict.fromkeys(HELD_OUT_DISTORTIONS, 100)
COSTS |= dict.fromkeys(("defocus_blur", "frost", "elastic_transform"), 20)
COSTS |= dict.fromkeys(("glass_blur", "motion_blur", "zoom_blur"), 40)

# A pixel's law depends only on the input within this many rows and columns, so a window with that margin can stand in
# for the image, if its top left corner is a multiple of 16. The distortions left out need the whole image.
REACH: dict[str, int] = {
    "gaussian_noise": 0,
    "shot_noise": 0,
    "impulse_noise": 0,
    "defocus_blur": max(map(defocus.reach, SEVERITIES)),
    "glass_blur": max(map(glass.reach, SEVERITIES)),
    "motion_blur": max(map(motion.reach, SEVERITIES)),
    "brightness": 0,
    "jpeg_compression": jpeg.REACH,
}
