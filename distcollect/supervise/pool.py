"""What the learner needs from the workers, wherever they are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from distcollect.transport.messages import Collect, Command, HostLoss, NodeSpec


class WorkerPool:
    """A `Fleet`, or an `InProcessPool`. It is made with a function, `emit`, to which it gives the workers' events."""

    def add(self, specs: Sequence[NodeSpec]) -> None:
        """Start a node for each spec. Each of its workers emits `Joined` when it is ready."""

    def send(self, command: Command) -> None:
        """Pass a command to its worker, or new weights to all."""

    def send_credits(self, credits: Iterable[Collect]) -> None:
        """Pass each credit to its worker, in this order."""
        for credit in credits:
            self.send(credit)

    def dismiss(self, worker: int) -> None:
        """Let this worker's retiring node go, since it owes no fragment any more."""

    def confirm(self, workers: Iterable[int]) -> None:
        """Note that these workers' fragments are in a complete batch, which clears their count of restarts."""

    def blame(self, loss: HostLoss) -> None:
        """Count this loss against its host, since no group of episodes caused it."""

    def describe(self, busy: set[int]) -> str:
        """What a caller who waits for the `busy` workers, or for nodes to join, is waiting for."""
        raise NotImplementedError

    def bytes_received(self) -> int:
        return 0

    def report(self) -> list[dict[str, Any]]:
        """A row for each node, for `stats()`."""
        raise NotImplementedError

    def close(self) -> None:
        """End the workers."""
