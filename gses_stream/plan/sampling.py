"""How often each sample comes in a training epoch: by its dataset's repeats, and by its classes."""

import dataclasses
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gses_stream import limits, options
from gses_stream.errors import OptionError
from gses_stream.plan.epochs import Indices, Plan
from gses_stream.plan.weights import Weights
from gses_stream.store.mixture import Mixture

Floats = NDArray[np.floating]
Held = Callable[[], Iterable[tuple[Indices, Indices]]]  # labels and their samples, in runs of whole samples


def distinct_classes(held: Held) -> Iterator[tuple[Indices, Indices]]:
    """Each of a sample's classes once."""
    for labels, owners in held():
        pairs = np.sort(owners.astype(np.int64) << 32 | labels)
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        yield pairs & 0xFFFFFFFF, pairs >> 32


def rarity(distinct: Iterable[tuple[Indices, Indices]], class_count: int) -> Indices:
    """Each class's rank by the number of samples that hold it, from `distinct_classes`."""
    holders = np.zeros(class_count, np.intp)
    for labels, _ in distinct:
        holders += np.bincount(labels, minlength=class_count)
    return holders.argsort(kind="stable").argsort().astype(np.int32)


def rarest_classes(held: Held, class_count: int, sample_count: int) -> Indices:
    """For each sample, the rank of its class that fewest samples hold. Samples without objects rank last."""
    ranks, strata = rarity(distinct_classes(held), class_count), np.full(sample_count, class_count, np.int32)
    for labels, owners in held():
        np.minimum.at(strata, owners, ranks[labels])
    return strata


class Sampling(ABC):
    @abstractmethod
    def factors(self, held: Held, frequencies: Floats, repeats: Floats) -> Floats:
        """For each sample, given the share of the epoch's images that holds each class, and each sample's weight."""

    def settings(self) -> dict[str, Any]:
        name = type(self).__name__
        return {"sampling": name} | {f"{name}.{field}": value for field, value in vars(self).items()}


@dataclasses.dataclass(frozen=True)
class RepeatFactor(Sampling):
    """Repeats the images that hold rare classes, as in LVIS (Gupta, Dollár and Girshick, 2019).

    Pass it as a training loader's `sampling`. A class that appears in a share `f` of the images gets the factor `max(1,
    sqrt(threshold / f))`. Each image is repeated by the largest factor of its classes, so the epoch grows.

    Args:
        threshold: A class counts as rare if it appears in less than this share of the images.
    """

    threshold: float = 0.001

    def __post_init__(self) -> None:
        options.settle(self, threshold=options.number("threshold", self.threshold, 1e-9, 1))

    def factors(self, held: Held, frequencies: Floats, repeats: Floats) -> Floats:
        factors = np.ones(len(repeats))
        for labels, owners in held():
            np.maximum.at(factors, owners, np.sqrt(self.threshold / frequencies[labels]))
        if factors.max() == 1:
            message = "%s repeats no image, since even the rarest class is in %.3g of them; raise the threshold"
            logging.getLogger("gses_stream").warning(message, self, frequencies[frequencies > 0].min())
        return factors


@dataclasses.dataclass(frozen=True)
class ClassBalanced(Sampling):
    """Gives every class an equal share of the epoch, by showing some images more often and others less often.

    Pass it as a training loader's `sampling`. A class's share is divided among the images that hold it, and an image
    with several classes gets the sum of its parts. The epoch keeps its length.

    Args:
        power: How far to balance, from 0.01 to 1. A class with `n` images gets a share in proportion to `n ** (1 -
            power)`. So 1 gives equal shares, and 0.5 gives shares that follow the square root of `n`.
    """

    power: float = 1.0

    def __post_init__(self) -> None:
        options.settle(self, power=options.number("power", self.power, 0.01, 1))

    def factors(self, held: Held, frequencies: Floats, repeats: Floats) -> Floats:
        sums = np.zeros(len(repeats))
        for labels, owners in distinct_classes(held):
            np.add.at(sums, owners, frequencies[labels] ** -self.power)
        has_class = sums > 0
        return np.where(has_class, sums * (repeats[has_class].sum() / (sums * repeats).sum()), 1)


def _class_factors(sampling: Sampling, data: Mixture, held: Held, repeats: Floats) -> Floats:
    holders = np.zeros(len(data.classes))
    for labels, owners in distinct_classes(held):
        holders += np.bincount(labels, repeats[owners], len(holders))
    if not holders.any():
        raise OptionError(f"sampling={sampling} needs images with classes, and {data.place} has none")
    return sampling.factors(held, holders / repeats.sum(), repeats)


def weighted(plan: Plan, data: Mixture, sampling: Sampling | None, held: Held) -> Plan:
    """The plan with the sampling and with any fractions of repeats."""
    if not isinstance(sampling, Sampling | None):
        raise OptionError(f"sampling must be a gs.RepeatFactor(...) or a gs.ClassBalanced(), not {sampling!r}")
    whole, fractions = np.divmod(np.array(data.repeats, float), 1)
    if not (sampling or fractions.any()):
        return plan
    cause = "sampling=" if sampling else "a fraction of a repeat"
    if not plan.train:
        raise OptionError(f"{cause} needs train=True, since it would change a score; gs.Dataset selects samples")
    if plan.fraction != 1:
        raise OptionError(f"fraction= does not go with {cause}; take the share with gs.Dataset(...).split instead")
    # Each dataset has two kinds of sample so far: those of its whole repeats, and those of the last, partial one.
    weights, datasets = np.ravel([np.ones(len(whole)), fractions], "F"), np.arange(len(whole)).repeat(2)
    counts = np.ravel([whole * data.lengths, (fractions > 0) * data.lengths], "F").astype(np.intp)
    kinds = np.arange(len(weights), dtype=np.min_scalar_type(len(weights))).repeat(counts)
    used: Any = slice(None) if plan.subset is None else plan.subset
    if sampling:
        repeats = np.zeros(len(data))
        repeats[used] = weights[kinds[used]]
        # Single precision hides the last digits, which may differ between processors.
        factors = _class_factors(sampling, data, held, repeats).astype(np.float32)
        factors, ranks = np.unique(factors, return_inverse=True)
        weights, datasets = np.outer(weights, factors).ravel(), datasets.repeat(len(factors))
        kinds = (kinds.astype(np.intp) * len(factors) + ranks).astype(np.min_scalar_type(len(weights)))
    settled = Weights(kinds[used], weights, datasets)
    if settled.total > limits.MAX_SAMPLES:
        raise OptionError(f"{cause} gives an epoch {settled.total:,} samples, and the limit is {limits.MAX_SAMPLES:,}")
    return dataclasses.replace(plan, weights=settled)
