"""The loader for image classifiers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gses_stream import limits, options
from gses_stream.augment import resized_crop
from gses_stream.augment.composing import colour
from gses_stream.augment.cropping import PadCrop
from gses_stream.augment.flip import Flip, QuarterTurn, Reorientation, VerticalFlip
from gses_stream.augment.gses import GSES
from gses_stream.augment.mutator import Mutator
from gses_stream.augment.output import Output, Writer
from gses_stream.augment.resize import Resizing
from gses_stream.loaders.base import Loader
from gses_stream.loaders.classification_job import ClassificationJob, Recipe
from gses_stream.loaders.job import Sample
from gses_stream.loaders.stacking import check_stackable
from gses_stream.plan.epochs import Step
from gses_stream.remote import Remote
from gses_stream.store.opening import Shards


class ClassificationLoader(Loader[Sample]):
    """Streams float32 BCHW images in [0, 1], and int64 labels from 0. One pass over it is one epoch.

    Args:
        size: The side of a resized crop, random in training and central in evaluation. None keeps the stored size.
        augment: `GSES`, `Flip`, `VerticalFlip`, `QuarterTurn` and `PadCrop` operators.
        crop_area: In training, the range of a crop's share of the image's area.
        centre_share: In evaluation, the crop's share of the image's shorter side.
        output: The images' type, normalisation and memory layout.

    The other arguments are those of `DetectionLoader`. Plain images have the label -1.
    """

    _OPERATORS = (GSES, Flip, VerticalFlip, QuarterTurn, PadCrop)
    _TASKS = ("classification", "images")

    def __init__(
        self,
        shards: Shards,
        *,
        batch_size: int,
        size: int | None = None,
        augment: Iterable[Mutator | Reorientation | PadCrop] = (),
        train: bool = True,
        seed: int = 0,
        device: str | int | torch.device | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        num_threads: int | None = None,
        remote: Remote | None = None,
        max_bad_samples: int = 0,
        crop_area: tuple[float, float] | float = (0.08, 1.0),
        centre_share: float = 0.875,
        output: Output | None = None,
    ) -> None:
        self.crop_area = options.span("crop_area", crop_area, 1e-6, 1)
        self.centre_share = options.number("centre_share", centre_share, 0.01, 1)
        super().__init__(
            shards,
            batch_size=batch_size,
            size=None if size is None else options.whole("size", size, 1, limits.MAX_LETTERBOX),
            augment=augment,
            train=train,
            seed=seed,
            device=device,
            rank=rank,
            world_size=world_size,
            num_threads=num_threads,
            remote=remote,
            max_bad_samples=max_bad_samples,
        )
        pad_crop = self._operator(PadCrop)
        self._writer = Writer.of(output, "float32", False, colour(pad_crop.fill) if pad_crop else None)
        if not self.size and self.batch_size > 1:
            check_stackable(self._data, self._operator(QuarterTurn))

    def _own_settings(self) -> dict[str, Any]:
        crop = {"crop_area": self.crop_area} if self.train else {"centre_share": self.centre_share}
        return {"augment": [type(operator).__name__ for operator in self.augment]} | (crop if self.size else {})

    def _job_maker(self) -> Callable[[Step], ClassificationJob]:
        size, areas, share, train = self.size or 0, self.crop_area, self.centre_share, self.train

        def crop(key: int, height: int, width: int) -> Resizing:
            if train:
                return resized_crop.random_crop(key, areas, size, height, width)
            return resized_crop.centre_crop(share, size, height, width)

        reorientations = [each for each in self.augment if isinstance(each, Reorientation)]
        recipe = Recipe(
            crop if size else None, self._operator(Flip), reorientations, self._operator(PadCrop), self._writer
        )
        return functools.partial(ClassificationJob, self._data, recipe, self.device)
