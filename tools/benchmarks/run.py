"""The command line of tools/benchmark.py."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import classification, commands, detection, gpu, operators, pairs, recipes, remote, scale, trainers
from benchmarks.clock import Clock
from benchmarks.inputs import Inputs
from benchmarks.page import write_page
from benchmarks.report import Report

ROOT = Path(__file__).parents[2]
SECTIONS: dict[str, Callable[[Inputs, Clock], Report]] = {
    "photos": detection.photos,
    "memory": detection.memory,
    "unusual": detection.unusual,
    "host": detection.host_share,
    "classification": classification.loaders,
    "distortions": operators.distortions,
    "operators": operators.direct_calls,
    "nodes": operators.nodes,
    "recipes": recipes.loaders,
    "pairs": pairs.loaders,
    "trainers": trainers.adapters,
    "remote": remote.from_s3,
    "start": commands.first_batch,
    "commands": commands.each_command,
    "scale": scale.large_datasets,
    "gpu": gpu.targets,
}


def main(description: str) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--coco", type=Path, required=True, help="a COCO instances file whose images are JPEGs")
    parser.add_argument("--cifar", type=Path, help="class folders of 32 x 32 JPEGs, for the classification section")
    parser.add_argument("--pairs", type=Path, nargs=2, help="folders of degraded and of clean PNGs, for pairs")
    parser.add_argument("--sections", nargs="*", choices=SECTIONS, help="default: all that this machine can run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each loader in each round")
    parser.add_argument("--work", type=Path, help="keep the generated datasets here, and use them again")
    parser.add_argument("--write", action="store_true", help="put the kept results into docs/performance.md")
    arguments = parser.parse_args()
    runnable = [name for name in SECTIONS if name != "gpu" or torch.cuda.is_available()]
    chosen = runnable if arguments.sections is None else arguments.sections
    for section, option in (("classification", "cifar"), ("pairs", "pairs")):
        if section in chosen and not getattr(arguments, option):
            parser.error(f"the section {section} needs --{option}")
    (results := ROOT / "build" / "benchmark").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        inputs = Inputs(arguments.coco, arguments.cifar, arguments.pairs, arguments.work or Path(temporary))
        for name in chosen:
            with contextlib.redirect_stdout(sys.stderr):  # the peers' chatter
                report = SECTIONS[name](inputs, Clock(arguments.rounds, arguments.seconds))
            report.save(results / f"{name}.json")
            print(f"## {name}\n\n{report}\n", flush=True)
    if arguments.write:
        kept = {name: Report.load(path) for name in SECTIONS if (path := results / f"{name}.json").exists()}
        write_page(ROOT / "docs" / "performance.md", kept)
