"""The loader for image restorers."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch

from gses_stream import columns, keys, limits, options
from gses_stream.columns import Integers, where
from gses_stream.degradations.chain import INPUT, STORED, TARGET, Chain, Degrading
from gses_stream.distortions.changes import UNCHANGED, Changes
from gses_stream.errors import OptionError
from gses_stream.frames import Orientation, Window
from gses_stream.geometry.outlines import Outlines
from gses_stream.labels.fields import Wanted
from gses_stream.labels.originals import Originals
from gses_stream.loaders import previewing
from gses_stream.loaders.base import Loader
from gses_stream.loaders.sources import Sources
from gses_stream.loaders.spec import Draft, Rendered, Sample, Shown, Spec, Start
from gses_stream.loaders.trials import TRIAL_SCENES
from gses_stream.ops.distorting import Distort, Mutator, Named
from gses_stream.ops.draws import Draws, Surroundings
from gses_stream.ops.operator import Operator, compose, turning_points
from gses_stream.ops.patches import CopyBlend
from gses_stream.ops.transform import Transform
from gses_stream.plan.epochs import Entries, Plan
from gses_stream.plan.sampling import Sampling
from gses_stream.plan.schedule import Stage, checked_schedule
from gses_stream.remote import Remote
from gses_stream.render.blending import Patches
from gses_stream.render.output import Output, Writer
from gses_stream.render.scenes import Flat, PixelStep, Scenes
from gses_stream.store.layout import ALIGNMENT
from gses_stream.store.opening import Shards

_FORMATS = ("tuple", "basicsr")


class Patch(NamedTuple):
    """One patch that `CopyBlend`, `CutBlur` or `Cutout` put on a sample.

    Attributes:
        window: The patch's (top, left, height, width) in the yielded input.
        beta: The patch's opacity, from 0 to 1.
    """

    window: Window
    beta: float


class PairSample(Sample, frozen=True, gc=False):
    """The record of a `RestorationLoader`'s sample. It also has the attributes of `Sample`.

    Attributes:
        clean_source: The name of the clean image's source file. `source` names the degraded image's.
        window: The crop's (top, left, height, width) in the clean source image, before any operator and without any
            padding.
        orientation: Whether the sample was `transposed`, and then turned `upside_down` and `mirrored`.
        degradation: The name and severity of the last named distortion that `degrade` applied, or None.
        patches: The sample's patches.
        onto_clean: Whether degraded patches went onto the clean image, and not the other way round.
        degrade: A dict for each step of `degrade` that made the input, with the values that the step drew.
        partners: The sources of the other pairs that a mixup shows.
    """

    clean_source: str
    window: Window
    orientation: Orientation
    degradation: tuple[str, int] | None
    patches: tuple[Patch, ...]
    onto_clean: bool
    degrade: tuple[dict[str, Any], ...] = ()
    partners: tuple[str, ...] = ()


def _patches(scenes: Scenes) -> tuple[list[tuple[Patch, ...]], list[bool]]:
    """Each sample's, with the windows round what is left of them, and whether its ground is the clean image."""
    patches: list[tuple[Patch, ...]] = [()] * len(scenes.height)
    onto_clean = np.zeros(len(patches), bool)
    for number, step in sorted(scenes.layers.items()):
        if isinstance(step, Patches):
            marks, count = scenes.marks.take(where(scenes.marks.layer == number)), step.table.shape[1]
            onto_clean[marks.owner] |= step.onto_clean[marks.item]
            top, left, height, width, betas = step.table[marks.item].reshape(-1, step.table.shape[2]).T
            marks = marks.take(np.arange(len(marks.owner)).repeat(count))
            drawn = Outlines.of_boxes(np.array([[left, top], [left + width, top + height]]))
            starts, ends = drawn.moved(marks.move).cut(marks.outlines)[0].pixels()
            windows = map(Window._make, np.concatenate([starts[::-1], (ends - starts)[::-1]]).T.tolist())
            own = list(map(Patch, windows, betas.tolist()))
            for place, owner in enumerate(marks.owner[::count].tolist()):
                patches[owner] += tuple(own[place * count : (place + 1) * count])
    return patches, onto_clean.tolist()


