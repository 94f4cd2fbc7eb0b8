"""Hugging Face's `Trainer`, for DETR and RT-DETR."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from gses_stream.errors import OptionError, from_extra
from gses_stream.evaluate import hugging_face, numbering
from gses_stream.loaders.coco import Prediction
from gses_stream.loaders.detection import DetectionLoader
from gses_stream.trainers import checks, hf_processor, hf_settings, resuming
from gses_stream.trainers.scores import CocoScores, validate

with from_extra("transformers"):
    import transformers
    from accelerate.utils import broadcast_object_list
    from transformers.trainer_utils import EvalLoopOutput, get_last_checkpoint

__all__ = ["Trainer", "label_options"]

STATE_FILE = "gses_stream.json"
_ANEW = "make the model with **label_options(loader) and ignore_mismatched_sizes=True"


def label_options(loader: DetectionLoader) -> dict[str, Any]:
    """Gives a new Hugging Face model the classes of a loader.

    Args:
        loader: The training loader.

    Returns:
        `id2label` and `label2id`, to pass with `**` to a configuration or to `from_pretrained`.
    """
    names = numbering.loader_names(loader)
    return {
        "id2label": {label: names.get(label, "N/A") for label in range(max(names, default=-1) + 1)},
        "label2id": {name: label for label, name in names.items()},
    }


def _name_unnamed_labels(model: Any, loader: DetectionLoader) -> None:
    """A model made with `num_labels` alone would be saved with transformers' stand-ins for names."""
    own, taught = hugging_face.class_names(model), numbering.loader_names(loader)
    if named := {label: name for label, name in taught.items() if own.get(label) == f"LABEL_{label}"}:
        model.config.id2label = own | named
        model.config.label2id = {name: label for label, name in model.config.id2label.items()}


