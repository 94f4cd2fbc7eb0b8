"""Shards in the place of Ultralytics' dataset: their loaders, and the YAML that stands for them."""

import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import yaml

from gses_stream import options
from gses_stream.errors import OptionError, from_extra
from gses_stream.labels.keypoints import find_poses
from gses_stream.labels.selection import Labels
from gses_stream.loaders.detection import DetectionLoader
from gses_stream.ops.operator import Operator
from gses_stream.plan.sampling import Sampling
from gses_stream.remote import Remote
from gses_stream.store.opening import Shards, open_shards
from gses_stream.trainers.scores import chosen_sigmas

with from_extra("ultralytics"):
    from ultralytics.cfg import TASK2DATA
    from ultralytics.utils import DEFAULT_CFG, RANK

_RUNS_YAML = "shards.yaml"
_ADVICE = (
    "this model was trained on shards, which Ultralytics cannot read by itself. To validate on shards, pass "
    "validator=validator_for(model, shards), from gses_stream.trainers.ultralytics. Otherwise pass data= with a "
    "dataset in the format of Ultralytics"
)


@dataclasses.dataclass(frozen=True)
class Source:
    shards: dict[str, Shards]  # by Ultralytics' mode
    labels: Labels
    remote: Remote | None
    num_threads: int | None
    keypoint_sigmas: Sequence[float] | None
    models_data: object  # what its checkpoint was trained on
    augment: tuple[Operator, ...] = ()
    max_bad_samples: int = 0
    sampling: Sampling | None = None
    memory_cache_gb: float = 0

    def under(self, given: Mapping[str, Any]) -> Self:
        """With the arguments that Ultralytics goes on to overwrite."""
        # Where the user names no data, Ultralytics fills in one of these very objects. An equal text is the user's.
        is_filled_in = any(given.get("data") is each for each in (None, self.models_data, *TASK2DATA.values()))
        if not is_filled_in and Path(str(given["data"])).name != _RUNS_YAML:
            raise OptionError(
                f"data={given['data']!r} would be ignored: the images, classes and keypoints come from the shards. "
                "Leave it out, or make shards of it with `gses-stream convert yolo`"
            )
        if (workers := given.get("workers", DEFAULT_CFG.workers)) == DEFAULT_CFG.workers:
            return self
        threads = max(options.whole("workers", workers, 0), 1)
        if self.num_threads not in (None, threads):
            raise OptionError(f"workers={workers} and num_threads={self.num_threads} set the same; give only one")
        return dataclasses.replace(self, num_threads=threads)

    def _labels_for(self, mode: str) -> Labels:
        """One `rename` serves training and validation, so it may name a class that only the other has."""
        if not self.labels.rename or len(self.shards) == 1:
            return self.labels
        known = {
            own: {name for each in open_shards(shards, self.remote).classes for name in (each["id"], str(each["name"]))}
            for own, shards in self.shards.items()
        }
        elsewhere = set().union(*known.values()) - known[mode]
        rename = {old: new for old, new in self.labels.rename.items() if old not in elsewhere}
        return dataclasses.replace(self.labels, rename=rename)

    def open(self, args: Any, mode: str, device: Any = None, **settings: Any) -> DetectionLoader:
        masks = {"mask_ratio": args.mask_ratio, "overlap_masks": args.overlap_mask}
        for (name, value), argument in zip(masks.items(), ("mask_ratio", "overlap_mask"), strict=True):
            if getattr(self.labels, name) not in (getattr(Labels, name), value):
                raise OptionError(f"Labels({name}=) would be ignored; give Ultralytics its own {argument}= instead")
        labels = dataclasses.replace(self._labels_for(mode), **(masks if args.task == "segment" else {}))
        if RANK == -1:  # Ultralytics knows no launcher but torchrun
            settings |= {"rank": 0, "world_size": 1}
        return DetectionLoader(
            self.shards[mode],
            train=mode == "train",
            seed=args.seed,
            sampling=self.sampling if mode == "train" else None,
            format="yolo",
            masks=args.task == "segment",
            keypoints=args.task == "pose",
            labels=labels if mode == "train" else dataclasses.replace(labels, keep_difficult=False),
            device=device if device and device.type == "cuda" else "cpu",
            remote=self.remote,
            num_threads=self.num_threads,
            max_bad_samples=self.max_bad_samples if mode == "train" else 0,  # a stand-in would be scored twice
            memory_cache_gb=self.memory_cache_gb if mode == "train" else 0,
            **settings,
        )

    def described(self, loader: DetectionLoader) -> dict[str, Any]:
        """What a dataset's YAML says besides its folders."""
        data: dict[str, Any] = {"names": dict(enumerate(map(str, loader.classes)))}
        sigmas = chosen_sigmas(loader, self.keypoint_sigmas)
        if not loader.keypoints:
            return data
        count = find_poses(open_shards(loader.shards, self.remote), loader.categories, False, None).most
        if sigmas and len(sigmas) != count:
            raise OptionError(f"{count} keypoints need {count} keypoint_sigmas, not {len(sigmas)}")
        named = [list(each.get("keypoints") or ()) for each in loader.categories]
        names = {label: [*map(str, [*own, *range(len(own), count)])] for label, own in enumerate(named)}
        return data | {"kpt_shape": [count, 3], "kpt_names": names, "kpt_oks_sigmas": sigmas or None}


def write_for_checkpoints(data: dict[str, Any], folder: Path) -> Path:
    """`model.val()` and `export` open a checkpoint's YAML. They find no images, and run its `download`."""
    path = folder.resolve() / _RUNS_YAML
    if RANK <= 0:
        path.write_text(yaml.safe_dump(data | {"download": f"raise ValueError({_ADVICE!r})"}))
    return path


@contextmanager
def with_folders(data: dict[str, Any]) -> Iterator[str]:
    """A validator wants a YAML whose folders exist, though it reads nothing from them."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "data.yaml")).write_text(yaml.safe_dump(data | {"train": folder, "val": folder}))
        yield str(path)
