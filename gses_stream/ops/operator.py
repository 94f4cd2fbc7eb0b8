"""What every operator is, and how a list of them runs over a batch."""

import functools
import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np

from gses_stream import options
from gses_stream.columns import Integers, where
from gses_stream.errors import OptionError
from gses_stream.kernels.launches import Column, Launches
from gses_stream.ops.advice import listed, no_operator
from gses_stream.ops.arrays import EIGHT_BITS, Change, Depths, Empty, Recurring, apply_to_arrays
from gses_stream.ops.draws import Draws, Surroundings
from gses_stream.render.flattening import PLANES, Painter, SourceImages, is_flattened, paint
from gses_stream.render.images import Images, image_bytes
from gses_stream.render.regions import Canvases
from gses_stream.render.scenes import Scenes, check_canvases

EARLIER = "earlier"  # in a field's metadata: how releases without the field behaved, if not as its default does
NONE_MEANS = "none means"  # in a field's metadata: the value that None stands for, and that a state records
EPOCH_FIELDS = {"from_epoch": 0, "until_epoch": None}  # with their defaults
_Image = TypeVar("_Image")


class _Epoch:
    """A field that checks itself, since a subclass's `__post_init__` need not call its parent's."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._default = name, EPOCH_FIELDS[name]

    def __get__(self, operator: "Operator | None", owner: type) -> int | None:
        return self._default if operator is None else vars(operator).get(self._name, self._default)

    def __set__(self, operator: "Operator", epoch: object) -> None:
        if epoch is not self._default:
            vars(operator)[self._name] = options.whole(self._name, epoch, operator.from_epoch)


@dataclass(frozen=True, kw_only=True)
class Operator:
    """The base of everything that a loader's `augment` lists. Every operator takes the two arguments below.

    Operators are frozen, and most take keywords only. In their arguments, a size is one number or (height, width), and
    a range is one number or (least, most). A `fill` is a grey level from 0 to 255, or (R, G, B). The canvas is a
    sample's image as the earlier operators leave it.

    To write an operator, derive a frozen dataclass from this class, and define `draw` and `edit`.

    Args:
        from_epoch: The first epoch in which the operator acts, counted from 0.
        until_epoch: The first epoch in which the operator no longer acts. None never stops it.
    """

    from_epoch: int = _Epoch()  # type: ignore[assignment]
    until_epoch: int | None = _Epoch()  # type: ignore[assignment]

    # What it has no meaning without: a detection loader's "objects", a classification loader's "classes", either of
    # those "labels", or a restoration loader's "pairs". A step of its "degrade" has no place in `augment`.
    needs: ClassVar[Literal["objects", "classes", "labels", "pairs", "degrade"] | None] = None
    in_order: ClassVar[bool] = True  # False if it acts the same wherever it stands, and so edits no scene
    repeatable: ClassVar[bool] = True  # in one list
    images: ClassVar[int] = 1  # how many samples it brings together
    depths: ClassVar[Depths] = EIGHT_BITS  # of the images that it can be called on

    def __new__(cls, *values: Any, **_: Any) -> Self:
        if values and (own := inspect.getfullargspec(cls.__init__)).args == ["self"] and not own.varargs:
            raise OptionError(f"{cls.__name__} takes only keywords: write {cls._with_keywords(values)}")
        return super().__new__(cls)

    @classmethod
    def _with_keywords(cls, values: Sequence[Any]) -> str:
        """What a call with these values may have meant."""
        names = [each.name for each in fields(cls) if each.init and each.name not in EPOCH_FIELDS]
        meant = (
            f"{names[0]}={values[0]!r}"
            if len(names) == len(values) == 1
            else ", ".join(f"{name}=..." for name in names)
        )
        return f"{cls.__name__}({meant})"

    def draw(self, draws: Draws, scenes: Scenes) -> Any:
        """Draws the random parameters for a whole batch. An operator that has none can leave this method out.

        Args:
            draws: The source of random values.
            scenes: The batch as the earlier operators leave it, with a scene for each sample.

        Returns:
            Whatever `edit` needs, usually arrays with a value for each scene.
        """

    def edit(self, scenes: Scenes, drawn: Any) -> Scenes:
        """Applies the operator to a whole batch. It describes the change, and the loader paints the pixels later.

        Args:
            scenes: The batch as the earlier operators leave it.
            drawn: What `draw` returned.

        Returns:
            The changed scenes. Their labels follow by themselves.
        """
        return scenes

    def acts_in(self, epoch: int) -> bool:
        """Whether `epoch` is at or after `from_epoch`, and before `until_epoch`."""
        return self.from_epoch <= epoch and (self.until_epoch is None or epoch < self.until_epoch)

    def _run(self, draws: Draws, scenes: Scenes) -> Scenes:
        return self.edit(scenes, self.draw(draws, scenes)) if self.acts_in(draws.surroundings.epoch) else scenes

    @property
    def mirrors(self) -> bool:
        """Whether the operator may turn left into right."""
        return False

    @property
    def suits_evaluation(self) -> bool:
        """Whether a loader with `train=False` takes the operator: it leaves nothing to chance and reads no target.

        This is False for a subclass that has a `draw`, unless the subclass sets it to True.
        """
        return type(self).draw is Operator.draw and self.needs != "pairs"

    def parts(self) -> Iterator["Operator"]:
        """Yields the operator itself, and any operators within it."""
        yield self

    def __call__(self, image: _Image, *, seed: int) -> _Image:
        """Applies the operator to one image, outside a loader. The call counts as epoch 0.

        Args:
            image: A uint8 NumPy, CuPy or torch array of the shape (H, W, 3), (H, W, 1) or (H, W). It may have up to
                32,768 pixels a side and 134 megapixels. Flips, quarter turns, patches, `RandomErasing`, `Apply` and
                `Transform` also take uint16.
            seed: Decides every random draw. It is a number from 0 to 2**64 - 1.

        Returns:
            A new array of the same kind, on the same device.
        """
        return self._called(seed, image)

    def _called(self, seed: int, *images: _Image) -> _Image:
        self._check_acts_at_first()
        if type(self).__module__.startswith("gses_stream."):
            change = self._change(options.seed(seed))
        else:
            if type(self).change_images is not Operator.change_images:
                refuse_own_steps(self)
            change = Operator._change(self, options.seed(seed))
        changed: _Image = apply_to_arrays(change, self.depths, *images)
        return changed

    def _check_acts_at_first(self) -> None:
        if not self.acts_in(0):
            raise OptionError(f"a call counts as the epoch 0, in which this {type(self).__name__} does not act")

    def _change(self, key: int) -> Change | Recurring:
        """`change_images` for one image, or a quicker way to its result. A user's subclass may differ from that."""
        return functools.partial(self.change_images, key)

    def change_images(self, key: Column, launches: Launches, empty: Empty, image: Images, /, *_: Images) -> None:
        """What a call does. An operator that is a single launch on HWC images may spare itself the scenes."""
        if not self.in_order:
            raise OptionError(f"{type(self).__name__} changes no image, so it works only in a loader's augment")
        own = Images._make(
            [*np.array([image.address, image.height, image.width, image.stride, 0])[:, None], image.levels]
        )
        draws = Draws(np.array([key], np.uint64), own.chain, Surroundings(image.height, image.width))
        scenes = compose([self], Scenes.of(own.height, own.width), draws)
        check_canvases(scenes.height, scenes.width)
        height, width = int(scenes.height[0]), int(scenes.width[0])
        planes = launches.temporary(image_bytes(height, width, image.levels))
        out = Canvases(np.array([planes]), scenes.height, scenes.width, image.levels)
        if is_flattened(scenes):
            Painter(launches, [SourceImages(own)], own.chain).paint(scenes, [out], PLANES)
        else:
            shown = own.take(np.zeros(np.count_nonzero(scenes.pieces.is_shown), np.int64))
            paint(launches, scenes, [SourceImages(shown)], [out], PLANES)
        empty(height, width).gather(launches, planes, (width, 1, height * width))


