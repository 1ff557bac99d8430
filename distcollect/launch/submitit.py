"""Nodes as SLURM jobs of their own."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from distcollect.launch import slurm, squeue
from distcollect.launch.base import Job, Launcher, Status, node_command
from distcollect.launch.submitter import Submitter, cancel
from distcollect.process.surroundings import Surroundings


class SubmititLauncher(Launcher):
    """Submits the nodes in as few job arrays as the site allows, and a single node as a plain job."""

    has_time_limits = True

    def __init__(self, run_dir: Path, settings: Mapping[str, Any], surroundings: Surroundings | None = None) -> None:
        self._run_dir = run_dir
        self._submitter = Submitter(run_dir, settings, surroundings)

    @functools.cached_property
    def _largest_array(self) -> int:
        return max(1, slurm.largest_array(slurm.config(self._submitter.cluster)))

    def addresses(self) -> list[str]:
        return slurm.own_addresses(self._submitter.cluster)

    def start(
        self, credentials: Any, nodes: Sequence[int], incarnation: int, *, avoid: Collection[str] = ()
    ) -> list[Job]:
        size = self._largest_array if len(nodes) > 1 else 1
        jobs: list[Job] = []
        try:
            for first in range(0, len(nodes), size):
                command = node_command(self._run_dir, nodes[first], incarnation)
                jobs += self._submitter.submit(command, count=min(size, len(nodes) - first), avoid=avoid)
        except BaseException:
            cancel(jobs)
            raise
        return jobs

    def poll(self, jobs: Sequence[Job]) -> dict[str, Status]:
        return squeue.statuses(jobs)

    def stop(self, job: Job) -> None:
        cancel([job])  # this also ends a copy that SLURM has requeued

    def close(self) -> None:
        self._submitter.close()
