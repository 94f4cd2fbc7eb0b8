"""Parses the command line. Each command imports its own libraries, so that --help is instant."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from gses_stream.cli.convert_options import add_formats
from gses_stream.cli.robustness_options import add_robustness
from gses_stream.cli.text import PrintableLog, printable, say
from gses_stream.errors import GsesError
from gses_stream.options import parse_size

_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it may quote names that the shell put in for a pattern


def _add_inspection(commands: Any) -> None:
    summaries = {
        "info": "print the counts, sizes and classes of shards",
        "verify": "check every checksum, image and label of shards, and list the faults",
        "preview": "draw what a loader yields from shards",
        "bench": "time a loader on shards, and name the stage that limits it",
    }
    for name, summary in summaries.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        command.add_argument("shards", metavar="SHARDS", help="the folder or URL of the shards")
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    bench = commands.choices["bench"]
    bench.add_argument("--batch-size", type=int, default=16, metavar="N", help="samples in a batch (default: 16)")
    bench.add_argument(
        "--size",
        type=parse_size,
        help="the loader's size, as one side or HEIGHTxWIDTH (default: 640 for detection, at most 256 for pairs, and "
        "otherwise at most 224)",
    )
    bench.add_argument(
        "--gses",
        type=float,
        default=0.5,
        metavar="P",
        help="GSES's p: new samples as a share of the images (default: 0.5)",
    )
    bench.add_argument("--seconds", type=float, default=5, help="how long to time each loader (default: 5)")
    bench.add_argument("--device", help="cpu or cuda (default: a GPU if there is one)")
    bench.add_argument(
        "--threads", type=int, metavar="N", help="the loader's threads (default: one for each core, at most 16)"
    )
    preview = commands.choices["preview"]
    preview.add_argument(
        "--sheet",
        type=Path,
        metavar="PNG",
        help="a new file for the picture (default: gses-preview.png, or the next free name)",
    )
    preview.add_argument("--count", type=int, help="how many samples to draw, up to 256 (default: 16)")
    preview.add_argument(
        "--id", help="draw only the sample with this id or file name, twice as large and with its crowd regions"
    )
    preview.add_argument(
        "--font", metavar="TTF", help="a TrueType or OpenType font, for names that are not in Latin letters"
    )
    preview.add_argument(
        "--size", type=parse_size, help="the loader's size, as one side or HEIGHTxWIDTH (default: whole images)"
    )
    preview.add_argument("--seed", type=int, default=0, help="decides which samples are drawn (default: 0)")
    preview.add_argument(
        "--gses", type=float, default=0, metavar="P", help="apply GSES to this share of the samples (default: 0)"
    )
    preview.add_argument("--augment", action="store_true", help="flip samples at random, and copy-blend every pair")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gses-stream", description="Make shards, and stream them with GSES.")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="train a small detector on a made-up dataset, and draw the distortions")
    demo.add_argument(
        "--sheet",
        type=Path,
        metavar="PNG",
        help="a new file for the picture (default: gses-demo.png, or the next free name)",
    )

    add_formats(
        commands.add_parser("convert", help="write a dataset as shards", description="Write a dataset as shards.")
    )
    _add_inspection(commands)
    add_robustness(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    log = logging.StreamHandler()
    log.setFormatter(PrintableLog())
    logging.basicConfig(handlers=[log])
    try:
        importlib.import_module(f"gses_stream.cli.{arguments.command}").run(arguments)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (GsesError, OSError) as error:
        say(f"gses-stream: error: {error}", *getattr(error, "__notes__", ()), file=sys.stderr)
        return 1
    except KeyboardInterrupt as error:
        say("gses-stream: interrupted", *getattr(error, "__notes__", ()), file=sys.stderr)
        return _INTERRUPTED
    return 0
