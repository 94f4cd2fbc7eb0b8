"""The command line of tools/benchmark.py."""

import argparse
import contextlib
import pkgutil
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.clock import Clock
from benchmarks.inputs import Inputs
from benchmarks.report import Report
from benchmarks.versions import ROOT, Versions

# Each is imported when it runs, so that it needs only its own libraries.
SECTIONS = {
    "photos": "detection:photos",
    "large": "large:loaders",
    "strength": "large:strength",
    "memory": "detection:memory",
    "unusual": "detection:unusual",
    "python": "interpreter:python",
    "small": "interpreter:small_photos",
    "tiny": "classification:tiny_images",
    "crops": "classification:crops_of_photos",
    "timm": "timm_recipe:training",
    "distortions": "operators:distortions",
    "operators": "operators:direct_calls",
    "nodes": "operators:nodes",
    "yolo": "recipes:yolo",
    "jitter": "recipes:jitter",
    "crowded": "recipes:crowded_jitter",
    "transforms": "steps:transforms",
    "pairs": "pairs:loaders",
    "basicsr": "pairs:beside_basicsr",
    "degrade": "degrading:beside_basicsr",
    "trainers": "trainers:adapters",
    "robustness": "robustness:all_passes",
    "remote": "remote:from_s3",
    "start": "commands:first_batch",
    "commands": "commands:each_command",
    "scale": "scale:large_datasets",
    "datasets": "datasets:selections",
    "baseline": "baseline:compare",
    "renderer": "renderer:alone",
    "gpu": "gpu:targets",
    "gpu_interfaces": "gpu:interfaces",
    "gpu_start": "gpu:first_batch",
}
_NEEDS = {
    "tiny": ["cifar"],
    "robustness": ["cifar"],
    "pairs": ["pairs"],
    "basicsr": ["pairs"],
    "python": ["pairs"],
    "baseline": ["baseline", "cifar", "pairs"],
    "gpu_interfaces": ["pairs"],
}


def main(description: str) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--coco", type=Path, required=True, help="a COCO instances file whose images are JPEGs")
    parser.add_argument("--cifar", type=Path, help="class folders of 32 x 32 JPEGs, for the section tiny")
    parser.add_argument("--pairs", type=Path, nargs=2, help="folders of degraded and of clean PNGs")
    parser.add_argument(
        "--baseline", type=Path, metavar="FOLDER", help="a checkout of an earlier release, to measure too"
    )
    parser.add_argument("--sections", nargs="*", choices=SECTIONS, help="default: all that this machine can run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each loader in each round")
    parser.add_argument("--work", type=Path, help="keep the generated datasets here, and use them again")
    parser.add_argument(
        "--write",
        action="store_true",
        help="put these sections into docs/performance.md; after an empty --sections, all that build/benchmark holds",
    )
    arguments = parser.parse_args()
    runnable = {name: torch.cuda.is_available() for name in SECTIONS if name.startswith("gpu")}
    runnable["baseline"] = bool(arguments.baseline)
    chosen = (
        [name for name in SECTIONS if runnable.get(name, True)] if arguments.sections is None else arguments.sections
    )
    for section in chosen:
        if missing := [f"--{option}" for option in _NEEDS.get(section, ()) if not getattr(arguments, option)]:
            parser.error(f"the section {section} needs {' and '.join(missing)}")
    if arguments.baseline and not all(
        (arguments.baseline / each).exists() for each in ("gses_stream", "pyproject.toml")
    ):
        parser.error(f"{arguments.baseline} is not a checkout of gses_stream")
    (results := ROOT / "build" / "benchmark").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        work = arguments.work or Path(temporary)
        inputs = Inputs(arguments.coco, arguments.cifar, arguments.pairs, work, Versions(arguments.baseline))
        for name in chosen:
            with contextlib.redirect_stdout(sys.stderr):  # the peers' chatter
                measure = pkgutil.resolve_name(f"benchmarks.{SECTIONS[name]}")
                report = measure(inputs, Clock(arguments.rounds, arguments.seconds))
            report.save(results / f"{name}.json")
            print(f"## {name}\n\n{report}\n", flush=True)
    if arguments.write:
        from benchmarks.page import write_page

        paths = {name: results / f"{name}.json" for name in chosen or SECTIONS}
        measured = {name: Report.load(path) for name, path in paths.items() if path.exists()}
        write_page(ROOT / "docs" / "performance.md", measured, list(SECTIONS))
