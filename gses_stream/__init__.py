"""Stream WebDataset shards through NVIDIA DALI, with the GSES robustness augmentation on the fly."""

import importlib
from typing import TYPE_CHECKING, Any

from gses_stream.errors import DataError, GsesError, OptionError, SetupError

if TYPE_CHECKING:
    from gses_stream import dali, extending, recipes
    from gses_stream.convert.api import convert, write_shards
    from gses_stream.convert.examples import Example
    from gses_stream.datasets.dataset import Dataset
    from gses_stream.degradations.blur import Blur, Sinc
    from gses_stream.degradations.compression import JPEG
    from gses_stream.degradations.noise import GaussianNoise, PoissonNoise
    from gses_stream.degradations.resizing import Downscale, Rescale
    from gses_stream.degradations.sharpening import Sharpen
    from gses_stream.distortions.catalogue import DISTORTIONS, HELD_OUT_DISTORTIONS
    from gses_stream.drawing.sheet import Preview
    from gses_stream.evaluate.estimates import ClassLoss, Estimate
    from gses_stream.evaluate.plain import Score, score
    from gses_stream.evaluate.results import Robustness
    from gses_stream.evaluate.run import robustness
    from gses_stream.inspection import info, verify
    from gses_stream.labels.selection import Labels
    from gses_stream.loaders.classification import ClassificationLoader
    from gses_stream.loaders.detection import DetectionLoader
    from gses_stream.loaders.formats import Batch
    from gses_stream.loaders.launchers import launch
    from gses_stream.loaders.restoration import RestorationLoader
    from gses_stream.ops.choosing import AspectGroups, BoxFilter
    from gses_stream.ops.colour import ColorJitter, HSVJitter, PhotometricDistort
    from gses_stream.ops.cropping import FixedCrop, IoUCrop, PadCrop, RandomCrop, ZoomOut
    from gses_stream.ops.distorting import GSES, Corrupt, Distort, corrupt
    from gses_stream.ops.erasing import RandomErasing
    from gses_stream.ops.flips import Flip, QuarterTurn, VerticalFlip
    from gses_stream.ops.functions import Apply
    from gses_stream.ops.mixing import CutMix, MixUp, Mosaic
    from gses_stream.ops.operator import OneOf, Operator
    from gses_stream.ops.patches import CopyBlend, CutBlur, Cutout
    from gses_stream.ops.policies import RandAugment, TrivialAugment
    from gses_stream.ops.scaling import Affine, MultiScale, Resize, ScaleJitter
    from gses_stream.ops.transform import Transform
    from gses_stream.plan.sampling import ClassBalanced, RepeatFactor
    from gses_stream.plan.schedule import Stage
    from gses_stream.remote import Remote
    from gses_stream.render.output import Output

__all__ = [
    "DISTORTIONS",
    "GSES",
    "HELD_OUT_DISTORTIONS",
    "JPEG",
    "Affine",
    "Apply",
    "AspectGroups",
    "Batch",
    "Blur",
    "BoxFilter",
    "ClassBalanced",
    "ClassLoss",
    "ClassificationLoader",
    "ColorJitter",
    "CopyBlend",
    "Corrupt",
    "CutBlur",
    "CutMix",
    "Cutout",
    "DataError",
    "Dataset",
    "DetectionLoader",
    "Distort",
    "Downscale",
    "Estimate",
    "Example",
    "FixedCrop",
    "Flip",
    "GaussianNoise",
    "GsesError",
    "HSVJitter",
    "IoUCrop",
    "Labels",
    "MixUp",
    "Mosaic",
    "MultiScale",
    "OneOf",
    "Operator",
    "OptionError",
    "Output",
    "PadCrop",
    "PhotometricDistort",
    "PoissonNoise",
    "Preview",
    "QuarterTurn",
    "RandAugment",
    "RandomCrop",
    "RandomErasing",
    "Remote",
    "RepeatFactor",
    "Rescale",
    "Resize",
    "RestorationLoader",
    "Robustness",
    "ScaleJitter",
    "Score",
    "SetupError",
    "Sharpen",
    "Sinc",
    "Stage",
    "Transform",
    "TrivialAugment",
    "VerticalFlip",
    "ZoomOut",
    "convert",
    "corrupt",
    "dali",
    "extending",
    "info",
    "launch",
    "recipes",
    "robustness",
    "score",
    "verify",
    "write_shards",
]

# Imported on first use, so that converting shards loads neither torch nor DALI.
_HOMES = {
    "Affine": "ops.scaling",
    "Apply": "ops.functions",
    "AspectGroups": "ops.choosing",
    "Batch": "loaders.formats",
    "Blur": "degradations.blur",
    "BoxFilter": "ops.choosing",
    "ClassBalanced": "plan.sampling",
    "ClassLoss": "evaluate.estimates",
    "ClassificationLoader": "loaders.classification",
    "ColorJitter": "ops.colour",
    "CopyBlend": "ops.patches",
    "Corrupt": "ops.distorting",
    "CutBlur": "ops.patches",
    "CutMix": "ops.mixing",
    "Cutout": "ops.patches",
    "DISTORTIONS": "distortions.catalogue",
    "Dataset": "datasets.dataset",
    "DetectionLoader": "loaders.detection",
    "Distort": "ops.distorting",
    "Downscale": "degradations.resizing",
    "Estimate": "evaluate.estimates",
    "Example": "convert.examples",
    "FixedCrop": "ops.cropping",
    "Flip": "ops.flips",
    "GSES": "ops.distorting",
    "GaussianNoise": "degradations.noise",
    "HELD_OUT_DISTORTIONS": "distortions.catalogue",
    "HSVJitter": "ops.colour",
    "IoUCrop": "ops.cropping",
    "JPEG": "degradations.compression",
    "Labels": "labels.selection",
    "MixUp": "ops.mixing",
    "Mosaic": "ops.mixing",
    "MultiScale": "ops.scaling",
    "OneOf": "ops.operator",
    "Operator": "ops.operator",
    "Output": "render.output",
    "PadCrop": "ops.cropping",
    "PhotometricDistort": "ops.colour",
    "PoissonNoise": "degradations.noise",
    "Preview": "drawing.sheet",
    "QuarterTurn": "ops.flips",
    "RandAugment": "ops.policies",
    "RandomCrop": "ops.cropping",
    "RandomErasing": "ops.erasing",
    "Remote": "remote",
    "RepeatFactor": "plan.sampling",
    "Rescale": "degradations.resizing",
    "Resize": "ops.scaling",
    "RestorationLoader": "loaders.restoration",
    "Robustness": "evaluate.results",
    "ScaleJitter": "ops.scaling",
    "Sharpen": "degradations.sharpening",
    "Sinc": "degradations.blur",
    "TrivialAugment": "ops.policies",
    "Score": "evaluate.plain",
    "Stage": "plan.schedule",
    "Transform": "ops.transform",
    "VerticalFlip": "ops.flips",
    "ZoomOut": "ops.cropping",
    "convert": "convert.api",
    "corrupt": "ops.distorting",
    "info": "inspection",
    "launch": "loaders.launchers",
    "robustness": "evaluate.run",
    "score": "evaluate.plain",
    "verify": "inspection",
    "write_shards": "convert.api",
}

# Python binds a subpackage's name when it is first imported. That happens here, and then the name goes to the function.
importlib.import_module("gses_stream.convert")
del globals()["convert"]


def __getattr__(name: str) -> Any:
    if name in ("dali", "extending", "recipes"):
        return importlib.import_module(f"gses_stream.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"gses_stream.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'gses_stream' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
