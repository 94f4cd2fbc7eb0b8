"""A made-up dataset whose boxes, masks and keypoints can all be found again from the pixels."""

import contextlib
import io

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.cocoeval import COCOeval
from scenes import Scenes

POINTS = ["nose", "left_hand", "right_hand"]
SPOT = 4  # half the side of the patch round a keypoint


def encoded(mask, style):
    if style == "text":
        return {"size": list(mask.shape), "counts": coco_mask.encode(np.asfortranarray(mask))["counts"].decode()}
    flat = np.concatenate([[0], mask.T.ravel(), [2]])
    return {"size": list(mask.shape), "counts": np.diff(np.flatnonzero(np.diff(flat)), prepend=0).tolist()}


def figures(folder, count=12, boxy=False):
    """Each image has its own blue level, and up to two figures on it: the first class red, the second green.

    A figure's channel is 255, but for a square of 200 round its left hand.
    """
    scenes, random = Scenes(folder), np.random.default_rng(1)
    scenes.coco["categories"] = [
        {"id": 3, "name": "red", "keypoints": POINTS},
        {"id": 7, "name": "green", "keypoints": POINTS},
    ]
    for number in range(count):
        height, width = random.integers(80, 128, 2).tolist()
        image, objects = np.zeros((height, width, 3), np.uint8), []
        image[..., 2] = 10 + 20 * number
        for channel in [(0, 1), (1,), (1, 0), ()][number % 4]:
            top, left = channel * (height // 2) + int(random.integers(0, 4)), int(random.integers(0, width - 56))
            bottom, right = top + int(random.integers(30, 36)), left + int(random.integers(40, 57))
            notch = [right, bottom] if boxy else [right, top + 14, left + 14, top + 14, left + 14, bottom]
            polygon = [left, top, right, top, *notch, left, bottom]
            mask = coco_mask.decode(coco_mask.frPyObjects([polygon], height, width))[..., 0]
            points = [[left + 7, bottom - 7, 1], [left + 7, top + 7, 2], [right - 7, top + 7, 2]]
            image[..., channel] = 255 * mask
            image[top + 7 - SPOT : top + 7 + SPOT, left + 7 - SPOT : left + 7 + SPOT, channel] = 200
            style = ("polygon", "text", "numbers")[(number + channel) % 3]
            objects.append(
                {
                    "category_id": (3, 7)[channel],
                    "bbox": [left, top, right - left, bottom - top],
                    "area": int(mask.sum()),
                    "iscrowd": 0,
                    "segmentation": [polygon] if style == "polygon" else encoded(mask, style),
                    "keypoints": [value for point in points for value in point],
                    "num_keypoints": 3,
                }
            )
        scenes.add(f"{number}.png", image, objects)
    for annotation in scenes.coco["annotations"]:
        annotation["id"] += 1
    return scenes


def mean_ap(truth, results, kind="bbox"):
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(truth, truth.loadRes([dict(each) for each in results]), kind)
        evaluation.params.kpt_oks_sigmas = np.full(len(POINTS), 0.025)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[0]


def fed_back(loader):
    return [result for _, targets in loader for result in loader.to_coco(targets)]
