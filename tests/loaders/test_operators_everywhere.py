"""Operators run in their list's order in every loader, and on pairs with one draw for both images."""

from dataclasses import dataclass

import numpy as np
import pytest
from applying import KINDS, Data, enlarged, ramps, speckled
from hypothesis import given, settings
from hypothesis import strategies as st
from pairs import negative, noise, shrunk
from scipy import ndimage

import gses_stream as gs
from gses_stream.ops.operator import compose

TURNS = [gs.Flip(), gs.VerticalFlip(), gs.QuarterTurn()]
CROPS = [
    gs.RandomCrop(sides=(9, 20)),
    gs.FixedCrop(size=(21, 25), fill=(9, 8, 7)),
    gs.PadCrop(padding=3, fill=40),
    gs.ZoomOut(scale=(1, 1.5), p=0.7, fill=40),
]
# The contrast is left out: its mean is that of what the later crops leave.
COLOURS = [gs.HSVJitter(hue=0.3), gs.PhotometricDistort(contrast=1)]
CUTOUT = gs.Cutout(p=0.8, patches=2, shape="rectangle", side=(0.2, 0.6))
EITHER = gs.OneOf(choices=[[], [gs.PadCrop(fill=3), gs.Flip()], [gs.QuarterTurn(), gs.RandomCrop(sides=12)]])
RESIZES = [gs.Resize(exact=(25, 19)), gs.Resize(shorter=(14, 40)), gs.ScaleJitter(size=30, scale=(0.7, 1.5))]
WARPS = [gs.Affine(scale=(0.8, 1.4), fill=0), gs.Affine(size=(30, 26), degrees=180, scale=1.2, shear=10, fill=0)]
SEEDS = st.integers(0, 2**32)
DEPTHS = [(1, np.uint8), (2, np.uint8), (3, np.uint16), (4, np.uint8), (1, np.uint16), (4, np.uint16)]
every_depth = pytest.mark.parametrize(("scale", "dtype"), DEPTHS)
every_loader = pytest.mark.parametrize("kind", KINDS)


def lists_of(*operators):
    return st.lists(st.sampled_from(operators), min_size=1, max_size=5, unique=True)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    made = {}

    def get(*arguments):
        if arguments not in made:
            made[arguments] = Data(tmp_path_factory.mktemp("data"), *arguments)
        return made[arguments]

    return get


@dataclass(frozen=True)
class Placed(gs.Operator):
    """Draws as `operator` does at this place in a list."""

    operator: gs.Operator
    place: int

    def draw(self, draws, scenes):
        return draws

    def edit(self, scenes, drawn):
        return compose([*[gs.Operator()] * self.place, self.operator], scenes, drawn)


def in_turn(operators, image, seed):
    for place, operator in enumerate(operators):
        image = Placed(operator, place)(image, seed=seed)
    return image


@every_loader
@settings(max_examples=20)
@given(lists_of(*TURNS, *CROPS, *COLOURS, CUTOUT, EITHER), SEEDS)
def test_a_list_gives_what_its_operators_do_in_turn(data, kind, operators, seed):
    data = data(kind)
    seeds = data.seeds(seed=seed)
    for name, (_, image, target) in data.run(operators, seed=seed).items():
        np.testing.assert_array_equal(image, in_turn(operators, data.images[name], seeds[name]))
        if kind == "pairs":
            shared = [gs.Operator() if each is CUTOUT else each for each in operators]
            np.testing.assert_array_equal(target, in_turn(shared, data.cleans[name], seeds[name]))


@every_loader
def test_the_order_matters(data, kind):
    def colours(*operators):
        images = [image.reshape(-1, 3) for _, image, _ in data(kind).run(operators).values()]
        return set(map(tuple, np.concatenate(images).tolist()))

    dim = gs.PhotometricDistort(brightness=0.5, contrast=1, saturation=1, hue=0, p=1)
    for painter in (gs.Cutout(p=1, side=1, fill=200), gs.PadCrop(fill=200), gs.Affine(degrees=45, fill=200)):
        assert (200, 200, 200) in colours(dim, painter)
        assert (100, 100, 100) in (dimmed := colours(painter, dim)) and (200, 200, 200) not in dimmed


def test_operators_follow_the_resized_crop(data):
    operators, data = [gs.PadCrop(), CUTOUT, gs.QuarterTurn()], data("classification")
    plain, seeds = data.run([], size=16), data.seeds()
    for name, (_, image, _) in data.run(operators, size=16, batch_size=4).items():
        expected = in_turn(operators, plain[name].image, seeds[name])
        assert np.abs(image.astype(int) - expected).max() <= 1


@every_loader
def test_a_resize_stays_antialiased_under_a_quarter_turn(data, kind):
    resize, turn, data = gs.Resize(exact=(5, 7)), gs.QuarterTurn(p=1), data(kind)
    seeds = data.seeds()
    for operators in ([resize, turn], [turn, resize]):
        for name, (_, image, _) in data.run(operators).items():
            assert np.abs(image.astype(int) - in_turn(operators, data.images[name], seeds[name])).max() <= 1


