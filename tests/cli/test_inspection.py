"""`info`, `verify` and `preview`."""

import contextlib
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from loading import flip_a_bit
from pairs import Pairs, noise
from PIL import Image
from scenes import let_any_file_through
from servers import Site

import gses_stream as gs
from gses_stream.cli.main import main


def test_info_counts_what_the_source_has(scenes, capsys):
    assert main(["info", str(scenes.shards), "--json"]) == 0
    described, annotations = json.loads(capsys.readouterr().out), scenes.coco["annotations"]
    widths = sorted(image["width"] for image in scenes.coco["images"])
    assert (described["task"], described["samples"], described["objects"]) == ("detection", 20, len(annotations))
    assert described["width"] == {"least": widths[0], "median": widths[9], "most": widths[-1]}
    assert described["images_without_objects"] == 20 - len({each["image_id"] for each in annotations})
    assert described["bytes"] == sum(path.stat().st_size for path in scenes.shards.glob("*.tar"))
    assert {each["id"]: each["objects"] for each in described["classes"]} == Counter(
        each["category_id"] for each in annotations
    )


def test_info_draws_a_histogram_and_keeps_names_as_text(tmp_path, capsys):
    examples = [gs.Example(noise(8, 8), boxes=[[0, 0, 4, 4]] * 3, labels=labels) for labels in ([0, 0, 0], [0, 1, 1])]
    gs.write_shards(examples, tmp_path, classes=["{cat}", "\x1b[2Jdog"])
    assert main(["info", str(tmp_path)]) == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()[-2:]] == [
        ["{cat}", "2", "4", "#" * 40],
        ["\\x1b[2Jdog", "1", "2", "#" * 20],
    ]


@pytest.mark.parametrize("max_side", [None, 60])
def test_info_measures_boxes_in_the_sources_pixels_and_counts_marks(tmp_path, capsys, max_side):
    boxes = [[0, 0, 10, 20], [7, 7, 39, 39], [1, 1, 111, 101], [0, 0, 200, 130], [5, 5, 5, 9]]
    marks = [{"difficult": 1}, {"difficult": "true"}, {"difficult": 0}, {"iscrowd": 1}, {}]
    example = gs.Example(noise(130, 200), boxes=boxes, labels=[0] * 5, annotations=marks)
    gs.write_shards([gs.Example(noise(9, 9), boxes=[]), example], tmp_path, classes=["a"], max_side=max_side)
    described = gs.info(tmp_path)
    assert (described["crowds"], described["difficult"]) == (1, 2)
    assert described["box_width"] == {"least": 10, "median": 32, "most": 110}
    assert described["box_height"] == {"least": 20, "median": 32, "most": 100}
    assert described["box_sizes"] == {"small": 1, "medium": 1, "large": 1}
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert gs.verify(tmp_path) == []
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"difficult": 3}))
    (fault,) = gs.verify(tmp_path)
    assert "it counts 3 difficult objects, and the labels have 2" in fault
    del manifest["difficult"]  # as earlier releases wrote it
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert gs.info(tmp_path) == described
    with contextlib.closing(Site(tmp_path)) as site:
        assert gs.info(site.url, remote=gs.Remote(cache=tmp_path / "cache"))["difficult"] is None
    assert main(["info", str(tmp_path)]) == 0
    assert "1 small (under 32 x 32), 1 medium, 1 large" in capsys.readouterr().out


def test_verify_lists_every_fault(scenes, tmp_path, capsys):
    folder = shutil.copytree(scenes.shards, tmp_path / "copy")
    assert main(["verify", str(folder)]) == 0
    assert "sound" in capsys.readouterr().out
    rows = np.load(folder / "index-samples.npy")
    flip_a_bit(folder / "shard-000000.tar", rows["image"]["offset"][0] + 99)
    flip_a_bit(folder / "shard-000000.tar", rows["labels"]["offset"][1])
    flip_a_bit(folder / "shard-000001.tar", 3)  # a header, which no sample covers
    (folder / "shard-000002.tar").unlink()
    assert main(["verify", str(folder), "--json"]) == 1
    faults = json.loads(capsys.readouterr().out)["faults"]
    shards = Counter(fault.partition("shard-00000")[2][0] for fault in faults)
    assert shards == {"0": 3, "1": 1, "2": 1 + (rows["shard"] == 2).sum()}
    assert sum("'scene." in fault for fault in faults) == len(faults) - 3
    flip_a_bit(folder / "index-names.npy", -1)
    assert ["index-names.npy" in fault for fault in gs.verify(folder)] == [True, False, False, False]


