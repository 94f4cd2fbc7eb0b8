"""Cases that pin release 0.2.1's order, draws, labels, pixels and states, through the public API alone.

To record them again, run this file with that release first on the import path. It writes only the shards that are
missing: a state holds its data's fingerprint, which depends on the PNG encoder.

GSES has drawn other values for its pixels since release 0.5.0. `python pinned.py redrawn` records the images that
this changed, with the current code. All else in those cases is still held to 0.2.1.
"""

import contextlib
import functools
import io
import lzma
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import torch
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

import gses_stream as gs

RELEASE = "0.2.1"
FROZEN = Path(__file__).parents[1] / "frozen" / RELEASE
REDRAWN = FROZEN.parent / "0.5.0" / "gses-pixels.msgpack.xz"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
COLOUR_GAIN = 8  # brightness, contrast, saturation and hue multiply a rounding level by less than this together
SIZES = [(30, 40), (41, 28), (32, 32), (25, 47), (44, 35), (27, 38), (36, 29), (24, 33)]
TURNED_BACK = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def picture(height, width, number=0, dtype=np.uint8):
    """Ramps, a disc, a checkerboard and a rough corner, with no symmetry that could hide a mirror or a shift."""
    y, x = np.indices((height, width))
    pixels = np.stack([20 + 200 * x // width, 230 - 190 * y // height, 30 + 170 * (x + y) // (width + height)], axis=2)
    pixels[(x - width // 3) ** 2 + (y - height // 2) ** 2 < (min(height, width) // 4) ** 2] = 250, 11 * number, 60
    board = (3 * x > 2 * width) & (2 * y > height)
    pixels[board] = 255 * ((x // 3 + y // 2) % 2)[board, None]
    rough = (x < 8) & (y < 6)
    pixels[rough] = ((x * x * 37 + y * y * 91 + x * y * 53 + number * 29)[rough, None] * [1, 3, 7]) % 256
    pixels = np.roll(pixels, number, axis=2)
    return (pixels if dtype == np.uint8 else pixels * 256 + (pixels * 7 + 3) % 256).astype(dtype)


def degraded(clean, scale=1):
    """Far from the clean image everywhere, so that a patch shows."""
    return np.iinfo(clean.dtype).max - clean[::scale, ::scale, ::-1] // 2


def tagged(pixels, orientation):
    """A PNG that viewers display as `pixels`."""
    image, exif, file = Image.fromarray(pixels), Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    (image.transpose(TURNED_BACK[orientation]) if orientation > 1 else image).save(file, "PNG", exif=exif)
    return file.getvalue()


def figure(height, width, number, place):
    """The box and COCO fields of an L-shaped object, as a polygon or either kind of RLE."""
    left, top = 1.25 + place * width // 4 + number % 3, 2.5 + (place + number) % 3 * height // 5
    right, bottom = left + width // 3 + 0.5 - place, top + height // 3 + 2.75 - place
    polygon = [left, top, right, top + 1, right, top + 5, left + 4, top + 5, left + 5, bottom, left, bottom]
    (rle,) = coco_mask.frPyObjects([polygon], height, width)
    flat = np.concatenate([[0], coco_mask.decode(rle).T.ravel(), [2]])
    runs = np.diff(np.flatnonzero(np.diff(flat)), prepend=0)
    return [left, top, right, bottom], {
        "segmentation": [[polygon], rle, {"size": [height, width], "counts": runs}][(number + place) % 3],
        "area": int(coco_mask.area(rle)),
        "iscrowd": int((number, place) == (4, 1)),
        "keypoints": [
            left + 2,
            bottom - 2,
            1,
            left + 1.5,
            top + 2,
            2,
            *([right - 1, top + 3, 2], [0, 0, 0])[place % 2],
        ],
    }


def write_figures(out, count, rotated=False):
    examples = []
    for number, size in enumerate(SIZES[:count]):
        objects = [figure(*size, number, place) for place in range((3, 2, 1, 0, 3, 2, 1, 2)[number])]
        examples.append(
            gs.Example(
                tagged(picture(*size, number), number + 1 if rotated else 1),
                name=f"{number}.png",
                image_id=100 + number,
                boxes=[box for box, _ in objects],
                labels=[(number + place) % 2 for place in range(len(objects))],
                annotations=[fields for _, fields in objects],
            )
        )
    points = ["nose", "left_hand", "right_hand"]
    classes = [{"id": 3, "name": "cat", "keypoints": points}, {"id": 7, "name": "dog", "keypoints": points}]
    gs.write_shards(examples, out, classes=classes, exif="displayed", shard_mb=0.01)


def write_classes(out, sizes):
    examples = [
        gs.Example(tagged(picture(*size, number), (1, 6, 1, 3)[number % 4]), name=f"{number}.png", label=number % 3)
        for number, size in enumerate(sizes)
    ]
    gs.write_shards(examples, out, classes=["cat", "dog", "eel"])


def write_pairs(out, sizes, scale=1, dtype=np.uint8, storage="original"):
    cleans = [picture(*size, number, dtype) for number, size in enumerate(sizes)]
    examples = [gs.Example(degraded(each, scale), name=f"{n}.png", clean=each) for n, each in enumerate(cleans)]
    gs.write_shards(examples, out, storage=storage)


SMALL_PAIRS = [(30, 40), (42, 28), (14, 18), (20, 44)]  # the last two are smaller than some crops
TILED_PAIRS = [(76, 84), (30, 140), (14, 18)]  # crops cross the tiles' edges, at 64
DATASETS = {
    "figures": lambda out: write_figures(out, 6),
    "rotated": lambda out: write_figures(out, 8, rotated=True),
    "classes": lambda out: write_classes(out, SIZES[:6]),
    "squares": lambda out: write_classes(out, [(24, 24)] * 6),
    "pairs": lambda out: write_pairs(out, SMALL_PAIRS),
    "pairs-x2": lambda out: write_pairs(out, SMALL_PAIRS, scale=2),
    "pairs-16": lambda out: write_pairs(out, SMALL_PAIRS, dtype=np.uint16),
    "tiles": lambda out: write_pairs(out, TILED_PAIRS, storage="tiles"),
    "tiles-x2-16": lambda out: write_pairs(out, TILED_PAIRS, scale=2, dtype=np.uint16, storage="tiles"),
}


@dataclass(frozen=True)
class Case:
    loader: str
    data: str | dict[str, int]  # a name in DATASETS, or several with their repeats
    options: dict
    batches: int = 3  # they run on into later epochs
    saved_after: int = 1  # the batches before the state is taken
    start: tuple[int, int] | None = None  # an epoch and a step to seek to
    stop_mixing: int | None = None
    stride: int = 1  # of the pixels and masks that are kept
    peak: int = 255
    normalised: tuple | None = None  # the mean and std to undo
    levels: int = 1  # how far pixels may stray
    rare_levels: int | None = None  # how far 1% of them may
    order_only: bool = False  # its pixels and geometry are free to change
    # Some pixels' centres lie exactly between two stored pixels of a mask, where the release's rounding error decided.
    has_ties: bool = False
    has_odd_size: bool = False  # for "yolo", which later releases refuse unless its stride is patched
    mirrors_in_evaluation: bool = False  # which later releases refuse unless that check is patched

    def assert_same(self, actual, expected):
        waived = {"masks": 0.001} if self.has_ties else {}
        # Outside detection the release's `flipped` overlooked vertical flips, against its manual.
        if self.loader != "DetectionLoader" and gs.VerticalFlip in map(type, self.options.get("augment", ())):
            waived["flipped"] = 1
        assert_same(actual, expected, self.levels, self.rare_levels, waived)

    def open(self, device="cpu"):
        folder = FROZEN / "shards"
        several = isinstance(self.data, dict)
        shards = {str(folder / name): count for name, count in self.data.items()} if several else folder / self.data
        options = {"batch_size": 2, "seed": 5, "rank": 0, "world_size": 1, "num_threads": 2} | self.options
        formats = sys.modules[gs.Batch.__module__].FORMATS
        unchecked = mock.patch.object(gs.RestorationLoader, "_check_crops_fit", create=True)
        with (
            mock.patch.dict(formats, {"yolo": formats["yolo"]._replace(stride=1)} if self.has_odd_size else {}),
            unchecked if self.mirrors_in_evaluation else contextlib.nullcontext(),
        ):
            return getattr(gs, self.loader)(shards, device=device, **options)


def _case(loader, default_data, *augment, data=None, **more):
    own = {name: more.pop(name) for name in list(more) if name in Case.__dataclass_fields__}
    return Case(loader, data or default_data, {"augment": augment} | more, **own)


detection = functools.partial(_case, "DetectionLoader", "figures")
classification = functools.partial(_case, "ClassificationLoader", "classes")
restoration = functools.partial(_case, "RestorationLoader", "pairs", size=16, batches=2)
# With the direction that was the release's default.
copy_blend, cut_blur = (functools.partial(kind, direction="both") for kind in (gs.CopyBlend, gs.CutBlur))


def _detection_cases():
    shapes, recipes = {"masks": True, "keypoints": True}, gs.recipes
    coloured, large = {"rare_levels": COLOUR_GAIN}, {"stride": 37, "batches": 2}
    turns = gs.Flip(), gs.VerticalFlip(), gs.QuarterTurn()
    turning = gs.Affine(size=(36, 44), degrees=30, shear=10, fill=(10, 120, 200))
    nested = gs.OneOf(
        choices=[
            [gs.Resize(shorter=20), gs.OneOf(choices=[[], [gs.RandomCrop(sides=(12, 18))]])],
            [gs.OneOf(choices=[[gs.ZoomOut(scale=(1, 1.5), p=1)], [gs.PadCrop()]]), gs.Flip()],
        ]
    )
    own = (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)
    long_epoch = {"data": {"figures": 40}, "start": (0, 90)}  # past the 128 entries that recent partners come from
    cases = {
        "plain": detection(),
        "evaluation": detection(train=False, size=32, batch_size=4, batches=2),
        "letterbox-gses-flip": detection(gs.GSES(), gs.Flip(), size=32, batches=5, saved_after=2),
        "letterbox-enlarged": detection(gs.Flip(), size=56, batches=2),
        "gses-replace": detection(gs.GSES(mode="replace", class_aware=True, fixed=True, tau=0.3), size=16, batches=5),
        "distort": detection(gs.Distort(p=1, mode="replace"), gs.Flip()),
        "corrupt": detection(gs.Corrupt("motion_blur", 2), train=False, batches=2),
        "second-epoch": detection(gs.GSES(), gs.Flip(), size=16, batch_size=4, batches=6, saved_after=4),
        "two-datasets": detection(gs.Flip(), data={"figures": 2, "rotated": 1}, size=16, batch_size=4),
        "shapes": detection(**shapes),
        "chosen-labels": detection(labels=gs.Labels(classes=["dog"], source_ids=True, keep_empty=False), batches=4),
        "crowds": detection(labels=gs.Labels(keep_crowds=True), masks=True, size=24),
        "yolo-masks-apart": detection(
            gs.Flip(), format="yolo", size=32, masks=True, labels=gs.Labels(overlap_masks=False, mask_ratio=2)
        ),
        "yolo-stored-size": detection(gs.Flip(), format="yolo", **shapes),
        "own-format": detection(gs.Flip(), format=_own_format, size=24, **shapes),
        "output-uint8": detection(size=24, output=gs.Output(dtype="uint8"), batches=2),
        "output-float16": detection(
            size=24, format="yolo", output=gs.Output(dtype="float16"), batches=2, has_odd_size=True
        ),
        "output-bfloat16": detection(
            size=24,
            format="rt-detr",
            output=gs.Output(dtype="bfloat16", normalize=True, channels_last=True),
            normalised=IMAGENET,
            levels=2,  # its own steps are nearly a level
            batches=2,
        ),
        "output-own-mean": detection(output=gs.Output(mean=own[0], std=own[1]), normalised=own, batches=2),
        "exif": detection(data="rotated", train=False, batches=4, **shapes),
        "exif-augmented": detection(gs.GSES(mode="replace"), *turns, data="rotated", size=24, batches=4, **shapes),
        "affine": detection(turning, keypoints=True),
        "affine-masks": detection(turning, gs.Flip(), **shapes),
        "affine-upright": detection(gs.Affine(), gs.BoxFilter(min_side=4, min_visible=0.6, max_aspect=1.5)),
        "mosaic-recent": detection(gs.GSES(), gs.Mosaic(size=20), **long_epoch, **shapes),
        "mosaic-first-entries": detection(gs.Flip(), gs.Mosaic(size=16, p=0.7), gs.VerticalFlip()),
        "mosaic-whole-epoch": detection(
            gs.GSES(), gs.Mosaic(size=20, recent=False, fill=(1, 2, 3)), masks=True, has_ties=True
        ),
        "mosaic-until-epoch": detection(gs.Mosaic(size=12, until_epoch=1), size=24, batches=5),
        "mixup": detection(gs.Flip(), gs.MixUp(p=0.8), **long_epoch, **shapes),
        "mixup-whole-epoch": detection(gs.MixUp(p=1, alpha=2, recent=False), size=24),
        "stop-mixing": detection(gs.Mosaic(size=12), gs.MixUp(p=1), size=24, stop_mixing=1, batches=5),
        "one-of": detection(gs.OneOf(choices=[[], [gs.Resize(exact=(20, 30))], [gs.IoUCrop()]]), **shapes),
        "one-of-nested": detection(nested, batches=6, saved_after=2, **shapes),
        "pad-crop": detection(gs.PadCrop(padding=6, fill=(9, 99, 199)), gs.Flip(), **shapes),
        "flips-and-turns": detection(*turns, batches=6, **shapes),
        "turns-first": detection(*turns[::-1], gs.Resize(longer=26, antialias=False), size=32, has_ties=True, **shapes),
        "antialiased": detection(gs.Resize(shorter=(12, 17), longer=24), gs.Flip(), gs.VerticalFlip(), **shapes),
        "jitter-and-crop": detection(gs.ScaleJitter(size=32, scale=(0.4, 2)), gs.FixedCrop(size=(28, 32)), **shapes),
        "colour-first": detection(gs.HSVJitter(), gs.PhotometricDistort(p=1), gs.PadCrop(), **coloured),
        "colour-last": detection(gs.Resize(shorter=20), gs.PadCrop(fill=90), gs.PhotometricDistort(p=1), **coloured),
        "aspect-groups": detection(gs.AspectGroups(length=4), data={"figures": 4}, size=12, batch_size=4, batches=6),
        "recipe-hflip": detection(*recipes.torchvision("hflip")),
        "recipe-multiscale": detection(*recipes.torchvision("multiscale"), masks=True, **large),
        "recipe-lsj": detection(*recipes.torchvision("lsj"), masks=True, **large),
        "recipe-ssd": detection(*recipes.torchvision("ssd"), stride=2, batches=4, **coloured),
        "recipe-ssdlite": detection(*recipes.torchvision("ssdlite"), **shapes),
        "recipe-detr": detection(*recipes.detr(), format="detr", normalised=IMAGENET, masks=True, stride=37),
        "recipe-detr-evaluation": detection(
            *recipes.detr(train=False), format="detr", normalised=IMAGENET, train=False, **large
        ),
        "recipe-rt-detr": detection(*recipes.rt_detr(size=32), format="rt-detr", **coloured),
        "recipe-rt-detr-evaluation": detection(*recipes.rt_detr(size=32, train=False), format="rt-detr", train=False),
        "recipe-yolo": detection(gs.GSES(), *recipes.yolo(size=32), format="yolo", **coloured),
        "recipe-yolo-mixup": detection(*recipes.yolo(size=32, mixup=0.7), format="yolo", **shapes, **coloured),
    }
    for name in "torchvision", "yolo", "detr", "rt-detr":
        size, normalised = None if "detr" in name else 32, IMAGENET if name == "detr" else None
        cases[f"format-{name}"] = detection(gs.Flip(), format=name, size=size, normalised=normalised, **shapes)
    for rank in 0, 1:
        ranks = {"rank": rank, "world_size": 2}
        cases[f"rank-{rank}"] = detection(gs.GSES(), gs.Flip(), size=16, batches=4, **ranks)
        cases[f"mosaic-rank-{rank}"] = detection(gs.Mosaic(size=12), data={"figures": 40}, start=(0, 40), **ranks)
    return cases


def _own_format(batch):
    names = "images", "boxes", "labels", "areas", "crowds", "masks", "keypoints"
    return {name: getattr(batch, name) for name in names}


def _classification_cases():
    turns = gs.Flip(), gs.VerticalFlip(), gs.QuarterTurn()
    return {
        "stored-size": classification(data="squares"),
        "stored-sizes-differ": classification(gs.QuarterTurn(), batch_size=1, batches=4),
        "random-crop": classification(gs.Flip(), size=16, batches=5, saved_after=4),
        "random-crop-enlarged": classification(size=36, crop_area=(0.3, 0.6), batches=2),
        "centre-crop": classification(size=16, train=False),
        "centre-crop-enlarged": classification(size=33, train=False, centre_share=0.7, batches=2),
        "flips-and-turns": classification(*turns, data="squares", batches=6),
        "turns-first": classification(*turns[::-1], size=16),
        "gses": classification(gs.GSES(), gs.Flip(), data="squares", batches=5),
        "gses-cropped": classification(gs.GSES(p=1, mode="replace"), *turns, size=16),
        "distort": classification(gs.Distort(p=1, mode="replace"), size=16),
        "output": classification(size=16, output=gs.Output(normalize=True, channels_last=True), normalised=IMAGENET),
        "rank-1": classification(gs.GSES(), size=12, rank=1, world_size=2),
        "pad-crop": classification(gs.GSES(), gs.PadCrop(), gs.Flip(), data="squares", batches=7, order_only=True),
    }


def _restoration_cases():
    turns = gs.Flip(), gs.VerticalFlip(), gs.QuarterTurn()
    patches, deep = {"p": 1, "patches": 2, "side": (0.3, 0.7)}, {"peak": 65535}
    everything = copy_blend(**patches), gs.Cutout(p=0.7, side=(0.2, 0.4), fill=(9, 99, 199)), *turns
    each_distortion = {"p": 1, "mode": "replace"}
    fifteen = {"size": 12, "batch_size": 5, "batches": 3}
    cases = {
        "whole": restoration(size=None, batch_size=1, train=False, batches=4),
        "whole-augmented": restoration(*everything, data="pairs-x2", size=None, batch_size=1, batches=3),
        "centre-crop": restoration(size=24, train=False, mirrors_in_evaluation=True),
        "smaller-than-crop": restoration(*everything, size=32),
        "basicsr": restoration(gs.Flip(), format="basicsr"),
        "crops": restoration(*everything, crops=3, batch_size=4, batches=4),
        "crops-tiles": restoration(gs.Flip(), data="tiles", crops=4, size=20, batch_size=3, batches=4),
        "fraction": restoration(fraction=0.5, batches=3),
        "rank-1": restoration(gs.Flip(), crops=3, rank=1, world_size=2, batches=4),
        "turns-first": restoration(*turns[::-1], batches=4),
        "gses": restoration(gs.GSES(**each_distortion), data={"pairs": 4}, size=12, batch_size=8),
        "gses-tiles": restoration(gs.GSES(**each_distortion), data={"tiles": 5}, **fifteen),
        "gses-blended": restoration(gs.GSES(), *everything, data="pairs-x2", batches=3),
        # Some distortions have 8 bits, so their rounding level is 257 of these.
        "gses-16": restoration(gs.GSES(**each_distortion), data="pairs-16", rare_levels=257, **deep),
        "distort": restoration(gs.Distort(**each_distortion), data={"tiles": 5}, **fifteen),
        "distortions": restoration(gs.Flip(), data={"classes": 3}, distortions=gs.DISTORTIONS, **fifteen),
        "distortions-evaluation": restoration(
            data="figures", distortions=["gaussian_noise", "fog"], severities=[1, 2], train=False
        ),
        "cut-blur": restoration(cut_blur(**patches), gs.Flip(), data="pairs-x2"),
        "cutout": restoration(gs.Cutout(shape="ellipse", fill=77, **patches), gs.QuarterTurn()),
        "copy-blend-defaults": restoration(copy_blend(), gs.Flip(), gs.QuarterTurn(), batches=4),
        "other-order": restoration(
            gs.GSES(), gs.Flip(), gs.Cutout(), gs.QuarterTurn(), copy_blend(), batches=5, order_only=True
        ),
    }
    for data in "pairs", "pairs-x2", "pairs-16", "tiles", "tiles-x2-16":
        cases[data] = restoration(*everything, data=data, batches=3, **(deep if "16" in data else {}))
    for shape in "square", "rectangle", "ellipse":
        for direction in "both", "onto_degraded", "onto_clean":
            blend = gs.CopyBlend(shape=shape, direction=direction, **patches)
            cases[f"copy-blend-{shape}-{direction}"] = restoration(blend, gs.Flip())
    return cases


CASES: dict[str, Case] = {
    f"{kind}-{name}": case
    for kind, cases in (
        ("detection", _detection_cases()),
        ("classification", _classification_cases()),
        ("restoration", _restoration_cases()),
    )
    for name, case in cases.items()
}


@dataclass(frozen=True)
class Call:
    run: Callable[[], list[np.ndarray]]
    rare_levels: int | None = None


def _calls():
    image, grey, deep = picture(22, 30), picture(17, 13, 1)[..., 0].copy(), picture(16, 20, 2, np.uint16)

    def seeded(operator, *images, seeds=3, **more):
        return Call(lambda: [operator(*images or [image], seed=seed) for seed in range(seeds)], **more)

    def by_severity(distort):
        images = {1: picture(12, 14, 1), 2: grey, 3: picture(33, 36), 4: picture(14, 11, 2), 5: picture(16, 18, 3)}
        return Call(lambda: [distort(each, severity) for severity, each in images.items()])

    patches = {"p": 1, "patches": 3, "side": (0.2, 0.6)}
    calls = {
        "Flip": seeded(gs.Flip(), seeds=6),
        "VerticalFlip": seeded(gs.VerticalFlip(), grey, seeds=6),
        "QuarterTurn": seeded(gs.QuarterTurn(), seeds=8),
        "QuarterTurn-16": seeded(gs.QuarterTurn(), deep),
        "Resize": seeded(gs.Resize(shorter=(9, 15, 31), longer=40), seeds=5),
        "Resize-aliased": seeded(gs.Resize(longer=13, antialias=False), seeds=1),
        "Resize-exact": seeded(gs.Resize(exact=(9, 25)), grey, seeds=1),
        "ScaleJitter": seeded(gs.ScaleJitter(size=24)),
        "Affine": seeded(gs.Affine()),
        "Affine-turned": seeded(gs.Affine(size=24, degrees=45, shear=15, fill=(1, 2, 3))),
        "FixedCrop": seeded(gs.FixedCrop(size=(26, 20), fill=50)),
        "RandomCrop": seeded(gs.RandomCrop(sides=(8, 20))),
        "PadCrop": seeded(gs.PadCrop(fill=(9, 99, 199))),
        "ZoomOut": seeded(gs.ZoomOut(p=0.8)),
        "IoUCrop": seeded(gs.IoUCrop()),
        "HSVJitter": seeded(gs.HSVJitter()),
        "PhotometricDistort": seeded(gs.PhotometricDistort(), seeds=6, rare_levels=COLOUR_GAIN),
        "OneOf": seeded(gs.OneOf(choices=[[gs.Flip(p=1)], [gs.Resize(shorter=11), gs.PadCrop()]]), seeds=5),
        "Mosaic": seeded(gs.Mosaic(size=14)),
        "MixUp": seeded(gs.MixUp(p=1)),
        "CopyBlend": seeded(copy_blend(**patches), degraded(image), image),
        "CopyBlend-x2": seeded(copy_blend(shape="ellipse", **patches), degraded(image, 2), image),
        "CopyBlend-any-factor": seeded(copy_blend(shape="rectangle", **patches), picture(15, 19, 1), image),
        "CopyBlend-16": seeded(copy_blend(**patches), degraded(deep), deep),
        "CutBlur": seeded(cut_blur(**patches), degraded(image), image),
        "Cutout": seeded(gs.Cutout(fill=(9, 99, 199), **patches)),
        "GSES": seeded(gs.GSES(bandwidth=3, tau=0.5), picture(12, 14), seeds=6),
        "Distort": seeded(gs.Distort(), picture(12, 14), seeds=6),
        "Corrupt": seeded(gs.Corrupt("snow", 2), picture(12, 14)),
    }
    for name in gs.DISTORTIONS:
        calls[f"GSES-{name}"] = by_severity(
            lambda each, level, name=name: gs.GSES(distortions=[name], severities=[level])(each, seed=level)
        )
        calls[f"corrupt-{name}"] = by_severity(
            lambda each, level, name=name: gs.corrupt(each, name, severity=level, seed=level)
        )
    return calls


CALLS: dict[str, Call] = _calls()


class Array(msgspec.Struct):
    """What is kept of a tensor. Its role decides how closely it must match."""

    role: str  # "pixels", "exact" or "close"
    form: str  # the type, shape and layout that it was yielded in
    values: np.ndarray


ORDER = "source", "distortion", "severity"
RECORD = *ORDER, "image_id", "flipped", "padding"
OWN_FIELDS = {
    "DetectionLoader": ("stored_size", "size", "move", "partners"),
    "ClassificationLoader": (),
    "RestorationLoader": ("clean_source", "window", "orientation", "degradation", "onto_clean"),
}
PIXEL_KEYS = "img", "pixel_values", "images", "lq", "gt"
MASK_KEYS = "masks", "sem_masks", "pixel_mask"


def _tensor(case, tensor, key):
    form = f"{tensor.dtype} {list(tensor.shape)}"
    if key in PIXEL_KEYS:
        values = tensor[..., :: case.stride, :: case.stride].cpu().double().numpy()
        if case.normalised:
            mean, std = np.array(case.normalised)[..., None, None]
            values = values * std + mean
        if tensor.is_floating_point():
            values = np.round(values * case.peak)
        assert 0 <= values.min() <= values.max() <= case.peak
        layout = " channels last" if tensor.stride(-3) == 1 else ""
        return Array("pixels", form + layout, values.astype(np.min_scalar_type(case.peak)))
    if key in MASK_KEYS:
        return Array("exact", form, tensor[..., :: case.stride, :: case.stride].cpu().numpy())
    is_whole = not tensor.is_floating_point() or key in ("cls", "batch_idx")
    return Array("exact" if is_whole else "close", form, tensor.cpu().numpy())


def _plain(case, value, key=None):
    if isinstance(value, torch.Tensor):
        return _tensor(case, value, key)
    if isinstance(value, dict):
        return {name: _plain(case, each, name) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(case, each, key) for each in value]
    return value.item() if isinstance(value, np.generic) else value


def _step(case, batch, samples):
    if case.order_only:
        return {"samples": [{name: getattr(sample, name) for name in ORDER} for sample in samples]}
    records = [{name: getattr(sample, name) for name in RECORD + OWN_FIELDS[case.loader]} for sample in samples]
    if is_pair := case.loader == "RestorationLoader":
        for fields, sample in zip(records, samples, strict=True):
            fields["patches"] = [{"window": patch.window, "beta": patch.beta} for patch in sample.patches]
    if not isinstance(batch, dict):
        batch = dict(zip(("lq", "gt") if is_pair else ("images", "targets"), batch, strict=True))
    return _plain(case, {"samples": records, "batch": batch})


def _steps(case, loader):
    while True:
        for batch in loader:
            yield _step(case, batch, loader.last_samples)


def record(case, device="cpu"):
    """Each batch with its records under "steps", and the "state" after `case.saved_after` of them."""
    with case.open(device) as loader:
        if case.start:
            loader.seek(*case.start)
        if case.stop_mixing is not None:
            loader.stop_mixing(case.stop_mixing)
        steps = _steps(case, loader)
        before = [next(steps) for _ in range(case.saved_after)]
        state = loader.state_dict()
        return {"steps": before + [next(steps) for _ in range(case.saved_after, case.batches)], "state": state}


def resume(case, state, device="cpu"):
    """The steps that follow a state. Only the state tells this loader where to start and when to stop mixing."""
    with case.open(device) as loader:
        loader.load_state_dict(state)
        steps = _steps(case, loader)
        return [next(steps) for _ in range(case.saved_after, case.batches)]


def record_call(call):
    return [Array("pixels", f"{each.dtype} {list(each.shape)}", each) for each in call.run()]


def _compare(actual, expected, place, errors, waived):
    if share := waived.get(place.rpartition(".")[2]):
        assert getattr(actual, "form", None) == getattr(expected, "form", None), place
        is_different = np.not_equal(*(getattr(each, "values", each) for each in (actual, expected)))
        assert is_different.sum() <= share * is_different.size, f"{place} differs at {is_different.sum()} places"
    elif isinstance(expected, Array):
        assert actual.form == expected.form, f"{place} is {actual.form}, not {expected.form}"
        if expected.role == "pixels":
            errors[place] = np.abs(actual.values.astype(int) - expected.values).ravel()
        elif expected.role == "exact":
            np.testing.assert_array_equal(actual.values, expected.values, err_msg=place)
        else:  # the relative part is for areas, whose float32 steps exceed 1e-3
            np.testing.assert_allclose(actual.values, expected.values, rtol=1e-5, atol=1e-3, err_msg=place)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{place} has {list(actual)}, not {list(expected)}"
        for name, each in expected.items():
            _compare(actual[name], each, f"{place}.{name}", errors, waived)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{place} has {len(actual)} items, not {len(expected)}"
        for number, each in enumerate(expected):
            _compare(actual[number], each, f"{place}[{number}]", errors, waived)
    elif isinstance(expected, float) or isinstance(actual, float):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-4, err_msg=place)
    else:
        assert actual == expected, f"{place} is {actual!r}, not {expected!r}"


def assert_same(actual, expected, levels=1, rare_levels=None, waived=None):
    """Pixels may stray by `levels`, and 1% of them by `rare_levels`. `waived` has fields' shares that may differ."""
    errors = {}
    _compare(actual, expected, "", errors, waived or {})
    for place, error in errors.items():
        worst, share = error.max(), (error > levels).mean()
        assert worst <= (rare_levels or levels), f"{place} is off by up to {worst}; {share:.2%} by more than {levels}"
    if errors:
        share = (np.concatenate(list(errors.values())) > levels).mean()
        assert share <= 0.01, f"{share:.2%} of the values are off by more than {levels}"


def _packed(value):
    if isinstance(value, Array):
        fields = value.role, value.form, value.values.dtype.str, value.values.shape, value.values.tobytes()
        return msgspec.msgpack.Ext(0, msgspec.msgpack.encode(fields))
    if isinstance(value, dict):
        return {name: _packed(each) for name, each in value.items()}
    return [*map(_packed, value)] if isinstance(value, list) else value


def _unpacked(_, content):
    role, form, dtype, shape, values = msgspec.msgpack.decode(content)
    return Array(role, form, np.frombuffer(values, dtype).reshape(shape))


def _read(path):
    return msgspec.msgpack.decode(lzma.decompress(path.read_bytes()), ext_hook=_unpacked)


def _write(path, recording):
    path.write_bytes(lzma.compress(msgspec.msgpack.encode(_packed(recording))))


def _images(value, place=""):
    """The arrays of pixels in a recording, by their places."""
    if isinstance(value, Array):
        return {place: value} if value.role == "pixels" else {}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {inner: image for name, each in items for inner, image in _images(each, f"{place}/{name}").items()}


@functools.cache
def recorded(kind):
    """By name, what the release gave for the "loaders" or the "calls", with the images that GSES now draws."""
    recording = _read(FROZEN / f"{kind}.msgpack.xz")
    images = _images(recording)
    for place, image in _read(REDRAWN)[kind].items():
        images[place].values = image.values
    return recording


def record_redrawn():
    with_gses = [name for name, case in CASES.items() if gs.GSES in map(type, case.options["augment"])]
    recordings = {
        "loaders": {name: record(CASES[name]) for name in with_gses},
        "calls": {name: record_call(call) for name, call in CALLS.items() if name.startswith("GSES")},
    }
    redrawn = {kind: {} for kind in recordings}
    for kind, recording in recordings.items():
        released = _images(_read(FROZEN / f"{kind}.msgpack.xz"))
        for place, image in _images(recording).items():
            if np.abs(image.values.astype(int) - released[place].values).max() > 1:
                redrawn[kind][place] = image
    _write(REDRAWN, redrawn)


def main():
    print(f"Recording {Path(gs.__file__).parent} as {RELEASE}")
    for name, write in DATASETS.items():
        if not (FROZEN / "shards" / name).exists():
            write(FROZEN / "shards" / name)
    recordings = {
        "loaders": {name: record(case) for name, case in CASES.items()},
        "calls": {name: record_call(call) for name, call in CALLS.items()},
    }
    for kind, recording in recordings.items():
        _write(FROZEN / f"{kind}.msgpack.xz", recording)


if __name__ == "__main__":
    record_redrawn() if sys.argv[1:] == ["redrawn"] else main()
