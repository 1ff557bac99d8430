"""Joins the scheduler to a crew of workers: events come in from any thread, and batches go out to the user's."""

from __future__ import annotations

import collections
import contextlib
import logging
import math
import pickle
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from distcollect.arrays import Shape
from distcollect.collectors import checks
from distcollect.collectors.assembly import Draft
from distcollect.errors import WorkerError
from distcollect.memory import Recycler
from distcollect.scheduler import Scheduler
from distcollect.seeding import spawn_seeds
from distcollect.transport.messages import (
    Call,
    Credit,
    Event,
    Failed,
    Fragment,
    Job,
    Joined,
    Lost,
    Order,
    Reply,
    Weights,
)
from distcollect.waiting import next_notice

log = logging.getLogger("distcollect")
T = TypeVar("T")


class Crew(Protocol):
    """The workers, wherever they are."""

    def add(self, jobs: list[Job]) -> None: ...
    def send(self, order: Order) -> None: ...
    def describe(self, busy: set[int]) -> str: ...
    def bytes_received(self) -> int: ...
    def report(self) -> list[dict[str, Any]]: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Topology:
    """How workers share batches."""

    workers: int  # on each node
    sync: bool  # every node is in each batch
    joint: bool  # every worker of a node is in each of its batches
    #: The dimensions in front of a worker's own.
    leading: Shape

    @property
    def slots(self) -> int:
        return math.prod(self.leading)

    def teams(self, nodes: range) -> list[list[list[int]]]:
        members = [list(range(node * self.workers, (node + 1) * self.workers)) for node in nodes]
        if self.sync:
            return [[[worker] for some in members for worker in some] if self.joint else members]
        if self.joint:
            return [[[worker] for worker in some] for some in members]
        return [[[worker]] for some in members for worker in some]


