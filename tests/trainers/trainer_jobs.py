"""Runs that need processes of their own: Ultralytics patches Pillow and torch, and ranks need a process each.

python trainer_jobs.py JOB SHARDS OUT
"""

import contextlib
import functools
import io
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import trainer_runs as runs

import gses_stream as gs
from gses_stream.cli.main import main as command


def refusal(work, *others):
    try:
        work()
    except (gs.GsesError, *others) as error:
        return str(error)
    return "accepted"


def run_yolo(shards, out, model, *flags, crash_at=None, **settings):
    pairs = [*flags, *(f"{name}={value}" for name, value in (runs.YOLO_SETTINGS | settings).items())]
    with runs.watched_yolo(runs.Seen(crash_at)) as seen:
        runs.run_program("train_yolo.py", shards, shards, f"--model={model}", "batch=4", f"project={out}", *pairs)
    return seen.as_json()


def score_of_right_answers(trainer):
    """What Ultralytics' validator makes of the boxes that the stored labels predict."""
    truth, loader = trainer.test_loader.loader.ground_truth(), trainer.test_loader.loader

    def answers(_):
        for sample in loader.last_samples:
            objects = truth.imgToAnns[sample.image_id]
            corners = torch.tensor([each["bbox"] for each in objects]).reshape(-1, 2, 2).cumsum(1).numpy()
            yield {
                "bboxes": torch.tensor(sample.move.move_points(corners)).reshape(-1, 4).float(),
                "conf": torch.ones(len(objects)),
                "cls": torch.tensor([float(loader.class_ids.index(each["category_id"])) for each in objects]),
            }

    with mock.patch.object(trainer.validator, "postprocess", lambda found: list(answers(found))):
        return (trainer.validator(trainer) or {}).get("metrics/mAP50-95(B)")


def yolo_augments(shards, out):
    """A run without distortions is resumed without the flag, and then scored by its folder."""
    tiny, last = runs.tiny_yolo(out, "detect"), out / "plain/weights/last.pt"
    report = {"plain": run_yolo(shards, out, tiny, "--augment=none", crash_at=3, name="plain", epochs=2)}
    report["switched"] = refusal(lambda: run_yolo(shards, out, last, "--augment=gses", resume=True), SystemExit)
    report["plain resumed"] = run_yolo(shards, out, last, resume=True, epochs=2)
    with mock.patch.object(gs, "Distort", functools.partial(gs.Distort, distortions=["gaussian_noise"])):
        report["distort"] = run_yolo(shards, out, tiny, "--augment=distort", name="distort", epochs=1)
    one = {"distortions": ["gaussian_noise"], "severities": [1], "name": "plain", "progress": False}
    folder, file = (gs.robustness(path, shards, **one) for path in (out / "plain", last.with_name("best.pt")))
    return report | {"folder": [folder == file, folder.settings["size"]]}


def yolo(shards, out):
    tiny = runs.tiny_yolo(out, "detect")
    report = {
        "before": run_yolo(shards, out, tiny, crash_at=runs.STEPS + 2, name="detect"),
        "after": run_yolo(shards, out, out / "detect/weights/last.pt", resume=True),
    }
    for task in ("segment", "pose"):
        report[task] = run_yolo(shards, out, runs.tiny_yolo(out, task), name=task, epochs=1, cls_pw=0.5, imgsz=50)
    for name, value in runs.YOLO_REFUSES.items():
        report[name] = refusal(functools.partial(run_yolo, shards, out, tiny, **{name: value}))
    changes = {"yolo11n.pt": tiny, "augment=": "labels=labels, augment=", "epochs=100": "**settings"}
    changes['"))'] = '", labels=labels), project=settings["project"], plots=False)'
    settings = runs.YOLO_SETTINGS | {"epochs": 1, "batch": 4, "project": out}
    chosen = gs.Labels(classes=["green", "red"])
    model = runs.run_example("Ultralytics", shards, out, changes, labels=chosen, settings=settings)["model"]
    unstarted = type(model.trainer)(overrides=settings | {"model": str(tiny)})
    with contextlib.closing(unstarted.get_dataloader("", 4)) as feed:
        report["calibration steps"] = sum(1 for _ in feed)
    labels = model.trainer.train_loader.dataset.labels
    report["labels"] = [{name: values.tolist() for name, values in each.items()} for each in labels]
    report |= {"names": model.names, "right answers": score_of_right_answers(model.trainer)}
    report |= yolo_augments(shards, out)
    return report | yolo_options(shards, out) | yolo_afterwards(shards, out) | yolo_selections(shards, out)


