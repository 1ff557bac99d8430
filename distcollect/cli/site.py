"""What `doctor` reads about a site, and which of its settings will affect a run."""

from __future__ import annotations

import contextlib
import getpass
import math
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from distcollect.launch import slurm

_UNITS_IN_MB = {"K": 2**-10, "": 1, "M": 1, "G": 2**10, "T": 2**20}
_FEWER_JOBS = "set min_nodes, or use launcher='srun', which runs all nodes in the learner's job"
_SMALLER_JOBS = "keep the nodes' cpus_per_task, memory and GPUs within it"
# sacctmgr's names for the limits of a QOS or an account, each with what to do about it.
_SHARED_LIMITS = {
    "GrpJobs": _FEWER_JOBS,
    "GrpSubmit": _FEWER_JOBS,
    "GrpTRES": _FEWER_JOBS,
    "GrpTRESMins": "once that budget is spent, jobs fail to start; ask for a short time, or use another account",
    "MaxTRES": _SMALLER_JOBS,
    "MaxTRESPerNode": _SMALLER_JOBS,
    "MaxWall": "keep timeout_min within it; a node is replaced when its time is up",
}
_ACCOUNT_LIMITS = {**_SHARED_LIMITS, "MaxJobs": _FEWER_JOBS, "MaxSubmit": _FEWER_JOBS}
_QOS_LIMITS = {
    **_SHARED_LIMITS,
    **dict.fromkeys(["MaxJobsPU", "MaxSubmitPU", "MaxTRESPU", "MaxJobsPA", "MaxSubmitPA", "MaxTRESPA"], _FEWER_JOBS),
    "MinTRES": "ask for at least that much in each node's job",
}


@dataclass(frozen=True, kw_only=True)
class Note:
    """A setting that will affect a run, though it need not stop one."""

    topic: str
    effect: str
    remedy: str


@dataclass(frozen=True, kw_only=True)
class Allotment:
    """What a running job really got. The account, QOS and memory are None where the site does not count them."""

    account: str | None
    partition: str
    qos: str | None
    cpus: int
    memory_mb: float | None
    host_cpus: float
    host_memory_mb: float

    def __str__(self) -> str:
        account = f"account {self.account}" if self.account else "no account"
        qos = f"QOS {self.qos}" if self.qos else "no QOS"
        cpus = "1 CPU" if self.cpus == 1 else f"{self.cpus} CPUs"
        memory = f"{self.memory_mb:.0f} MB of memory" if self.memory_mb else "no memory of its own"
        return f"{account}, partition {self.partition}, {qos}, {cpus}, {memory}"


def allotment(job_id: str, cluster: str | None) -> Allotment | None:
    """None if SLURM does not list the job."""
    columns = ",".join(f"{name}:500|" for name in ("Account", "Partition", "QOS", "NumCPUs", "tres-alloc", "BatchHost"))
    line = slurm.run("squeue", "--noheader", f"--jobs={job_id}", f"--Format={columns}", cluster=cluster)
    if line.count("|") < 6:
        return None
    account, partition, qos, cpus, resources, host = (cell.strip() for cell in line.split("|")[:6])
    host_size: list[str] = []
    with contextlib.suppress(slurm.CommandError):  # a site may keep its hosts private
        output = slurm.run("sinfo", "--noheader", "--all", f"--nodes={host}", "--format=%c %m", cluster=cluster)
        host_size = output.split()
    memory = re.search(r"\bmem=([\d.]+)([KMGT]?)", resources)
    return Allotment(
        account=None if account in ("", "(null)") else account,
        partition=partition,
        qos=None if qos in ("", "(null)") else qos,
        cpus=int(cpus),
        memory_mb=float(memory[1]) * _UNITS_IN_MB[memory[2]] if memory else None,
        host_cpus=int(host_size[0]) if host_size else math.inf,
        host_memory_mb=int(host_size[1]) if host_size else math.inf,
    )


