"""The `convert` command."""

import argparse
import sys
import warnings

from PIL import Image
from tqdm import tqdm

from gses_stream import options
from gses_stream.formats.coco import read_coco
from gses_stream.store.staging import check_vacant
from gses_stream.store.writer import write_dataset


def run(arguments: argparse.Namespace) -> None:
    seed = None if arguments.keep_order else options.seed(arguments.seed)
    shard_bytes = round(options.number("--shard-mb", arguments.shard_mb, 0.001, 10**6) * 10**6)
    threads = None if arguments.threads is None else options.whole("--threads", arguments.threads, 1, 1024)
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # the writer has its own, higher limit
    check_vacant(arguments.out)
    source = read_coco(arguments.annotations, arguments.images)
    interval = 0.1 if sys.stderr.isatty() else 10
    with tqdm(total=len(source.records), desc="Converting", unit=" images", mininterval=interval, leave=False) as bar:
        report = write_dataset(
            source,
            arguments.out,
            seed=seed,
            shard_bytes=shard_bytes,
            exif=arguments.exif,
            threads=threads,
            on_sample=bar.update,
        )
    manifest = report.manifest
    print(f"Converted the images of {source.image_folder} into {arguments.out}")
    totals = {
        "images": manifest.samples,
        "objects": report.objects,
        "classes": len(manifest.classes),
        f"shards, {sum(shard.bytes for shard in manifest.shards) / 10**6:,.1f} MB in all": len(manifest.shards),
    }
    remarks = {
        "images without objects": report.images_without_objects,
        "boxes that pass the image's edge, which loaders clip": report.clipped_boxes,
        "boxes with no area inside the image, which loaders skip": report.empty_boxes,
        f"rotated photos taken to be labelled as {arguments.exif} (see --exif)": report.assumed_orientations,
    }
    for what, count in (totals | {what: count for what, count in remarks.items() if count}).items():
        print(f"{count:>12,} {what}")
