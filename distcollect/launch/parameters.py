"""Merges layers of submitit parameters, however each is spelled."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from submitit import SlurmExecutor

#: Parameters of every node's job, under `slurm_kwargs`. Edit it in place.
DEFAULT_SLURM_CONF: dict[str, Any] = {"timeout_min": 60}
#: Parameters of the main job of `submitit_delayed_launcher`. Edit it in place.
DEFAULT_SLURM_CONF_MAIN: dict[str, Any] = {"timeout_min": 60}

_SYNONYMS = {"timeout_min": "time", "name": "job_name", "tasks_per_node": "ntasks_per_node", "mem_gb": "mem"}
_SAME_MEANING = [
    {"cpus_per_task", "cpus_per_gpu"},
    {"mem", "mem_per_cpu", "mem_per_gpu"},
    {"gpus_per_node", "gpus_per_task", "gpus"},
]
_EXTRA = "additional_parameters"


def merge(*layers: Mapping[str, Any] | None) -> dict[str, Any]:
    """`SlurmExecutor`'s parameters. A later layer's key displaces earlier ones of the same meaning."""
    merged: dict[str, Any] = {}
    for layer in map(_normalised, filter(None, layers)):
        displaced = set(layer).union(*(group for group in _SAME_MEANING if not group.isdisjoint(layer)))
        merged = {name: value for name, value in merged.items() if name not in displaced} | layer
    # submitit warns 90 s before the limit, which would leave a short job no time at all.
    if str(merged.get("time")).isdigit() and int(merged["time"]) > 0:
        merged.setdefault("signal_delay_s", min(90, 15 * int(merged["time"])))
    known = SlurmExecutor._valid_parameters()
    # sbatch refuses a request for 0 GPUs on a cluster that has none.
    merged = {name: value for name, value in merged.items() if not (name.startswith("gpus") and value == 0)}
    extra = {name: value for name, value in merged.items() if name not in known}
    return {name: value for name, value in merged.items() if name in known} | {_EXTRA: extra}


def _normalised(layer: Mapping[str, Any]) -> dict[str, Any]:
    known = SlurmExecutor._valid_parameters()
    result: dict[str, Any] = {}
    # As in submitit, None means unset, and "slurm_time" wins over "timeout_min".
    for key, value in sorted(layer.items(), key=lambda item: item[0].startswith("slurm_")):
        bare = key.removeprefix("slurm_")
        name = _SYNONYMS.get(bare, bare)
        if value is None or key.startswith("local_"):
            continue
        if name not in known:
            choices = ", ".join(sorted([*_SYNONYMS, *(f"slurm_{name}" for name in known)]))
            raise ValueError(f"slurm_kwargs has an unknown parameter {key!r}; submitit knows {choices}")
        result[name] = f"{round(value * 1024)}MB" if bare == "mem_gb" else value
    if isinstance(result.get("time"), float):
        result["time"] = math.ceil(result["time"])
    result |= {name.replace("-", "_"): value for name, value in result.pop(_EXTRA, {}).items()}
    for name, value in result.items():
        if name not in ("setup", "teardown") and "\n" in f"{name}{value}":
            raise ValueError(f"slurm_kwargs has a line break in {name!r}, which a batch script cannot hold")
    return result
