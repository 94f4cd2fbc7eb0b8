"""Makes a small COCO dataset from the photos that scikit-image ships."""

import json
import random
from pathlib import Path
from typing import Any

import skimage.data
from PIL import Image

WIDTH, HEIGHT = 320, 240
_OBJECTS = ("astronaut", "cat", "coffee", "rocket")
_BACKGROUNDS = ("brick", "grass", "gravel")


def _photos(names: tuple[str, ...]) -> list[Image.Image]:
    return [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in names]


def write_coco(folder: Path, image_count: int) -> Path:
    """Paste photos onto textures, so that the boxes are exact. Returns the annotation file."""
    draw = random.Random(0)
    objects, backgrounds = _photos(_OBJECTS), _photos(_BACKGROUNDS)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(image_count):
        left, top = draw.randrange(128), draw.randrange(128)
        scene = draw.choice(backgrounds).crop((left, top, left + WIDTH, top + HEIGHT))
        for half, category in enumerate(draw.sample(range(len(objects)), 2)):
            photo = objects[category].copy()
            photo.thumbnail((draw.randint(90, WIDTH // 2 - 4), HEIGHT))
            left = half * WIDTH // 2 + draw.randrange(WIDTH // 2 - photo.width)
            top = draw.randrange(HEIGHT - photo.height)
            scene.paste(photo, (left, top))
            box = [left, top, *photo.size]
            annotations.append({"id": len(annotations), "image_id": image_id, "category_id": category, "bbox": box})
        images.append({"id": image_id, "file_name": f"{image_id}.jpg", "width": WIDTH, "height": HEIGHT})
        scene.save(folder / f"{image_id}.jpg", quality=92)
    categories = [{"id": number, "name": name} for number, name in enumerate(_OBJECTS)]
    path = folder / "annotations.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path
