"""Reads the statuses of a run's ranks, each of which has a folder of its own, and joins them."""

from __future__ import annotations

import contextlib
import os
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from distcollect.cli.status_reader import Reading, StatusReader, parse_figures
from distcollect.report.status import Recent

#: The run has the first of these states that one of its ranks has.
_STATES = ("failed", "silent", "alive", "stopped", "finished")
#: How the entries of `stats()` are joined, apart from its lists. Each rank counts the whole run's frames and episodes.
_LARGEST = ("frames", "episodes", "policy_lag", "wait_seconds")


class RunReader:
    """Follows the run that `run_dir` belongs to, on all its ranks."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._readers = {run_dir: StatusReader(run_dir)}

    def read(self) -> Reading:
        own = self._readers[self._run_dir].read()
        folders = [Path(os.path.normpath(self._run_dir.parent / name)) for name in own.status.rank_dirs or ()]
        if len(folders) < 2:
            return own
        folders[own.status.rank] = self._run_dir
        for folder in set(folders) - self._readers.keys():
            with contextlib.suppress(ValueError):  # its log_dir may be one that this host does not see
                self._readers[folder] = StatusReader(folder)
        return _joined([self._readers[folder].read() if folder in self._readers else None for folder in folders])


def _joined(ranks: list[Reading | None]) -> Reading:
    known = {rank: each for rank, each in enumerate(ranks) if each is not None}
    # Of several failures the first is the cause, and the others only repeat it.
    rank, leading = min(known.items(), key=lambda item: (_STATES.index(item[1].state), _is_echo(item[1])))
    statuses = {rank: each.status for rank, each in known.items()}
    stats = _joined_stats({rank: each.stats for rank, each in statuses.items()})
    events = [replace(each, text=f"rank {rank}: {each.text}") for rank, its in statuses.items() for each in its.events]
    status = replace(
        leading.status,
        failure=leading.status.failure and f"on rank {rank}, {leading.status.failure}",
        started_at=min(each.started_at for each in statuses.values()),
        has_started=all(each.has_started for each in statuses.values()),
        recent=_joined_pace(list(known.values())),
        stats=stats,
        events=sorted(events, key=lambda event: event.time),
    )
    return replace(leading, status=status, figures=parse_figures(stats), ranks=ranks)


def _is_echo(reading: Reading) -> bool:
    return (reading.status.failure or "").partition(": ")[2].startswith("rank ")


def _joined_stats(by_rank: dict[int, dict[str, Any]]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    for name, first in next(iter(by_rank.values())).items():
        values = [stats[name] for stats in by_rank.values()]
        if name in ("nodes", "servers"):
            joined[name] = [{"rank": rank, **row} for rank, stats in by_rank.items() for row in stats[name]]
        elif isinstance(first, list):
            joined[name] = [item for each in values for item in each]
        else:
            joined[name] = max(values) if name in _LARGEST else sum(values)
    return joined


def _joined_pace(readings: list[Reading]) -> Recent | None:
    if not (paces := [each.status.recent for each in readings if each.status.recent]):
        return None
    rates = [
        rate
        for each in readings
        for rate in (
            each.status.recent.node_frames_per_second if each.status.recent else [0.0] * len(each.figures.nodes)
        )
    ]
    return Recent(
        frames_per_second=sum(rates),
        wait_share=statistics.fmean(each.wait_share for each in paces),
        seconds_since_batch=min(each.seconds_since_batch for each in paces),
        node_frames_per_second=rates,
    )
