"""The recipes' operators called directly: against other libraries, and with a GPU's blocks and threads."""

import colorsys
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from block_simulator import BlockSimulator
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from torchvision.transforms.v2 import functional

import gses_stream as gs
from gses_stream.augment import masks, painting, planar
from gses_stream.augment.colour import HsvShift, LevelMix
from gses_stream.augment.composing import Cast, compose
from gses_stream.augment.output import Writer
from gses_stream.augment.resize import Resizing, resize
from gses_stream.augment.scene import Scene, Source, Tint
from gses_stream.frames import Orientation, Window
from gses_stream.kernels.cpu import CPU

OPERATORS = [
    gs.Resize(shorter=(3, 9), longer=12),
    gs.Resize(exact=(2, 3)),
    gs.ScaleJitter(size=8, scale=(0.5, 1.5), antialias=False),
    gs.Affine(degrees=40, shear=10),
    gs.Affine(size=(6, 9)),
    gs.FixedCrop(size=(4, 9), fill=(1, 2, 3)),
    gs.RandomCrop(sides=(2, 5)),
    gs.PadCrop(padding=2),
    gs.ZoomOut(scale=(1.2, 2), p=1),
    gs.Mosaic(size=5),
    gs.HSVJitter(hue=0.5),
    gs.PhotometricDistort(p=1),
    gs.OneOf(choices=[[gs.Flip(p=1), gs.Resize(longer=7)], [gs.QuarterTurn(p=1)]]),
]
every_operator = pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: type(operator).__name__)


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def scene_of(image, operators, seed):
    source = Source(0, *image.shape[:2])
    return compose(operators, Scene.of(source), seed, Cast(source))


def chw(image):
    return torch.from_numpy(image.copy()).permute(2, 0, 1)


@every_operator
def test_contract(operator, device):
    tensor = torch.from_numpy(image := noise(20, 30)).clone().to(device)
    result = operator(tensor, seed=7)
    assert (result.dtype, result.device, result.shape[2]) == (torch.uint8, tensor.device, 3)
    assert not torch.equal(result, tensor) and (tensor.cpu().numpy() == image).all()
    assert np.abs(result.cpu().numpy().astype(int) - pickle.loads(pickle.dumps(operator))(image, seed=7)).max() <= 1
    assert hash(operator) == hash(dataclasses.replace(operator))
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(operator, dataclasses.fields(operator)[0].name, 0)


@pytest.mark.parametrize(
    "operators",
    [*([each] for each in OPERATORS), [gs.ZoomOut(), gs.Mosaic(size=4), gs.MixUp(p=1), gs.Affine(degrees=90)]],
)
@pytest.mark.parametrize(("height", "width"), [(1, 1), (7, 5)])
def test_blocks_of_threads_paint_as_the_cpu_does(operators, height, width):
    image, simulator = noise(height, width), BlockSimulator()
    scene = scene_of(image, operators, seed=3)
    canvas = painting.paint(simulator, scene, lambda _: image)
    assert simulator.fully_written(canvas)
    assert np.abs(canvas.astype(int) - painting.paint(CPU, scene, lambda _: image)).max() <= 1


def test_blocks_of_threads_sample_masks_as_the_cpu_does():
    mask, simulator = noise(5, 7)[..., 0] // 128, BlockSimulator()
    arguments = mask, planar.Map(1.1, 0.43, -1, -0.43, 1.1, 3), Window(0, 1, 9, 8)
    result = masks.sampled(simulator, *arguments)
    assert simulator.fully_written(result) and result.any()
    np.testing.assert_array_equal(result, masks.sampled(CPU, *arguments))


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_blocks_of_threads_write_values_as_the_cpu_does(dtype, channels_last):
    writer, simulator = Writer.of(gs.Output(channels_last=channels_last), dtype, False, (1, 2, 3)), BlockSimulator()
    result, expected = simulator.xp.empty(90, writer.stored_as), np.empty(90, writer.stored_as)
    for device, out in ((simulator, result), (CPU, expected)):
        writer.write(device, out, (5, 6), np.ascontiguousarray(noise(4, 5).transpose(2, 0, 1)))
    assert simulator.fully_written(result)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("planar_input", [False, True])
