"""Parses the command line. Each command imports its own libraries, so that --help is instant."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from gses_stream.errors import GsesError

_INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gses-stream", description="Make shards, and stream them with GSES.")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="train a small detector on a made-up dataset, and draw the distortions")
    demo.add_argument("--sheet", type=Path, metavar="PNG", help="where to save the picture (default: gses-demo.png)")

    convert = commands.add_parser("convert", help="write a dataset as shards")
    coco = convert.add_subparsers(dest="source_format", required=True).add_parser("coco", help="from a COCO JSON file")
    coco.add_argument("annotations", type=Path, metavar="ANNOTATIONS", help="an instances or keypoints file")
    coco.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    coco.add_argument("--images", type=Path, metavar="DIR", help="the images' folder (default: found near the file)")
    coco.add_argument("--shard-mb", type=float, default=256, metavar="MB", help="the size of a shard (default: 256)")
    order = coco.add_mutually_exclusive_group()
    order.add_argument("--seed", type=int, default=0, help="decides the stored order (default: 0)")
    order.add_argument("--keep-order", action="store_true", help="store the images in the file's order")
    coco.add_argument("--threads", type=int, help="how many images to check at once (default: one for each core)")
    coco.add_argument(
        "--exif",
        choices=("stored", "displayed"),
        default="stored",
        help="which way up a rotated photo was labelled, where its declared size does not tell (default: stored)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        importlib.import_module(f"gses_stream.cli.{arguments.command}").run(arguments)
    except (GsesError, OSError) as error:
        print(f"gses-stream: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("gses-stream: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return 0
