"""Tiny models, and runs of them that record the samples which reach the model."""

import contextlib
import functools
import io
import json
import os
import runpy
import sys
import zlib
from pathlib import Path
from unittest import mock

import torch
import yaml
from figures import POINTS, figures
from PIL import Image

import gses_stream as gs

PIPELINES = Path(__file__).parents[2] / "pipelines"
# With 2 a batch, two ranks are a step apart in validation. In training their last step holds a repeat.
IMAGES = 9
GSES = gs.GSES(p=0.45, distortions=["gaussian_noise"])
JITTER = [gs.ScaleJitter(size=64, scale=(0.7, 1.5)), gs.Flip(), gs.BoxFilter()]
SIGMAS, STATED_SIGMAS = [0.1] * len(POINTS), [0.5, 0.25, 0.125]
EASY, DIFFICULT = [2, 2, 30, 30], [34, 34, 62, 62]
EPOCHS, GLOBAL_BATCH, STEPS = 2, 4, 4
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"}


def dataset(tmp_path_factory):
    return figures(tmp_path_factory.mktemp("trainers"), IMAGES).convert().shards


def yolo_poses(folder):
    for split in ("images", "labels"):
        (folder / split).mkdir(parents=True)
    for number in range(2):
        Image.new("RGB", (64, 64), "red").save(folder / f"images/{number}.png")
        (folder / f"labels/{number}.txt").write_text("0 .5 .5 .6 .6 .5 .3 2 .3 .6 2 .7 .6 2")
    poses = {"kpt_shape": [3, 3], "kpt_names": {0: POINTS}, "kpt_oks_sigmas": STATED_SIGMAS}
    (folder / "data.yaml").write_text(yaml.safe_dump({"train": "images", "names": ["red"]} | poses))
    gs.convert("yolo", folder / "data.yaml", folder / "shards")
    return folder / "shards"


def voc_with_a_difficult_object(folder):
    for part in ("Annotations", "JPEGImages"):
        (folder / part).mkdir(parents=True)
    Image.new("RGB", (64, 64)).save(folder / "JPEGImages/a.jpg")
    objects = ""
    for is_difficult, box in enumerate([EASY, DIFFICULT]):
        sides = "".join(
            f"<{side}>{at}</{side}>" for side, at in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        )
        objects += f"<object><name>red</name><difficult>{is_difficult}</difficult><bndbox>{sides}</bndbox></object>"
    (folder / "Annotations/a.xml").write_text(f"<annotation><filename>a.jpg</filename>{objects}</annotation>")
    (folder / "classes.txt").write_text("red\ngreen")
    gs.convert("voc", folder, folder / "shards", classes=folder / "classes.txt")
    return folder / "shards"


