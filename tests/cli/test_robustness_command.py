"""The `robustness` command, on a frozen run of the restorer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import gses_stream as gs
from gses_stream.cli.main import main
from gses_stream.distortions import library

FROZEN = Path(__file__).parents[1] / "frozen"
MODEL, SHARDS = str(FROZEN / "0.6.0/restorer"), str(FROZEN / "0.2.1/shards/figures")
SCORE = [MODEL, SHARDS, "--distortions", "contrast", "--severities", "2"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(["robustness", *arguments]) == status
        return capsys.readouterr()

    return run


def test_it_scores_as_the_function_does_and_compares(command):
    output = command(*SCORE, "--out", "a").out
    assert output == (a := gs.Robustness.load("a")).table()
    assert a.scores == gs.robustness(MODEL, SHARDS, distortions=["contrast"], severities=[2]).scores
    refused = command(*SCORE, "--out", "b", "--no-y-channel", "--seed=1", "--compare", "a", status=1)
    assert refused.err.endswith("pass --despite seed y_channel\n") and not (refused.out or Path("b").exists())
    assert "cannot be compared" in command(*SCORE, "--severities", "3", "--compare", "a", status=1).err
    both = ["--despite", "seed", "y_channel"]
    command(*SCORE, "--out", "b", "--no-y-channel", "--seed=1")
    b = gs.Robustness.load("b")
    assert "unknown setting" in command(*SCORE, "--out", "c", "--compare", "a", "--despite", "typo", status=1).err
    assert not Path("c").exists()
    assert command("--compare", "a", "--compare", "b", "--despite", "seed", "--despite", "y_channel").out
    output = command("--compare", "a", "b", *both, "--plot", "both.pdf").out
    assert output == a.table(b, despite=both[1:]) and Path("both.pdf").read_bytes().startswith(b"%PDF")
    assert command(*SCORE, "--out", "b", "--no-y-channel", "--seed=1", "--compare", "a", *both).out == output
    assert "Name another folder as --out," in command(*SCORE, "--out", "b", status=1).err


def test_the_held_out_distortions_are_scored_unless_left_out(command, monkeypatch):
    def absent():
        raise gs.SetupError("OpenCV is missing")

    asked, score = [], gs.robustness

    def one_cell(*arguments, distortions, **options):
        asked.append(tuple(distortions))
        return score(*arguments, distortions=["contrast"], severities=[2], **options)

    monkeypatch.setattr(gs, "robustness", one_cell)
    command(MODEL, SHARDS)
    monkeypatch.setattr(library, "load", absent)
    assert "pass --no-held-out" in command(MODEL, SHARDS, status=1).err
    command(MODEL, SHARDS, "--no-held-out")
    assert asked == [gs.DISTORTIONS + gs.HELD_OUT_DISTORTIONS, gs.DISTORTIONS]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give MODEL and SHARDS"),
        ([MODEL, "--compare", "a"], "give MODEL and SHARDS"),
        (["--compare", "a", "--seed=0"], "--seed is for scoring"),
        ([*SCORE, "--despite", "size"], "--despite is for two runs"),
        ([*SCORE, "--compare", "absent"], "absent cannot be read"),
        ([*SCORE, "--plot", __file__], "exists; name another file with --plot"),
        ([*SCORE, "--plot", "absent/a.png"], "is not a folder"),
        ([*SCORE, "--plot", "run/robustness.png"], "keeps its own plot"),
        ([*SCORE, "--plot", "a.docx"], "file type"),
        (["runs/degrade=4", SHARDS], "error: runs/degrade=4 does not exist"),
        ([*SCORE, "--batch-size=0"], "--batch-size must be"),
        ([*SCORE, "--crop-border=90"], "within --crop-border 90,"),
        ([*SCORE, "--classes", "a"], "--classes and --rename are for detectors and classifiers"),
        ([*SCORE, "--device=tpu"], "--device must be"),
        (["out=size=.pt", SHARDS], "error: out=size=.pt does not exist"),
    ],
)
def test_errors_name_flags_and_save_nothing(command, arguments, message):
    scores = len(arguments) > 1 and arguments[1] == SHARDS
    assert message in command(*arguments, *["--out", "run"] * scores, status=1).err
    assert not Path("run/robustness.json").exists()


def test_under_torchrun_the_ranks_share_the_passes_and_one_prints(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    arguments = ["-m", "--", "gses_stream", "robustness", *SCORE, "--out", tmp_path]
    output = subprocess.check_output([*launch, *loopback, *arguments], env=environment, text=True, timeout=300)
    run = gs.Robustness.load(tmp_path)
    assert output.count(run.table()) == 1
    assert run.scores == gs.robustness(MODEL, SHARDS, distortions=["contrast"], severities=[2], device="cpu").scores
