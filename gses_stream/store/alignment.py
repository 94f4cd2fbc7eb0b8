"""Settles which pixels of a pair correspond. Nothing is ever resized."""

from typing import NamedTuple

Size = tuple[int, int]  # height, width
_MOST_BORDER = 0.1  # if two images have one shape, a larger difference than this is a resize


class Alignment(NamedTuple):
    """The degraded image's window that has a clean counterpart, and that counterpart's corner."""

    scale: int
    top: int
    left: int
    height: int
    width: int
    clean_top: int
    clean_left: int


def whole_scale(degraded: Size, clean: Size) -> int | None:
    """The factor from which the sizes differ only by rounding, as 170 and 512 do from 3."""
    nearest = max(round(max(clean) / max(degraded)), 1)
    return nearest if _rounds_to(nearest, degraded, clean) else None


def _rounds_to(scale: int, degraded: Size, clean: Size) -> bool:
    return all(abs(big - scale * small) < scale <= big for small, big in zip(degraded, clean, strict=True))


def align(degraded: Size, clean: Size, scale: int | None, centre_crop: bool) -> Alignment:
    """Raises ValueError with the remedy."""
    scale = scale or whole_scale(degraded, clean) or max(round(min(clean[0] / degraded[0], clean[1] / degraded[1])), 1)
    height, width = (min(small, big // scale) for small, big in zip(degraded, clean, strict=True))
    if _rounds_to(scale, degraded, clean):  # downscaling starts from the top left, so the remainder is at the end
        return Alignment(scale, 0, 0, height, width, 0, 0)
    if degraded[0] != degraded[1] and _rounds_to(scale, degraded[::-1], clean):
        raise ValueError("one lies on its side; if its EXIF tag is at fault, try the other value of --exif")
    if (whole_scale(clean, degraded) or 1) > 1:
        raise ValueError("the degraded image is the larger one; are the two the wrong way round?")
    ratio = clean[1] / degraded[1]
    if abs(clean[0] / ratio - degraded[0]) <= 1 and abs(ratio / scale - 1) > _MOST_BORDER:
        raise ValueError(f"one looks resized by {ratio:.3g}, which is not the whole scale {scale}")
    if not (centre_crop and height and width):
        raise ValueError(
            f"they do not align at the scale {scale}. If one shows the middle of the other, pass --centre-crop"
        )
    top, left = (degraded[0] - height) // 2, (degraded[1] - width) // 2
    return Alignment(scale, top, left, height, width, (clean[0] - scale * height) // 2, (clean[1] - scale * width) // 2)
