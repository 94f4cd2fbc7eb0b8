"""Models that are given by a path or a name get their own preprocessing, and their classes are matched by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import gses_stream as gs
from gses_stream.evaluate import models
from gses_stream.evaluate.saved import class_matching, hub, processors
from gses_stream.evaluate.saved.model import Classes

FROZEN = Path(__file__).parents[1] / "frozen"
RUNS, FIGURES = FROZEN / "0.6.0", FROZEN / "0.2.1/shards/figures"
QUIET = {"progress": False, "device": "cpu"}
ONE_CELL = {"distortions": ["gaussian_noise"], "severities": [3]} | QUIET


@pytest.fixture(scope="module")
def crops(photo):
    """Their margins around a centre crop are even, so every library crops them alike."""
    return [photo[top : top + 96, left : left + 192].copy() for top in (0, 90, 180) for left in (0, 120, 240)]


def classified(folder, images, labels, classes):
    examples = (gs.Example(image, label=label) for image, label in zip(images, labels, strict=True))
    gs.write_shards(examples, folder, classes=classes, progress=False)
    return folder


def inputs(model, shards, **options):
    seen = []

    def note(_, batch):
        seen.extend(batch[0])
        return batch[1]

    gs.score(model, shards, predict=note, **QUIET | options)
    return torch.stack(seen)


def assert_alike(ours, theirs, level):
    """In any order."""
    assert ours.shape == theirs.shape
    assert (ours[:, None] - theirs).abs().mean((2, 3, 4)).amin(1).max() < level / 2


def settled(model, pixels):
    """An untrained network gives all images one class, unless its batch norms have seen them."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    model.train()(pixels)
    logits = getattr(output := model.eval()(pixels), "logits", output)
    [each for each in model.modules() if isinstance(each, nn.Linear)][-1].bias.data -= logits.mean(0)
    return (logits - logits.mean(0)).argmax(1).tolist()


@pytest.mark.parametrize("names", [None, ["b", "c", "a"]])
def test_a_timm_folder_is_scored_as_timm_predicts(crops, tmp_path, names):
    import timm

    torch.manual_seed(0)
    model, config = timm.create_model("test_resnet", num_classes=3), {"input_size": (3, 32, 32), "crop_pct": 0.8}
    transform = timm.data.create_transform(**timm.data.resolve_data_config(config, model=model))
    labels = settled(model, pixels := torch.stack([transform(Image.fromarray(each)) for each in crops]))
    timm.models.save_for_hf(model, tmp_path / "model", {"label_names": names}, data_config=config)
    ours = ["abc".index(names[label]) for label in labels] if names else labels
    shards = classified(tmp_path / "shards", crops, ours, list("abc"))
    assert_alike(inputs(tmp_path / "model", shards), pixels, 2 / 255)
    assert len(set(labels)) > 1 and gs.score(str(tmp_path / "model"), shards, **QUIET)["top-1"] == 100
    assert inputs(tmp_path / "model", shards, size=48).shape[2:] == (48, 48)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 48}}),
        ("ConvNext", {"size": {"shortest_edge": 56}, "crop_pct": 0.875}),
        ("DeiT", {"size": {"height": 40, "width": 40}, "crop_size": {"height": 32, "width": 32}}),
        ("Bit", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}, "do_normalize": False}),
        ("Levit", {}),
        ("ViT", {"do_resize": False}),
    ],
)
def test_a_loader_prepares_images_as_a_processor_does(crops, tmp_path, kind, settings):
    import transformers

    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    ours = inputs(
        nn.Identity(), classified(tmp_path, crops, [0] * 9, ["a"]), **processors.classifiers_options(processor)
    )
    level = 1 / 255 / (min(processor.image_std) if processor.do_normalize else 1)
    assert_alike(ours, processor(crops, return_tensors="pt").pixel_values, level)


def test_a_processor_that_swaps_the_channels_is_refused():
    from transformers import MobileViTImageProcessor

    with pytest.raises(gs.OptionError, match="cannot prepare images as this model's MobileViT"):
        processors.classifiers_options(MobileViTImageProcessor())


