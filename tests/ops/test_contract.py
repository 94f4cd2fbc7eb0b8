"""What holds for every operator. A new one is found in the source, and needs no entry here."""

import ast
import contextlib
import dataclasses
import functools
import importlib
import inspect
import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from applying import KINDS, Data
from pairs import noise
from torchvision.transforms import v2

import gses_stream as gs
from gses_stream.degradations.adapters import Adapter
from gses_stream.frames import Window
from gses_stream.ops.distorting import Mutator


def reversed_channels(image, rng):
    return 255 - image[..., ::-1]


# By field, for whichever operator has it: what has no default, and what makes a change show on a small image.
VALUES = {
    "p": 1.0,
    "function": reversed_channels,
    "transform": v2.Compose([v2.RandomRotation(90), v2.RandomInvert(1)]),
    "size": 16,
    "sides": (8, 14),
    "exact": (10, 14),
    "sizes": [(10, 14)],
    "side": 0.5,
    "degrees": 40,
    "min_side": 3,
    "length": 2,
    "mode": "replace",
    "distortion": "snow",
    "severity": 2,
    "choices": [[gs.Flip(p=1), gs.Resize(longer=17)], [gs.QuarterTurn(p=1), gs.Cutout(p=1)]],
}
OTHER_VALUES = [
    0.25,
    3,
    4,
    [0.5],
    [7],
    False,
    True,
    [[gs.Flip()]],
    "fog",
    "timm",
    "bicubic",
    "stored",
    "append",
    "ellipse",
    "onto_clean",
    "imagecorruptions",
    lambda image, rng: image,
    v2.Identity(),
]
HOMES = {None: KINDS, "objects": KINDS[:1], "classes": KINDS[1:2], "labels": KINDS[:2], "pairs": KINDS[2:]}
LOADERS = {"detection": "DetectionLoader", "classification": "ClassificationLoader", "pairs": "RestorationLoader"}


