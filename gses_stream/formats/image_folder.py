"""Finds the images that an annotation file names."""

import os
from collections.abc import Sequence
from pathlib import Path

from gses_stream.errors import DataError
from gses_stream.formats.files import some_of

_PROBED_NAMES = 64


def _usual_places(annotations: Path) -> list[list[Path]]:
    """Where datasets and labelling tools put images: first folders named after the split, then any other."""
    here = annotations.parent
    words = annotations.stem.split("_")
    splits = ["_".join(words[start:]) for start in range(len(words))]
    roots = [here, here.parent, here / "images", here.parent / "images"]
    return [
        [root / split for root in roots for split in splits if split],
        [here],
        [here / "data", *here.glob("*[iI]mages"), here.parent / "images", here.parent / "JPEGImages", here.parent],
        [here.parent.parent / "images"],
    ]


def find_image_folder(annotations: Path, names: Sequence[str]) -> Path:
    probes = names[:: -(-len(names) // _PROBED_NAMES)]
    for tier in _usual_places(Path(os.path.abspath(annotations))):  # noqa: PTH100
        folders = [folder.resolve() for folder in tier if folder.is_dir()]
        found = {folder: sum((folder / name).is_file() for name in probes) for folder in folders}
        most = max(found.values(), default=0)
        best = [folder for folder, count in found.items() if count == most]
        if most and len(best) > 1 and not Path(probes[0]).is_absolute():
            raise DataError(f"both {best[0]} and {best[1]} hold the images of {annotations}; choose with --images DIR")
        if most:
            return best[0]
    raise DataError(
        f"found no image of {annotations} near it, such as {names[0]!r}; name their folder with --images DIR"
    )


def check_present(folder: Path, names: Sequence[str]) -> None:
    if not folder.is_dir():
        raise DataError(f"the image folder {folder} does not exist")
    missing = [name for name in names if not (folder / name).is_file()]
    if missing:
        raise DataError(f"{len(missing):,} of {len(names):,} images are missing from {folder}: {some_of(missing)}")
