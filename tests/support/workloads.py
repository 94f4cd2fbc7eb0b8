"""Batches built by hand, with neither shards nor DALI. Between them they launch every variant of every kernel.

A workload is a function of a device and a side, which scales its images. It returns arrays on the host.
"""

import functools
import json

import msgspec
import numpy as np

import gses_stream as gs
from gses_stream import keys
from gses_stream.degradations.chain import INPUT, Chain, Degrading
from gses_stream.distortions import jpeg
from gses_stream.distortions.catalogue import BY_NAME
from gses_stream.distortions.changes import Changes, Kde
from gses_stream.frames import Orientation, Window
from gses_stream.geometry.maps import Map
from gses_stream.geometry.outlines import Outlines
from gses_stream.kernels.cpu import CPU
from gses_stream.kernels.launches import Launches, address_of
from gses_stream.labels import segmentations
from gses_stream.labels.pixel_mask import pixel_masks
from gses_stream.labels.spans import paint_spans, trace
from gses_stream.ops import policies
from gses_stream.ops.draws import Draws, Surroundings
from gses_stream.ops.operator import compose
from gses_stream.render.distorting import Context, distorted
from gses_stream.render.erasing import refine_erasures
from gses_stream.render.grey import greyed
from gses_stream.render.images import Images, image_bytes
from gses_stream.render.layout import Layout
from gses_stream.render.output import Writer
from gses_stream.render.reducing import averaged
from gses_stream.render.regions import Canvases
from gses_stream.render.renderer import View, render
from gses_stream.render.resample import resized
from gses_stream.render.scenes import Scenes

COUNT = 5
ROWS = np.arange(COUNT)


def _noise(random, height, width, levels):
    """Positions are float32, whose last bit moves a 16-bit value by several levels on a step from black to white.

    So deep images have noise of 12 bits, on ramps that span the rest.
    """
    if levels is np.uint8:
        return random.integers(0, 256, (height, width, 3), levels)
    if levels is np.float32:
        return random.uniform(-0.5, 1.5, (height, width, 3)).astype(levels)
    y, x = np.indices((height, width)) / max(height, width)
    ramps = np.stack([x, 1 - y, (x + y) / 2], axis=2) * (2**16 - 2**12)
    return (ramps + random.integers(0, 2**12, ramps.shape)).astype(levels)


