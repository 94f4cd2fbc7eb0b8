"""Stream WebDataset shards through NVIDIA DALI, with the GSES robustness augmentation on the fly."""

import importlib
from typing import TYPE_CHECKING, Any

from gses_stream.errors import DataError, GsesError, OptionError, SetupError

if TYPE_CHECKING:
    from gses_stream import dali, recipes
    from gses_stream.augment.boxes import BoxFilter
    from gses_stream.augment.colour import HSVJitter, PhotometricDistort
    from gses_stream.augment.composing import OneOf
    from gses_stream.augment.copy_blend import CopyBlend, CutBlur, Cutout
    from gses_stream.augment.corrupt import corrupt
    from gses_stream.augment.cropping import FixedCrop, IoUCrop, PadCrop, RandomCrop, ZoomOut
    from gses_stream.augment.distort import Corrupt, Distort
    from gses_stream.augment.flip import Flip, QuarterTurn, VerticalFlip
    from gses_stream.augment.gses import GSES
    from gses_stream.augment.mixing import MixUp, Mosaic
    from gses_stream.augment.output import Output
    from gses_stream.augment.scaling import Affine, Resize, ScaleJitter
    from gses_stream.convert.api import convert, write_shards
    from gses_stream.convert.examples import Example
    from gses_stream.distortions import DISTORTIONS, HELD_OUT_DISTORTIONS
    from gses_stream.evaluate.results import Robustness
    from gses_stream.evaluate.run import robustness
    from gses_stream.inspection import info, verify
    from gses_stream.loaders.classification import ClassificationLoader
    from gses_stream.loaders.detection import DetectionLoader
    from gses_stream.loaders.detection_formats import Batch
    from gses_stream.loaders.grouping import AspectGroups
    from gses_stream.loaders.restoration import RestorationLoader
    from gses_stream.loaders.selection import Labels
    from gses_stream.remote import Remote

__all__ = [
    "DISTORTIONS",
    "GSES",
    "HELD_OUT_DISTORTIONS",
    "Affine",
    "AspectGroups",
    "Batch",
    "BoxFilter",
    "ClassificationLoader",
    "CopyBlend",
    "Corrupt",
    "CutBlur",
    "Cutout",
    "DataError",
    "DetectionLoader",
    "Distort",
    "Example",
    "FixedCrop",
    "Flip",
    "GsesError",
    "HSVJitter",
    "IoUCrop",
    "Labels",
    "MixUp",
    "Mosaic",
    "OneOf",
    "OptionError",
    "Output",
    "PadCrop",
    "PhotometricDistort",
    "QuarterTurn",
    "RandomCrop",
    "Remote",
    "Resize",
    "RestorationLoader",
    "Robustness",
    "ScaleJitter",
    "SetupError",
    "VerticalFlip",
    "ZoomOut",
    "convert",
    "corrupt",
    "dali",
    "info",
    "recipes",
    "robustness",
    "verify",
    "write_shards",
]

# Imported on first use, so that converting shards loads neither torch nor DALI.
_HOMES = {
    "Affine": "augment.scaling",
    "AspectGroups": "loaders.grouping",
    "Batch": "loaders.detection_formats",
    "BoxFilter": "augment.boxes",
    "ClassificationLoader": "loaders.classification",
    "CopyBlend": "augment.copy_blend",
    "Corrupt": "augment.distort",
    "CutBlur": "augment.copy_blend",
    "Cutout": "augment.copy_blend",
    "DISTORTIONS": "distortions",
    "DetectionLoader": "loaders.detection",
    "Distort": "augment.distort",
    "Example": "convert.examples",
    "FixedCrop": "augment.cropping",
    "Flip": "augment.flip",
    "GSES": "augment.gses",
    "HELD_OUT_DISTORTIONS": "distortions",
    "HSVJitter": "augment.colour",
    "IoUCrop": "augment.cropping",
    "Labels": "loaders.selection",
    "MixUp": "augment.mixing",
    "Mosaic": "augment.mixing",
    "OneOf": "augment.composing",
    "Output": "augment.output",
    "PadCrop": "augment.cropping",
    "PhotometricDistort": "augment.colour",
    "QuarterTurn": "augment.flip",
    "RandomCrop": "augment.cropping",
    "Remote": "remote",
    "Resize": "augment.scaling",
    "RestorationLoader": "loaders.restoration",
    "Robustness": "evaluate.results",
    "ScaleJitter": "augment.scaling",
    "VerticalFlip": "augment.flip",
    "ZoomOut": "augment.cropping",
    "convert": "convert.api",
    "corrupt": "augment.corrupt",
    "info": "inspection",
    "robustness": "evaluate.run",
    "verify": "inspection",
    "write_shards": "convert.api",
}

# Python binds a subpackage's name when it is first imported. That happens here, and then the name goes to the function.
importlib.import_module("gses_stream.convert")
del globals()["convert"]


def __getattr__(name: str) -> Any:
    if name in ("dali", "recipes"):
        return importlib.import_module(f"gses_stream.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"gses_stream.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'gses_stream' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
