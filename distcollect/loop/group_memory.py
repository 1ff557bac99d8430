"""Ends a group that never ends with an error, before the system kills its worker for its memory."""

from __future__ import annotations

import functools
import sys

from distcollect.data.arrays import Arrays
from distcollect.process import job_memory

#: Below this many bytes the job's limits are not looked up, which would take as long as a short group does.
_SURELY_FITS = 16 << 20


class GroupMemory:
    """Counts the steps that a group keeps against half of the job's memory, as joining them takes a further copy.

    Episodes with no limit may all go on at once, so the job's workers divide that half. With `max_frames_per_traj` the
    user has said how long they may get, and only a group that could never be finished is refused.
    """

    def __init__(self, *, max_frames_per_traj: int | None) -> None:
        self._max_frames_per_traj = max_frames_per_traj
        self._bytes = 0

    def add(self, *parts: Arrays, steps: int) -> None:
        """Count newly kept arrays. `steps` is the length of the episodes that are still running."""
        for values in (values for part in parts for values in part.values()):
            self._bytes += values.nbytes + (sum(map(sys.getsizeof, values.flat)) if values.dtype.hasobject else 0)
        if self._bytes > _SURELY_FITS and self._bytes > self._job_bytes / 2 / self._sharers:
            divided = f", divided among its {self._sharers} workers" if self._sharers > 1 else ""
            remedy = "set" if self._max_frames_per_traj is None else "lower"
            raise MemoryError(
                f"an episode has not ended after {steps:,} steps, and its group takes {self._bytes / 2**20:,.0f} MiB. "
                f"That is more than half of the job's {self._job_bytes / 2**20:,.0f} MiB{divided}: "
                f"{remedy} max_frames_per_traj, or ask for more memory"
            )

    @functools.cached_property
    def _job_bytes(self) -> int:
        return job_memory.job_bytes()

    @functools.cached_property
    def _sharers(self) -> int:
        return job_memory.sharers() if self._max_frames_per_traj is None else 1
