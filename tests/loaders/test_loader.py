import json
import shutil
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loading import BOTH, drain, fingerprints, flip_a_bit
from PIL import Image
from scenes import Scenes, let_any_file_through, levels, painted_box

import gses_stream as gs


def test_evaluation_yields_the_stored_pixels_and_labels(scenes, device):
    with gs.DetectionLoader(scenes.shards, batch_size=6, train=False, device=device) as loader:
        batches = list(loader)
        samples = drain(loader)
    assert [len(images) for images, _ in batches] == [6, 6, 6, 2] and len(loader) == 4
    assert {(image.dtype, image.device.type) for image in batches[0][0]} == {(torch.float32, device)}
    assert sorted(record.source for record, _, _ in samples) == sorted(scenes.pixels)
    ids = {image["file_name"]: image["id"] for image in scenes.coco["images"]}
    for record, image, target in samples:
        np.testing.assert_array_equal(image, scenes.pixels[record.source])
        assert (record.distortion, record.severity, target["image_id"]) == (None, None, ids[record.source])
        objects = [each for each in scenes.coco["annotations"] if each["image_id"] == target["image_id"]]
        assert target["boxes"].tolist() == [[x, y, x + w, y + h] for x, y, w, h in (each["bbox"] for each in objects)]
        assert [loader.class_ids[label - 1] for label in target["labels"]] == [each["category_id"] for each in objects]
        assert target["boxes"].shape == (len(objects), 4)
        assert (target["boxes"].dtype, target["labels"].dtype) == (torch.float32, torch.int64)
        assert target["boxes"].device.type == device
    # Later batches have not overwritten the first pass.
    assert all((levels(image) == again).all() for image, (_, again, _) in zip(batches[0][0], samples, strict=False))


@pytest.mark.parametrize(("mode", "originals"), [("append", 20), ("replace", 5)])
def test_three_quarters_of_a_new_samples_pixels_are_mutated(scenes, device, mode, originals):
    with gs.DetectionLoader(scenes.shards, batch_size=4, augment=[gs.GSES(p=0.75, mode=mode)], device=device) as loader:
        samples = drain(loader)
    assert Counter(record.distortion for record, _, _ in samples) == {None: originals} | dict.fromkeys(
        gs.DISTORTIONS, 1
    )
    for record, image, _ in samples:
        stored = scenes.pixels[record.source]
        changed = (image != stored).any(axis=2).mean()
        if record.distortion is None:
            assert changed == 0
            continue
        # A selected pixel can land on its old value. The operator alone shows how often.
        always = gs.GSES(distortions=[record.distortion], severities=[record.severity], tau=1)(stored, seed=0)
        assert changed == pytest.approx(0.75 * (always != stored).any(axis=2).mean(), abs=0.035)
        error, expected_error = (np.abs(each.astype(int) - stored).mean() for each in (image, always))
        assert error == pytest.approx(0.75 * expected_error, rel=0.25)


def test_gses_runs_before_the_resize(tmp_path, device):
    scenes = Scenes(tmp_path).add("grey.png", np.full((64, 64, 3), 100, np.uint8)).convert()
    gses = gs.GSES(p=1, mode="replace", distortions=["brightness"], severities=[4], bandwidth=0)
    options = {"device": device, "labels": gs.Labels(allow_no_objects=True)}
    with gs.DetectionLoader(scenes.shards, batch_size=1, size=32, augment=[gses], **options) as loader:
        ((_, image, _),) = drain(loader)
    assert np.unique(image).tolist() == [100, 126, 151, 177, 202]  # none to four of four pixels lifted by 102


@settings(max_examples=25)
@given(size=st.none() | st.integers(64, 200), seed=st.integers(0, 99), form=st.sampled_from(["torchvision", "yolo"]))
def test_boxes_stay_on_their_objects(scenes, device, size, seed, form):
    size = size // 32 * 32 if size and form == "yolo" else size
    options = {"size": size, "augment": [gs.Flip()], "seed": seed, "format": form, "device": device}
    found = 0
    with gs.DetectionLoader(scenes.shards, batch_size=7, **options) as loader:
        for batch in loader:
            if form == "yolo":
                centres, sides = (
                    batch["bboxes"].cpu().view(-1, 2, 2) * torch.tensor(batch["img"].shape[:1:-1])
                ).unbind(1)
                boxes = torch.cat([centres - sides / 2, centres + sides / 2], dim=1)
                objects = zip(batch["img"][batch["batch_idx"].long()], batch["cls"][:, 0], boxes, strict=True)
            else:
                objects = (
                    (image, label - 1, box)
                    for image, target in zip(*batch, strict=True)
                    for label, box in zip(target["labels"], target["boxes"], strict=True)
                )
            for image, channel, box in objects:
                np.testing.assert_allclose(
                    box.cpu(), painted_box(levels(image), int(channel)), atol=1.7 if size else 1e-4
                )
                found += 1
    assert found == len(scenes.coco["annotations"])


