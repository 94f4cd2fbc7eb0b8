"""COCO's box mAP, by pycocotools' rules, for the images as they are and for any resamples of them.

pycocotools takes longer than a small detector does, and cannot count an image more than once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO

from gses_stream.errors import OptionError
from gses_stream.evaluate.resampling import Weights
from gses_stream.kernels.cpu import compiled
from gses_stream.labels.truth import adjusted, is_ignored
from gses_stream.store.records import Id

_THRESHOLDS = np.linspace(0.5, 0.95, 10)  # of the overlap
_ALWAYS = 2 ** len(_THRESHOLDS) - 1  # a bit for each
_RECALL_STEPS = 100
_MOST_DETECTIONS = 100  # of one class in one image
_EPSILON = float(np.spacing(1))

# `image` and `label` are places in the truth's lists. `hits` and `excused` have a bit for each threshold.
# An excused detection counts neither way: it lies on an ignored object, or is one too many.
_MATCH = np.dtype([("image", "i4"), ("label", "i4"), ("score", "f8"), ("hits", "u2"), ("excused", "u2")], align=True)
Matches = NDArray[np.void]


@compiled
def _match(boxes: Any, firsts: Any, starts: Any, ends: Any, objects: Any, crowds: Any, ignored: Any, found: Any) -> Any:
    """The detections of one class in one image follow each other from `firsts`, the surest first.

    Their objects run from `starts` to `ends`, the ignored ones last.
    """
    overlaps, taken = np.empty(len(objects)), np.zeros(len(objects), np.int64)
    for row in range(len(boxes)):
        if row - firsts[row] >= _MOST_DETECTIONS:
            found[row].excused = _ALWAYS
            continue
        left, top, width, height = boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]
        for place in range(starts[row], ends[row]):
            x, y, own_width, own_height = objects[place, 0], objects[place, 1], objects[place, 2], objects[place, 3]
            across = min(left + width, x + own_width) - max(left, x)
            down = min(top + height, y + own_height) - max(top, y)
            union = width * height if crowds[place] else width * height + own_width * own_height - across * down
            overlaps[place] = across * down / union if across > 0 and down > 0 else 0.0
        for level in range(len(_THRESHOLDS)):
            bit, best, least = 1 << level, -1, _THRESHOLDS[level]
            for place in range(starts[row], ends[row]):
                if best >= 0 and ignored[place] and not ignored[best]:
                    break
                if overlaps[place] >= least and not taken[place] & bit:
                    best, least = place, overlaps[place]
            if best < 0:
                continue
            if ignored[best]:  # it takes any number of detections, as in Pascal VOC
                found[row].excused |= bit
            else:
                found[row].hits |= bit
                taken[best] |= bit


@compiled
def _add_to(totals: Any, weights: Any, sign: int) -> None:
    for column in range(len(totals)):
        totals[column] += sign * weights[column]


@compiled
def _credit(hits: Any, seen: Any, excused: Any, wanted: Any, state: Any) -> None:
    """Gives the best precision from here on to the steps of recall that were reached since the last call."""
    best, steps, area = state[0], state[1], state[2]
    for column in range(len(hits)):
        recall = hits[column] / wanted[column]
        step = np.rint(recall * _RECALL_STEPS)
        step -= step * (1 / _RECALL_STEPS) > recall  # rounded as pycocotools' steps are
        area[column] += best[column] * (steps[column] - step)
        steps[column] = step
        best[column] = max(best[column], hits[column] / (seen[column] - excused[column] + _EPSILON))


@compiled
def _average_precisions(found: Any, weights: Any, wanted: Any, counts: Any, states: Any) -> None:
    """Of one class, whose matches are in order of score. It counts them all, and then takes them off from the back."""
    seen, hits, excused = counts[0, 0], counts[1], counts[2]
    for sign in (1, -1):
        for turn in range(len(found)):
            match = found[len(found) - 1 - turn]
            own = weights[match.image]
            for level in range(len(_THRESHOLDS)):
                if match.hits >> level & 1:
                    if sign < 0:
                        _credit(hits[level], seen, excused[level], wanted, states[level])
                    _add_to(hits[level], own, sign)
                elif match.excused >> level & 1:
                    _add_to(excused[level], own, sign)
            _add_to(seen, own, sign)


class Precisions(NamedTuple):
    """From 0 to 100, or NaN where there is nothing to find."""

    means: NDArray[np.float64]  # mAP and mAP50, each for every column of the weights
    by_class: NDArray[np.float64]  # AP, for the first column


class Objects:
    """A ground truth's boxes. A user's own file is judged as the shards' labels are."""

    def __init__(self, truth: COCO, image_ids: Sequence[Id] | None = None) -> None:
        ids = list(truth.imgs) if image_ids is None else image_ids
        self._images = {image_id: place for place, image_id in enumerate(ids)}
        self._labels = {category_id: place for place, category_id in enumerate(truth.cats)}
        self._ranks = np.argsort(sorted(range(len(ids)), key=ids.__getitem__))  # equal scores go by the image's id
        fields = [
            adjusted(each, truth.imgs[image_id])
            for image_id in ids
            for each in truth.imgToAnns[image_id]
            if each["category_id"] in self._labels
        ]
        image, label, boxes = self._columns(fields)
        crowds = np.array([bool(each.get("iscrowd")) for each in fields], bool)
        ignored = crowds | np.array([*map(is_ignored, fields)], bool)
        order = np.lexsort((ignored, groups := self._group(image, label)))
        self._groups, self._objects = groups[order], (boxes[order], crowds[order], ignored[order])
        self._owners = [image[~ignored & (label == each)] for each in range(len(self._labels))]

    @property
    def image_count(self) -> int:
        return len(self._images)

    def _group(self, image: NDArray[np.int64], label: NDArray[np.int64]) -> NDArray[np.int64]:
        return image * len(self._labels) + label

    def _columns(self, entries: Sequence[dict[str, Any]]) -> tuple[NDArray[Any], ...]:
        image = np.array([self._images[each["image_id"]] for each in entries], np.int64)
        label = np.array([self._labels[each["category_id"]] for each in entries], np.int64)
        return image, label, np.array([each["bbox"] for each in entries], float).reshape(-1, 4)

    def matches(self, results: Sequence[dict[str, Any]]) -> Matches:
        """`results` are in COCO's form. All of one image's must come in one call."""
        results = [each for each in results if each["category_id"] in self._labels]
        (image, label, boxes), scores = self._columns(results), np.array([each["score"] for each in results], float)
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            raise OptionError("the model's boxes or scores hold NaN or infinity, so they cannot be scored")
        order = np.lexsort((-scores, groups := self._group(image, label)))
        found, groups = np.zeros(len(order), _MATCH), groups[order]
        found["image"], found["label"], found["score"] = image[order], label[order], scores[order]
        bounds = self._groups.searchsorted(groups), self._groups.searchsorted(groups, "right")
        _match(boxes[order], groups.searchsorted(groups), *bounds, *self._objects, found)
        return found.compress(found["excused"] != _ALWAYS)

    def precisions(self, matches: Sequence[Matches], weights: Weights) -> Precisions:
        """A class counts towards a column's mean only if that column holds one of its objects."""
        found, columns = np.concatenate([np.zeros(0, _MATCH), *matches], dtype=_MATCH), weights.shape[1]
        found = found[np.lexsort((self._ranks[found["image"]], -found["score"], found["label"]))]
        bounds = found["label"].searchsorted(np.arange(len(self._owners) + 1))
        sums, classes, by_class = np.zeros((2, columns)), np.zeros(columns), np.full(len(self._owners), np.nan)
        for label, owners in enumerate(self._owners):
            wanted = weights[owners].sum(0, np.int32)
            counts, states = (
                np.zeros((3, len(_THRESHOLDS), columns), np.int32),
                np.zeros((len(_THRESHOLDS), 3, columns)),
            )
            _average_precisions(found[bounds[label] : bounds[label + 1]], weights, wanted.clip(1), counts, states)
            best, steps, area = states.swapaxes(0, 1)
            own = 100 * (area + best * (steps + 1)) / (_RECALL_STEPS + 1)
            mean = own.cumsum(0)[-1] / len(own)  # a sum's order of adding would depend on the number of columns
            sums, classes = sums + np.stack([mean, own[0]]), classes + (wanted > 0)
            by_class[label] = mean[0] if wanted[0] else np.nan
        with np.errstate(invalid="ignore"):
            return Precisions(sums / classes, by_class)
