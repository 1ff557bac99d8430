"""What every launcher offers."""

from __future__ import annotations

import enum
import os
import re
import tempfile
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distcollect.process.forkserver import python_command
from distcollect.util import private_folder
from distcollect.util.errors import LaunchError

_TAIL_BYTES = 8192


class State(enum.Enum):
    """What a job is doing, as far as it matters to a run."""

    PENDING = enum.auto()
    RUNNING = enum.auto()
    ENDED = enum.auto()
    EVICTED = enum.auto()  # it ended, or is held, through no fault of its own
    IMPOSSIBLE = enum.auto()  # it would pend for ever


@dataclass(frozen=True)
class Status:
    """What is known about a job."""

    state: State
    #: Why it waits, or how it ended. Empty if there is nothing worth telling the user.
    reason: str = ""
    #: Where it runs or ran.
    host: str | None = None
    #: Until its time limit, if it runs and has one.
    seconds_left: float | None = None


@dataclass(frozen=True)
class Job:
    """A node's SLURM job, step or local process."""

    id: str
    log: Path | None
    #: The cluster that knows it by that id, if that is not the local one.
    cluster: str | None = None

    def log_tail(self, lines: int) -> str | None:
        """The last lines of its log, or None if there is no log to read."""
        if self.log is None:
            return None
        try:
            with private_folder.open_file(self.log, "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                text = file.read().decode(errors="replace")
        except OSError:
            return None
        return "\n".join(text.splitlines()[-lines:]) if lines else ""


class TooManyJobs(LaunchError):
    """The site limits how many jobs may be in its queue at once, and these would pass that limit."""


class Launcher:
    """Starts nodes as jobs, and reports on them. One thread at a time calls it, and `close` may be called twice."""

    #: Whether the nodes run on this machine.
    is_local = False
    #: Whether the nodes' traffic may leave this machine, and so is encrypted.
    is_sealed = True
    #: Whether each job has a time limit of its own, so that a new job would outlive an old one.
    has_time_limits = False
    #: The address that the supervisor listens on.
    listen_on = "0.0.0.0"
    #: Seconds between looks at jobs that have not connected.
    poll_interval = 1.0

    def share_hosts(self, *, rank: int, learner_hosts: Sequence[str | None]) -> None:
        """Note that each of these learners starts nodes, and that this is the one of that `rank`."""

    def addresses(self) -> list[str]:
        """Where nodes may find the supervisor, best first."""
        raise NotImplementedError

    def start(
        self, credentials: Any, nodes: Sequence[int], incarnation: int, *, avoid: Collection[str] = ()
    ) -> list[Job]:
        """Start a job for each node, or else none: a refusal is a `LaunchError`.

        Args:
            credentials: What a node needs to join. Remote ones read it from the run's folder.
            nodes: Their numbers, which are consecutive.
            incarnation: How often each of them has been launched before.
            avoid: SLURM's names of hosts to stay off, oldest first. If no usable host would be left, the oldest
                are used after all.
        """
        raise NotImplementedError

    def poll(self, jobs: Sequence[Job]) -> dict[str, Status]:
        """The jobs' states by id, as far as they can be learned now."""
        raise NotImplementedError

    def stop(self, job: Job) -> None:
        """End a job."""
        raise NotImplementedError

    def close(self) -> None:
        """End every job. Those that had connected have been told to exit."""
        raise NotImplementedError

    def neighbours(self, nodes: int) -> int:
        """How many of `nodes` nodes share one set of CPUs."""
        return 1


def node_command(run_dir: Path, node: int, incarnation: int) -> list[str]:
    """The program that a node's job runs. In a SLURM job array, each task adds its index to `node`."""
    return python_command("distcollect.node.program:main", str(run_dir), str(node), str(incarnation))


def make_run_dir(log_dir: str | os.PathLike[str], *, name: str | None = None) -> Path:
    """A new folder that only its owner can read. It is called after `name` and the time, with a unique suffix."""
    label = re.sub(r"[^\w.=+-]+", "_", name[:50]).lstrip(".-") + "-" if name else ""
    parent = Path(log_dir).expanduser().absolute()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        run_dir = Path(tempfile.mkdtemp(prefix=label + time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
        private_folder.mark(run_dir)
    except OSError as error:
        raise LaunchError(
            f"cannot write in log_dir={str(parent)!r} ({error.strerror or error}): choose a writable, shared folder",
            stage="log folder",
        ) from None
    return run_dir
