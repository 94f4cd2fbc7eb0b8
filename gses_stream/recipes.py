"""Ready lists of operators, with the settings that well-known models are trained with. Add `gs.GSES()` to any."""

import importlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from gses_stream import options
from gses_stream.degradations.blur import Blur, Sinc
from gses_stream.degradations.compression import JPEG
from gses_stream.degradations.noise import GaussianNoise, PoissonNoise
from gses_stream.degradations.resizing import MAX_SCALE, Rescale
from gses_stream.degradations.sharpening import Sharpen
from gses_stream.errors import OptionError
from gses_stream.ops.choosing import AspectGroups, BoxFilter
from gses_stream.ops.colour import HSVJitter, PhotometricDistort
from gses_stream.ops.cropping import FixedCrop, IoUCrop, RandomCrop, ZoomOut
from gses_stream.ops.erasing import RandomErasing
from gses_stream.ops.flips import Flip
from gses_stream.ops.mixing import CutMix, MixUp, Mosaic
from gses_stream.ops.operator import OneOf, Operator
from gses_stream.ops.policies import RandAugment
from gses_stream.ops.scaling import Affine, MultiScale, Resize, ScaleJitter
from gses_stream.options import Size
from gses_stream.render.output import Output

__all__ = ["deim", "detr", "real_esrgan", "rt_detr", "timm", "torchvision", "yolo"]

Recipe = list[Operator]
_MULTISCALE = Resize(shorter=range(480, 801, 32), longer=1333)
_STRIDE = 32
_TORCHVISION_FILL = (123, 117, 104)


def torchvision(policy: str = "hflip") -> Recipe:
    """The training augmentation of torchvision's detection references.

    Args:
        policy: The name of one of their policies. "hflip" adds only `AspectGroups`. "multiscale" also resizes to a
            shorter side of 480 to 800, with a longer side of at most 1,333. "lsj" is `ScaleJitter` and a `FixedCrop` to
            1,024. "ssd" is `PhotometricDistort`, `ZoomOut` and `IoUCrop`. "ssdlite" is `IoUCrop` alone.

    Returns:
        The policy's operators, then `Flip` and `BoxFilter`.
    """
    policies: dict[str, Recipe] = {
        "hflip": [AspectGroups()],
        "multiscale": [AspectGroups(), _MULTISCALE],
        "lsj": [ScaleJitter(), FixedCrop(size=1024, fill=_TORCHVISION_FILL)],
        "ssd": [PhotometricDistort(), ZoomOut(fill=_TORCHVISION_FILL), IoUCrop()],
        "ssdlite": [IoUCrop()],
    }
    return [*policies[options.choice("policy", policy, policies)], Flip(), BoxFilter()]


def detr(*, train: bool = True) -> Recipe:
    """DETR's augmentation (Carion et al., 2020), for `format="detr"`.

    Training flips, and half of the time resizes and takes a `RandomCrop`. It then resizes to a shorter side of 480 to
    800, with a longer side of at most 1,333.

    Args:
        train: False gives the list for evaluation, which only resizes to a shorter side of 800, with the same limit.

    Returns:
        A list for `augment`.
    """
    if not options.flag("train", train):
        return [Resize(shorter=800, longer=1333)]
    cropped = [Resize(shorter=(400, 500, 600)), RandomCrop(sides=(384, 600))]
    return [Flip(), OneOf(choices=[[], cropped]), _MULTISCALE]


def _scales_around(size: Size, until_epoch: int | None) -> MultiScale:
    """From three quarters of `size` to five, in steps of RT-DETR's stride. `size` itself is three times as likely."""
    sides = np.array(options.size("size", size))
    reach = max(round(sides.max() / 4 / _STRIDE), 1)
    factors = 1 + np.array([*range(-reach, 0), 0, 0, 0, *range(1, reach + 1)]) * _STRIDE / sides.max()
    sizes = _STRIDE * np.maximum(np.rint(np.outer(factors, sides) / _STRIDE), 1).astype(int)
    return MultiScale(sizes=sizes.tolist(), until_epoch=until_epoch)


