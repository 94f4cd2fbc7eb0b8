"""The adapters for torchvision, Hugging Face and Lightning, in one process."""

import contextlib
import functools
import json
import math
import os
import re
import runpy
import subprocess
import sys

import pytest
import torch
import trainer_runs as runs
from figures import figures
from pairs import Pairs
from trainer_runs import EPOCHS, IMAGES, STEPS

import gses_stream as gs
from gses_stream.trainers import torchvision as adapter
from gses_stream.trainers.scores import CocoScores

os.environ |= runs.OFFLINE


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu():
    """Weights are compared bit for bit, and Lightning would start a process for each GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        yield


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return runs.dataset(tmp_path_factory)


@pytest.fixture(scope="module")
def steps(shards):
    found = runs.plain_steps(runs.loaders(shards)[0])
    assert len(found) == EPOCHS * STEPS and found[:STEPS] != found[STEPS:]
    return found


@pytest.fixture(scope="module")
def val_images(shards):
    return runs.plain_images(runs.loaders(shards)[1])


def same_weights(first, second):
    return all(torch.equal(weights, second[name]) for name, weights in first.items())


def test_seeking_goes_to_a_step_of_an_epoch(shards, steps):
    loader = runs.loaders(shards)[0]
    assert loader.samples_per_epoch == sum(map(len, steps[:STEPS])) == 13
    loader.seek(1, 2)
    assert runs.plain_steps(loader, 1) == steps[STEPS + 2 :]
    with pytest.raises(gs.OptionError, match="step"):
        loader.seek(0, STEPS)


def test_a_missing_trainer_is_named_with_its_extra():
    code = """
import importlib, sys
sys.modules |= dict.fromkeys(["accelerate", "lightning", "transformers", "ultralytics"])
import gses_stream as gs
for name in ("hugging_face", "lightning", "ultralytics"):
    try:
        importlib.import_module(f"gses_stream.trainers.{name}")
    except gs.SetupError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert re.findall(r"pip install '\.\[(\w+)\]'", output) == ["transformers", "lightning", "ultralytics"]


@pytest.mark.parametrize(
    ("model", "score"),
    [("fasterrcnn", "mAP"), ("maskrcnn", "mask_mAP"), ("keypointrcnn", "keypoint_mAP"), ("retinanet", "mAP")],
)
def test_torchvision_trains_validates_and_resumes(model, score, shards, steps, val_images, tmp_path):
    before = runs.run_torchvision(shards, tmp_path, model, crash_at=2)
    early = torch.load(tmp_path / "checkpoint.pt")["model"]
    with pytest.raises(SystemExit, match="already holds a run"):
        runs.run_torchvision(shards, tmp_path, model, resume=False)
    after = runs.run_torchvision(shards, tmp_path, model)
    assert before.steps + after.steps == steps
    assert after.validated == val_images * EPOCHS
    assert [0 <= line[score] <= 1 for line in after.scores] == [True] * EPOCHS
    final = torch.load(tmp_path / "model.pt")
    heads = [name for name in final if name.endswith("weight") and ("predictor" in name or "cls_logits" in name)]
    assert heads and all(final[name].isfinite().all() and not final[name].equal(early[name]) for name in heads)
    if model == "retinanet":  # the others draw their proposals from torch's generator
        runs.run_torchvision(shards, tmp_path / "unbroken", model)
        assert same_weights(final, torch.load(tmp_path / "unbroken/checkpoint.pt")["model"])


@pytest.mark.parametrize(
    ("options", "keeps"),
    [
        ({}, [True, False]),
        ({"recipe": [gs.OneOf(choices=[[], [gs.Resize(longer=70)]])]}, [True, False]),
        ({"recipe": [gs.Flip()]}, [False, False]),
        ({"recipe": [], "size": 72}, [True, True]),
        ({"val_recipe": [gs.Resize(shorter=60)]}, [True, True]),
    ],
)
def test_a_torchvision_model_resizes_only_what_the_loader_has_not(options, keeps, shards):
    train, val = runs.loaders(shards, device="cpu", **options)
    model, sizes = adapter.adapt(runs.tiny_detector("fasterrcnn"), train, val), []
    model.rpn.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].image_sizes))
    for loader, kept in zip((train, val), keeps, strict=True):
        with loader:
            images, targets = next(iter(loader))
        model.train(loader.train)(images, targets)
        assert (sizes[-1] == [image.shape[1:] for image in images]) == kept
    assert model.state_dict().keys() == runs.tiny_detector("fasterrcnn").state_dict().keys()


