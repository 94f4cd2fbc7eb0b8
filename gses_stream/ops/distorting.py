"""The operators that distort a part of an epoch's images: GSES (Ofori-Oduro and Amer, WACV 2024), and plain ones."""

import functools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar, get_args

import numpy as np

from gses_stream import keys, options
from gses_stream.columns import pick
from gses_stream.distortions import library
from gses_stream.distortions.catalogue import BY_NAME, DISTORTIONS, THROUGH_LIBRARY
from gses_stream.distortions.changes import UNCHANGED, Changes, Kde
from gses_stream.distortions.record import SEVERITIES, Distortion
from gses_stream.errors import OptionError
from gses_stream.kernels.launches import Column, Launches
from gses_stream.ops.advice import listed
from gses_stream.ops.arrays import EIGHT_BITS, Empty, apply_to_arrays
from gses_stream.ops.operator import EARLIER, NONE_MEANS, Operator
from gses_stream.render.images import Images

_Image = TypeVar("_Image")
At = Literal["working", "stored", "output"]
Backend = Literal["native", "imagecorruptions"]
Mode = Literal["append", "replace"]

Named = str | Distortion  # one of ours by its name, or a user's own


@functools.lru_cache(maxsize=64)
def _records(listed: Sequence[Named]) -> list[Distortion]:
    return [BY_NAME[each] if isinstance(each, str) else each for each in listed]


def _checked(known: Collection[str], given: object) -> Named:
    return given if isinstance(given, Distortion) else options.choice("distortion", given, known)


def _distinct(name: str, values: Any, check: Callable[[Any], Any]) -> tuple[Any, ...]:
    checked = [*map(check, listed(values))]
    names = [getattr(each, "name", each) for each in checked]
    if not checked or len(set(names)) < len(names):
        raise OptionError(f"{name} must list at least one value, and none twice, not {names}")
    # A set's order differs between processes, and ranks must agree.
    return tuple(checked[names.index(each)] for each in (sorted(names) if isinstance(values, Set) else names))


@dataclass(frozen=True, kw_only=True)
class Mutator(Operator, ABC):
    """The plan chooses its images, wherever it stands in the list. A call always distorts."""

    in_order: ClassVar[bool] = False
    repeatable: ClassVar[bool] = False

    p: float = options.Default(0.5)
    distortions: Sequence[Named] = DISTORTIONS
    severities: Sequence[int] = SEVERITIES
    mode: Mode | None = field(default=None, metadata={NONE_MEANS: "append"})
    fixed: bool = False
    class_aware: bool = False
    at: At | None = field(default=None, metadata={NONE_MEANS: "working", EARLIER: "stored"})

    def __post_init__(self) -> None:
        known = self._known_distortions()
        options.settle(
            self,
            p=self.p if isinstance(self.p, options.Default) else options.number("p", self.p, 0, 1),
            distortions=_distinct("distortions", self.distortions, functools.partial(_checked, known)),
            severities=_distinct("severities", self.severities, lambda level: options.whole("a severity", level, 1, 5)),
            mode=None if self.mode is None else options.choice("mode", self.mode, get_args(Mode)),
            fixed=options.flag("fixed", self.fixed),
            class_aware=options.flag("class_aware", self.class_aware),
            at=None if self.at is None else options.choice("size to distort at", self.at, get_args(At)),
        )

    @abstractmethod
    def _known_distortions(self) -> Collection[str]: ...

    def _changes(self, kind: Column, severity: Column, key: Column) -> Changes:
        return Changes(_records(self.distortions), kind, severity, key)

    @property
    def chooses_images(self) -> bool:
        """Whether it was given an option that has no meaning where every image is distorted."""
        takes_a_share = self.p != 1 and not isinstance(self.p, options.Default)
        return takes_a_share or self.mode == "append" or self.fixed or self.class_aware

    @property
    def appends(self) -> bool:
        return self.mode != "replace"

    @property
    def is_at_working_size(self) -> bool:
        return self.at in (None, "working")

    @property
    def cell_count(self) -> int:
        return len(self.distortions) * len(self.severities)

    def changes(self, cell: Column, key: Column) -> Changes:
        """Consecutive cells spread evenly over the distortions, and within each over the severities. -1 is none."""
        lap, kind = divmod(cell, len(self.distortions))
        severities = np.array(self.severities) if isinstance(cell, np.ndarray) else self.severities
        return self._changes(pick(cell < 0, UNCHANGED, kind), severities[(lap + kind) % len(severities)], key)

    def seeded_changes(self, seed: Column) -> Changes:
        """The seed picks the distortion and the severity too."""
        cell = keys.derive(seed, keys.Use.CELL) % self.cell_count
        return self.changes(
            cell.view(np.int64) if isinstance(cell, np.ndarray) else cell, keys.derive(seed, keys.Use.PIXELS)
        )

    def __call__(self, image: _Image, *, seed: int) -> _Image:
        """Distorts one image, as `Operator.__call__` describes. The seed also picks the distortion and the severity.

        A call always distorts, so it refuses a `p`, `mode`, `fixed` or `class_aware` that says otherwise. A grey image
        gets the green channel of its RGB result.
        """
        if self.chooses_images:
            raise OptionError(
                f"a call of {type(self).__name__} always distorts its image, so leave out p, mode, fixed and "
                "class_aware, which choose among a loader's"
            )
        return super().__call__(image, seed=seed)

    def change_images(self, key: Column, launches: Launches, empty: Empty, image: Images, /, *_: Images) -> None:
        _distort(self.seeded_changes(key), launches, empty, image)


def _distort(changes: Changes, launches: Launches, empty: Empty, image: Images) -> None:
    changes.add(
        launches, empty(image.height, image.width).address, image.address, image.height, image.width, image.chain
    )


