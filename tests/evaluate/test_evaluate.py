"""`gs.robustness`: its scores against ones worked out another way, its files, and what it refuses."""

import contextlib
import io
import json
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import imagecorruptions
import msgspec
import numpy as np
import pytest
import torch
import torchvision
from pairs import Pairs
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scenes import CATEGORIES, levels, painted_box
from skimage.metrics import structural_similarity
from torch import nn

import gses_stream as gs

ONE_CELL = {"distortions": ["contrast"], "severities": [5]}
FOUR_CELLS = {"distortions": ["brightness", "gaussian_noise"], "severities": [1, 5]}
GREYS = range(10, 250, 20)


@pytest.fixture(scope="module")
def greys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("greys") / "shards"
    examples = [gs.Example(np.full((32, 32, 3), grey, np.uint8), label=int(grey > 128)) for grey in GREYS]
    gs.write_shards(examples, folder, classes=["dark", "light"])
    return folder


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return Pairs(tmp_path_factory.mktemp("pairs"), [(24, 40), (30, 20), (48, 48)])


class Lightness(nn.Module):
    def __init__(self, threshold=0.5, fatal_call=None):
        super().__init__()
        self.threshold, self.calls, self.fatal_call = nn.Parameter(torch.tensor(threshold)), 0, fatal_call
        self.frozen, self.dropout = nn.Dropout(1).eval(), nn.Dropout(1)

    def forward(self, images):
        self.calls += 1
        if self.calls == self.fatal_call:
            raise KeyboardInterrupt
        assert not torch.is_grad_enabled()
        margin = self.dropout(images.mean((1, 2, 3)) - self.threshold)
        return torch.stack([-margin, margin], 1)


class OtherLightness(Lightness):
    """Has the same weights, and the same score on clean images."""

    def forward(self, images):
        return super().forward(images.amax((2, 3), keepdim=True))


def patches(image):
    """Each painted patch that can still be seen, as its channel and a box that is a little too wide."""
    for channel in range(3):
        with contextlib.suppress(ValueError):
            yield channel, np.add(painted_box(image, channel), [0, 0, 2.13, 0]).tolist()


class PatchFinder(nn.Module):
    def forward(self, images):
        found = [list(patches(levels(image))) for image in images]
        return [
            {"boxes": [box for _, box in each], "labels": [c + 1 for c, _ in each], "scores": [1.0] * len(each)}
            for each in found
        ]


class LikeDetr(nn.Module):
    """Has the inputs and outputs of Hugging Face's detectors, and the source's ids as its labels."""

    def __init__(self, model_type):
        super().__init__()
        names = dict.fromkeys(range(91), "N/A") | {each["id"]: each["name"] for each in CATEGORIES}
        self.config = SimpleNamespace(model_type=model_type, id2label=names)

    def forward(self, pixel_values, pixel_mask):
        is_detr = self.config.model_type == "detr"
        if is_detr:
            mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
            pixel_values = pixel_values.cpu() * std + mean
        logits, boxes = torch.full((len(pixel_mask), 3, 91 + is_detr), -9.0), torch.zeros(len(pixel_mask), 3, 4)
        logits[..., 91:] = 0
        for place, (image, mask) in enumerate(zip(pixel_values, pixel_mask, strict=True)):
            height, width = int(mask[:, 0].sum()), int(mask[0].sum())
            for channel, (left, top, right, bottom) in patches(levels(image[:, :height, :width])):
                logits[place, 2 - channel, CATEGORIES[channel]["id"]] = 9
                box = torch.tensor([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top])
                boxes[place, 2 - channel] = box / torch.tensor([width, height, width, height])
        return SimpleNamespace(logits=logits, pred_boxes=boxes)


