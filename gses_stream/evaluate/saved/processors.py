"""Turns an image processor of transformers' into a loader's options, so that images are distorted at the right size."""

import logging
from typing import Any

import numpy as np
import torch
from PIL.Image import Resampling

from gses_stream import limits, options
from gses_stream.errors import OptionError
from gses_stream.evaluate.saved.model import Options
from gses_stream.ops.scaling import Resize
from gses_stream.render.output import Output

_PROBE = 600, 1200  # height and width
_FILTERS = {Resampling.BILINEAR: "bilinear", Resampling.BICUBIC: "bicubic"}
_log = logging.getLogger(__name__)


def _refusal(processor: Any) -> OptionError:
    return OptionError(
        f"a loader cannot prepare images as this model's {type(processor).__name__} does. Load the model in Python, "
        "and give it to gs.robustness with a function that calls it"
    )


def _interpolation(processor: Any) -> str:
    if processor.resample not in _FILTERS:
        _log.warning("A loader lacks the filter of %s, and resizes bilinearly", type(processor).__name__)
    return _FILTERS.get(processor.resample, "bilinear")


def _processed(processor: Any, shares: torch.Tensor) -> np.ndarray:
    return np.asarray(processor(images=255 * shares, return_tensors="pt")["pixel_values"][0], float)


def _resized_length(places: np.ndarray) -> int | None:
    """`places` holds, for each pixel of a line, the share of the image before it. None unless it is a centre crop."""
    inner = places[len(places) // 8 : len(places) - len(places) // 8]
    step = (inner[-1] - inner[0]) / (len(inner) - 1)
    centred = 0.5 + step * (np.arange(len(places)) - (len(places) - 1) / 2)
    return round(1 / step) if step > 0 and np.abs(places - centred).max() < 1.5 * step else None


def classifiers_options(processor: Any) -> Options:
    """Measured on made-up images, since the same settings mean other things to each processor.

    Black and white give the normalising. An image whose red and green are its coordinates gives the resize and crop.
    """
    black, white = _processed(processor, torch.zeros(3, *_PROBE)), _processed(processor, torch.ones(3, *_PROBE[::-1]))
    low, high = (each[:, each.shape[1] // 2, each.shape[2] // 2] for each in (black, white))
    mean, std = -low / (high - low), 1 / (high - low)
    down, across = torch.meshgrid(*((torch.arange(side) + 0.5) / side for side in _PROBE), indexing="ij")
    ramps = _processed(processor, torch.stack([down, across, torch.zeros(_PROBE)]))
    places, (height, width) = ramps * std[:, None, None] + mean[:, None, None], ramps.shape[1:]
    tall, wide = _resized_length(places[0, :, width // 2]), _resized_length(places[1, height // 2])
    own: Options = {"output": Output(mean=(mean.round(5) + 0).tolist(), std=std.round(5).tolist())}
    if (tall, wide) == (height, width) == _PROBE:
        return own
    if not (tall and wide) or black.shape != white.shape:
        raise _refusal(processor)
    own |= {"size": options.short_size("the model's size", (height, width)), "interpolation": _interpolation(processor)}
    is_squashed = abs(wide - tall * width / height) <= 1
    return own | {"centre_share": height / tall, "centre_mode": "squash" if is_squashed else "crop"}


def detectors_resize(processor: Any, size: options.Size | None) -> list[Resize]:
    """`size` takes the place of the processor's own: as the shorter side if that is what it sets, or else exactly."""
    own = dict(processor.size) if processor.do_resize else {}
    if not (own or size):
        return []
    shorter, longer = own.get("shortest_edge"), own.get("longest_edge")
    sides: dict[str, Any]
    if size and shorter and isinstance(size, int):
        sides = {"shorter": size, "longer": longer and longer * size // shorter}
    elif size or own.get("height"):
        sides = {"exact": size or (own["height"], own["width"])}
    elif shorter or longer:
        sides = {"shorter": shorter, "longer": longer}
    else:
        sides = {
            "shorter": min(own["max_height"], own["max_width"]),
            "longer": max(own["max_height"], own["max_width"]),
        }
    if (sides.get("longer") or 0) > limits.MAX_LETTERBOX:  # which stands for no limit
        sides["longer"] = None
    return [Resize(**sides, interpolation=_interpolation(processor))]