def test_torchvision_refuses_loaders_that_do_not_fit(shards):
    train, val = runs.loaders(shards)
    swapped = runs.loaders(shards, labels=gs.Labels(classes=["green", "red"]))[1]
    model = runs.tiny_detector("fasterrcnn")
    for arguments, message in [
        ((runs.tiny_detector("fasterrcnn", 2), train), "num_classes=3, not 2"),
        (
            (runs.tiny_detector("fasterrcnn", 8), train, val),
            "num_classes=3, not 8.*source_ids=True. if the model was trained on these",
        ),
        ((runs.tiny_detector("maskrcnn"), train), "masks=True"),
        ((model, val), "train=True"),
        ((model, train, train), "train=False"),
        ((model, train, swapped), "'red' in training and 'green' in validation"),
        ((model, runs.loaders(shards, format="yolo")[0]), 'format="torchvision"'),
        ((model, runs.loaders(shards, output=gs.Output(normalize=True))[0]), "normalises its images itself"),
        ((model, train, runs.loaders(shards, output=gs.Output(dtype="uint8"))[1]), "the same output="),
        ((torch.nn.Linear(1, 1), train), "not a Linear"),
    ]:
        with pytest.raises(gs.OptionError, match=message):
            adapter.adapt(*arguments)


def test_a_coco_head_is_kept_only_for_cocos_classes(tmp_path):
    def loaders(names, **options):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        scenes = figures(folder, 2)
        for category, name in zip(scenes.coco["categories"], names, strict=True):  # their ids are 3 and 7
            category["name"] = name
        return runs.loaders(scenes.convert().shards, **options)

    model, ids = runs.tiny_detector("fasterrcnn", 91), gs.Labels(source_ids=True)
    with pytest.raises(gs.OptionError, match=r"pass labels=gs.Labels\(source_ids=True\)"):
        adapter.adapt(model, *loaders(["car", "train"]))
    adapter.adapt(model, *loaders(["Car", "train"], labels=ids))
    with pytest.raises(gs.OptionError, match="num_classes=3, not 91") as refusal:
        adapter.adapt(model, *loaders(["bird", "car"]))  # as VOC numbers them
    assert "Labels(source_ids=True)" not in str(refusal.value)
    train, val = loaders(["bird", "car"], labels=ids)
    for use in (lambda: adapter.adapt(model, train), lambda: adapter.evaluate(model, val)):
        with pytest.raises(gs.OptionError, match="'bird' is the label 16 to the model, and 3 to the loader"):
            use()
    model.names = {3: "bird", 7: "car"}
    adapter.adapt(model, train, val)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sigmas=0.1"], "for Keypoint R-CNN"),
        (["--model=ssd300_vgg16", "--policy=multiscale"], "would undo --policy"),
        (["--epochs=0"], "at least 1"),
        (["--steps=0"], "at least 1"),
        (["--steps=5", "--epochs=1"], "not allowed with"),
        (["--augment=distort", "--tau=0.5"], "--tau is for"),
        (["--augment=none", "--p=0.5"], "--p for gses or distort"),
    ],
)
def test_the_training_program_refuses_options_that_would_do_nothing(options, message, shards, capsys):
    with pytest.raises(SystemExit):
        runs.run_program("train_coco.py", shards, shards, "--from-scratch", *options)
    assert message in capsys.readouterr().err


