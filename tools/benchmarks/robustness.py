"""`gs.robustness` with a model that does nothing, beside a DataLoader that calls `imagecorruptions`."""

import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

import gses_stream as gs
from benchmarks import peers
from benchmarks.clock import CORES, Clock, seconds
from benchmarks.inputs import Inputs
from benchmarks.report import Report, times

_CELLS = [None, *itertools.product(gs.DISTORTIONS, range(1, 6))]
_CROP, _SHORTER = 224, 256
_LEAST_MULTIPLE = 5
_MOST_ROUNDS = 3
_ONE_BOX = torch.tensor([[8.0, 8, 24, 24, 0.5, 0]])


class _Case(NamedTuple):
    shards: Path
    options: dict[str, Any]
    counts: tuple[int, int]  # of images, in the small set and in the large one
    files: list[Path]
    before: Callable[[peers.Photo], peers.Photo]  # what the peer does before it distorts, and then after
    after: Callable[[peers.Photo], peers.Photo]
    turns: int  # how often each of the peer's workers goes through the cells


def _as_it_is(image: peers.Photo) -> peers.Photo:
    return image


def _cropped(image: peers.Photo) -> peers.Photo:
    scale = _SHORTER / min(image.shape[:2])
    resized: Any = cv2.resize(image, None, fx=scale, fy=scale)
    top, left = ((side - _CROP) // 2 for side in resized.shape[:2])
    return np.ascontiguousarray(resized[top : top + _CROP, left : left + _CROP])


class _Corrupted(torch.utils.data.Dataset[torch.Tensor]):
    """A share of every pass. Each worker gets every cell, so none waits for another."""

    def __init__(self, case: _Case) -> None:
        self._case = case

    def __len__(self) -> int:
        return len(_CELLS) * CORES * self._case.turns

    def __getitem__(self, place: int) -> torch.Tensor:
        import imagecorruptions

        case, cell = self._case, _CELLS[place % len(_CELLS)]
        decoded: Any = cv2.imread(str(case.files[place % len(case.files)]), cv2.IMREAD_COLOR_RGB)
        image = case.before(decoded)
        distorted = imagecorruptions.corrupt(image, cell[1], cell[0]) if cell else image
        return torch.from_numpy(np.require(case.after(distorted), requirements="W"))


def _peers_rate(case: _Case) -> float:
    """Its workers start before the clock does, though it would need them anew for each pass, and it scores nothing."""
    batches = iter(torch.utils.data.DataLoader(_Corrupted(case), len(_CELLS), num_workers=CORES))
    start = time.perf_counter()
    return sum(map(len, batches)) / (time.perf_counter() - start)


def _our_seconds(case: _Case, count: int, **options: Any) -> float:
    """The whole call, with its scores on the bootstrap's resamples."""
    model, data = torch.nn.Identity(), gs.Dataset(case.shards)[:count]
    return seconds(gs.robustness, model, data, device="cpu", progress=False, **case.options | options)


def _cases(inputs: Inputs) -> dict[str, _Case]:
    photos = [path for path, _ in inputs.samples]
    detector = {"size": peers.SIZE, "format": "yolo", "predict": lambda _, batch: [_ONE_BOX] * len(batch["img"])}
    classifier = {"predict": lambda _, batch: batch[1]}
    crops, tiny = (
        inputs.converted("crops", "folders", inputs.class_folders()),
        inputs.converted("cifar", "folders", inputs.cifar),
    )
    return {
        "Detection, COCO photos in a 640 letterbox": _Case(
            inputs.shards(), detector, (16, 100), photos, _as_it_is, lambda image: peers.letterboxed(image)[0], 1
        ),
        "Classification, 224 crops of them": _Case(
            crops, classifier | {"size": _CROP}, (64, 400), photos, _cropped, _as_it_is, 1
        ),
        "Classification, 32 x 32": _Case(
            tiny, classifier, (500, 4000), sorted(inputs.cifar.glob("*/*.jpg")), _as_it_is, _as_it_is, 8
        ),
    }


def _our_rate(case: _Case, count: int) -> float:
    return len(_CELLS) * count / _our_seconds(case, count)


def all_passes(inputs: Inputs, clock: Clock) -> Report:
    """It takes few rounds, since each figure is from 76 passes."""
    report, rows, ratios = Report(), [], []
    peers.masked_corruption()  # compiles its glass blur once, and not in each worker
    for name, case in _cases(inputs).items():
        _our_seconds(case, 1, severities=[3])  # compiles the kernels
        measures = {f"{count:,} images": functools.partial(_our_rate, case, count) for count in case.counts}
        rates = clock.at_most(_MOST_ROUNDS).in_turns({"peer": functools.partial(_peers_rate, case)} | measures)
        peer = rates.pop("peer")
        for images, ours in rates.items():
            ratios.append(ours.median / peer.median)
            rows.append((f"{name}, {images}", str(ours), str(peer), times(ratios[-1])))
    report.table(("Images/s over 76 passes", "`gs.robustness`", "DataLoader + `imagecorruptions`", "Ratio"), rows)
    claim = f"`gs.robustness`, against a DataLoader with `imagecorruptions`: {_LEAST_MULTIPLE}x"
    report.target(claim, f"{times(min(ratios))} to {times(max(ratios))}", min(ratios) >= _LEAST_MULTIPLE)
    return report
