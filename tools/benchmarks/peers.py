"""What a user would build without gses_stream, set up to be as fast as it can: a worker or a thread on each core.

Each imports its own libraries, so that its memory is its own.
"""

import functools
import itertools
import json
import random
import tarfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.clock import CORES

SIZE = 640
_TAU = 0.75
_DISTORTED_SHARE = 1 / 3  # of an epoch with GSES at p = 0.5
Photo = NDArray[np.uint8]
Distortion = Callable[[Photo], Photo]
_REDUCED = {1: 0, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4}  # with no bit for colour
cv2.setNumThreads(0)


def masked_corruption() -> Distortion:
    """One call where Algorithm 1 makes a hundred: not GSES, but the least that a loader could do towards it."""
    import imagecorruptions

    def distort(image: Photo) -> Photo:
        name = random.choice(imagecorruptions.get_corruption_names())
        distorted = imagecorruptions.corrupt(image, random.randint(1, 5), name)
        return np.where(np.random.random(image.shape[:2])[..., None] < _TAU, distorted, image)

    imagecorruptions.corrupt(np.zeros((32, 32, 3), np.uint8), 1, "glass_blur")  # compiled once, not in each worker
    return distort


def albumentations_nearest() -> dict[str, Any]:
    """With its own default strengths. It has no frost, so drops of water stand in."""
    import albumentations as alb

    return {
        "gaussian_noise": alb.GaussNoise(p=1),
        "shot_noise": alb.ShotNoise(p=1),
        "impulse_noise": alb.SaltAndPepper(p=1),
        "defocus_blur": alb.Defocus(p=1),
        "glass_blur": alb.GlassBlur(p=1),
        "motion_blur": alb.MotionBlur(p=1),
        "zoom_blur": alb.ZoomBlur(p=1),
        "snow": alb.RandomSnow(p=1),
        "frost": alb.Spatter(p=1),
        "fog": alb.PlasmaBrightnessContrast(p=1),  # its RandomFog draws discs, and is many times slower
        "brightness": alb.RandomBrightnessContrast(contrast_limit=0, p=1),
        "contrast": alb.RandomBrightnessContrast(brightness_limit=0, p=1),
        "elastic_transform": alb.ElasticTransform(approximate=True, p=1),
        "pixelate": alb.Downscale(p=1),
        "jpeg_compression": alb.ImageCompression(p=1),
    }


def albumentations_distortion() -> Distortion:
    transforms = list(albumentations_nearest().values())
    return lambda image: random.choice(transforms)(image=image)["image"]


def letterboxed(image: Any) -> tuple[Photo, float, int, int]:
    """With its scale, and the widths of the left bar and of the upper one."""
    scale = SIZE / max(image.shape[:2])
    if scale != 1:
        image = cv2.resize(image, None, fx=scale, fy=scale)
    rows, columns = SIZE - image.shape[0], SIZE - image.shape[1]
    top, left = rows // 2, columns // 2
    image = cv2.copyMakeBorder(image, top, rows - top, left, columns - left, cv2.BORDER_CONSTANT, value=(114,) * 3)
    return image, scale, left, top


def _letterboxed(distort: Distortion | None, sample: dict[str, Any], reduction: int = 1) -> tuple[Any, Any]:
    image = cv2.imdecode(np.frombuffer(sample["jpg"], np.uint8), cv2.IMREAD_COLOR_RGB | _REDUCED[reduction])
    if distort and random.random() < _DISTORTED_SHARE:
        image = distort(image)
    image, scale, left, top = letterboxed(image)
    annotations = json.loads(sample["json"])["annotations"]
    boxes = np.array([each["bbox"] for each in annotations], np.float32).reshape(-1, 4)
    return torch.from_numpy(image), boxes * (scale / reduction) + (left, top, 0, 0)


def _collate(batch: list[tuple[Any, Any]]) -> dict[str, Any]:
    images, boxes = zip(*batch, strict=True)
    # A channels-last view spares the peer a transposition, and one array of boxes spares it shared files.
    return {"img": torch.utils.data.default_collate(list(images)).permute(0, 3, 1, 2), "bboxes": np.concatenate(boxes)}


def webdataset_loader(
    shards: list[str],
    batch_size: int = 16,
    distortion: Callable[[], Distortion] | None = None,
    shuffle: int = 100,
    workers: int = CORES,
    reduction: int = 1,
) -> Iterable[Any]:
    """Letterboxed uint8 batches, without end. The workers are forked, and so share the imports."""
    import webdataset

    are_few = len(shards) < 2 * workers  # then workers draw their shards, so that none is idle
    dataset = webdataset.WebDataset(shards, resampled=are_few, shardshuffle=not are_few and len(shards))
    dataset = dataset.repeat().shuffle(shuffle)
    dataset = dataset.map(functools.partial(_letterboxed, distortion and distortion(), reduction=reduction))
    return torch.utils.data.DataLoader(
        dataset, batch_size, num_workers=workers, collate_fn=_collate, multiprocessing_context="fork"
    )