@pytest.mark.parametrize("size", [32, 96, 256])
def test_the_letterbox_is_a_centred_bilinear_resize_on_grey(scenes, device, size):
    options = {"size": size, "augment": [gs.Flip(p=1)], "format": "yolo", "device": device}
    with gs.DetectionLoader(scenes.shards, batch_size=20, **options) as loader:
        (batch,) = loader
    assert (batch["img"].shape, batch["img"].dtype) == ((20, 3, size, size), torch.uint8)
    assert batch["cls"].shape == (len(batch["bboxes"]), 1)
    for place, source in enumerate(batch["im_file"]):
        stored = torch.from_numpy(scenes.pixels[source]).permute(2, 0, 1)[None].float()
        assert batch["ori_shape"][place] == stored.shape[2:]
        tall, wide = (round(side * size / max(stored.shape[2:])) for side in stored.shape[2:])
        top, left = (size - tall) // 2, (size - wide) // 2
        assert batch["ratio_pad"][place][1] == (left, top)
        expected = torch.full((3, size, size), 114.0)
        resized = torch.nn.functional.interpolate(stored, (tall, wide), mode="bilinear")[0]
        expected[:, top : top + tall, left : left + wide] = resized.flip(2)
        assert (batch["img"][place].cpu() - expected).abs().max() < 0.51


def test_odd_images_arrive_as_rgb(tmp_path, photo, device):
    picture = Image.fromarray(photo[100:140, 150:210])
    scenes = Scenes(tmp_path).add("dot.png", photo[:1, :1]).add("line.png", photo[:1])
    for name, mode in {
        "g.jpg": "L",
        "c.jpg": "CMYK",
        "p.png": "P",
        "a.png": "RGBA",
        "b.bmp": "RGB",
        "w.webp": "RGB",
    }.items():
        scenes.add(name, picture.convert(mode), quality=95)
    scenes.add("deep.png", np.array(picture.convert("L")).astype(np.uint16) * 257).convert()
    with gs.DetectionLoader(scenes.shards, batch_size=4, device=device, train=False) as loader:
        for record, image, _ in drain(loader):
            expected = picture.convert("L") if record.source == "deep.png" else Image.open(tmp_path / record.source)
            assert np.abs(image.astype(int) - np.array(expected.convert("RGB"))).mean() < 1.5, record.source
    options = {"device": device, "labels": gs.Labels(allow_no_objects=True)}
    with gs.DetectionLoader(scenes.shards, batch_size=4, size=64, augment=[gs.GSES(p=1)], **options) as loader:
        assert [image.shape for _, image, _ in drain(loader)] == [(64, 64, 3)] * 18


def test_class_aware_selection_reaches_a_rare_class_every_epoch(tmp_path):
    scenes = Scenes(tmp_path)
    for number in range(12):
        objects = [{"category_id": category, "bbox": [0, 0, 4, 4]} for category in ([3, 90] if number < 2 else [3])]
        scenes.add(f"{number}.png", np.zeros((8, 8, 3), np.uint8), objects)
    with gs.DetectionLoader(scenes.convert().shards, batch_size=18, augment=[gs.GSES(class_aware=True)]) as loader:
        for _ in range(12):
            assert sum(3 in target["labels"] for record, _, target in drain(loader) if record.distortion) == 1


def test_the_seed_and_the_epoch_decide_everything(scenes, device):
    def epochs(**options):
        with gs.DetectionLoader(scenes.shards, augment=BOTH, device=device, **options) as loader:
            return fingerprints(drain(loader)), fingerprints(drain(loader))

    first, second = epochs(batch_size=4, num_threads=1)
    assert (first, second) == epochs(batch_size=9, num_threads=3)
    assert first != second and first != epochs(batch_size=4, seed=1)[0]
    with gs.DetectionLoader(scenes.shards, batch_size=4, augment=BOTH, device=device) as loader:
        drain(loader, steps=1)
        loader.set_epoch(1)
        assert fingerprints(drain(loader)) == second


def test_ranks_together_make_the_epoch(scenes, monkeypatch):
    with gs.DetectionLoader(scenes.shards, batch_size=8, augment=BOTH) as loader:
        whole = fingerprints(drain(loader))
    monkeypatch.setenv("WORLD_SIZE", "4")
    for rank in range(4):
        monkeypatch.setenv("RANK", str(rank))
        with gs.DetectionLoader(scenes.shards, batch_size=2, augment=BOTH) as loader:
            samples = drain(loader)
        assert (len(loader), len(samples)) == (4, 8)
        assert fingerprints(samples) == whole[rank::4]


def test_an_evaluation_rank_may_have_nothing(scenes):
    with gs.DetectionLoader(scenes.shards, batch_size=2, train=False, rank=25, world_size=30) as loader:
        assert (len(loader), list(loader)) == (0, [])