def yolo_selections(shards, out):
    """A split and a dataset with another name for a class, by way of the file that Ultralytics' processes load."""
    from ultralytics import YOLO
    from ultralytics.utils.dist import generate_ddp_file
    from ultralytics.utils.patches import torch_load

    from gses_stream.trainers.ultralytics import trainer_for

    train, val = gs.Dataset(shards).split(0.6)
    example = gs.Example(train[0].image, boxes=[[1, 1, 30, 30]], labels=["crimson"], name="extra")
    gs.write_shards([example], out / "extra", classes=["crimson"])
    options = {"labels": gs.Labels(rename={"crimson": "red"}, classes=["red", "green"]), "sampling": gs.RepeatFactor(1)}
    tiny = runs.tiny_yolo(out, "detect")
    settings = runs.YOLO_SETTINGS | {"model": str(tiny), "project": str(out), "epochs": 1, "batch": 4}
    parent = trainer_for(YOLO(tiny), {train: 1.5, out / "extra": 1}, val, **options)(overrides=settings)
    state = torch_load(Path(generate_ddp_file(parent)).with_suffix(".pt"), map_location="cpu")
    trainer = state["trainer"](overrides=settings)
    trainer.train()
    feeds = trainer.train_loader, trainer.test_loader
    seen = [sorted({name for batch in feed.loader for name in batch["im_file"]}) for feed in feeds]
    wanted = [sorted([*(each.source for each in train), "extra"]), sorted(each.source for each in val)]
    counts = [len(feeds[0].dataset.labels), len(feeds[0].dataset), round(1.5 * len(train)) + 1]
    return {"selections": {"seen": seen, "wanted": wanted, "counts": counts, "names": trainer.data["names"]}}


def yolo_options(shards, out):
    """What a trainer's loader and data become, or why they cannot."""
    from ultralytics import YOLO

    from gses_stream.trainers.ultralytics import trainer_for

    def unstarted(task="detect", source=shards, options=None, **settings):
        tiny = runs.tiny_yolo(out, task)
        kind = trainer_for(YOLO(tiny), source, source, **options or {})
        return kind(overrides=runs.YOLO_SETTINGS | {"model": str(tiny), "project": str(out)} | settings)

    def loader(**arguments):
        return unstarted(**arguments).get_dataloader("", 4).loader

    refused = {
        "flip": {"options": {"augment": [runs.GSES, gs.Flip()]}},
        "mask ratio": {"task": "segment", "options": {"labels": gs.Labels(mask_ratio=2)}},
        "threads twice": {"options": {"num_threads": 2}, "workers": 3},
        "sigmas for boxes": {"options": {"keypoint_sigmas": runs.SIGMAS}},
        "too few sigmas": {"task": "pose", "options": {"keypoint_sigmas": [0.1]}},
    }
    report = {name: refusal(functools.partial(loader, **arguments)) for name, arguments in refused.items()}
    report["taken"] = [loader(workers=3).num_threads, loader(compile=True).drop_last, loader(seed=5).seed]
    report["taken"].append(loader(options={"memory_cache_gb": 2}).memory_cache_gb)
    report["given sigmas"] = unstarted("pose", options={"keypoint_sigmas": runs.SIGMAS}).data["kpt_oks_sigmas"]

    model, poses = YOLO(runs.tiny_yolo(out, "pose")), runs.yolo_poses(out / "poses")
    model.train(trainer=trainer_for(model, poses, poses), **runs.YOLO_SETTINGS | {"epochs": 1, "project": out})
    sigmas = [model.trainer.model.criterion.keypoint_loss.sigmas.tolist(), model.trainer.validator.sigma.tolist()]
    return report | {"stated sigmas": sigmas, "keypoint names": model.model.kpt_names}


