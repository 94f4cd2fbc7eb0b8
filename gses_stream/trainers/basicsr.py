"""Importing this module gives BasicSR's `train_pipeline` and `test_pipeline` the dataset type `GsesStreamDataset`.

BasicSR puts every dataset into a torch DataLoader, starts an epoch again on resuming, and has no hooks to change
either. So the module wraps three of BasicSR's functions. For BasicSR's own dataset types, they work as before.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from gses_stream.errors import DataError, OptionError, SetupError, from_extra
from gses_stream.loaders.restoration import RestorationLoader
from gses_stream.store.opening import open_shards
from gses_stream.trainers import basicsr_options, resuming

with from_extra("basicsr"):
    import basicsr.data
    import basicsr.test
    import basicsr.train
    from basicsr.utils import check_resume
    from basicsr.utils.dist_util import get_dist_info
    from basicsr.utils.registry import DATASET_REGISTRY

Options = dict[str, Any]
train_pipeline, test_pipeline = basicsr.train.train_pipeline, basicsr.test.test_pipeline

_SETTINGS_FILE = "gses_stream.json"  # beside the training states
_RESUMED = "gses_stream_resumed"  # in the options: the checkpoint's epoch and iteration
_SELF_DEGRADING = ("RealESRGANModel", "RealESRNetModel")
_build_dataloader = basicsr.data.build_dataloader
_load_resume_state = basicsr.train.load_resume_state
_create_train_val_dataloader = basicsr.train.create_train_val_dataloader


class GsesStreamDataset:
    """The dataset type that reads shards. Name it as a dataset's `type` in the YAML file, and BasicSR makes it.

    Args:
        opt: The dataset's section of the YAML file.
    """

    def __init__(self, opt: Options) -> None:
        self.opt, self.given = opt, basicsr_options.given(opt)
        self._length = len(open_shards(self.given["shards"], basicsr_options.remote(self.given), adds_to_pairs=True))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> NoReturn:
        raise SetupError(
            "a GsesStreamDataset yields whole batches, so a torch DataLoader cannot read it. In a program of your own, "
            "import gses_stream.trainers.basicsr first, and then call basicsr.train.train_pipeline"
        )


class Batches:
    """Stands for both the DataLoader and its sampler. It finds its place from the count of iterations, since
    BasicSR's prefetchers take batches ahead and drop some."""

    def __init__(self, dataset: GsesStreamDataset, loader: RestorationLoader) -> None:
        self.dataset, self.loader = dataset, loader
        self._pins = dataset.given.get("pin_memory") and loader.device.type == "cpu" and torch.cuda.is_available()
        self._epoch = self._lead = self._done = 0

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch - self._lead

    def resume(self, epoch: int, iteration: int) -> None:
        """BasicSR's epochs are numbered otherwise if the run began with another dataset."""
        self._done, self._epoch = iteration, (iteration - 1) // len(self)
        self._lead = epoch - self._epoch

    def epoch_of(self, iteration: int) -> int:
        return (iteration - 1) // len(self) + self._lead

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.loader.train:
            if (step := max(self._done - self._epoch * len(self), 0)) >= len(self):
                return
            self.loader.seek(self._epoch, step)
        for batch in self.loader:
            yield batch | {name: batch[name].pin_memory() for name in ("lq", "gt") if self._pins}
        if not self.loader.train:
            self.loader.close()