def launched(launcher, rank, count=2):
    """The variables that it gives a process on one node."""
    names = {
        "srun": ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"],
        "mpirun": [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE")],
    }[launcher]
    return {name: str(rank if place < 2 else count) for place, name in enumerate(names)}


def job_environment(folder, has_gpu=False):
    """Ultralytics downloads a font unless its settings folder has one."""
    (folder / "Ultralytics").mkdir()
    (folder / "Ultralytics" / "Arial.ttf").touch()
    local = {"YOLO_CONFIG_DIR": str(folder), "MPLCONFIGDIR": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
    local["NCCL_SOCKET_IFNAME"] = "lo"
    return os.environ | OFFLINE | local | {"OMP_NUM_THREADS": "1"} | ({} if has_gpu else {"CUDA_VISIBLE_DEVICES": ""})


class Crash(Exception):
    pass


def checksums(images):
    return [zlib.crc32(image.contiguous().cpu().numpy()) for image in images]


class Seen:
    """The checksums of each training step's images and of all validated ones, and what was scored."""

    def __init__(self, crash_at=None):
        self.steps, self.validated, self.scores, self._crash_at = [], [], [], crash_at

    def note(self, images, training):
        if not training:
            self.validated += checksums(images)
        elif len(self.steps) == self._crash_at:
            raise Crash
        else:
            self.steps.append(checksums(images))

    def as_json(self):
        return {"steps": self.steps, "validated": self.validated, "scores": self.scores}


def images_of(batch):
    if not isinstance(batch, dict):
        return batch[0]
    if "img" in batch:
        return batch["img"]
    pairs = zip(batch["pixel_values"], batch["pixel_mask"], strict=True)
    return [image[:, : mask[:, 0].sum(), : mask[0].sum()] for image, mask in pairs]


def plain_steps(loader, epochs=EPOCHS):
    """What a bare loop sees."""
    with loader:
        return [checksums(images_of(batch)) for _ in range(epochs) for batch in loader]


def plain_images(loader):
    return [image for step in plain_steps(loader, 1) for image in step]


def loaders(shards, batch_size=GLOBAL_BATCH, recipe=JITTER, val_recipe=(), drop_last=False, **options):
    train = gs.DetectionLoader(shards, batch_size=batch_size, augment=[GSES, *recipe], drop_last=drop_last, **options)
    return train, gs.DetectionLoader(shards, batch_size=batch_size, augment=val_recipe, train=False, **options)


def run_program(name, *arguments):
    """Its output. GSES has one distortion, to spare compiling the others."""
    program, output = runpy.run_path(str(PIPELINES / name)), io.StringIO()
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]), mock.patch.object(gs, "GSES", lambda **_: GSES):
        given = program["parse_arguments"]()
        with contextlib.redirect_stdout(output):
            program["main"](given)
    return output.getvalue()


def run_example(heading, shards, folder, changes, **names):
    """Runs the block under a heading of the manual's page, with `changes` that make it small."""
    page = (PIPELINES.parent / "docs/reference/trainers.md").read_text()
    code = page.split(f"\n## {heading}\n")[1].split("```py\n")[1].split("```")[0]
    for old, new in ({"shards/train": shards, "shards/val": shards, "gs.GSES()": "GSES"} | changes).items():
        assert old in code
        code = code.replace(old, str(new))
    names["GSES"] = GSES
    with contextlib.chdir(folder):
        exec(code, names)
    return names


def tiny_detector(name, num_classes=3, num_keypoints=None, weights_backbone=None):
    from torchvision.models import detection
    from torchvision.models.detection import faster_rcnn, keypoint_rcnn, mask_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 8, 8), torch.nn.BatchNorm2d(32), torch.nn.ReLU())
    backbone.out_channels, pool = 32, MultiScaleRoIAlign(["0"], 4, 2)
    anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((0.5, 1.0),))
    options = {"min_size": 48, "max_size": 96}
    if name == "retinanet":
        options |= {"anchor_generator": anchors, "score_thresh": 0, "detections_per_img": 5}
        return detection.RetinaNet(backbone, num_classes, **options)
    options |= {
        "rpn_anchor_generator": anchors,
        "rpn_post_nms_top_n_train": 20,
        "rpn_post_nms_top_n_test": 20,
        "box_detections_per_img": 5,
        "box_roi_pool": pool,
        "box_head": faster_rcnn.TwoMLPHead(32 * 16, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, num_classes),
    }
    if name == "maskrcnn":
        head, predictor = mask_rcnn.MaskRCNNHeads(32, [8], 1), mask_rcnn.MaskRCNNPredictor(8, 8, num_classes)
        return detection.MaskRCNN(backbone, mask_roi_pool=pool, mask_head=head, mask_predictor=predictor, **options)
    if name == "keypointrcnn":
        options["keypoint_head"] = keypoint_rcnn.KeypointRCNNHeads(32, [8])
        options["keypoint_predictor"] = keypoint_rcnn.KeypointRCNNPredictor(8, num_keypoints)
        return detection.KeypointRCNN(backbone, keypoint_roi_pool=pool, **options)
    return detection.FasterRCNN(backbone, **options)


