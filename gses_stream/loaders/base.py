"""What every loader shares: its place in the epoch, its state, and the life of its pipeline."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar

import msgspec
import numpy as np
import torch

from gses_stream import options
from gses_stream.augment.gses import GSES
from gses_stream.dali.stream import Stream
from gses_stream.errors import OptionError
from gses_stream.loaders import environment
from gses_stream.loaders.job import AnySample, Job
from gses_stream.plan import Plan, Position, Share, Step, rarest_classes
from gses_stream.records import Id, Task
from gses_stream.store.reader import Dataset

STATE_VERSION = 1
LOADER_NAMES = {
    "detection": "DetectionLoader",
    "classification": "ClassificationLoader",
    "images": "ClassificationLoader",
    "pairs": "RestorationLoader",
}
_Operator = TypeVar("_Operator")


class _State(msgspec.Struct):
    version: int
    epoch: int
    delivered: int
    settings: dict[str, Any]


def _checked_operators(augment: Any, kinds: tuple[type, ...]) -> tuple[Any, ...]:
    operators = tuple(augment) if isinstance(augment, Iterable) else () if augment is None else (augment,)
    if not all(isinstance(operator, kinds) for operator in operators):
        known = ", ".join(f"gs.{kind.__name__}()" for kind in kinds)
        raise OptionError(f"augment must list operators from [{known}], not {augment!r}")
    if len({type(operator) for operator in operators}) < len(operators):
        raise OptionError("augment lists two operators of the same kind")
    return operators


class Loader(ABC, Generic[AnySample]):
    _OPERATORS: ClassVar[tuple[type, ...]]
    _TASKS: ClassVar[tuple[Task, ...]]

    def __init__(
        self,
        shards: str | os.PathLike[str],
        *,
        batch_size: int,
        size: int | None,
        augment: Iterable[object],
        train: bool,
        seed: int,
        device: str | int | torch.device | None,
        rank: int | None,
        world_size: int | None,
        num_threads: int | None,
    ) -> None:
        self.batch_size = options.whole("batch_size", batch_size, 1, 2**20)
        self.size = size
        self.augment = _checked_operators(augment, self._OPERATORS)
        self.train = options.flag("train", train)
        self.seed = options.seed(seed)
        self.rank, self.world_size = environment.rank_and_world_size(rank, world_size)
        self.device = environment.device(device)
        self.num_threads = environment.thread_count(num_threads)
        self._dataset = Dataset(options.path("shards", shards))
        if (task := self._dataset.manifest.task) not in self._TASKS:
            raise OptionError(f"{shards} is a dataset of the kind {task!r}; open it with gs.{LOADER_NAMES.get(task)}")
        for shard in range(len(self._dataset.shard_paths)):
            self._dataset.check_shard(shard)
        self.classes: list[str] = [entry["name"] for entry in self._dataset.manifest.classes]
        self.class_ids: list[Id] = [entry["id"] for entry in self._dataset.manifest.classes]
        self.last_samples: list[AnySample] = []
        self._share = Share(self._make_plan(), self.batch_size, self.rank, self.world_size)
        self._position = Position(0, 0)
        self._resuming = False
        self._stream: Stream[Job[AnySample]] | None = None
        self._stop_when_dropped: weakref.finalize[[], Any] | None = None

    @abstractmethod
    def _job_maker(self) -> Callable[[Step], Job[AnySample]]:
        """Runs on the reading thread. It must not refer to the loader, which could then never be dropped."""

    def _own_settings(self) -> dict[str, Any]:
        """What else decides the samples, and so must match when a state is loaded."""
        return {}

    def _decoding(self) -> tuple[int, int]:
        """The most images that one sample needs decoded, and with how many bits."""
        return 1, 8

    def _operator(self, kind: type[_Operator]) -> _Operator | None:
        return next((operator for operator in self.augment if isinstance(operator, kind)), None)

    def _make_plan(self) -> Plan:
        gses, dataset, strata = self._operator(GSES), self._dataset, None
        if gses and gses.mode == "append" and not self.train:
            raise OptionError(
                'train=False yields each sample once, so GSES cannot append; drop it or use mode="replace"'
            )
        if gses and gses.class_aware:
            objects, owners = dataset.objects_of(dataset.samples)
            single = ~objects["crowd"]
            strata = rarest_classes(objects["label"][single].astype(np.intp), owners[single], len(dataset))
        return Plan(len(dataset), self.seed, self.train, gses, strata)

    def __len__(self) -> int:
        """This rank's number of batches in a whole epoch."""
        return len(self._share)

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch. An evaluation pass starts over, unless a state was just loaded."""
        if not self.train and not self._resuming:
            self._seek(Position(self.epoch, 0))
        self._resuming = False
        if not self._share.positions(self._position.delivered):  # evaluation has nothing left for this rank
            self._seek(Position(self.epoch + 1, 0))
            return
        while True:
            batch = self._next_batch()
            ends_epoch = self._position.delivered == 0
            yield batch
            if ends_epoch:
                return

    def _next_batch(self) -> Any:
        try:
            if self._stream is None or not self._stream.running:
                jobs = map(self._job_maker(), self._share.steps(self._position))
                images, bits = self._decoding()
                largest_batch = images * min(self.batch_size, len(self._share.plan))
                self._stream = Stream(jobs, largest_batch, bits, self.device.index, self.num_threads)
                self._stop_when_dropped = weakref.finalize(self, self._stream.stop)
                self._stream.start()
            job = self._stream.next()
            batch = job.collate()
            self._position, self.last_samples = job.following, job.samples
        except BaseException:
            self.close()  # the position stands, so the next pass starts from this batch
            raise
        return batch

    def _seek(self, position: Position) -> None:
        if position != self._position:
            self.close()
            self._position = position

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Naming the current epoch keeps the position."""
        if options.whole("epoch", epoch, 0, 2**63) != self.epoch:
            self._seek(Position(int(epoch), 0))

    def _settings(self) -> dict[str, Any]:
        settings = {"dataset": self._dataset.fingerprint, "seed": self.seed, "train": self.train, "size": self.size}
        settings |= self._own_settings()
        for operator in self.augment:
            settings |= {f"{type(operator).__name__}.{name}": value for name, value in vars(operator).items()}
        return msgspec.json.decode(msgspec.json.encode(settings), type=dict)

    def state_dict(self) -> dict[str, Any]:
        """The whole job's position, as plain JSON values. It counts delivered samples, never prefetched ones."""
        return msgspec.structs.asdict(_State(STATE_VERSION, *self._position, self._settings()))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, with any number of ranks and any batch size."""
        try:
            saved = msgspec.convert(state, _State)
        except msgspec.ValidationError as error:
            raise OptionError(f"this is not a loader's state: {error}") from error
        if saved.version != STATE_VERSION:
            raise OptionError(f"the state has version {saved.version}, and this release reads {STATE_VERSION}")
        settings = self._settings()
        differences = [
            f"{name} was {saved.settings.get(name)!r} and is now {settings.get(name)!r}"
            for name in settings | saved.settings
            if saved.settings.get(name) != settings.get(name)
        ]
        if differences:
            raise OptionError(
                f"the state is from another loader: {'; '.join(differences)}. Restore those settings, "
                "or call set_epoch to start an epoch afresh"
            )
        epoch = options.whole("the state's epoch", saved.epoch, 0, 2**63)
        self._seek(
            Position(epoch, options.whole("the state's position", saved.delivered, 0, len(self._share.plan) - 1))
        )
        self._resuming = True

    def close(self) -> None:
        """Release the pipeline and its threads. Iterating again starts a new one at the same position."""
        stream, self._stream = self._stream, None
        if self._stop_when_dropped:
            self._stop_when_dropped()
        if stream:
            stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