@every_loader
@settings(max_examples=15)
@given(lists_of(*TURNS, WARPS[1], RESIZES[0], gs.OneOf(choices=TURNS)), SEEDS)
def test_flipped_tells_a_mirror_image(data, kind, operators, seed):
    for record, image, _ in data(kind, ramps).run(operators, seed=seed).values():
        inside = image[..., 2] == 255
        places = np.column_stack([*np.nonzero(inside)[::-1], np.ones(inside.sum())])
        slopes = np.linalg.lstsq(places, image[inside][:, :2])[0][:2]
        assert record.flipped is bool(np.linalg.det(slopes) < 0)


def blocky(number, size, scale, dtype):
    image = noise(*size, number).astype(dtype) * (np.iinfo(dtype).max // 255)
    return image, enlarged(image, scale)


@every_depth
@settings(max_examples=6)
@given(lists_of(*TURNS, *CROPS, EITHER), SEEDS)
def test_a_pair_is_cut_and_turned_as_one_in_the_degraded_images_pixels(data, scale, dtype, operators, seed):
    data, gain = data("pairs", blocky, scale, dtype), np.iinfo(dtype).max // 255
    seeds = data.seeds(seed=seed)
    for name, (_, image, target) in data.run(operators, seed=seed).items():
        expected = in_turn(operators, (data.images[name] // gain).astype(np.uint8), seeds[name]).astype(int) * gain
        np.testing.assert_array_equal(image, expected)
        np.testing.assert_array_equal(target, enlarged(expected, scale))


@every_depth
@pytest.mark.parametrize("operator", [gs.HSVJitter(hue=0.5), gs.PhotometricDistort(p=1)], ids=["hsv", "photometric"])
def test_a_pair_gets_one_change_of_colour(data, scale, dtype, operator):
    data, gain = data("pairs", blocky, scale, dtype), np.iinfo(dtype).max // 255
    seeds = data.seeds()
    for name, (_, image, target) in data.run([operator]).items():
        assert np.abs(target - enlarged(image, scale)).max() <= 1
        # With 8 bits each of the changes rounds.
        errors = np.abs(image / gain - operator((data.images[name] // gain).astype(np.uint8), seed=seeds[name]))
        assert errors.max() <= (0 if gain == 1 else 0.51 if isinstance(operator, gs.HSVJitter) else 4)
        assert gain == 1 or (image % gain).any()


@every_depth
@settings(max_examples=6)
@given(st.sampled_from(RESIZES + WARPS), lists_of(*TURNS, CROPS[0], gs.PadCrop(), gs.Operator()), st.booleans(), SEEDS)
def test_a_resampled_pair_stays_aligned(data, scale, dtype, resampler, others, is_first, seed):
    operators = [resampler, *others] if is_first else [*others, resampler]
    data, gain, compared = data("pairs", ramps, scale, dtype), np.iinfo(dtype).max // 255, 0
    for _, image, target in data.run(operators, seed=seed).values():
        assert target.shape == (scale * image.shape[0], scale * image.shape[1], 3)
        # Near an edge the two images are clamped at different places.
        inside = ndimage.binary_erosion(image[..., 2] == 255 * gain, np.ones((7, 7)))
        errors, compared = np.abs(shrunk(target, scale) - image)[inside] / gain, compared + inside.sum()
        assert errors.max(initial=0) < 1.5  # a pixel's shift is 7 levels
        assert np.abs((shrunk(target, scale)[..., 2] > 0).sum() - (image[..., 2] > 0).sum()) < sum(image.shape[:2])
    assert compared


def opposed(number, size, scale, dtype):
    clean = speckled(number, size, scale, dtype)[1]
    return negative(clean, scale), clean


@pytest.mark.parametrize("storage", ["original", "tiles"])
def test_operators_follow_a_pairs_aligned_crop(tmp_path, storage):
    degraded, clean = opposed(0, (70, 80), 3, np.uint8)
    gs.write_shards([gs.Example(degraded, clean=clean)], tmp_path, storage=storage)
    options = {"batch_size": 8, "size": 48, "crops": 8, "augment": [*TURNS, gs.FixedCrop(size=(9, 12))]}
    with gs.RestorationLoader(tmp_path, device="cpu", **options) as loader:
        ((images, targets),) = loader
    assert (images.shape, targets.shape) == ((8, 3, 9, 12), (8, 3, 27, 36))
    assert 255 * (1 - targets.reshape(8, 3, 9, 3, 12, 3).mean(dim=(3, 5)) - images).abs().max() < 0.51


def covered(patches, shape):
    mask = np.zeros(shape[:2], bool)
    for window, _ in patches:
        mask[window.slices] = True
        assert mask[window.slices].shape == window[2:]  # one that is cropped away is empty
    return mask


def flat(number, size, scale, dtype):
    return np.full((*size, 3), 100, dtype), np.full((scale * size[0], scale * size[1], 3), 200, dtype)


@pytest.mark.parametrize(("scale", "dtype"), DEPTHS[:3])
@pytest.mark.parametrize("is_cutout", [True, False], ids=["cutout", "blend"])
@settings(max_examples=10)
@given(lists_of(*TURNS, *CROPS, *RESIZES, WARPS[0]), st.integers(0, 2), SEEDS)
def test_patches_touch_only_the_input_where_their_records_say(data, scale, dtype, is_cutout, others, place, seed):
    options = {"p": 0.8, "patches": 2, "shape": "rectangle", "side": (0.2, 0.6)}
    operator = (
        gs.Cutout(fill=255, **options) if is_cutout else gs.CopyBlend(beta=0.5, direction="onto_degraded", **options)
    )
    data, before, after = data("pairs", flat, scale, dtype), others[:place], others[place:]
    plain = data.run([*before, gs.Operator(), *after], seed=seed)
    for name, (record, image, target) in data.run([*before, operator, *after], seed=seed).items():
        np.testing.assert_array_equal(target, plain[name].target)
        mask, expected = covered(record.patches, image.shape), plain[name].image.astype(float)
        expected[mask] = np.iinfo(dtype).max if is_cutout else (expected + shrunk(target, scale))[mask] / 2
        assert np.abs(image - expected).max() < 0.51


@pytest.mark.parametrize(("scale", "dtype"), DEPTHS[:3])
@settings(max_examples=8)
@given(SEEDS)
def test_a_patch_turns_with_a_later_warp(data, scale, dtype, seed):
    data, gain = data("pairs", ramps, scale, dtype), np.iinfo(dtype).max // 255
    cutout, warp = gs.Cutout(p=1, side=0.5, fill=(255, 255, 1)), gs.Affine(degrees=180, scale=1.2, shear=10, fill=9)
    upright, plain = data.run([cutout], seed=seed), data.run([gs.Operator(), warp], seed=seed)
    for name, (record, image, target) in data.run([cutout, warp], seed=seed).items():
        (((top, left, height, width), _),), before = upright[name].record.patches, plain[name].image / gain
        x, y, is_shown = before[..., 0] / 7, before[..., 1] / 7, before[..., 2] == 255
        depth, is_cut = np.min([x - left, left + width - x, y - top, top + height - y], axis=0), image[..., 2] == gain
        assert is_cut[is_shown & (depth > 0.6)].all() and not is_cut[~is_shown | (depth < -0.2)].any()
        assert (before[~is_shown] == 9).all() and covered(record.patches, image.shape)[is_cut].all()
        np.testing.assert_array_equal(image[~is_cut], plain[name].image[~is_cut])
        np.testing.assert_array_equal(target, plain[name].target)


@pytest.mark.parametrize("scale", [1, 3])
def test_a_blend_onto_the_clean_image_leaves_the_target(data, scale):
    data = data("pairs", speckled, scale, np.uint8)
    plain = data.run(TURNS)
    for name, (record, image, target) in data.run([gs.CutBlur(p=1, side=0.5, direction="onto_clean"), *TURNS]).items():
        np.testing.assert_array_equal(target, plain[name].target)
        mask = covered(record.patches, image.shape)[..., None]
        assert record.onto_clean and mask.any()
        assert np.abs(image - np.where(mask, plain[name].image, shrunk(target, scale))).max() < 0.51


def test_cutout_in_detection_keeps_the_boxes_and_spares_the_letterbox(data):
    data = data("detection")
    plain = data.run([gs.Flip()], size=48)
    for name, (_, image, boxes) in data.run([gs.Cutout(p=1, side=0.5), gs.Flip()], size=48, batch_size=4).items():
        np.testing.assert_array_equal(boxes, plain[name].target)
        changed, sides = (image != plain[name].image).any(axis=2), data.images[name].shape[:2]
        tall, wide = changed.any(axis=1).sum(), changed.any(axis=0).sum()
        assert changed.sum() == tall * wide and not image[changed].any()
        assert (tall, wide) == pytest.approx([min(sides) // 2 * 48 / max(sides)] * 2, abs=1.2)
        assert not (plain[name].image[changed] == 114).all(axis=1).any()


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize(
    "augment",
    [
        [],
        [gs.Resize(shorter=16)],
        [gs.Resize(exact=(8, 9)), gs.QuarterTurn()],
        [gs.Resize(exact=16), gs.RandomCrop(sides=(8, 9))],
        [gs.Resize(exact=16), gs.ZoomOut(p=0.02)],
        [gs.OneOf(choices=[gs.Resize(exact=8), gs.Resize(exact=9)])],
    ],
)
def test_sizes_that_cannot_be_stacked_are_refused_at_once(data, kind, augment):
    with pytest.raises(gs.OptionError, match=r"differ in size.*gs\.Resize\(exact"):
        data(kind).loader(augment, batch_size=2)
    alone, stacked = (data(kind).run([*augment, gs.Resize(exact=(6, 11))], batch_size=size) for size in (1, 7))
    assert len(stacked) == 7 and {image.shape for _, image, _ in stacked.values()} == {(6, 11, 3)}
    assert all(np.array_equal(stacked[name].image, alone[name].image) for name in alone)
