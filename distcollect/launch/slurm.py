"""SLURM's commands: running them, and what they say about the site, this host and this process's own job."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Mapping

from distcollect.process.surroundings import Surroundings
from distcollect.util.errors import LaunchError

#: The other commands may need the token in this variable, but srun cannot start a step while it is set.
TOKEN_VARIABLE = "SLURM_JWT"
# A job's own variables break the jobs and steps that it starts, and the others filter or reformat our queries.
_SLURM_PREFIXES = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
_OTHER_PREFIXES = ("SUBMITIT_", "TORCHELASTIC_")
_TORCHRUN = {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}
_KEPT = {"SLURM_CONF", "SLURM_CONF_SERVER", TOKEN_VARIABLE, "SBATCH_ACCOUNT"}
# What a command prints when its request may have reached the controller, though no reply came back.
_NO_REPLY = re.compile("timed out|Zero Bytes|Unexpected message|receive failure|Connection reset", re.IGNORECASE)


class CommandError(LaunchError):
    """A SLURM command failed.

    Args:
        message: The command's name, and why it failed.
        stderr: What the command printed.
        unanswered: Whether it gave up waiting, so that the controller may have acted all the same.
    """

    def __init__(self, message: str, *, stderr: str = "", unanswered: bool = False) -> None:
        super().__init__(message, stage="job")
        self.stderr, self.unanswered = stderr, unanswered


def is_installed() -> bool:
    return all(shutil.which(command) for command in ("sbatch", "srun"))


def refuse_inside_a_job(remedy: str) -> None:
    """Call this where SLURM's commands are missing. In a job that is no sign of a machine without SLURM."""
    if (job := own_job_id()) is not None:
        raise LaunchError(
            f"this is SLURM job {job}, but sbatch, srun or scontrol is not on its PATH, as in a container: "
            f"bind SLURM's commands into it, {remedy}",
            stage="job",
        )


def stripped_variables() -> list[str]:
    """The environment variables of this process that SLURM's commands, and so the jobs, do not get."""
    return [name for name in list(os.environ) if _is_stripped(name)]


def clean_environment(surroundings: Surroundings | None = None) -> dict[str, str]:
    """The environment for SLURM's commands: that of `surroundings`, or else the present one."""
    # Not submitit's clean_env(): replacements are submitted from a thread, and it edits os.environ.
    present = os.environ.copy()
    environment = present if surroundings is None else surroundings.environment
    token = {name: present[name] for name in present.keys() & {"SLURM_JWT"}}  # it expires, and so may have been renewed
    return {name: value for name, value in environment.items() if not _is_stripped(name)} | token


def _is_stripped(name: str) -> bool:
    return name not in _KEPT and (name.startswith(_SLURM_PREFIXES + _OTHER_PREFIXES) or name in _TORCHRUN)


def run(
    program: str,
    *arguments: str,
    cluster: str | None = None,
    timeout: float = 30,
    surroundings: Surroundings | None = None,
) -> str:
    """The output of a SLURM command, which goes to `cluster`, or else to the local one."""
    try:
        result = subprocess.run(
            [program, *([f"--clusters={cluster}"] if cluster else []), *arguments],
            env=clean_environment(surroundings),
            cwd=surroundings.usable_folder() if surroundings else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            start_new_session=True,  # a second Ctrl-C must not stop scancel
        )
    except subprocess.TimeoutExpired:
        raise CommandError(f"{program} did not answer for {timeout:g} s", unanswered=True) from None
    except OSError as error:
        raise CommandError(f"{program} failed: {error}") from None
    if result.returncode:
        stderr = result.stderr.strip()
        raise CommandError(f"{program} failed: {stderr}", stderr=stderr, unanswered=bool(_NO_REPLY.search(stderr)))
    return re.sub(r"(?m)^CLUSTER: .*\n", "", result.stdout)


