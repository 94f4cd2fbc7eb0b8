"""What torch.distributed and the launchers tell a process of its place in a job."""

import contextlib
import math
import os
from typing import NamedTuple

import torch
import torch.distributed as dist

from gses_stream import cores
from gses_stream.errors import OptionError

Job = tuple[int, int]  # a rank and a world size
# In the order of `Launch`. The MPIs are Open MPI, and MPICH or Intel's.
_TORCHRUN_VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
_MPI_VARIABLES = (
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
)
_LOOPBACK = "127.0.0.1", "localhost", "::1"
_FIRST_PORT, _PORTS = 29500, 3000  # from torch's own default, and below the ports that Linux hands out


class Launch(NamedTuple):
    """A process's place among the processes that were started together.

    Attributes:
        rank: The process's number, counted from 0.
        world_size: The number of processes.
        local_rank: The process's number among those on its node.
        local_size: The number of processes on its node.
    """

    rank: int
    world_size: int
    local_rank: int
    local_size: int

    def join(self, backend: str) -> None:
        """Calls `init_process_group` for these processes, unless this process is alone or has done so already.

        On several nodes, the variable `MASTER_ADDR` must name the node of rank 0.

        Args:
            backend: A backend of `torch.distributed`, such as "nccl" or "gloo".
        """
        if self.world_size == 1 or dist.is_initialized():
            return
        if self.local_size < self.world_size and "MASTER_ADDR" not in os.environ:
            raise OptionError("the processes are on several nodes, so set MASTER_ADDR to the name of rank 0's")
        os.environ.setdefault("MASTER_ADDR", _LOOPBACK[0])
        os.environ.setdefault("MASTER_PORT", str(_FIRST_PORT + _number("SLURM_JOB_ID", 0) % _PORTS))  # nodes are shared
        os.environ |= zip(_TORCHRUN_VARIABLES, map(str, self), strict=True)  # trainers' libraries read only these
        dist.init_process_group(backend, rank=self.rank, world_size=self.world_size)


def _number(variable: str, default: int) -> int:
    if not (text := os.environ.get(variable, "").strip()):
        return default
    if not text.removeprefix("-").isdecimal():
        raise OptionError(f"the environment variable {variable} must be a whole number, not {text!r}")
    return default if int(text) < 0 else int(text)  # some scripts mark a lone process with -1


def process_group() -> Job | None:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def first_offer(topic: str, value: str) -> str:
    """The earliest value that any rank of the group offered, without waiting for one. Only a rank's first counts."""
    with contextlib.suppress(RuntimeError):  # MPI's groups have no store, and rank 0 takes its own along when it exits
        store, key = dist.distributed_c10d._get_default_store(), f"gses_stream/{topic}"
        if store.add(f"{key}/{dist.get_rank()}", 1) == 1:
            return store.compare_set(key, "", value).decode()
    return value


def promised_world_size() -> int:
    return _number("WORLD_SIZE", 1)


def job() -> Job | None:
    """Only where the processes are known to train together. The tasks of srun or mpirun may each have a model."""
    return process_group() or ((_number("RANK", 0), promised_world_size()) if "RANK" in os.environ else None)


def _mpi_task() -> Launch | None:
    names = next((names for names in _MPI_VARIABLES if all(name in os.environ for name in names)), None)
    return Launch._make(_number(name, 0) for name in names) if names else None


def _slurm_task() -> Launch | None:
    """By the step's variables, which srun alone sets. A batch script has SLURM_NTASKS too, and is one process."""
    if not (count := _number("SLURM_STEP_NUM_TASKS", 0)):
        return None
    on_nodes: list[int] = []
    for run in os.environ.get("SLURM_STEP_TASKS_PER_NODE", str(count)).split(","):  # such as "4(x2),3"
        tasks, _, nodes = run.removesuffix(")").partition("(x")
        on_nodes += [int(tasks)] * int(nodes or 1)
    local_size = on_nodes[min(_number("SLURM_NODEID", 0), len(on_nodes) - 1)]
    return Launch(_number("SLURM_PROCID", 0), count, _number("SLURM_LOCALID", 0), local_size)


def _likely_local_size(world_size: int) -> int:
    """For `mp.spawn` and Lightning, which do not say. Asking the other ranks would hang where only one has a loader."""
    address = os.environ.get("MASTER_ADDR")
    if world_size == 1 or address in _LOOPBACK:
        return world_size
    return min(torch.cuda.device_count() or (1 if address else world_size), world_size)


def launch() -> Launch:
    """Finds this process's place in its job.

    The place comes from the process group, or else from the variables of torchrun, srun, Open MPI, MPICH or Intel MPI.
    `mp.spawn` and Lightning do not say how many processes a node has, so on several nodes each node is taken to have
    one for each GPU.

    Returns:
        The rank, the world size, the local rank and the local size. A lone process is rank 0 of 1.
    """
    task = _mpi_task() or _slurm_task()  # within an allocation, mpirun starts its daemons with srun
    rank, world_size = job() or (task[:2] if task else (0, 1))
    if task and world_size % task.world_size == 0:
        each = world_size // task.world_size  # a task may start processes of its own
        local_rank, local_size = task.local_rank * each + rank % each, task.local_size * each
    else:
        local_rank = rank % (local_size := _likely_local_size(world_size))
    return Launch(rank, world_size, _number("LOCAL_RANK", local_rank), _number("LOCAL_WORLD_SIZE", 0) or local_size)


def share_of_cores() -> int:
    """This process's. srun and mpirun may have bound it to its share already, so the node's cores are divided."""
    on_node = own = len(os.sched_getaffinity(0))
    if _mpi_task():
        on_node = len(os.sched_getaffinity(os.getppid()))
    elif _slurm_task():
        on_node = _number("SLURM_CPUS_ON_NODE", own)
    return max(min(own, math.ceil(min(max(on_node, own), cores.quota())) // launch().local_size), 1)
