"""Adds to a failure what the run's folder shows about it."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from distcollect.supervise.vocabulary import GiveUp, LaunchId
from distcollect.transport.messages import Failed
from distcollect.util import private_folder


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
