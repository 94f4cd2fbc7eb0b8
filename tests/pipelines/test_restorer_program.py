import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pairs import shrunk
from PIL import Image

import gses_stream as gs

PROGRAM = Path(__file__).parents[2] / "pipelines" / "train_restorer.py"


def test_the_restorer_learns_and_draws_its_result(photo, tmp_path):
    tiles = [photo[top : top + 50, 200:271] for top in range(0, 200, 50)]
    gs.write_shards(
        [gs.Example((shrunk(tile, 2) / 2).astype("uint8"), clean=tile) for tile in tiles], tmp_path / "shards"
    )
    command = [sys.executable, PROGRAM, tmp_path / "shards", tmp_path / "shards", "--out", tmp_path / "run"]
    subprocess.run(
        [*command, "--steps=40", "--size=24", "--channels=4"], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    scores = json.loads((tmp_path / "run/scores.json").read_text())
    assert scores["psnr"] > scores["input_psnr"] + 3
    assert Image.open(tmp_path / "run/before-after.png").size == (1200, 4 * 285)


def test_super_resolution_from_clean_images_gets_the_fields_scores(photo, tmp_path, monkeypatch):
    tiles = [photo[top : top + 50, 200:271] for top in range(0, 200, 50)]
    gs.write_shards(map(gs.Example, tiles), clean := tmp_path / "clean")
    gs.write_shards([gs.Example(shrunk(each, 2).astype("uint8"), clean=each) for each in tiles], tmp_path / "pairs")

    usual = {"degrade": [gs.Downscale(2)], "y_channel": True, "crop_border": 2}

    def run(train, val, *arguments):
        options = ["--steps=3", "--size=24", "--channels=4", f"--out={tmp_path / train}-run", *arguments]
        monkeypatch.setattr(sys, "argv", ["program", str(tmp_path / train), str(tmp_path / val), *options])
        network = runpy.run_path(str(PROGRAM), run_name="__main__")["UNet"](4, 2)
        network.load_state_dict(torch.load(tmp_path / f"{train}-run/model.pt"))
        assert gs.score(tmp_path / f"{train}-run", clean) == gs.score(network, clean, **usual)
        return network, json.loads((tmp_path / f"{train}-run/scores.json").read_text())

    with pytest.raises(SystemExit, match="pass a --scale"):
        run("clean", "pairs")
    with pytest.raises(SystemExit, match="has the scale 2, not 3"):
        run("pairs", "clean", "--scale=3")
    for network, scores in run("clean", "clean", "--scale=2"), run("pairs", "clean"):
        expected = gs.score(network, clean, **usual)
        assert [scores["psnr"], scores["ssim"]] == pytest.approx([*expected.values()], abs=1e-3)
        assert scores["convention"] == "on the Y channel, with a 2-pixel border cut off"