def watched_detectors(seen):
    def get_model(name, **options):
        model = tiny_detector(name.split("_")[0], **options)
        model.register_forward_pre_hook(lambda module, inputs: seen.note(inputs[0], module.training))
        return model

    return mock.patch("torchvision.models.get_model", get_model)


def run_torchvision(shards, out, model, batch_size=GLOBAL_BATCH, crash_at=None, val=None, resume=True):
    seen = Seen(crash_at)
    options = [f"--model={model}_resnet50_fpn", f"--batch-size={batch_size}", f"--epochs={EPOCHS}", f"--out={out}"]
    options += ["--policy=lsj", "--save-every=1", *["--resume"] * resume]
    options += ["--sigmas", *SIGMAS] if model == "keypointrcnn" else []
    with watched_detectors(seen), mock.patch("gses_stream.recipes.torchvision", lambda _: JITTER):
        with contextlib.suppress(Crash):
            output = run_program("train_coco.py", shards, val or shards, *options)
            seen.scores = [json.loads(line) for line in output.splitlines()]
        return seen


class Oracle(torch.nn.Module):
    """Answers with the loader's own labels, for the images whose ids `knows` accepts."""

    def __init__(self, loader, knows=lambda _: True):
        super().__init__()
        with loader:
            self._targets = {target["image_id"]: target for _, targets in loader for target in targets}
        self._loader, self._knows = loader, knows

    def forward(self, images):
        answers = []
        for sample in self._loader.last_samples:
            target = self._targets[sample.image_id]
            count = len(target["labels"]) * self._knows(sample.image_id)
            columns = {name: values[:count] for name, values in target.items() if name != "image_id"}
            answers.append(columns | {"scores": torch.ones(count)})
        return answers


def is_even(image_id):
    return image_id % 2 == 0


DETR_RECIPES = {
    "detr": {"recipe": JITTER, "val_recipe": [gs.Resize(shorter=48)]},
    "rt-detr": {"recipe": [gs.Flip(), gs.Resize(exact=64)], "val_recipe": [gs.Resize(exact=64)]},
}


def small_detr_recipe(train=True):
    return DETR_RECIPES["detr"]["recipe" if train else "val_recipe"]


def detr_loaders(shards, kind, batch_size=GLOBAL_BATCH, **options):
    return loaders(shards, batch_size, format=kind, **DETR_RECIPES[kind], **options)


def tiny_detr(kind, **labels):
    import transformers

    torch.manual_seed(0)
    stages = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4, "layer_type": "basic"}
    sizes = {"d_model": 16, "num_queries": 5, "encoder_layers": 1, "decoder_layers": 1}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_ffn_dim": 16, f"{side}_attention_heads": 2}
    if kind == "detr":
        backbone = transformers.ResNetConfig(out_features=["stage4"], **stages)
        return transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, **sizes, **labels))
    backbone = transformers.RTDetrResNetConfig(out_indices=[2, 3, 4], **stages)
    sizes |= {"encoder_hidden_dim": 16, "encoder_in_channels": [8] * 3, "decoder_in_channels": [16] * 3}
    version = transformers.RTDetrConfig
    if kind == "rt-detr 2":
        version, sizes["decoder_layers"] = transformers.RTDetrV2Config, 2  # it ties its layers' heads
    config = version(backbone_config=backbone, num_denoising=4, **sizes, **labels)
    return transformers.AutoModelForObjectDetection.from_config(config)


def hugging_face_arguments(out, **settings):
    import transformers

    fixed = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "num_train_epochs": EPOCHS}
    return transformers.TrainingArguments(str(out), **fixed | settings)


