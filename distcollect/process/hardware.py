"""What this process may compute on."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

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