@pytest.mark.parametrize("steps", range(1, 6))
def test_a_state_resumes_at_any_step_with_another_batch_size(scenes, steps):
    with gs.DetectionLoader(scenes.shards, batch_size=7, augment=BOTH) as loader:
        epochs = [fingerprints(drain(loader)) for _ in range(2)]
        loader.set_epoch(0)
        for _ in zip(range(steps), loader, strict=False):
            state = json.loads(json.dumps(loader.state_dict()))
        rest = epochs[0][7 * steps :] or epochs[1]
    assert len(rest) == (30 - 7 * steps if steps < 5 else 30)
    with gs.DetectionLoader(scenes.shards, batch_size=4, augment=BOTH) as loader:
        iter(loader)
        loader.load_state_dict(state)
        loader.set_epoch(state["epoch"])
        assert fingerprints(drain(loader)) == rest


def test_evaluation_starts_over_unless_it_is_resumed(scenes):
    with gs.DetectionLoader(scenes.shards, batch_size=6, train=False) as loader:
        drain(loader, steps=1)
        state = loader.state_dict()
        assert len(drain(loader)) == 20
        loader.load_state_dict(state)
        assert len(drain(loader)) == 14


def test_a_state_from_other_settings_is_refused_with_both_values(scenes):
    state = gs.DetectionLoader(scenes.shards, batch_size=2, augment=[gs.GSES(tau=0.5)]).state_dict()
    loader = gs.DetectionLoader(scenes.shards, batch_size=2, augment=[gs.GSES()])
    with pytest.raises(gs.OptionError, match=r"GSES\.tau was 0\.5 and is now 0\.75"):
        loader.load_state_dict(state)
    with pytest.raises(gs.OptionError, match="not a loader's state"):
        loader.load_state_dict({"model": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"size": (4, 4.5)}, "size must be a whole number"),
        ({"format": "coco"}, "torchvision, yolo"),
        ({"augment": [gs.GSES]}, "must list operators"),
        ({"augment": [gs.Flip(), gs.Flip()]}, "same kind"),
        ({"augment": [gs.GSES()], "train": False}, "cannot append"),
        ({"rank": 2, "world_size": 2}, "rank must be"),
        ({"world_size": 2}, "needs rank"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "torch sees"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_options_are_refused(scenes, options, message):
    with pytest.raises(gs.OptionError, match=message):
        gs.DetectionLoader(scenes.shards, **{"batch_size": 2} | options)


def test_a_gpu_without_cupy_says_what_to_install(scenes, monkeypatch):
    for name, value in {"is_available": True, "device_count": 1, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(gs.SetupError, match=r"cupy is not installed.*\[cuda13\].*\[cuda12\]"):
        gs.DetectionLoader(scenes.shards, batch_size=2)


DAMAGE = {
    "is not a folder": shutil.rmtree,
    "holds no shards": lambda folder: (folder / "manifest.json").unlink(),
    "manifest.json is damaged": lambda folder: (folder / "manifest.json").write_text("{"),
    "upgrade gses-stream": lambda folder: (folder / "manifest.json").write_text('{"format":"gses-stream","version":4}'),
    "shard-000001.tar is missing": lambda folder: (folder / "shard-000001.tar").unlink(),
    "shard-000001.tar has 0 bytes": lambda folder: (folder / "shard-000001.tar").write_text(""),
    "index-objects.npy is damaged": lambda folder: flip_a_bit(folder / "index-objects.npy", -3),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_dataset_is_refused_at_once(scenes, tmp_path, message):
    DAMAGE[message](shutil.copytree(scenes.shards, tmp_path / "copy"))
    with pytest.raises(gs.DataError, match=message):
        gs.DetectionLoader(tmp_path / "copy", batch_size=2)


def test_a_flipped_bit_names_its_shard_and_source_at_its_own_step(scenes, tmp_path):
    folder = shutil.copytree(scenes.shards, tmp_path / "copy")
    sound = json.loads((folder / "manifest.json").read_text())["shards"][0]["samples"]
    flip_a_bit(folder / "shard-000001.tar", 700)
    with gs.DetectionLoader(folder, batch_size=1, train=False) as loader:
        with pytest.raises(gs.DataError, match=r"'scene\.\d+\.png' from .*shard-000001\.tar: its checksum"):
            drain(loader)
        assert loader.state_dict()["delivered"] == sound


@pytest.mark.parametrize(
    ("content", "message"), [(b"junk", "'b.png' from .*000.tar: DALI could not decode"), (None, "'b.png'.* decodes to")]
)
def test_an_image_that_dali_reads_differently_is_named(tmp_path, monkeypatch, content, message):
    scenes = Scenes(tmp_path).add("a.png", np.zeros((8, 8), np.uint8)).add("b.png", np.zeros((8, 8), np.uint8))
    Scenes(tmp_path).add("b.png", np.zeros((4, 4), np.uint8))
    if content:
        (tmp_path / "b.png").write_bytes(content)
    let_any_file_through(monkeypatch)
    with gs.DetectionLoader(scenes.convert("--keep-order").shards, batch_size=1, train=False) as loader:
        with pytest.raises(gs.DataError, match=message):
            drain(loader)
        assert loader.state_dict()["delivered"] == 1
