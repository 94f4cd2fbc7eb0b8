"""Stream WebDataset shards through NVIDIA DALI, with the GSES robustness augmentation on the fly."""

import importlib
from typing import TYPE_CHECKING, Any

from gses_stream.errors import DataError, GsesError, OptionError, SetupError

if TYPE_CHECKING:
    from gses_stream import dali
    from gses_stream.augment.copy_blend import CopyBlend, CutBlur, Cutout
    from gses_stream.augment.corrupt import corrupt
    from gses_stream.augment.distort import Distort
    from gses_stream.augment.flip import Flip, QuarterTurn, VerticalFlip
    from gses_stream.augment.gses import GSES
    from gses_stream.conversion import convert, write_shards
    from gses_stream.distortions import DISTORTIONS
    from gses_stream.formats.examples import Example
    from gses_stream.inspection import info, verify
    from gses_stream.loaders.classification import ClassificationLoader
    from gses_stream.loaders.detection import DetectionLoader
    from gses_stream.loaders.restoration import RestorationLoader
    from gses_stream.remote import Remote

__all__ = [
    "DISTORTIONS",
    "GSES",
    "ClassificationLoader",
    "CopyBlend",
    "CutBlur",
    "Cutout",
    "DataError",
    "DetectionLoader",
    "Distort",
    "Example",
    "Flip",
    "GsesError",
    "OptionError",
    "QuarterTurn",
    "Remote",
    "RestorationLoader",
    "SetupError",
    "VerticalFlip",
    "convert",
    "corrupt",
    "dali",
    "info",
    "verify",
    "write_shards",
]

# Imported on first use, so that converting shards loads neither torch nor DALI.
_HOMES = {
    "ClassificationLoader": "loaders.classification",
    "CopyBlend": "augment.copy_blend",
    "CutBlur": "augment.copy_blend",
    "Cutout": "augment.copy_blend",
    "DISTORTIONS": "distortions",
    "DetectionLoader": "loaders.detection",
    "Distort": "augment.distort",
    "Example": "formats.examples",
    "Flip": "augment.flip",
    "GSES": "augment.gses",
    "QuarterTurn": "augment.flip",
    "Remote": "remote",
    "RestorationLoader": "loaders.restoration",
    "VerticalFlip": "augment.flip",
    "convert": "conversion",
    "corrupt": "augment.corrupt",
    "info": "inspection",
    "verify": "inspection",
    "write_shards": "conversion",
}


def __getattr__(name: str) -> Any:
    if name == "dali":
        return importlib.import_module("gses_stream.dali")
    if name in _HOMES:
        return getattr(importlib.import_module(f"gses_stream.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'gses_stream' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
