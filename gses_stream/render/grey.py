"""Makes images grey, and keeps grey ones so. The decoder gives them three equal channels."""

from gses_stream.kernels.language import Bytes, Kernel, Levels, as_element, at, helper, i32, lanes, rows, u8
from gses_stream.kernels.launches import Launches
from gses_stream.render.images import Images


@Kernel
def find_colour(flags: Bytes, image: Levels, height: int, width: int, stride: int) -> None:
    for y in rows(height):
        for _ in lanes(1):
            row = at(image, y * stride)
            x = 0
            while x < width and row[3 * x] == row[3 * x + 1] and row[3 * x] == row[3 * x + 2]:
                x += 1
            flags[y] = u8(1 if x < width else 0)


@Kernel
def take_luma(out: Levels, image: Levels, height: int, width: int, stride: int) -> None:
    """BT.601's weights, in 15 bits."""
    for y in rows(height):
        target = at(out, 3 * y * width)
        row = at(image, y * stride)
        for x in lanes(width):
            total = 9798 * i32(row[3 * x]) + 19235 * i32(row[3 * x + 1]) + 3735 * i32(row[3 * x + 2])
            luma = as_element(out, (total + 16384) >> 15)
            target[3 * x] = luma
            target[3 * x + 1] = luma
            target[3 * x + 2] = luma


def greyed(launches: Launches, images: Images) -> Images:
    out = Images.temporary(launches, images.height, images.width, images.chain, images.levels)
    layout = images.height, images.width, images.stride
    launches.add(take_luma.variant(images.levels), images.chain, out.address, images.address, *layout)
    return out


@helper
def _is_grey(flags: Bytes, height: int) -> bool:
    y = 0
    while y < height and flags[y] == 0:
        y += 1
    return y == height


@Kernel
def spread_green(image: Levels, height: int, width: int, flags: Bytes, flag_count: int) -> None:
    count = width if _is_grey(flags, flag_count) else 0
    for y in rows(height):
        row = at(image, 3 * width * y)
        for x in lanes(count):
            row[3 * x] = row[3 * x + 1]
            row[3 * x + 2] = row[3 * x + 1]


def keep_grey(launches: Launches, results: Images, sources: Images) -> None:
    """The packed results of grey images get their green in all channels. A mean of the three would weaken noise.

    A source that an earlier step has given some colour, as a mixup may, keeps its result as it is.
    """
    flags, layout = launches.temporary(sources.height), (sources.height, sources.width, sources.stride)
    launches.add(find_colour.variant(sources.levels), sources.chain, flags, sources.address, *layout)
    size = results.height, results.width
    launches.add(spread_green.variant(results.levels), results.chain, results.address, *size, flags, sources.height)
