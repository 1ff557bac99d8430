"""The running statistics of an env's normalising wrappers, as plain data."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

#: What one wrapper has learnt, such as its "mean", "var" and "count".
Moments = dict[str, np.ndarray]
#: By kind, such as "obs_rms": the moments of each wrapper of that kind, in the order of the envs.
RunningStatistics = dict[str, list[Moments]]

#: The name of the `Call` whose argument is pickled statistics for a worker's env. No method can have it.
LOAD_STATISTICS = "<running statistics>"


def joined(parts: Sequence[RunningStatistics]) -> RunningStatistics:
    """The statistics of several envs as those of one."""
    whole: RunningStatistics = {}
    for part in parts:
        for kind, moments in part.items():
            whole.setdefault(kind, []).extend(moments)
    return whole


def shared_out(saved: RunningStatistics, *, like: Sequence[RunningStatistics]) -> list[RunningStatistics]:
    """The reverse of `joined`, for envs that now have the statistics `like`.

    If there are more wrappers than were saved, they take the saved moments in turn.
    """
    supply = {kind: itertools.cycle(moments) for kind, moments in saved.items()}
    return [
        {kind: [_fitting(kind, next(supply[kind]), each) for each in part[kind]] for kind in part if kind in supply}
        for part in like
    ]


def _fitting(kind: str, saved: Moments, present: Moments) -> Moments:
    for name in sorted(saved.keys() & present.keys()):
        old, new = saved[name].shape, present[name].shape
        if old != new and new:  # one that starts as a number takes the shape of the first values
            raise ValueError(
                f"the saved {kind}.{name} has shape {list(old)}, but that of the env's wrapper has shape {list(new)}"
            )
    return {name: value.copy() for name, value in saved.items()}


def are_equal(first: RunningStatistics, second: RunningStatistics) -> bool:
    def as_bytes(statistics: RunningStatistics) -> list[bytes]:
        return [value.tobytes() for moments in statistics.values() for each in moments for value in each.values()]

    return as_bytes(first) == as_bytes(second)