@dataclass(frozen=True)
class RestorationSpec(Spec[PairSample]):
    """A scene is in the degraded image's pixels. Its first view is that image, and its second the clean one."""

    is_random: bool
    degrading: Mutator | None  # a chain of one distortion, which shares its margin and its working size with GSES
    format: str
    chain: Chain | None = None  # any other
    channels: int = 3
    finer: Writer | None = None  # for values between the 256 levels that `writer` looks up, which is then plain

    @property
    def is_grey(self) -> bool:
        return self.channels == 1

    @property
    def scale(self) -> int:
        return self.chain.scale if self.chain else self.data.scale

    @property
    def scales(self) -> tuple[int, ...]:
        return 1, self.scale

    @property
    def bits(self) -> int:
        return self.data.bits

    @property
    def shares_whole_images(self) -> bool:
        return False  # a partner keeps its entry's crop

    @property
    def distorters(self) -> list[Mutator]:
        return [*([self.degrading] if self.degrading else []), *super().distorters]

    def in_epoch(self, epoch: int) -> Self:
        return dataclasses.replace(self, chain=Chain(self.chain.operators, epoch)) if self.chain else self

    def _shared_windows(self, key: keys.Keys, height: Integers, width: Integers) -> Window:
        """A crop at a random place or in the middle, cut short where the image is."""
        if not self.size:
            return Window(0, 0, height, width)
        tall, wide = np.minimum([height, width], np.array(self.sides)[:, None] // self.scale)
        if not self.is_random:
            return Window((height - tall) // 2, (width - wide) // 2, tall, wide)
        key = keys.derive(key, keys.Use.CROP)
        return Window(keys.below(key, height - tall + 1), keys.below(keys.derive(key), width - wide + 1), tall, wide)

    def _stages(self, entries: Entries) -> tuple[Changes, ...]:
        if not self.degrading:
            return self._mutations(entries)
        key = keys.derive(entries.key, keys.Use.DEGRADATION, entries.crop)
        return self.degrading.seeded_changes(key), *self._mutations(entries)

    def _degrading(self, chain: Chain, entries: Entries, low: Sources, high: Sources) -> Degrading:
        is_real, key = high.side > 0, keys.derive(entries.key, keys.Use.DEGRADATION, entries.crop)
        roles = np.append(np.where(is_real, STORED, INPUT), np.where(is_real, STORED, TARGET))
        height, width = np.hstack([[low.height, low.width], [high.height, high.width]])
        return Degrading(chain, roles, np.tile(key, 2), height, width, np.zeros(len(roles), bool))

    def start(self, entries: Entries) -> Start:
        samples, scale, key = entries.sample, self.scale, keys.derive(entries.key, entries.crop)
        low, zeros = Sources.of(samples, self.data.rows(samples), self._stages(entries)), np.zeros_like(samples)
        high, aligned = low, np.array([zeros, zeros, low.height // scale, low.width // scale, zeros, zeros])
        if self.data.side_count > 1:
            sides = zeros + self.data.have_pairs[self.data.datasets_of(samples)]
            high = Sources.of(samples, rows := self.data.rows(samples, 1), ())._replace(side=sides)
            aligned = np.array([rows["aligned"][name] for name in ALIGNMENT.names or ()], np.int64)
        top, left, height, width, clean_top, clean_left = aligned
        if degrading := self.chain and self._degrading(self.chain, entries, low, high):
            low = low._replace(
                height=np.where(high.side, low.height, height), width=np.where(high.side, low.width, width)
            )
        down, across, tall, wide = self._shared_windows(key, height, width)
        crop = Window(top + down, left + across, tall, wide)
        clean = Window(clean_top + scale * down, clean_left + scale * across, scale * tall, scale * wide)
        stages, least = [], None
        for each in low.stages:
            kinds = np.append(each.kind, zeros + UNCHANGED)  # the clean view stays as it is
            severities, own_keys = np.tile(each.severity, 2), np.append(each.key, 0 * key)
            stages.append(each._replace(kind=kinds, severity=severities, key=own_keys, for_pairs=True))
        if self.size:
            height, width = (zeros + side // scale for side in self.sides)
            least = columns.joined([Window(zeros, zeros, each * height, each * width) for each in self.scales])
        stored, crops = np.hstack([low.stored, high.stored]), columns.joined([crop, clean])
        sources = Sources._make([*stored, tuple(stages), crops, least, None, degrading])
        return Start(Scenes.of(height, width), key, sources)

    def with_greyness(self, sources: Sources) -> Sources:
        if not sources.stages and not (self.chain and self.chain.keeps_grey):
            return sources
        samples = sources.sample[: len(sources.sample) // 2]
        grey = np.tile(np.ones(len(samples), bool) if self.is_grey else self.data.are_grey(samples), 2)
        stages = tuple([each._replace(grey=grey) for each in sources.stages])
        return sources._replace(stages=stages, degrading=sources.degrading and sources.degrading._replace(grey=grey))

    def _described(self, sources: Sources, count: int) -> tuple[list[Any], list[tuple[dict[str, Any], ...]]]:
        """Each sample's `degradation` and `degrade`."""
        if sources.degrading:
            steps = sources.degrading.take(slice(count)).described()
        elif self.degrading:
            step, changes = type(self.degrading).__name__, sources.stages[0].take(slice(count))
            described = zip(*changes.described(), strict=True)
            steps = [({"step": step, "distortion": name, "severity": severity},) for name, severity in described]
        else:
            return [None] * count, [()] * count
        named = ([(each["distortion"], each["severity"]) for each in own if "distortion" in each] for own in steps)
        return [own[-1] if own else None for own in named], steps

    def records(self, draft: Draft) -> list[PairSample]:
        samples, moves, count = draft.entries.sample, draft.own_moves(), len(draft.scenes.height)
        names = [self.data.names(samples, side) for side in range(self.data.side_count)]
        crops = Window(*np.array(draft.sources.crop)[:, len(samples) : len(samples) + count])
        crops = Originals.of(self.data, samples[:count], self.data.side_count - 1).windows(crops)
        windows = map(Window._make, np.array(crops).T.tolist())
        orientations = map(Orientation._make, np.array(moves.orientation).T.tolist())
        degradations, steps = self._described(draft.sources, count)
        own = [source for _, source in names[-1]], windows, orientations, degradations, *_patches(draft.scenes), steps
        return list(map(PairSample, *self._common_fields(draft, moves, names[0]), *own, draft.partners(names[0])))

    def _yielded(self, images: torch.Tensor) -> torch.Tensor:
        if writer := self.finer:
            mean, std = images.new_tensor([writer.mean, writer.std])[..., None, None]
            layout = torch.channels_last if writer.channels_last else torch.contiguous_format
            images = ((images - mean) / std).to(getattr(torch, writer.dtype), memory_format=layout)
        # Green, as in a call on a grey image. An average would weaken what noise differs between the channels.
        return images[:, 1:2].clone(memory_format=torch.contiguous_format) if self.is_grey else images

    def collate(self, rendered: Rendered) -> Any:
        degraded, clean = (self._yielded(rendered.stacked(view)) for view in (0, 1))
        if self.format == "tuple":
            return rendered.with_fields(degraded, clean)
        paths = [each.source for each in rendered.samples], [each.clean_source for each in rendered.samples]
        names = "lq", "gt", "lq_path", "gt_path", "fields"
        return dict(zip(names, rendered.with_fields(degraded, clean, *paths), strict=False))

    def shown(self, rendered: Rendered) -> Iterator[Shown]:
        return previewing.pairs(rendered)


def _would_clip(operator: Operator) -> OptionError:
    return OptionError(
        f"{type(operator).__name__} works on whole levels, so it would clip the noise of degrade=. "
        "Give that noise clip=True, or leave the operator out"
    )


class RestorationLoader(Loader[PairSample]):
    """Streams degraded and clean images from shards, for training or evaluating a restorer.

    A batch is `(degraded, clean)`, two float32 BCHW tensors in [0, 1]. The shards hold pairs, or clean images from
    which `degrade` makes the inputs.

    The arguments that are not listed here are described under `DetectionLoader`, and the methods under `Loader`.

    Args:
        size: The side or (height, width) of a crop that shows the same place in both images. It counts the clean
            image's pixels, so it must be a multiple of `scale`. The crop is applied before `augment`, and is random in
            training and central in evaluation. None yields whole images.
        crops: The number of crops that each pair yields in an epoch, from one decoding. `batch_size` counts crops.
            Several crops need `size` and `train=True`.
        schedule: For progressive training, a list of `gs.Stage`s, which change `size` and `batch_size` at given steps.
        fraction: The share of the pairs to use. The seed picks them once for all epochs, and the pairs of a smaller
            share are among those of a larger one.
        degrade: The steps that make an input from each image that has no pair, such as `[gs.Downscale(4)]`.
        distortions: Names of distortions. This is short for `degrade=[gs.Distort(distortions=...)]`.
        severities: The severities for `distortions`. The default is 1 to 5.
        format: "tuple" yields `(degraded, clean)`. "basicsr" yields a dict of `lq`, `gt`, `lq_path` and `gt_path`.
        channels: 3 yields RGB. 1 yields [B, 1, H, W]: the stored images are made grey before anything else, by BT.601's
            weights, as in OpenCV and Pillow.
        output: A `gs.Output` for both images. Its "uint8" is refused for 16-bit images and for unclipped noise.

    Attributes:
        scale: How many times as wide and as tall the clean image is as the degraded one.
    """

    _OFFERS = "pairs"
    _TASKS = ("pairs", "images", "classification", "detection")
    _READ_ONLY = Loader._READ_ONLY | (
        {"crops", "schedule", "fraction", "degrade", "distortions", "severities"}
        | {"format", "channels", "output", "scale", "dataset"}
    )

    def __init__(
        self,
        shards: Shards,
        *,
        batch_size: int,
        size: int | tuple[int, int] | None = None,
        augment: Iterable[Operator] = (),
        train: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
        sampling: Sampling | None = None,
        device: str | int | torch.device | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        num_threads: int | None = None,
        remote: Remote | None = None,
        max_bad_samples: int = 0,
        memory_cache_gb: float = 0,
        fields: Wanted = (),
        crops: int = 1,
        schedule: Iterable[Stage] = (),
        fraction: float = 1.0,
        degrade: Iterable[Operator] | None = None,
        distortions: Sequence[Named] | None = None,
        severities: Sequence[int] | None = None,
        format: Literal["tuple", "basicsr"] = "tuple",
        channels: Literal[1, 3] = 3,
        output: Output | None = None,
    ) -> None:
        self.format = options.choice("format", format, _FORMATS)
        self.schedule = checked_schedule(schedule)
        if self.schedule and not train:
            raise OptionError("schedule needs train=True")
        self.output, self._writer = output, Writer.of(output, "float32", False, None)
        self.channels = options.whole("channels", channels, 1, 3)
        if self.channels == 2:
            raise OptionError("channels must be 1 or 3")
        if self.channels == 1 and (np.ptp(self._writer.mean) or np.ptp(self._writer.std)):
            raise OptionError("channels=1 needs one mean and one std, as in gs.Output(mean=0.5, std=0.5)")
        self.crops = options.whole("crops", crops, 1, limits.MAX_CROPS)
        self.fraction = options.number("fraction", fraction, 0, 1)
        if not self.fraction:
            raise OptionError("fraction must be above 0")
        if distortions is None and severities is not None:
            raise OptionError("severities needs distortions= too")
        named = None
        if distortions is not None:
            if degrade is not None:
                raise OptionError("give degrade= or distortions=, not both; degrade may list gs.Distort(...)")
            levels = Distort.severities if severities is None else severities
            degrade = [named := Distort(distortions=distortions, severities=levels)]
        self.distortions: Sequence[Named] | None = named.distortions if named else None
        self.severities: Sequence[int] | None = named.severities if named else None
        chain = Chain(() if degrade is None else degrade)
        self._chain, self.degrade = chain if chain.steps else None, chain.operators
        super().__init__(
            shards,
            batch_size=batch_size,
            size=size,
            augment=augment,
            train=train,
            seed=seed,
            drop_last=drop_last,
            sampling=sampling,
            device=device,
            rank=rank,
            world_size=world_size,
            num_threads=num_threads,
            remote=remote,
            max_bad_samples=max_bad_samples,
            memory_cache_gb=memory_cache_gb,
            fields=fields,
            schedule=self.schedule,
        )
        self.scale: int = self._chain.scale if self._chain else self._data.scale
        self._degrading = self._chain.lone_distorter if self._chain and self._data.side_count == 1 else None
        if sum(isinstance(operator, CopyBlend) for operator in self.augment) > 1:
            raise OptionError("list CopyBlend or CutBlur, not both: one would paint over the other's patches")
        self._check_sources()
        if self._writer.dtype == "uint8" and self._has_finer_values:
            raise OptionError("uint8 would lose the 16 bits or the unclipped noise of these images; use a float dtype")
        self._check_shapes()
        for epoch in turning_points([*self.degrade, *self.augment]) if self._chain else ():
            self._check_chain(epoch)

    @property
    def dataset(self) -> SimpleNamespace:
        """Holds the dataset's name, which BasicSR's validation reads. It exists only with `format="basicsr"`."""
        if self.format != "basicsr":
            raise AttributeError('a loader has a dataset only with format="basicsr"')
        return SimpleNamespace(opt={"name": PurePath(self._data.datasets[0].files.place).name})

    @property
    def _has_finer_values(self) -> bool:
        chains = (Chain(self.degrade, epoch) for epoch in turning_points(self.degrade))
        return self._data.bits > 8 or any(each.is_unclipped for each in chains)

    def _check_sources(self) -> None:
        data, argument = self._data, "distortions" if self.distortions else "degrade"
        lone = [each.files.place for each in data.datasets if len(each.sides) == 1]
        if self._chain and not lone:
            raise OptionError(f"{data.place} has degraded images of its own, so drop {argument}=; GSES can mutate them")
        if lone and not self._chain:
            raise OptionError(
                f"{lone[0]} has no pairs. Say how to degrade its images, as in degrade=[gs.Downscale(4)] or "
                'distortions=["gaussian_noise"], or make shards with `gses-stream convert pairs`'
            )
        if data.side_count > 1 and self.scale != data.scale:
            raise OptionError(f"the stored pairs have the scale {data.scale}, and {argument}= gives {self.scale}")
        if self.scale > 1 and self._chain and not self._least_sides().all():
            raise OptionError(f"{data.place} has an image with a side of under {self.scale}, which degrade= would lose")

    def _check_chain(self, epoch: int) -> None:
        if epoch and not self.train:
            raise OptionError("train=False makes all passes alike, so no step of degrade can start or stop at an epoch")
        if (chain := Chain(self.degrade, epoch)).scale != self.scale:
            raise OptionError(f"degrade must keep its scale, {self.scale}, and has {chain.scale} in the epoch {epoch}")
        if not self._degrading and any(each.at == "working" for each in chain.distorters):
            raise OptionError(
                'in degrade, at="working" holds only for a list of one distortion, in all epochs and on shards without '
                "pairs; leave out at, or store the images smaller with --max-side"
            )
        if self._data.bits > 8 and chain.distorts_clean_floats(any(isinstance(each, Mutator) for each in self.augment)):
            raise OptionError(
                "a distortion after unclipped noise that only some images get would leave the others their targets' "
                "low bits; give that noise clip=True, or give every image some"
            )
        if chain.is_unclipped:
            self._check_noise_survives(Surroundings(256, 256, epoch))

    def _check_noise_survives(self, surroundings: Surroundings) -> None:
        """Each operator is tried on many scenes, since it may leave most of them alone."""
        trial_keys, sides = keys.derive_each(0, np.arange(TRIAL_SCENES)), np.full(TRIAL_SCENES, 256)
        for operator in self.augment:
            if any(isinstance(part, Transform) for part in operator.parts()):
                raise _would_clip(operator)
            scenes = compose([operator], Scenes.of(sides, sides), Draws(trial_keys, 0 * sides, surroundings))
            steps = [each for each in scenes.layers.values() if isinstance(each, PixelStep | Flat)]
            if scenes.pieces.edges[:, :2].any() or not all(each.takes_floats for each in steps):
                raise _would_clip(operator)

    def _shapes(self, numbers: np.ndarray) -> np.ndarray:
        rows = super()._shapes(numbers)
        for side in ("height", "width") if self._data.side_count == 1 else ():
            rows[side] //= self.scale
        return rows

    def _least_sides(self) -> Integers:
        """Of the inputs."""
        runs = map(self._shapes, self._data.scan())
        return np.asarray(np.min([(rows["height"].min(), rows["width"].min()) for rows in runs], axis=0), np.int64)

    def _check_shapes(self) -> None:
        if self.crops > 1 and not (self.size and self.train):
            raise OptionError("several crops need a size and train=True; otherwise they would all be the same")
        if any(np.any(np.array(each.size or 0) % self.scale) for each in self._stages):
            raise OptionError(
                f"size counts the clean image's pixels, so it must be a multiple of the scale {self.scale}"
            )
        if self.size and not self.train:
            self._check_crops_fit(self.size)
        self._check_stackable()

    def _check_crops_fit(self, size: options.Size) -> None:
        """Mirrored pixels would count twice in a score."""
        least = self.scale * self._least_sides()
        if len(short := least[least < size]):
            most = tuple(least.tolist()) if isinstance(size, tuple) else short.min()
            raise OptionError(
                f"an image has a side of {short.min()}, and filling it out to size={size} would change its score. "
                f"With train=False, pass a size of at most {most}, or batch_size=1 and no size for whole images"
            )

    def _adapt_plan(self, plan: Plan) -> Plan:
        return dataclasses.replace(plan, crops=self.crops, fraction=self.fraction)

    def _own_settings(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("crops", "fraction", "distortions", "severities")}
        settings |= {"channels": 1} if self.channels == 1 else {}
        return settings | ({"degrade": self.degrade} if self.degrade and not self.distortions else {})

    def _spec(self) -> RestorationSpec:
        writer, finer, plain = self._writer, None, Writer.of(None, "float32", False, None)
        if writer != plain and self._has_finer_values:
            writer, finer = plain, writer
        own = self.train, self._degrading, self.format, None if self._degrading else self._chain, self.channels, finer
        return RestorationSpec(self._data, self.augment, self.size, writer, *own)
