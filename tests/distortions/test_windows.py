"""Windows, deep images and grey ones on their way through the distortions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gses_stream as gs
from gses_stream import keys
from gses_stream.distortions.catalogue import BY_NAME
from gses_stream.distortions.changes import Changes, Kde
from gses_stream.frames import Window
from gses_stream.kernels.cpu import Cpu
from gses_stream.kernels.launches import Launches
from gses_stream.render.distorting import Context, distorted
from gses_stream.render.images import Images, image_bytes

FRAMED = [name for name in gs.DISTORTIONS if BY_NAME[name].reads]
LINEAR = [name for name in gs.DISTORTIONS if BY_NAME[name].is_linear]
DEEP = ["gaussian_noise", "shot_noise", "snow", "frost", "fog", "brightness"]
EVERY_VALUE = Kde(1.0, 0.0)


def stage(name, severity=3, kde=None, count=1, for_pairs=False):
    zeros = np.zeros(count, np.int64)
    return Changes([BY_NAME[name]], zeros, zeros + severity, keys.derive_each(severity, zeros), kde, for_pairs)


def through(image, stages, windows=None):
    """The whole result, or a list of its windows. Those are given no pixel beyond their context."""
    launches, levels, chains = Launches(Cpu()), image.dtype.type, np.arange(len(stages[0].kind))
    parts, frames = [image], ()
    if windows:
        sides = [0 * chains + side for side in image.shape[:2]]
        held, frames = Context.of(stages, Window(*np.array(windows).T), *sides)
        parts = [image[held.take(row).slices] for row in chains]
    height, width, _ = np.array([part.shape for part in parts]).T
    images = Images.packed(np.array([*map(launches.upload, parts)]), height, width, chains, levels)
    results = distorted(launches, images, stages, frames)
    buffer, addresses = launches.output(image_bytes(results.height, results.width, levels))
    results.copy(launches, Images.packed(addresses, results.height, results.width, chains, levels))
    launches.run()
    values = np.split(buffer.memory[: buffer.size].view(levels), np.cumsum(3 * results.height * results.width))
    arrays = [values[row].reshape(results.height[row], -1, 3).copy() for row in chains]
    return arrays if windows else arrays[0]


def drawn_window(random, height, width):
    """Many touch an edge."""
    top, left = (np.clip(random.integers(-side // 3, side), 0, None) for side in (height, width))
    return Window(
        top, left, *np.minimum(random.integers(1, 2 * max(height, width) // 3 + 2, 2), [height - top, width - left])
    )


def deep(photo, bits):
    """Its low bits are noise."""
    low = np.random.default_rng(0).integers(0, 2 ** (bits - 8), photo.shape)
    return ((photo.astype(int) << bits - 8) + low).astype(np.uint16)


@pytest.mark.parametrize("name", FRAMED)
@settings(max_examples=40)
@given(st.integers(1, 150), st.integers(1, 150) | st.just(2100), st.integers(1, 5), st.booleans(), st.integers(1, 4))
def test_windows_have_the_pixels_of_the_whole_image(name, height, width, severity, is_sample, count):
    random, kde = np.random.default_rng([height, width]), EVERY_VALUE if is_sample else None
    image = random.integers(0, 200, (height, width, 3), np.uint8)
    windows = [drawn_window(random, height, width) for _ in range(count)]
    whole = through(image, [stage(name, severity, kde)])
    for window, result in zip(windows, through(image, [stage(name, severity, kde, count)], windows), strict=True):
        np.testing.assert_array_equal(result, whole[window.slices])


@pytest.mark.parametrize(
    "names", [("zoom_blur", "defocus_blur"), ("jpeg_compression", "elastic_transform"), ("pixelate", "contrast")]
)
def test_windows_pass_through_two_stages(photo, names):
    window, stages = Window(5, 37, 20, 24), [stage(name) for name in names]
    np.testing.assert_array_equal(through(photo, stages, [window])[0], through(photo, stages)[window.slices])


@pytest.mark.parametrize("name", FRAMED)
def test_a_crop_of_a_large_photo_is_all_that_is_computed(name):
    launches, stages, one = Launches(Cpu()), [stage(name, 5, Kde(0.75, 1.0))], np.ones(1, np.int64)
    held, frames = Context.of(stages, Window(0 * one, 0 * one, 256 * one, 256 * one), 3024 * one, 4032 * one)
    distorted(launches, Images.packed(0 * one, held.height, held.width, 0 * one, np.uint8), stages, frames)
    assert held.height * held.width <= {"fog": 187, "contrast": 187, "zoom_blur": 7}.get(name, 1.3) * 256**2
    assert launches.temporary_bytes < 6e6  # the photo has 36e6


def test_crops_that_share_a_key_are_selected_apart():
    image, windows = np.zeros((40, 40, 3), np.uint8), [(0, 0, 20, 20), (20, 0, 20, 20)]
    first, second = through(image, [stage("snow", 3, Kde(0.5, 1.0), 2, for_pairs=True)], windows)
    assert 0.4 < ((first > 0) == (second > 0)).mean() < 0.6


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("name", [name for name in gs.DISTORTIONS if name not in (*DEEP, "impulse_noise")])
def test_no_value_that_is_computed_in_8_bits_depends_on_the_low_bits(photo, name, bits):
    step = (2**bits - 1) / 255 if name in LINEAR else 257
    levels = np.rint(deep(photo, bits) / step).clip(1, 254)
    offsets = np.random.default_rng(1).uniform(-0.4, 0.4, (2, *photo.shape))
    first, second = (through(each, [stage(name)]) for each in np.rint((levels + offsets) * step).astype(np.uint16))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(np.rint(first / step), through(levels.astype(np.uint8), [stage(name)]))


@pytest.mark.parametrize("kde", [None, EVERY_VALUE])
@pytest.mark.parametrize("name", DEEP)
def test_16_bits_are_distorted_as_8_are_but_for_their_rounding(photo, name, kde):
    shallow, result = (through(each, [stage(name, 3, kde)]) for each in (photo, 257 * photo.astype(np.uint16)))
    assert np.abs(result / 257 - shallow - 0.5).max() <= 0.65


@pytest.mark.parametrize("kde", [None, EVERY_VALUE])
@pytest.mark.parametrize("name", DEEP)
def test_detail_below_an_8_bit_level_survives(name, kde):
    """Both values round to the level 10. The bright pixel gives fog the same peak in both images."""
    images = np.full((2, 200, 200, 3), np.reshape([2450, 2690], (2, 1, 1, 1)), np.uint16)
    images[:, 0, 0] = 4095
    darker, lighter = (through(each, [stage(name, 1, kde)]).astype(int) for each in images)
    slope = {"gaussian_noise": 0.69, "snow": 1.1, "fog": 4095 / (4095 + 1.5 * 65535)}.get(name, 1)  # noise is clipped
    assert (lighter - darker).mean() == pytest.approx(240 * slope, rel=0.05)


def test_noise_hides_the_low_bits_and_a_bandwidth_may_be_finer_than_an_8_bit_level():
    flat = np.full((100, 100, 3), 30_000, np.uint16)
    for kde in None, EVERY_VALUE:
        assert len(np.unique(through(flat, [stage("gaussian_noise", 1, kde)]) % 257)) > 250
    plain, smoothed = (through(flat, [stage("brightness", 1, Kde(1.0, width))]) for width in (0, 1 / 16))
    noise = smoothed.astype(int) - plain
    assert noise.std() == pytest.approx(257 / 16, rel=0.03) and abs(noise.mean()) < 0.5
    assert len(np.unique(noise)) > 100


def test_windows_of_one_batch_are_each_distorted_at_their_own_depth(photo):
    image, names, window = deep(photo, 16), ["fog", "contrast", "snow", "frost"], Window(5, 37, 20, 24)
    mixed = stage("fog", count=4)._replace(distortions=[BY_NAME[name] for name in names], kind=np.arange(4))
    for row, result in enumerate(through(image, [mixed], [window] * 4)):
        np.testing.assert_array_equal(result, through(image, [mixed.take([row])])[window.slices])


@pytest.mark.parametrize("bits", [12, 16])
def test_impulses_are_black_or_white_and_leave_the_rest_alone(photo, bits):
    image, hits = deep(photo, bits), through(np.full_like(photo, 99), [stage("impulse_noise")]).astype(int)
    np.testing.assert_array_equal(through(image, [stage("impulse_noise")]), np.where(hits == 99, image, 257 * hits))


@pytest.mark.parametrize("bits", [12, 16])
def test_gses_keeps_the_full_depth_only_where_it_selects_nothing(photo, bits):
    image, gses = deep(photo, bits), [stage("defocus_blur", 1, Kde(0.75, 1.0))]
    is_kept = through(0 * photo, [stage("brightness", 1, Kde(0.75, 1.0))]) == 0  # the same key selects the same
    result = through(image, gses)
    assert abs(is_kept.mean() - 0.25) < 0.03
    np.testing.assert_array_equal(result[is_kept], image[is_kept])
    assert (result == image)[~is_kept].mean() < 0.01
    noise = (result.astype(int) - through(image, [stage("defocus_blur", 1)]))[~is_kept & (image > 2000)]
    assert 0.9 < noise.std() / 257 < 1.2


@pytest.mark.parametrize("name", ["defocus_blur", "zoom_blur", "pixelate", "contrast", "elastic_transform"])
def test_a_dark_window_of_a_deep_image_is_the_whole_images_to_its_rounding(photo, name):
    image, window = deep(photo, 12), Window(0, 0, 8, 8)
    image[:48, :48] //= 5
    (result,), whole = through(image, [stage(name)], [window]), through(image, [stage(name)])
    assert np.abs(result.astype(int) - whole[window.slices]).max() <= 2 * 16


NOISE = {"distortions": ["gaussian_noise"], "severities": [1]}
ALL = {"p": 1, "mode": "replace"}
HARMLESS = {"degrade": [gs.GaussianNoise(1e-3, clip=True)]}


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    "options",
    [
        NOISE,
        {"degrade": [gs.Distort(**NOISE), gs.GaussianNoise(1e-3)]},
        {"degrade": [gs.GaussianNoise(1e-3), gs.Corrupt("gaussian_noise", 1)]},
        HARMLESS | {"augment": [gs.GSES(tau=1, **ALL, **NOISE)]},
        HARMLESS | {"augment": [gs.Distort(at="output", **ALL, **NOISE)]},
        HARMLESS | {"augment": [gs.Corrupt("gaussian_noise", 1)]},
    ],
)
def test_a_restorers_grey_images_get_grey_noise_of_the_stated_sigma(tmp_path, options, dtype):
    level = np.iinfo(dtype).max // 255
    images = {"grey": np.full((80, 80), 128), "coloured": np.full((80, 80, 3), [120, 128, 136])}
    gs.write_shards([gs.Example((level * each).astype(dtype), name=name) for name, each in images.items()], tmp_path)
    with gs.RestorationLoader(tmp_path, batch_size=2, size=64, **options) as loader:
        ((degraded, clean),) = list(loader)
    for noise, target in zip(255 * (degraded - clean).numpy(), clean.numpy(), strict=True):
        assert abs(noise.std() - 20.4) < 1
        assert (np.ptp(noise, axis=0).max() == 0) == (np.ptp(target) == 0)
