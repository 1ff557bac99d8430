"""How much memory this process's job may use, and how many workers share it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_SHARERS = "DISTCOLLECT_MEMORY_SHARERS"
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def job_bytes() -> int:
    """The least of what SLURM granted on this host, what the cgroups allow, and what the host has."""
    granted = [
        _number("SLURM_MEM_PER_NODE"),
        _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE"),
        _number("SLURM_MEM_PER_GPU") * _number("SLURM_GPUS_ON_NODE"),
    ]
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([host, *_cgroup_limits(), *(megabytes << 20 for megabytes in granted if megabytes)])


def sharers() -> int:
    return max(1, _number(_SHARERS))


def share_memory(processes: int) -> None:
    """Count this process, and those that it starts, as one of `processes` that divide the present share."""
    os.environ[_SHARERS] = str(sharers() * processes)


def _number(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else 0


def _cgroup_limits() -> Iterator[int]:
    """Those of this process's cgroup and of all above it, since SLURM limits the job's and not the task's."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
        own = Path(path.lstrip("/"))
        limits = [_read(root / folder / name).strip() for folder in (own, *own.parents)]
        yield from (int(limit) for limit in limits if limit.isdigit())


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
