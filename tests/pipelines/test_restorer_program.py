import json
import os
import subprocess
import sys
from pathlib import Path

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
