"""The 15 common distortions of `imagecorruptions` (Michaelis et al., 2019; Hendrycks and Dietterich, 2019).

Each function returns an image whose every value is drawn, independently, from what that distortion
would leave at that position. The constants of each severity are those of `imagecorruptions`.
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
SEVERITIES = (1, 2, 3, 4, 5)