def coco_scores(scenes, change):
    """From the source's own files, with no loader."""
    results = [
        {"image_id": entry["id"], "category_id": CATEGORIES[channel]["id"], "score": 1}
        | {"bbox": [left, top, min(right, entry["width"]) - left, bottom - top]}
        for entry in scenes.coco["images"]
        for channel, (left, top, right, bottom) in patches(change(scenes.pixels[entry["file_name"]]))
    ]
    truth = COCO()
    objects = [
        each | {"id": each["id"] + 1, "iscrowd": 0, "area": each["bbox"][2] * each["bbox"][3]}
        for each in scenes.coco["annotations"]
    ]
    truth.dataset = scenes.coco | {"annotations": objects, "info": {}}
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return {"mAP": 100 * evaluation.stats[0], "mAP50": 100 * evaluation.stats[1]}


def test_the_default_is_the_papers_table(greys, tmp_path, capsys, device):
    run = gs.robustness(Lightness().to(device), greys, out=tmp_path / "run", batch_size=5)
    assert {name: list(row) for name, row in run.scores.items()} == {name: [1, 2, 3, 4, 5] for name in gs.DISTORTIONS}
    assert run.clean == {"top-1": 100}
    for severity in range(1, 6):
        right = [(grey + 25.5 * severity >= 128) == (grey > 128) for grey in GREYS]
        assert run.scores["brightness"][severity]["top-1"] == pytest.approx(100 * np.mean(right))
    mean = np.mean([cell["top-1"] for row in run.scores.values() for cell in row.values()])
    saved = json.loads((tmp_path / "run/robustness.json").read_text())
    assert saved["mPC"] == run.mpc == {"top-1": pytest.approx(mean)}
    assert saved["rPC"] == run.rpc == {"top-1": pytest.approx(mean / 100)}
    assert gs.Robustness.load(tmp_path / "run") == run
    assert (tmp_path / "run/robustness.md").read_text() == str(run)
    assert ["mPC", f"{mean:.2f}"] in [line.replace("|", "").split()[:2] for line in str(run).splitlines()]
    assert Image.open(tmp_path / "run/robustness.png").width > 1000
    assert "Scoring" in capsys.readouterr().err


def test_held_out_distortions_are_shown_but_not_in_mpc(greys):
    run = gs.robustness(Lightness(), greys, distortions=["saturate", "brightness"], severities=[5])
    assert run.mpc == run.scores["brightness"][5] != run.scores["saturate"][5]
    assert "saturate (held out)" in str(run) and "mPC (1 of 75 cells)" in str(run)
    alone = gs.robustness(Lightness(), greys, distortions=["saturate"], severities=[5])
    assert alone.mpc == alone.rpc == {} and "n/a" in str(alone)


def test_modes_and_generators_are_left_as_found_even_after_an_error(greys):
    model, state = Lightness(fatal_call=2), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        gs.robustness(model, greys, **ONE_CELL)
    assert (model.training, model.dropout.training, model.frozen.training) == (True, True, False)
    guessing = {"predict": lambda _, batch: torch.rand(len(batch[0]), 2), "batch_size": 1} | FOUR_CELLS
    first = gs.robustness(model.eval(), greys, **guessing)
    assert not model.training and torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert gs.robustness(model, greys, **guessing) == first


