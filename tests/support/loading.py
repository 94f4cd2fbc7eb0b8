"""Drains detection loaders, and damages their shards."""

from scenes import levels

import gses_stream as gs

BOTH = [gs.GSES(), gs.Flip()]


def drain(loader, steps=None):
    """Each sample of the rest of the epoch, or of its next `steps` batches, as (record, pixels, target)."""
    samples = []
    for step, (images, targets) in enumerate(loader, start=1):
        samples += zip(loader.last_samples, map(levels, images), targets, strict=True)
        if step == steps:
            break
    return samples


def fingerprints(samples):
    return [
        (record, image.tobytes(), target["boxes"].tolist()) for record, image, target in samples if not record.padding
    ]


def flip_a_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
