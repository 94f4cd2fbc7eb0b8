"""The detection recipes beside torchvision's and Ultralytics' own loaders."""

import functools
import os
from typing import Any

import gses_stream as gs
from benchmarks import detection, recipe_peers
from benchmarks.clock import Clock, MakeLoader, cold_rate
from benchmarks.detection import warm_up
from benchmarks.inputs import Inputs
from benchmarks.report import Report


def loaders(inputs: Inputs, clock: Clock) -> Report:
    folder, report, rows = inputs.yolo_files(), Report(), []
    os.environ |= {"YOLO_CONFIG_DIR": str(inputs.work), "YOLO_VERBOSE": "false"}
    crowded, classes = inputs.crowded_shards().parent, [each["name"] for each in inputs.source.classes]
    cases: dict[str, tuple[Any, Any, MakeLoader]] = {
        (jitter := "Large-scale jitter with masks"): (
            folder,
            detection.jitter,
            functools.partial(recipe_peers.torchvision_lsj, folder / "coco.json", folder / "images", 4),
        ),
        "The same with 500 objects an image, batches of 1": (
            crowded,
            functools.partial(detection.jitter, batch_size=1),
            functools.partial(recipe_peers.torchvision_lsj, crowded / "coco.json", crowded / "images", 1),
        ),
        (yolo := "YOLO's default"): (
            folder,
            detection.yolo,
            functools.partial(recipe_peers.ultralytics_default, folder / "images", classes, 16),
        ),
    }
    warm_up(inputs)
    for case, (home, recipe, peer) in cases.items():
        on, off = (recipe(home / "shards", *gses) for gses in ([gs.GSES()], []))
        cold_rate(off, 8)
        rates = clock.at_most(5 if home == folder else 3).rates({"on": on, "off": off, "peer": peer})
        report.gap(f"{case}: GSES, and none for the peer", rates["on"], rates["peer"])
        report.gap(f"{case}: no GSES", rates["off"], rates["peer"])
        rows.append((case, *rates.values()))
        if case == jitter:
            report.at_least(f"{case} and GSES, against torchvision without", 2, rates["on"], rates["peer"])
        if case == yolo:
            report.at_least("YOLO's recipe with GSES, against Ultralytics without", 1, rates["on"], rates["peer"])
            report.at_least("The same with no GSES on either side", 2, rates["off"], rates["peer"])
    report.table(("Images/s", "With GSES", "Without", "The peer, without"), rows)
    return report