class Batch(Surroundings):
    """Images on a device. Their own later ones are their partners."""

    epoch = 0

    def __init__(self, device, side):
        super().__init__(side, side)
        self.launches = Launches(device)
        self.height, self.width = np.array(
            [[side, side // 2, side + 2, 1, side - 1], [side + 1, side, 3 * side // 4, side, 1]]
        )
        self.keys = keys.derive_each(7, ROWS)

    def images(self, levels, scale=1):
        height, width, random = scale * self.height, scale * self.width, np.random.default_rng(scale)
        pixels = [_noise(random, *size, levels) for size in zip(height, width, strict=True)]
        return Images.packed(np.array([*map(self.launches.upload, pixels)]), height, width, ROWS, levels)

    def partners(self, leaders, key, count, recent):
        sources = ((leaders[:, None] + 1 + np.arange(count)) % COUNT).ravel()
        return Scenes.of(self.height[sources], self.width[sources], sources)

    def kept(self, images, orientation=None):
        """A buffer with a copy of them."""
        size = orientation.size(images.height, images.width) if orientation else (images.height, images.width)
        buffer, addresses = self.launches.output(image_bytes(*size, images.levels))
        images.copy(self.launches, Images.packed(addresses, *size, images.chain, images.levels), orientation)
        return buffer, images.levels

    def results(self, *buffers):
        self.launches.run()
        arrays = [np.empty(buffer.size, np.uint8) for buffer, _ in buffers]
        for array, (buffer, _) in zip(arrays, buffers, strict=True):
            self.launches.device.copy(address_of(array), address_of(buffer.memory), buffer.size)
        return [array.view(dtype) for array, (_, dtype) in zip(arrays, buffers, strict=True)]


def rendered(recipe, device, side, levels=np.uint8, output=None, scales=(1,), stride=None):
    """As levels, whatever the output. `recipe` gives the operators for a side."""
    batch, writer = Batch(device, side), Writer.of(output, "float32", False, None)
    batch.writer = writer
    scenes = compose(recipe(side), Scenes.of(batch.height, batch.width), Draws(batch.keys, ROWS, batch))
    layout, items = Layout.of([0, COUNT], scenes.height, scenes.width, stride), scenes.pieces.item
    views, buffers = [], []
    for scale in scales:
        size = scale * layout.height, scale * layout.width
        (painted,), addresses = layout.allocate(batch.launches, writer.stored_as, 3, *size)
        images = batch.images(levels, scale).take(items[scenes.pieces.is_shown])
        views.append(View(images, Canvases(addresses, *size, writer.stored_as), scale))
        buffers.append((painted.buffer, writer.dtype))
    render(batch.launches, scenes, views, writer)
    refine_erasures(batch.launches, scenes, views[0].out, scales[0])
    peak = 1 if writer.dtype == "uint8" else 4095 if levels is np.float32 else np.iinfo(levels).max
    return [np.round(each.astype(float) * peak) for each in batch.results(*buffers)]


def changed(name, kde, device, side, levels=np.uint8):
    """Each image has another severity. JPEG takes the GPU's route on the CPU too."""
    batch, record = Batch(device, side), BY_NAME[name]
    record = record._replace(sample=jpeg.through_kernels) if record is jpeg.JPEG else record
    changes = Changes([record], 0 * ROWS, ROWS + 1, batch.keys, kde)
    return batch.results(batch.kept(distorted(batch.launches, batch.images(levels), [changes])))


def turned(levels, device, side):
    batch = Batch(device, side)
    images = batch.images(levels)
    return batch.results(*[batch.kept(images, Orientation.of_exif(ROWS + first)) for first in (1, 4)])


def reduced(levels, device, side):
    batch = Batch(device, side)
    return batch.results(batch.kept(averaged(batch.launches, batch.images(levels), 2 << ROWS % 3)))


def shrunk(levels, device, side):
    batch = Batch(device, side)
    images, size = batch.images(levels), (batch.height // 2 + 1, batch.width * 2 // 3 + 1)
    out, step = (
        Images.temporary(batch.launches, *size, ROWS, levels),
        np.array([batch.width / size[1], batch.height / size[0]]),
    )
    resized(batch.launches, images, out, step / 2, step, ROWS % 4)
    return batch.results(batch.kept(out))


def grey(levels, device, side):
    batch = Batch(device, side)
    return batch.results(batch.kept(greyed(batch.launches, batch.images(levels))))


def degraded(steps, levels, device, side):
    """All but the first row and column of what is left, as levels."""
    batch, chain = Batch(device, side), Chain(steps)
    images = batch.images(levels, chain.scale)
    corner = np.minimum([batch.height - 1, batch.width - 1], 1)
    planned = Degrading(chain, 0 * ROWS + INPUT, batch.keys, images.height, images.width, ROWS == 0).planned(
        Window(*corner, *[batch.height, batch.width] - corner)
    )
    (values,) = batch.results(batch.kept(planned.applied(batch.launches, images.window(planned.needed), str)))
    return [np.round(values * 4095) if chain.is_unclipped else values]


def windowed(names, kde, device, side, levels=np.uint8):
    """Windows at several places of a restorer's inputs, of which the first is grey, and the second was."""
    batch, records = Batch(device, side), [BY_NAME[name] for name in names]
    stages = [Changes(records, ROWS % len(names), ROWS + 1, batch.keys, kde, for_pairs=True, grey=ROWS < 2)]
    top, left = batch.height * ROWS // 6, batch.width * ROWS[::-1] // 6
    window = Window(top, left, (batch.height + 2) // 3, (batch.width + 2) // 3)
    held, frames = Context.of(stages, window, batch.height, batch.width)
    images = batch.images(levels)
    grey = _noise(np.random.default_rng(0), batch.height[0], batch.width[0], levels)[..., :1].repeat(3, 2)
    images.address[0] = batch.launches.upload(grey)
    return batch.results(batch.kept(distorted(batch.launches, images.window(held), stages, frames)))


def floats_changed(device, side):
    return [np.round(each * 255) for each in changed("pixelate", Kde(0.5, 1.0), device, side, np.float32)]


def masks(dtype, device, side):
    """Two objects that overlap on each canvas, and DETR's pixel mask."""
    batch, sides = Batch(device, side), np.full(2, side)
    corners = [0, 0, 1, 0.2, 0.3, 1], [1, 1, 0.1, 0.7, 0.8, 0]
    fields = [msgspec.Raw(json.dumps([[side * each for each in shape]]).encode()) for shape in corners]
    frames, grids = Outlines.of_sizes(sides, sides), np.array([sides, sides, 0 * sides])
    edges, starts = segmentations.decode(fields, sides, sides, np.arange(len(sides)))
    spans = trace((edges, starts[:-1], starts[1:]), sides, Map().table(2), frames, grids)
    objects = spans.listed(np.arange(2), [3, 200])
    launches, layout = batch.launches, Layout.of([0, COUNT], batch.height, batch.width, 1)
    buffer, addresses = launches.output(np.full(COUNT, side * side * np.dtype(dtype).itemsize), zeroed=True)
    tables = launches.upload(spans.table), launches.upload(objects)
    launches.add(paint_spans.variant(dtype), ROWS, addresses, side, side, *tables, ROWS % 3, side)
    (pixel_mask,) = pixel_masks(launches, Scenes.of(batch.height, batch.width), layout)
    return batch.results((buffer, dtype), (pixel_mask.buffer, np.int64))


_GEOMETRY = {
    "resized": lambda side: [gs.Flip(), gs.QuarterTurn(), gs.Resize(shorter=(side // 2, side), longer=side + 3)],
    "padded": lambda side: [gs.VerticalFlip(), gs.Flip(), gs.PadCrop(padding=2, fill=(9, 99, 199))],
    "warped": lambda side: [gs.Affine(size=side, degrees=40, shear=10), gs.Flip()],
}
# Colour steps follow no resampling here, since they would multiply its rounding.
_STEPS = {
    "hsv": lambda side: [gs.HSVJitter()],
    "photometric": lambda side: [gs.PhotometricDistort(p=1)],
    "erased": lambda side: [gs.RandomErasing(p=1, value="random"), gs.Flip()],
    "cutout": lambda side: [gs.Cutout(p=1, patches=2, side=(0.3, 0.9), shape="ellipse")],
}
_BLENDED = [gs.CopyBlend(p=1, patches=3, side=(0.3, 0.9)), gs.Flip(), gs.QuarterTurn()]
_DEGRADATIONS = {
    "noisy-8": [gs.Downscale(2), gs.GaussianNoise((5, 50), grey=0.5)],
    "shot-8": [gs.PoissonNoise(30, grey=0.5, clip=True)],
    "shot-16": [gs.PoissonNoise(30, grey=0.5, clip=True)],
    "rescaled-8": [gs.Rescale((0.3, 1.5)), gs.Rescale(1 / 2, interpolation="area")],
    "blurred-8": [gs.Blur((0.5, 2), anisotropic=0.5, size=(3, 5))],
    "sharpened-8": [gs.Sharpen()],
    "compressed-8": [gs.JPEG((1, 100))],
}
# Of a rounding level, by later steps or by a change of depth.
GAINS = {"photometric": 8, "distortion": 257, "deep": 257}


class _Toned(gs.TrivialAugment):
    """Tables, which are exact, and then sharpness."""

    def draw(self, draws, scenes):
        tables = [policies.EQUALIZE, policies.SOLARIZE, policies.AUTOCONTRAST, policies.EQUALIZE, policies.AUTOCONTRAST]
        return [policies.Turn(np.array(each), ROWS / 4 - 0.4) for each in (tables, [policies.SHARPNESS] * COUNT)]


def _mixed(side):
    return [gs.Mosaic(size=side // 2), gs.Affine(size=side, degrees=20), gs.MixUp(p=0.8)]


def _workloads():
    for levels in np.uint8, np.uint16:
        bits, render_as = np.iinfo(levels).bits, functools.partial(functools.partial, rendered, levels=levels)
        for name, recipe in (_GEOMETRY | _STEPS).items():
            yield f"{name}-{bits}", render_as(recipe)
        yield f"batch-padding-{bits}", render_as(_GEOMETRY["padded"], stride=4)
        yield f"pairs-{bits}", render_as(lambda side: _BLENDED, scales=(1, 1))
        yield f"pairs-x2-{bits}", render_as(lambda side: _BLENDED, scales=(1, 2))
        yield f"shrunk-{bits}", functools.partial(shrunk, levels)
        yield f"turned-{bits}", functools.partial(turned, levels)
        yield f"reduced-{bits}", functools.partial(reduced, levels)
        yield f"grey-{bits}", functools.partial(grey, levels)
    for name, levels in ("16", np.uint16), ("floats", np.float32):
        yield f"mixup-{name}", functools.partial(rendered, lambda side: [gs.MixUp(p=0.8)], levels=levels, scales=(1, 2))
    yield "changed-floats", floats_changed
    yield "pairs-floats", functools.partial(rendered, lambda side: _BLENDED, levels=np.float32, scales=(1, 2))
    for name, steps in _DEGRADATIONS.items():
        yield name, functools.partial(degraded, steps, np.uint16 if name.endswith("16") else np.uint8)
    yield "mixed-8", functools.partial(rendered, _mixed)
    for dtype in "uint8", "float16", "float32":
        for channels_last in False, True:
            output = gs.Output(dtype=dtype, channels_last=channels_last, **_shifted(dtype))
            yield f"{dtype}-{channels_last}-8", functools.partial(rendered, lambda side: [], output=output, stride=4)
    output = gs.Output(dtype="float16", channels_last=True, normalize=True)
    yield "erased-interleaved-8", functools.partial(rendered, _STEPS["erased"], output=output)
    yield "toned-8", functools.partial(rendered, lambda side: [_Toned()])
    yield "cutmix-8", functools.partial(rendered, lambda side: [gs.Resize(exact=side), gs.CutMix(p=1)])
    for name in gs.DISTORTIONS:
        yield f"gses-{name}-8", functools.partial(changed, name, Kde(0.75, 1.0))
        if BY_NAME[name].version:
            yield f"version-{name}-8", functools.partial(changed, name, None)
    framed = "snow", "frost", "fog", "elastic_transform", "zoom_blur"
    yield "windows-gses-8", functools.partial(windowed, framed, Kde(0.75, 1.0))
    yield "windows-versions-8", functools.partial(windowed, (*framed[:4], "contrast"), None)
    yield "windows-16", functools.partial(windowed, ("pixelate", "impulse_noise"), Kde(0.5, 1.0), levels=np.uint16)
    for name in gs.DISTORTIONS:
        if BY_NAME[name].takes_16_bits:
            yield f"deep-gses-{name}-16", functools.partial(changed, name, Kde(0.75, 1.0), levels=np.uint16)
        if BY_NAME[name].takes_16_bits and BY_NAME[name].version:
            yield f"deep-version-{name}-16", functools.partial(changed, name, None, levels=np.uint16)
    yield "distortion-16", functools.partial(changed, "pixelate", Kde(0.5, 1.0), levels=np.uint16)
    for dtype in np.uint8, np.int32, np.float32:
        yield f"masks-{dtype.__name__}", functools.partial(masks, dtype)


def _shifted(dtype):
    return {} if dtype == "uint8" else {"mean": 0.25, "std": 1}


WORKLOADS = dict(_workloads())


def assert_equal_to_the_cpu(workload, device, side, levels=1, rare_levels=1):
    """1% of the values may stray by `rare_levels`."""
    for actual, expected in zip(workload(device, side), workload(CPU, side), strict=True):
        error = np.abs(actual.astype(float) - expected)
        worst, share = error.max(), (error > levels).mean()
        assert worst <= max(levels, rare_levels) and share <= 0.01, (
            f"off by up to {worst}; {share:.2%} by over {levels}"
        )


def check(name, device, side):
    levels = 0 if name.startswith(("masks", "turned", "reduced")) else 1
    assert_equal_to_the_cpu(WORKLOADS[name], device, side, levels, GAINS.get(name.partition("-")[0], levels))