def steps_of(shards, out, *options, crash_at=None):
    """Each step's images, and the learning rate that it had."""
    seen, rates, step = runs.Seen(crash_at), [], torch.optim.SGD.step
    options = "--model=retinanet_resnet50_fpn", f"--out={out}", "--save-every=1", "--resume", *options
    with runs.watched_detectors(seen), pytest.MonkeyPatch.context() as patch, contextlib.suppress(runs.Crash):
        patch.setattr(torch.optim.SGD, "step", lambda self: (rates.append(self.param_groups[0]["lr"]), step(self)))
        patch.setattr(gs, "Distort", functools.partial(gs.Distort, distortions=["gaussian_noise"]))
        runs.run_program("train_coco.py", shards, shards, *options)
    return list(zip(seen.steps, rates, strict=True))


def test_equal_steps_have_one_schedule_whatever_the_augmentation(shards, tmp_path):
    taken = [
        steps_of(shards, tmp_path / name, "--steps=13", f"--augment={name}") for name in ("none", "gses", "distort")
    ]
    (images, rates), *others = (zip(*each, strict=True) for each in taken)
    assert len(rates) == 13 and rates[0] < rates[1] and rates[-1] < rates[1] / 50
    assert all(its_rates == rates and its_images != images for its_images, its_rates in others)
    assert taken[1] != taken[2]


def test_a_run_of_exact_steps_resumes_and_its_folder_is_scored(shards, tmp_path):
    total = f"--steps={STEPS + 1}"  # so its last epoch is one batch, as a peek is
    whole = steps_of(shards, tmp_path / "whole", total)
    assert steps_of(shards, tmp_path, total, crash_at=2) + steps_of(shards, tmp_path, total) == whole
    (tmp_path / "model.json").unlink()  # as in a run of 0.5.0
    with pytest.raises(gs.DataError, match="with --resume"):
        gs.score(tmp_path, shards)
    assert len(whole) == STEPS + 1 and not steps_of(shards, tmp_path, total)
    lines = [*map(json.loads, (tmp_path / "scores.jsonl").read_text().splitlines())]
    assert [(line["epoch"], line["steps"]) for line in lines] == [(1, STEPS), (2, STEPS + 1)]
    with runs.watched_detectors(runs.Seen()):
        assert gs.score(tmp_path, shards, batch_size=4)["mAP50"] == pytest.approx(100 * lines[-1]["mAP50"], abs=0.01)


def test_keypoints_are_scored_by_the_tolerances_that_the_dataset_states(shards, tmp_path):
    loader = runs.loaders(runs.yolo_poses(tmp_path), keypoints=True)[1]
    assert CocoScores(loader).keypoint_sigmas.tolist() == runs.STATED_SIGMAS
    assert CocoScores(loader, keypoint_sigmas=runs.SIGMAS).keypoint_sigmas.tolist() == runs.SIGMAS
    with pytest.raises(gs.OptionError, match="keypoint_sigmas would be ignored"):
        CocoScores(runs.loaders(shards)[1], keypoint_sigmas=runs.SIGMAS)


def test_torchvision_refuses_a_model_with_other_keypoints(shards):
    with runs.loaders(shards, keypoints=True)[0] as train:
        model = adapter.adapt(runs.tiny_detector("keypointrcnn", num_keypoints=17), train)
        with pytest.raises(gs.OptionError, match="num_keypoints=3, not 17"):
            model(*next(iter(train)))


def test_the_training_program_refuses_classes_that_only_share_their_ids(shards, tmp_path):
    scenes = figures(tmp_path, 2)
    red, green = scenes.coco["categories"]
    red["name"], green["name"] = "green", "red"
    with pytest.raises(gs.OptionError, match="'red' in training and 'green' in validation"):
        runs.run_torchvision(shards, tmp_path / "run", "fasterrcnn", val=scenes.convert().shards)


def test_one_ranks_share_is_not_scored_as_the_whole(shards):
    loader = runs.loaders(shards, rank=0, world_size=2)[1]
    with pytest.raises(gs.OptionError, match="one of 2 ranks and the job has 1"):
        adapter.evaluate(runs.Oracle(loader), loader)


def test_other_labels_are_scored_on_the_loaders_images(shards):
    truth, loader = runs.loaders(shards)[1].ground_truth(), runs.loaders(shards)[1]
    for each in truth.anns.values():
        each["bbox"][2] *= 0.62
    assert adapter.evaluate(runs.Oracle(loader), loader, truth=truth) == pytest.approx({"mAP": 30, "mAP50": 100})
    truth.imgs.popitem()
    with pytest.raises(gs.OptionError, match="does not list the image"):
        adapter.evaluate(runs.Oracle(loader), loader, truth=truth)


