"""`RestorationLoader(degrade=...)`: each step's law, and what holds for any chain."""

import dataclasses
import json
import pickle

import imagecodecs
import numpy as np
import pytest
import torch
from degrading import samples, shards_of, whole
from pairs import Pairs, equation_one, levels, negative, noise, shrunk
from scipy import ndimage, stats
from torchvision.transforms import v2

import gses_stream as gs
from gses_stream.degradations.step import Degradation
from gses_stream.store.reader import StoredDataset

NOISY = [gs.Downscale(2), gs.GaussianNoise(sigma=(40, 60))]
CHAINS = {
    "downscale": [gs.Downscale(3)],
    "noise": NOISY,
    "poisson": [gs.PoissonNoise(30, grey=0.5)],
    "blur": [gs.Blur((1, 3), anisotropic=1, shape="plateau", size=(7, 21)), gs.Sinc(size=9), gs.Downscale(2)],
    "jpeg": [gs.Downscale(2), gs.JPEG((10, 90))],
    "sharpen": [gs.Sharpen(target=True), gs.Downscale(2)],
    "rescale": [gs.Rescale((0.2, 1.5)), gs.Rescale(0.5)],
    "distortion": [gs.Corrupt("defocus_blur", 2), gs.Downscale(2), gs.Corrupt("contrast", 1)],
}


@pytest.fixture(scope="module")
def cat(photo):
    return photo[20:227, 100:351]


@pytest.fixture(scope="module")
def cats(tmp_path_factory, cat):
    return shards_of(tmp_path_factory.mktemp("cats"), [cat], storage="tiles")