@dataclass(frozen=True, kw_only=True)
class GSES(Mutator):
    """Makes new training samples by mutating pixels (Ofori-Oduro and Amer, WACV 2024).

    Each mutated sample has one distortion and severity. Each of its replaced pixels takes the value that it would have
    in a distorted version of the image, and every pixel comes from another version.

    Args:
        p: The share of the images that yield a mutated sample in an epoch, from 0 to 1.
        distortions: The distortions to choose from: names from `gs.DISTORTIONS`, and any that `gs.extending.distortion`
            made.
        severities: The severities to choose from, each from 1 to 5. The default is all five.
        mode: "append", the default, adds the mutated samples to the epoch, as the paper does, so M images give
            M + round(p * M) samples. "replace" puts them in their originals' place, so the epoch keeps its length.
        fixed: Use the same mutated samples in every epoch, as the paper does. Their order still changes.
        class_aware: Group the images by their rarest class, the one that is in fewest images, and take the share `p` of
            each group. The shards must have classes.
        at: The size at which an image is distorted. "stored" is the stored size, and "output" is the size that the
            model sees. "working", the default, is the stored size too, unless the loader shrinks a photo of over 640
            pixels. That photo is distorted at the size at which it is shown, with a longer side of at least 640.
        tau: The chance that a pixel of a mutated sample is replaced, in all three channels.
        bandwidth: The standard deviation, in grey levels, of the Gaussian noise that is added to each channel of a
            replaced pixel. It is the bandwidth of the paper's kernel density estimate.
    """

    tau: float = 0.75
    bandwidth: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        bandwidth = options.number("bandwidth", self.bandwidth, 0, 255)
        options.settle(self, tau=options.number("tau", self.tau, 0, 1), bandwidth=bandwidth)

    def _known_distortions(self) -> Collection[str]:
        return DISTORTIONS

    def _changes(self, kind: Column, severity: Column, key: Column) -> Changes:
        return super()._changes(kind, severity, key)._replace(kde=Kde(self.tau, self.bandwidth))


@dataclass(frozen=True, kw_only=True)
class Distort(Mutator):
    """Gives a share of the images one ordinary distortion each, over the whole image.

    It takes the arguments of `GSES`, except `tau` and `bandwidth`. With the same seed it picks the same images,
    distortions and severities as `GSES`. Its `distortions` may also name those in `gs.HELD_OUT_DISTORTIONS`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(each.sample is None for each in self._changes(0, 1, 0).distortions):
            library.load()  # so that it fails here, and not within a pipeline

    def _known_distortions(self) -> Collection[str]:
        return BY_NAME


@dataclass(frozen=True)
class Corrupt(Distort):
    """Gives every image the same distortion and severity, for evaluation. Each image has its own random draws.

    It also takes `at`, as `GSES` does.

    Args:
        distortion: A name from `gs.DISTORTIONS` or `gs.HELD_OUT_DISTORTIONS`, or a distortion that
            `gs.extending.distortion` made.
        severity: The distortion's strength, from 1 to 5.
        backend: "native" runs this package's kernels. "imagecorruptions" runs that library itself, on the CPU.
    """

    distortion: Named
    severity: int
    backend: Backend = field(default="native", kw_only=True)
    p: float = field(default=1.0, init=False, repr=False)
    distortions: Sequence[Named] = field(init=False, repr=False)
    severities: Sequence[int] = field(init=False, repr=False)
    mode: Mode = field(default="replace", init=False, repr=False)
    fixed: bool = field(default=False, init=False, repr=False)
    class_aware: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        options.settle(
            self,
            distortion=_checked(BY_NAME, self.distortion),
            severity=options.whole("severity", self.severity, 1, 5),
            backend=options.choice("backend", self.backend, get_args(Backend)),
        )
        if isinstance(self.distortion, Distortion) and self.backend != "native":
            raise OptionError(f"{self.backend} has no {self.distortion.name}, so leave out backend")
        options.settle(self, distortions=[self.distortion], severities=[self.severity])
        super().__post_init__()

    @property
    def _record(self) -> Distortion:
        if isinstance(self.distortion, Distortion):
            return self.distortion
        return (BY_NAME if self.backend == "native" else THROUGH_LIBRARY)[self.distortion]

    def _changes(self, kind: Column, severity: Column, key: Column) -> Changes:
        # Otherwise an image would have one angle or field at all severities, and its luck would not average out.
        name = self._record.name
        number = list(BY_NAME).index(name) if name in BY_NAME else zlib.crc32(name.encode())
        own_key = keys.derive(key, number, self.severity)
        return Changes([self._record], kind, severity, own_key)


def corrupt(image: _Image, distortion: Named, *, severity: int = 1, seed: int, backend: Backend = "native") -> _Image:
    """Makes one distorted version of an image, as `imagecorruptions.corrupt` does.

    Args:
        image: A uint8 NumPy, CuPy or torch array of the shape (H, W, 3), (H, W, 1) or (H, W). It may have from 1 to
            32,768 pixels a side, and up to 134 megapixels.
        distortion: The distortion, as for `Corrupt`.
        severity: The distortion's strength, from 1 to 5.
        seed: A number from 0 to 2**64 - 1, which decides every random draw, on either device. Give each image its own
            seed, since one seed means one blur angle, frost texture or fog pattern.
        backend: The implementation, as for `Corrupt`.

    Returns:
        A new array of the same kind and shape, on the same device.
    """
    checked = Corrupt(distortion, severity, backend=backend)
    changes = Changes([checked._record], 0, checked.severity, keys.derive(options.seed(seed), keys.Use.VERSION))
    distorted: _Image = apply_to_arrays(functools.partial(_distort, changes), EIGHT_BITS, image)
    return distorted
