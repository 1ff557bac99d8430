"""The limits that the system puts on this process's threads and open files."""

from __future__ import annotations

import os
import resource
import threading

from distcollect.util.errors import LaunchError


def start_thread(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError as error:
        raise LaunchError(
            f"cannot start a thread on {os.uname().nodename} ({error}): "
            "raise `ulimit -u`, or `ulimit -v` if that is set, or use fewer nodes",
            stage="control plane",
        ) from None


def reserve_descriptors(*, needed: int, wanted: int, purpose: str, otherwise: str = "") -> None:
    """Raise the soft limit on open files so that `wanted` more fit, or refuse if not even `needed` more can.

    gloo aborts the whole process when it cannot open a socket, so this is settled before any node connects.
    `otherwise` is what the user can do instead of raising the hard limit.
    """
    in_use = len(os.listdir("/proc/self/fd"))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if in_use + needed > hard:
        raise LaunchError(
            f"{purpose} need {in_use + needed} open files in this process on {os.uname().nodename}, "
            f"but its hard limit is {hard}: raise `ulimit -n`{otherwise and f', or {otherwise}'}",
            stage="control plane",
        )
    if in_use + wanted > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(in_use + wanted, hard), hard))
