"""Says how the members are doing, for `stats()` and for warnings about long waits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from distcollect.supervise.member import Member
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
