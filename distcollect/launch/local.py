"""Nodes as processes on this machine."""

from __future__ import annotations

import itertools
import socket
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from distcollect.launch.base import Job, Launcher, State, Status
from distcollect.process import forkserver
from distcollect.process.surroundings import Surroundings


class LocalLauncher(Launcher):
    """Forks each node from the fork server."""

    is_local = True
    is_sealed = False
    listen_on = "127.0.0.1"
    poll_interval = 0.2

    def __init__(self, run_dir: Path | None) -> None:
        """Without `run_dir`, the nodes' output goes where this process's does."""
        self._run_dir = run_dir
        self._surroundings = Surroundings.capture()
        self._lease = forkserver.Lease()  # so that a replacement does not wait for imports
        self._numbers = itertools.count()
        self._processes: dict[str, forkserver.Process] = {}
        #: How many more seconds a process gets to end by itself, before it is killed.
        self.patience = 0.0
        #: Gives each node, by its number, its end of the door between a policy server and its workers.
        self.door_of: Callable[[int], socket.socket] | None = None

    def addresses(self) -> list[str]:
        return [self.listen_on]

    def start(
        self, credentials: Any, nodes: Sequence[int], incarnation: int, *, avoid: Collection[str] = ()
    ) -> list[Job]:
        jobs = []
        for node in nodes:
            log = self._run_dir / f"node-{node}.log" if self._run_dir else None
            job = Job(id=f"local-{next(self._numbers)}", log=log)
            self._processes[job.id] = forkserver.Process(
                "distcollect.node.program:" + ("run" if self.door_of is None else "run_with_door"),
                credentials,
                node,
                incarnation,
                log=job.log,
                fd=None if self.door_of is None else self.door_of(node).fileno(),
                surroundings=self._surroundings,
            )
            jobs.append(job)
        return jobs

    def poll(self, jobs: Sequence[Job]) -> dict[str, Status]:
        endings = {job.id: self._processes[job.id].wait() for job in jobs}
        return {id: Status(State.ENDED, ending) if ending else Status(State.RUNNING) for id, ending in endings.items()}

    def stop(self, job: Job) -> None:
        process = self._processes.pop(job.id)
        process.wait(0.2 + self.patience)
        process.kill()

    def close(self) -> None:
        forkserver.stop_all(list(self._processes.values()), grace=0.5 + self.patience)
        self._processes.clear()
        self._lease.close()

    def neighbours(self, nodes: int) -> int:
        return nodes