@functools.cache
def concrete_operators():
    """Parsed first, since importing every module would load the trainers' libraries."""
    root, classes = Path(gs.__file__).parent, []
    for path in sorted(root.rglob("*.py")):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                classes.append((module, node.name, {ast.unparse(base).split(".")[-1] for base in node.bases}))
    found = {}
    while more := {
        name: module for module, name, bases in classes if name not in found and bases & {*found, "Operator"}
    }:
        found |= more
    kinds = [getattr(importlib.import_module(module), name) for name, module in found.items()]
    return [kind for kind in kinds if not inspect.isabstract(kind)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trim(gs.Operator):
    """A user's own operator."""

    most: int = 5

    def draw(self, draws, scenes):
        return np.minimum(draws.whole(1, self.most), scenes.height - 1)

    def edit(self, scenes, drawn):
        return scenes.cropped(Window(drawn, 0, scenes.height - drawn, scenes.width))


def made(kind, **others):
    names = [field.name for field in dataclasses.fields(kind) if field.init]
    return kind(**{name: value for name, value in (VALUES | others).items() if name in names})


def changes_pixels(operator):
    return operator.in_order or isinstance(operator, Mutator)


def called(operator, image, seed, convert=lambda image: image):
    images = [image, 255 - image] if operator.needs == "pairs" else [image]
    return operator(*map(convert, images), seed=seed)


def ids(value):
    return getattr(value, "__name__", None)


# The steps of `degrade` have their own contract, in tests/degradations.
STEPS = [kind for kind in concrete_operators() if kind.needs == "degrade" and not issubclass(kind, Adapter)]
OWN = [kind for kind in concrete_operators() if kind.needs != "degrade"]
ALL = [*OWN, Trim]
every_operator = pytest.mark.parametrize("kind", ALL, ids=ids)
every_callable = pytest.mark.parametrize("kind", [kind for kind in ALL if changes_pixels(made(kind))], ids=ids)
at_home = pytest.mark.parametrize(
    ("kind", "home"), [(kind, home) for kind in ALL for home in HOMES[kind.needs]], ids=ids
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return {kind: Data(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.fixture(scope="module")
def seeds(data):
    return {kind: each.seeds() for kind, each in data.items()}


def test_the_operators_are_those_that_are_exported():
    exported = [getattr(gs, name) for name in gs.__all__]
    kinds = {each for each in exported if inspect.isclass(each) and issubclass(each, gs.Operator)}
    assert kinds == {gs.Operator, *OWN, *STEPS}


@every_operator
def test_it_is_a_frozen_value(kind):
    operator = made(kind)
    for twin in (pickle.loads(pickle.dumps(operator)), dataclasses.replace(operator), made(kind)):
        assert twin == operator and hash(twin) == hash(operator)
    for field in dataclasses.fields(operator):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(operator, field.name, 0)


@every_callable
def test_a_call_gives_a_changed_copy(kind, device):
    operator, image = made(kind), noise(20, 30)
    arrays = [image.copy(), 255 - image][: 2 if kind.needs == "pairs" else 1]
    tensors = [torch.tensor(each, device=device) for each in arrays]
    expected, result = pickle.loads(pickle.dumps(operator))(*arrays, seed=7), operator(*tensors, seed=7)
    assert (result.dtype, result.device, result.shape[2]) == (torch.uint8, tensors[0].device, 3)
    assert isinstance(expected, np.ndarray) and not any(np.shares_memory(expected, each) for each in arrays)
    np.testing.assert_allclose(result.cpu().numpy().astype(int), expected, atol=0 if device == "cpu" else 1, rtol=0)
    for array, tensor, original in zip(arrays, tensors, (image, 255 - image), strict=False):
        assert np.array_equal(array, original) and np.array_equal(tensor.cpu(), original)
    needs_other_labels = kind.needs == "objects" and kind.images == 1
    is_self_blend = issubclass(kind, gs.MixUp)  # a lone image's only partner is itself
    assert np.array_equal(expected, image) == (needs_other_labels or is_self_blend)


@every_callable
def test_layout_and_greyness_change_nothing(kind):
    operator, image = made(kind), noise(20, 30)
    expected = called(operator, image, 1)
    for convert in (
        np.asfortranarray,
        lambda each: each[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
        lambda each: each.repeat(2, axis=0).repeat(3, axis=1)[::2, ::3],
        lambda each: torch.from_numpy(each.transpose(2, 0, 1).copy()).permute(1, 2, 0),
    ):
        np.testing.assert_array_equal(called(operator, image, 1, convert), expected)
    green = called(operator, image[..., :1].repeat(3, axis=2), 1)[..., 1]
    np.testing.assert_array_equal(called(operator, image[..., 0], 1), green, strict=True)
    np.testing.assert_array_equal(called(operator, image[..., :1], 1), green[..., None], strict=True)


@every_callable
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (7, 1)])
def test_the_smallest_images_are_taken(kind, shape):
    results = [called(made(kind), noise(*shape), seed) for seed in (0, 0, 2**64 - 1)]
    assert all(each.size for each in results) and np.array_equal(*results[:2])


@pytest.mark.parametrize("kind", [kind for kind in ALL if not changes_pixels(made(kind))], ids=ids)
def test_one_that_changes_no_pixel_cannot_be_called(kind):
    with pytest.raises(gs.OptionError, match=f"{kind.__name__} changes no image"):
        made(kind)(noise(4, 4), seed=0)


@at_home
def test_it_works_in_each_loader_as_in_a_call(data, seeds, kind, home):
    operator, data = made(kind), data[home]
    samples = data.run([operator])
    assert samples.keys() == data.images.keys()
    if operator.in_order and kind.needs != "objects" and kind.images == 1:
        for name, (_, image, _) in samples.items():
            images = [data.images[name], data.cleans[name]][: 2 if kind.needs == "pairs" else 1]
            np.testing.assert_array_equal(image, operator(*images, seed=seeds[home][name]))
    changed = [not np.array_equal(image, data.images[name]) for name, (_, image, _) in samples.items()]
    assert any(changed) == changes_pixels(operator)


@at_home
def test_it_acts_only_in_its_epochs(data, kind, home):
    def pixels(operator, epoch):
        with data[home].loader([operator]) as loader:
            loader.set_epoch(epoch)
            return [(loader.last_samples, batch[0][0].tolist()) for batch in itertools.islice(loader, 3)]

    timed, never = made(kind, from_epoch=1, until_epoch=2), made(kind, until_epoch=0)
    assert pixels(timed, 1) == pixels(made(kind), 1)
    assert pixels(timed, 0) == pixels(never, 0) and pixels(timed, 2) == pixels(never, 2)
    assert kind is gs.BoxFilter or pixels(timed, 1) != pixels(never, 1)


@at_home
def test_a_sample_does_not_depend_on_its_batch(data, kind, home):
    def fingerprints(**options):
        samples = data[home].run(augment, **options).items()
        return {
            name: (record, image.shape, image.tobytes(), target.tolist()) for name, (record, image, target) in samples
        }

    augment = [made(kind, p=0.6), *([] if home == "detection" else [gs.Resize(exact=(18, 23))])]
    parts = [fingerprints(batch_size=2, rank=rank, world_size=2, num_threads=1 + rank) for rank in range(2)]
    assert parts[0] | parts[1] == fingerprints(batch_size=7)


@pytest.mark.parametrize(
    ("kind", "place"), [(kind, place) for kind in ALL for place in KINDS if place not in HOMES[kind.needs]], ids=ids
)
def test_it_is_refused_where_it_has_no_meaning(data, kind, place):
    operator, home = made(kind), " and gs.".join(LOADERS[each] for each in HOMES[kind.needs])
    nested = [gs.OneOf(choices=[[], [operator]])] if kind.in_order and kind.images == 1 else []
    for each in (operator, *nested):
        with pytest.raises(gs.OptionError, match=f"{kind.__name__} works only in gs.{home}"):
            data[place].loader([each])


STEADY = [
    *(kind(p=p) for kind in (gs.Flip, gs.VerticalFlip) for p in (0, 1)),
    *(gs.QuarterTurn(p=0), gs.Resize(shorter=12, longer=15), gs.ScaleJitter(size=16, scale=0.8)),
    *(gs.Affine(size=16, scale=0.7, translate=0), gs.OneOf(choices=[[gs.Flip(p=1), gs.Resize(longer=9)]])),
]
UNSTEADY = [
    *(gs.Flip(), gs.VerticalFlip(), gs.Resize(shorter=(12, 15)), gs.OneOf(choices=[[gs.Flip()]])),
    *(gs.Affine(**{"scale": 1, "translate": 0, name: 0.9}) for name in ("degrees", "shear", "translate")),
    *(gs.OneOf(choices=[[], [gs.Flip(p=1)]]), gs.CopyBlend(p=1, side=1, beta=1)),
]


@pytest.mark.parametrize("operator", [*map(made, ALL), *STEADY, *UNSTEADY], ids=lambda each: type(each).__name__)
def test_evaluation_takes_it_only_if_it_neither_draws_nor_reads_the_target(data, operator):
    def pixels(**options):
        return {name: (image.shape, image.tobytes()) for name, (_, image, _) in data.run([operator], **options).items()}

    data = data[HOMES[operator.needs][0]]
    is_steady = operator.needs != "pairs" and pixels(seed=1) == pixels(seed=2)
    if isinstance(operator, Mutator) or (is_steady and not isinstance(operator, gs.AspectGroups)):
        assert pixels(train=False) == (pixels(train=False) if isinstance(operator, Mutator) else pixels())
    else:
        with pytest.raises(gs.OptionError, match=r"train=False takes only .* is for training"):
            data.loader([operator], train=False)


def test_a_users_fixed_step_can_say_that_it_suits_evaluation(data):
    class Halve(gs.Operator):
        suits_evaluation = True

        def draw(self, draws, scenes):
            return scenes.width // 2

        def edit(self, scenes, widths):
            return scenes.resized(scenes.height, widths)

    for name, (_, image, _) in data["detection"].run([Halve()], train=False).items():
        assert image.shape[1] == data["detection"].images[name].shape[1] // 2


def derived(kind, method):
    def own(self, *arguments, **options):
        raise AssertionError("it is refused before it runs")

    return type("Mine", (kind,), {method: own})


@every_operator
@pytest.mark.parametrize("method", ["__call__", "draw", "edit"])
def test_a_subclasss_method_runs_or_is_refused(data, kind, method):
    operator, data = made(derived(kind, method)), data[HOMES[kind.needs][0]]
    uses = [lambda: data.run([operator]), lambda: called(operator, noise(8, 8), 0)]
    for use in uses[:1] if method == "__call__" else uses:
        with pytest.raises((gs.OptionError, AssertionError), match=r"Mine (has its own|changes no)|refused before"):
            use()


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        (lambda: [derived(gs.Operator, "forward")()], "Mine has no edit method"),
        (lambda: [gs.OneOf(choices=[derived(gs.Flip, "__call__")()])], "Mine has its own __call__"),
        (lambda: [type("Mine", (gs.Operator,), {"in_order": False})()], "would never run it"),
        (lambda: [gs.BoxFilter(), derived(gs.BoxFilter, "other")()], "only one BoxFilter"),
        (lambda: {gs.Flip(), gs.HSVJitter()}, "not be a set"),
        (lambda: {gs.Flip(): 0.2}, "not be a dict"),
    ],
)
def test_what_a_loader_would_ignore_is_refused(data, augment, message):
    with pytest.raises(gs.OptionError, match=message):
        data["detection"].loader(augment())


@pytest.mark.parametrize(
    "options", [{"p": 0.2}, {"p": 0.5}, {"mode": "append"}, {"fixed": True}, {"class_aware": True}]
)
@pytest.mark.parametrize("kind", [gs.GSES, gs.Distort])
def test_a_call_refuses_the_options_that_choose_among_images(kind, options):
    with pytest.raises(gs.OptionError, match="always distorts"):
        kind(**options)(noise(8, 8), seed=0)


def test_the_defaults_of_mode_and_at_are_plain_values():
    operator, image = gs.Distort(p=1), noise(8, 8)
    again = gs.Distort(**yaml.safe_load(yaml.safe_dump(dataclasses.asdict(operator))))
    np.testing.assert_equal(again(image, seed=0), operator(image, seed=0))


def with_another(operator, name):
    for value in OTHER_VALUES:
        for more in ({}, {"exact": None}):  # it excludes Resize's other sizes
            with contextlib.suppress(gs.OptionError, TypeError):
                if (other := dataclasses.replace(operator, **more | {name: value})) != operator:
                    return other
    raise AssertionError(f"add a value for {name} to OTHER_VALUES")


@every_operator
def test_a_state_holds_every_field(data, kind):
    operator, data = made(kind), data["pairs" if kind is gs.Apply else HOMES[kind.needs][0]]  # for its `both`
    loader, resumed = data.loader([operator]), data.loader([made(kind)])
    loader.seek(2, 3)
    resumed.load_state_dict(state := json.loads(json.dumps(loader.state_dict())))
    assert resumed.state_dict() == state and resumed.epoch == 2
    for name in [field.name for field in dataclasses.fields(kind) if field.init]:
        with pytest.raises(gs.OptionError, match=rf"{kind.__name__}\.{name} was"):
            data.loader([with_another(operator, name)]).load_state_dict(state)
    with pytest.raises(gs.OptionError, match=kind.__name__):
        data.loader([]).load_state_dict(state)


@pytest.mark.parametrize("home", KINDS)
def test_a_users_operator_moves_pixels_and_labels(data, home):
    cuts = set()
    for name, (_, image, target) in data[home].run([Trim(most=3)]).items():
        cuts.add(cut := len(data[home].images[name]) - len(image))
        np.testing.assert_array_equal(image, data[home].images[name][cut:])
        expected = {
            "detection": [[2, 3 - cut, 14, 12 - cut], [9, 8 - cut, 10.5, 16 - cut]],
            "classification": 0,
            "pairs": data[home].cleans[name][cut:],
        }
        np.testing.assert_array_equal(target, expected[home])
    assert {1, 2, 3} >= cuts and len(cuts) > 1


@pytest.mark.parametrize("height", [0, -3])
def test_a_users_operator_cannot_leave_an_empty_canvas(data, height):
    class Erase(gs.Operator):
        def edit(self, scenes, drawn):
            return scenes.cropped(Window(0, 0, np.where(scenes.height == 20, height, 5), 9))

    with pytest.raises(gs.OptionError, match=f"sides of at least 1, not .*{height}"):
        Erase()(noise(20, 30), seed=0)
    for each in data.values():
        with pytest.raises(gs.OptionError, match=f"sides of at least 1, not .*{height}"):
            each.run([Erase()])
