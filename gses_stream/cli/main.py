"""Parses the command line. Each command imports its own libraries, so that --help is instant."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from gses_stream.cli.convert_options import add_formats
from gses_stream.errors import GsesError

_INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gses-stream", description="Make shards, and stream them with GSES.")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="train a small detector on a made-up dataset, and draw the distortions")
    demo.add_argument("--sheet", type=Path, metavar="PNG", help="where to save the picture (default: gses-demo.png)")

    add_formats(commands.add_parser("convert", help="write a dataset as shards"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        importlib.import_module(f"gses_stream.cli.{arguments.command}").run(arguments)
    except (GsesError, OSError) as error:
        print(f"gses-stream: error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt as error:
        print("gses-stream: interrupted", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return _INTERRUPTED
    return 0
