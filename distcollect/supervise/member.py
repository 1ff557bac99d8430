"""What the `Supervisor` remembers about each process that it keeps alive."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Literal

from distcollect.launch.base import Job
from distcollect.supervise.vocabulary import LaunchId
from distcollect.transport.messages import Hello, Joined, Leaving, ServerReport

#: An incarnation passes through these in order: it waits in the queue, its job runs but has not connected, it
#: builds its envs, and a worker of it has joined. "stopped" is for a member that the supervisor has given up on.
Phase = Literal["pending", "starting", "building", "running", "stopped"]


@dataclass(kw_only=True)
class Incarnation:
    """One launch of a member. Times are the supervisor's `now`."""

    id: LaunchId
    created_at: float
    phase: Phase = "pending"
    #: How long it has been in this phase, leaving out the time for which the supervisor itself was paused.
    seconds_in_phase: float = 0

    #: When to submit its job. None once that has been asked for.
    submit_at: float | None = None
    #: The hosts that its job was asked to keep off.
    avoided: tuple[str, ...] = ()
    #: Why its job could not be submitted, the last time that this was tried.
    refusal: str = ""
    job: Job | None = None
    submitted_at: float = 0
    queue_reason: str = ""
    #: SLURM's name for its host, once that is known.
    host: str | None = None
    started_at: float | None = None
    #: When its job reaches its time limit, if it has one.
    ends_at: float | None = None
    #: What `ends_at` was when its successor was submitted.
    planned_end: float | None = None

    hello: Hello | None = None
    #: Its workers that are ready for credits, with the message in which each said so.
    joined: dict[int, Joined] = field(default_factory=dict)
    #: The latest report on each of its policy servers, by device.
    servers: dict[str, ServerReport] = field(default_factory=dict)
    #: Whether all its workers have been ready at once.
    was_ready: bool = False
    #: Its workers whose present process has had a fragment used.
    productive: set[int] = field(default_factory=set)
    was_productive: bool = False

    #: When it is to retire, once SLURM has warned it of its time limit.
    retire_at: float | None = None
    #: Whether it gets no more credits, and goes once it owes no fragment.
    is_retiring: bool = False
    #: Why it is going, if that was known before its connection ended.
    leaving: Leaving | None = None

    @property
    def is_connected(self) -> bool:
        return self.phase in ("building", "running")

    def enter(self, phase: Phase) -> None:
        if phase != self.phase:
            self.phase, self.seconds_in_phase = phase, 0


@dataclass(frozen=True, kw_only=True)
class Failure:
    """A loss that counts against `max_restarts`."""

    #: The worker that its node lost, or None if the whole member was lost.
    worker: int | None
    host: str | None


@dataclass(frozen=True, kw_only=True)
class Loss:
    """A line of the history that the user sees when `max_restarts` is spent."""

    time: float
    worker: int | None
    text: str


@dataclass(kw_only=True)
class Member:
    """A node, or a worker that is supervised directly, through all its incarnations."""

    #: What messages call it, such as "node 3".
    name: str
    workers: tuple[int, ...]
    #: What it makes before it joins.
    builds: str = "its env"
    #: Whether a loss of a worker that was ready counts against its task, and so never against `max_restarts` here.
    tasks_take_losses: bool = False
    #: The incarnation that gets its commands, or that will once it has connected.
    current: Incarnation
    #: The incarnation that is to take over before the current one's time limit.
    successor: Incarnation | None = None
    #: How many successors the current incarnation has had.
    successors_tried: int = 0
    next_incarnation: int = 1
    #: Those since it was last of use.
    failures: list[Failure] = field(default_factory=list)
    history: collections.deque[Loss] = field(default_factory=lambda: collections.deque(maxlen=100))

    def incarnations(self) -> list[Incarnation]:
        return [self.current] if self.successor is None else [self.current, self.successor]

    def count_failures(self, worker: int | None) -> int:
        return sum(failure.worker == worker for failure in self.failures)

    def describe(self, incarnation: Incarnation) -> str:
        """Its name with that incarnation's job and process, such as "node 3 (job 81_3, pid 4711 on host-7)"."""
        job = incarnation.job  # one without a log is a plain child process, whose id would tell the user nothing
        details = [f"job {job.id}"] if job and job.log else []
        if incarnation.hello:
            details.append(f"pid {incarnation.hello.pid} on {incarnation.hello.host}")
        return f"{self.name} ({', '.join(details)})" if details else self.name