def matlab(image, scale):
    """From the definition: Keys's cubic, widened by the scale, on the image with its mirrors. Each pass rounds."""
    peak = np.iinfo(image.dtype).max
    image = image[: len(image) // scale * scale, : image.shape[1] // scale * scale].astype(float)
    distance = abs(np.arange(-2 * scale, 3 * scale) + 0.5 - scale / 2) / scale
    near, far = np.polyval([1.5, -2.5, 0, 1], distance), np.polyval([-0.5, 2.5, -4, 2], distance)
    weights = np.where(distance <= 1, near, far * (distance < 2)) / scale
    for _ in range(2):
        padded = np.pad(image, [(2 * scale, 2 * scale), (0, 0), (0, 0)], "symmetric")
        image = np.array([weights @ padded[y : y + 5 * scale].swapaxes(0, 1) for y in range(0, len(image), scale)])
        image = np.floor(image.swapaxes(0, 1) + 0.5).clip(0, peak)
    return image


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_downscale_is_matlabs_bicubic_at_the_stored_depth(tmp_path, dtype, device):
    images = [noise(*size, dtype=dtype) for size in [(37, 50), (4, 9), (64, 5)]]
    shards = shards_of(tmp_path, images)
    for scale in 2, 3, 4:
        with gs.RestorationLoader(shards, batch_size=1, degrade=[gs.Downscale(scale)], device=device) as loader:
            assert loader.scale == scale
            for degraded, clean in loader:
                image = images[int((record := loader.last_samples[0]).source[0])]
                expected = matlab(image, scale)
                error = np.abs(levels(degraded, dtype)[0] - expected)
                assert error.max() <= 1  # float32 may split a tie, which in 8 bits is rare
                assert dtype is np.uint16 or error.sum() <= 1 + 0.03 * error.size
                assert record.window == (0, 0, scale * len(expected), scale * expected.shape[1])
                np.testing.assert_array_equal(levels(clean, dtype)[0], image[record.window.slices])


@pytest.mark.parametrize("name", CHAINS)
def test_a_crop_is_that_of_the_whole_degraded_image(cats, name, device):
    options = {"shards": {cats: 12}, "degrade": CHAINS[name], "device": device}
    crops, wholes = samples(size=48, batch_size=5, **options), samples(**options)
    for (record, degraded, clean), (whole_record, whole_degraded, whole_clean) in zip(crops, wholes, strict=True):
        assert record.degrade == whole_record.degrade
        scale = len(clean) // len(degraded)
        expected = whole_degraded[record.window._make(each // scale for each in record.window).slices]
        np.testing.assert_array_equal(clean, whole_clean[record.window.slices])
        if name == "rescale":  # float32 positions count from the window's corner
            assert np.abs(degraded - expected).max() < 1.01 / 255 and (degraded != expected).mean() < 0.01
        else:
            np.testing.assert_array_equal(degraded, expected)


def test_every_step_is_in_one_of_those_chains():
    steps = {
        each for name in gs.__all__ if isinstance(each := getattr(gs, name), type) and issubclass(each, Degradation)
    }
    assert steps <= {type(step) for chain in CHAINS.values() for step in chain}


def test_only_a_crops_tiles_are_read_and_only_once(tmp_path, monkeypatch):
    shards, windows, read = shards_of(tmp_path, [noise(500, 600)], storage="tiles"), [], StoredDataset.read_windows
    monkeypatch.setattr(StoredDataset, "read_windows", lambda *args: windows.append(np.array(args[3])) or read(*args))
    samples({shards: 4}, [gs.Downscale(4)], size=48, batch_size=4)
    assert windows and all(each.shape == (4, 4) and each[2:].max() <= 128 for each in windows)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_gaussian_noise_has_its_sigma_unclipped_and_is_grey_on_grey_images(tmp_path, dtype, device):
    colour = noise(120, 130, dtype=dtype)
    shards = shards_of(tmp_path, [colour, colour[..., 0]])
    for record, degraded, clean in whole(shards, [gs.GaussianNoise(sigma=25)], device=device):
        error = 255 * (degraded - clean).astype(float)
        assert record.degrade == ({"step": "GaussianNoise", "sigma": 25, "grey": False},)
        assert degraded.min() < -0.1 and degraded.max() > 1.1 and np.abs(error - error.round()).mean() > 0.24
        assert stats.kstest(error[..., 0].ravel(), stats.norm(0, 25).cdf).pvalue > 0.001
        assert error.mean(axis=2).std() == pytest.approx(25 if record.source == "1.png" else 25 / 3**0.5, rel=0.02)
        assert abs(np.corrcoef(error[1:].ravel(), error[:-1].ravel())[0, 1]) < 0.03
        np.testing.assert_array_equal(np.round(clean[..., 0] * float(np.iinfo(dtype).max)), colour[..., 0])
    for _, degraded, _ in whole(shards, [gs.GaussianNoise(sigma=25, clip=True)], device=device):
        assert levels(torch.from_numpy(degraded).permute(2, 0, 1)[None], dtype).min() == 0


def test_a_record_names_the_draws_that_were_used(cats):
    drawn = samples({cats: 60}, [gs.GaussianNoise((5, 50), grey=0.5, p=0.7)], size=96, batch_size=20)
    assert 33 < sum(bool(record.degrade) for record, _, _ in drawn) < 51
    for record, degraded, clean in drawn:
        (step,), error = record.degrade or [{"sigma": 0, "grey": True}], 255 * (degraded - clean)
        assert error.std() == pytest.approx(step["sigma"], rel=0.03)
        assert (np.ptp(error, axis=2).max() < 1e-3) == step["grey"]
    sigmas = [record.degrade[0]["sigma"] for record, _, _ in drawn if record.degrade]
    assert stats.kstest(sigmas, stats.uniform(5, 45).cdf).pvalue > 0.001


def test_poisson_noise_counts_photons(tmp_path, device):
    shards = shards_of(tmp_path, [np.tile(np.uint8([17, 102, 255]), (150, 150, 1))])
    ((_, degraded, _),) = whole(shards, [gs.PoissonNoise(30)], device=device)
    counts = 30 * degraded.reshape(-1, 3).astype(float)
    np.testing.assert_allclose(counts, counts.round(), atol=1e-4)
    np.testing.assert_allclose([counts.mean(axis=0), counts.var(axis=0)], [[2, 12, 30]] * 2, rtol=0.04)


def test_poisson_noise_counts_the_photons_of_dark_16_bit_levels(tmp_path, device):
    dark = np.uint16([100, 400, 4000])
    ((_, degraded, _),) = whole(
        shards_of(tmp_path, [np.tile(dark, (150, 150, 1))]), [gs.PoissonNoise(2000)], device=device
    )
    counts = 2000 * degraded.reshape(-1, 3).astype(float)
    np.testing.assert_allclose(counts, counts.round(), atol=1e-3)
    np.testing.assert_allclose([counts.mean(axis=0), counts.var(axis=0)], [dark / 65535 * 2000] * 2, rtol=0.04)


@pytest.mark.parametrize("mode", ["area", "bilinear", "bicubic"])
def test_rescale_is_torchs_interpolate(cats, mode, device):
    chain = [gs.Rescale((0.1, 1.6), interpolation=mode), gs.Rescale(1 / 3, interpolation=mode)]
    for record, degraded, clean in whole({cats: 6}, chain, device=device):
        expected = torch.from_numpy(clean).permute(2, 0, 1)[None]
        for step in record.degrade:
            size = [round(side * step["factor"]) for side in clean.shape[:2]]
            expected = torch.nn.functional.interpolate(expected, size, mode=mode)
        assert np.abs(degraded - expected[0].permute(1, 2, 0).clamp(0, 1).numpy()).max() < 0.52 / 255


def test_blur_is_a_gaussian_with_mirrored_edges(tmp_path, cat):
    for _, degraded, clean in whole(shards_of(tmp_path, [cat, cat[:3, :8], cat[:1, :1]]), [gs.Blur(2, size=13)]):
        expected = ndimage.gaussian_filter(clean, 2, radius=6, mode="mirror", axes=(0, 1))
        assert np.abs(degraded - expected).max() < 0.51 / 255


def test_a_wide_blur_keeps_its_sigma(tmp_path, cat):
    ((_, degraded, clean),) = whole(shards_of(tmp_path, [cat[:60, :60]]), [gs.Blur(8)])
    assert np.abs(degraded - ndimage.gaussian_filter(clean, 8, mode="mirror", axes=(0, 1))).max() < 1 / 255
    with pytest.raises(gs.OptionError, match="size=101"):
        gs.Blur(20)


def test_jpeg_is_libjpegs_at_any_quality(cats, cat, device):
    for record, degraded, _ in whole({cats: 6}, [gs.JPEG((1, 100))], device=device):
        file = imagecodecs.jpeg8_encode(np.ascontiguousarray(cat), record.degrade[0]["quality"], subsampling="420")
        np.testing.assert_array_equal(np.round(255 * degraded), imagecodecs.jpeg8_decode(file))


def test_unclipped_noise_passes_through_turns_and_patches(cats, device):
    options = {"shards": {cats: 16}, "degrade": NOISY, "size": 64, "batch_size": 8, "device": device}
    augment = [gs.Flip(), gs.QuarterTurn(), gs.CopyBlend(p=1, side=0.5)]
    for (record, *pair), (_, *plain) in zip(samples(augment=augment, **options), samples(**options), strict=True):
        degraded, clean = map(record.orientation.view, plain)
        expected, is_patched = equation_one(degraded, shrunk(clean, 2), record.patches, False)
        np.testing.assert_allclose(pair[0], expected, atol=1e-6)
        np.testing.assert_array_equal(pair[0][~is_patched], degraded[~is_patched])
        np.testing.assert_array_equal(pair[1], clean)
        assert degraded.min() < 0


@pytest.mark.parametrize("at", ["working", "output"])
def test_gses_changes_unclipped_noise_without_clipping_it(cats, at, device):
    options = {"shards": cats, "degrade": NOISY, "size": 128, "train": False, "device": device}
    gses = gs.GSES(p=1, mode="replace", distortions=["gaussian_noise"], severities=[1], tau=0.5, at=at)
    ((record, degraded, clean),), ((_, plain, plain_clean),) = samples(augment=[gses], **options), samples(**options)
    change = 255 * (degraded - plain)
    assert record.distortion == "gaussian_noise" and change.any(axis=2).mean() == pytest.approx(0.5, abs=0.03)
    np.testing.assert_allclose(change, change.round(), atol=1e-3)
    np.testing.assert_array_equal(clean, plain_clean)
    assert degraded[change != 0].min() < 0


def test_no_distortion_is_given_16_bit_floats_without_noise(tmp_path):
    shards, blur = shards_of(tmp_path, [noise(40, 40, dtype=np.uint16)]), gs.Corrupt("defocus_blur", 1)
    either = gs.OneOf(choices=[[gs.GaussianNoise(1)], [gs.PoissonNoise()]])
    for sometimes in gs.GaussianNoise(1, p=0.5), gs.OneOf(choices=[[gs.GaussianNoise(1)], []]):
        for degrade, augment in ([sometimes, blur], []), ([sometimes], [gs.GSES()]):
            with pytest.raises(gs.OptionError, match="low bits"):
                gs.RestorationLoader(shards, batch_size=1, degrade=degrade, augment=augment)
        gs.RestorationLoader(shards, batch_size=1, degrade=[blur, sometimes, either], augment=[gs.GSES()])


def test_the_default_share_stays_a_default_in_copies_and_is_a_plain_number_in_states(cats):
    default = gs.Distort(distortions=["brightness"])
    for each in default, pickle.loads(pickle.dumps(default)), dataclasses.replace(default, severities=[2]):
        assert each.p == 0.5
        assert all(record.degradation for record, _, _ in samples({cats: 8}, [each], size=16, batch_size=8))
    unnamed, named = (
        gs.RestorationLoader(cats, batch_size=1, degrade=[default], augment=[gs.GSES(**share)], seed=0).state_dict()
        for share in ({}, {"p": 0.5})
    )
    assert unnamed == named
    assert type(unnamed["settings"]["degrade"][0]["p"]) is float


def test_a_users_function_is_a_step(cats):
    def dimmed(image, rng):
        return image // 2 if image.dtype == np.uint8 else -image

    for record, degraded, _ in whole({cats: 8}, [gs.Downscale(4), gs.Apply(dimmed, p=0.5), gs.JPEG(100)]):
        assert (degraded.max() < 0.53) == ({"step": "Apply"} in record.degrade)
    ((_, degraded, _),), ((_, plain, _),) = whole(cats, [*NOISY, gs.Apply(dimmed)]), whole(cats, NOISY)
    np.testing.assert_array_equal(degraded, -plain)
    with pytest.raises(ZeroDivisionError) as raised:
        whole(cats, [gs.Apply(lambda image, rng: 1 / 0)])
    assert "0.png" in str(raised.value.__notes__)


def assert_same(first, second):
    assert len(first) == len(second) > 0
    for own, other in zip(first, second, strict=True):
        assert own[0] == other[0] and np.array_equal(own[1], other[1]) and np.array_equal(own[2], other[2])


@pytest.mark.parametrize("degrade", [NOISY, gs.recipes.real_esrgan(2)], ids=["noisy", "real_esrgan"])
def test_a_sample_depends_on_neither_batch_nor_threads_nor_storage_nor_cache(tmp_path, cats, cat, degrade):
    options = {"degrade": degrade, "size": 32, "crops": 2, "augment": [gs.GSES(distortions=["glass_blur"]), gs.Flip()]}
    expected = samples({cats: 4}, batch_size=1, num_threads=1, **options)
    assert_same(samples({cats: 4}, batch_size=5, num_threads=3, memory_cache_gb=1, **options), expected)
    assert_same(samples({shards_of(tmp_path, [cat]): 4}, batch_size=12, num_threads=2, **options), expected)


def test_draws_are_fresh_in_training_and_the_same_at_every_pass_in_evaluation(cats):
    for train, count in (True, 6), (False, 3):
        with gs.RestorationLoader({cats: 3}, batch_size=3, degrade=NOISY, train=train) as loader:
            inputs = {each.cpu().numpy().tobytes() for _ in range(2) for degraded, _ in loader for each in degraded}
        assert len(inputs) == count


def test_a_state_resumes_exactly_and_only_under_the_same_chain(cats):
    def opened(degrade):
        return gs.RestorationLoader({cats: 8}, batch_size=2, size=16, degrade=degrade)

    with opened(gs.recipes.real_esrgan(4)) as loader, pickle.loads(pickle.dumps(loader)) as resumed:
        batches = iter(loader)
        next(batches), next(batches)
        resumed.load_state_dict(state := json.loads(json.dumps(loader.state_dict())))
        torch.testing.assert_close(list(resumed), list(batches), rtol=0, atol=0)
    for other in gs.recipes.real_esrgan(2), gs.recipes.real_esrgan(4, sharpen="both"), [gs.Downscale(4)]:
        with pytest.raises(gs.OptionError, match="from another loader"):
            opened(other).load_state_dict(state)
    with pytest.raises(gs.OptionError, match=r"GaussianNoise.sigma was \[25.0, 25.0\]"):
        opened([gs.GaussianNoise(50)]).load_state_dict(opened([gs.GaussianNoise(25)]).state_dict())


def test_distortions_is_short_for_a_chain_of_distort(cats):
    options = {"shards": {cats: 4}, "size": 40, "batch_size": 4, "augment": [gs.GSES(distortions=["snow"])]}
    named = {"distortions": ["motion_blur", "shot_noise"], "severities": [2]}
    assert_same(samples(degrade=[gs.Distort(**named)], **options), samples(degrade=None, **named, **options))


def test_real_and_synthetic_pairs_mix(tmp_path, cats, cat, device):
    real = Pairs(tmp_path, [(90, 101), (30, 70)], 2)
    options = {"size": 40, "batch_size": 3, "device": device}
    mixed = samples({cats: 3, real.shards: 2}, NOISY, **options)
    assert sorted(len(record.degrade) for record, _, _ in mixed) == [0] * 4 + [2] * 3
    for record, degraded, clean in mixed:
        source, (_, _, height, width) = cat if record.degrade else real.clean[record.source], record.window
        np.testing.assert_array_equal(np.round(255 * clean[:height, :width]), expected := source[record.window.slices])
        if record.degrade:
            assert 255 * (degraded - shrunk(clean, 2)).std() == pytest.approx(record.degrade[1]["sigma"], rel=0.1)
        else:
            np.testing.assert_array_equal(np.round(255 * degraded[: height // 2]), negative(expected, 2))
    for degrade, message in (None, "has no pairs"), ([gs.Downscale(4)], "the scale 2, and degrade= gives 4"):
        with pytest.raises(gs.OptionError, match=message):
            samples([real.shards, cats], degrade, **options)
    with pytest.raises(gs.OptionError, match="drop degrade="):
        samples(real.shards, NOISY, **options)


def test_a_large_photo_is_degraded_as_stored_and_then_resized(tmp_path, cat):
    shards, resize = shards_of(tmp_path, [np.tile(cat, (7, 6, 1))]), gs.Resize(exact=100)
    ((_, degraded, clean),) = whole(shards, [gs.JPEG(10)], augment=[resize])
    ((_, *stored),) = whole(shards, [gs.JPEG(10)])
    for image, large in zip((degraded, clean), stored, strict=True):
        assert np.abs(255 * image - resize(np.round(255 * large).astype(np.uint8), seed=0)).max() < 1.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"degrade": [gs.Rescale((0.2, 0.5))]}, "a random size"),
        ({"degrade": [gs.Rescale(0.4)]}, "0.4 of it"),
        ({"degrade": [gs.OneOf(choices=[[gs.Downscale(2)], []])]}, "a random size"),
        ({"degrade": [gs.Flip()]}, "belongs in augment"),
        ({"degrade": "noise"}, "'noise', is none"),
        ({"degrade": [gs.recipes.real_esrgan(4), gs.JPEG(50)]}, "^.{50,300}unpack it"),
        ({"degrade": [lambda image, rng: image]}, "gs.Apply"),
        ({"degrade": {gs.Downscale(2)}}, "in their order"),
        ({"degrade": [gs.Distort(p=0.2)]}, "leave out p"),
        ({"degrade": [gs.Distort(p=0.5)]}, "leave out p"),
        ({"degrade": [gs.Distort(mode="append")]}, "leave out p, mode"),
        ({"degrade": [gs.JPEG(50), gs.Corrupt("fog", 1, at="working")]}, "leave out at"),
        ({"degrade": [gs.Distort(at="working", from_epoch=1)]}, "leave out at"),
        ({"degrade": [gs.JPEG(50), gs.Sharpen(target=True)]}, "only the first step"),
        ({"degrade": NOISY, "distortions": ["fog"]}, "not both"),
        ({"degrade": NOISY, "size": 33}, "multiple of the scale 2"),
        ({"degrade": NOISY, "size": 208, "train": False}, "at most 206"),
        ({"degrade": NOISY, "augment": [gs.HSVJitter()]}, "HSVJitter .* clip=True"),
        ({"degrade": NOISY, "augment": [gs.Affine(degrees=10)]}, "Affine .* clip=True"),
        ({"degrade": NOISY, "augment": [gs.Transform(v2.RandomHorizontalFlip())]}, "Transform .* clip=True"),
        ({"degrade": NOISY, "augment": [gs.JPEG(50)]}, "degrade="),
    ],
)
def test_a_chain_that_cannot_work_is_refused(cats, options, message):
    with pytest.raises(gs.OptionError, match=message):
        gs.RestorationLoader(cats, batch_size=1, **options)


def test_a_lone_distortion_may_spell_out_what_it_does(cats):
    spelt, plain = (whole(cats, [gs.Distort(**given)]) for given in ({"p": 1, "mode": "replace", "at": "working"}, {}))
    np.testing.assert_equal(spelt, plain)


def test_bad_steps_and_too_small_images_are_refused(tmp_path):
    for kind, value in (gs.Downscale, 2.5), (gs.GaussianNoise, (9, 1)), (gs.JPEG, 50.5), (gs.Sinc, 4), (gs.Rescale, 0):
        with pytest.raises(gs.OptionError):
            kind(value)
    for options in {"size": 8}, {"beta": 2}, {"shape": "disk"}, {"p": 2}, {"anisotropic": True}:
        with pytest.raises(gs.OptionError, match=next(iter(options))):
            gs.Blur(1, **options)
    with pytest.raises(gs.OptionError, match="a side of under 4"):
        whole(shards_of(tmp_path, [noise(3, 50)]), [gs.Downscale(4)])


def test_a_gpu_gives_the_cpus_pairs(cats, any_gpu):
    options = {"shards": {cats: 2}, "degrade": [*CHAINS["jpeg"], gs.GaussianNoise(30)], "size": 24, "batch_size": 2}
    for own, expected in zip(samples(device="cuda", **options), samples(**options), strict=True):
        assert own[0] == expected[0]
        np.testing.assert_allclose(own[1], expected[1], atol=1e-5)
        np.testing.assert_array_equal(own[2], expected[2])


def test_weights_decide_among_choices(cats):
    choice = gs.OneOf(choices=[[gs.GaussianNoise(sigma)] for sigma in range(4)], weights=[0, 3, 1, 0])
    sigmas = [record.degrade[0]["sigma"] for record, _, _ in samples({cats: 400}, [choice], size=2, batch_size=200)]
    assert set(sigmas) == {1, 2} and sigmas.count(1) == pytest.approx(300, abs=25)
    for weights in [0, 0], [1, 2, 3], [1, -1]:
        with pytest.raises(gs.OptionError, match="weight"):
            gs.OneOf(choices=[[], []], weights=weights)
