"""Keeps a set of nodes alive: launches them, lets them in, and replaces those that are lost."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from distcollect.errors import LaunchError, WorkerError
from distcollect.launch.base import Launched, Launcher, State, Status
from distcollect.transport.control import Control
from distcollect.transport.door import Door, Invitation
from distcollect.transport.messages import PROTOCOL, Event, Failed, Fragment, Job, Joined, Lost, Order, Weights
from distcollect.transport.peer import Peer

log = logging.getLogger("distcollect")
_RETRY_FOR = 900  # seconds


@dataclass
class _Member:
    index: int
    job: Job
    #: pending, starting, building, running; lost until it is launched again; stopped.
    state: str = "pending"
    incarnation: int = 0
    launched: Launched | None = None
    peer: Peer | None = None
    since: float = field(default_factory=time.monotonic)  # when its state began
    queue_reason: str = ""
    retry_at: float = 0
    failures: int = 0  # since its last fragment
    history: collections.deque[str] = field(default_factory=lambda: collections.deque(maxlen=20))

    def enter(self, state: str) -> None:
        if state != self.state:
            self.state, self.since = state, time.monotonic()


class Fleet:
    """Routes orders to nodes, and gives `emit` their events, from its own threads."""

    def __init__(
        self,
        launcher: Launcher,
        emit: Callable[[Event], None],
        *,
        noun: str = "node",
        run_dir: Path | None = None,
        port: int = 0,
        address: str | None = None,
        before_hanging_up: Callable[[], None] = lambda: None,
    ) -> None:
        self._launcher, self._emit, self._noun, self._run_dir = launcher, emit, noun, run_dir
        self._before_hanging_up = before_hanging_up
        self._members: list[_Member] = []
        self._by_worker: dict[int, _Member] = {}
        self._lock = threading.Lock()  # over members' states
        self._launching = threading.Lock()  # over the launcher
        self._wake = threading.Event()
        self._weights: Weights | None = None
        self._under_way = self._closing = False
        self._bytes_of_the_lost = 0
        self._thread = threading.Thread(target=self._supervise, name="distcollect-fleet", daemon=True)
        with contextlib.ExitStack() as self._resources:
            self._resources.callback(launcher.close)
            self._door = Door(launcher.listen_on, port, self._admit)
            self._resources.callback(self._door.close)
            addresses = [address] if address else launcher.addresses()
            self._invitation = Invitation(addresses, self._door.port, self._door.secret)
            if run_dir is not None:
                self._resources.callback(Invitation.withdraw, run_dir)
                self._invitation.save(run_dir)
            self._thread.start()
            self._resources = self._resources.pop_all()

    def add(self, jobs: Sequence[Job]) -> None:
        """Launch a node for each job."""
        with self._launching:
            first = len(self._members)
            neighbours = self._launcher.neighbours(first + len(jobs))
            members = [_Member(first + i, replace(job, neighbours=neighbours)) for i, job in enumerate(jobs)]
            self._by_worker.update({worker.id: member for member in members for worker in member.job.workers})
            self._members += members
            try:
                launched = self._launcher.start(self._invitation, [member.index for member in members], 0)
            except BaseException:
                del self._members[first:]
                raise
            for member, its_job in zip(members, launched, strict=True):
                member.launched = its_job
        self._wake.set()

    def send(self, order: Order) -> None:
        """Never waits. An order for a lost worker is dropped, as its `Lost` event is on the way."""
        if isinstance(order, Weights):
            self._weights = order
        elif (peer := self._by_worker[order.worker].peer) is not None:
            self._under_way = True
            peer.send(order, self._weights)

    def _name(self, member: _Member) -> str:
        number = member.index if self._noun == "node" else member.job.workers[0].id
        hello = member.peer and member.peer.hello
        details = [f"job {member.launched.id}"] if member.launched and self._noun == "node" else []
        details += [f"pid {hello.pid} on {hello.host}"] if hello else []
        return f"{self._noun} {number}" + (f" ({', '.join(details)})" if details else "")

    def _fail(self, member: _Member, error: type[Exception], text: str, log_lines: int = 0) -> None:
        note = member.launched.log_note(log_lines) if member.launched else ""
        self._emit(Failed(error, f"{self._name(member)} {text.rstrip()}{note}"))

    def _admit(self, control: Control, protocol: int, node: int, incarnation: int) -> None:
        with self._lock:
            member = self._members[node] if node < len(self._members) else None
            # Each launch gets in once, so a copy that SLURM requeued, or that was cut off, cannot come back.
            expected = member and member.incarnation == incarnation and member.state in ("pending", "starting")
            if member and expected and protocol == PROTOCOL and not self._closing:
                job = replace(member.job, build_seed=member.job.build_seed + ((incarnation,) if incarnation else ()))
                callbacks = functools.partial(self._on_event, member), functools.partial(self._lose, member)
                member.peer = Peer(control, job, *callbacks)
                member.enter("building")
                member.peer.thread.start()
                return
        control.close()
        if member and expected and protocol != PROTOCOL:
            advice = "install the same distcollect release on every host"
            self._fail(member, LaunchError, f"speaks protocol version {protocol}, and the learner {PROTOCOL}: {advice}")
        elif not self._closing:
            log.warning("turned away an old copy of %s %d", self._noun, node)

    def _on_event(self, member: _Member, event: Event) -> None:
        if isinstance(event, Failed):
            self._fail(member, event.error, f"failed: {event.text}")
            return
        if isinstance(event, Fragment):
            member.failures = 0
        elif isinstance(event, Joined):
            member.enter("running")
        elif isinstance(event, Lost):
            event = replace(event, reason=f"{self._name(member)}: {event.reason}")
        self._emit(event)

    def _lose(self, member: _Member, reason: str) -> None:
        if self._closing:
            return
        name = self._name(member)
        member.failures += not (member.peer and member.peer.left_as_planned and member.state == "running")
        member.history.append(f"{time.strftime('%H:%M:%S')} {name}: {reason}")
        if member.failures <= member.job.limits.max_restarts:
            self._emit(Lost(tuple(worker.id for worker in member.job.workers), f"{name} was lost: {reason}"))
        with self._lock:
            self._bytes_of_the_lost += member.peer.bytes_received if member.peer else 0
            member.peer = None
            member.enter("lost")
        self._wake.set()

    def _supervise(self) -> None:
        pause = self._launcher.poll_interval
        while not self._closing:
            if self._wake.wait(pause):
                self._wake.clear()
            try:
                with self._launching:
                    for member in self._members:
                        if member.state == "lost" and not self._closing:
                            self._replace(member)
                        if member.launched is None and member.state == "pending" and not self._closing:
                            self._relaunch(member)
                        self._watch_build(member)
                    waited = self._watch_launches()
            except Exception as error:
                self._emit(Failed(LaunchError, f"could not look after the {self._noun}s: {error}"))
                return
            pause = self._launcher.poll_interval * min(10, 1 + waited / 30)  # spare SLURM during a long wait

    def _replace(self, member: _Member) -> None:
        if member.launched is not None and (ending := self._launcher.stop(member.launched)):
            member.history[-1] += f" ({ending})"
        limit = member.job.limits.max_restarts
        if member.failures > limit:
            member.enter("stopped")
            history = "".join(f"\n  {line}" for line in member.history)
            self._fail(member, WorkerError, f"was lost, and max_restarts={limit} is spent:{history}", 10)
            return
        with self._lock:
            member.incarnation += 1
            member.launched, member.queue_reason = None, ""
            member.enter("pending")

    def _relaunch(self, member: _Member) -> None:
        """SLURM may be restarting, or still count the old job against a quota, so a refusal is tried again."""
        if time.monotonic() < member.retry_at:
            return
        try:
            [member.launched] = self._launcher.start(self._invitation, [member.index], member.incarnation)
        except LaunchError as error:
            waited = time.monotonic() - member.since
            member.retry_at = time.monotonic() + min(60, 1 + waited)
            if waited > _RETRY_FOR:
                member.enter("stopped")
                self._fail(member, LaunchError, f"could not be replaced for {waited:.0f} s: {error}")
            elif not member.queue_reason:
                member.queue_reason = " ".join(str(error).split())
                log.warning("%s cannot be replaced yet: %s", self._name(member), member.queue_reason)

    def _watch_build(self, member: _Member) -> None:
        """Compiling an env may take any time, so a slow factory is reported but not ended."""
        if (
            member.state == "building"
            and (waited := time.monotonic() - member.since) > member.job.limits.startup_timeout
        ):
            member.since += waited
            log.warning("%s has spent another %.0f s building its env", self._name(member), waited)

    def _watch_launches(self) -> float:
        """Look at the jobs that have not connected; returns how long the newest has been waited for."""
        waiting = [(m, m.launched) for m in self._members if m.state in ("pending", "starting") and m.launched]
        if not waiting or self._closing:
            return 0
        statuses = self._launcher.poll([launched for _, launched in waiting])
        queued = collections.defaultdict(list)
        for member, launched in waiting:
            if status := statuses.get(launched.id):
                self._update(member, status)
                news = status.reason not in ("None", "COMPLETING", member.queue_reason)
                if member.state == "pending" and news and time.monotonic() - member.since > 2:
                    member.queue_reason = status.reason
                    queued[status.reason].append(self._name(member))
        for reason, names in queued.items():
            log.warning("waiting in SLURM's queue (%s): %s", reason, _some(names))
        return min(time.monotonic() - member.since for member, _ in waiting)

    def _update(self, member: _Member, status: Status) -> None:
        timeout = member.job.limits.startup_timeout
        with self._lock:
            if member.state not in ("pending", "starting"):  # it has just connected
                return
            if status.state is State.IMPOSSIBLE:
                problem = f"can never be started by SLURM ({status.reason}): check slurm_kwargs"
            elif status.state in (State.ENDED, State.EVICTED):
                problem = f"ended before it connected ({status.reason})"
            else:
                member.enter("pending" if status.state is State.PENDING else "starting")
                if member.state == "pending" or time.monotonic() - member.since < timeout:
                    return
                problem = (
                    f"has run for startup_timeout={timeout:g} s without connecting to port {self._door.port} of "
                    f"{' or '.join(self._invitation.addresses)}: raise it, or set master_addr or tcp_port"
                )
            member.enter("stopped")
        if self._under_way or member.incarnation or status.state is State.EVICTED:
            self._lose(member, f"it {problem}")
        else:
            self._fail(member, LaunchError, problem, 0 if status.state is State.IMPOSSIBLE else 20)

    def describe(self, busy: set[int]) -> str:
        """What a caller who waits for the `busy` workers, or for nodes to join, is waiting for."""
        parts = []
        for member in self._members:
            if member.state != "running":
                reason = f" ({member.queue_reason})" if member.state == "pending" and member.queue_reason else ""
                parts.append(f"{self._name(member)} is {member.state}{reason}")
            elif any(worker.id in busy for worker in member.job.workers):
                parts.append(f"{self._name(member)} is collecting")
        return _some(parts) or "workers are building their envs"

    def bytes_received(self) -> int:
        with self._lock:
            return self._bytes_of_the_lost + sum(member.peer.bytes_received for member in self._members if member.peer)

    def report(self) -> list[dict[str, Any]]:
        rows = []
        for member in self._members:
            hello, launched = member.peer and member.peer.hello, member.launched
            host, pid = (hello.host, hello.pid) if hello else (None, None)
            rows.append({"host": host, "pid": pid, "job_id": launched and launched.id, "state": member.state})
        return rows

    def close(self) -> None:
        with self._lock:
            self._closing = True
            peers = [member.peer for member in self._members if member.peer]
        self._wake.set()
        with self._resources:
            self._before_hanging_up()
            for peer in peers:
                peer.hang_up("the run ended")
            for thread in (self._thread, *(peer.thread for peer in peers)):
                thread.join()  # one that woke in gloo during the interpreter's exit would abort it
        for member in self._members:
            member.enter("stopped")
        self._weights = None


def _some(items: list[str]) -> str:
    return ", ".join(items[:4]) + (f" and {len(items) - 4} more" if len(items) > 4 else "")
