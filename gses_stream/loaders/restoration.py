"""The loader for image restorers."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch

from gses_stream import limits, options
from gses_stream.augment.copy_blend import CopyBlend, CutBlur, Cutout, PatchOperator
from gses_stream.augment.distort import Distort
from gses_stream.augment.flip import Flip, QuarterTurn, Reorientation, VerticalFlip
from gses_stream.augment.gses import GSES
from gses_stream.augment.mutator import Mutator
from gses_stream.errors import OptionError
from gses_stream.loaders.base import Loader
from gses_stream.loaders.restoration_job import FORMATS, PairSample, Recipe, RestorationJob
from gses_stream.loaders.stacking import check_stackable
from gses_stream.plan.epochs import Plan, Step
from gses_stream.remote import Remote
from gses_stream.store.opening import Shards


class RestorationLoader(Loader[PairSample]):
    """Streams degraded and clean images, as two float32 BCHW tensors in [0, 1]. One pass over it is one epoch.

    Args:
        size: The side of an aligned crop, in the clean image's pixels, or None for whole images.
        augment: `CopyBlend`, `CutBlur`, `Cutout`, `Flip`, `VerticalFlip`, `QuarterTurn` and `GSES` operators.
        crops: How many crops each pair yields in an epoch, from one decoding.
        fraction: The share of the dataset to use. The seed picks the pairs, once for all epochs.
        distortions: For shards without pairs: the distortions that make the degraded images.
        severities: Their severities; by default 1 to 5.
        format: "tuple" yields `(degraded, clean)`; "basicsr" yields BasicSR's dict.

    The other arguments are those of `DetectionLoader`.
    """

    _OPERATORS = (CopyBlend, CutBlur, Cutout, Flip, VerticalFlip, QuarterTurn, GSES)
    _TASKS = ("pairs", "images", "classification", "detection")

    def __init__(
        self,
        shards: Shards,
        *,
        batch_size: int,
        size: int | None = None,
        augment: Iterable[PatchOperator | Reorientation | Mutator] = (),
        train: bool = True,
        seed: int = 0,
        device: str | int | torch.device | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        num_threads: int | None = None,
        remote: Remote | None = None,
        max_bad_samples: int = 0,
        crops: int = 1,
        fraction: float = 1.0,
        distortions: Sequence[str] | None = None,
        severities: Sequence[int] | None = None,
        format: Literal["tuple", "basicsr"] = "tuple",
    ) -> None:
        self.format = options.choice("format", format, FORMATS)
        self.crops = options.whole("crops", crops, 1, limits.MAX_CROPS)
        self.fraction = options.number("fraction", fraction, 0, 1)
        if not self.fraction:
            raise OptionError("fraction must be above 0")
        if distortions is None and severities is not None:
            raise OptionError("severities needs distortions= too")
        self._degrading = None
        if distortions is not None:
            levels = Distort.severities if severities is None else severities
            self._degrading = Distort(distortions=distortions, severities=levels)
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
        self.scale: int = self._data.scale
        if sum(isinstance(operator, CopyBlend) for operator in self.augment) > 1:
            raise OptionError("list CopyBlend or CutBlur, not both: one would paint over the other's patches")
        self._check_sources()
        self._check_shapes()

    def _check_sources(self) -> None:
        folder, paired = self._data.place, self._data.task == "pairs"
        if paired and self._degrading:
            raise OptionError(f"{folder} has degraded images of its own, so drop distortions=; GSES can mutate them")
        if not paired and not self._degrading:
            raise OptionError(
                f'{folder} has no pairs. Say how to degrade its images, as in distortions=["gaussian_noise"], '
                "or make shards with `gses-stream convert pairs`"
            )

    def _check_shapes(self) -> None:
        if self.crops > 1 and not (self.size and self.train):
            raise OptionError("several crops need a size and train=True; otherwise they would all be the same")
        if self.size and self.size % self.scale:
            raise OptionError(
                f"size counts the clean image's pixels, so it must be a multiple of the scale {self.scale}"
            )
        if not self.size and self.batch_size > 1:
            check_stackable(self._data, self._operator(QuarterTurn))

    def _adapt_plan(self, plan: Plan) -> Plan:
        return dataclasses.replace(plan, crops=self.crops, fraction=self.fraction)

    def _own_settings(self) -> dict[str, Any]:
        degrading = self._degrading
        return {
            "crops": self.crops,
            "fraction": self.fraction,
            "distortions": degrading and degrading.distortions,
            "severities": degrading and degrading.severities,
            "augment": [type(operator).__name__ for operator in self.augment],  # their order matters here
        }

    def _images_and_bits(self) -> tuple[int, int]:
        return self._data.side_count, self._data.bits

    def _job_maker(self) -> Callable[[Step], RestorationJob]:
        recipe = Recipe(
            side=self.size and self.size // self.scale,
            random=self.train,
            degrading=self._degrading,
            flip=self._operator(Flip),
            reorientations=[each for each in self.augment if isinstance(each, Reorientation)],
            patch_operators=[each for each in (self._operator(CopyBlend), self._operator(Cutout)) if each],
        )
        return functools.partial(RestorationJob, self._data, recipe, FORMATS[self.format], self.device)
