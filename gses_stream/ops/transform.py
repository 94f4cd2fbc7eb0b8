"""The operator that runs a transform of Albumentations or torchvision."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gses_stream import keys, options
from gses_stream.columns import Integers
from gses_stream.errors import OptionError
from gses_stream.kernels.launches import Column, Launches
from gses_stream.ops.arrays import ANY_DEPTH, Depths, Empty, apply_to_arrays, check_images, on_host
from gses_stream.ops.draws import Draws, Surroundings
from gses_stream.ops.functions import pickled_with_lambdas
from gses_stream.ops.libraries import Given, Returned, library_of
from gses_stream.ops.operator import Operator, refuse_own_steps
from gses_stream.ops.workers import Lease, Workers
from gses_stream.render.images import Images
from gses_stream.render.scenes import Scenes


def on_device(launches: Launches, results: Sequence[Returned], view: int, chains: Integers) -> Images:
    """The results must last until the launches have run."""
    arrays, put = (
        [each.images[view] for each in results],
        launches.upload if launches.device.is_gpu else launches.existing,
    )
    are_planes, shapes = (
        np.array([each.are_planes[view] for each in results]),
        np.array([each.shape for each in arrays]),
    )
    height, width = np.where(are_planes, shapes.T[1:], shapes.T[:2])
    images = Images.packed(np.array([*map(put, arrays)]), height, width, chains, arrays[0].dtype.type)
    if not len(rows := are_planes.nonzero()[0]):
        return images
    packed = Images.temporary(launches, height[rows], width[rows], chains[rows], images.levels)
    packed.gather(launches, images.address[rows], (packed.width, 1, packed.height * packed.width))
    launches.weigh(packed.chain, packed.height * packed.width)
    return images.replaced(rows, packed)


class Run(NamedTuple):
    """A transform, and its draws for some scenes."""

    workers: Workers
    key: keys.Keys
    name: Callable[[int], str]

    def results(self, given: Sequence[tuple[Any, ...]], processes: int, *lease: Lease) -> list[Returned]:
        """From each scene's fields of `Given`."""
        arguments = [Given(seed, *each) for seed, each in zip(self.key.tolist(), given, strict=True)]
        for row, result in enumerate(results := self.workers.map(arguments, processes, *lease)):
            if isinstance(result, Exception):
                result.add_note(f"gs.Transform raised this on {self.name(row)}")
                raise result
        return results


@dataclass(frozen=True)
class Transform(Operator):
    """Runs a transform of Albumentations or torchvision in worker processes. Labels move with the image.

    Args:
        transform: A transform of Albumentations or `torchvision.transforms.v2`, or a `Compose` of several. It gets the
            image as the earlier operators leave it. It may change the image's size, but not its type.
    """

    depths: ClassVar[Depths] = ANY_DEPTH

    transform: Any = field(compare=False)
    _description: str = field(init=False, repr=False)
    workers: Workers = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not (library := library_of(self.transform)):
            raise OptionError(
                f"gs.Transform takes a transform of Albumentations or torchvision.transforms.v2, "
                f"not {self.transform!r}. Join several with their Compose, and use gs.Apply for a function(image, rng)"
            )
        try:
            workers = Workers(library(self.transform), library.modules)
        except (pickle.PicklingError, TypeError) as error:
            raise OptionError(f"gs.Transform sends its transform to other processes, and could not: {error}") from error
        options.settle(self, workers=workers, _description=library.described(self.transform))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_with_lambdas(self)

    @property
    def mirrors(self) -> bool:
        return True

    def draw(self, draws: Draws, scenes: Scenes) -> tuple[Surroundings, Run]:
        return draws.surroundings, Run(self.workers, draws.key(), draws.namer(scenes))

    def edit(self, scenes: Scenes, drawn: tuple[Surroundings, Run]) -> Scenes:
        surroundings, run = drawn
        return surroundings.transformed(scenes, run)

    def _called(self, seed: int, *images: Any) -> Any:
        self._check_acts_at_first()
        refuse_own_steps(self)
        pixels, draws = (
            on_host(images[0]),
            Draws(np.array([options.seed(seed)], np.uint64), np.arange(1), Surroundings(1, 1)),
        )
        check_images([pixels], self.depths)
        rgb = np.ascontiguousarray(np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3)))
        results = Run(self.workers, draws.key(), draws.surroundings.name).results([([rgb],)], 1)

        def change(launches: Launches, empty: Empty, _: Images) -> None:
            own = on_device(launches, results, 0, np.arange(1))
            row: list[Column] = np.array(own[:-1]).ravel().tolist()
            Images._make([*row, own.levels]).copy(launches, empty(*results[0].size))

        return apply_to_arrays(change, self.depths, images[0])
