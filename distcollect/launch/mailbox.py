"""Nodes submitted by a process on the login host, at the request of a job that cannot submit jobs itself.

The two talk through files in a private folder, as a firewall may lie between them.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import time
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distcollect.launch import slurm
from distcollect.launch.base import Job, Launcher, Status
from distcollect.launch.submitit import SubmititLauncher
from distcollect.process.surroundings import Surroundings
from distcollect.util import private_folder
from distcollect.util.errors import LaunchError

_PATIENCE = 300  # seconds; sbatch may take two minutes, and a shared file system one more to show a new file
_REQUEST, _REPLY = ".request", ".reply"


@dataclass(frozen=True, kw_only=True)
class _Request:
    """A call of the launcher that the login host keeps for the collector with this folder."""

    run_dir: Path
    method: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class _Reply:
    """What that call returned or raised."""

    result: Any = None
    error: Exception | None = None


class MailboxLauncher(Launcher):
    """The job's side. What the job has changed in its surroundings `at_start` is changed for the nodes too."""

    has_time_limits = True

    def __init__(self, mailbox: Path, run_dir: Path, settings: Mapping[str, Any], *, at_start: Surroundings) -> None:
        self._mailbox, self._run_dir = mailbox, run_dir
        self._is_closed = False
        self._to_stop: list[Job] = []
        self._call("open", settings=settings, before=at_start, after=Surroundings.capture())

    def _call(self, method: str, **arguments: Any) -> Any:
        request_path = self._mailbox / f"{uuid.uuid4().hex}{_REQUEST}"
        request = _Request(run_dir=self._run_dir, method=method, arguments=arguments)
        private_folder.write(request_path, pickle.dumps(request))
        reply_path, began = request_path.with_suffix(_REPLY), time.monotonic()
        while reply_path.name not in private_folder.names(self._mailbox):
            if (waited := time.monotonic() - began) > _PATIENCE:
                private_folder.remove(request_path)  # or it might yet start a job that nobody waits for
                raise LaunchError(
                    f"the delayed launcher on the login host has not answered for {_PATIENCE} s", stage="job"
                )
            time.sleep(min(2, 0.1 + waited / 4))
        reply = pickle.loads(private_folder.read(reply_path))
        private_folder.remove(reply_path)
        if reply.error is not None:
            raise reply.error
        return reply.result

    def addresses(self) -> list[str]:
        host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        return list(dict.fromkeys([self._call("node_address", node=host) or host, host]))

    def start(
        self, credentials: Any, nodes: Sequence[int], incarnation: int, *, avoid: Collection[str] = ()
    ) -> list[Job]:
        return self._call("start", credentials=None, nodes=list(nodes), incarnation=incarnation, avoid=list(avoid))

    def poll(self, jobs: Sequence[Job]) -> dict[str, Status]:
        try:
            self._stop_jobs()
            return self._call("poll", jobs=list(jobs))
        except OSError:  # the folder is full, which must not end a run whose nodes are fine
            return {}

    def stop(self, job: Job) -> None:
        self._to_stop.append(job)
        with contextlib.suppress(OSError):  # `poll` tries again
            self._stop_jobs()

    def _stop_jobs(self) -> None:
        while self._to_stop:
            self._call("stop", job=self._to_stop[0])
            del self._to_stop[0]

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            with contextlib.suppress(OSError):  # the login host cancels them when this job ends
                self._call("close")


class MailboxServer:
    """The login host's side.

    Args:
        mailbox: The folder that both sides see.
        cluster: The cluster of the job that it serves.
    """

    def __init__(self, mailbox: Path, *, cluster: str | None = None) -> None:
        self._mailbox, self._cluster = mailbox, cluster
        self._launchers: dict[Path, SubmititLauncher] = {}
        self._unsent: dict[Path, bytes] = {}

    def answer(self, names: Iterable[str]) -> bool:
        """Answer the requests among these files of the mailbox. Returns whether there were any."""
        paths = [self._mailbox / name for name in names if name.endswith(_REQUEST)]
        for path in paths:
            try:
                request = pickle.loads(private_folder.read(path))
                private_folder.remove(path)
            except FileNotFoundError:  # the job has given up on it
                continue
            try:
                reply = _Reply(result=self._perform(request))
            except (LaunchError, OSError, ValueError) as error:
                reply = _Reply(error=error)
            self._unsent[path.with_suffix(_REPLY)] = pickle.dumps(reply)
        for path, pickled in list(self._unsent.items()):
            with contextlib.suppress(OSError):  # the folder is full, and the job waits
                private_folder.write(path, pickled)
                del self._unsent[path]
        return bool(paths)

    def _perform(self, request: _Request) -> Any:
        if request.method == "open":
            return self._open(request.run_dir, **request.arguments)
        if request.method == "node_address":
            return slurm.node_address(cluster=self._cluster, **request.arguments)
        return getattr(self._launchers[request.run_dir], request.method)(**request.arguments)

    def _open(self, run_dir: Path, *, settings: Mapping[str, Any], before: Surroundings, after: Surroundings) -> None:
        surroundings = Surroundings.capture().with_changes(before=before, after=after)
        self._launchers[run_dir] = SubmititLauncher(run_dir, settings, surroundings)

    def close(self) -> None:
        """Cancel every node that was asked for."""
        for launcher in self._launchers.values():
            launcher.close()
