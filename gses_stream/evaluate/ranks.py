"""Lets the ranks of a job take steps together, and fail together."""

import datetime
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch.distributed as dist

from gses_stream.errors import GsesError, OptionError
from gses_stream.loaders import environment

_Value = TypeVar("_Value")
# A rank may wait for a whole pass of another's, which can outlast NCCL's ten minutes.
_PATIENCE = datetime.timedelta(days=7)


class Ranks(NamedTuple):
    rank: int = 0
    world_size: int = 1
    group: Any = None

    def on_each(self, work: Callable[[], _Value]) -> list[_Value]:
        """Every rank's result. If one raises, all do."""
        if self.world_size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.world_size
        try:
            value = work()
        except Exception as error:
            dist.all_gather_object(outcomes, (None, f"{type(error).__name__}: {error}"), self.group)
            raise
        dist.all_gather_object(outcomes, (value, None), self.group)
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise GsesError(f"rank {rank} failed with {failure}")
        return [value for value, _ in outcomes]

    def on_first(self, work: Callable[[], _Value]) -> _Value:
        """Rank 0's result, on every rank."""
        return cast(_Value, self.on_each(lambda: None if self.rank else work())[0])


@contextmanager
def joined(world_size: int | None) -> Iterator[Ranks]:
    if world_size not in (None, 1):
        raise OptionError(f"world_size must be 1, to score on this rank alone, or left out, not {world_size!r}")
    rank, count = environment.rank_and_world_size(None, world_size)
    if count == 1:
        yield Ranks()
        return
    if not dist.is_initialized():
        raise OptionError(
            f"this is one of {count} ranks, so call torch.distributed.init_process_group() first, "
            "or pass world_size=1 to score on this rank alone"
        )
    group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        yield Ranks(rank, count, group)
    finally:
        dist.destroy_process_group(group)
