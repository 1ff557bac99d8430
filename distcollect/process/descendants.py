"""What a process has started: keeps its connections from them, and ends them, even as daemons or in other sessions.

The process takes a mark that all its descendants inherit, and nothing else does: a number of its own as its soft limit
on file locks, which Linux has not enforced since 2.4. An environment variable would be lost to `env={}`, and passed on
by sbatch. A subreaper could not tell whose daemon it has adopted.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import weakref
from pathlib import Path
from typing import Any

_private: weakref.WeakSet[Any] = weakref.WeakSet()
_RLIMIT_LOCKS = 10  # the resource module has no name for it
_PID_BITS = 22


def mark_of(pid: int) -> int:
    """A number that no other process has, not even a later one with the same id."""
    # Field 22 is the start time. The second field is the program's name in brackets, and may hold anything.
    start_time = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
    return 1 << 62 | start_time << _PID_BITS | pid


def is_alive(pid: int, *, mark: int) -> bool:
    """Whether the process that had this id and mark still runs, or is stopped."""
    try:
        return mark_of(pid) == mark and Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


def take_mark() -> None:
    """Mark this process, and whatever it starts from now on."""
    with contextlib.suppress(ValueError, OSError):  # the site has set a hard limit
        resource.setrlimit(_RLIMIT_LOCKS, (mark_of(os.getpid()), resource.RLIM_INFINITY))


def spare(pid: int) -> None:
    """Take the mark from a child that is to outlive this process."""
    with contextlib.suppress(ValueError, OSError):  # as in `take_mark`
        resource.prlimit(pid, _RLIMIT_LOCKS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


def kill_marked(mark: int) -> None:
    """Kill every process that has this mark, but for the caller."""
    spared = {os.getpid()}
    while found := [pid for pid in _all_pids() if pid not in spared and _has_mark(pid, mark)]:
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        spared.update(found)  # and look again, since one may have forked meanwhile


def _all_pids() -> list[int]:
    with contextlib.suppress(OSError):  # no descriptor is left
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return []


def _has_mark(pid: int, mark: int) -> bool:
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0] == mark
    except OSError:  # it has ended, or is another user's
        return False


def keep_from_forks(file: Any) -> None:
    _private.add(file)


def _release_in_child() -> None:
    with open(os.devnull) as nothing:
        for file in list(_private):
            with contextlib.suppress(OSError, ValueError):  # closed already
                os.dup2(nothing.fileno(), file.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_release_in_child)