def run_hugging_face(shards, out, kind, batch_size=GLOBAL_BATCH, resume=None, device="cpu", loading=None, **settings):
    from gses_stream.trainers.hugging_face import Trainer, label_options

    seen, (train, val) = Seen(), detr_loaders(shards, kind, batch_size, device=device, **{"seed": 0} | (loading or {}))
    model = tiny_detr(kind, **label_options(train))
    model.register_forward_pre_hook(
        lambda module, _, batch: seen.note(images_of(batch), module.training), with_kwargs=True
    )
    settings |= {"use_cpu": device == "cpu"}
    arguments = hugging_face_arguments(out, eval_strategy="epoch", save_steps=1, learning_rate=1e-3, **settings)
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=val)
    trainer.train(resume)
    seen.scores = [entry["eval_mAP"] for entry in trainer.state.log_history if "eval_mAP" in entry]
    return seen, model


def run_lightning(
    shards, out, batch_size=GLOBAL_BATCH, resume=None, saving=None, seed=None, train=None, device="cpu", **settings
):
    """The model learns a number, and its validation is an oracle's."""
    import lightning

    from gses_stream.trainers.lightning import DataModule, LogCocoScores

    seen, make = Seen(), functools.partial(loaders, shards, batch_size, seed=seed, device=device)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(1)  # DistributedDataParallel broadcasts its buffers in a forward pass

        def training_step(self, batch):
            seen.note(batch[0], True)
            return (self.norm(batch[0][0][0].reshape(-1, 1)) - batch[0][0].mean()).square().mean()

        def on_validation_start(self):
            self.oracle = Oracle(self.trainer.val_dataloaders, is_even)

        def validation_step(self, batch):
            seen.note(batch[0], False)
            return self.oracle(batch[0])

        def on_validation_end(self):
            seen.scores.append(float(self.trainer.callback_metrics["val_mAP"]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(out, "{step}", save_top_k=-1, **saving or {})
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": device}
    settings = quiet | {"max_epochs": EPOCHS, "num_sanity_val_steps": 0} | settings
    trainer = lightning.Trainer(default_root_dir=out, callbacks=[LogCocoScores(), saver], **settings)
    trainer.fit(Module(), DataModule(train or (lambda: make()[0]), lambda: make()[1]), ckpt_path=resume)
    return seen


TINY_YOLO = {
    "backbone": [[-1, 1, "Conv", [8, 3, 2]]] * 5,
    "detect": ["Detect", ["nc"]],
    "segment": ["Segment", ["nc", 8, 8]],
    "pose": ["Pose", ["nc", "kpt_shape"]],
}
YOLO_SETTINGS = {"imgsz": 64, "epochs": 3, "close_mosaic": 1, "device": "cpu", "plots": False, "amp": False, "nbs": 4}
YOLO_REFUSES = {"copy_paste": 0.5, "classes": [0], "batch": -1, "cache": True, "data": "coco8.yaml"}


def tiny_yolo(folder, task):
    """The path of its description."""
    path = folder / f"tiny-{task}.yaml"
    head = [[[2, 3, 4], 1, *TINY_YOLO[task]]]
    path.write_text(json.dumps({"nc": 2, "kpt_shape": [3, 3], "backbone": TINY_YOLO["backbone"], "head": head}))
    return path


@contextlib.contextmanager
def watched_yolo(seen):
    from ultralytics.models.yolo.detect import DetectionTrainer, DetectionValidator

    def watch(owner, name, training):
        own = getattr(owner, name)
        return mock.patch.object(owner, name, lambda self, batch: seen.note(batch["img"], training) or own(self, batch))

    with (
        watch(DetectionTrainer, "preprocess_batch", True),
        watch(DetectionValidator, "preprocess", False),
        contextlib.suppress(Crash),
    ):
        yield seen


def yolo_loaders(shards, batch_size=GLOBAL_BATCH, device="cpu"):
    recipe = [GSES, *gs.recipes.yolo(size=64, until_epoch=2)]
    train = gs.DetectionLoader(shards, batch_size=batch_size, augment=recipe, format="yolo", device=device)
    return train, gs.DetectionLoader(shards, batch_size=batch_size, size=64, train=False, format="yolo", device=device)
