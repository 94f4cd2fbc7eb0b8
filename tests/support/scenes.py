"""Made-up COCO datasets whose boxes can be found again from the pixels."""

import json

import numpy as np
from PIL import Image

from gses_stream.cli.main import main
from gses_stream.store import decoding

CATEGORIES = [{"id": 3, "name": "red"}, {"id": 7, "name": "green"}, {"id": 90, "name": "blue"}]


def paint(height, width, random):
    """Mid-grey noise, with a patch of one pure channel in each of up to three separate bands."""
    image = random.integers(60, 160, (height, width, 3), np.uint8)
    objects = []
    for channel in random.permutation(3)[: random.integers(0, 4)].tolist():
        top, left = channel * (height // 3) + int(random.integers(1, 4)), int(random.integers(0, width - 24))
        tall, wide = int(random.integers(8, height // 3 - 4)), int(random.integers(8, 24))
        image[top : top + tall, left : left + wide] = 255 * np.eye(3)[channel]
        objects.append({"category_id": CATEGORIES[channel]["id"], "bbox": [left, top, wide, tall]})
    return image, objects


def painted_box(image, channel):
    """The xyxy box of the patch of `channel` in an HWC image."""
    rows, columns = np.nonzero((image[..., channel] > 185) & (np.delete(image, channel, axis=2).max(axis=2) < 60))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def levels(tensor):
    """A loader's CHW tensor as a uint8 HWC array."""
    scaled = (tensor * 255).round().byte() if tensor.is_floating_point() else tensor
    return scaled.permute(1, 2, 0).cpu().numpy()


def let_any_file_through(monkeypatch):
    """Conversion takes every file for a sound 8 x 8 PNG, so that a bad one reaches the shards."""
    monkeypatch.setattr(decoding, "examine", lambda *_, **__: decoding.Facts("png", 8, 8, 1, 8, is_grey=False))


class Scenes:
    def __init__(self, folder):
        self.folder = folder
        self.annotations = folder / "annotations.json"
        self.shards = folder / "shards"
        self.coco = {"images": [], "annotations": [], "categories": [dict(each) for each in CATEGORIES]}
        self.pixels = {}

    @classmethod
    def random(cls, folder, count):
        scenes, random = cls(folder), np.random.default_rng(0)
        for number in range(count):
            scenes.add(f"scene.{number}.png", *paint(*random.integers(48, 96, 2).tolist(), random))
        return scenes

    def add(self, name, image, objects=(), entry=None, **save):
        image_id = 2**33 + len(self.pixels)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        picture = image if isinstance(image, Image.Image) else Image.fromarray(image)
        picture.save(path, **save)
        self.pixels[name] = image
        size = {"width": picture.width, "height": picture.height}
        self.coco["images"].append({"id": image_id, "file_name": name} | size | (entry or {}))
        for fields in objects:
            self.coco["annotations"].append({"id": len(self.coco["annotations"]), "image_id": image_id} | fields)
        return self

    def save(self):
        self.annotations.write_text(json.dumps(self.coco))
        return self

    def run(self, *options):
        return main(["convert", "coco", str(self.annotations), str(self.shards), *options])

    def convert(self, *options):
        assert self.save().run(*options) == 0
        return self