@pytest.mark.parametrize("named", [True, False])
def test_keypoints_are_scored_where_some_objects_have_none(named, tmp_path):
    scenes = figures(tmp_path, 3)
    for category in scenes.coco["categories"][named:]:
        del category["keypoints"]
    for each in scenes.coco["annotations"]:
        if each["category_id"] == 7:
            del each["keypoints"], each["num_keypoints"]
    loader = runs.loaders(scenes.convert().shards, recipe=[], keypoints=True)[1]
    scores = adapter.evaluate(runs.Oracle(loader), loader, keypoint_sigmas=runs.SIGMAS)
    assert scores["keypoint_mAP"] == pytest.approx(100)


def test_right_answers_score_100_and_missing_ones_less(shards):
    loader = runs.loaders(shards, val_recipe=[gs.Resize(shorter=256)], masks=True, keypoints=True)[1]
    scores = adapter.evaluate(runs.Oracle(loader), loader, keypoint_sigmas=runs.SIGMAS)
    assert scores == pytest.approx(
        {kind + name: 100 for kind in ("", "mask_", "keypoint_") for name in ("mAP", "mAP50")}
    )
    partly = adapter.evaluate(runs.Oracle(loader, runs.is_even), loader, keypoint_sigmas=runs.SIGMAS)
    assert all(50 < value < 90 for value in partly.values())
    assert not any(adapter.evaluate(runs.Oracle(loader, lambda _: 0), loader, keypoint_sigmas=runs.SIGMAS).values())
    with pytest.raises(gs.OptionError, match="3 keypoint_sigmas, not 17"):
        adapter.evaluate(runs.Oracle(loader), loader)


def test_a_letterbox_leaves_no_image_out_of_the_score(shards):
    plain, boxed = (runs.loaders(shards, **options)[1] for options in ({}, {"size": 256}))
    scores = [adapter.evaluate(runs.Oracle(loader, runs.is_even), loader) for loader in (plain, boxed)]
    assert scores[1] == pytest.approx(scores[0]) and scores[0]["mAP"] < 90


def test_a_pass_that_is_cut_short_is_scored_on_its_own_images(shards):
    with runs.loaders(shards)[1] as loader:
        oracle, scores = runs.Oracle(loader), CocoScores(loader)
        answers = oracle(next(iter(loader)))
    scores.add(answers)
    assert scores.compute()["mAP"] == pytest.approx(100)
    for batches, message in [
        ([], "no predictions"),
        ([answers, answers], "added twice"),
        ([None], "one item for each image"),
        ([[{"boxes": [], "labels": []}] * 4], "no 'scores'"),
        ([[each | {"scores": each["scores"] * math.nan} for each in answers]], "NaN"),
    ]:
        with pytest.raises(gs.OptionError, match=message):
            for batch in batches:
                scores.add(batch)
            scores.compute()


