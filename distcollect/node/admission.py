"""Decides when the workers of one server start on their credits, and with which version. No I/O, clock or lock.

Versions share their equal tensors, and those in use may together take twice the policy's size. A credit that needs more
waits here, where it holds up no heartbeat and no time limit runs.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass

from distcollect.transport.messages import Call, CloseFiles, Collect, SharedWeights


@dataclass(frozen=True, kw_only=True)
class _Waiting:
    command: Collect | Call | CloseFiles
    #: The version that was the newest when it came.
    version: int
    #: That version, unless a newer one will do. It then need not be kept.
    weights: SharedWeights | None


class Admission:
    """A worker gets one credit at a time, and its commands stay in their order.

    Args:
        newer_will_do: Whether a credit may be collected with a newer version than it was sent with. It then joins one
            that is in use, if it can: a call has one version, so each further one makes the calls smaller.
    """

    def __init__(self, *, newer_will_do: bool) -> None:
        self._newer_will_do = newer_will_do
        #: The size of a policy that has more tensors than its versions supply.
        self.built_bytes = 0
        self._queues: dict[int, collections.deque[_Waiting]] = {}  # by live worker
        self._running: dict[int, SharedWeights] = {}  # by worker
        self._last_version: dict[int, int] = {}  # by worker

    def join(self, worker: int) -> None:
        self._queues[worker] = collections.deque()

    def lose(self, worker: int) -> None:
        self._queues.pop(worker, None)
        self.finish(worker)

    def add(self, command: Collect | Call | CloseFiles, newest: SharedWeights | None) -> None:
        """A command for a lost worker is dropped."""
        if (queue := self._queues.get(command.worker)) is not None:
            needs_it = isinstance(command, Collect) and not self._newer_will_do
            version = 0 if newest is None else newest.version
            queue.append(_Waiting(command=command, version=version, weights=newest if needs_it else None))

    def finish(self, worker: int) -> None:
        """The worker has answered its credit."""
        self._running.pop(worker, None)

    def release(self, newest: SharedWeights | None) -> Iterator[SharedWeights | Collect | Call | CloseFiles]:
        """The commands to pass on now, each credit after its version."""
        queues = [queue for worker, queue in self._queues.items() if queue and worker not in self._running]
        too_large: set[int] = set()
        for queue in sorted(queues, key=lambda queue: queue[0].version):
            while queue and not isinstance(call := queue[0].command, Collect):
                queue.popleft()
                yield call
            if not queue or (weights := self._choose(queue[0], newest, too_large)) is None:
                continue
            credit = queue.popleft().command
            self._running[credit.worker], self._last_version[credit.worker] = weights, weights.version
            yield from (weights, credit)

    def _choose(self, waiting: _Waiting, newest: SharedWeights | None, too_large: set[int]) -> SharedWeights | None:
        in_use = {each.version: each for each in self._running.values()}
        least = max(waiting.version, self._last_version.get(waiting.command.worker, 0))
        if waiting.weights is None and max(in_use, default=-1) >= least:
            return in_use[max(in_use)]
        weights = waiting.weights or newest
        assert weights is not None
        if weights.version not in in_use and (
            weights.version in too_large or not self._fit([*in_use.values(), weights])
        ):
            too_large.add(weights.version)
            return None
        return weights

    def _fit(self, versions: list[SharedWeights]) -> bool:
        sizes = [{each.stamp: each.size for each in version.tensors.values()} for version in versions]
        largest = max(sum(each.values()) for each in sizes)
        return sum(collections.ChainMap(*sizes).values()) - largest <= max(largest, self.built_bytes)
