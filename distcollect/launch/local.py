"""Nodes as processes on this machine."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distcollect import forkserver
from distcollect.launch.base import Launched, Launcher, State, Status


class LocalLauncher(Launcher):
    listen_on = "127.0.0.1"
    poll_interval = 0.2

    def __init__(self, run_dir: Path | None) -> None:
        """Without `run_dir`, the nodes' output goes where this process's does."""
        self._run_dir = run_dir
        self._lease = forkserver.Lease()  # so that a replacement does not wait for imports
        self._numbers = itertools.count()
        self._processes: dict[str, forkserver.Process] = {}

    def addresses(self) -> list[str]:
        return [self.listen_on]

    def start(self, invitation: Any, nodes: Sequence[int], incarnation: int) -> list[Launched]:
        jobs = []
        for node in nodes:
            job = Launched(f"local-{next(self._numbers)}", self._run_dir and self._run_dir / f"node-{node}.log")
            self._processes[job.id] = forkserver.Process(
                "distcollect.node:run", invitation, node, incarnation, log=job.log
            )
            jobs.append(job)
        return jobs

    def poll(self, jobs: Sequence[Launched]) -> dict[str, Status]:
        endings = {job.id: self._processes[job.id].wait() for job in jobs}
        return {id: Status(State.ENDED, ending) if ending else Status(State.RUNNING) for id, ending in endings.items()}

    def stop(self, job: Launched) -> str | None:
        process = self._processes.pop(job.id)
        ending = process.wait(0.2)
        process.kill()
        return ending

    def close(self) -> None:
        forkserver.stop_all(list(self._processes.values()))
        self._processes.clear()
        self._lease.close()

    def neighbours(self, nodes: int) -> int:
        return nodes
