"""Made-up pairs, and what their pixels should become."""

import imagecodecs
import numpy as np
from PIL import Image

import gses_stream as gs


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


def shrunk(image, scale):
    """The mean of each whole block, in float64."""
    height, width = image.shape[0] // scale, image.shape[1] // scale
    return image[: height * scale, : width * scale].reshape(height, scale, width, scale, -1).mean(axis=(1, 3))


def noise(height, width, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, (height, width, 3), dtype, endpoint=True)


def negative(clean, scale):
    """A degraded image that shows where in `clean` each of its pixels belongs."""
    return np.iinfo(clean.dtype).max - np.floor(shrunk(clean, scale) + 0.5).astype(clean.dtype)


def levels(batch, dtype=np.uint8):
    """A loader's BCHW tensor as BHWC levels. The floats must be those levels exactly."""
    peak = np.iinfo(dtype).max
    shares = batch.permute(0, 2, 3, 1).cpu().numpy()
    result = np.round(shares.astype(float) * peak).astype(dtype)
    np.testing.assert_array_equal(shares, result.astype(np.float32) / np.float32(peak))
    return result


def drain(loader, dtype=np.uint8):
    """(record, input, target) for each sample of the rest of the epoch."""
    return [
        sample
        for degraded, clean in loader
        for sample in zip(loader.last_samples, levels(degraded, dtype), levels(clean, dtype), strict=True)
    ]


def equation_one(degraded, small_clean, patches, onto_clean, elliptic=False):
    """The float64 input, and the mask of the patches."""
    alpha, mask = np.zeros(degraded.shape[:2]), np.zeros(degraded.shape[:2], bool)
    rows, columns = np.indices(mask.shape) + 0.5
    for (top, left, height, width), beta in patches:
        down, across = np.abs(2 * (rows - top) / height - 1), np.abs(2 * (columns - left) / width - 1)
        inside = np.hypot(down, across) <= 1 if elliptic else np.maximum(down, across) < 1
        alpha[inside], mask[inside] = beta, True
    base, pasted = (small_clean, degraded) if onto_clean else (degraded, small_clean)
    return (1 - alpha[..., None]) * base + alpha[..., None] * pasted, mask


class Pairs:
    def __init__(self, folder, sizes, scale=1, dtype=np.uint8, **options):
        self.shards = folder / "shards"
        self.clean = {f"{number}.png": noise(*size, number, dtype) for number, size in enumerate(sizes)}
        self.degraded = {name: negative(clean, scale) for name, clean in self.clean.items()}
        for name in self.clean:
            save(folder / "low" / name, self.degraded[name])
            save(folder / "high" / name, self.clean[name])
        self.report = gs.convert("pairs", folder / "low", self.shards, clean=folder / "high", **options)


def tagged(pixels, orientation):
    picture = Image.fromarray(pixels)
    picture.getexif()[0x0112] = orientation
    return picture