def environment_notes() -> Iterator[Note]:
    """About this shell's variables."""
    # Inside a job, SLURM's own output variables are stripped too; the user did not set those.
    ignored = [name for name in slurm.stripped_variables() if name.startswith(("SBATCH_", "SRUN_"))]
    if ignored := sorted(set(ignored) - {"SRUN_DEBUG"}):
        yield Note(
            topic="variables",
            effect=f"the nodes' jobs ignore {', '.join(ignored)}",
            remedy="pass what they need as --slurm KEY=VALUE, or in slurm_kwargs",
        )
    if slurm.names_several(clusters := os.environ.get("SLURM_CLUSTERS", "")):
        yield Note(
            topic="variables",
            effect=f"SLURM_CLUSTERS={clusters} names several clusters, so it is ignored",
            remedy="choose one with --slurm clusters=NAME, if the local one will not do",
        )
    if (interface := os.environ.get("GLOO_SOCKET_IFNAME", "")) not in ("", "lo"):  # the data link passes over "lo"
        yield Note(
            topic="variables",
            effect=f"GLOO_SOCKET_IFNAME={interface} picks the interface that carries the data, here and on the nodes",
            remedy="unset it, unless the learner's host and every node have that interface",
        )


def container_notes(settings: Mapping[str, object]) -> Iterator[Note]:
    """About the container that this process runs in, for nodes with these job parameters."""
    image = os.environ.get("APPTAINER_CONTAINER") or os.environ.get("SINGULARITY_CONTAINER")
    if image and "python" not in settings:
        command = shlex.join(["apptainer", "exec", image, sys.executable])
        yield Note(
            topic="container",
            effect=f"this runs in {image}, but the nodes start {sys.executable} outside it",
            remedy=f"pass --slurm {shlex.quote(f'python={command}')} (python in slurm_kwargs)",
        )


def config_notes(config: Mapping[str, str]) -> Iterator[Note]:
    """About slurm.conf."""
    if (largest := slurm.largest_array(config)) < 1000:
        effect = f"a job array holds at most {largest} nodes" if largest > 1 else "job arrays are off"
        yield Note(
            topic="MaxArraySize",
            effect=f"{effect}, so a run takes more calls of sbatch",
            remedy="none is needed, unless the site limits how fast you may submit; then use launcher='srun'",
        )
    if "wckeys" in config.get("AccountingStorageEnforce", ""):
        yield Note(
            topic="AccountingStorageEnforce",
            effect="each job needs a valid wckey, and gets your default one",
            remedy="pass --slurm wckey=NAME if you have no default, or want another",
        )
    if config.get("ProctrackType") == "proctrack/cgroup":
        yield Note(
            topic="ProctrackType",
            effect="when a learner's job is killed, so is the process that would cancel its nodes: "
            "those that run exit by themselves, and those that wait stay in the queue and exit as soon as they start",
            remedy="clear them with `scancel --me --name=distcollect --state=PENDING`, if no other run is waiting",
        )
    if config.get("JobRequeue") in ("0", "no", "No"):
        yield Note(
            topic="JobRequeue",
            effect="a learner's job cannot be requeued unless it asks for that",
            remedy="put `#SBATCH --requeue` in its script, as launchers/train.sbatch does",
        )
    for setting in ("JobSubmitPlugins", "CliFilterPlugins"):
        if config.get(setting, "(null)") != "(null)":
            yield Note(
                topic=setting,
                effect=f"the site's filter ({config[setting]}) may change or refuse a job",
                remedy="run doctor with the --slurm flags of your real run, and read what its job got",
            )