def test_an_interrupted_run_carries_on(greys, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        gs.robustness(Lightness(fatal_call=4), greys, out=tmp_path, **FOUR_CELLS)
    unfinished = gs.Robustness.load(tmp_path)
    assert unfinished.missing == [("gaussian_noise", 1), ("gaussian_noise", 5)]
    assert "mPC" not in json.loads((tmp_path / "robustness.json").read_text())
    for ask in lambda: unfinished.mpc, unfinished.table, lambda: unfinished.plot(tmp_path / "early.png"):
        with pytest.raises(gs.DataError, match="2 passes left"):
            ask()
    resumed = gs.robustness(model := Lightness(), greys, out=tmp_path, batch_size=100, **FOUR_CELLS)
    assert model.calls == 3
    assert resumed == gs.robustness(Lightness(), greys, name=tmp_path.name, **FOUR_CELLS)
    (tmp_path / "robustness.md").write_text("my notes")
    assert gs.robustness(Lightness(), greys, out=tmp_path, **FOUR_CELLS) == resumed
    assert (tmp_path / "robustness.md").read_text() == "my notes"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": Lightness(0.5001)}, "weights is"),
        ({"model": OtherLightness()}, "layers is"),
        ({"shards": None}, "dataset is"),
        ({"seed": 1}, "seed is 1 against 0"),
        ({"size": 16}, "size is 16 against None"),
        ({"backend": "imagecorruptions"}, "backend is"),
        ({"severities": [1]}, "severities is"),
        ({"output": gs.Output(normalize=True)}, "output is"),
        ({"predict": lambda model, batch: model(batch[0] / 2)}, "the clean score is"),
    ],
)
def test_another_run_is_refused_and_the_saved_one_kept(greys, tmp_path, change, message):
    options = {"shards": greys, "out": tmp_path} | FOUR_CELLS
    with pytest.raises(KeyboardInterrupt):
        gs.robustness(Lightness(fatal_call=3), **options)
    saved = (tmp_path / "robustness.json").read_bytes()
    with pytest.raises(gs.OptionError, match=message):
        gs.robustness(**{"model": Lightness()} | options | ({"shards": [greys] * 2} if "shards" in change else change))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [saved]


