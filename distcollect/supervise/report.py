"""Says how the members are doing, for `stats()` and long waits, and what the run's folder shows of a failure."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from distcollect.supervise.member import Member
from distcollect.supervise.vocabulary import GiveUp, LaunchId
from distcollect.transport.messages import Failed
from distcollect.util import private_folder
from distcollect.util.waiting import abbreviate


def _state(member: Member) -> str:
    current = member.current
    awaits_a_job = current.phase == "pending" and current.job is None and current.id.incarnation > 0
    return "lost" if awaits_a_job else current.phase


def _why_it_waits(member: Member) -> str | None:
    current = member.current
    return (current.refusal or current.queue_reason or None) if current.phase == "pending" else None


def row(member: Member, now: float, is_closed: bool) -> dict[str, Any]:
    """A member's entry in `stats()["nodes"]`, less what the learner counts itself."""
    current = member.current
    hello, job, ends_at = current.hello, current.job, current.ends_at
    return {
        "host": hello.host if hello else None,
        "pid": hello.pid if hello else None,
        "job_id": job.id if job else None,
        "state": "stopped" if is_closed else _state(member),
        "queue_reason": None if is_closed else _why_it_waits(member),
        "seconds_left": None if is_closed or ends_at is None else max(0.0, ends_at - now),
        "log": str(job.log) if job and job.log else None,
    }


def what_is_awaited(members: Sequence[Member], busy: set[int]) -> str:
    """What a caller who waits for the `busy` workers, or for members to join, is waiting for."""
    parts = []
    for member in members:
        name = member.describe(member.current)
        if member.current.phase != "running":
            reason = _why_it_waits(member)
            parts.append(f"{name} is {_state(member)}" + (f" ({reason})" if reason else ""))
        elif not busy.isdisjoint(member.workers):
            parts.append(f"{name} is collecting")
    return abbreviate(parts) or "workers are building their envs"


def unreachable_marker(id: LaunchId) -> str:
    """The name of the file by which a node says, in the run's folder, that it could not reach the learner."""
    return f"node-{id.member}.{id.incarnation}.unreachable"


def diagnose(give_up: GiveUp) -> Failed:
    """The failure with its job's log, and with a better stage if that job never connected."""
    failure, job = give_up.failure, give_up.job
    if job is None or job.log is None:
        return failure
    if not give_up.log_lines:
        never_ran = failure.stage == "job"
        return failure if never_ran else replace(failure, log=job.log)
    failure = replace(failure, log=job.log)
    if (tail := job.log_tail(give_up.log_lines)) is None:
        question = f"There is no log at {job.log}: is that folder shared with the nodes?"
        return replace(failure, message=f"{failure.message}\n{question}", log=None, stage="log folder")
    if unreachable_marker(give_up.id) in _names_in(job.log.parent):
        failure = replace(failure, stage="control plane")
    return replace(failure, log_tail=tail)


def _names_in(folder: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return private_folder.names(folder)
    return []
