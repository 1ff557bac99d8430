"""What squeue's states and reasons mean for a job. sacct is no help: it is often missing, or minutes behind."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from distcollect.launch import slurm
from distcollect.launch.base import Job, State, Status

_RUNNING = {"RUNNING", "SIGNALING", "RESIZING"}
_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE"}
_EVICTED = {"PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "SPECIAL_EXIT"}  # the last is held until someone releases it
_HELD_AFTER_A_FAULT = re.compile("requeued.held|requeued.in.held|JobHoldMaxRequeue")

# The reasons that waiting cannot cure, by what else might cure them.
_NOTHING_HELPS = re.compile("DependencyNeverSatisfied|DeadLine|Reservation(Deleted|Invalid)|InvalidQOS")
_ANOTHER_QOS_HELPS = re.compile(
    r"""(Assoc|QOS)Max\w+Per(Job|Node)(Limit)?         # one job asks for too much
      | QOSMin\w+                                      # or for too little
      | (Assoc|QOS)Grp\w+(?<!Run)Minutes(Limit)?       # the budget is spent
      | (Assoc|QOS)GrpWallLimit""",
    re.VERBOSE,
)
_ANOTHER_PARTITION_HELPS = re.compile(
    "PartitionConfig|BadConstraints|MaxMemPerLimit|(Account|QOS)NotAllowed|Job's.(account|QOS).not.permitted.*"
)


@dataclass(frozen=True, kw_only=True)
class _Row:
    """A line of squeue's output."""

    id: str
    state: str
    host: str
    time_left: str
    nodes: str
    partitions: str
    qos: str
    reason: str


# The reason comes last, as it is free text.
_COLUMNS = {
    "id": "%i",
    "state": "%T",
    "host": "%B",
    "time_left": "%L",
    "nodes": "%D",
    "partitions": "%P",
    "qos": "%q",
    "reason": "%r",
}


class _Site:
    """A cluster's settings, asked for only if a job's reason calls for them."""

    def __init__(self, cluster: str | None) -> None:
        self._cluster = cluster

    @functools.cached_property
    def partitions(self) -> dict[str, dict[str, str]]:
        return slurm.partitions(self._cluster)

    @functools.cached_property
    def enforces_accounts(self) -> bool:
        return "associations" in slurm.config(self._cluster).get("AccountingStorageEnforce", "")


def statuses(jobs: Sequence[Job]) -> dict[str, Status]:
    """The jobs' statuses by id. Those of a cluster that does not answer are left out."""
    found: dict[str, Status] = {}
    for cluster in {job.cluster for job in jobs}:
        found |= _statuses_on(cluster, [job.id for job in jobs if job.cluster == cluster])
    return found


def _statuses_on(cluster: str | None, ids: list[str]) -> dict[str, Status]:
    found = dict.fromkeys(ids, Status(State.ENDED, reason="no longer known to SLURM"))
    submissions = ",".join(dict.fromkeys(id.partition("_")[0] for id in ids))
    try:
        output = slurm.run(
            "squeue",
            "--me",  # given several ids and no user, squeue fetches every job of the cluster
            f"--jobs={submissions}",
            "--states=all",
            "--array",
            "--noheader",
            f"--format={'|'.join(_COLUMNS.values())}",
            cluster=cluster,
        )
    except slurm.CommandError as error:
        return found if "Invalid job id" in error.stderr else {}
    site = _Site(cluster)
    for line in output.splitlines():
        cells = line.split("|", len(_COLUMNS) - 1)
        if len(cells) == len(_COLUMNS) and cells[0] in found:
            row = _Row(**dict(zip(_COLUMNS, cells, strict=True)))
            found[row.id] = _status(row, site)
    return found


def _status(row: _Row, site: _Site) -> Status:
    reason = "" if row.reason == "None" else row.reason
    host = None if row.host in ("", "n/a", "(null)") else row.host
    if row.state in _RUNNING:
        return Status(State.RUNNING, host=host, seconds_left=slurm.parse_duration(row.time_left))
    if row.state in _EVICTED:
        return Status(State.EVICTED, reason=row.state, host=host)
    if row.state in _ENDED:
        return Status(State.ENDED, reason=f"{row.state}, {reason}" if reason else row.state, host=host)
    if _HELD_AFTER_A_FAULT.search(reason):
        return Status(State.EVICTED, reason=reason, host=host)
    if row.state == "RESV_DEL_HOLD":
        return Status(State.IMPOSSIBLE, reason="ReservationDeleted")
    if row.state == "PENDING":
        return Status(State.IMPOSSIBLE if _can_never_start(row, site) else State.PENDING, reason=reason)
    # Any other state passes, whatever later releases add. A job that is being requeued goes through COMPLETING.
    return Status(State.PENDING, reason="" if row.state in ("COMPLETING", "STAGE_OUT") else row.state, host=host)


def _can_never_start(row: _Row, site: _Site) -> bool:
    """A job may list several partitions or QOSs. Its reason is then that of whichever SLURM tried last."""
    names = row.partitions.split(",")
    has_one_choice = len(names) == 1 and "," not in row.qos
    if row.reason == "InvalidAccount":  # some releases show it in passing on a site that has no accounts
        return site.enforces_accounts
    if row.reason == "PartitionTimeLimit" and has_one_choice:
        return True
    if row.reason in ("PartitionTimeLimit", "PartitionNodeLimit"):  # the second also means that hosts are down
        return not any(_is_within_limits(row, site.partitions.get(name, {})) for name in names)
    if _ANOTHER_PARTITION_HELPS.fullmatch(row.reason):
        return has_one_choice
    if _ANOTHER_QOS_HELPS.fullmatch(row.reason):
        # A partition may have a QOS of its own.
        return has_one_choice or (
            "," not in row.qos and all(site.partitions.get(name, {}).get("QoS") == "N/A" for name in names)
        )
    return bool(_NOTHING_HELPS.fullmatch(row.reason))


def _is_within_limits(row: _Row, partition: Mapping[str, str]) -> bool:
    """Whether a pending job's time and size suit a partition. A limit that is not known is taken to allow it."""

    def count(text: str, default: float) -> float:
        return int(text) if text.isdecimal() else default

    longest = slurm.parse_duration(partition.get("MaxTime", "")) or math.inf
    asked = math.inf if row.time_left == "UNLIMITED" else slurm.parse_duration(row.time_left) or 0
    fewest, most = count(partition.get("MinNodes", ""), 0), count(partition.get("MaxNodes", ""), math.inf)
    return asked <= longest and fewest <= count(row.nodes, fewest) <= most