@pytest.mark.parametrize("name", ["robustness.json", "robustness.md", "robustness.png"])
def test_a_users_file_is_not_overwritten(greys, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(gs.GsesError, match=name):
        gs.robustness(model := Lightness(), greys, out=tmp_path, **ONE_CELL)
    assert model.calls == 0 and (tmp_path / name).read_text() == "{}"


def test_without_matplotlib_the_scores_are_still_saved(greys, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.warns(UserWarning, match="needs matplotlib"):
        gs.robustness(Lightness(), greys, out=tmp_path, **ONE_CELL)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".md"]


def test_two_runs_are_compared_and_their_names_stay_text(greys, tmp_path):
    import matplotlib

    name = "_a|$\\nope$ <b>\n\x1b[0m"
    first = gs.robustness(Lightness(), greys, name=name, **FOUR_CELLS)
    second = gs.robustness(Lightness(0.7), greys, **FOUR_CELLS)
    header, _, clean, *_ = first.table(second).splitlines()[2:]
    assert header.split(" | ")[1] == r"\_a\|\$\\nope\$ \<b\>\\n\\x1b\[0m"
    assert [clean.split("|")[place].strip() for place in (1, 2, 4, 6)] == ["clean", "100.00", "75.00", "-25.00"]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        first.plot(tmp_path / "both.svg", second)
    texts = [text.strip().split(":")[0] for text in ElementTree.parse(tmp_path / "both.svg").getroot().itertext()]
    assert {r"_a|$\nope$ <b>\n\x1b[0m", "Lightness", "brightness"} <= set(texts)
    with pytest.raises(gs.OptionError, match="exists"):
        first.plot(tmp_path / "both.svg")
    with pytest.raises(gs.OptionError, match="cannot be compared: severities"):
        first.table(msgspec.structs.replace(second, severities=[1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": lambda images: images}, "torch.nn.Module"),
        ({"predict": lambda _, batch: torch.zeros(len(batch[0]), 1000)}, "2 classes"),
        ({"predict": lambda _, batch: torch.full((len(batch[0]), 2), torch.nan)}, "NaN"),
        ({"predict": lambda _, batch: batch[1] + 1}, "the label 2 was predicted"),
        ({"augment": [gs.GSES(mode="replace")]}, "must not distort"),
        ({"train": True}, "no train="),
        ({"max_bad_samples": 1}, "no max_bad_samples="),
        ({"drop_last": True}, "no drop_last="),
        ({"world_size": 2}, "world_size must be 1"),
        ({"task": "detection"}, "unknown task"),
        ({"backend": "dali"}, "unknown backend"),
        ({"metrics": {"NIQE": max}}, "for restorers"),
    ],
)
def test_what_would_give_a_wrong_score_is_refused(greys, options, message):
    with pytest.raises(gs.OptionError, match=message):
        gs.robustness(**{"model": Lightness(), "shards": greys} | ONE_CELL | options)


def test_a_repeated_dataset_is_refused(greys):
    with pytest.raises(gs.OptionError, match="without repeats"):
        gs.robustness(Lightness(), {greys: 2}, **ONE_CELL)


def test_a_classifier_may_name_no_class(greys):
    assert gs.robustness(Lightness(), greys, predict=lambda _, batch: batch[1] - 1, **ONE_CELL).clean == {"top-1": 0}


def test_a_run_carries_on_with_the_model_compiled(greys, tmp_path):
    first = gs.robustness(Lightness(), greys, out=tmp_path, **ONE_CELL)
    assert gs.robustness(torch.compile(Lightness(), backend="eager"), greys, out=tmp_path, **ONE_CELL) == first


def test_a_classifier_that_orders_the_classes_differently_is_refused(greys):
    model = Lightness()
    model.config = SimpleNamespace(id2label={0: "light", 1: "dark"})
    with pytest.raises(gs.OptionError, match="'dark' is the label 1 to the model"):
        gs.robustness(model, greys, **ONE_CELL)
    mapped = gs.robustness(model, greys, predict=lambda model, batch: model(batch[0]).argmin(1), **ONE_CELL)
    assert mapped.clean == {"top-1": 0} and mapped.rpc == {}


@pytest.mark.parametrize("model_type", [None, "detr", "rt_detr"])
def test_detectors_get_the_scores_of_pycocotools(scenes, model_type):
    model, options = PatchFinder(), {}
    if model_type:
        model, options = LikeDetr(model_type), {"labels": gs.Labels(source_ids=True), "augment": []}
    cells = {"distortions": ["pixelate", "contrast"], "severities": [5], "backend": "imagecorruptions"}
    run = gs.robustness(model, scenes.shards, **cells | options)
    pixelated = coco_scores(scenes, lambda image: imagecorruptions.corrupt(image, 5, "pixelate"))
    assert run.clean == pytest.approx(coco_scores(scenes, lambda image: image))
    assert run.scores["pixelate"][5] == pytest.approx(pixelated)
    assert 0 < pixelated["mAP"] < run.clean["mAP"] - 10 < run.clean["mAP50"]
    assert run.scores["contrast"][5] == {"mAP": 0, "mAP50": 0}  # nothing is found


@pytest.mark.parametrize("kind", ["masks", "keypoints"])
def test_labels_that_would_not_be_scored_are_refused(scenes, kind):
    with pytest.raises(gs.OptionError, match=f"only boxes, so it takes no {kind}"):
        gs.robustness(PatchFinder(), scenes.shards, **ONE_CELL | {kind: True})


def test_boxes_are_scored_in_the_stored_images_pixels(scenes):
    assert gs.robustness(PatchFinder(), scenes.shards, size=200, **ONE_CELL).clean["mAP50"] == pytest.approx(100)


def detector(num_classes):
    backbone = nn.Conv2d(3, 32, 16, 16)
    backbone.out_channels = 32
    anchors = torchvision.models.detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    options = {"anchor_generator": anchors, "score_thresh": 0, "min_size": 48, "max_size": 96}
    return torchvision.models.detection.RetinaNet(backbone, num_classes, **options)


def test_a_torchvision_detector_is_scored_and_another_numbering_refused(scenes):
    assert 0 <= gs.robustness(detector(4), scenes.shards, **ONE_CELL).clean["mAP"] < 50
    for model in detector(92), LikeDetr("detr"):
        with pytest.raises(gs.OptionError, match=r"classes and the shards have 3.*source_ids=True"):
            gs.robustness(model, scenes.shards, **ONE_CELL)
    with pytest.raises(gs.OptionError, match="3 classes, so it cannot predict the id 90"):
        gs.robustness(detector(4), scenes.shards, labels=gs.Labels(source_ids=True), **ONE_CELL)
    with pytest.raises(gs.OptionError, match="'green' is the label 7 to the model, and 0"):
        gs.robustness(LikeDetr("detr"), scenes.shards, labels=gs.Labels(classes=["green"]), **ONE_CELL)
    with pytest.raises(gs.OptionError, match="letterbox's bars"):
        gs.robustness(LikeDetr("detr"), scenes.shards, size=64, labels=gs.Labels(source_ids=True), **ONE_CELL)
    with pytest.raises(gs.OptionError, match="pass predict="):
        gs.robustness(LikeDetr("yolos"), scenes.shards, **ONE_CELL)


@pytest.mark.parametrize(("fields", "message"), [({}, "'scores'"), ({"scores": [float("nan")]}, "NaN")])
def test_detections_without_usable_scores_are_refused(scenes, fields, message):
    prediction = {"boxes": [[0, 0, 9, 9]], "labels": [1]} | fields
    with pytest.raises(gs.OptionError, match=message):
        gs.robustness(PatchFinder(), scenes.shards, predict=lambda _, batch: [prediction] * len(batch[0]), **ONE_CELL)


@pytest.mark.parametrize("options", [{}, {"size": 64, "batch_size": 2}], ids=["whole", "padded"])
def test_restorers_get_the_mean_over_images_without_padding(pairs, options):
    def expected(change):
        rows = []
        for name, clean in pairs.clean.items():
            restored = 255 - change(pairs.degraded[name]).astype(float) // 2 * 2
            window = {"gaussian_weights": True, "use_sample_covariance": False}
            ssim = structural_similarity(clean.astype(float), restored, data_range=255, channel_axis=2, **window)
            rows.append([10 * np.log10(255**2 / np.mean((restored - clean) ** 2)), ssim, clean.shape[1]])
        return pytest.approx(dict(zip(["PSNR", "SSIM", "width"], np.mean(rows, axis=0), strict=True)), rel=1e-4)

    def predict(_, batch):
        return 1 - (batch[0] * 255).round() // 2 * 2 / 255

    metrics = {"width": lambda restored, clean: torch.tensor([[restored.shape[-1]]])}
    run = gs.robustness(nn.Identity(), pairs.shards, predict=predict, metrics=metrics, **ONE_CELL | options)
    assert run.clean == expected(lambda image: image)
    assert run.mpc == expected(lambda image: gs.corrupt(image, "contrast", severity=5, seed=0))


def test_without_pairs_the_stored_image_is_the_target(scenes):
    cell = {"distortions": ["zoom_blur"], "severities": [2], "backend": "imagecorruptions"}
    run = gs.robustness(nn.Identity(), scenes.shards, task="restoration", **cell)
    errors = [imagecorruptions.corrupt(each, 2, "zoom_blur") - each.astype(float) for each in scenes.pixels.values()]
    assert run.clean == {"PSNR": 100, "SSIM": 1}
    assert run.mpc["PSNR"] == pytest.approx(np.mean([10 * np.log10(255**2 / np.mean(each**2)) for each in errors]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"predict": lambda _, batch: batch[0][:, :1]}, "for targets of the shape"),
        ({"predict": lambda _, batch: batch[0] * 255}, "from 0 to 1"),
        ({"predict": lambda _, batch: batch[0] * torch.nan}, "NaN"),
        ({"metrics": {"odd": lambda *_: torch.nan}}, "'odd': nan"),
        ({"metrics": {"PSNR": max}}, "other than PSNR"),
        ({"augment": [gs.CopyBlend()]}, "no augment="),
        ({"size": 8}, "SSIM needs 11"),
    ],
)
def test_a_restorers_unusable_output_is_refused(pairs, options, message):
    with pytest.raises(gs.GsesError, match=message):
        gs.robustness(nn.Identity(), pairs.shards, **ONE_CELL | options)