def compose(operators: Iterable[Operator], scenes: Scenes, draws: Draws) -> Scenes:
    ordered = [each for each in operators if each.in_order]
    for place, operator in enumerate(ordered):
        own = Draws(draws.sample_keys, draws.leaders, draws.surroundings, ordered[:place], outer=draws.outer)
        scenes = operator._run(own, scenes)
    return scenes


def turning_points(operators: Iterable[Operator]) -> list[int]:
    """The epoch 0, and those in which some operator starts or stops."""
    parts = [part for each in operators for part in each.parts()]
    return sorted({0, *(part.from_epoch for part in parts), *(part.until_epoch or 0 for part in parts)})


def _overridden(operator: Operator, *methods: str) -> str | None:
    """The first of these that a user's class defines."""
    return next((name for name in methods if not getattr(operator, name).__module__.startswith("gses_stream.")), None)


def refuse_own_steps(operator: Operator) -> None:
    """For a call that does without scenes."""
    if own := _overridden(operator, "draw", "edit"):
        raise OptionError(f"{type(operator).__name__} has its own {own}, which only a loader runs, not a call")


def refuse_unused_methods(operator: Operator) -> None:
    """For one that is to run on scenes."""
    name = type(operator).__name__
    if unused := _overridden(operator, "__call__", *(() if operator.in_order else ("draw", "edit"))):
        raise OptionError(
            f"{name} has its own {unused}, which a loader would never run. An operator changes a whole batch's scenes: "
            "derive it from gs.Operator, with draw and edit"
        )
    if operator.in_order and type(operator).edit is Operator.edit and type(operator) is not Operator:
        raise OptionError(f"{name} has no edit method, so it would change nothing")