class Engine:
    def __init__(self, topology: Topology, job: Job, max_lag: int | None, pinned: bool) -> None:
        """`job` is what all nodes' jobs share."""
        self._topology, self._job = topology, job
        self.scheduler = Scheduler(window=(max_lag or 0) + 1 if topology.sync else 2, max_lag=max_lag)
        self._memory = Recycler(keep=16, pinned=pinned)
        self._changed = threading.Condition()
        self._drafts: dict[int, Draft] = {}
        self._sizes: dict[int, Shape] = {}
        self._lives: collections.Counter[int] = collections.Counter()
        self._unseeded: set[int] = set()
        self._calls = 0
        self._awaited: set[int] = set()
        self._replies: dict[int, Reply] = {}
        self._error: Exception | None = None
        self.closed = False
        self.resources = contextlib.ExitStack()
        self.crew: Crew
        self.nodes = 0
        self.restarts: collections.Counter[int] = collections.Counter()  # by node
        #: The run's entropy and how often it has been resumed, from which every worker's seeds come.
        self.entropy, self.generation = job.build_seed[0], 0

    def add(self, jobs: list[Job]) -> None:
        self.crew.add(jobs)
        with self._changed:
            for slots in self._topology.teams(range(self.nodes, self.nodes + len(jobs))):
                self.scheduler.add_team(slots)
            self.nodes += len(jobs)

    def on_event(self, event: Event) -> None:
        try:
            if isinstance(event, Fragment):
                self._receive(event)
                return
            with self._changed:
                self._changed.notify_all()
                if isinstance(event, Failed):
                    raise event.error(event.text)
                if isinstance(event, Joined):
                    self._join(event)
                elif isinstance(event, Lost):
                    self._lose(event)
                elif event.number == self._calls:
                    self._replies[event.worker] = event
                    self._awaited.discard(event.worker)
        except Exception as error:
            with self._changed:
                self._error = self._error or error
                self._changed.notify_all()

    def _receive(self, fragment: Fragment) -> None:
        with self._changed:
            if (grant := self.scheduler.grant(fragment.serial)) is None or self.closed:
                return
            if (draft := self._drafts.get(grant.order.number)) is None:
                draft = self._drafts[grant.order.number] = Draft(self._topology.slots, self._memory)
        # Outside the lock. The grant stays valid: a worker's loss is reported by this same thread, or after it.
        draft.fill(grant.slot, fragment, self._job.frames)
        with self._changed:
            self.scheduler.arrive(grant)
            if not grant.order.missing:
                self._changed.notify_all()

    def _join(self, joined: Joined) -> None:
        worker, size, slots = joined.worker, joined.batch_size, self._topology.slots
        for other, its_size in self._sizes.items():
            mates = self._topology.sync or (self._topology.joint and self._node(other) == self._node(worker))
            if its_size != size and (mates or other == worker):
                raise ValueError(
                    f"envs that share a batch need the same batch size, but worker {other}'s has {list(its_size)} "
                    f"and worker {worker}'s has {list(size)}"
                )
        self._sizes[worker] = size
        checks.shares_evenly(self._job.frames * slots, slots * math.lcm(*map(math.prod, self._sizes.values())))
        if self._job.options.max_frames_per_traj is not None and not joined.partial_resets:
            raise ValueError(
                f"max_frames_per_traj needs envs that can be reset one by one, and worker {worker}'s vector env "
                "cannot: use -1, and give the envs a time limit of their own"
            )
        if self._lives[worker]:
            log.info("worker %d of node %d has been replaced", worker, self._node(worker))
        self._lives[worker] += 1
        self._unseeded.add(worker)
        self.scheduler.join(worker)
        self._send_credits()

    def _lose(self, lost: Lost) -> None:
        log.warning("%s; replacing it", lost.reason)
        self.restarts[self._node(lost.workers[0])] += 1
        for worker in lost.workers:
            self._awaited.discard(worker)
            for order in self.scheduler.leave(worker):
                self._drafts.pop(order.number, None)
        self._send_credits()

    def _node(self, worker: int) -> int:
        return worker // self._topology.workers

    def _send_credits(self) -> None:
        for grant in self.scheduler.assign():
            seeds = None
            if grant.worker in self._unseeded:
                self._unseeded.remove(grant.worker)
                key = (1, self.generation, grant.worker, self._lives[grant.worker])
                seeds = spawn_seeds(np.random.SeedSequence(self.entropy, spawn_key=key), 2)
            self.crew.send(Credit(grant.worker, grant.serial, grant.order.random, seeds))

    def _wait(self, what: str, ready: Callable[[], T | None]) -> T:
        """With the lock held, wait until `ready` gives something."""
        began = time.monotonic()
        notice = next_notice(0)
        while True:
            self.check()
            if result := ready():
                return result
            if (waited := time.monotonic() - began) >= notice:
                log.warning("waited %.0f s for %s: %s", waited, what, self.crew.describe(self.scheduler.busy()))
                notice += next_notice(notice)
            self._changed.wait(notice - waited)

    def check(self) -> None:
        if self._error is not None:
            raise self._error
        if self.closed:
            raise RuntimeError("the collector has been shut down")

    def wait_for_nodes(self, count: int) -> None:
        def enough() -> bool:
            joined = collections.Counter(map(self._node, self.scheduler.live))
            return sum(workers == self._topology.workers for workers in joined.values()) >= count

        with self._changed:
            self._wait(f"{count} of {self.nodes} nodes to join", enough)

    def collect(self, version: int, weights: Weights | None) -> tuple[Draft, Shape]:
        """The next batch, with the dimensions in front of its time."""
        with self._changed:
            self.check()
            if weights is not None:
                self.crew.send(weights)
            self.scheduler.request(version)
            self._send_credits()
            draft = self._drafts.pop(self._wait("a batch", self.scheduler.deliver).number)
            return draft, self._topology.leading + self._sizes[draft.sources[0].worker]

    def call(self, pickled: bytes) -> list[Reply]:
        with self._changed:
            self.check()
            self._calls += 1
            self._awaited, self._replies = set(self.scheduler.live), {}
            for worker in sorted(self._awaited):
                self.crew.send(Call(worker, self._calls, pickled))
            self._wait("call_env", lambda: not self._awaited)
            return [reply for _, reply in sorted(self._replies.items())]

    def close(self) -> None:
        with self._changed:
            if self.closed:
                return
            self.closed = True
            self._changed.notify_all()
        self.resources.close()
        self._drafts.clear()
        self._memory = Recycler()


def results(name: str, replies: list[Reply]) -> list[Any]:
    for reply in replies:
        if reply.error is not None:
            raise WorkerError(f"call_env({name!r}) raised in worker {reply.worker}:\n{reply.error}")
    return [result for reply in replies for result in pickle.loads(reply.pickled)]
