"""Sizes past which input is refused."""

# The kernels index with 32 bits on a GPU. An 8K frame has 33 megapixels.
MAX_SIDE = 32_768
MAX_PIXELS = 2**27
IMAGE_LIMIT = f"{MAX_SIDE:,} pixels a side and {MAX_PIXELS:,} in all"
MAX_IMAGE_BYTES = 2**30
# An annotation file is parsed in memory. COCO's largest is under half a gigabyte.
MAX_ANNOTATION_BYTES = 16 * 2**30
MAX_NESTING = 64
MAX_LETTERBOX = 8192


def image_fits(height: int, width: int) -> bool:
    return max(height, width) <= MAX_SIDE and height * width <= MAX_PIXELS
