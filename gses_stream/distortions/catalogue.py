"""The distortions by name."""

from gses_stream.distortions import (
    defocus,
    elastic,
    fog,
    frost,
    glass,
    jpeg,
    library,
    motion,
    noise,
    pixelate,
    snow,
    tone,
    zoom,
)

_COMMON = (
    *(noise.GAUSSIAN, noise.SHOT, noise.IMPULSE),
    *(defocus.DEFOCUS, glass.GLASS, motion.MOTION, zoom.ZOOM),
    *(snow.SNOW, frost.FROST, fog.FOG, tone.BRIGHTNESS),
    *(tone.CONTRAST, elastic.ELASTIC, pixelate.PIXELATE, jpeg.JPEG),
)
DISTORTIONS = tuple(each.name for each in _COMMON)
"""The names of the 15 common distortions, in four groups.

- Noise: `gaussian_noise`, `shot_noise` and `impulse_noise`.
- Blur: `defocus_blur`, `glass_blur`, `motion_blur` and `zoom_blur`.
- Weather: `snow`, `frost`, `fog` and `brightness`.
- Digital: `contrast`, `elastic_transform`, `pixelate` and `jpeg_compression`.
"""
HELD_OUT_DISTORTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
"""The paper keeps these four out of training and of mPC. They have no kernels, and run through `imagecorruptions`."""
# Stored loader states depend on this order.
THROUGH_LIBRARY = {
    each.name: library.distortion(each.name, each.reach)._replace(is_linear=each.is_linear, is_sparse=each.is_sparse)
    for each in _COMMON
}
THROUGH_LIBRARY |= {
    name: library.distortion(name)._replace(is_linear=name == "gaussian_blur") for name in HELD_OUT_DISTORTIONS
}
BY_NAME = THROUGH_LIBRARY | {each.name: each for each in _COMMON}
