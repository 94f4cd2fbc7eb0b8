"""The image processor that prepares an image as the loaders did. It is saved with the model, for `pipeline`."""

import statistics
from typing import Any

import numpy as np

from gses_stream import limits
from gses_stream.errors import OptionError, from_extra
from gses_stream.evaluate import hugging_face
from gses_stream.loaders.detection import DetectionLoader
from gses_stream.ops.mixing import Mosaic
from gses_stream.ops.scaling import MultiScale, Resize, ScaleJitter
from gses_stream.options import ends
from gses_stream.trainers import checks

with from_extra("transformers"):
    from transformers import RTDetrImageProcessor
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING

Size = dict[str, int]


def _within(height: int, width: int) -> Size:
    if height == width:  # this form rounds the shorter side as the loader does
        return {"shortest_edge": height, "longest_edge": height}
    return {"max_height": height, "max_width": width}


def _size_after(step: object) -> Size | None:
    """The largest of several shorter sides counts, as in DETR's evaluation, and a jitter's factor 1."""
    if isinstance(step, ScaleJitter):
        return _within(*ends(step.size))
    if isinstance(step, Mosaic):
        return _within(*step.sides)
    if isinstance(step, MultiScale):
        return dict(zip(("height", "width"), statistics.median_high(ends(step.sizes)), strict=True))
    if not isinstance(step, Resize):
        return None
    if step.exact:
        return dict(zip(("height", "width"), ends(step.exact), strict=True))
    if step.shorter:
        return {"shortest_edge": max(ends(step.shorter)), "longest_edge": step.longer or limits.MAX_SIDE}
    return _within(ends(step.longer), ends(step.longer))


def _size(loader: DetectionLoader) -> Size | None:
    """In the last epochs. None if the loader keeps the stored size."""
    lasting = [each for each in loader.augment if each.until_epoch is None or isinstance(each, Mosaic)]
    sizes = [size for each in lasting for part in each.parts() if (size := _size_after(part))]
    return sizes[-1] if sizes else None


def _check_agrees(given: Any, own: Any, checks_size: bool) -> None:
    names = ["do_rescale", "do_normalize", *["image_mean", "image_std"] * own.do_normalize]
    for name in names + ["do_resize", *["size"] * own.do_resize] * checks_size:
        theirs, ours = getattr(given, name, None), getattr(own, name)
        if theirs is None or not (dict(theirs) == dict(ours) if name == "size" else np.allclose(theirs, ours)):
            raise OptionError(
                f"processing_class has {name}={theirs}, and the loader's images need {ours}, so the saved model would "
                "get other images than it learnt from; leave it out, and one that matches is saved"
            )


def _processor_class(model: Any) -> Any:
    """None where transformers names none for the model."""
    if hugging_face.detection_format(model) == "rt-detr":  # it names none for the second version
        return RTDetrImageProcessor
    kind = type(getattr(model, "config", None))
    return IMAGE_PROCESSOR_MAPPING[kind]["torchvision"] if kind in IMAGE_PROCESSOR_MAPPING else None


def refuse_letterbox(model: Any, loader: DetectionLoader) -> None:
    """No processor draws one, and its bars halve a pretrained DETR's mAP."""
    if loader.size and _processor_class(model):
        stretches = hugging_face.detection_format(model) == "rt-detr" or isinstance(loader.size, tuple)
        step = "exact" if stretches else "longer"
        raise OptionError(
            f"size={loader.size} puts grey bars round the images, which this model's image processor cannot do. "
            f"End augment with gs.Resize({step}={loader.size}) instead, or pass a processing_class of your own"
        )


def matching(model: Any, loaders: list[DetectionLoader], given: Any) -> Any:
    """The first loader that sets a size gives it, so list validation's first."""
    if not (kind := _processor_class(model)) or not loaders:
        return given
    size, (has_bytes, mean, std) = next(filter(None, map(_size, loaders)), None), checks.value_range(loaders[-1])
    own = kind(
        do_resize=size is not None,
        **{"size": size} if size else {},
        do_rescale=not has_bytes,
        do_normalize=(mean, std) != ((0, 0, 0), (1, 1, 1)),
        image_mean=list(mean),
        image_std=list(std),
    )
    # RT-DETR takes only multiples of 32, and no processor that pads up to them moves the boxes back.
    is_usable = hugging_face.detection_format(model) != "rt-detr" or not size or "height" in size
    if given is not None:
        _check_agrees(given, own, is_usable and not any(each.size for each in loaders))
        return given
    if not is_usable and loaders[-1].train:
        raise OptionError(
            "RT-DETR's image processor can only stretch, so the saved model could not be given images like these; "
            "end the validation loader's augment with gs.Resize(exact=...), or pass a processing_class of your own"
        )
    return own if is_usable else None
