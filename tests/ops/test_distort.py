"""`gs.Distort`, `gs.Corrupt`, the held-out distortions, and the switch to `imagecorruptions`."""

import collections
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import imagecorruptions
import numpy as np
import pytest
import torch
from direct import distorted
from scenes import levels

import gses_stream as gs
from gses_stream.distortions import library

ALL = gs.DISTORTIONS + gs.HELD_OUT_DISTORTIONS
LIBRARY = {"backend": "imagecorruptions"}


@pytest.fixture(scope="module")
def image(photo):
    return np.ascontiguousarray(photo[100:164, 150:230])


def pixels(shards, operator, **options):
    with gs.DetectionLoader(shards, augment=[operator], **{"batch_size": 4, "train": False} | options) as loader:
        return {
            record.source: levels(image).tobytes()
            for images, _ in loader
            for record, image in zip(loader.last_samples, images, strict=True)
        }


def test_the_held_out_are_the_librarys_and_in_no_default():
    assert list(gs.HELD_OUT_DISTORTIONS) == imagecorruptions.get_corruption_names("validation")
    assert not set(gs.HELD_OUT_DISTORTIONS) & {*gs.DISTORTIONS, *gs.Distort().distortions, *gs.GSES().distortions}
    with pytest.raises(gs.OptionError, match="unknown distortion 'spatter'"):
        gs.GSES(distortions=["spatter"])


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("severity", [2, 5])
def test_the_library_gives_what_it_would_after_seeding(image, name, severity):
    np.random.seed(11)
    own_seed = {"seed": 11} if name in ("glass_blur", "impulse_noise") else {}
    expected = imagecorruptions.corrupt(image, severity, name, **own_seed)
    np.testing.assert_array_equal(distorted(library.distortion(name).version, image, severity, 2**40 + 11), expected)


@pytest.mark.parametrize("name", ["gaussian_blur", "saturate", "defocus_blur"])
def test_corrupt_reaches_the_library_on_each_device(image, name, device):
    backend = {} if name in gs.HELD_OUT_DISTORTIONS else LIBRARY
    result = gs.corrupt(torch.tensor(image, device=device), name, severity=3, seed=0, **backend)
    assert result.device.type == device
    np.testing.assert_array_equal(result.cpu().numpy(), imagecorruptions.corrupt(image, 3, name))


def test_the_global_generator_is_left_alone(image):
    np.random.seed(3)
    for name in ALL:
        gs.corrupt(image, name, seed=0, **LIBRARY)
    assert np.random.random() == np.random.RandomState(3).random_sample()


def test_threads_and_the_global_generator_change_nothing(image):
    def corrupted(job):
        return gs.corrupt(image, job[0], severity=3, seed=job[1], **LIBRARY).tobytes()

    def meddle():
        while not done.wait(1e-4):
            np.random.seed(0)

    jobs, done = [(name, seed) for name in ALL for seed in range(3)], threading.Event()
    alone = [*map(corrupted, jobs)]
    with ThreadPoolExecutor(5) as pool:
        pool.submit(meddle)
        try:
            assert [*pool.map(corrupted, jobs)] == alone
        finally:
            done.set()
    assert len(set(alone)) == 3 * 11 + 8  # 11 of the 19 are random


@pytest.mark.parametrize("shape", [(1, 1, 3), (28, 28), (5, 40, 1)])
def test_images_that_the_library_refuses_are_taken(shape):
    small = np.full(shape, 120, np.uint8)
    assert all(gs.corrupt(small, name, severity=4, seed=0, **LIBRARY).shape == shape for name in ALL)
    assert np.abs(gs.corrupt(small, "gaussian_blur", severity=5, seed=0).astype(int) - 120).max() <= 1


def test_spatter_without_a_drop_leaves_the_image():
    grey = np.full((32, 32, 3), 120, np.uint8)
    results = [gs.corrupt(grey, "spatter", seed=seed) for seed in range(40)]
    assert min(each.min() for each in results) >= 119
    assert 0 < sum(np.array_equal(each, grey) for each in results) < 40


