"""The pool of the in-process collector: one worker, which needs no supervision."""

from __future__ import annotations

import contextlib
import os
import socket
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from distcollect.loop.errors import EnvRaised
from distcollect.process.devices import using_device
from distcollect.supervise.pool import WorkerPool
from distcollect.transport.messages import Command, Event, NodeSpec
from distcollect.util.errors import WorkerError, headline
from distcollect.util.memory import Recycler
from distcollect.util.seeding import PrivateGenerators
from distcollect.worker.worker import Worker


class InProcessPool(WorkerPool):
    """Its worker runs in the caller's thread, and leaves the caller's random streams alone."""

    def __init__(self, *, emit: Callable[[Event], None], device: torch.device) -> None:
        self._emit, self._device = emit, device
        self._generators = PrivateGenerators(device)
        self._worker: Worker | None = None

    @contextlib.contextmanager
    def _user_code(self) -> Iterator[None]:
        try:
            with self._generators, using_device(self._device):
                yield
        except Exception as error:
            cause = error.__cause__ if isinstance(error, EnvRaised) and error.__cause__ else error
            raise WorkerError(
                f"worker {self._id} (in this process) failed: {headline(cause)}",
                stage="user code",
                node=0,
                worker=self._id,
                remote_traceback=traceback.format_exc(),
            ) from cause

    def add(self, specs: Sequence[NodeSpec]) -> None:
        [spec] = specs
        self._id = spec.workers[0].id
        with self._user_code():
            self._worker = Worker(spec, self._emit, Recycler(keep=1).take)

    def send(self, command: Command) -> None:
        if self._worker is not None:  # unless a signal handler has just shut the collector down
            with self._user_code():
                self._worker.send(command)

    def describe(self, busy: set[int]) -> str:
        return "the worker in this process"

    def report(self) -> list[dict[str, Any]]:
        state = "running" if self._worker else "stopped"
        unknown = dict.fromkeys(("job_id", "queue_reason", "seconds_left", "log"))
        return [{"host": socket.gethostname(), "pid": os.getpid(), "state": state, **unknown}]

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()
