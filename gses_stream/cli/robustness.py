"""The `robustness` command: `gs.robustness` on a saved model, and tables and plots of saved runs."""

import argparse
import ast
import os
import re
import shlex
from typing import Any

import torch.distributed as dist

import gses_stream as gs
from gses_stream.distortions import library
from gses_stream.errors import GsesError, OptionError, SetupError
from gses_stream.evaluate.folder import PLOT
from gses_stream.evaluate.plot import format_of

_PASSED_ON = (
    *("out", "name", "distortions", "severities", "backend", "at"),
    *("size", "batch_size", "device", "memory_cache_gb", "seed", "y_channel", "crop_border"),
)
_SCORING = (*_PASSED_ON, "no_held_out", "classes", "rename", "scale")
_KEYWORD = "|".join([*_SCORING, "despite"])
# A keyword stands at a message's start, as in "size must be", or as a word of its own, as in "size=" and "size=640".
_MENTION = re.compile(rf"^({_KEYWORD})(?= must | is | names )|(?<![^ ])({_KEYWORD})=(\d*)(?=[ .,;:]|$)")
_DESPITE = re.compile(r"despite=(\[('[\w .]+'(, )?)+\])$")
_PHRASES = {
    "labels=gs.Labels(rename=...)": "--rename OLD=NEW",
    "labels=gs.Labels(classes=...)": "--classes",
    "labels= is for": "--classes and --rename are for",
    "call gs.robustness again": "run its command again",
    "so predict= or a setting within the model has changed": "so a setting within the model has changed",
    "pass predict=, a function of the model and the batch that returns images like the targets": "it must restore "
    "images like the targets, at the scale of the shards or of --scale",
    "degrade= ": "--scale ",
}


def _flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _with_flags(message: str) -> str:
    """The message as it should read on the command line, where Python's keywords are of no use."""
    for phrase, instead in _PHRASES.items():
        message = message.replace(phrase, instead)
    message = _DESPITE.sub(lambda found: shlex.join(["--despite", *ast.literal_eval(found[1])]), message)
    return _MENTION.sub(lambda found: f"{_flag(found[1] or found[2])} {found[3] or ''}".rstrip(), message)


def _check(arguments: argparse.Namespace) -> None:
    """Now, and not after hours of scoring."""
    if arguments.shards is None and (arguments.model is not None or not arguments.compare):
        raise OptionError("give MODEL and SHARDS to score a model, or --compare and the folders of saved runs")
    if arguments.model is None and (given := [name for name in _SCORING if vars(arguments)[name] is not None]):
        raise OptionError(f"{_flag(given[0])} is for scoring, so it needs MODEL and SHARDS before --compare")
    if arguments.despite and len(arguments.compare) + (arguments.model is not None) < 2:
        raise OptionError("--despite is for two runs or more; name the others with --compare")
    if (plot := arguments.plot) and os.path.lexists(plot):
        raise OptionError(f"{plot} exists; name another file with --plot")
    if plot and arguments.out and plot.resolve() == (arguments.out / PLOT).resolve():
        raise OptionError(f"{plot} is where the run keeps its own plot; name another file with --plot")
    if plot and not plot.parent.is_dir() and plot.parent not in (arguments.out, *getattr(arguments.out, "parents", ())):
        raise OptionError(f"--plot names a file in {plot.parent}, which is not a folder")
    if plot:
        format_of(plot)


def _distortions(arguments: argparse.Namespace) -> list[str]:
    if arguments.distortions or arguments.no_held_out:
        return list(arguments.distortions or gs.DISTORTIONS)
    try:
        library.load()
    except SetupError as error:
        if arguments.backend != "imagecorruptions":
            error.add_note("To score without the held-out distortions, pass --no-held-out.")
        raise
    return [*gs.DISTORTIONS, *gs.HELD_OUT_DISTORTIONS]


def _score(arguments: argparse.Namespace, others: list[gs.Robustness]) -> gs.Robustness:
    given: dict[str, Any] = {name: value for name in _PASSED_ON if (value := vars(arguments)[name]) is not None}
    given["distortions"] = _distortions(arguments)
    if arguments.out is None:
        given.setdefault("name", arguments.model)
    if arguments.classes or arguments.rename:
        given["labels"] = gs.Labels(classes=arguments.classes, rename=dict(arguments.rename or ()))
    if arguments.scale is not None:
        given["degrade"] = [gs.Downscale(arguments.scale)]
    gs.launch().join("gloo")  # the ranks exchange only scores
    try:
        return gs.robustness(
            arguments.model, arguments.shards, comparable_to=others, despite=arguments.despite, **given
        )
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    runs, is_first = [*map(gs.Robustness.load, arguments.compare)], gs.launch().rank == 0
    for each in runs:
        each.mean([])  # refuses an unfinished run
    if arguments.model is not None:
        runs.append(_score(arguments, runs))
    if not is_first:
        return
    first, *others = runs
    print(first.table(*others, despite=arguments.despite), end="")
    if arguments.plot:
        first.plot(arguments.plot, *others, despite=arguments.despite)


def run(arguments: argparse.Namespace) -> None:
    try:
        _run(arguments)
    except GsesError as error:
        error.args = (_with_flags(str(error)),)
        if isinstance(error, ImportError):  # it prints this, and not its arguments
            error.msg = error.args[0]
        raise