def rt_detr(
    *, size: Size = 640, train: bool = True, multiscale: bool = False, until_epoch: int | None = None
) -> Recipe:
    """RT-DETR's augmentation (Zhao et al., 2024), for `format="rt-detr"`.

    Training applies `PhotometricDistort`, `ZoomOut`, `IoUCrop(p=0.8)` and `Flip`, stretches to `size`, and ends with
    `BoxFilter`.

    Args:
        size: The side or (height, width) that images are stretched to.
        train: False gives the list for evaluation, which only stretches.
        multiscale: Give each batch a size of its own, from three quarters to five quarters of `size`.
        until_epoch: The first epoch with only flips and the stretch to `size`. RT-DETRv2 uses 71, of 72 epochs.

    Returns:
        A list for `augment`.
    """
    if not options.flag("train", train):
        if multiscale or until_epoch is not None:
            raise OptionError("multiscale and until_epoch need train=True")
        return [Resize(exact=size)]
    strong = [replace(each, until_epoch=until_epoch) for each in (PhotometricDistort(), ZoomOut(), IoUCrop(p=0.8))]
    scales = [_scales_around(size, until_epoch)] if options.flag("multiscale", multiscale) else []
    return [*strong, Flip(), Resize(exact=size), *scales, BoxFilter()]