def yolo_afterwards(shards, out):
    """`model.val` on the weights that were saved."""
    from ultralytics import YOLO
    from ultralytics.models.yolo.detect import DetectionValidator

    from gses_stream.trainers.ultralytics import validator_for

    def validate(task="detect", source=shards, labels=None, **settings):
        model = YOLO(out / task / "weights/best.pt")
        validator = validator_for(model, source, labels=labels)
        return model.val(validator=validator, device="cpu", plots=False, project=out, **settings)

    report = {"plain val": refusal(lambda: YOLO(out / "detect/weights/best.pt").val(project=out), ValueError)}
    report["val with data"] = refusal(lambda: validate(data="coco8.yaml"))
    report["val with other names"] = refusal(lambda: validate(labels=gs.Labels(classes=["green", "red"])))
    for task in ("detect", "segment", "pose"):
        with runs.watched_yolo(runs.Seen()) as seen:
            report[f"{task} val"] = {"keys": list(validate(task, imgsz=50).results_dict), "images": seen.validated}

    voc, report["difficult"] = runs.voc_with_a_difficult_object(out / "voc"), []
    for boxes in ([runs.EASY], [runs.DIFFICULT, runs.EASY], [[40, 2, 60, 20], runs.EASY]):
        found = {"bboxes": torch.tensor(boxes).float(), "conf": torch.tensor([0.9, 0.8][: len(boxes)])}
        with mock.patch.object(DetectionValidator, "postprocess", return_value=[found | {"cls": found["conf"] * 0}]):
            report["difficult"].append(validate(source=voc).box.map50)
    return report


def yolo_on_two_ranks(shards, out):
    """Ultralytics ties its ranks to GPUs, so the steps that pick one are left out. The rest is its own."""
    from ultralytics import YOLO

    from gses_stream.trainers.ultralytics import trainer_for

    folder = out / f"yolo-{dist.get_rank()}"
    folder.mkdir()
    tiny = runs.tiny_yolo(folder, "detect")
    settings = runs.YOLO_SETTINGS | {"model": str(tiny), "batch": 4, "project": str(folder)}
    trainer = trainer_for(YOLO(tiny), shards, shards, augment=runs.GSES)(overrides=settings)
    trainer.world_size = 2
    wrap = torch.nn.parallel.DistributedDataParallel.__init__
    with (
        mock.patch.multiple(trainer, _setup_ddp=mock.DEFAULT, final_eval=mock.DEFAULT),
        mock.patch.object(
            torch.nn.parallel.DistributedDataParallel,
            "__init__",
            lambda self, model, device_ids, **options: wrap(self, model, **options),
        ),
        runs.watched_yolo(runs.Seen()) as seen,
    ):
        trainer.train()
    return {"yolo": seen.as_json(), "yolo's right answers": score_of_right_answers(trainer)}