class _Epochs:
    """Not a `DataLoader`, which accelerate would shard again. The trainer's own counts set the position."""

    def __init__(self, loader: DetectionLoader, first_step: int = 0) -> None:
        self.loader, self._first_step = loader, first_step
        self.dataset = range(loader.samples_per_epoch)

    def set_epoch(self, epoch: int) -> None:
        self.loader.seek(epoch, self._first_step)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that takes `DetectionLoader`s as its datasets, and reports `eval_mAP` and `eval_mAP50`.

    Args:
        model: A detector, such as DETR or RT-DETR. For other kinds, override `detect`.
        args: The `TrainingArguments`. A setting that the loaders cannot follow is refused.
        train_dataset: The training loader, in the model's format: "detr" or "rt-detr".
        eval_dataset: A loader with `train=False`, or a dict of such loaders by name.
        **options: The other arguments of `transformers.Trainer`, except `data_collator`, `compute_metrics` and
            `preprocess_logits_for_metrics`.
    """

    control: Any
    processing_class: Any

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        args: Any = None,
        *,
        train_dataset: DetectionLoader | None = None,
        eval_dataset: DetectionLoader | dict[str, DetectionLoader] | None = None,
        **options: Any,
    ) -> None:
        for name in ("data_collator", "compute_metrics", "preprocess_logits_for_metrics"):
            if options.get(name) is not None:
                raise OptionError(f"{name} would be ignored: the loader makes the batches, and they get COCO's mAP")
        args = args or transformers.TrainingArguments()
        hf_settings.check_supported(args)
        if args.metric_for_best_model in ("loss", "eval_loss") and type(self).evaluate is Trainer.evaluate:
            raise OptionError('evaluation gives no loss to choose the best model by; set metric_for_best_model="mAP"')
        if train_dataset is not None:
            checks.check_role(train_dataset, train=True)
            hf_settings.take_batch_size(args, train_dataset)
        super().__init__(model, args, train_dataset=train_dataset, eval_dataset=eval_dataset, **options)
        self._has_users_processor = self.processing_class is not None
        training = [] if train_dataset is None else [self._checked(train_dataset, train=True)]
        listed = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        scoring = [self._checked(loader, train=False) for loader in listed if loader is not None]
        self.processing_class = hf_processor.matching(self.model, scoring + training, self.processing_class)
        self.callback_handler.processing_class = self.processing_class

    def _checked(self, loader: Any, *, train: bool) -> Any:
        checks.check_role(loader, train=train)
        checks.check_rank(loader, self.args.process_index, self.args.world_size)
        if own_format := hugging_face.detection_format(self.model):
            checks.check_format(loader, own_format)
        elif not train and type(self).detect is Trainer.detect:
            raise OptionError("only DETR's and RT-DETR's outputs are read for you; override Trainer.detect for others")
        if not self._has_users_processor:
            hf_processor.refuse_letterbox(self.model, loader)
        checks.check_classes(self.model, loader, len(hugging_face.class_names(self.model)) or None, "num_labels", _ANEW)
        if train:
            _name_unnamed_labels(self.model, loader)
        if not train and self.train_dataset is not None:
            checks.check_alike(self.train_dataset, loader)
        hf_settings.take_batch_size(self.args, loader)
        return loader

    def get_train_dataloader(self) -> _Epochs:
        """A search over hyperparameters has set its trial's model and arguments only now."""
        loader, args = self._checked(self.train_dataset, train=True), self.args
        hf_settings.check_supported(args)
        loader.adopt_seed(broadcast_object_list([args.seed if args.data_seed is None else args.data_seed])[0])
        hf_settings.check_order(args, loader)
        return _Epochs(loader)

    def get_resumed_dataloader(self, dataloader: _Epochs, num_batches: int) -> _Epochs:
        return _Epochs(dataloader.loader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._checked(test_dataset, train=False)

    def save_model(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        """A checkpoint begins with this call, so a complete one always holds the loader's state."""
        super().save_model(output_dir, *arguments, **options)
        if output_dir and self.is_in_train and self.args.should_save:
            state = resuming.saved(self.train_dataset, self.args.gradient_accumulation_steps)
            Path(output_dir, STATE_FILE).write_text(json.dumps(state))

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *arguments: Any, **options: Any) -> Any:
        loader, checkpoint = self._checked(self.train_dataset, train=True), resume_from_checkpoint
        folder = get_last_checkpoint(self.args.output_dir) if checkpoint is True else checkpoint
        if folder and not self.args.ignore_data_skip:
            if not (path := Path(folder, STATE_FILE)).exists():
                raise OptionError(
                    f"{path} is missing, so the order of that run's samples is unknown; "
                    "pass ignore_data_skip=True to start its last epoch afresh"
                )
            resuming.restore(loader, json.loads(path.read_text()), self.args.gradient_accumulation_steps)
        with loader:
            return super().train(str(folder) if folder else checkpoint, *arguments, **options)

    def _load_weights(self, folder: str) -> bool:
        """Weights are saved under older names, and the trainer skips those: most of DETR's. This renames them."""
        if not isinstance(self.model, transformers.PreTrainedModel) or not Path(folder, "config.json").exists():
            return False
        self.model.load_state_dict(type(self.model).from_pretrained(folder).state_dict())
        return True

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: torch.nn.Module | None = None) -> None:
        if not self._load_weights(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._load_weights(self.state.best_model_checkpoint):
            super()._load_best_model()

    def detect(self, model: torch.nn.Module, batch: Any, loader: DetectionLoader) -> Sequence[Prediction]:
        """Runs the model on a validation batch. Override it for models other than DETR and RT-DETR.

        The model is given no labels, since DETR's loss would wait for every rank.

        Args:
            model: The model, unwrapped and in evaluation mode.
            batch: The batch, on the model's device.
            loader: The loader that yielded the batch.

        Returns:
            A prediction for each image, in the form that `DetectionLoader.to_coco` takes.
        """
        return hugging_face.detect(model, batch, loader.last_samples)

    def evaluation_loop(
        self, dataloader: DetectionLoader, description: str, metric_key_prefix: str = "eval", **_: Any
    ) -> Any:
        """The trainer's own loop gathers after every batch, so it hangs when ranks are a step apart."""

        def step(model: torch.nn.Module, batch: Any) -> Sequence[Prediction]:
            with self.accelerator.autocast():
                predictions = self.detect(model, self._prepare_inputs(batch), dataloader)
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
            return predictions

        self.callback_handler.eval_dataloader = dataloader
        if hasattr(self.optimizer, "eval"):  # schedule-free optimizers then put their averaged weights in place
            self.optimizer.eval()
        scores = CocoScores(dataloader)
        with dataloader:
            values = validate(self.model, dataloader, step, scores)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in values.items()}
        return EvalLoopOutput(scores.results, None, metrics, dataloader.samples_per_epoch)