@pytest.mark.parametrize(("kind", "accumulation"), [("detr", 1), ("rt-detr", 3)])
def test_hugging_face_trains_validates_and_resumes(kind, accumulation, shards, tmp_path):
    train, val = runs.detr_loaders(shards, kind, device="cpu")
    expected = runs.plain_steps(train)
    run = functools.partial(runs.run_hugging_face, shards, kind=kind, gradient_accumulation_steps=accumulation)
    seen, model = run(tmp_path)
    assert seen.steps == expected
    assert seen.validated == runs.plain_images(val) * EPOCHS
    assert [0 <= score <= 100 for score in seen.scores] == [True] * EPOCHS
    assert not same_weights(dict(runs.tiny_detr(kind, num_labels=2).named_parameters()), model.state_dict())
    updates = -(-STEPS // accumulation)
    for update, done in [(1, accumulation), (updates, STEPS), (updates + 1, STEPS + accumulation)]:
        seen, resumed = run(tmp_path / "again", resume=tmp_path / f"checkpoint-{update}")
        assert seen.steps == expected[done:]
        assert same_weights(model.state_dict(), resumed.state_dict())


def test_hugging_face_ends_with_the_best_weights_if_asked(shards, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "mAP", "save_strategy": "epoch"}
    seen, model = runs.run_hugging_face(shards, tmp_path, "detr", **best)
    assert seen.scores[0] >= seen.scores[1]
    first, last = (type(model).from_pretrained(tmp_path / f"checkpoint-{step}") for step in (STEPS, 2 * STEPS))
    assert same_weights(first.state_dict(), model.state_dict())
    assert not same_weights(last.state_dict(), model.state_dict())


def test_hugging_face_refuses_a_checkpoint_whose_steps_are_other_samples(shards, tmp_path):
    run = functools.partial(runs.run_hugging_face, shards, tmp_path, "detr", max_steps=2)
    first, checkpoint = run()[0].steps, tmp_path / "checkpoint-1"
    with pytest.raises(gs.OptionError, match=r"had 4 samples .* now has 2"):
        run(resume=True, batch_size=2)
    with pytest.raises(gs.OptionError, match="seed was 0 and is now 1"):
        run(resume=checkpoint, loading={"seed": 1})
    halves = run(resume=checkpoint, batch_size=2, gradient_accumulation_steps=2)[0].steps
    assert halves == [first[1][:2], first[1][2:]]
    (checkpoint / "gses_stream.json").unlink()
    with pytest.raises(gs.OptionError, match="ignore_data_skip=True"):
        run(resume=checkpoint)
    assert run(resume=checkpoint, ignore_data_skip=True)[0].steps == first[:1]


@pytest.mark.parametrize("kind", ["detr", "rt-detr"])
def test_hugging_face_scores_right_answers_as_100(kind, shards, tmp_path):
    from gses_stream.trainers.hugging_face import Trainer, label_options

    val = runs.detr_loaders(shards, kind, labels=gs.Labels(source_ids=True))[1]
    truth = {int(labels["image_id"]): labels for batch in val for labels in batch["labels"]}
    model = runs.tiny_detr(kind, **label_options(val))

    def answer(_, __, output):
        output.logits.fill_(-9)[..., 8:] = 0  # DETR's "no object"
        for logits, boxes, sample in zip(output.logits, output.pred_boxes, val.last_samples, strict=True):
            labels = truth[sample.image_id]
            logits[range(len(labels["boxes"])), labels["class_labels"]] = 9
            boxes[: len(labels["boxes"])] = labels["boxes"]

    model.register_forward_hook(answer)
    trainer = Trainer(model, runs.hugging_face_arguments(tmp_path), eval_dataset={"figures": val})
    assert trainer.evaluate()["eval_figures_mAP"] == pytest.approx(100)
    predicted = trainer.predict(val)
    assert predicted.metrics["test_mAP"] == pytest.approx(100)
    sure = [each["image_id"] for each in predicted.predictions if each["score"] > 0.9]
    assert sure == [image_id for image_id, labels in sorted(truth.items()) for _ in labels["boxes"]]


def test_hugging_face_refuses_what_would_go_wrong_silently(shards, tmp_path):
    from gses_stream.trainers.hugging_face import Trainer

    train, val = runs.detr_loaders(shards, "detr")
    model = runs.tiny_detr("detr", num_labels=2)
    for options, message in [
        ({"model": runs.tiny_detr("rt-detr")}, 'format="rt-detr"'),
        ({"model": runs.tiny_detr("detr", id2label={0: "green", 1: "red"})}, "'red' is the label 1 to the model"),
        ({"model": runs.tiny_detr("detr", num_labels=1)}, "num_labels=2, not 1"),
        ({"train_dataset": runs.detr_loaders(shards, "detr", rank=0, world_size=2)[0]}, "rank 0 of 2"),
        ({"model": runs.tiny_detr("detr", num_labels=3)}, "num_labels=2, not 3"),
        ({"train_dataset": [1]}, "not a list"),
        ({"eval_dataset": train}, "train=False"),
        ({"compute_metrics": print}, "compute_metrics"),
        ({"args": runs.hugging_face_arguments(tmp_path, auto_find_batch_size=True)}, "auto_find_batch_size"),
    ]:
        usual = {"model": model, "args": runs.hugging_face_arguments(tmp_path), "eval_dataset": val}
        with pytest.raises(gs.OptionError, match=message):
            Trainer(**usual | {"train_dataset": train} | options)


def test_the_detr_program_trains_and_carries_on(shards, tmp_path, monkeypatch):
    runs.tiny_detr("detr", num_labels=5).save_pretrained(tmp_path / "model")
    monkeypatch.setattr(gs.recipes, "detr", runs.small_detr_recipe)
    for epochs in (1, 2):
        options = [f"--model={tmp_path / 'model'}", f"--out={tmp_path}", f"--epochs={epochs}"]
        output = runs.run_program("train_detr.py", shards, shards, *options)
        assert output.count("'eval_mAP'") == 1
    assert json.loads((tmp_path / "config.json").read_text())["id2label"] == {"0": "red", "1": "green"}
    assert (tmp_path / f"checkpoint-{2 * STEPS}").exists()
    validated = float(re.search(r"'eval_mAP': '?([\d.e-]+)", output)[1])
    assert gs.score(tmp_path, shards, batch_size=4)["mAP"] == pytest.approx(validated, abs=0.1)
    with pytest.raises(SystemExit, match="pass --lr 5e-05"):
        runs.run_program("train_detr.py", shards, shards, *options, "--lr=0.1")


@pytest.mark.parametrize(
    ("saving", "settings"),
    [
        ({"every_n_train_steps": 1}, {}),
        ({"save_on_train_epoch_end": True}, {}),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 2}),
        ({"every_n_train_steps": 1}, {"max_steps": EPOCHS * STEPS, "max_epochs": None}),
    ],
    ids=["after steps", "after epochs", "after validations", "counting steps"],
)
def test_lightning_trains_validates_and_resumes_from_every_checkpoint(
    saving, settings, shards, steps, val_images, tmp_path
):
    seen = runs.run_lightning(shards, tmp_path, saving=saving, **settings)
    val = runs.loaders(shards)[1]
    score = adapter.evaluate(runs.Oracle(val, runs.is_even), val)["mAP"]
    assert seen.steps == steps
    assert seen.scores == pytest.approx([score] * (EPOCHS * STEPS // settings.get("val_check_interval", STEPS)))
    assert seen.validated == val_images * len(seen.scores)
    checkpoints = sorted(tmp_path.glob("step=*.ckpt"))[:-1]
    assert checkpoints
    for checkpoint in checkpoints:
        seen = runs.run_lightning(shards, tmp_path / "again", resume=checkpoint, **settings)
        assert seen.steps == steps[int(checkpoint.stem.removeprefix("step=")) :]
        assert seen.scores and seen.validated == val_images * len(seen.scores)


def test_lightning_starts_each_epoch_afresh_when_it_limits_batches(shards, steps, val_images, tmp_path):
    seen = runs.run_lightning(shards, tmp_path, limit_train_batches=2, num_sanity_val_steps=1)
    assert seen.steps == steps[:2] + steps[STEPS : STEPS + 2]
    assert seen.validated == val_images[:4] + val_images * EPOCHS
    for options, message in [({"batch_size": 2}, "had 4 samples"), ({"seed": 1}, "seed was 0")]:
        with pytest.raises(gs.OptionError, match=message):
            runs.run_lightning(shards, tmp_path, resume=tmp_path / "step=2.ckpt", **options)


def test_lightning_overfits_on_the_same_batches(shards, steps, tmp_path):
    assert runs.run_lightning(shards, tmp_path, overfit_batches=2).steps == steps[:2] * EPOCHS


def test_lightning_takes_other_loaders_and_tests_without_validating(tmp_path):
    import lightning

    from gses_stream.trainers.lightning import DataModule

    seen, pairs = runs.Seen(), Pairs(tmp_path / "pairs", [(40, 60)] * 3).shards
    train, test = (functools.partial(gs.RestorationLoader, pairs, batch_size=2, train=each) for each in (True, False))

    class Restorer(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.mix = torch.nn.Conv2d(3, 3, 1)

        def training_step(self, batch):
            seen.note(batch[0], self.training)
            return (self.mix(batch[0]) - batch[1]).abs().mean()

        validation_step = test_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(max_epochs=EPOCHS, default_root_dir=tmp_path, logger=False)
    data = DataModule(train(), test=test)
    trainer.fit(Restorer(), data)
    trainer.test(datamodule=data, ckpt_path="best")
    assert seen.steps == runs.plain_steps(train())
    assert seen.validated == runs.plain_images(test())
    with pytest.raises(gs.OptionError, match="no val loader"):
        trainer.validate(Restorer(), data)


def test_the_lightning_program_trains_and_carries_on(shards, tmp_path):
    seen = runs.Seen()
    for epochs in (1, 2):
        with runs.watched_detectors(seen):
            options = [
                "--model=fasterrcnn",
                "--size=64",
                f"--out={tmp_path}",
                f"--epochs={epochs}",
                f"--lr={epochs}e-4",
            ]
            runs.run_program("train_lightning.py", shards, shards, *options)
    assert seen.steps == runs.plain_steps(runs.loaders(shards, recipe=[gs.Flip()], size=64)[0])
    assert len(set(seen.validated)) == IMAGES
    assert torch.load(tmp_path / "best.ckpt")["state_dict"]
    assert torch.load(tmp_path / "last.ckpt")["optimizer_states"][0]["param_groups"][0]["lr"] == 2e-4
    with runs.watched_detectors(scored := runs.Seen()):
        gs.score(tmp_path, shards)
    assert scored.validated == seen.validated[-IMAGES:]


@pytest.mark.parametrize("program", ["train_detr.py", "train_lightning.py"])
def test_a_programs_augment_takes_effect_and_cannot_change_within_a_run(program, shards, tmp_path, monkeypatch):
    def run(augment, out):
        seen.clear()
        with runs.watched_detectors(runs.Seen()):
            runs.run_program(program, shards, shards, *model, "--epochs=1", f"--augment={augment}", f"--out={out}")
        return {each.distortion for each in seen}

    def noting(loader):
        batch = next_batch(loader)
        seen.extend(loader.last_samples)
        return batch

    seen, next_batch = [], gs.DetectionLoader._next_batch
    monkeypatch.setattr(gs.DetectionLoader, "_next_batch", noting)
    monkeypatch.setattr(gs, "Distort", functools.partial(gs.Distort, distortions=["contrast"]))
    monkeypatch.setattr(gs.recipes, "detr", runs.small_detr_recipe)
    model = ["--model=retinanet", "--size=64"]
    if program == "train_detr.py":
        runs.tiny_detr("detr").save_pretrained(tmp_path / "model")
        model = [f"--model={tmp_path / 'model'}"]
    assert run("none", tmp_path / "a") == {None}
    assert run("distort", tmp_path / "b") == {None, "contrast"}
    with pytest.raises(gs.GsesError, match="Distort"):
        run("distort", tmp_path / "a")


def test_the_manuals_examples_run(shards, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gs.recipes, "torchvision", lambda _: runs.JITTER)
    runs.run_example("torchvision", shards, tmp_path, {}, model=runs.tiny_detector("maskrcnn"))
    assert "mask_mAP" in capsys.readouterr().out

    monkeypatch.setattr(gs.recipes, "detr", runs.small_detr_recipe)
    runs.tiny_detr("detr", num_labels=5).save_pretrained(tmp_path / "model")
    changes = {"facebook/detr-resnet-50": tmp_path / "model", '"epoch"': '"epoch", num_train_epochs=1, use_cpu=True'}
    runs.run_example("Hugging Face", shards, tmp_path, changes)
    assert "eval_mAP" in capsys.readouterr().out

    module = runpy.run_path(str(runs.PIPELINES / "train_lightning.py"))["Detector"](runs.tiny_detector("retinanet"), 0)
    runs.run_example("Lightning", shards, tmp_path, {"size=640": "size=64", "epochs=12": "epochs=1"}, module=module)
    assert "val_mAP" in module.trainer.callback_metrics
