"""Where the threads meet: events come in from any thread, and batches go out to the user's."""

from __future__ import annotations

import collections
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from distcollect.batches.assembly import Schemas
from distcollect.batches.base import Batches, Buffer
from distcollect.data.fragment import Fragment
from distcollect.learner.env_calls import EnvCall, EnvCalls
from distcollect.policy.supply import BuiltPolicies
from distcollect.report.journal import BusyWorkers, Journal
from distcollect.supervise.pool import WorkerPool
from distcollect.transport.messages import (
    Bundle,
    Busy,
    Event,
    Failed,
    FilesClosed,
    Joined,
    Lost,
    NodeSpec,
    Notice,
    Reply,
    Retiring,
    ServerReport,
    Stored,
    Weights,
)
from distcollect.util.errors import WorkerError
from distcollect.util.locks import released
from distcollect.util.memory import Recycler
from distcollect.util.waiting import next_notice

log = logging.getLogger("distcollect")
T = TypeVar("T")
MakePool = Callable[[Callable[[Event], None]], WorkerPool]


@dataclass(kw_only=True)
class _Wait:
    """A wait of the user's, which may span several calls that time out."""

    what: str
    began: float
    #: After how many seconds to say, next, what it is waiting for.
    notice_after: float


class Engine:
    """Owns the pool of workers, and fills the buffers of `batches` with their fragments.

    Args:
        make_pool: Makes the pool, given the function that takes its events.
        batches: Decides who collects what.
        policies: Checks what `policy_factory` built.
        calls: Keeps track of the calls of envs.
        journal: Gets the losses and notices.
        pin_memory: Whether batches go to a GPU, and so should lie in page-locked memory.
    """

    def __init__(
        self,
        *,
        make_pool: MakePool,
        batches: Batches[Any],
        policies: BuiltPolicies,
        calls: EnvCalls,
        journal: Journal,
        pin_memory: bool,
    ) -> None:
        self._batches, self._scheduler, self._topology = batches, batches.scheduler, batches.topology
        self._policies, self._calls, self._journal = policies, calls, journal
        self._memory = Recycler(keep=16, pinned=pin_memory)
        self._schemas = Schemas()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._buffers: dict[int, Buffer] = {}  # by pending batch
        #: The batch that is to be delivered next, once it is complete.
        self._full: int | None = None
        self._version_sent: int | None = None
        #: By lost worker: the serial of the first credit that was given after its loss.
        self._lost_at: dict[int, int] = {}
        self._busy = BusyWorkers(episodes_may_be_endless=batches.may_be_endless)
        self._wait: _Wait | None = None
        self._error: Exception | None = None
        self.is_closed = False
        self._restarts: collections.Counter[int] = collections.Counter()  # by node
        self._servers: dict[int, ServerReport] = {}  # by its first worker
        self._pool = batches.pool = make_pool(self._on_event)

    def add_nodes(self, specs: Sequence[NodeSpec]) -> None:
        self._pool.add(specs)
        with self._lock:
            self._batches.add_nodes(len(specs))

    # In the pool's threads.

    def _on_event(self, event: Event) -> None:
        try:
            if isinstance(event, Fragment | Bundle):
                self._receive(event.open() if isinstance(event, Bundle) else [event])
                return
            with self._lock:
                if not self.is_closed or isinstance(event, Notice):
                    self._changed.notify_all()
                    self._apply(event)
        except Exception as error:
            with self._lock:
                self._error = self._error or error
                self._changed.notify_all()

    def _apply(self, event: Event) -> None:
        match event:
            case Joined():
                self._batches.admit(event)
                self._policies.admit(event.built_policy, worker=event.worker)
                for call in self._calls.join(event.worker):
                    self._pool.send(call)
                self._batches.join(event.worker)
            case Stored() | FilesClosed():
                self._batches.hear(event)
            case Reply():
                self._calls.receive(event)
            case Notice():
                self._journal.record_notice(event)
            case Busy():
                self._busy.record(event)
            case ServerReport():
                self._policies.admit(event.built_policy, worker=event.workers[0])
                self._servers[event.workers[0]] = event
            case Retiring():
                self._batches.retire(event.workers)
            case Lost():
                self._journal.record_loss(event, tasks=self._batches.describe_work(event.workers))
                self._busy.lose(event.workers)
                self._restarts[self._topology.node_of(event.workers[0])] += 1
                self._calls.lose(event.workers)
                self._lost_at |= dict.fromkeys(event.workers, self._scheduler.next_serial)
                for batch in self._batches.lose(event):
                    self._buffers.pop(batch.number, None)
            case Failed():
                raise self._naming_tasks(event).exception()

    def _naming_tasks(self, failure: Failed) -> Failed:
        of_node = () if failure.node is None else self._topology.workers_of(failure.node)
        tasks = self._batches.describe_work(failure.served or (of_node if failure.worker is None else [failure.worker]))
        return replace(failure, message=f"{failure.message}\nIt was running {tasks}") if tasks else failure

    def _receive(self, fragments: list[Fragment]) -> None:
        for fragment in fragments:
            self._schemas.complete(fragment)
        credits = []
        by_buffer: dict[Buffer, dict[int, Fragment]] = {}  # and then by slot
        with self._lock:
            for fragment in () if self.is_closed else fragments:
                if (credit := self._scheduler.credit(fragment.serial)) is None:
                    continue
                by_buffer.setdefault(self._buffer_of(credit.batch.number), {})[credit.slot] = fragment
                credits.append(credit)
        # Outside the lock. The credits stay valid: a worker's loss is reported by this same thread, or after it.
        for buffer, by_slot in by_buffer.items():
            buffer.fill(by_slot)
            for notice in self._batches.inspect(buffer, by_slot):
                self._on_event(notice)
        with self._lock:
            for credit in () if self.is_closed else credits:
                self._batches.arrive(credit)
                if not credit.batch.missing:
                    self._changed.notify_all()

    # In any thread.

    def node_rows(self) -> list[dict[str, Any]]:
        return [row | {"restarts": self._restarts[node]} for node, row in enumerate(self._pool.report())]

    def servers(self) -> list[ServerReport]:
        return [report for _, report in sorted(self._servers.copy().items())]

    def bytes_received(self) -> int:
        return self._pool.bytes_received()

    # In the user's thread. A `deadline` is a time of `time.monotonic`.

    def raise_if_ended(self) -> None:
        if self._error is not None:
            raise self._error
        if self.is_closed:
            raise RuntimeError("the collector has been shut down")

    def describe_wait(self) -> str:
        """Which nodes the user is waiting for, and what they are doing."""
        with self._lock:
            busy = self._scheduler.busy() | self._calls.awaited
            return self._pool.describe(busy) + self._busy.describe(self._batches.describe_work)

    def _wait_for(self, what: str, ready: Callable[[], T | None], deadline: float) -> T | None:
        """With the lock held, wait until `ready` gives something. Returns None if the deadline comes first."""
        if self._wait is None or self._wait.what != what:
            self._wait = _Wait(what=what, began=time.monotonic(), notice_after=next_notice(0))
        wait = self._wait
        while True:
            self.raise_if_ended()
            if result := ready():
                self._wait = None
                return result
            now = time.monotonic()
            if (waited := now - wait.began) >= wait.notice_after:
                log.warning("waited %.0f s for %s: %s", waited, what, self.describe_wait())
                wait.notice_after = waited + next_notice(waited)
            if now >= deadline:
                return None
            # A signal handler may close the engine just before this, or in it, and its notification would be missed.
            self._changed.wait(min(wait.notice_after - waited, deadline - now, 1))

    def wait_for_nodes(self, count: int, *, deadline: float = math.inf) -> bool:
        """Whether `count` nodes were ready by the deadline."""
        with self._lock:
            what = f"{count} of {self._batches.nodes} nodes to join"
            return bool(self._wait_for(what, lambda: self._batches.ready_nodes() >= count, deadline))

    def request(
        self, weights: Weights, ready: Callable[[], T | None], *, what: str, deadline: float = math.inf
    ) -> T | None:
        """Have workers collect with these weights until `ready` gives `what`. After None, the request stays open."""
        with self._lock:
            self.raise_if_ended()
            if weights.version != self._version_sent:
                self._pool.send(replace(weights, tensors=self._policies.fit(weights.tensors)))
                self._version_sent = weights.version
            try:
                self._batches.request(weights.version)
            except WorkerError as error:  # from the worker in this process
                if tasks := self._batches.describe_work(self._topology.workers_of(0)):
                    error.message += f"\nIt was running {tasks}"
                raise
            return self._wait_for(what, ready, deadline)

    def wait_for_batch(self, weights: Weights, *, deadline: float) -> Buffer | None:
        """The next batch, as for `request`. It stays the next one until `take_batch`."""
        self._memory.pin_what_was_missing()
        with self._lock:
            if self._full is None:
                batch = self.request(weights, self._scheduler.deliver, what="a batch", deadline=deadline)
                if batch is None:
                    return None
                self._full = batch.number
            buffer = self._buffer_of(self._full)
            self.raise_if_ended()  # a signal handler may have closed the engine since the wait
            return buffer

    def take_batch(self) -> Buffer:
        with self._lock:
            assert self._full is not None
            buffer, self._full = self._buffers.pop(self._full, None), None
            if buffer is None:  # a signal handler has closed the engine
                self.raise_if_ended()
            assert buffer is not None
            return buffer

    def _buffer_of(self, batch: int) -> Buffer:
        if (buffer := self._buffers.get(batch)) is None:
            buffer = self._buffers[batch] = self._batches.new_buffer(self._memory)
        return buffer

    def take_lost_workers(self) -> dict[int, int]:
        """The lost workers of which no fragment awaits delivery, each with the first serial after its loss."""
        if not self._lost_at:
            return {}
        with self._lock:
            waiting = {
                source.worker
                for buffer in self._buffers.values()
                for source in list(buffer.sources.values())
                if source.serial < self._lost_at.get(source.worker, 0)
            }
            return {worker: self._lost_at.pop(worker) for worker in sorted(self._lost_at.keys() - waiting)}

    def call(self, name: str, env_call: EnvCall, *, lasts: bool) -> list[Reply]:
        """The replies of all live workers to a call on their envs. If it `lasts`, later workers get it too."""
        with self._lock:
            self.raise_if_ended()
            for call in self._calls.begin(name, env_call, workers=self._scheduler.live, lasts=lasts):
                self._pool.send(call)
            self._wait_for("configure_env" if lasts else "call_env", lambda: not self._calls.awaited, math.inf)
            return self._calls.finish()

    def restore_configuration(self, calls: Mapping[str, EnvCall]) -> None:
        """Make a checkpoint's calls of `configure_env` on every env, before its first step."""
        with self._lock:
            for call in self._calls.restore(calls, workers=self._scheduler.live):
                self._pool.send(call)

    def close(self) -> None:
        """End the workers. A signal handler may call this, even one that interrupted another method."""
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            self._changed.notify_all()
        with released(self._lock):
            self._pool.close()
        self._buffers.clear()
        self._memory = Recycler()