@pytest.mark.parametrize(
    "operator", [gs.Corrupt("fog", 3), gs.Corrupt("spatter", 4), gs.Corrupt("glass_blur", 2, **LIBRARY)], ids=repr
)
def test_every_model_sees_the_same_pixels(scenes, operator, device):
    whole = pixels(scenes.shards, operator, num_threads=1, device=device)
    assert all(whole[name] != stored.tobytes() for name, stored in scenes.pixels.items())
    shared = {"batch_size": 3, "num_threads": 3, "world_size": 2, "device": device}
    halves = [pixels(scenes.shards, operator, rank=rank, **shared) for rank in range(2)]
    assert halves[0] | halves[1] == whole
    other_seed = pixels(scenes.shards, operator, seed=1, device=device)
    assert all(whole[name] != other_seed[name] for name in whole)


def test_the_switch_reaches_a_loader(scenes):
    expected = {name: imagecorruptions.corrupt(each, 4, "zoom_blur").tobytes() for name, each in scenes.pixels.items()}
    assert pixels(scenes.shards, gs.Corrupt("zoom_blur", 4, **LIBRARY)) == expected
    assert pixels(scenes.shards, gs.Corrupt("zoom_blur", 4)) != expected


def test_equal_images_get_draws_of_their_own(image, tmp_path):
    gs.write_shards([gs.Example(image, boxes=[]) for _ in range(5)], tmp_path / "same", classes=["thing"])
    assert len(set(pixels(tmp_path / "same", gs.Corrupt("gaussian_noise", 1)).values())) == 5


@pytest.mark.parametrize("options", [{}, {"mode": "replace", "p": 0.3}, {"fixed": True, "class_aware": True}])
def test_distort_has_the_plan_of_gses(scenes, options):
    def plan(kind):
        operator = kind(distortions=["contrast", "shot_noise"], **options)
        with gs.DetectionLoader(scenes.shards, batch_size=8, augment=[operator]) as loader:
            return [record for _ in range(2) for _ in loader for record in loader.last_samples]

    assert plan(gs.Distort) == plan(gs.GSES)


def test_distort_trains_on_whole_distortions_and_on_held_out_ones_if_named(scenes):
    operator, counts = gs.Distort(distortions=["saturate", "contrast"]), collections.Counter()
    with gs.DetectionLoader(scenes.shards, batch_size=8, augment=[operator]) as loader:
        for images, _ in loader:
            for record, image in zip(loader.last_samples, images, strict=True):
                expected = scenes.pixels[record.source]
                if record.distortion:
                    expected = gs.corrupt(expected, record.distortion, severity=record.severity, seed=0)
                np.testing.assert_array_equal(levels(image), expected)
                counts[record.distortion] += 1
    assert counts == {None: 20, "saturate": 5, "contrast": 5}


def test_a_state_is_refused_under_the_other_backend(scenes):
    ours, theirs = (
        gs.DetectionLoader(scenes.shards, batch_size=4, train=False, augment=[gs.Corrupt("fog", 1, **backend)])
        for backend in ({}, LIBRARY)
    )
    with pytest.raises(gs.OptionError, match="backend was 'native'"):
        theirs.load_state_dict(ours.state_dict())


def test_operators_pickle_and_are_checked():
    for operator in gs.Corrupt("snow", 2, **LIBRARY), gs.Distort(p=0.2):
        assert pickle.loads(pickle.dumps(operator)) == operator
    for arguments, message in [
        (("mist", 1), "unknown distortion"),
        (("fog", 6), "severity"),
        ((["fog"], 1), "unknown"),
    ]:
        with pytest.raises(gs.OptionError, match=message):
            gs.Corrupt(*arguments)
    with pytest.raises(gs.OptionError, match="unknown backend 'opencv'"):
        gs.Corrupt("fog", 1, backend="opencv")


def test_without_opencv_only_the_library_fails_and_says_why(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    program = """
import pytest, gses_stream as gs
gs.Distort(), gs.Corrupt("frost", 1)
for make in (lambda: gs.Distort(distortions=["spatter"]), lambda: gs.Corrupt("fog", 1, backend="imagecorruptions")):
    pytest.raises(gs.SetupError, make).match("libGL.so.1.*opencv-python-headless")
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0