def test_a_transformers_classifier_needs_its_processor_and_all_its_weights(crops, tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(id2label={0: "B", 1: "A"}, **sizes))
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    labels = settled(model, processor(crops, return_tensors="pt").pixel_values)
    shards = classified(tmp_path / "shards", crops, [1 - each for each in labels], ["a", "b"])
    model.save_pretrained(folder := tmp_path / "model")
    with pytest.raises(gs.DataError, match="image processor too"):
        gs.score(folder, shards)
    processor.save_pretrained(folder)
    assert len(set(labels)) == 2 and gs.score(folder, shards, **QUIET)["top-1"] == 100
    model.save_pretrained(folder, state_dict={k: v for k, v in model.state_dict().items() if "classifier" not in k})
    with pytest.raises(gs.DataError, match="lacks weights"):
        gs.score(folder, shards)


def test_a_transformers_detector_finds_what_its_pipeline_finds(crops, tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.YolosConfig(
        image_size=[64, 64], num_detection_tokens=4, initializer_range=0.3, id2label=dict(enumerate("xyz")), **sizes
    )
    model = transformers.YolosForObjectDetection(config).eval()
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 48, "longest_edge": 200})
    for each in model, processor:
        each.save_pretrained(tmp_path / "model")

    def example(image):
        output = model(**processor(image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(output, 0, [image.shape[:2]])
        boxes = torchvision.ops.clip_boxes_to_image(found["boxes"].detach(), image.shape[:2])
        return gs.Example(image, boxes=boxes, labels=2 - found["labels"])

    gs.write_shards(map(example, [*crops[:3], crops[3][:, :96]]), tmp_path / "shards", classes=list("zyx"))
    assert gs.score(tmp_path / "model", tmp_path / "shards", **QUIET)["mAP50"] > 99


def test_code_that_comes_with_a_model_is_not_run(scenes, tmp_path):
    code = {"AutoConfig": "own.Config", "AutoModelForObjectDetection": "own.Model"}
    config = {"architectures": ["OwnForObjectDetection"], "model_type": "own", "auto_map": code}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "DetrImageProcessor"}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(gs.DataError, match="custom code"):
        gs.score(tmp_path, scenes.shards)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "typo", ["yolo11n.pt", "a/best.pt", "mine/typo", "runs/typo", "a/b/c", "./a", "no_such_net", Path("timm/resnet18")]
)
def test_a_mistyped_path_is_not_looked_up(scenes, tmp_path, monkeypatch, typo):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "load", lambda *_: pytest.fail("it was taken for a name"))
    Path("mine").mkdir()
    with pytest.raises(gs.DataError, match="does not exist"):
        gs.score(typo, scenes.shards)


def test_timms_short_names_are_completed():
    assert hub.full_name("resnet18") == hub.full_name("resnet18.a1_in1k") == "timm/resnet18.a1_in1k"


def match(classes, *names, used=lambda _: True):
    return class_matching.matched(classes, dict(enumerate(names)), used)


@given(st.permutations(["a", "A", "sofa", "7", "traffic light", "tv"]), st.integers(1, 6))
def test_any_subset_in_any_order_is_matched(order, count):
    own = {2 * place + 1: name for place, name in enumerate(["a", "A", "sofa", "7", "traffic light", "tv"])}
    matches = match(Classes(own), *order[:count])
    assert {ours: own[theirs] for theirs, ours in matches.items()} == dict(enumerate(order[:count]))


def test_imagenets_classes_are_matched_by_id_name_or_synonym():
    imagenet = hub._imagenet()
    assert match(imagenet, "n02102040", "Tench", "carassius_auratus") == {217: 0, 0: 1, 1: 2}
    assert match(imagenet, *map(str, range(1000))) == {label: label for label in range(1000)}
    assert match(imagenet, "unicorn", "tench", used=bool) == {0: 1}
    for names, message in [
        (["crane"], "may be any of"),
        (["tench", "n01440764"], "are both"),
        (["0", "1"], "no class named '0', '1'"),
    ]:
        with pytest.raises(gs.OptionError, match=message):
            match(imagenet, *names)