def build_dataloader(
    dataset: Any,
    dataset_opt: Options,
    num_gpu: int = 1,
    dist: bool = False,
    sampler: Any = None,
    seed: int | None = None,
) -> Any:
    if not isinstance(dataset, GsesStreamDataset):
        return _build_dataloader(dataset, dataset_opt, num_gpu, dist, sampler, seed)
    own = dataset.given
    is_training = own["phase"] == "train"
    rank, world_size = get_dist_info() if dist and is_training else (0, 1)  # rank 0 validates alone
    place: Options = {
        "rank": rank,
        "world_size": world_size,
        "device": torch.cuda.current_device() if num_gpu else "cpu",
    }
    loader = RestorationLoader(**place | basicsr_options.arguments(own, 1 if dist else max(num_gpu, 1)))
    if own.get("scale", loader.scale) != loader.scale:
        raise OptionError(f"scale is {own['scale']!r}, and the dataset {own['name']!r} has the scale {loader.scale}")
    if is_training and seed is not None:
        loader.adopt_seed(_first_ranks(seed) if dist else seed)
    return Batches(dataset, loader)


def _first_ranks(seed: int) -> int:
    """Without `manual_seed`, each rank has drawn its own."""
    dist.broadcast_object_list(seeds := [seed])
    return seeds[0]


def _trains_on_shards(opt: Options) -> bool:
    return bool(opt["datasets"].get("train", {}).get("type") == GsesStreamDataset.__name__)


def _state_on_cpu(opt: Options) -> Any:
    """BasicSR's own loading needs a GPU."""
    if opt["auto_resume"] and (saved := list(Path(opt["path"]["training_states"]).glob("*.state"))):
        opt["path"]["resume_state"] = str(max(saved, key=lambda path: int(path.stem)))
    if not opt["path"].get("resume_state"):
        return None
    state = torch.load(opt["path"]["resume_state"], map_location="cpu")
    check_resume(opt, state["iter"])
    return state


def load_resume_state(opt: Options) -> Any:
    if not _trains_on_shards(opt):
        return _load_resume_state(opt)
    if opt["model_type"] in _SELF_DEGRADING and opt.get("high_order_degradation", True):
        raise OptionError(
            f"{opt['model_type']} would degrade the images itself. Set high_order_degradation: false, and give the "
            "dataset degrade: [{type: real_esrgan, scale: ...}]"
        )
    if state := _load_resume_state(opt) if opt["num_gpu"] else _state_on_cpu(opt):
        opt[_RESUMED] = state["epoch"], state["iter"]
    return state


def _restore_settings(loader: RestorationLoader, file: Path) -> None:
    """This also brings back the seed, if the file names none."""
    try:
        resuming.restore(loader, json.loads(file.read_bytes()))
    except OptionError as error:
        raise OptionError(f"{error}. To carry on with other samples, delete {file}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{file} is damaged ({error}). Delete it to carry on") from error


def create_train_val_dataloader(opt: Options, logger: Any) -> tuple[Any, ...]:
    batches, sampler, validations, epochs, iterations = _create_train_val_dataloader(opt, logger)
    if not isinstance(batches, Batches):
        return batches, sampler, validations, epochs, iterations
    if _RESUMED in opt:
        if (earlier := Path(opt["path"]["resume_state"]).with_name(_SETTINGS_FILE)).exists():
            _restore_settings(batches.loader, earlier)
        else:
            logger.warning(f"{earlier} is missing, so the samples may not follow on from those before the checkpoint.")
        batches.resume(*opt[_RESUMED])
    if opt["dist"]:
        dist.barrier()  # all have read the file before it is written
    if not opt["rank"]:
        file = Path(opt["path"]["training_states"], _SETTINGS_FILE)
        file.parent.mkdir(parents=True, exist_ok=True)
        (draft := file.with_suffix(".draft")).write_text(json.dumps(resuming.saved(batches.loader)))
        draft.replace(file)
    logger.info(f"From the shards, an epoch has {len(batches)} iterations.")
    return batches, batches, validations, batches.epoch_of(iterations), iterations


DATASET_REGISTRY.register(GsesStreamDataset)
basicsr.data.build_dataloader = basicsr.train.build_dataloader = basicsr.test.build_dataloader = build_dataloader
basicsr.train.load_resume_state = load_resume_state
basicsr.train.create_train_val_dataloader = create_train_val_dataloader
