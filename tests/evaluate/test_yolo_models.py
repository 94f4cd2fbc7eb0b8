"""Models whose `train` starts a training run. Ultralytics patches other libraries, so it gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gses_stream as gs

ONE_CELL = {"distortions": ["contrast"], "severities": [5], "progress": False}


def test_a_method_that_trains_is_never_called_and_one_that_sets_a_mode_is(scenes):
    class Learner(nn.Identity):
        def train(self, loader=None):
            raise AssertionError("a training run was started")

    class Merging(nn.Identity):
        def train(self, flag=True):
            modes.append(flag)
            return super().train(flag)

    modes, model = [], nn.Sequential(Learner(), Merging())
    gs.robustness(model, scenes.shards, task="restoration", **ONE_CELL)
    assert modes == [False, True] and all(module.training for module in model.modules())
    assert model[0].train.__func__ is Learner.train


def test_ultralytics_models_are_scored_and_never_trained(tmp_path):
    local = {"YOLO_CONFIG_DIR": str(tmp_path), "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"}
    subprocess.run([sys.executable, __file__], cwd=tmp_path, env=os.environ | local, check=True, timeout=300)
    assert gs.Robustness.load(tmp_path / "yolo11n").clean["mAP"] > 99


def own_detections(path, images):
    """As examples: what Ultralytics' own `predict` is surest of in each image."""
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    results = YOLO(path).predict(pixels, conf=0.001, device="cpu", verbose=False)
    bar = torch.cat([each.boxes.conf for each in results]).sort(descending=True).values[5]
    for image, result in zip(images, results, strict=True):
        rows = result.boxes.data[result.boxes.conf >= bar]
        yield gs.Example(image, boxes=rows[:, :4], labels=rows[:, 5].long())


def score_yolo(name, task):
    torch.manual_seed(0)
    images, fresh = np.random.default_rng(0).integers(0, 256, (4, 64, 64, 3), np.uint8), YOLO(f"{name}.yaml").model
    fresh = type(fresh)(f"{name}.yaml", nc=1, verbose=False)  # `predict` gives a box one class, and validation several
    for module in fresh.modules():
        if isinstance(module, nn.BatchNorm2d):  # or an untrained model gives every place one score
            module.momentum = 1
        elif isinstance(module, nn.Conv2d) and module.out_channels == 4 and module.bias is not None:
            module.weight.data /= 20  # or YOLO26 puts boxes outside the image, which only `predict` leaves out
            module.bias.data.fill_(0.5)
    fresh(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    torch.save({"model": fresh, "train_args": {"imgsz": 64, "task": task}}, path := Path(f"{name}-own.pt"))
    model = YOLO(path)
    gs.write_shards(own_detections(path, images), shards := f"{name}-shards", classes=list(model.names.values()))
    run = gs.robustness(model, shards, out=name, **ONE_CELL)
    assert run.settings["size"] == 64 and run.clean["mAP"] > 99, run
    assert gs.robustness(model, shards, out=name, **ONE_CELL) == run  # so the weights are as they were
    assert gs.robustness(path, shards, out=name, **ONE_CELL) == run
    return model, shards


def score_classifier():
    """On shards that order the classes otherwise, from a file whose name Ultralytics would change and then fetch."""
    from ultralytics.nn.tasks import ClassificationModel

    torch.manual_seed(0)
    blocks = np.random.default_rng(0).integers(0, 256, (12, 2, 4, 3), np.uint8)
    images, fresh = blocks.repeat(16, 1).repeat(16, 2), ClassificationModel("yolo11n-cls.yaml", nc=3, verbose=False)
    for module in fresh.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    fresh(torch.from_numpy(images[:, :, 16:48]).permute(0, 3, 1, 2) / 255)
    fresh.names = dict(enumerate("abc"))
    torch.save({"model": fresh, "train_args": {"imgsz": 32, "task": "classify"}}, "cls.pt")
    results = YOLO("cls.pt").predict([each[..., ::-1] for each in images], device="cpu", verbose=False)
    labels = [2 - each.probs.top1 for each in results]
    assert len(set(labels)) > 1
    examples = (gs.Example(image, label=label) for image, label in zip(images, labels, strict=True))
    gs.write_shards(examples, "cba", classes=list("cba"))
    assert gs.score(Path("cls.pt").rename("yolov5n.pt"), "cba", progress=False)["top-1"] == 100
    Path("damaged.pt").write_text("no pickle")
    with pytest.raises(gs.DataError, match=r"damaged\.pt cannot be loaded as an Ultralytics checkpoint"):
        gs.score("damaged.pt", "cba")


if __name__ == "__main__":
    from ultralytics import YOLO

    started = []
    YOLO.train = lambda *arguments, **options: started.append(arguments)
    score_classifier()
    score_yolo("yolo26n-seg", "segment")
    model, shards = score_yolo("yolo11n", "detect")
    for holder in model, nn.Sequential(model):
        gs.robustness(holder, shards, predict=lambda _, batch: [torch.zeros(0, 6)] * len(batch[0]), **ONE_CELL)
    assert not model.training and "training" not in vars(model)
    with pytest.raises(gs.OptionError, match="stride, 32, not 100"):
        gs.robustness(model, shards, size=100, **ONE_CELL)
    with pytest.raises(gs.OptionError, match="pass the YOLO itself"):
        gs.robustness(model.model, shards, **ONE_CELL)
    with pytest.raises(gs.OptionError, match="pass predict="):
        gs.robustness(YOLO("yolo11n-cls.yaml"), shards, **ONE_CELL)
    gs.write_shards(
        [gs.Example(np.zeros((9, 9, 3), np.uint8), boxes=[[0, 0, 5, 5]], labels=[0])], "ab", classes=["a", "b"]
    )
    model.model.names = {0: "b", 1: "a"}
    with pytest.raises(gs.OptionError, match=r"'a' is the label 1 to the model.*model\.model\.names"):
        gs.robustness(model, "ab", **ONE_CELL)
    assert not started
