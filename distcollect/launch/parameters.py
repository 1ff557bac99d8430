"""Merges the layers of a job's parameters: ours, the environment's, the defaults and the user's."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from distcollect.launch import slurm
from distcollect.launch.options import ADDITIONAL, PYTHON, SUBMITIT_PARAMETERS, normalise

#: Parameters of every node's job, under `slurm_kwargs`. Edit it in place.
DEFAULT_SLURM_CONF: dict[str, Any] = {"timeout_min": 60}
#: Parameters of the main job of `submitit_delayed_launcher`. Edit it in place.
DEFAULT_SLURM_CONF_MAIN: dict[str, Any] = {"timeout_min": 60}

_CPU_COUNTS = {"cpus_per_task", "cpus_per_gpu"}
_SAME_MEANING = [
    _CPU_COUNTS,
    {"mem", "mem_per_cpu", "mem_per_gpu"},
    {"gpus_per_node", "gpus_per_task", "gpus_per_socket", "gpus"},
    {"ntasks_per_node", "ntasks", "ntasks_per_gpu"},
    {"requeue", "no_requeue"},
]
# Options that list resources, each with the entry that means the same as some other options.
_LISTED_COUNTS = [
    ("tres_per_task", re.compile(r"cpu[=:].*"), _CPU_COUNTS),
    ("gres", re.compile(r"(gres[/:])?gpu(:.*)?"), {"gpus_per_node"}),
]
_OPPOSITES = {"exclusive": "oversubscribe", "oversubscribe": "exclusive"}
# From SLURM 23.11 on, an srun with no task count starts a task for each CPU that the job was allotted.
_ONE_TASK = {"ntasks_per_node": 1}
_LONGEST_WARNING = 90  # seconds before the time limit


def node_parameters(cpus: int, *layers: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings of a node's job, which needs `cpus` CPUs unless one of the user's `layers` says otherwise."""
    settings = merge({"cpus_per_task": cpus, "name": "distcollect"}, DEFAULT_SLURM_CONF, *layers)
    for name in ("nodes", "ntasks_per_node"):
        if str(settings.get(name, 1)) != "1":
            raise ValueError(
                f"slurm_kwargs has {name}={settings[name]}, but each entry of create_env_fn is one task: use 1"
            )
    # The program runs once, also where options such as ntasks or ntasks_per_gpu make room for more.
    return settings | {"srun_args": ["--ntasks=1", *settings.get("srun_args", [])]}


def main_parameters(conf: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings of the delayed launcher's main job."""
    settings = merge({"name": "distcollect-main"}, DEFAULT_SLURM_CONF_MAIN, conf, argument="submitit_main_conf")
    # All tasks but the first end at once, and a site's WaitTime would then kill that one.
    return settings | {"srun_args": ["--wait=0", *settings.get("srun_args", [])]}


def merge(*layers: Mapping[str, Any] | None, argument: str = "slurm_kwargs") -> dict[str, Any]:
    """A job's settings, by sbatch's names. A later layer's key overrides earlier keys of the same meaning.

    Args:
        layers: Parameters as users give them. None is skipped.
        argument: What to call them in an error.
    """
    account = os.environ.get("SBATCH_ACCOUNT") or os.environ.get("SLURM_JOB_ACCOUNT") or None
    merged = normalise({**_ONE_TASK, "account": account})
    for layer in (normalise(layer, argument=argument) for layer in layers if layer is not None):
        merged = _override(merged, layer)
    if slurm.names_several(str(merged.get("clusters", ""))):
        raise ValueError(f"{argument} has clusters={merged['clusters']!r}, but a run's jobs go to one: name only that")
    # submitit's own warning, 90 s before the limit, would leave a short job no time at all.
    if seconds := slurm.parse_duration(str(merged.get("time"))):
        merged.setdefault("signal_delay_s", min(_LONGEST_WARNING, max(15, int(seconds / 4))))
    return {name: value for name, value in merged.items() if not _is_left_out(name, value)}


def _override(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Both layers, without the earlier settings that sbatch would refuse beside the later ones."""
    kept = dict(earlier)
    overridden = {name for group in _SAME_MEANING if not group.isdisjoint(later) for name in group}
    overridden |= {opposite for name, opposite in _OPPOSITES.items() if later.get(name)}
    for option, count, group in _LISTED_COUNTS:
        if any(count.fullmatch(entry) for entry in str(later.get(option, "")).split(",")):
            overridden |= group
        elif option in kept and not group.isdisjoint(later):
            kept[option] = ",".join(entry for entry in str(kept[option]).split(",") if not count.fullmatch(entry))
            if not kept[option]:
                overridden.add(option)
    return {name: value for name, value in kept.items() if name not in overridden} | dict(later)


def _is_left_out(name: str, value: Any) -> bool:
    if name.startswith("gpus"):
        return str(value) == "0"  # sbatch refuses a request for 0 GPUs on a cluster that has none
    return value is False and name != "use_srun"


def cluster(settings: Mapping[str, Any]) -> str | None:
    """The cluster to submit to. None means the local one."""
    default = os.environ.get("SLURM_CLUSTERS", "")  # users set it to several to see them all in squeue
    return str(settings.get("clusters") or ("" if slurm.names_several(default) else default)) or None


def with_python(command: list[str], settings: Mapping[str, Any]) -> list[str]:
    """A Python command line, run by the job's own `python` if it has one. As in submitit, a shell reads that."""
    if PYTHON not in settings:
        return command
    return ["/bin/sh", "-c", f'exec {settings[PYTHON]} "$@"', PYTHON, *command[1:]]


def for_submitit(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments from which submitit writes the batch script."""
    # sbatch takes a backslash as an escape even inside quotes, and submitit quotes as for a shell.
    escaped = {
        name: value.replace("\\", "\\\\") if isinstance(value, str) else value
        for name, value in settings.items()
        if name != PYTHON
    }
    # submitit would give each job the wckey "submitit", which a site that enforces wckeys refuses.
    arguments = {"wckey": None} | {name: value for name, value in escaped.items() if name in SUBMITIT_PARAMETERS}
    arguments[ADDITIONAL] = {name: value for name, value in escaped.items() if name not in SUBMITIT_PARAMETERS}
    if settings.get("use_srun", True):
        ours = ["--export=ALL"]  # or srun would inherit the job's --export, and drop what setup has set
        if "cpus_per_task" in settings:  # the srun of 22.05 and 23.02 does not inherit it, and may bind to one CPU
            ours.append(f"--cpus-per-task={settings['cpus_per_task']}")
        arguments["srun_args"] = [*ours, *settings.get("srun_args", [])]
        arguments["setup"] = [*settings.get("setup", []), f"unset {slurm.TOKEN_VARIABLE}"]
    return arguments | {"stderr_to_stdout": True}