def test_only_a_model_without_names_is_matched_by_order():
    assert match(Classes.unnamed(range(1, 3)), "a", "b") == {1: 0, 2: 1}
    with pytest.raises(gs.OptionError, match="3 classes without names"):
        match(Classes.unnamed(range(3)), "a", "b")
    for own in ["cat", "dog"], ["3", "7"]:
        with pytest.raises(gs.OptionError, match="no class named"):
            match(Classes(dict(enumerate(own))), "3", "9")


def test_numbers_that_a_model_has_as_names_are_matched_as_names():
    numbers = [*map(str, range(12))]
    own = dict(enumerate(sorted(numbers)))  # as ImageFolder orders them
    assert match(Classes(own), *numbers) == {label: int(name) for label, name in own.items()}


def test_a_model_fits_its_own_shards_though_two_classes_have_one_name():
    assert match(Classes({1: "car", 2: "bus", 3: "car"}), "car", "bus", "car") == {1: 0, 2: 1, 3: 2}


def test_a_frozen_restorers_run_brings_its_scale_and_convention(scenes):
    score = gs.score(RUNS / "restorer", FIGURES, **QUIET)
    assert score["PSNR"] == pytest.approx(18.69, abs=0.01)
    assert score.convention[:2] == (True, 2)
    assert gs.score(RUNS / "restorer/model.pt", scenes.shards, y_channel=False, **QUIET).convention[:2] == (False, 2)
    with pytest.raises(gs.OptionError, match="has the scale 2"):
        gs.score(RUNS / "restorer", FIGURES.with_name("pairs"))


@pytest.mark.parametrize("architecture", ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"])
def test_a_detector_with_a_pretrained_backbone_is_rebuilt_without_a_download(
    scenes, tmp_path, monkeypatch, architecture
):
    weights = torchvision.models.mobilenet_v3_large().state_dict()
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: weights)
    trained = torchvision.models.get_model(architecture, num_classes=4)
    monkeypatch.setattr(
        "torchvision.models._api.load_state_dict_from_url", lambda *_, **__: pytest.fail("weights were fetched")
    )
    run = shutil.copytree(RUNS / "detector", tmp_path / "run")
    (run / "model.json").write_text(
        json.dumps(json.loads((run / "model.json").read_text()) | {"architecture": architecture})
    )
    torch.save(trained.state_dict(), run / "model.pt")
    with gs.DetectionLoader(data := gs.Dataset(scenes.shards).select([1]), batch_size=1, train=False) as loader:
        (expected,) = trained.eval()([each.cpu() for each in next(iter(loader))[0]])
    found = []

    def predict(model, batch):
        found.extend(model(batch[0]))
        # A saved run carries on only with the same layers.
        assert (models.layers(model), models.fingerprint(model)) == (
            models.layers(trained),
            models.fingerprint(trained),
        )
        return found

    gs.score(run, data, predict=predict, **QUIET)
    torch.testing.assert_close(found[0], expected)
    with pytest.raises(gs.OptionError, match="leave format= out"):
        gs.score(run, data, format="yolo")
    with pytest.raises(gs.OptionError, match="is a detector"):
        gs.score(run, classified(tmp_path / "other", [np.zeros((9, 9, 3), np.uint8)], [0], ["a"]))


def test_a_torchvision_detector_does_not_shrink_a_large_photos_noise_away(tmp_path):
    from test_evaluate import detector

    example = gs.Example(np.full((1300, 1400, 3), 128, np.uint8), boxes=[[4, 4, 300, 300]], labels=[0])
    gs.write_shards([example], tmp_path, classes=["a"])
    model, inputs = detector(2), []
    model.transform.min_size, model.transform.max_size = (650,), 1333
    model.backbone.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0, :, :650, :700]))

    def noise(score, **options):
        score(model, tmp_path, **options)
        return float(inputs[-1][0].std()) * 0.229

    assert gs.robustness(model, tmp_path, **ONE_CELL).at == "working"
    assert noise(gs.robustness, **ONE_CELL) == pytest.approx(0.18, rel=0.05)
    assert noise(gs.score, augment=[gs.Corrupt("gaussian_noise", 3)], **QUIET) == pytest.approx(0.18, rel=0.05)
    assert noise(gs.robustness, at="stored", **ONE_CELL) == pytest.approx(0.09, rel=0.05)
