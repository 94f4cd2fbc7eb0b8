"""Ultralytics' training arguments as a loader's options. It imports nothing of Ultralytics."""

import dataclasses
from typing import Any

from gses_stream import recipes
from gses_stream.errors import OptionError
from gses_stream.ops.colour import HSVJitter
from gses_stream.ops.flips import Flip, VerticalFlip
from gses_stream.ops.scaling import Affine

# Each works only through Ultralytics' own dataset, so any other value than this would be ignored.
_UNSUPPORTED: dict[str, object] = {
    "augmentations": None,
    "bgr": 0,
    "classes": None,
    "copy_paste": 0,
    "cutmix": 0,
    "fraction": 1,
    "perspective": 0,
    "rect": False,
    "save_json": False,
    "save_txt": False,
    "single_cls": False,
    "split": "val",
}


def check_supported(args: Any) -> None:
    for name, neutral in _UNSUPPORTED.items():
        if (value := getattr(args, name, neutral)) != neutral:
            hint = "; give trainer_for labels=gs.Labels(classes=[...])" if name == "classes" else ""
            raise OptionError(f"{name}={value!r} is not supported when training from shards{hint}")
    if args.batch < 1:
        raise OptionError(f"batch={args.batch} is not supported when training from shards; give a number of images")


def recipe(args: Any) -> recipes.Recipe:
    scale = args.scale if isinstance(args.scale, list | tuple) else (max(1 - args.scale, 0.01), 1 + args.scale)
    changes: dict[type, dict[str, Any]] = {
        Affine: {"degrees": args.degrees, "scale": tuple(scale), "shear": args.shear, "translate": args.translate},
        HSVJitter: {"hue": args.hsv_h, "saturation": args.hsv_s, "value": args.hsv_v},
        Flip: {"p": args.fliplr},
    }
    defaults: list[Any] = recipes.yolo(size=args.imgsz, mosaic=args.mosaic, mixup=args.mixup)
    operators = [dataclasses.replace(each, **changes.get(type(each), {})) for each in defaults]
    return [*operators, VerticalFlip(p=args.flipud)] if args.flipud else operators
