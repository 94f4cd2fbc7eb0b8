"""Ultralytics, and every trainer on a GPU and on two ranks that are a step apart in validation."""

import contextlib
import csv
import functools
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import trainer_runs as runs
from trainer_runs import EPOCHS, STEPS

import gses_stream as gs
from gses_stream.trainers import yolo_settings
from gses_stream.trainers.torchvision import evaluate


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return runs.dataset(tmp_path_factory)


def reports_of(job, shards, out, variables=({},)):
    """It starts a process for each set of variables."""
    command = [sys.executable, Path(__file__).with_name("trainer_jobs.py"), job, shards, out]
    environment = runs.job_environment(out, has_gpu=job == "on_a_gpu")
    processes = [subprocess.Popen(command, cwd=out, env=environment | own, start_new_session=True) for own in variables]
    try:
        assert not any(process.wait(400) for process in processes)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # a rank that hangs
            process.wait()
    return [json.loads(path.read_text()) | {"out": out} for path in sorted(out.glob("report-*.json"))]


@pytest.fixture(scope="module")
def yolo(shards, tmp_path_factory):
    return reports_of("yolo", shards, tmp_path_factory.mktemp("yolo"))[0]


@pytest.fixture(scope="module")
def ranks(shards, tmp_path_factory):
    return reports_of("two_ranks", shards, tmp_path_factory.mktemp("ranks"))


def results(report, name):
    return list(csv.DictReader((report["out"] / name / "results.csv").read_text().splitlines()))


def test_yolo_trains_closes_the_mosaic_and_resumes_at_its_last_epoch(yolo, shards):
    train, val = runs.yolo_loaders(shards)
    steps = runs.plain_steps(train, 3)
    assert yolo["before"]["steps"] == steps[: STEPS + 2]
    assert yolo["after"]["steps"] == steps[STEPS:]
    assert yolo["after"]["validated"] == runs.plain_images(val) * 3  # two epochs, and the best weights
    assert [row["epoch"] for row in results(yolo, "detect")] == ["1", "2", "3"]


def test_a_yolo_run_keeps_its_augmentation_and_is_scored_by_its_folder(yolo):
    def images(name):
        return sum(map(len, yolo[name]["steps"]))

    assert images("plain") == images("plain resumed") == runs.IMAGES < images("distort")
    assert "started with --augment none" in yolo["switched"]
    assert yolo["folder"] == [True, 64]


@pytest.mark.parametrize(("task", "loss"), [("detect", "box"), ("segment", "seg"), ("pose", "pose")])
def test_yolo_learns_and_validates_each_task(task, loss, yolo):
    row = results(yolo, task)[-1]
    assert all(0 < float(row[f"{part}/{loss}_loss"]) < math.inf for part in ("train", "val"))
    assert (yolo["out"] / task / "weights/best.pt").exists()


def test_yolo_gets_the_chosen_classes_and_scores_right_answers_fully(yolo, shards):
    assert yolo["names"] == {"0": "green", "1": "red"}
    assert yolo["right answers"] > 0.99
    labels = gs.Labels(classes=["green", "red"])
    with gs.DetectionLoader(shards, batch_size=1, train=False, format="detr", labels=labels, device="cpu") as loader:
        for found, batch in zip(yolo["labels"], loader, strict=True):
            assert np.ravel(found["cls"]).tolist() == batch["labels"][0]["class_labels"].tolist()
            np.testing.assert_allclose(np.reshape(found["bboxes"], (-1, 4)), batch["labels"][0]["boxes"], atol=1e-6)


def test_yolo_can_read_batches_before_training_starts(yolo):
    assert yolo["calibration steps"] == STEPS


@pytest.mark.parametrize("setting", runs.YOLO_REFUSES)
def test_yolo_refuses_settings_that_it_would_ignore(setting, yolo):
    assert re.match(f"{setting}=.* (is not supported|would be ignored)", yolo[setting])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("flip", "has a Flip already, so leave it out of trainer_for's augment, and set it with fliplr="),
        ("mask ratio", "its own mask_ratio="),
        ("threads twice", "give only one"),
        ("sigmas for boxes", "keypoint_sigmas would be ignored"),
        ("too few sigmas", "need 3 keypoint_sigmas, not 1"),
        ("plain val", "pass validator=validator_for(model, shards)"),
        ("val with data", "data='coco8.yaml' would be ignored"),
        ("val with other names", "'green' is the label 1 to the model, and 0 to the loader"),
    ],
)
def test_yolo_says_what_to_pass(case, message, yolo):
    assert message in yolo[case]


def test_yolos_workers_compile_and_seed_reach_the_loader(yolo):
    assert yolo["taken"] == [3, True, 5, 2]


def test_yolos_processes_get_selections_their_sampling_and_merged_classes(yolo):
    report = yolo["selections"]
    assert report["seen"] == report["wanted"] and report["names"] == {"0": "red", "1": "green"}
    labelled, sampled, unsampled = report["counts"]
    assert labelled == sampled > unsampled


def test_yolo_gets_the_keypoints_names_and_tolerances(yolo):
    assert yolo["stated sigmas"] == [runs.STATED_SIGMAS] * 2  # in the loss and in the scores
    assert yolo["keypoint names"] == {"0": runs.POINTS}
    assert yolo["given sigmas"] == runs.SIGMAS


