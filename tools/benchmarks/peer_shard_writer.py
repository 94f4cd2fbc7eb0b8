"""The script that a user would write to check COCO's images with Pillow and store them with webdataset."""

import io
import json
import sys
from collections import defaultdict
from pathlib import Path

from PIL import Image

sys.modules["torch"] = None  # type: ignore[assignment]  # spares the peer the import of torch, which it does not need
import webdataset  # noqa: E402


def main(annotations: Path, out: Path) -> None:
    coco, objects = json.loads(annotations.read_bytes()), defaultdict(list)
    for annotation in coco["annotations"]:
        objects[annotation["image_id"]].append(annotation)
    out.mkdir()
    with webdataset.ShardWriter(str(out / "shard-%06d.tar"), maxsize=256e6, verbose=0) as writer:
        for number, entry in enumerate(coco["images"]):
            content = (annotations.parent / "images" / entry["file_name"]).read_bytes()
            image = Image.open(io.BytesIO(content))
            image.draft("L", (1, 1))  # as ours, it reads the scan to its end at an eighth of its size
            image.load()
            labels = {"image": entry, "annotations": objects[entry["id"]]}
            writer.write({"__key__": f"{number:09d}", "jpg": content, "json": labels})


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
