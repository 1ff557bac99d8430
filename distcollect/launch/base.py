"""What every launcher offers."""

from __future__ import annotations

import enum
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distcollect.errors import LaunchError


class State(enum.Enum):
    PENDING = enum.auto()
    RUNNING = enum.auto()
    ENDED = enum.auto()
    EVICTED = enum.auto()  # it ended, or is held, through no fault of its own
    IMPOSSIBLE = enum.auto()  # it would pend for ever


@dataclass(frozen=True)
class Status:
    state: State
    reason: str = ""


@dataclass(frozen=True)
class Launched:
    id: str
    log: Path | None

    def log_note(self, lines: int = 0) -> str:
        """Where the log is, with its last lines."""
        if self.log is None:
            return ""
        if not lines:
            return f"\nLog: {self.log}"
        if not self.log.exists():
            return f"\nThere is no log at {self.log}: is that folder shared with the nodes?"
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - 8192))
            tail = file.read().decode(errors="replace").splitlines()[-lines:]
        return "\n    ".join([f"\nLog: {self.log}", *tail])


class Launcher:
    #: The address that the supervisor listens on.
    listen_on = "0.0.0.0"
    #: Seconds between looks at jobs that have not connected.
    poll_interval = 1.0

    def addresses(self) -> list[str]:
        """Where nodes may find the supervisor, best first."""
        raise NotImplementedError

    def start(self, invitation: Any, nodes: Sequence[int], incarnation: int) -> list[Launched]:
        """Start a job for each of these consecutive nodes. Remote ones read `invitation` from the run's folder."""
        raise NotImplementedError

    def poll(self, jobs: Sequence[Launched]) -> dict[str, Status]:
        """The jobs' states by id, as far as they can be learned now."""
        raise NotImplementedError

    def stop(self, job: Launched) -> str | None:
        """End a job. Returns how it had ended by itself, if that is known."""
        raise NotImplementedError

    def close(self) -> None:
        """End every job. Those that had connected have been told to exit."""
        raise NotImplementedError

    def neighbours(self, nodes: int) -> int:
        """How many of `nodes` nodes share one set of CPUs."""
        return 1


def make_run_dir(log_dir: str | os.PathLike[str]) -> Path:
    """A new folder that only its owner can read."""
    parent = Path(log_dir).expanduser().absolute()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
    except OSError as error:
        raise LaunchError(
            f"cannot write in log_dir={str(parent)!r} ({error.strerror}): choose a writable, shared folder"
        ) from None
