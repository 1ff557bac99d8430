"""What this process may use: CPUs, devices, its share of the job's memory, threads and open files."""

from __future__ import annotations

import contextlib
import os
import resource
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from distcollect.util.errors import LaunchError

_SHARERS = "DISTCOLLECT_MEMORY_SHARERS"
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_SHARE = "DISTCOLLECT_CPUS"
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def _at_most(count: int, *variables: str) -> int:
    limits = (os.environ.get(name, "") for name in variables)
    return max(1, min([count, *(int(limit) for limit in limits if limit.isdigit())]))


def cpu_budget() -> int:
    """The CPUs given to this process. Not every cluster binds a job to those that it asked for."""
    return _at_most(len(os.sched_getaffinity(0)), _SHARE, "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")


def share_cpus(processes: int) -> None:
    """Size this process, and those that it starts, as one of `processes` that share the budget."""
    share = max(1, cpu_budget() // processes)
    os.environ[_SHARE] = str(share)
    torch.set_num_threads(_at_most(share, "OMP_NUM_THREADS"))  # torchrun sets it, as its ranks share the CPUs


def parse_device(name: str, value: Any) -> torch.device:
    try:
        return torch.device("cuda", value) if isinstance(value, int) else torch.device(value or "cpu")
    except (RuntimeError, TypeError):
        raise ValueError(f"{name}={value!r} is not a device: use 'cpu' or, for example, 'cuda:0'") from None


def require_device(name: str, device: torch.device) -> torch.device:
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"{name}='{device}' needs a CUDA device, but {os.uname().nodename} has {count}: use 'cpu'")
    return device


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


def start_thread(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError as error:
        raise LaunchError(
            f"cannot start a thread on {os.uname().nodename} ({error}): "
            "raise `ulimit -u`, or `ulimit -v` if that is set, or use fewer nodes",
            stage="control plane",
        ) from None


def reserve_descriptors(*, needed: int, wanted: int, purpose: str, otherwise: str = "") -> None:
    """Raise the soft limit on open files so that `wanted` more fit, or refuse if not even `needed` more can.

    gloo aborts the whole process when it cannot open a socket, so this is settled before any node connects.
    `otherwise` is what the user can do instead of raising the hard limit.
    """
    in_use = len(os.listdir("/proc/self/fd"))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if in_use + needed > hard:
        raise LaunchError(
            f"{purpose} need {in_use + needed} open files in this process on {os.uname().nodename}, "
            f"but its hard limit is {hard}: raise `ulimit -n`{otherwise and f', or {otherwise}'}",
            stage="control plane",
        )
    if in_use + wanted > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(in_use + wanted, hard), hard))
