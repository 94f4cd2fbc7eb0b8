"""The operator that runs a user's pixel function."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import cloudpickle

from gses_stream import keys, options
from gses_stream.columns import Integers, where
from gses_stream.errors import OptionError
from gses_stream.kernels.launches import Launches
from gses_stream.ops.arrays import ANY_DEPTH, Depths
from gses_stream.ops.draws import Draws
from gses_stream.ops.libraries import library_of
from gses_stream.ops.operator import Operator
from gses_stream.render.calling import Function, called
from gses_stream.render.images import Images
from gses_stream.render.scenes import Scenes


def _unpickled(kind: type, fields: bytes) -> Any:
    return kind(**cloudpickle.loads(fields))


@dataclass(frozen=True)
class Apply(Operator):
    """Runs a function of yours on each image, as the earlier operators leave it. Labels stay where they are.

    Args:
        function: Called as `function(image, rng)`, perhaps by several threads at once. `image` is an HWC RGB array,
            NumPy's on the CPU and CuPy's on a GPU, and `rng` is a NumPy generator seeded for the sample. The function
            may change the image in place, and returns an array of the same shape and type.
        p: The chance that the function runs on a sample.
        both: On pairs, also run the function on the clean image, with the same draws.
    """

    depths: ClassVar[Depths] = ANY_DEPTH

    function: Function
    p: float = 1.0
    _: KW_ONLY
    both: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.function, Operator):
            raise OptionError(f"{type(self.function).__name__} is an operator, so list it without gs.Apply")
        if library := library_of(self.function):
            raise OptionError(
                f"gs.Apply takes a function(image, rng); use gs.Transform for a transform of {library.__name__}"
            )
        options.function("gs.Apply", self.function, "image", "rng")
        options.settle(self, p=options.number("p", self.p, 0, 1), both=options.flag("both", self.both))
        options.settle(self, needs="pairs" if self.both else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_with_lambdas(self)

    @property
    def suits_evaluation(self) -> bool:
        """There a sample's generator is the same at every pass."""
        return self.p in (0, 1) and not self.both

    def draw(self, draws: Draws, scenes: Scenes) -> tuple[Integers, keys.Keys, Callable[[int], str]]:
        return where(draws.chance(self.p)), draws.key(), draws.namer(scenes)

    def edit(self, scenes: Scenes, drawn: tuple[Integers, keys.Keys, Callable[[int], str]]) -> Scenes:
        chosen, key, name = drawn

        def change(launches: Launches, views: Sequence[Images], rows: Integers) -> list[Images]:
            own, count = (key[rows], lambda row: name(int(rows[row]))), len(views) if self.both else 1
            return [*(called(launches, self.function, each, *own) for each in views[:count]), *views[count:]]

        return scenes.flattened(change, chosen)


def pickled_with_lambdas(operator: Operator) -> tuple[Any, ...]:
    """For `__reduce__`. Plain pickle refuses lambdas and local functions."""
    fields = {each.name: getattr(operator, each.name) for each in dataclasses.fields(operator) if each.init}
    return _unpickled, (type(operator), cloudpickle.dumps(fields))
