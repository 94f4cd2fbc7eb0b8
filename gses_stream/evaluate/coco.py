"""The one call of pycocotools' evaluation."""

import contextlib
import io
import math
from collections.abc import Sequence
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from gses_stream.errors import OptionError


def mean_precisions(truth: COCO, results: Sequence[dict[str, Any]], kind: str = "bbox", **params: Any) -> list[float]:
    """mAP and mAP50 from 0 to 100, or NaN where there is nothing to find. `params` are `COCOeval`'s."""
    if not results:  # pycocotools cannot load an empty list
        return [0.0, 0.0]
    if not all(math.isfinite(each["score"] + sum(each["bbox"])) for each in results):
        raise OptionError("the model's boxes or scores hold NaN or infinity, so they cannot be scored")
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(truth, truth.loadRes([dict(each) for each in results]), kind)  # it writes into them
        vars(evaluation.params).update(params)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return [100 * float(value) if value >= 0 else math.nan for value in evaluation.stats[:2]]
