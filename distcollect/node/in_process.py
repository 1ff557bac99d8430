"""The pool of the in-process collector: one worker, which needs no supervision."""

from __future__ import annotations

import contextlib
import os
import socket
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from distcollect.loop.errors import EnvRaised
from distcollect.node.endpoint import WorkerEndpoint
from distcollect.process.devices import using_device
from distcollect.transport.messages import Collect, Command, Event, HostLoss, NodeSpec
from distcollect.util.errors import WorkerError, headline
from distcollect.util.memory import Recycler
from distcollect.util.seeding import PrivateGenerators


class InProcessPool:
    """Its worker runs in the caller's thread, and leaves the caller's random streams alone."""

    def __init__(self, *, emit: Callable[[Event], None], device: torch.device) -> None:
        self._emit, self._device = emit, device
        self._generators = PrivateGenerators(device)
        self._worker: WorkerEndpoint | None = None

    @contextlib.contextmanager
    def _user_code(self) -> Iterator[None]:
        try:
            with self._generators, using_device(self._device):
                yield
        except Exception as error:
            cause = error.__cause__ if isinstance(error, EnvRaised) and error.__cause__ else error
            raise WorkerError(
                f"worker 0 (in this process) failed: {headline(cause)}",
                stage="user code",
                node=0,
                worker=0,
                remote_traceback=traceback.format_exc(),
            ) from cause

    def add(self, specs: Sequence[NodeSpec]) -> None:
        [spec] = specs
        with self._user_code():
            self._worker = WorkerEndpoint(spec, self._emit, Recycler(keep=1).take)

    def send(self, command: Command) -> None:
        if self._worker is not None:  # unless a signal handler has just shut the collector down
            with self._user_code():
                self._worker.send(command)

    def send_credits(self, credits: Iterable[Collect]) -> None:
        for credit in credits:
            self.send(credit)

    def dismiss(self, worker: int) -> None:
        """This worker never retires."""

    def confirm(self, workers: Iterable[int]) -> None:
        """This worker is never replaced, so nothing is counted."""

    def blame(self, loss: HostLoss) -> None:
        """This worker is never lost."""

    def describe(self, busy: set[int]) -> str:
        return "the worker in this process"

    def bytes_received(self) -> int:
        return 0

    def report(self) -> list[dict[str, Any]]:
        state = "running" if self._worker else "stopped"
        unknown = dict.fromkeys(("job_id", "queue_reason", "seconds_left", "log"))
        return [{"host": socket.gethostname(), "pid": os.getpid(), "state": state, **unknown}]

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()
