"""Runs `imagecorruptions` itself, seeded, and apart from NumPy's global generator."""

import functools
import importlib
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from PIL import Image

from gses_stream.distortions.record import Distortion, Group
from gses_stream.errors import SetupError
from gses_stream.kernels.language import Array
from gses_stream.kernels.launches import Launches

_SMALLEST_SIDE = 32
_TAKE_A_SEED = ("glass_blur", "impulse_noise")  # these two have generators of their own


@functools.cache
def load() -> ModuleType:
    """The library's distortions. This is the only place that imports it, and with it OpenCV."""
    reason = 'The held-out distortions and backend="imagecorruptions" need'
    try:
        module = importlib.import_module("imagecorruptions.corruptions")
    except ImportError as error:
        raise SetupError(
            f"{reason} imagecorruptions-imaug and OpenCV, and importing them failed: {error}. On a machine without "
            "libGL, run `pip uninstall -y opencv-python && pip install --force-reinstall --no-deps "
            "opencv-python-headless`."
        ) from error
    if not all("seed" in getattr(module, name).__code__.co_varnames for name in _TAKE_A_SEED):
        raise SetupError(
            f"{reason} imagecorruptions-imaug, but a release that cannot be seeded stands in its place. Run "
            "`pip uninstall -y imagecorruptions && pip install --force-reinstall --no-deps imagecorruptions-imaug`."
        )
    return module


class _PrivateNumpy:
    """NumPy, but with a generator of its own as `random`."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.RandomState(seed)

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def _seeded(distortion: str, seed: int) -> Any:
    """The library's own code with other globals. A lock round the global generator would not stop users' threads."""
    original = vars(load())
    private: dict[str, Any] = original | {"np": _PrivateNumpy(seed)}
    for name, value in original.items():
        if isinstance(value, FunctionType) and value.__globals__ is original:
            private[name] = FunctionType(value.__code__, private, name, value.__defaults__, value.__closure__)
    return functools.partial(private[distortion], seed=seed) if distortion in _TAKE_A_SEED else private[distortion]


def _version(distortion: str, image: Array, severity: int, key: int) -> Array:
    """What the library gives after `np.random.seed(key % 2**32)`."""
    height, width, _ = image.shape
    margins = [(0, max(_SMALLEST_SIDE - side, 0)) for side in (height, width)]
    padded = np.pad(image, [*margins, (0, 0)], "symmetric")
    with np.errstate(invalid="ignore"):
        values = np.asarray(_seeded(distortion, key % 2**32)(Image.fromarray(padded), severity))
    # Spatter divides by zero when no drop falls, as on many small images, and the library then returns black.
    return np.where(np.isnan(values), padded, values).astype(np.uint8)[:height, :width]


def distortion(name: str, reach: int | None = None) -> Distortion:
    def version(launches: Launches, group: Group) -> None:
        function = functools.partial(_version, name)
        launches.add_host_call(function, group.chain, *group.pixels, group.severity, group.key)

    return Distortion(name, None, version, reach, cost=100)
