"""A loader's Python, which caps its rate on any GPU and takes the interpreter's lock from the trainer."""

import functools
import itertools
from typing import Any

import gses_stream as gs
from benchmarks import pairs, stubbed, training
from benchmarks.clock import Clock, Spread, cold_rate, digits
from benchmarks.detection import jitter, ours, yolo
from benchmarks.inputs import Inputs
from benchmarks.report import Report, times

_LARGE, _SMALL = 64, 4
_PACE = 500


def _costs(inputs: Inputs, clock: Clock, make: Any, batch_size: int) -> list[list[Spread]]:
    """For each version, the fields of `Cost` and then the samples a second."""
    make = functools.partial(make, batch_size=batch_size, num_threads=2)  # so small batches share a job as on a GPU
    rounds = [inputs.versions.each(stubbed.costs, [make], clock.seconds / 4) for _ in range(clock.rounds)]
    figures = [[(*cost, 1e6 / (cost.held + cost.released)) for (cost,) in own] for own in zip(*rounds, strict=True)]
    return [list(map(Spread.of, zip(*own, strict=True))) for own in figures]


def _host_share(inputs: Inputs, clock: Clock, report: Report) -> None:
    rows: list[Any] = []
    for form, size in itertools.product(("yolo", "torchvision"), (16, _LARGE)):
        costs = _costs(inputs, clock, ours(inputs.shards(), gs.GSES(), gs.Flip(), format=form), size)
        rows.append((f'`"{form}"`, batches of {size}', *(rate for *_, rate in costs)))
    report.table(("Samples/s on one thread, reading included", *inputs.versions), rows)
    least = min(row[1].median for row in rows)
    report.target("The host's share sustains 10,000 COCO samples a second", f"{least:,.0f} or more", least >= 10_000)


def python(inputs: Inputs, clock: Clock) -> Report:
    shards, versions, report = inputs.shards(), inputs.versions, Report()
    cases = {
        "Letterbox": (ours(shards, gs.GSES()), 30),
        "YOLO's recipe": (yolo(shards, gs.GSES()), 60),
        "RT-DETR's recipe": (ours(shards, gs.GSES(), *gs.recipes.rt_detr(), size=None, format="rt-detr"), 60),
        "Large-scale jitter with masks": (jitter(shards, gs.GSES()), 150),
        "YOLO's recipe with masks": (yolo(shards, gs.GSES(), masks=True), 150),
        # Repeated, or every second batch would plan an epoch.
        "Tiled pairs with copy-blend, no GSES": (pairs.ours({pairs.tiles(inputs): 24}), 60),
    }
    versions.each(stubbed.costs, [ours(shards, gs.GSES(p=1, mode="replace"))], 2)  # builds the distortions' tables
    found = {
        size: {case: _costs(inputs, clock, make, size) for case, (make, _) in cases.items()}
        for size in (_LARGE, _SMALL)
    }
    columns = "Python µs a sample", "µs without the lock", "Launches a batch"
    for size, costs in found.items():
        header = [each if not at else name for each in columns for at, name in enumerate(versions)]
        rows = [
            (case, *(own[0] for own in both), *(digits(own[field].median) for field in (1, 2) for own in both))
            for case, both in costs.items()
        ]
        report.table((f"Batches of {size}", *header), rows)
    for case, (_, most) in cases.items():
        held = found[_LARGE][case][0][0].median
        report.target(f"{case}: at most {most} µs of Python a sample", f"{digits(held)} µs", held <= most)
    if versions.baseline:
        ratio, case = min((old[0].median / new[0].median, case) for case, (new, old) in found[_SMALL].items())
        claim = f"Python at batches of {_SMALL} is no slower than in {versions.baseline.lower()}"
        report.target(claim, f"{times(ratio)} at the least ({case})", ratio >= 1)
    _host_share(inputs, clock, report)
    return report


def small_photos(inputs: Inputs, clock: Clock) -> Report:
    """With a hundredth of the pixels, two cores show what Python would allow on many, or on a GPU."""
    make = functools.partial(yolo, inputs.small_shards(), gs.GSES(), side=64, batch_size=_LARGE)
    versions, report, rows = inputs.versions, Report(), []
    for case, masks, multiple in (("YOLO's recipe with GSES", False, 2.5), ("The same with masks", True, 4)):
        versions.each(cold_rate, make(masks=masks), 2000)
        rates = clock.in_turns(versions.measures(clock.rate, make(masks=masks)))
        rows.append((f"{case}, samples/s", *rates.values()))
        if versions.baseline:
            report.at_least(f"{case} on small photos, against {versions.baseline.lower()}", multiple, *rates.values())
    slowed = list(clock.in_turns(versions.measures(training.slowdown, make(), _PACE, 2 * clock.seconds)).values())
    rows.append((f"How much it slows a loop that takes {_PACE} samples a second, %", *slowed))
    report.table(("Photos a tenth the size", *versions), rows)
    claim = f"A training loop that is bound by Python, fed {_PACE} samples a second, slows by under 5%"
    report.target(claim, f"{slowed[0].median:.1f}%", slowed[0].median < 5)
    return report
