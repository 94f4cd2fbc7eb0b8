"""The classification loader: on 32 x 32 images, where Python's work for each sample shows, and on photos."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

import gses_stream as gs
from benchmarks import peers
from benchmarks.clock import Clock, MakeLoader, cold_rate
from benchmarks.inputs import Inputs, tars
from benchmarks.report import Chart, Report


def _in_memory(pixels: Any) -> Iterable[Any]:
    """torchvision's own CIFAR10 class. Its classic transforms are faster here than v2's."""
    dataset = torchvision.datasets.CIFAR10.__new__(torchvision.datasets.CIFAR10)
    steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    dataset.data, dataset.targets = pixels, [0] * len(pixels)
    dataset.transform, dataset.target_transform = transforms.Compose(steps), None
    return peers.shuffled(dataset, 512)


def _image_folder(folder: Path) -> Iterable[Any]:
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    read = functools.partial(torchvision.io.decode_image, mode="RGB")
    return peers.shuffled(torchvision.datasets.ImageFolder(folder, v2.Compose(steps), loader=read), 64)


def _compare(report: Report, clock: Clock, case: str, make: Any, steps: list[Any], peer: MakeLoader) -> list[Any]:
    gses = functools.partial(make, augment=[gs.GSES(), *steps])
    cold_rate(gses, 1024)
    floor = functools.partial(peers.decoding_alone, tars(make.args[0]), make.keywords["batch_size"])
    rates = list(clock.rates({0: gses, 1: functools.partial(make, augment=steps), 2: peer, 3: floor}).values())
    report.gap(f"{case}: GSES, and none for the peer", rates[0], *rates[2:])
    report.gap(f"{case}: no GSES", rates[1], *rates[2:])
    return rates


def loaders(inputs: Inputs, clock: Clock) -> Report:
    report, make = Report(), functools.partial(gs.ClassificationLoader, device="cpu")
    pixels = np.stack([np.array(Image.open(path).convert("RGB")) for path in inputs.cifar.glob("*/*.jpg")])
    small = functools.partial(make, inputs.converted("cifar", "folders", inputs.cifar), batch_size=512)
    large = functools.partial(
        make, inputs.converted("crops", "folders", inputs.class_folders()), batch_size=64, size=224
    )
    cases: dict[str, Any] = {
        "32 x 32, batches of 512": (small, [gs.PadCrop(), gs.Flip()], lambda: _in_memory(pixels)),
        "224 crops of COCO photos, batches of 64": (large, [gs.Flip()], lambda: _image_folder(inputs.class_folders())),
    }
    rows: list[Any] = [(case, *_compare(report, clock, case, *each)) for case, each in cases.items()]
    report.table(("Images/s", "With GSES", "Without", "torchvision, without", "Decoding alone"), rows)
    _, gses, plain, peer, floor = rows[0]
    report.at_least("32 x 32 images with GSES, against torchvision's in-memory DataLoader without", 2, gses, peer)
    own = {"gses_stream: GSES, crop and flip": gses, "gses_stream: crop and flip": plain}
    others = {"torchvision in memory: crop and flip": peer, "Decoding alone": floor}
    report.charts.append(Chart("32 x 32 images, batches of 512: images a second", own, others))
    return report