@pytest.mark.parametrize("exifs", [(1, 2, 3, 4), (5, 6, 7, 8)])
def test_a_stack_is_turned_and_moved_as_numpy_would(planar_input, exifs):
    images, shifts = list(noise(16, 5).reshape(4, 4, 5, 3)), np.array([(0, 0), (-1, 2), (2, -3), (0, 9)])
    orientations, expected = list(map(Orientation.of_exif, exifs)), []
    for image, orientation, (down, right) in zip(images, orientations, shifts, strict=True):
        height, width = orientation.size(4, 5)
        padded = np.pad(orientation.view(image), ((9, 9), (9, 9), (0, 0)), constant_values=7)
        expected.append(padded[9 - down :, 9 - right :][:height, :width].transpose(2, 0, 1))
    given = [image.transpose(2, 0, 1) for image in images] if planar_input else images
    for device in (BlockSimulator(), CPU):
        out = device.xp.empty(240, np.uint8)
        Writer.of(None, "uint8", False, (7, 7, 7)).write_all(device, out, given, planar_input, orientations, shifts)
        np.testing.assert_array_equal(out, np.ravel(expected))


@given(st.tuples(*[st.integers(1, 90)] * 4), st.booleans())
def test_a_resize_is_torchs(sides, antialias):
    image = noise(*sides[:2])
    # torch's antialiased resize mishandles an output that is one pixel wide, so each side is done as a width of two.
    expected = chw(image)[None].double()
    for side in sides[:1:-1]:
        expected = torch.nn.functional.interpolate(
            expected, (expected.shape[2], side), mode="bilinear", antialias=antialias
        ).mT
    result = gs.Resize(exact=sides[2:], antialias=antialias)(image, seed=0)
    assert (chw(result) - expected[0]).abs().max() < 0.51


def test_a_resized_window_reads_nothing_outside_it():
    image, simulator = noise(14, 16), BlockSimulator()
    resizing = Resizing(Window(2, 3, 11, 9), 4, 12, Window(1, 2, 3, 7))
    expected = torch.nn.functional.interpolate(
        chw(image)[None, :, 2:13, 3:12].float(), (4, 12), mode="bilinear", antialias=True
    )
    for device in (CPU, simulator):
        assert (torch.from_numpy(resize(device, image, resizing)) - expected[0, :, 1:, 2:9]).abs().max() < 0.51


@given(st.integers(0, 999))
def test_a_warp_is_bilinear_inside_and_filled_outside(seed):
    image = noise(31, 40)
    scene = scene_of(image, [gs.Affine(size=(50, 44), degrees=180, shear=20, fill=7)], seed)
    result = painting.paint(CPU, scene, lambda _: image)
    centres = np.stack(np.meshgrid(np.arange(44), np.arange(50)), axis=-1) + 0.5
    x, y = scene.pieces[0].move.inverse().move_points(centres).transpose(2, 0, 1)
    depth = np.minimum(np.minimum(x, 40 - x), np.minimum(y, 31 - y))
    expected = ndimage.map_coordinates(image[..., 1].astype(float), [y - 0.5, x - 0.5], order=1, mode="nearest")
    assert np.abs(result[1] - expected)[depth > 0.001].max() < 0.52
    assert (result[:, depth < -0.001] == 7).all()


def recoloured(image, change):
    scene = Scene.of(Source(0, *image.shape[:2]))
    scene = scene._replace(marks=(*scene.marks, Tint(scene.frame, (change,))))
    return painting.paint(CPU, scene, lambda _: image).transpose(1, 2, 0)


