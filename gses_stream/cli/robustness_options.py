"""The arguments of the `robustness` command. They are apart from its work, so that --help loads no torch."""

import argparse
from pathlib import Path
from typing import Any

from gses_stream.options import parse_size

_SUMMARY = "score a model on clean and distorted images, or set such runs side by side"
_USAGE = """%(prog)s MODEL SHARDS [--out RUN] [--compare RUN [RUN ...]] [options]
       %(prog)s --compare RUN [RUN ...] [--plot FILE] [--despite SETTING [SETTING ...]]"""
_LIST: dict[str, Any] = {"nargs": "+", "action": "extend"}  # a flag that is repeated adds to its list


def _renaming(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form OLD=NEW")
    return old, new


def _add_scoring(group: Any) -> None:
    add = group.add_argument
    add(
        "--out", type=Path, metavar="RUN", help="a folder for the scores, table and plot; an interrupted run carries on"
    )
    add("--name", help="the run's name in tables and plots (default: the name of --out, or else MODEL)")
    which = group.add_mutually_exclusive_group()
    which.add_argument(
        "--distortions", **_LIST, metavar="NAME", help="score only these (default: the 15 of mPC and the 4 held out)"
    )
    which.add_argument(
        "--no-held-out",
        action="store_true",
        default=None,
        help="leave out the 4 held-out distortions, which need OpenCV and are slower",
    )
    add("--severities", **_LIST, type=int, metavar="N", help="score only these, from 1 to 5 (default: all)")
    add(
        "--backend",
        choices=("native", "imagecorruptions"),
        help="whose code distorts the images: this package's (the default), or that library's",
    )
    add("--at", choices=("stored", "working", "output"), help="the size at which images are distorted, as in gs.GSES")
    add("--size", type=parse_size, help="the model's input, as one side or HEIGHTxWIDTH (default: the model's own)")
    add(
        "--classes",
        **_LIST,
        metavar="NAME",
        help="score only these classes of the shards, by their names after --rename",
    )
    add("--rename", **_LIST, type=_renaming, metavar="OLD=NEW", help="give classes of the shards the model's names")
    add("--batch-size", type=int, metavar="N", help="default: 8 for a detector, 64 for a classifier, 1 for a restorer")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add(
        "--memory-cache-gb",
        type=float,
        metavar="GB",
        help="memory for decoded images, on each rank's device (default: half of what is free)",
    )
    add("--seed", type=int, help="decides the distortions' random draws (default: 0)")


def _add_restorers(group: Any) -> None:
    add = group.add_argument
    add("--scale", type=int, metavar="N", help="make the inputs by scaling clean images down (default: the model's)")
    add(
        "--y-channel",
        action=argparse.BooleanOptionalAction,
        help="measure PSNR and SSIM on the Y of YCbCr, and not in RGB (default: as in the model's training run)",
    )
    add("--crop-border", type=int, metavar="N", help="pixels to leave out at each edge (default: as in that run)")


def add_robustness(commands: Any) -> None:
    command = commands.add_parser("robustness", help=_SUMMARY, description=f"{_SUMMARY.capitalize()}.", usage=_USAGE)
    command.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="an Ultralytics checkpoint, a timm or transformers model (a folder or a name), or a run folder of a "
        "program in pipelines/. An Ultralytics checkpoint is a pickle, which can run any code, so give only one that "
        "you trust",
    )
    command.add_argument("shards", nargs="?", metavar="SHARDS", help="the folder or URL of the shards to score it on")
    _add_scoring(command.add_argument_group("scoring"))
    _add_restorers(command.add_argument_group("scoring a restorer"))
    add = command.add_argument_group("comparing").add_argument
    add("--compare", **_LIST, type=Path, default=[], metavar="RUN", help="saved runs to show; a new one comes last")
    add("--plot", type=Path, metavar="FILE", help="a new file for a plot of all the runs, such as both.png")
    add("--despite", **_LIST, default=[], metavar="SETTING", help="settings in which the runs may differ")