def write_litdata(shards: list[str], folder: Path) -> None:
    """The same bytes in LitData's chunks."""
    import webdataset
    from litdata.streaming.cache import Cache

    cache = Cache(str(folder), chunk_bytes="32MB")
    for number, sample in enumerate(webdataset.WebDataset(shards, shardshuffle=False)):
        cache[number] = {"jpg": sample["jpg"], "json": sample["json"]}
    cache.done()
    cache.merge()


def litdata_loader(folder: Path, batch_size: int = 16) -> Iterable[Any]:
    """Its threads were faster than its processes."""
    import litdata

    dataset = litdata.StreamingDataset(str(folder), shuffle=True, transform=functools.partial(_letterboxed, None))
    loader: Iterable[Any] = litdata.StreamingDataLoader(
        dataset, batch_size=batch_size, num_workers=CORES, collate_fn=_collate, backend="thread"
    )
    return loader


def write_one_tar(files: list[Path], folder: Path) -> None:
    """TurboLoader reads a single tar, of images alone."""
    with tarfile.open(folder / "images.tar", "w", format=tarfile.USTAR_FORMAT, dereference=True) as tar:
        for path in files:
            tar.add(path, path.name)


def turboloader_crops(folder: Path, labels: NDArray[np.int64], batch_size: int) -> Iterator[Any]:
    """Its fused path: random 224 crops with a flip, as floats. Its threads take every core."""
    import turboloader

    fused = {"output_format": "pytorch", "image_size": 224, "train_aug": True, "antialias": True}
    with turboloader.DataLoader(str(folder / "images.tar"), batch_size, shuffle=True, **fused) as loader:
        for epoch in itertools.count():
            loader.set_epoch(epoch)
            for images, about in loader:
                yield torch.from_numpy(images), torch.from_numpy(labels[about["indices"]])


def dali_batches(graph: Callable[[], Any], batch_size: int, gpu: bool = False) -> Iterator[Any]:
    from nvidia.dali import Pipeline

    with (pipeline := Pipeline(batch_size, CORES, 0 if gpu else None, seed=0)):
        pipeline.set_outputs(graph())
    try:
        while True:
            yield pipeline.run()
    finally:
        pipeline._shutdown()


def dali_images(shards: list[str], gpu: bool = False, extension: str = "jpg") -> Any:
    """A node of decoded images from DALI's own reader. It has no labels."""
    from nvidia.dali import fn

    files = fn.readers.webdataset(paths=shards, ext=[extension], random_shuffle=True, initial_fill=32)
    return fn.decoders.image(files, device="mixed" if gpu else "cpu", hw_decoder_load=0.75)


def decoding_alone(shards: list[str], batch_size: int = 16, extension: str = "jpg") -> Iterator[Any]:
    """The floor."""
    return dali_batches(lambda: dali_images(shards, extension=extension), batch_size)


def dali_loader(shards: list[str], batch_size: int = 16, gpu: bool = False, side: int = SIZE) -> Iterator[Any]:
    from nvidia.dali import fn

    def graph() -> Any:
        images = fn.resize(dali_images(shards, gpu), size=[side, side], mode="not_larger", antialias=False)
        return fn.pad(images, axes=(0, 1), shape=(side, side), fill_value=114)

    return dali_batches(graph, batch_size, gpu)


def dali_crops(shards: list[str], batch_size: int) -> Iterator[Any]:
    """On a GPU: random 224 crops with a flip, as floats."""
    from nvidia.dali import fn

    def graph() -> Any:
        crops = fn.random_resized_crop(dali_images(shards, gpu=True), size=224)
        return fn.crop_mirror_normalize(crops, mirror=fn.random.coin_flip(), std=255.0)

    return dali_batches(graph, batch_size, gpu=True)


def shuffled(dataset: Any, batch_size: int, **options: Any) -> Iterable[Any]:
    """A DataLoader with no pause between epochs."""
    orders = (torch.randperm(len(dataset)).tolist() for _ in itertools.count())
    sampler = itertools.chain.from_iterable(orders)
    return torch.utils.data.DataLoader(dataset, batch_size, sampler=sampler, num_workers=CORES, **options)
