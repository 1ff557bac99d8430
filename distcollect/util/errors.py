"""The exceptions that distcollect adds to Python's own, and how errors and other processes' text are shown."""

from __future__ import annotations

import re
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal, TypeVar

#: The step at which a node failed: getting its job to run, seeing the run's folder, reaching the learner,
#: agreeing on versions, moving data, or running the user's code.
Stage = Literal["job", "log folder", "control plane", "versions", "data plane", "user code"]
Error = TypeVar("Error", bound=BaseException)
_FINAL = "_distcollect_is_final"


@dataclass(eq=False, repr=False)
class CollectorError(RuntimeError):
    """The fields that both public errors have. `str(error)` puts them together for a reader."""

    message: str = ""
    _: KW_ONLY
    stage: Stage | None = None
    node: int | None = None
    worker: int | None = None
    log: Path | None = None
    log_tail: str = ""
    remote_traceback: str | None = None

    def __post_init__(self) -> None:
        self.args = (self.message,)

    def __str__(self) -> str:
        lines = [self.message]
        if self.remote_traceback:
            lines.append(self.remote_traceback.rstrip())
        if self.log is not None:
            lines.append(f"Log: {self.log}")
        lines += [f"    {line}" for line in self.log_tail.splitlines()]
        return "\n".join(lines)


class WorkerError(CollectorError):
    """User code raised in a worker, or a node was lost more often than `max_restarts` allows.

    Args:
        message: What happened, without the traceback or the log.
        stage: The step that failed, such as "user code" or "data plane".
        node: The number of the node, if one is to blame.
        worker: The number of the worker, as in `("collector", "worker_id")`, if one is to blame.
        log: The path of the node's log, if it has one.
        log_tail: The last lines of that log.
        remote_traceback: The traceback in the worker, if user code raised.

    Example:
        >>> from distcollect import MultiSyncDataCollector, WorkerError
        >>> try:
        ...     next(MultiSyncDataCollector([lambda: 1 / 0], frames_per_batch=8))
        ... except WorkerError as error:
        ...     print(error.worker, error.remote_traceback.splitlines()[-1])
        0 ZeroDivisionError: division by zero
    """


class LaunchError(CollectorError):
    """A node could not be started, or never reached the learner.

    Args:
        message: What happened, without the log.
        stage: The step that failed, such as "job", "log folder" or "control plane".
        node: The number of the node, if one is to blame.
        worker: The number of the worker, if one is to blame.
        log: The path of the job's log, if it has one.
        log_tail: The last lines of that log.
        remote_traceback: The traceback in the job, if it raised.

    Example:
        >>> from distcollect import DistributedDataCollector, GymEnv, LaunchError
        >>> try:
        ...     DistributedDataCollector([lambda: GymEnv("CartPole-v1")], frames_per_batch=8, log_dir="/proc/logs")
        ... except LaunchError as error:
        ...     print(error.stage)
        log folder
    """


def final(error: Error) -> Error:
    """Mark an error that is no fault of one task's, and so ends even a run that goes on without its failed tasks."""
    vars(error)[_FINAL] = True
    return error


def is_final(error: BaseException) -> bool:
    return _FINAL in vars(error)


def headline(error: BaseException) -> str:
    """An exception's type and the first line of its text, such as "OSError: the simulator is gone"."""
    first_line = str(error).strip().partition("\n")[0][:500]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def summary(error: BaseException) -> str:
    """An error in at most two lines: what happened, without a traceback, and where the log is."""
    if not isinstance(error, CollectorError):
        return " ".join(str(error).split()) or type(error).__name__
    what = " ".join(error.message.split())
    lines = (error.remote_traceback or error.log_tail).strip().splitlines()
    causes = [
        line for line in lines if not re.match(r"(\[\S+\] )?(srun|slurmstepd\S*|error):", line)
    ]  # not SLURM's echo
    for last_line in (causes or lines)[-1:]:
        what = what if " ".join(last_line.split()) in what else f"{what} {last_line.strip()}"
    return what if error.log is None else f"{what}\nLog: {error.log}"


def describe_failure(error: BaseException | None) -> str | None:
    """The type and summary of `error`, or None if it is no failure."""
    if error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
        return None
    return f"{type(error).__name__}: {summary(error)}" if str(error) else type(error).__name__


def printable(text: str) -> str:
    """`text` with control characters written out as escapes, so that it cannot drive a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text.expandtabs(4))