def two_ranks(shards, out):
    """Lightning starts the second process, with none of torchrun's variables but WORLD_SIZE and LOCAL_RANK."""
    from gses_stream.trainers.torchvision import evaluate

    early = runs.loaders(shards, 2)[0]
    fit = functools.partial(runs.run_lightning, shards, out / "lightning", 2, devices=2, strategy="ddp")
    seen = {"lightning": fit(saving={"every_n_train_steps": 1})}
    seen["lightning resumed"] = fit(resume=out / "lightning/step=2.ckpt", saving={"every_n_epochs": 0})
    seen["early loader"] = fit(train=early, saving={"every_n_epochs": 0})
    with mock.patch.dict(os.environ, PL_GLOBAL_SEED=str(7 + dist.get_rank())):
        seen["a seed each"] = fit(saving={"every_n_epochs": 0})
    report = {"lone loader": refusal(lambda: fit(train=runs.loaders(shards, world_size=1)[0]))}

    rank = dist.get_rank()
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    seen["torchvision crashed"] = runs.run_torchvision(shards, out / "torchvision", "maskrcnn", 2, crash_at=2)
    dist.barrier()
    seen["torchvision resumed"] = runs.run_torchvision(shards, out / "torchvision", "maskrcnn", 2)
    val = runs.loaders(shards, 2)[1]
    report["oracle"] = evaluate(runs.Oracle(val, runs.is_even), val)
    broken = runs.Oracle(val, lambda _: 1 // (1 - rank))
    try:
        evaluate(broken, val)
    except (gs.GsesError, ZeroDivisionError) as error:
        report["failure"] = str(error)

    for kind in runs.DETR_RECIPES:
        train = functools.partial(runs.run_hugging_face, shards, kind=kind, batch_size=2, ddp_backend="gloo")
        seen[kind], _ = train(out / kind)
        dist.barrier()
        seen[f"{kind} resumed"], _ = train(out / "again" / kind, resume=out / kind / "checkpoint-2")
    return report | {name: each.as_json() for name, each in seen.items()} | yolo_on_two_ranks(shards, out)


def launched(shards, out):
    """One of two tasks. Each program meets the launcher's variables alone, with no process group left from the last."""
    rank, ports = int(os.environ["TASK"]), iter(os.environ["PORTS"].split())

    @contextlib.contextmanager
    def under(launcher):
        with mock.patch.dict(os.environ, runs.launched(launcher, rank), MASTER_PORT=next(ports)):
            yield
            if dist.is_initialized():
                dist.barrier()
                dist.destroy_process_group()

    report, both = {}, [shards, shards, "--batch-size=2"]
    for launcher in ("srun", "mpirun"):
        with under(launcher):
            report[launcher] = runs.run_torchvision(shards, out / launcher, "retinanet", 2).as_json()
    with under("srun"), runs.watched_detectors(runs.Seen()), contextlib.redirect_stdout(table := io.StringIO()):
        assert command(["robustness", str(out / "srun"), str(shards), "--distortions=contrast", "--severities=1"]) == 0
    report["table"] = table.getvalue()
    with under("mpirun"), runs.watched_detectors(seen := runs.Seen()):
        runs.run_program("train_lightning.py", *both, "--model=retinanet", "--size=64", "--epochs=1", f"--out={out}")
    report["lightning"] = seen.as_json()
    runs.tiny_detr("detr", num_labels=5).save_pretrained(model := out / f"model-{rank}")
    with under("srun"), mock.patch.object(gs.recipes, "detr", runs.small_detr_recipe):
        runs.run_program("train_detr.py", *both, f"--model={model}", "--epochs=1", f"--out={out / 'detr'}")
    with under("srun"), contextlib.redirect_stderr(errors := io.StringIO()), contextlib.suppress(SystemExit):
        run_yolo(shards, out, runs.tiny_yolo(model, "detect"))
    return report | {"yolo": errors.getvalue()}


def on_a_gpu(shards, out):
    """What each trainer's model saw, and what a bare loop sees on that device."""
    seen = {"lightning": runs.run_lightning(shards, out / "lightning", device="cuda", devices=1)}
    bare = {"lightning": runs.loaders(shards), "torchvision": runs.loaders(shards)}
    for kind in runs.DETR_RECIPES:
        seen[kind], _ = runs.run_hugging_face(shards, out / kind, kind, device="cuda")
        bare[kind] = runs.detr_loaders(shards, kind)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    with mock.patch.dict(os.environ, RANK="0"):
        seen["torchvision"] = runs.run_torchvision(shards, out / "torchvision", "maskrcnn")
    dist.destroy_process_group()
    report = {name: each.as_json() for name, each in seen.items()}
    report["yolo"] = run_yolo(shards, out, runs.tiny_yolo(out, "detect"), device=0)
    bare["yolo"] = runs.yolo_loaders(shards, device="cuda")
    for name, (train, val) in bare.items():
        steps = runs.plain_steps(train, runs.YOLO_SETTINGS["epochs"] if name == "yolo" else runs.EPOCHS)
        report[name] |= {"bare steps": steps, "bare images": runs.plain_images(val), "device": train.device.type}
    return report


if __name__ == "__main__":
    job, shards, out = sys.argv[1], *map(Path, sys.argv[2:])
    report = {"yolo": yolo, "two_ranks": two_ranks, "launched": launched, "on_a_gpu": on_a_gpu}[job](shards, out)
    (out / f"report-{os.environ.get('RANK') or os.environ.get('TASK', 0)}.json").write_text(json.dumps(report))
    if dist.is_initialized():
        dist.barrier()
