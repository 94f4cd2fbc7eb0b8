"""What a user would build without gses_stream: a DataLoader with OpenCV, and webdataset or imagecorruptions."""

import functools
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import imagecorruptions
import numpy as np
import torch
import webdataset
from numpy.typing import NDArray

TAU = 0.75


def masked_corruption(image: NDArray[np.uint8], draws: np.random.Generator) -> NDArray[np.uint8]:
    """One call where Algorithm 1 makes a hundred: not GSES, but the least that a loader could do towards it."""
    name = str(draws.choice(imagecorruptions.get_corruption_names()))
    distorted = imagecorruptions.corrupt(image, int(draws.integers(1, 6)), name)
    return np.where(draws.random(image.shape[:2])[..., None] < TAU, distorted, image)


def _prepare(size: int, corrupted_share: float, samples: Iterable[dict[str, Any]]) -> Iterator[tuple[Any, Any]]:
    cv2.setNumThreads(0)
    draws = np.random.default_rng(torch.initial_seed())
    for sample in samples:
        image = cv2.imdecode(np.frombuffer(sample["jpg"], np.uint8), cv2.IMREAD_COLOR_RGB)
        if draws.random() < corrupted_share:
            image = masked_corruption(image, draws)
        scale = size / max(image.shape[:2])
        if scale != 1:
            image = cv2.resize(image, None, fx=scale, fy=scale)
        rows, columns = size - image.shape[0], size - image.shape[1]
        top, left = rows // 2, columns // 2
        image = cv2.copyMakeBorder(image, top, rows - top, left, columns - left, cv2.BORDER_CONSTANT, value=(114,) * 3)
        annotations = json.loads(sample["json"])["annotations"]
        boxes = np.array([each["bbox"] for each in annotations], np.float32).reshape(-1, 4) * scale + (left, top, 0, 0)
        yield torch.from_numpy(image), boxes


def _collate(batch: list[tuple[Any, Any]]) -> dict[str, Any]:
    images, boxes = zip(*batch, strict=True)
    # A channels-last view spares the peer a transposition, and one array of boxes spares it shared files.
    return {"img": torch.utils.data.default_collate(list(images)).permute(0, 3, 1, 2), "bboxes": np.concatenate(boxes)}


def webdataset_loader(
    shards: list[str], *, batch_size: int, size: int, workers: int, corrupted_share: float
) -> Iterable[Any]:
    """An endless stream of letterboxed uint8 batches."""
    imagecorruptions.corrupt(np.zeros((32, 32, 3), np.uint8), 1, "glass_blur")  # compiled once, not in each worker
    dataset = webdataset.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(100)
    dataset = dataset.compose(functools.partial(_prepare, size, corrupted_share))
    return torch.utils.data.DataLoader(dataset, batch_size, num_workers=workers, collate_fn=_collate)


class _Pairs(torch.utils.data.Dataset[tuple[torch.Tensor, ...]]):
    """BasicSR's steps. It turns whole images into floats first; here only the crops are, which is faster."""

    def __init__(self, files: list[tuple[Path, Path]], size: int) -> None:
        self._files, self._size = files, size

    def __getitem__(self, place: int) -> tuple[torch.Tensor, ...]:
        size = self._size
        pair = [cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB) for path in self._files[place]]
        top, left = (random.randint(0, side - size) for side in pair[0].shape[:2])
        pair = [image[top : top + size, left : left + size] for image in pair]
        for change in (functools.partial(cv2.flip, flipCode=0), functools.partial(cv2.flip, flipCode=1), cv2.transpose):
            if random.random() < 0.5:
                pair = [change(image) for image in pair]
        degraded, clean = (np.divide(np.stack(cv2.split(image)), 255, dtype=np.float32) for image in pair)
        if random.random() < 0.5:
            side, beta = random.randint(1, size // 5), random.random()
            top, left = random.randint(0, size - side), random.randint(0, size - side)
            patch = np.s_[:, top : top + side, left : left + side]
            degraded, pasted = (clean.copy(), degraded) if random.random() < 0.5 else (degraded, clean)
            degraded[patch] += beta * (pasted[patch] - degraded[patch])
        return torch.from_numpy(degraded), torch.from_numpy(clean)


def basicsr_loader(files: list[tuple[Path, Path]], batch_size: int, size: int, workers: int) -> Iterable[Any]:
    """A stream of float32 crops with copy-blend, with no pause between epochs."""
    cv2.setNumThreads(0)
    sampler = torch.utils.data.RandomSampler(files, num_samples=10**9)
    return torch.utils.data.DataLoader(_Pairs(files, size), batch_size, sampler=sampler, num_workers=workers)
