"""Box mAP against pycocotools, on the images as they are and on images that really are resampled."""

import contextlib
import io

import numpy as np
import pytest
from pycocotools.coco import COCO

from gses_stream.evaluate.coco import _Evaluation
from gses_stream.evaluate.matching import Objects
from gses_stream.evaluate.resampling import RESAMPLES, as_they_are, resamples

CLASSES = [{"id": each, "name": str(each)} for each in (7, 2, 5, 9)]  # the last has detections and no object


def scene(rng, tied):
    """One image's objects and detections. Whole coordinates make overlaps equal to each other and to thresholds."""
    objects, results = [], []
    for _ in range(rng.integers(0, 9)):
        box, label = [*rng.integers(0, 12, 2), *rng.integers(4, 12, 2)], int(rng.choice([7, 2, 5], p=[0.7, 0.27, 0.03]))
        kinds = {"iscrowd": int(rng.random() < 0.1), "difficult": int(rng.random() < 0.1)}
        objects.append({"bbox": [*map(float, box)], "category_id": label, "area": float(box[2] * box[3])} | kinds)
    for each in objects * rng.choice([0, 1, 3, 40], p=[0.1, 0.4, 0.4, 0.1]):
        box = (each["bbox"] + rng.choice([-1, 0, 0, 0, 1], 4)).tolist()
        label = each["category_id"] if rng.random() < 0.9 else int(rng.choice([7, 9]))
        results.append({"bbox": box, "category_id": label, "score": round(rng.random(), 1 if tied else 15)})
    return objects, results


def joined(scenes, ids):
    truth = COCO()
    objects, results = (
        [each | {"image_id": own} for own, parts in zip(ids, scenes, strict=True) for each in parts[side]]
        for side in (0, 1)
    )
    images = [{"id": each, "width": 20, "height": 20} for each in ids]
    objects = [each | {"id": number} for number, each in enumerate(objects)]
    truth.dataset = {"info": {}, "images": images, "annotations": objects, "categories": CLASSES}
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
    return truth, results


def by_pycocotools(truth, results):
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = _Evaluation(truth, truth.loadRes([dict(each) for each in results]), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    by_id = dict(zip(evaluation.params.catIds, evaluation.eval["precision"][..., 0, -1].mean((0, 1)), strict=True))
    by_class = np.array([by_id[each["id"]] for each in CLASSES])
    return 100 * evaluation.stats[:2], np.where(by_class < 0, np.nan, 100 * by_class)


@pytest.mark.parametrize("seed", range(8))
def test_the_scores_are_those_of_pycocotools_whatever_the_batches(seed):
    rng = np.random.default_rng(seed)
    ids = rng.permutation(30).tolist()
    truth, results = joined([scene(rng, tied=True) for _ in ids], ids)
    objects = Objects(truth)
    batches = [objects.matches([each for each in results if each["image_id"] % 4 == part]) for part in range(4)]
    found, (means, by_class) = objects.precisions(batches, as_they_are(len(ids))), by_pycocotools(truth, results)
    assert 5 < means[0] < 95 and found.means[:, 0] == pytest.approx(means, abs=1e-10)
    assert found.by_class == pytest.approx(by_class, abs=1e-10, nan_ok=True)


@pytest.mark.parametrize("seed", range(3))
def test_a_resample_scores_as_its_images_would(seed):
    rng = np.random.default_rng(seed)
    scenes = [scene(rng, tied=False) for _ in range(20)]
    truth, results = joined(scenes, range(20))
    objects, weights = Objects(truth), resamples(20)
    means = objects.precisions([objects.matches(results)], weights).means
    for column in 0, 1, 2, 3, RESAMPLES:
        drawn = [scenes[each] for each in np.arange(20).repeat(weights[:, column])]
        assert means[:, column] == pytest.approx(by_pycocotools(*joined(drawn, range(20)))[0], abs=1e-10)
