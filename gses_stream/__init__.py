"""Stream WebDataset shards through NVIDIA DALI, with the GSES robustness augmentation on the fly."""

import importlib
from typing import TYPE_CHECKING, Any

from gses_stream.errors import DataError, GsesError, OptionError, SetupError

if TYPE_CHECKING:
    from gses_stream import dali
    from gses_stream.augment.flip import Flip
    from gses_stream.augment.gses import GSES
    from gses_stream.distortions import DISTORTIONS
    from gses_stream.loaders.detection import DetectionLoader

__all__ = [
    "DISTORTIONS",
    "GSES",
    "DataError",
    "DetectionLoader",
    "Flip",
    "GsesError",
    "OptionError",
    "SetupError",
    "dali",
]

# Imported on first use, so that converting shards loads neither torch nor DALI.
_HOMES = {
    "DISTORTIONS": "distortions",
    "DetectionLoader": "loaders.detection",
    "Flip": "augment.flip",
    "GSES": "augment.gses",
}


def __getattr__(name: str) -> Any:
    if name == "dali":
        return importlib.import_module("gses_stream.dali")
    if name in _HOMES:
        return getattr(importlib.import_module(f"gses_stream.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'gses_stream' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
