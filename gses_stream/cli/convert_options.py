"""The arguments of `convert`. Their names are the keywords of `gses_stream.convert`."""

import argparse
from pathlib import Path
from typing import Any

_SHARED: dict[str, dict[str, Any]] = {
    "--images": {
        "type": Path,
        "metavar": "DIR",
        "help": "the folder from which the images' names start (default: looked for near the labels)",
    },
    "--classes": {
        "type": Path,
        "metavar": "PATH",
        "help": "use the classes of other shards, of a COCO file, or of a text file with one name on each line",
    },
    "--skip-missing": {"action": "store_true", "help": "leave out images whose files are missing, and list them"},
    "--crowds-as-objects": {"action": "store_true", "help": "treat annotations marked iscrowd as ordinary objects"},
}


class _Once(argparse.Action):
    """With several sources, a second --images looks as if it went with the second."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option_string} is given twice, and takes one value for all sources")
        setattr(namespace, self.dest, values)


def _format(formats: Any, name: str, summary: str, source: str, *shared: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = formats.add_parser(name, help=summary, description=f"Write shards {summary}.")
    parser.register("action", None, _Once)
    parser.add_argument("source", type=Path, nargs="+", metavar="SOURCE", help=source)
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder for the shards")
    for option in shared:
        parser.add_argument(option, **_SHARED[option])
    splits = parser.add_argument_group("splits")
    splits.add_argument(
        "--split",
        metavar="NAME",
        help="which split to convert, such as val (default for most sources: the only one, or else the training split)",
    )
    splits.add_argument(
        "--all-splits",
        action="store_true",
        help="convert every split, into OUT/train, OUT/val and so on, with the same classes",
    )
    splits.add_argument(
        "--skip-split", action="append", metavar="NAME", help="with --all-splits, leave out this split; may be repeated"
    )
    writing = parser.add_argument_group("writing")
    writing.add_argument(
        "--shard-mb",
        type=float,
        metavar="MB",
        help="start a new shard once this size is reached; not for webdataset (default: 256)",
    )
    writing.add_argument(
        "--storage",
        choices=("original", "tiles"),
        help="store the image files as they are, or as lossless tiles that make crops fast (default: original)",
    )
    writing.add_argument(
        "--max-side",
        type=int,
        metavar="N",
        help="shrink images whose longer side is over N pixels, so that they load faster; N is at least 8",
    )
    order = writing.add_mutually_exclusive_group()
    order.add_argument(
        "--seed",
        type=int,
        help="decides the shuffled order in which samples are stored; not for webdataset (default: 0)",
    )
    order.add_argument("--keep-order", action="store_true", help="store the samples in the source's order, unshuffled")
    writing.add_argument(
        "--exif",
        choices=("stored", "displayed"),
        help="whether photos with an EXIF orientation were labelled as stored or as viewers display them, where their "
        "size does not tell (default: stored for coco and webdataset, otherwise displayed)",
    )
    writing.add_argument(
        "--alpha",
        choices=("drop", "white", "black"),
        help="drop the alpha channel of transparent images, or put them on a white or black background (default: drop "
        "it, but stop if that would lose shapes or data)",
    )
    writing.add_argument(
        "--skip-damaged",
        action="store_true",
        help="leave out unusable images, and list them in the summary and the manifest",
    )
    writing.add_argument(
        "--overwrite", action="store_true", help="replace the dataset in OUT once the new one is complete"
    )
    writing.add_argument(
        "--threads",
        type=int,
        metavar="N",
        help="how many images to read and check at once (default: one for each core)",
    )
    return parser


def _add_alignment(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scale",
        type=int,
        metavar="N",
        help="require clean images N times as large as the degraded ones (default: found from their sizes)",
    )
    parser.add_argument(
        "--centre-crop",
        "--center-crop",
        action="store_true",
        help="if one image of a pair has an extra border, align the two by their centres",
    )


def add_formats(convert: argparse.ArgumentParser) -> None:
    formats = convert.add_subparsers(dest="format", required=True)
    labelled = "--images", "--classes", "--skip-missing"
    _format(formats, "coco", "from COCO JSON", "an instances or keypoints file", *labelled, "--crowds-as-objects")
    _format(formats, "voc", "from Pascal VOC XML", "the dataset's folder", *labelled)
    yolo = _format(
        formats, "yolo", "from YOLO labels", "a data.yaml, an obj.data, a list of classes, or their folder", *labelled
    )
    yolo.add_argument(
        "--with-confidence",
        action="store_true",
        help="accept rows that end in a confidence, as a model's predictions do",
    )
    yolo.add_argument(
        "--allow-overlap", action="store_true", help="convert a split even if it shares images with the training split"
    )

    folders = _format(
        formats, "folders", "from a folder for each class, or from plain images", "the dataset's folder", "--classes"
    )
    folders.add_argument("--plain", action="store_true", help="take the images of all subfolders, without classes")
    folders.add_argument(
        "--labels",
        action="append",
        metavar="FILE",
        help="a list of each image's class, for a split without class folders; with --all-splits, write SPLIT=FILE",
    )
    folders.add_argument(
        "--label-ids",
        metavar="FILE",
        help="what the numbers in --labels stand for: ImageNet's meta.mat or map_clsloc.txt, or the word sorted",
    )

    pairs = _format(
        formats,
        "pairs",
        "from degraded and clean images",
        "the degraded images' folder, a quoted pattern, or a list of pairs",
    )
    pairs.add_argument(
        "--clean",
        type=Path,
        action="append",
        metavar="DIR",
        help="the clean images' folder, a quoted pattern, or a list (default: found in SOURCE)",
    )
    pairs.add_argument(
        "--images",
        type=Path,
        metavar="DIR",
        help="the folder from which a list's paths start (default: the list's folder)",
    )
    pairs.add_argument(
        "--skip-unmatched", action="store_true", help="leave out images without a partner, and list them"
    )
    _add_alignment(pairs)

    tars = _format(
        formats,
        "webdataset",
        "from other tools' tars, by indexing them in place",
        "tar files, their folder, or a pattern",
        "--classes",
        "--crowds-as-objects",
    )
    tars.add_argument("--image-key", metavar="SUFFIX", help="the suffix of the image to take, if a sample has several")
    tars.add_argument("--clean-key", metavar="SUFFIX", help="the suffix of a pair's clean image")
    tars.add_argument(
        "--label-key", metavar="SUFFIX", help="the suffix of the file with the class's number or name (default: cls)"
    )
    tars.add_argument("--skip-empty", action="store_true", help="leave out tars that hold no image, and list them")
    _add_alignment(tars)

    summary, source = "from the Hugging Face Hub's Parquet files", "a dataset's folder, or files"
    tables = _format(formats, "parquet", summary, source, "--classes", "--crowds-as-objects")
    tables.add_argument(
        "--config",
        metavar="NAME",
        help="which configuration (subset) to convert (default: the only one on disk, or else the dataset's default)",
    )
    tables.add_argument("--image-column", metavar="NAME", help="the column of the image, if a row has several images")
    tables.add_argument("--clean-column", metavar="NAME", help="the column of a pair's clean image")
    tables.add_argument(
        "--label-column",
        metavar="NAME",
        help="the column of the classes or objects; objects.FIELD also picks the field with the objects' classes",
    )
    tables.add_argument(
        "--box-format",
        metavar="NAME",
        help="what a box's four numbers mean, which detection needs: xywh, xyxy, cxcywh or yxyx in pixels, or the same "
        "in fractions of the image, as in xyxy-fractions",
    )
    tables.add_argument("--plain", action="store_true", help="take the images without their labels")
    _add_alignment(tables)