@pytest.mark.parametrize(("task", "letter"), [("detect", "B"), ("segment", "M"), ("pose", "P")])
def test_a_saved_yolo_model_is_validated_on_shards_at_a_size_that_it_takes(task, letter, yolo, shards):
    assert f"metrics/mAP50({letter})" in yolo[f"{task} val"]["keys"]
    assert yolo[f"{task} val"]["images"] == runs.plain_images(runs.yolo_loaders(shards)[1])  # 50 became 64
    assert task == "detect" or yolo[task]["validated"] == yolo[f"{task} val"]["images"] * 2


def test_yolo_counts_a_difficult_object_neither_way(yolo):
    missed, found, mistaken = yolo["difficult"]
    assert missed == found > 0.99 and mistaken < 0.6


def test_yolos_settings_shape_the_recipe():
    warp = {"degrees": 5, "shear": 2, "translate": 0.2}
    shares = {"mosaic": 0.8, "mixup": 0.3, "hsv_h": 0.1, "hsv_s": 0.2, "hsv_v": 0.3, "fliplr": 0.4, "flipud": 0.6}
    assert yolo_settings.recipe(SimpleNamespace(imgsz=96, scale=0.25, **warp, **shares)) == [
        gs.Mosaic(size=96, p=0.8),
        gs.Affine(size=96, scale=(0.75, 1.25), **warp),
        gs.MixUp(p=0.3),
        gs.HSVJitter(hue=0.1, saturation=0.2, value=0.3),
        gs.Flip(p=0.4),
        gs.recipes.yolo()[-1],
        gs.VerticalFlip(p=0.6),
    ]


def assert_as_one_process(ranks, name, loaders, steps=slice(None), epochs=EPOCHS, validations=EPOCHS):
    """Ranks take turns, so interleaving them gives one process's order. An epoch ends with one repeat."""
    first, second = (rank[name] for rank in ranks)
    expected = runs.plain_steps(loaders[0], epochs)[steps]
    for alone, own, other in zip(expected, first["steps"], second["steps"], strict=True):
        assert own == alone[::2] and len(other) == len(own) and other[: len(alone) // 2] == alone[1::2]
    images = runs.plain_images(loaders[1])
    assert [first["validated"], second["validated"]] == [images[::2] * validations, images[1::2] * validations]


def test_torchvision_on_two_ranks(ranks, shards):
    loaders = functools.partial(runs.loaders, shards, device="cpu")
    assert_as_one_process(ranks, "torchvision crashed", loaders(), slice(2), validations=0)
    assert_as_one_process(ranks, "torchvision resumed", loaders(), slice(2, None))
    val = loaders()[1]
    assert ranks[0]["oracle"] == ranks[1]["oracle"] == evaluate(runs.Oracle(val, runs.is_even), val)
    assert "rank 1 failed with ZeroDivisionError" in ranks[0]["failure"]


def test_lightning_on_two_ranks(ranks, shards):
    assert_as_one_process(ranks, "lightning", runs.loaders(shards, device="cpu"))
    assert_as_one_process(ranks, "lightning resumed", runs.loaders(shards, device="cpu"), slice(2, None))
    assert_as_one_process(ranks, "early loader", runs.loaders(shards, device="cpu"))
    assert_as_one_process(ranks, "a seed each", runs.loaders(shards, device="cpu", seed=7))
    for rank in ranks:
        assert rank["lightning"]["scores"] == pytest.approx([rank["oracle"]["mAP"]] * EPOCHS)
        assert "samples would be lost or repeated" in rank["lone loader"]


@pytest.mark.parametrize("kind", runs.DETR_RECIPES)
def test_hugging_face_on_two_ranks(kind, ranks, shards):
    assert_as_one_process(ranks, kind, runs.detr_loaders(shards, kind, device="cpu"))
    assert_as_one_process(ranks, f"{kind} resumed", runs.detr_loaders(shards, kind, device="cpu"), slice(2, None))
    assert len(ranks[0][kind]["scores"]) == EPOCHS and ranks[0][kind]["scores"] == ranks[1][kind]["scores"]


def test_yolo_on_two_ranks(ranks, shards):
    assert_as_one_process(ranks, "yolo", runs.yolo_loaders(shards), epochs=3, validations=3)
    assert ranks[0]["yolo's right answers"] > 0.99


def test_the_tasks_of_srun_and_mpirun_form_one_job(shards, tmp_path):
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(6)]
    variables = [{"TASK": str(task), "PORTS": " ".join(map(str, ports))} for task in range(2)]
    tasks = reports_of("launched", shards, tmp_path, variables)
    for launcher in ("srun", "mpirun"):
        assert_as_one_process(tasks, launcher, runs.loaders(shards, device="cpu"))
        assert len((tmp_path / launcher / "scores.jsonl").read_text().splitlines()) == EPOCHS
    assert "contrast" in tasks[0]["table"] and not tasks[1]["table"]
    steps = runs.plain_steps(runs.loaders(shards, recipe=[gs.Flip()], size=64, device="cpu")[0], 1)
    assert [task["lightning"]["steps"][:-1] for task in tasks] == [[s[at::2] for s in steps[:-1]] for at in range(2)]
    assert [path.name for path in tmp_path.glob("detr/checkpoint-*")] == [f"checkpoint-{STEPS}"]
    assert all("each task would train a model of its own" in task["yolo"] for task in tasks)


@pytest.mark.gpu
def test_every_trainer_on_a_gpu_sees_what_a_bare_loop_sees(shards, tmp_path):
    (report,) = reports_of("on_a_gpu", shards, tmp_path)
    for name in "torchvision", "lightning", *runs.DETR_RECIPES, "yolo":
        seen = report[name]
        assert seen["device"] == "cuda"
        assert seen["steps"] == seen["bare steps"], name
        assert seen["validated"] == seen["bare images"] * (4 if name == "yolo" else EPOCHS), name
