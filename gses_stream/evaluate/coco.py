"""mAP from results in COCO's form. Masks and keypoints go to pycocotools' own evaluation."""

import contextlib
import io
import itertools
import math
from collections.abc import Sequence
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from gses_stream.errors import OptionError
from gses_stream.evaluate.matching import Objects
from gses_stream.evaluate.resampling import as_they_are
from gses_stream.labels.truth import adjusted, is_ignored


class _Evaluation(COCOeval):  # type: ignore[misc]
    def _prepare(self) -> None:
        """A user's own file is judged as the shards' labels are. pycocotools takes the id 0 for "no match"."""
        super()._prepare()
        ids = itertools.count(1)
        for (image_id, _), objects in self._gts.items():
            objects[:] = [adjusted(each, self.cocoGt.imgs[image_id]) | {"id": next(ids)} for each in objects]

    def computeIoU(self, imgId: Any, catId: Any) -> Any:
        overlaps, objects = super().computeIoU(imgId, catId), self._gts[imgId, catId]
        # From here on, this only lets an ignored object take any number of detections, as in Pascal VOC.
        objects[:] = [each | {"iscrowd": 1} if is_ignored(each) else each for each in objects]
        return overlaps


def mean_precisions(truth: COCO, results: Sequence[dict[str, Any]], kind: str = "bbox", **params: Any) -> list[float]:
    """mAP and mAP50 from 0 to 100, or NaN where there is nothing to find. `params` are `COCOeval`'s."""
    if not results:  # pycocotools cannot load an empty list
        return [0.0, 0.0]
    if kind == "bbox":
        objects = Objects(truth, params.get("imgIds"))
        return [*objects.precisions([objects.matches(results)], as_they_are(objects.image_count)).means[:, 0].tolist()]
    if not all(math.isfinite(each["score"] + sum(each["bbox"])) for each in results):
        raise OptionError("the model's boxes or scores hold NaN or infinity, so they cannot be scored")
    with contextlib.redirect_stdout(io.StringIO()):
        found = truth.loadRes([dict(each) for each in results])  # it writes into them
        evaluation: Any = _Evaluation(truth, found, kind)
        vars(evaluation.params).update(params)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return [100 * float(value) if value >= 0 else math.nan for value in evaluation.stats[:2]]