def refuse_others(items: Iterable[object], name: str) -> None:
    for place, item in enumerate(items):
        if not isinstance(item, Operator):
            raise no_operator(name, place, item)


def refuse_repeats(operators: Iterable[Operator], name: str) -> None:
    single = [type(each) for each in operators if not each.repeatable]
    if len(set(single)) < len(single):
        raise OptionError(f"{name} lists two operators of the same kind: {max(single, key=single.count).__name__}")


@dataclass(frozen=True, kw_only=True)
class OneOf(Operator):
    """Applies one of several lists of operators, which it draws for each sample.

    Args:
        choices: The lists. A list may be empty, and a single operator stands for a list of one. They may hold `Mosaic`,
            `MixUp` and `CutMix`, but not `GSES`, `Distort`, `Corrupt`, `BoxFilter` or `AspectGroups`.
        weights: The relative chance of each list. None makes them equally likely.
    """

    choices: Sequence[Sequence[Operator]]
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        choices = tuple(map(listed, self.choices)) if isinstance(self.choices, Sequence) else ()
        for number, choice in enumerate(choices):
            refuse_others(choice, f"choices[{number}]")
        operators = [each for choice in choices for each in choice]
        if not choices or not all(each.in_order for each in operators):
            raise OptionError(f"choices must be lists of mixing, geometric and colour operators, not {self.choices!r}")
        for each in operators:
            refuse_unused_methods(each)
        for choice in choices:
            refuse_repeats(choice, "a choice")
        options.settle(self, choices=choices, images=max(math.prod(part.images for part in each) for each in choices))
        if self.weights is not None:
            weights = [
                options.number("a weight", w, 0, 1e9) for w in options.several("weights", self.weights, len(choices))
            ]
            if not any(weights):
                raise OptionError("at least one of the weights must be above 0")
            options.settle(self, weights=tuple(weights))

    @property
    def suits_evaluation(self) -> bool:
        return len(self.choices) == 1 and all(each.suits_evaluation for each in self.choices[0])

    def parts(self) -> Iterator[Operator]:
        yield self
        yield from (part for choice in self.choices for each in choice for part in each.parts())

    def chosen(self, draws: Draws) -> Integers:
        if self.weights is None:
            return draws.whole(0, len(self.choices) - 1)
        ends = np.cumsum(self.weights)
        return np.asarray(ends[:-1].searchsorted(draws.uniform(0, ends[-1]), "right"))

    def draw(self, draws: Draws, scenes: Scenes) -> tuple[Integers, Draws]:
        chosen, before = self.chosen(draws), [*draws.outer, *draws.earlier]
        return chosen, Draws(draws.key(), draws.leaders, draws.surroundings, outer=before)

    def edit(self, scenes: Scenes, drawn: tuple[Integers, Draws]) -> Scenes:
        chosen, draws = drawn
        groups = [(choice, rows) for at, choice in enumerate(self.choices) if len(rows := where(chosen == at))]
        parts = [(compose(choice, scenes.take(rows), draws.take(rows)), rows) for choice, rows in groups]
        return Scenes.gathered(len(chosen), parts)