@given(st.floats(-1, 1), st.floats(0, 2), st.floats(0, 2))
def test_hsv_is_true_hsv(hue, saturation, value):
    image = noise(1, 60)
    image[0, :6] = [[0, 0, 0], [255, 255, 255], [9, 9, 9], [255, 0, 0], [255, 255, 0], [1, 0, 1]]
    expected = [
        colorsys.hsv_to_rgb((h + hue) % 1, min(s * saturation, 1), min(v * value, 1))
        for h, s, v in (colorsys.rgb_to_hsv(*pixel) for pixel in image[0] / 255)
    ]
    assert np.abs(recoloured(image, HsvShift(hue, saturation, value))[0] - 255 * np.array(expected)).max() < 0.51


@pytest.mark.parametrize(
    ("change", "theirs"),
    [
        (LevelMix(1.2), lambda image: functional.adjust_brightness(image, 1.2)),
        (LevelMix(1.4, mean=-0.4), lambda image: functional.adjust_contrast(image, 1.4)),
        (LevelMix(0.6, grey=0.4), lambda image: functional.adjust_saturation(image, 0.6)),
        (HsvShift(-0.05), lambda image: functional.adjust_hue(image, -0.05)),
        (LevelMix(order=(2, 0, 1)), lambda image: image[[2, 0, 1]]),
    ],
)
def test_colour_changes_are_torchvisions(photo, change, theirs):
    assert (chw(recoloured(photo, change)) - 255 * theirs(chw(photo) / 255)).abs().max() < 0.53


def test_draws_span_their_ranges():
    def spread(operator, measure):
        values = [measure(scene_of(np.empty((480, 640)), [operator], seed)) for seed in range(400)]
        return min(values), np.mean(values), max(values)

    def scale(scene):
        return scene.pieces[0].move.xx

    assert spread(gs.ScaleJitter(), scale) == pytest.approx((0.16, 1.68, 3.2), abs=0.1)
    assert spread(gs.Affine(), scale) == pytest.approx((0.5, 1, 1.5), abs=0.04)
    assert spread(gs.Affine(scale=1), lambda scene: scene.pieces[0].move.y0) == pytest.approx((-48, 0, 48), abs=4)
    assert spread(gs.ZoomOut(), lambda scene: scene.width / 640) == pytest.approx((1, 1.75, 4), abs=0.12)
    assert spread(gs.RandomCrop(sides=(384, 600)), lambda scene: scene.height) == pytest.approx((384, 432, 480), abs=4)
    assert spread(gs.Mosaic(), lambda scene: scene.pieces[3].move.x0) == pytest.approx((320, 640, 960), abs=25)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gs.Resize(), "shorter, longer or both"),
        (lambda: gs.Resize(shorter=8, exact=8), "or else exact"),
        (lambda: gs.Resize(shorter=[]), "shorter must be"),
        (lambda: gs.ScaleJitter(scale=(2, 1)), "least value"),
        (lambda: gs.Affine(shear=45), "shear must be"),
        (lambda: gs.FixedCrop(size=(1, 2, 3)), "one value or 2"),
        (lambda: gs.RandomCrop(sides=(9, 3)), "least value"),
        (lambda: gs.ZoomOut(fill=0.5), "fill must be"),
        (lambda: gs.IoUCrop(overlaps=[]), "at least one"),
        (lambda: gs.Mosaic(until_epoch=-1), "until_epoch"),
        (lambda: gs.MixUp(alpha=0), "alpha"),
        (lambda: gs.HSVJitter(hue=float("nan")), "hue must be"),
        (lambda: gs.OneOf(choices=[[gs.Mosaic()]]), "geometric and colour"),
        (lambda: gs.OneOf(choices=[[gs.GSES()]]), "geometric and colour"),
        (lambda: gs.recipes.torchvision("yolo"), "unknown policy"),
        (lambda: gs.Resize(shorter=8000)(noise(1, 50), seed=0), "the limit is"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(gs.OptionError, match=message):
        make()
