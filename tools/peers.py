"""What a user would build without gses_stream: webdataset, a DataLoader, OpenCV and imagecorruptions."""

import functools
import json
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


def masked_corruption(image: NDArray[np.uint8], random: np.random.Generator) -> NDArray[np.uint8]:
    """One call where Algorithm 1 makes a hundred: not GSES, but the least that a loader could do towards it."""
    name = str(random.choice(imagecorruptions.get_corruption_names()))
    distorted = imagecorruptions.corrupt(image, int(random.integers(1, 6)), name)
    return np.where(random.random(image.shape[:2])[..., None] < TAU, distorted, image)


def _prepare(size: int, corrupted_share: float, samples: Iterable[dict[str, Any]]) -> Iterator[tuple[Any, Any]]:
    cv2.setNumThreads(0)
    random = np.random.default_rng(torch.initial_seed())
    for sample in samples:
        image = cv2.imdecode(np.frombuffer(sample["jpg"], np.uint8), cv2.IMREAD_COLOR_RGB)
        if random.random() < corrupted_share:
            image = masked_corruption(image, random)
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
    shards: Path, *, batch_size: int, size: int, workers: int, corrupted_share: float
) -> Iterable[Any]:
    """An endless stream of letterboxed uint8 batches."""
    imagecorruptions.corrupt(np.zeros((32, 32, 3), np.uint8), 1, "glass_blur")  # compiled once, not in each worker
    files = [str(path) for path in sorted(shards.glob("*.tar"))]
    dataset = webdataset.WebDataset(files, resampled=True, shardshuffle=False).shuffle(100)
    dataset = dataset.compose(functools.partial(_prepare, size, corrupted_share))
    return torch.utils.data.DataLoader(dataset, batch_size, num_workers=workers, collate_fn=_collate)
