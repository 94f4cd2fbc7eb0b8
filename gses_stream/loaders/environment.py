"""Fills in the rank, the device and the thread count from the process's surroundings."""

import os

import torch

from gses_stream import options
from gses_stream.errors import OptionError
from gses_stream.ops.arrays import require_cupy

_MOST_DEFAULT_THREADS = 16


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        found_rank, found_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    else:
        found_rank, found_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    size = options.whole("world_size", found_size if world_size is None else world_size, 1)
    if rank is None and size not in (1, found_size):
        raise OptionError(f"world_size={size} needs rank= too, since this process is one of {found_size}")
    return options.whole("rank", (found_rank if size > 1 else 0) if rank is None else rank, 0, size - 1), size


def node_count(world_size: int) -> int:
    """As far as torchrun's variables tell. Otherwise each rank may be on its own."""
    local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return world_size // local if world_size % local == 0 else world_size


def device(wanted: str | int | torch.device | None) -> torch.device:
    if wanted is None:
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    except (RuntimeError, TypeError) as error:
        raise OptionError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {wanted!r}") from error
    if options.choice("device", chosen.type, ("cpu", "cuda")) == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (chosen.index or 0) >= count:
        raise OptionError(f"device is {wanted!r}, but torch sees {count} GPUs")
    index = chosen.index
    if index is None:  # GPU 0 is current by default, so only another one shows that the program chose it
        index = torch.cuda.current_device() or int(os.environ.get("LOCAL_RANK", 0)) % count
    require_cupy()  # reports a missing CuPy before the first batch
    return torch.device("cuda", index)


def thread_count(wanted: int | None) -> int:
    if wanted is not None:
        return options.whole("num_threads", wanted, 1, 1024)
    per_rank = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(per_rank, 1), _MOST_DEFAULT_THREADS)