def deim(*, size: Size = 640, epochs: tuple[int, int, int] = (4, 29, 50)) -> Recipe:
    """DEIM's augmentation (Huang et al., 2025), for `format="rt-detr"`. Evaluate with `rt_detr(train=False)`.

    It is the list of `rt_detr(multiscale=True)` with `Mosaic` and `MixUp` added, on a schedule.

    Args:
        size: The side or (height, width) that images are stretched to.
        epochs: Three epochs. Colour changes, crops, mosaic and mixup begin at the first. Mosaic and mixup end at the
            second. From the third, only flips and the stretch to `size` remain. The default is for a run of 58.

    Returns:
        A list for `augment`.
    """
    start, middle, end = checked = [options.whole("an epoch", each, 0) for each in options.several("epochs", epochs, 3)]
    if checked != sorted(checked):
        raise OptionError(f"epochs must be in rising order, not {epochs!r}")
    height, width = (max(side // 2, 1) for side in options.size("size", size))
    mosaic, crop = [Mosaic(size=(height, width), fill=0), Affine(degrees=10, fill=0)], [ZoomOut(), IoUCrop(p=0.8)]
    return [
        OneOf(choices=[mosaic, crop], from_epoch=start, until_epoch=middle),
        *(replace(each, from_epoch=middle, until_epoch=end) for each in crop),
        PhotometricDistort(from_epoch=start, until_epoch=end),
        Flip(),
        Resize(exact=size),
        MixUp(alpha=150, from_epoch=start, until_epoch=middle),  # as narrow as DEIM's weights of 0.45 to 0.55
        _scales_around(size, end),
        BoxFilter(),
    ]


def yolo(*, size: Size = 640, mosaic: float = 1.0, mixup: float = 0.0, until_epoch: int | None = None) -> Recipe:
    """The default augmentation of Ultralytics 8.4: `Mosaic`, `Affine`, `MixUp`, `HSVJitter`, `Flip` and `BoxFilter`.

    Args:
        size: The side or (height, width) of the yielded images.
        mosaic: The chance that a sample becomes a mosaic.
        mixup: The chance that a sample is blended with another.
        until_epoch: The first epoch without mosaic and mixup. Ultralytics' trainer ends them 10 epochs early.

    Returns:
        A list for `augment`.
    """
    return [
        Mosaic(size=size, p=mosaic, until_epoch=until_epoch),
        Affine(size=size),
        MixUp(p=mixup, until_epoch=until_epoch),
        HSVJitter(),
        Flip(),
        BoxFilter(min_side=2, min_visible=0.1, max_aspect=100),
    ]


def _real_esrgan_blur(sigma: float, p: float) -> Operator:
    own: dict[str, Any] = {"sigma": (0.2, sigma), "size": (7, 21), "p": p}
    kernels = {
        Blur(anisotropic=0.25 / 0.7, **own): 0.9 * 0.7,
        Blur(shape="generalised", anisotropic=0.2, **own): 0.9 * 0.15,
        Blur(shape="plateau", anisotropic=0.2, **own): 0.9 * 0.15,
        Sinc((math.pi / 3, math.pi), size=(7, 11), p=p): 0.1 * 3 / 8,
        Sinc((math.pi / 5, math.pi), size=(13, 21), p=p): 0.1 * 5 / 8,
    }
    return OneOf(choices=[[each] for each in kernels], weights=[*kernels.values()])


def _real_esrgan_resize(share: float, least: float, most: float, up_down_keep: tuple[float, ...]) -> Operator:
    factors = (share, most * share), (least * share, share), share
    return OneOf(choices=[[Rescale(each)] for each in factors], weights=up_down_keep)


def _real_esrgan_noise(sigma: float, gain: float) -> Operator:
    own: dict[str, Any] = {"grey": 0.4, "clip": True}
    return OneOf(choices=[[GaussianNoise((1, sigma), **own)], [PoissonNoise(gain=(0.05, gain), **own)]])


def real_esrgan(scale: int = 4, *, sharpen: Literal["input", "both", "neither"] = "input") -> Recipe:
    """Real-ESRGAN's second-order degradation (Wang, Xie, Dong and Shan, 2021).

    Args:
        scale: How many times as wide and as tall the target is as the input.
        sharpen: "input" makes the input from a sharpened image, as the authors do. "both" also yields that sharpened
            image as the target. "neither" sharpens nothing.

    Returns:
        A list for a `RestorationLoader`'s `degrade`.
    """
    share, jpeg = 1 / options.whole("scale", scale, 1, MAX_SCALE), JPEG((30, 95))
    sharpened = {"input": [Sharpen()], "both": [Sharpen(target=True)], "neither": []}
    ending = [Rescale(share), Sinc(size=(7, 21), p=0.8)]
    return [
        *sharpened[options.choice("side to sharpen", sharpen, sharpened)],
        _real_esrgan_blur(sigma=3, p=1),
        _real_esrgan_resize(1, 0.15, 1.5, (0.2, 0.7, 0.1)),
        _real_esrgan_noise(sigma=30, gain=3),
        jpeg,
        _real_esrgan_blur(sigma=1.5, p=0.8),
        _real_esrgan_resize(share, 0.3, 1.2, (0.3, 0.4, 0.3)),
        _real_esrgan_noise(sigma=25, gain=2.5),
        OneOf(choices=[[*ending, jpeg], [jpeg, *ending]]),
    ]


def timm(model: Any, *, train: bool = True, augment: Sequence[Operator] = ()) -> dict[str, Any]:
    """The loader's arguments for a timm model: the model's own size, interpolation, normalisation and centre crop.

    Training adds DeiT's recipe (Touvron et al., 2021), which is the usual one with timm. That is `Flip`, RandAugment
    `rand-m9-mstd0.5-inc1`, mixup with an alpha of 0.8 or CutMix with 1, random erasing with noise at `p=0.25`, and
    label smoothing of 0.1.

    Args:
        model: A model from `timm.create_model`, or its wrapper for several GPUs.
        train: False gives the arguments for evaluation, which `gs.robustness` takes too.
        augment: Your own operators, such as `[gs.GSES()]`. They come before the recipe's.

    Returns:
        A dict to pass to `ClassificationLoader` with `**`.
    """
    # Wrappers for several GPUs hold the model as `module`.
    if not (config := getattr(getattr(model, "module", model), "pretrained_cfg", None)):
        raise OptionError(f"this {type(model).__name__} has no pretrained_cfg, as timm.create_model would give it")
    config = importlib.import_module("timm.data").resolve_data_config(pretrained_cfg=config)
    (channels, *size), output = config["input_size"], {"mean": config["mean"], "std": config["std"]}
    if channels != 3:
        raise OptionError(f"the loaders yield RGB, and this model takes {channels} channels")
    shared = {"size": options.short_size("the model's size", size), "interpolation": config["interpolation"]}
    shared |= {"output": Output(**output), "train": options.flag("train", train)}
    if not isinstance(augment, Sequence):
        raise OptionError(f"augment must be a list of operators, not {augment!r}")
    if not train:  # timm rounds the resized side down, and the loader to the nearest
        share, mode = size[0] / math.floor(size[0] / config["crop_pct"]), config["crop_mode"]
        return shared | {
            "augment": [*augment],
            "centre_share": share,
            "centre_mode": "crop" if mode == "center" else mode,
        }
    fill = options.colour([round(255 * each) for each in config["mean"]])
    steps = [
        Flip(),
        RandAugment(magnitude_std=0.5, policy="timm", fill=fill),
        OneOf(choices=[[MixUp(p=1, alpha=0.8)], [CutMix(p=1)]]),
        RandomErasing(p=0.25, scale=(0.02, 1 / 3), ratio=(0.3, 1 / 0.3), value="random"),
    ]
    return shared | {"augment": [*augment, *steps], "label_smoothing": 0.1}