def parse_duration(text: str) -> float | None:
    """The seconds in a time as sbatch takes it and squeue prints it. None for anything else, such as UNLIMITED."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())):
        return None
    days, parts = match[1], [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return float(86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False)))


def names_several(clusters: str) -> bool:
    return "," in clusters or clusters == "all"


def config(cluster: str | None = None) -> dict[str, str]:
    """The site's settings, by their names in slurm.conf. Empty if SLURM does not answer."""
    with contextlib.suppress(CommandError):
        return dict(re.findall(r"(?m)^(\w+) *= *(.*)$", run("scontrol", "show", "config", cluster=cluster)))
    return {}


def partitions(cluster: str | None = None) -> dict[str, dict[str, str]]:
    """Each partition's settings, by its name. Empty if SLURM does not answer."""
    with contextlib.suppress(CommandError):
        lines = run("scontrol", "--all", "--oneliner", "show", "partition", cluster=cluster).splitlines()
        found = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
        return {settings["PartitionName"]: settings for settings in found if "PartitionName" in settings}
    return {}


def largest_array(site: Mapping[str, str]) -> int:
    """How many tasks a job array may have under the settings `site`. It is 0 where arrays are off."""
    limits = re.findall(r"max_array_tasks=(\d+)", site.get("SchedulerParameters", ""))
    return min(int(limit) for limit in [site.get("MaxArraySize", "1001"), *limits])


def node_address(node: str, cluster: str | None = None) -> str | None:
    """A node's NodeAddr, which may be a host name."""
    with contextlib.suppress(CommandError):
        # Without a width the value is cut at 20 characters. An unknown node gives no line.
        words = run("sinfo", "--noheader", "--all", f"--nodes={node}", "--Format=nodeaddr:200", cluster=cluster).split()
        return words[0] if words else None
    return None


def own_addresses(cluster: str | None = None) -> list[str]:
    """Where the compute nodes of `cluster` may find this host, best first."""
    host = socket.gethostname()
    if address := node_address(os.environ.get("SLURMD_NODENAME", host.partition(".")[0])):
        return list(dict.fromkeys([address, host]))
    routed = []
    with contextlib.suppress(CommandError):
        for node in run("sinfo", "--noheader", "--Node", "--Format=nodeaddr:200", cluster=cluster).split()[:3]:
            with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
                probe.connect((node, 9))  # sends nothing; it only asks the kernel for the route
                routed.append(probe.getsockname()[0])
    return list(dict.fromkeys([*routed, host]))


def own_job_id() -> str | None:
    """The job that this process runs in."""
    # The last task of an array has the array's own id as its SLURM_JOB_ID, and that id alone means every task.
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")


def own_cluster() -> str | None:
    """The cluster of this process's job if it is not the local one, as under `salloc --clusters`."""
    # The local cluster is never named: that needs the accounting database, which may be missing or down.
    name = os.environ.get("SLURM_CLUSTER_NAME")
    return name if name and name != config().get("ClusterName", name) else None


def own_seconds_left() -> float | None:
    """The time until the limit of this process's job. None outside a job, with no limit, or with no answer."""
    if (job := own_job_id()) is None:
        return None
    with contextlib.suppress(CommandError):
        # Not SLURM_JOB_END_TIME, which 22.05 lacks and which misses a limit that was raised.
        lines = run("squeue", "--noheader", f"--jobs={job}", "--format=%L", cluster=own_cluster()).split()
        # A heterogeneous job has a line for each component.
        return min((seconds for seconds in map(parse_duration, lines) if seconds is not None), default=None)
    return None


def requeue_own_job() -> bool:
    """Put this process's job back in the queue; SLURM then sends it SIGTERM. Returns False outside a job.

    Raises:
        LaunchError: SLURM refused, as it does for an interactive job or one that has `--no-requeue`.
    """
    if (job := own_job_id()) is None:
        return False
    run("scontrol", "requeue", job, cluster=own_cluster())
    return True
