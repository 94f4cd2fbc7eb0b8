"""How many cores and how much memory a process can use. The system's own counts overlook a container's limits."""

import math
import os
import re
from pathlib import Path

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MEMORY = Path("/proc/meminfo")


def _own_quota(group: Path) -> float:
    files = group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"  # version 2's, then 1's
    time, period = " ".join(file.read_text() for file in files if os.access(file, os.R_OK)).split() or ("max", "")
    return math.inf if time in ("max", "-1") else int(time) / int(period)


def _groups(controller: str) -> list[Path]:
    """The process's cgroup, and those above it."""
    groups: list[Path] = []
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            groups += [_CGROUPS / controllers / each for each in (own, *own.parents)]
    return groups


def quota() -> float:
    """In cores: the tightest of those cgroups'."""
    return min(map(_own_quota, _groups("cpu")), default=math.inf)


def usable() -> int:
    return math.ceil(min(len(os.sched_getaffinity(0)), quota()))


def _numbers(group: Path, *names: str, pattern: str = r"^\d+") -> list[int]:
    texts = [file.read_text() for name in names if os.access(file := group / name, os.R_OK)]
    return [int(each) for text in texts for each in re.findall(pattern, text, re.MULTILINE)]


def _own_room(group: Path) -> float:
    """The files that it has cached and not used lately count as free, since the system drops them first."""
    limit = min(_numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"), default=math.inf)
    used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
    return limit - used + max(_numbers(group, "memory.stat", pattern=r"^(?:total_)?inactive_file (\d+)"), default=0)


def free_memory() -> int:
    """In bytes, without swap."""
    available = 1024 * sum(_numbers(_MEMORY.parent, _MEMORY.name, pattern=r"^MemAvailable: *(\d+)"))
    return int(max(min([available, *map(_own_room, _groups("memory"))]), 0))
