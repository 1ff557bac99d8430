"""SLURM's commands, and finding an address that nodes can reach."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import subprocess
from collections.abc import Iterable

from distcollect.errors import LaunchError
from distcollect.launch.base import State, Status

# A job's own variables break the jobs and steps that it starts, and the S*_ ones filter or reformat our queries.
_PREFIXES = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_", "SUBMITIT_", "TORCHELASTIC_")
_TORCHRUN = {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}
_KEPT = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SBATCH_ACCOUNT"}

# A job that is being requeued passes through COMPLETING.
_WAITING = {"PENDING", "CONFIGURING", "COMPLETING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SUSPENDED", "STOPPED"}
_HOPELESS = {
    "PartitionConfig",
    "PartitionTimeLimit",
    "BadConstraints",
    "InvalidQOS",
    "DependencyNeverSatisfied",
}


def is_installed() -> bool:
    return all(shutil.which(command) for command in ("sbatch", "srun"))


def inherited_variables() -> list[str]:
    return [
        name for name in list(os.environ) if (name.startswith(_PREFIXES) or name in _TORCHRUN) and name not in _KEPT
    ]


def clean_environment() -> dict[str, str]:
    unwanted = inherited_variables()
    return {name: value for name, value in os.environ.copy().items() if name not in unwanted}


def run(*command: str) -> str:
    """The output of a SLURM command."""
    try:
        result = subprocess.run(
            command,
            env=clean_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=30,
            start_new_session=True,  # a second Ctrl-C must not stop scancel
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LaunchError(f"{command[0]} failed: {error}") from None
    if result.returncode:
        raise LaunchError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


def statuses(ids: Iterable[str]) -> dict[str, Status]:
    """From squeue, since sacct is often missing or minutes behind. Empty if SLURM does not answer."""
    found = dict.fromkeys(ids, Status(State.ENDED, "no longer known to SLURM"))
    arrays = ",".join({id.partition("_")[0] for id in found})
    try:
        lines = run("squeue", "-h", "-a", "-r", "-t", "all", "-j", arrays, "-o", "%i|%T|%r").splitlines()
    except LaunchError as error:
        return found if "Invalid job id" in str(error) else {}
    for id, state, reason in (line.split("|", 2) for line in lines if line.count("|") >= 2):
        if id not in found:
            continue
        if state == "PENDING" and (reason in _HOPELESS or "PerJob" in reason):
            found[id] = Status(State.IMPOSSIBLE, reason)
        elif state in ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL") or "requeued held" in reason.replace("_", " "):
            found[id] = Status(State.EVICTED, reason if state == "PENDING" else state)
        elif state in _WAITING:
            found[id] = Status(State.PENDING, reason if state == "PENDING" else state)
        else:
            running = state in ("RUNNING", "SIGNALING", "RESIZING")
            found[id] = Status(
                State.RUNNING if running else State.ENDED, state if reason == "None" else f"{state}, {reason}"
            )
    return found


def node_address(node: str) -> str | None:
    """A node's NodeAddr, which may be a host name."""
    with contextlib.suppress(LaunchError):
        # Without a width the value is cut at 20 characters. An unknown node gives the header alone.
        words = run("sinfo", "-a", "-n", node, "-O", "nodeaddr:200").split()
        return words[1] if len(words) > 1 else None
    return None


def own_addresses() -> list[str]:
    """Where compute nodes may find this host, best first."""
    host = socket.gethostname()
    if address := node_address(os.environ.get("SLURMD_NODENAME", host.partition(".")[0])):
        return list(dict.fromkeys([address, host]))
    routed = []
    with contextlib.suppress(LaunchError):
        for node in run("sinfo", "-h", "-N", "-O", "nodeaddr:200").split()[:3]:
            with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
                probe.connect((node, 9))  # sends nothing; it only asks the kernel for the route
                routed.append(probe.getsockname()[0])
    return list(dict.fromkeys([*routed, host]))
