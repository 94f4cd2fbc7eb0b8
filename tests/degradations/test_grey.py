"""A restorer's input gets grey noise if its whole image is grey, and only then."""

import io
import json
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from degrading import samples
from PIL import Image

import gses_stream as gs
from gses_stream.limits import MAX_SIDE
from gses_stream.store import layout
from gses_stream.store.grey import is_grey_file
from gses_stream.store.opening import open_files
from gses_stream.store.reader import StoredDataset

NOISE = {"distortions": ["gaussian_noise"], "severities": [1]}
ALL = {"p": 1, "mode": "replace"}
HARMLESS = [gs.Downscale(1)]


def encoded(pixels, kind, mode=None, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, kind, **options)
    return file.getvalue()


def files():
    """The colour lies in one corner, far from the first rows and from the middle."""
    grey = np.random.default_rng(0).integers(100, 156, (150, 140), np.uint8)
    rgb, deep = grey[..., None].repeat(3, 2), 257 * grey[..., None].repeat(3, 2).astype(np.uint16)
    patched, speck, deep_speck = rgb.copy(), rgb.copy(), deep.copy()
    patched[-6:, -6:, 0], speck[-2, -3, 2], deep_speck[-2, -3, 0] = 255, 0, deep[-2, -3, 0] + 1
    kinds = "PNG", "JPEG", "BMP", "TIFF"
    return {
        **{f"grey-one-{kind}": encoded(grey, kind) for kind in kinds},
        **{f"grey-three-{kind}": encoded(rgb, kind) for kind in kinds},
        **{f"colour-{kind}": encoded(patched, kind) for kind in kinds},
        "grey-progressive": encoded(rgb, "JPEG", progressive=True),
        "grey-palette": encoded(grey, "PNG", "P"),
        "grey-deep": bytes(imagecodecs.png_encode(deep)),
        "colour-progressive": encoded(patched[::-1], "JPEG", progressive=True),
        "colour-palette": encoded(patched, "GIF"),
        "colour-speck": encoded(speck, "PNG"),
        "colour-deep": bytes(imagecodecs.png_encode(deep_speck)),
        "colour-first-png": encoded(patched[::-1], "PNG"),
        "colour-first-jpeg": encoded(patched[::-1], "JPEG"),
    }


def unmark(shards):
    """As releases before 0.6.0 wrote them."""
    manifest = json.loads((shards / layout.MANIFEST).read_text())
    manifest.pop("grey", None)
    if manifest["index"].pop("index-grey.npy", None):
        (shards / "index-grey.npy").unlink()
    (shards / layout.MANIFEST).write_text(json.dumps(manifest))


def written(folder, names, **options):
    every = files()
    gs.write_shards([gs.Example(every[name], name=name) for name in names or every], folder, **options)
    return folder


def has_grey_noise(degraded, clean):
    noise = 255 * (degraded - clean)
    assert noise.std() > 10
    return np.ptp(noise, axis=2).max() < 1e-3


@pytest.mark.parametrize("is_marked", [True, False])
@pytest.mark.parametrize("options", [{}, {"storage": "tiles"}])
def test_every_kind_of_file_is_judged_by_all_its_pixels(tmp_path, options, is_marked):
    shards = written(tmp_path, None, **options)
    if not is_marked:
        unmark(shards)
    dataset = StoredDataset(open_files(shards))
    numbers = np.arange(len(dataset)).repeat(2)[::-1]
    for some in numbers[:9], numbers:
        assert dataset.are_grey(some).tolist() == [name.startswith("grey") for _, name in dataset.names(some)]


@pytest.mark.parametrize(("width", "is_read"), [(MAX_SIDE, True), (MAX_SIDE + 1, False)])
def test_a_file_past_the_size_limit_is_left_to_the_loaders_decoder(width, is_read):
    content = encoded(np.zeros((9, width), np.uint8), "PNG")
    assert is_grey_file(np.frombuffer(content, np.uint8)) == is_read


@pytest.mark.parametrize(("storage", "is_marked"), [("original", True), ("original", False), ("tiles", False)])
@pytest.mark.parametrize(
    ("degrade", "augment"),
    [
        ([gs.GaussianNoise(20)], []),
        ([gs.Distort(**NOISE)], []),
        ([*HARMLESS, gs.Distort(**NOISE)], []),
        (HARMLESS, [gs.GSES(tau=1, **ALL, **NOISE)]),
        (HARMLESS, [gs.Distort(at="output", **ALL, **NOISE)]),
    ],
)
def test_a_colourless_crop_of_a_colour_photo_gets_colour_noise(tmp_path, degrade, augment, storage, is_marked):
    shards = written(tmp_path, ["grey-one-PNG", "grey-three-JPEG", "colour-JPEG", "colour-PNG"], storage=storage)
    if not is_marked:
        unmark(shards)
    crops = samples(shards, degrade, augment=augment, size=16, crops=2, batch_size=8, seed=0)
    assert sum(not np.ptp(clean, axis=2).any() for _, _, clean in crops) == 8
    for record, degraded, clean in crops:
        assert has_grey_noise(degraded, clean) == record.source.startswith("grey")


def test_a_pairs_input_decides_and_a_mixture_keeps_each_datasets_marks(tmp_path):
    every = files()
    pairs = {"grey-input": ("grey-three-PNG", "colour-PNG"), "colour-input": ("colour-PNG", "grey-one-PNG")}
    examples = [gs.Example(every[low], clean=every[high], name=name) for name, (low, high) in pairs.items()]
    gs.write_shards(examples, tmp_path / "pairs")
    alike = [written(tmp_path / name, [name]) for name in ("grey-three-PNG", "colour-PNG")]
    assert not any((each / "index-grey.npy").exists() for each in alike)
    crops = samples([tmp_path / "pairs", *alike], HARMLESS, augment=[gs.Distort(**ALL, **NOISE)], size=16, seed=0)
    assert len(crops) == 4
    for record, degraded, clean in crops:
        assert has_grey_noise(degraded, clean) == record.source.startswith("grey")


def test_a_grey_image_keeps_a_colour_that_a_step_has_given_it(tmp_path):
    tint = gs.Apply(lambda image, rng: image // np.uint8([1, 2, 4]))
    ((_, degraded, _),) = samples(written(tmp_path, ["grey-one-PNG"]), [tint, gs.Corrupt("pixelate", 1)], size=16)
    np.testing.assert_allclose(255 * degraded.mean(axis=(0, 1)), [128, 64, 32], atol=4)


def test_the_frozen_marks_of_grey_images_are_read():
    """Their files and the values here never change: they stand for what users have stored."""
    folder = Path(__file__).parents[2] / "shards" / "frozen-v2-grey"
    assert gs.verify(folder) == []
    found = {each.source: has_grey_noise(*pair) for each, *pair in samples(folder, [gs.GaussianNoise(20)], train=False)}
    assert found == {"one-channel.png": True, "three-channels.png": True, "one-red-pixel.png": False}
