"""Train one small network on CIFAR-10 with each augmentation, and test it under `imagecorruptions`.

    python tools/reproduce_cifar.py cifar10 runs/cifar --steps 960 --seeds 0 1 2

The first folder holds {train,test}/<class>/<image>. Finished runs are kept in the second, and are not run again.
docs/reproductions.md has the method and the results.
"""

import argparse
import functools
import itertools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from spread import mean_and_deviation
from torch import nn

import gses_stream as gs

BATCH_SIZE = 128
SHIFT = 2
CELLS = list(itertools.product(gs.DISTORTIONS, range(1, 6)))
TESTED = [*CELLS, *itertools.product(gs.HELD_OUT_DISTORTIONS, range(1, 6))]
GSES = gs.GSES()
VERSION_COUNT = 100
ARMS: dict[str, list[Any]] = {
    "none": [],
    "plain": [gs.Distort()],
    "gses-fixed": [gs.GSES(fixed=True)],
    "gses-fresh": [GSES],
    "literal": [],  # its new samples are in its shards
}

Labelled = list[tuple[NDArray[np.uint8], str]]


def subset(folder: Path, count: int) -> Labelled:
    """The first files of each class, with the classes in turn."""
    files = zip(*(sorted(each.iterdir()) for each in sorted(folder.iterdir())), strict=False)
    chosen = itertools.islice(itertools.chain.from_iterable(files), count)
    return [(np.array(Image.open(path).convert("RGB")), path.parent.name) for path in chosen]


def literal_samples(originals: Labelled, seed: int) -> Iterator[tuple[NDArray[np.uint8], str]]:
    """The originals, then the paper's Algorithm 1: a stack of versions, and a draw from each value's KDE."""
    yield from originals
    random = np.random.default_rng(seed)
    chosen = random.permutation(len(originals))[: round(GSES.p * len(originals))]
    for number, (name, severity) in zip(chosen, itertools.cycle(CELLS)):
        image, label = originals[number]
        seeds = random.integers(2**63, size=VERSION_COUNT)
        stack = np.stack([gs.corrupt(image, name, severity=severity, seed=each) for each in seeds])
        points = np.take_along_axis(stack, random.integers(VERSION_COUNT, size=(1, *image.shape)), 0)[0]
        drawn = np.rint(random.normal(points, GSES.bandwidth)).clip(0, 255).astype(np.uint8)
        positions = image.shape[0] * image.shape[1]
        selected = random.permutation(positions).reshape(*image.shape[:2], 1) < GSES.tau * positions
        yield np.where(selected, drawn, image), label


def shards_of(samples: Any, classes: list[str], out: Path) -> Path:
    if not out.exists():
        gs.write_shards((gs.Example(image=image, label=label) for image, label in samples), out, classes=classes)
    return out


def corrupted_once(shards: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """The clean test images and those of each cell, as uint8 [96, N, 3, 32, 32], and their labels."""
    cache = shards.with_suffix(f".{len(TESTED)}-cells.pt")
    if not cache.exists():
        passes = []
        for augment in [[], *([gs.Corrupt(*cell, backend="imagecorruptions")] for cell in TESTED)]:
            with gs.ClassificationLoader(shards, batch_size=50, train=False, augment=augment, device="cpu") as loader:
                images, labels = map(torch.cat, zip(*loader, strict=True))
            passes.append((images * 255).round().to(torch.uint8))
        torch.save((torch.stack(passes), labels), cache)
    images, labels = torch.load(cache)
    return images, labels


def network(width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([3, width, 2 * width, 4 * width, 8 * width]):
        layers += [
            nn.Conv2d(before, after, 3, padding=1, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(after),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, 10))


def as_input(images: torch.Tensor) -> torch.Tensor:
    return (images - 0.5).contiguous(memory_format=torch.channels_last)


def trained(shards: Path, augment: list[Any], width: int, steps: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    with gs.ClassificationLoader(shards, batch_size=BATCH_SIZE, augment=[*augment, gs.Flip()], seed=seed) as loader:
        model = network(width).to(loader.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4, nesterov=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.2, total_steps=steps, cycle_momentum=False)
        # An epoch's short last batch would give some arms fewer images than others.
        batches = (batch for _ in itertools.count() for batch in loader if len(batch[1]) == BATCH_SIZE)
        for images, labels in itertools.islice(batches, steps):
            top, left = torch.randint(2 * SHIFT + 1, (2,)).tolist()
            shifted = nn.functional.pad(images, [SHIFT] * 4, "reflect")[..., top : top + 32, left : left + 32]
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(as_input(shifted)), labels).backward()
            optimiser.step()
            schedule.step()
    result: nn.Module = model.eval()
    return result


@torch.inference_mode()
def accuracies(model: nn.Module, passes: torch.Tensor, labels: torch.Tensor) -> list[float]:
    device = next(model.parameters()).device
    guesses = [model(as_input(part.to(device) / 255)).argmax(1).cpu() for part in passes.flatten(0, 1).split(64)]
    return (100 * (torch.cat(guesses).view(len(passes), -1) == labels).double().mean(1)).tolist()


def summary(runs: list[list[float]]) -> str:
    impulse = CELLS.index(("impulse_noise", 3))
    rows = (
        (clean, statistics.mean(cells[: len(CELLS)]), statistics.mean(cells[len(CELLS) :]), cells[impulse])
        for clean, *cells in runs
    )
    return " | ".join(map(mean_and_deviation, zip(*rows, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, nargs="+", default=[960])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--train-images", type=int, default=10_000)
    parser.add_argument("--test-images", type=int, default=1000)
    parser.add_argument("--width", type=int, default=16, help="the first layer's channels")
    given = parser.parse_args()
    originals = subset(given.cifar / "train", given.train_images)
    store = functools.partial(shards_of, classes=sorted({label for _, label in originals}))
    test_images = subset(given.cifar / "test", given.test_images)
    test = corrupted_once(store(test_images, out=given.out / f"test-{len(test_images)}"))

    def run(arm: str, steps: int, seed: int) -> list[float]:
        data = f"{len(originals)}-{len(test_images)}x{len(TESTED)}"
        path = given.out / f"{arm}-{data}-width{given.width}-steps{steps}-seed{seed}.json"
        if not path.exists():
            if arm == "literal":
                shards = store(literal_samples(originals, seed), out=given.out / f"literal-{len(originals)}-{seed}")
            else:
                shards = store(originals, out=given.out / f"train-{len(originals)}")
            path.write_text(json.dumps(accuracies(trained(shards, ARMS[arm], given.width, steps, seed), *test)))
        scores: list[float] = json.loads(path.read_text())
        return scores

    print("| Steps | Arm | Clean | mPC | Held out | Impulse noise, severity 3 |\n|---|---|---|---|---|---|")
    for steps, arm in itertools.product(given.steps, given.arms):
        print(f"| {steps} | {arm} | {summary([run(arm, steps, seed) for seed in given.seeds])} |", flush=True)


if __name__ == "__main__":
    main()
