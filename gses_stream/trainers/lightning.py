"""Lightning: a data module for any of the loaders, and a callback that scores detections."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gses_stream.errors import OptionError, from_extra
from gses_stream.loaders.base import Loader
from gses_stream.trainers import checks, resuming
from gses_stream.trainers.scores import CocoScores

with from_extra("lightning"):
    from lightning.pytorch import Callback, LightningDataModule

__all__ = ["DataModule", "LogCocoScores"]

Source = Loader[Any] | Callable[[], Loader[Any]]


def _correct_counts(fit_loop: dict[str, Any]) -> None:
    """For the state of a loop that has left an epoch and not begun the next.

    Lightning counts that epoch as done even if it was stopped halfway. And under `max_steps` it goes on from its count
    of that epoch's batches, so that the next epoch lacks as many.
    """
    epochs, batches = fit_loop["epoch_progress"], fit_loop["epoch_loop.batch_progress"]
    if epochs["current"]["ready"] != epochs["current"]["processed"] or not batches["current"]["ready"]:
        return
    is_whole = batches["is_last_batch"]
    for counts in epochs.values():
        counts["processed"] = counts["completed"] = counts["processed"] - (not is_whole)
    if is_whole:
        batches |= {"current": dict.fromkeys(batches["current"], 0), "is_last_batch": False}


class _Epochs:
    """Lightning makes its iterator before it has restored its counts, so they are read at the first batch."""

    def __init__(self, loader: Loader[Any], epoch: int, find_place: Callable[[], tuple[int, int]]) -> None:
        self.loader, self._find_place = loader, find_place
        self._length = loader._current_timeline().steps_in(epoch)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        epoch, step = self._find_place()
        if step < len(self):
            self.loader.seek(epoch, step)
            yield from self.loader

    # Lightning warns without these two, but loads nothing at an epoch's end. So the data module keeps the state.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class DataModule(LightningDataModule):  # type: ignore[misc]
    """A Lightning data module for any of the three loaders. It saves their position in checkpoints, and resumes it.

    Each argument is a loader, or a function that makes one. With `reload_dataloaders_every_n_epochs`, the function is
    called again at each reload.

    Args:
        train: The loader for `fit`.
        val: The loader for validation, with `train=False`.
        test: The loader for `test` and `predict`, with `train=False`.
    """

    def __init__(self, train: Source | None = None, val: Source | None = None, test: Source | None = None) -> None:
        super().__init__()
        self._sources = {"train": train, "val": val, "test": test}
        self._loaders: dict[str, Loader[Any]] = {}
        self._seed: int | None = None  # for a training loader that has none
        self._unchecked: Mapping[str, Any] | None = None  # a checkpoint's state, until its epoch's loader is made

    def _loader(self, role: str) -> Loader[Any]:
        if role not in self._loaders:
            if (source := self._sources[role]) is None:
                raise OptionError(f"this DataModule was given no {role} loader")
            loader = source() if callable(source) else source
            checks.check_role(loader, train=role == "train", kind=Loader)
            checks.check_every_rank_has_samples(loader)
            if role != "train" and "train" in self._loaders:
                checks.check_alike(self._loaders["train"], loader)
            self._loaders[role] = loader
        if self._seed is not None:
            self._loaders[role].adopt_seed(self._seed)
        checks.check_rank(self._loaders[role], self.trainer.global_rank, self.trainer.world_size)
        return self._loaders[role]

    def _for_a_loop(self, role: str) -> Loader[Any]:
        """Only now is the model sure to be built."""
        if self.trainer.reload_dataloaders_every_n_epochs and role in self._loaders:
            self._loaders.pop(role).close()
        checks.check_detector_within(self.trainer.lightning_module, loader := self._loader(role))
        return loader

    def _find_place(self) -> tuple[int, int]:
        loader, step = self._loaders["train"], self.trainer.fit_loop.epoch_loop.batch_progress.current.ready
        state, self._unchecked = self._unchecked, None
        if state and step:
            resuming.restore(loader, state)
        return 0 if self.trainer.overfit_batches else self.trainer.current_epoch, step

    @property
    def _is_fitting(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn == "fit"

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size) != trainer.world_size:
            raise OptionError(
                "this strategy splits the model over ranks that need the same batch, and each gets its own"
            )
        if stage != "fit":
            return
        if "train" in self._loaders and trainer.global_step:  # the same trainer carries on
            _correct_counts(counts := trainer.fit_loop.state_dict())
            trainer.fit_loop.load_state_dict(counts)
        elif seed := trainer.strategy.broadcast(os.environ.get("PL_GLOBAL_SEED")):  # ranks may have one each
            self._seed = int(seed)
        self._loader("train")

    def train_dataloader(self) -> _Epochs:
        loader, trainer = self._for_a_loop("train"), self.trainer
        if len({each.batch_size for each in loader._stages}) > 1 and trainer.reload_dataloaders_every_n_epochs != 1:
            raise OptionError(
                "the loader's schedule changes an epoch's number of steps, which Lightning would read only once; "
                "give the Trainer reload_dataloaders_every_n_epochs=1"
            )
        return _Epochs(loader, trainer.current_epoch, self._find_place)

    def val_dataloader(self) -> Any:
        return [] if self._is_fitting and self._sources["val"] is None else self._for_a_loop("val")

    def test_dataloader(self) -> Loader[Any]:
        return self._for_a_loop("test")

    def predict_dataloader(self) -> Loader[Any]:
        return self.test_dataloader()

    def state_dict(self) -> dict[str, Any]:
        return resuming.saved(self._loaders["train"]) if "train" in self._loaders else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not self._is_fitting:
            return
        self._seed = state_dict["loader"]["settings"]["seed"]
        if self.trainer.reload_dataloaders_every_n_epochs:
            self._unchecked = state_dict
        else:
            resuming.restore(self._loader("train"), state_dict)
        # Lightning restores its loops next, and shows a data module no more of the checkpoint than its own state.
        _correct_counts(self.trainer._checkpoint_connector._loaded_checkpoint["loops"]["fit_loop"])

    def teardown(self, stage: str) -> None:
        for loader in self._loaders.values():
            loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")


class LogCocoScores(Callback):  # type: ignore[misc]
    """A Lightning callback that logs the scores of `CocoScores`, as `val_mAP` and so on, or in tests as `test_mAP`.

    It needs a single validation loader. `validation_step`, or `test_step`, must return the batch's predictions, as a
    torchvision detector's `model(images)` gives them.

    Args:
        keypoint_sigmas: The keypoints' tolerances, as in `CocoScores`.
    """

    def __init__(self, *, keypoint_sigmas: Sequence[float] | None = None) -> None:
        self._keypoint_sigmas = keypoint_sigmas

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        self._scores = CocoScores(loader, keypoint_sigmas=self._keypoint_sigmas)

    def on_validation_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        self._scores.add(outputs)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        prefix = "test" if trainer.testing else "val"
        scores = {f"{prefix}_{name}": value for name, value in self._scores.compute().items()}
        pl_module.log_dict(scores, sync_dist=True)  # all ranks have the same, but Lightning warns without it

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
