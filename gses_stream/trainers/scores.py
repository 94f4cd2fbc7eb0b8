"""COCO's scores for a validation pass that the ranks share. They meet only before and after it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import Params

from gses_stream import options
from gses_stream.errors import DataError, OptionError
from gses_stream.evaluate import coco, models, numbering, ranks
from gses_stream.loaders.coco import Prediction
from gses_stream.loaders.detection import DetectionLoader
from gses_stream.store.records import Id
from gses_stream.trainers import checks

Result = dict[str, Any]
_PREFIXES = {"bbox": "", "segm": "mask_", "keypoints": "keypoint_"}


@contextlib.contextmanager
def _joined(loader: DetectionLoader) -> Iterator[ranks.Ranks]:
    with ranks.joined(1 if loader.world_size == 1 else None) as job:
        if job.world_size != loader.world_size:
            raise OptionError(
                f"the loader is one of {loader.world_size} ranks and the job has {job.world_size}, so images would "
                "be left out of the score; make the validation loader without rank= and world_size="
            )
        yield job


def chosen_sigmas(loader: DetectionLoader, given: Sequence[float] | None) -> list[float]:
    """Those given, or else those that the dataset states. Empty if there are neither."""
    if given is not None:
        if not loader.keypoints:
            raise OptionError("keypoint_sigmas would be ignored: no keypoints are learnt or scored")
        listed = given if isinstance(given, Iterable) else [given]
        return [options.number("keypoint_sigmas", each, 1e-6, 100) for each in listed]
    stated = {
        tuple(sigmas) for each in loader.categories if loader.keypoints and (sigmas := each.get("kpt_oks_sigmas"))
    }
    if len(stated) > 1:
        raise OptionError("the classes have different kpt_oks_sigmas; pass keypoint_sigmas= for all of them")
    return list(*stated)


class CocoScores:
    """Collects the predictions of a validation pass on all ranks, and scores them as pycocotools does.

    Args:
        loader: A loader with `train=False`. Masks and keypoints are scored too if it yields them.
        keypoint_sigmas: Each keypoint's tolerance in COCO's object keypoint similarity. The default is the shards'
            `kpt_oks_sigmas`, or else COCO's values for the 17 points of a person.
        truth: A pycocotools `COCO` to score on in place of the shards' labels, such as that of an annotation file.

    Attributes:
        results: The COCO results of all ranks, once `compute` has run.
    """

    def __init__(
        self, loader: DetectionLoader, *, keypoint_sigmas: Sequence[float] | None = None, truth: COCO | None = None
    ) -> None:
        checks.check_role(loader, train=False)
        self._loader, self._truth = loader, truth
        self._shapes = {"masks": loader.masks, "keypoints": loader.keypoints}
        self._kinds = ["bbox", *["segm"] * loader.masks, *["keypoints"] * loader.keypoints]
        self.keypoint_sigmas = np.array(chosen_sigmas(loader, keypoint_sigmas) or Params("keypoints").kpt_oks_sigmas)
        for category in loader.categories if loader.keypoints else ():
            self._check_sigmas(len(category.get("keypoints") or self.keypoint_sigmas))
        self._results: list[Result] = []
        self._image_ids: list[Id] = []
        # An object that is put through `to_coco` tells which id its image has in the ground truth.
        self._any_object = {"boxes": [[0, 0, 1, 1]], "labels": list(numbering.loader_names(loader))[:1]}
        self.results: list[Result] = []  # of all ranks, once `compute` has run

    def _check_sigmas(self, count: int) -> None:
        if count != len(self.keypoint_sigmas):
            raise OptionError(
                f"scoring {count} keypoints needs {count} keypoint_sigmas, not {len(self.keypoint_sigmas)}"
            )

    def _wanted(self, prediction: Prediction) -> Prediction:
        given = prediction if isinstance(prediction, Mapping) else {"scores": None}
        needed = ["scores", *(name for name, wanted in self._shapes.items() if wanted)]
        if missing := [name for name in needed if name not in given]:
            raise OptionError(f"a prediction has no {missing[0]!r}, which scoring on this loader needs")
        if not isinstance(prediction, Mapping):
            return prediction
        return {name: values for name, values in prediction.items() if self._shapes.get(name, True)}

    def add(self, predictions: Sequence[Prediction]) -> None:
        """Takes the predictions for the batch that the loader has just yielded.

        Args:
            predictions: A prediction for each image, in the form that `DetectionLoader.to_coco` takes, with scores.
        """
        if not isinstance(predictions, Sequence | torch.Tensor | np.ndarray):
            raise OptionError(f"predictions must list one item for each image, not be {type(predictions).__name__}")
        self._results += self._loader.to_coco([self._wanted(each) for each in predictions])
        self._image_ids += [each["image_id"] for each in self._loader.to_coco([self._any_object] * len(predictions))]

    def compute(self) -> dict[str, float]:
        """Scores the images that were added since the last call. Call it on every rank.

        Returns:
            `mAP` and `mAP50`, from 0 to 100. A loader with masks adds `mask_mAP` and `mask_mAP50`, and a loader with
                keypoints adds `keypoint_mAP` and `keypoint_mAP50`.
        """
        own, self._results, self._image_ids = (self._results, self._image_ids), [], []
        with _joined(self._loader) as job:
            parts = job.on_each(lambda: own)
            image_ids = [image_id for _, part in parts for image_id in part]
            if len(set(image_ids)) < len(image_ids):
                raise OptionError("an image was added twice; call compute() after each pass")
            # Equal scores are ranked in the order of the images, whichever ranks saw them.
            self.results = sorted((each for part, _ in parts for each in part), key=lambda each: each["image_id"])
            return job.on_first(lambda: self._scores(image_ids))

    def _scores(self, image_ids: list[Id]) -> dict[str, float]:
        if not image_ids:
            raise OptionError("no predictions were added")
        truth = self._truth or self._loader.ground_truth()
        if not truth.anns:
            raise DataError("the validation shards have no objects to detect")
        if unknown := [image_id for image_id in image_ids if image_id not in truth.imgs]:
            raise OptionError(f"truth does not list the image {unknown[0]!r}")
        scores: dict[str, float] = {}
        for kind in self._kinds:
            params = self._keypoint_params(truth) if kind == "keypoints" else {}
            values = coco.mean_precisions(truth, self.results, kind, imgIds=image_ids, **params)
            scores |= {_PREFIXES[kind] + name: value for name, value in zip(("mAP", "mAP50"), values, strict=True)}
        return scores

    def _keypoint_params(self, truth: COCO) -> dict[str, Any]:
        """pycocotools fails on a class that has no keypoints."""
        counts = {
            each["category_id"]: len(each["keypoints"]) // 3 for each in truth.anns.values() if each.get("keypoints")
        }
        if not counts:
            raise DataError("the validation labels have no keypoints to score")
        for count in counts.values():
            self._check_sigmas(count)
        return {"catIds": list(counts), "kpt_oks_sigmas": self.keypoint_sigmas}


def validate(
    model: torch.nn.Module,
    loader: DetectionLoader,
    detect: Callable[[torch.nn.Module, Any], Sequence[Prediction]],
    scores: CocoScores,
) -> dict[str, float]:
    """One whole pass, with rank 0's batch-norm statistics. If one rank fails, all do."""
    model = models.unwrapped(model)

    def add_all() -> None:
        for batch in loader:
            scores.add(detect(model, batch))

    with _joined(loader) as job, models.evaluating(model), models.first_ranks_buffers(model, job):
        job.on_each(add_all)
    return scores.compute()