def test_verify_decodes_each_image(tmp_path, monkeypatch):
    assert gs.verify(Pairs(tmp_path, [(70, 90)] * 2, 2, np.uint16, storage="tiles").shards) == []
    with monkeypatch.context() as patch:
        let_any_file_through(patch)
        gs.write_shards([gs.Example(b"junk", name="a"), gs.Example(noise(8, 9), name="b")], tmp_path / "out")
    first, second = gs.verify(tmp_path / "out")
    assert "'a'" in first and "does not decode" in first
    assert "'b'" in second and "9 x 8, and the index says 8 x 8" in second


@pytest.mark.parametrize("command", ["info", "verify", "preview"])
def test_a_folder_without_shards_gets_a_message(tmp_path, capsys, command):
    assert main([command, str(tmp_path)]) == 1
    assert "holds no shards" in capsys.readouterr().err


def preview(folder, sheet, capsys, *options):
    assert main(["preview", str(folder), "--sheet", str(sheet), "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)["samples"], np.array(Image.open(sheet))[24:, 6:]


def test_preview_draws_the_loaders_boxes_masks_and_keypoints(tmp_path, capsys):
    fields = {"segmentation": [[20, 20, 60, 20, 20, 60]], "keypoints": [70, 70, 2, 0, 0, 0]}
    example = gs.Example(np.zeros((100, 100, 3), np.uint8), boxes=[[20, 20, 80, 80]], labels=[0], annotations=[fields])
    gs.write_shards([example], tmp_path / "out", classes=[{"id": 1, "name": "", "keypoints": ["nose", "tail"]}])
    (sample,), sheet = preview(tmp_path / "out", tmp_path / "a.png", capsys)
    assert sample["objects"] == [{"class": "", "box": [20, 20, 80, 80]}]
    edge, in_mask, point, outside_mask, origin = (
        sheet[y, x, 1] for y, x in [(200, 320), (120, 120), (280, 280), (220, 220), (1, 1)]
    )
    assert (edge, in_mask, point, outside_mask, origin) == (255, 110, 255, 0, 0)
    assert main(["preview", str(tmp_path / "out"), "--sheet", str(tmp_path / "a.png")]) == 1


def test_preview_shows_pairs_classes_and_distortions(tmp_path, capsys):
    pairs = Pairs(tmp_path, [(400, 400)])
    (sample,), sheet = preview(pairs.shards, tmp_path / "a.png", capsys)
    np.testing.assert_array_equal(sheet[:400, :400], pairs.degraded["0.png"])
    np.testing.assert_array_equal(sheet[:400, 406:806], pairs.clean[sample["clean_source"]])
    gs.write_shards([gs.Example(noise(9, 9), label=0, name="é\n" * 99)] * 9, tmp_path / "out", classes=["cat"])
    samples, _ = preview(tmp_path / "out", tmp_path / "b.png", capsys, "--count=5", "--gses=1", "--augment", "--size=8")
    assert [(sample["class"], sample["distortion"] in gs.DISTORTIONS) for sample in samples] == [("cat", True)] * 5


def test_a_mask_of_the_wrong_size_is_a_fault_and_spoils_no_preview(tmp_path, capsys):
    fields = {"segmentation": {"size": [5, 5], "counts": [3, 22]}}
    gs.write_shards(
        [gs.Example(noise(9, 9), boxes=[[0, 0, 4, 4]], labels=[0], annotations=[fields])],
        tmp_path / "out",
        classes=["a"],
    )
    assert "its RLE is 5 x 5, and the image is 9 x 9" in gs.verify(tmp_path / "out")[0]
    assert len(preview(tmp_path / "out", tmp_path / "a.png", capsys)[0]) == 1


def test_bench_reports_each_kind_of_dataset(scenes, tmp_path, capsys):
    options = ["--seconds=0.05", "--gses=0.05", "--batch-size=32"]
    assert main(["bench", str(Pairs(tmp_path, [(30, 40)] * 32, 3).shards), "--json", *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["loader"], report["size"], len(report["results"])) == ("RestorationLoader", 30, 2)
    for result in report["results"].values():
        assert result["reading"] + result["decoding"] + result["augmenting"] == pytest.approx(1, abs=0.01)
    assert main(["bench", str(scenes.shards), "--size=32", *options]) == 0
    assert "limits the rate" in capsys.readouterr().out