def size_notes(got: Allotment, *, cpus_asked: int | None, memory_asked: bool, memory_used_mb: float) -> Iterator[Note]:
    """About the difference between what a job asked for or needs, and what it got."""
    if cpus_asked is not None and got.cpus > cpus_asked:
        if got.cpus == got.host_cpus and got.cpus > 2 * cpus_asked:
            effect, remedy = "a whole host", "fill it with num_workers_per_collector, or choose a shared partition"
        else:
            effect, remedy = "whole cores", "put more workers on each node, so that W + 1 fills whole cores"
        yield Note(
            topic="CPUs",
            effect=f"the job asked for {cpus_asked} and is billed for {got.cpus}, as it gets {effect}",
            remedy=remedy,
        )
    if got.memory_mb is None:
        return
    if got.memory_mb < 2 * memory_used_mb:
        yield Note(
            topic="memory",
            effect=f"a node with a trivial env takes {memory_used_mb:.0f} MB, and its job has {got.memory_mb:.0f}",
            remedy="ask for more, as with --slurm mem=2G (mem_gb in slurm_kwargs)",
        )
    elif not memory_asked and got.memory_mb >= got.host_memory_mb and got.cpus < got.host_cpus:
        yield Note(
            topic="memory",
            effect="a job that asks for no memory gets all of its host's, so no two nodes can share a host",
            remedy="ask for what a node needs, as with --slurm mem=2G (mem_gb in slurm_kwargs)",
        )


def partition_notes(partition: Mapping[str, str], *, seconds_asked: float | None) -> Iterator[Note]:
    """About a partition, for a run whose nodes will ask for `seconds_asked`."""
    longest = slurm.parse_duration(partition.get("MaxTime", "")) or math.inf
    if seconds_asked and seconds_asked > longest:
        yield Note(
            topic="MaxTime",
            effect=f"the partition allows {longest / 60:.0f} minutes, and nodes ask for {seconds_asked / 60:.0f}",
            remedy=f"pass --slurm time={longest / 60:.0f} (timeout_min in slurm_kwargs)",
        )
    if (mode := partition.get("PreemptMode", "OFF")) != "OFF":
        yield Note(
            topic="PreemptMode",
            effect=f"other jobs may preempt those of this partition ({mode}); a preempted node is replaced",
            remedy="checkpoint a learner that runs here, as examples/train_ppo.py does, or use another partition",
        )


def limit_notes(got: Allotment, partition: Mapping[str, str], config: Mapping[str, str]) -> Iterator[Note]:
    """About the limits of the job's QOS, its partition's QOS and its account."""
    if "limits" not in config.get("AccountingStorageEnforce", ""):
        return
    try:
        for qos in dict.fromkeys(name for name in (got.qos, partition.get("QoS")) if name not in (None, "N/A")):
            for row in _accounting("qos", [f"name={qos}"], list(_QOS_LIMITS)):
                yield from _limits(f"QOS {qos}", row, _QOS_LIMITS)
        filters = [f"account={got.account}", f"cluster={config.get('ClusterName', '')}"]
        limits: dict[str, str] = {}
        for row in _accounting("association", filters, ["User", "Partition", *_ACCOUNT_LIMITS]):
            if row["User"] in ("", getpass.getuser()) and row["Partition"] in (
                "",
                got.partition,
            ):  # the account's, then ours
                limits |= {name: value for name, value in row.items() if value}
        yield from _limits(f"account {got.account}", limits, _ACCOUNT_LIMITS)
    except slurm.CommandError as error:
        yield Note(
            topic="limits",
            effect=f"the site enforces limits, but they cannot be read here: {error.message}",
            remedy="ask the site how many jobs you may run at once",
        )


def _accounting(entity: str, filters: list[str], columns: list[str]) -> list[dict[str, str]]:
    output = slurm.run("sacctmgr", "--noheader", "--parsable2", "show", entity, *filters, f"format={','.join(columns)}")
    rows = [line.split("|") for line in output.splitlines()]
    return [dict(zip(columns, cells, strict=True)) for cells in rows if len(cells) == len(columns)]


def _limits(owner: str, values: Mapping[str, str], remedies: Mapping[str, str]) -> Iterator[Note]:
    for name, remedy in remedies.items():
        if value := values.get(name):
            yield Note(topic="limits", effect=f"{owner} has {name} {value}", remedy=remedy)
