"""Decides how to keep a set of processes alive. No I/O and no clock: `Fleet` does what this says.

A *member* is a node, or a worker that is supervised directly. Each launch of a member is an *incarnation*:

    Submit      JobSeen        Connected        Joined          Retiring or a fault
    -> pending ---------> starting ---------> building ------> running ---------> Disconnected -> the next one

A member has one current incarnation. Near a time limit it also has a successor, which goes through the same phases,
but whose workers are reported only once the current one is gone.
"""

from __future__ import annotations

import time
from dataclasses import replace

from distcollect.launch.base import Job, State, Status
from distcollect.supervise import vocabulary as v
from distcollect.supervise.handover import HandoverClock
from distcollect.supervise.hosts import Hosts
from distcollect.supervise.member import Failure, Incarnation, Loss, Member
from distcollect.transport.messages import (
    Failed,
    Hello,
    HostLoss,
    Joined,
    Leaving,
    Lost,
    Notice,
    Retiring,
    ServerReport,
)
from distcollect.util.errors import LaunchError, Stage, WorkerError

TIME_LIMIT_WARNING = "SLURM warned of its time limit"
#: With no node left, the run ends once submissions have failed for this many seconds.
_RETRY_SECONDS = 900
_LONGEST_BACKOFF = 60
#: A longer gap between two ticks means that this process was paused, which is no fault of any member's.
_LONGEST_TICK = 1.0
_MOST_SUCCESSORS = 3


class Supervisor:
    """Takes observations with the time, and returns the actions to take, in order.

    Args:
        max_restarts: How often a member, or one of its workers, may be lost without being of use in between. None
            leaves that to the supervisor above, as a node does: only the learner knows which fragments were used.
        startup_timeout: How long a job may run without connecting.
        handover: Whether to submit successors ahead of time limits.
        address: Where members should connect, for the message that says that one did not.
        epoch: The Unix time at which `now` was 0, for the times in messages.
        defers_blame: Whether the loss of a running member counts against its host only with `HostBlamed`.
    """

    def __init__(
        self,
        *,
        max_restarts: int | None,
        startup_timeout: float,
        handover: bool,
        address: str,
        epoch: float = 0,
        defers_blame: bool = False,
    ) -> None:
        self._max_restarts, self._startup_timeout, self._handover = max_restarts, startup_timeout, handover
        self._address, self._epoch, self._defers_blame = address, epoch, defers_blame
        self.members: list[Member] = []
        self._member_of_worker: dict[int, Member] = {}
        self._hosts = Hosts()
        self._handover_clock = HandoverClock()
        self._any_has_connected = self._any_was_productive = False
        self._now = self._last_tick = 0.0
        self._actions: list[v.Action] = []

    def add(
        self,
        *,
        name: str,
        workers: tuple[int, ...],
        now: float,
        builds: str = "its env",
        tasks_take_losses: bool = False,
    ) -> v.LaunchId:
        """Take on a member. The caller has submitted its first job, together with others, and reports on that next."""
        first = Incarnation(id=v.LaunchId(len(self.members), 0), created_at=now, avoided=self.bad_hosts)
        member = Member(name=name, workers=workers, builds=builds, tasks_take_losses=tasks_take_losses, current=first)
        self.members.append(member)
        self._member_of_worker.update(dict.fromkeys(workers, member))
        return first.id

    @property
    def bad_hosts(self) -> tuple[str, ...]:
        return tuple(self._hosts.bad)

    def handle(self, observation: v.Observation, now: float) -> list[v.Action]:
        self._now, self._actions = now, []
        match observation:
            case v.Tick():
                self._on_tick()
            case v.FragmentUsed():
                self._on_fragment_used(observation.worker)
            case v.HostBlamed():
                self._blame_host(observation.loss)
            case v.OwnJobSeen(seconds_left=seconds):
                self._handover_clock.learner_ends_at = None if seconds is None else now + seconds
            case _:
                self._on_news_of_incarnation(observation)
        return self._actions

    def _on_news_of_incarnation(self, news: v.NewsOfIncarnation) -> None:
        member, incarnation = self.find(news.id)
        if member is None or incarnation is None:
            if isinstance(news, v.Submitted):  # it was given up while its job was being submitted
                self._actions.append(v.Cancel(id=news.id, job=news.job))
            elif isinstance(news, v.Connected):
                self._notify(f"turned away an old copy of {member.name if member else 'a node'}")
            return
        match news:
            case v.Submitted():
                incarnation.job, incarnation.submitted_at, incarnation.refusal = news.job, self._now, ""
            case v.SubmitFailed():
                self._on_submit_failed(member, incarnation, news.reason)
            case v.JobSeen():
                self._on_job_seen(member, incarnation, news.status)
            case v.Connected():
                self._on_connected(member, incarnation)
            case v.Heard():
                self._on_message(member, incarnation, news)
            case v.Disconnected():
                self._on_disconnected(member, incarnation, news)

    def find(self, id: v.LaunchId) -> tuple[Member | None, Incarnation | None]:
        """The member with this id, and that incarnation of it unless that is over."""
        if id.member >= len(self.members):
            return None, None
        member = self.members[id.member]
        alive = (each for each in member.incarnations() if each.id == id and each.phase != "stopped")
        return member, next(alive, None)

    # Launching.

    def _new_incarnation(self, member: Member, *, delay: float, avoid: tuple[str, ...]) -> Incarnation:
        id = v.LaunchId(member.current.id.member, member.next_incarnation)
        member.next_incarnation += 1
        incarnation = Incarnation(id=id, created_at=self._now, submit_at=self._now + delay, avoided=avoid)
        self._submit_if_due(incarnation)
        return incarnation

    def _submit_if_due(self, incarnation: Incarnation) -> None:
        if incarnation.submit_at is not None and self._now >= incarnation.submit_at:
            incarnation.submit_at = None
            self._actions.append(v.Submit(id=incarnation.id, avoid=incarnation.avoided))

    def _on_submit_failed(self, member: Member, incarnation: Incarnation, reason: str) -> None:
        """SLURM may be restarting or still count the old job against a quota, and a full disk may be cleared."""
        waited = self._now - incarnation.created_at
        is_news = (
            not incarnation.refusal and incarnation.id.incarnation > 0
        )  # whoever adds members tells of their first
        if is_news and incarnation is member.current:
            self._notify(f"{member.name} cannot be replaced yet: {reason}")
        elif is_news:
            self._notify(f"{member.name} gets no successor ahead of its time limit yet: {reason}", is_warning=False)
        if incarnation.refusal:  # the hosts that we avoid may be the only ones that fit
            incarnation.avoided = () if incarnation.avoided else self.bad_hosts
        incarnation.refusal = reason
        incarnation.submit_at = self._now + min(_LONGEST_BACKOFF, 1 + waited)
        if waited > _RETRY_SECONDS and not any(each.current.job for each in self.members):
            self._give_up(member, LaunchError, f"could not be replaced for {waited:.0f} s: {reason}", stage="job")

    def _on_job_seen(self, member: Member, incarnation: Incarnation, status: Status) -> None:
        incarnation.host = incarnation.host or status.host
        if status.state is State.RUNNING:
            incarnation.started_at = self._now if incarnation.started_at is None else incarnation.started_at
            incarnation.ends_at = None if status.seconds_left is None else self._now + status.seconds_left
        if incarnation.is_connected:  # from then on, its connection says whether it is alive
            return
        if status.state is State.PENDING:
            incarnation.enter("pending")
            incarnation.queue_reason, incarnation.host, incarnation.started_at = status.reason, None, None
        elif status.state is State.RUNNING:
            incarnation.enter("starting")
        elif status.state is State.IMPOSSIBLE:
            problem = f"can never be started by SLURM ({status.reason}): check slurm_kwargs"
            if incarnation.id.incarnation == 0 and not self._any_was_productive:
                self._give_up(member, LaunchError, problem, stage="job")
            else:
                self._on_failed_start(member, incarnation, problem, stage="job", cause=status.state)
        else:
            where = f" on {incarnation.host}" if incarnation.host else ""
            problem = f"ended before it connected ({status.reason}){where}"
            self._on_failed_start(member, incarnation, problem, stage="job", cause=status.state)

    def _on_failed_start(
        self, member: Member, incarnation: Incarnation, problem: str, *, stage: Stage, cause: State
    ) -> None:
        """Until a member has connected the launch itself may be broken, so a failed start gets one more try only."""
        may_be_broken = self._max_restarts is not None and not self._any_has_connected and cause is not State.EVICTED
        if may_be_broken and (member.failures or self._max_restarts == 0):
            self._give_up(member, LaunchError, problem, stage=stage, log_lines=20)
            return
        if cause is not State.ENDED:  # its host had no part in it
            incarnation.host = None
        self._lose(
            member,
            incarnation,
            Leaving(reason=f"it {problem}"),
            leave_host=may_be_broken,
            avoid_hosts=cause is not State.IMPOSSIBLE,
        )

    def _on_connected(self, member: Member, incarnation: Incarnation) -> None:
        # Each launch gets in once, so a copy that SLURM requeued, or that was cut off, cannot come back.
        if incarnation.is_connected:
            self._notify(f"turned away an old copy of {member.name}")
            return
        self._any_has_connected = True
        incarnation.enter("building")
        incarnation.started_at = self._now if incarnation.started_at is None else incarnation.started_at
        self._actions.append(v.Admit(id=incarnation.id))
        if incarnation is member.current:
            self._actions.append(v.Route(id=incarnation.id))

    # Running.

    def _on_message(self, member: Member, incarnation: Incarnation, heard: v.Heard) -> None:
        match message := heard.message:
            case Hello():
                incarnation.hello, incarnation.host = message, message.slurm_host
            case Joined():
                self._on_joined(member, incarnation, message)
            case Notice():
                notice = replace(message, text=f"{member.describe(incarnation)}: {message.text}")
                self._actions.append(v.Report(event=notice))
            case ServerReport():
                incarnation.servers[message.device] = message
                self._actions += [v.Report(event=message)] if incarnation is member.current else []
            case Retiring():
                self._on_time_limit_warning(member, incarnation)
            case Lost():
                self._on_worker_lost(member, incarnation, message)
            case Leaving():
                self._hang_up(incarnation, message)
            case Failed():
                text = f"{member.describe(incarnation)} failed: {message.message}".rstrip()
                self._end_run(member, incarnation, replace(message, message=text))

    def _on_joined(self, member: Member, incarnation: Incarnation, joined: Joined) -> None:
        if incarnation.is_retiring:
            return
        incarnation.enter("running")
        incarnation.joined[joined.worker] = joined
        if not incarnation.was_ready and len(incarnation.joined) == len(member.workers):
            incarnation.was_ready = True
            self._handover_clock.record_launch(self._now - (incarnation.submitted_at or incarnation.created_at))
        if self._max_restarts is None:  # here failures only slow the restarts of a member that cannot even start
            member.failures.clear()
        if incarnation is member.current:
            self._actions.append(v.Report(event=joined))
        elif incarnation.was_ready:
            self._retire(member)

    def _on_fragment_used(self, worker: int) -> None:
        member = self._member_of_worker[worker]
        self._any_was_productive = True
        member.failures = [failure for failure in member.failures if failure.worker not in (None, worker)]
        if worker in (incarnation := member.current).joined:
            incarnation.productive.add(worker)
            incarnation.was_productive = True
            if incarnation.host:
                self._hosts.record_delivery(incarnation.host)

    def _on_tick(self) -> None:
        elapsed, self._last_tick = min(self._now - self._last_tick, _LONGEST_TICK), self._now
        self._name_bad_hosts()
        for member in self.members:
            for incarnation in member.incarnations():
                incarnation.seconds_in_phase += elapsed
                self._submit_if_due(incarnation)
                if incarnation.seconds_in_phase >= self._startup_timeout:
                    self._on_slow_phase(member, incarnation)
            self._plan_handover(member)

    def _on_slow_phase(self, member: Member, incarnation: Incarnation) -> None:
        if incarnation.phase == "starting":
            problem = (
                f"has run for startup_timeout={self._startup_timeout:g} s without connecting to {self._address}: "
                "raise it, or set master_addr or tcp_port"
            )
            self._on_failed_start(member, incarnation, problem, stage="control plane", cause=State.ENDED)
        elif incarnation.phase == "building":  # compiling an env may take any time, so it is reported but not ended
            waited, incarnation.seconds_in_phase = incarnation.seconds_in_phase, 0
            self._notify(f"{member.describe(incarnation)} has spent another {waited:.0f} s building {member.builds}")

    # Time limits.

    def _wants_successor(self, member: Member) -> bool:
        is_running = member.current.phase == "running"
        return self._handover and is_running and self._handover_clock.is_due(member.current, self._now)

    def _plan_handover(self, member: Member) -> None:
        current, successor = member.current, member.successor
        if current.retire_at is not None and self._now >= current.retire_at:
            self._retire(member)
        if current.is_retiring or current.leaving:
            return
        if successor is None and member.successors_tried < _MOST_SUCCESSORS and self._wants_successor(member):
            member.successors_tried += 1
            current.planned_end = current.ends_at
            member.successor = self._new_incarnation(member, delay=0, avoid=self.bad_hosts)
            self._notify(f"{member.describe(current)} nears its time limit: submitting its successor", is_warning=False)
        elif successor is not None and not self._handover_clock.is_still_needed(current, self._now):
            self._discard(successor)
            member.successor, member.successors_tried = None, 0
            self._notify(f"{member.name} no longer needs a successor: cancelling it", is_warning=False)

    def _on_time_limit_warning(self, member: Member, incarnation: Incarnation) -> None:
        if incarnation is member.successor:
            self._hang_up(incarnation, Leaving(reason=TIME_LIMIT_WARNING))
        elif incarnation.retire_at is None:
            incarnation.retire_at = self._now
            if incarnation.ends_at is not None and (member.successor or self._wants_successor(member)):
                # It goes on collecting while its successor starts, and keeps half of its time for its last fragments.
                incarnation.retire_at = (self._now + incarnation.ends_at) / 2
            self._plan_handover(member)

    def _retire(self, member: Member) -> None:
        if member.current.is_connected and not member.current.is_retiring:
            member.current.is_retiring = True
            self._actions.append(v.Report(event=Retiring(workers=member.workers)))

    # Losses.

    def _hang_up(self, incarnation: Incarnation, why: Leaving) -> None:
        incarnation.leaving = incarnation.leaving or why
        self._actions.append(v.HangUp(id=incarnation.id))

    def _discard(self, incarnation: Incarnation) -> None:
        if incarnation.is_connected:
            self._actions.append(v.HangUp(id=incarnation.id))
        if incarnation.job is not None:
            self._actions.append(v.Cancel(id=incarnation.id, job=incarnation.job))

    def _on_disconnected(self, member: Member, incarnation: Incarnation, news: v.Disconnected) -> None:
        why = incarnation.leaving or Leaving(reason=news.reason)
        if incarnation.is_retiring or incarnation.retire_at is not None:
            # A node that its time limit ends before it was of any use must count, or this could go on for ever.
            has_finished = news.reason == v.DISMISSED and incarnation.phase == "running"
            if has_finished or why.planned or incarnation.was_productive:
                why = Leaving(reason=TIME_LIMIT_WARNING, planned=True)
            elif news.reason == v.DISMISSED:
                why = Leaving(reason=TIME_LIMIT_WARNING)
        if news.ending and not why.planned:
            why = replace(why, reason=f"{why.reason} ({news.ending})")
        self._lose(member, incarnation, why)

    def _lose(
        self,
        member: Member,
        incarnation: Incarnation,
        why: Leaving,
        *,
        leave_host: bool = False,
        avoid_hosts: bool = True,
    ) -> None:
        """Replace an incarnation that is gone, unless `max_restarts` is spent."""
        name, host = member.describe(incarnation), incarnation.host
        self._discard(incarnation)
        if incarnation is member.successor:
            self._blame_host(self._host_loss(incarnation, why, worker=None))
            member.successor = None
            self._notify(f"the successor of {name} was lost: {why.reason}")
            return
        if not self._count(
            member, why, text=f"{name}: {why.reason}", worker=None, was_ready=incarnation.phase == "running"
        ):
            return
        successor, member.successor, member.successors_tried = member.successor, None, 0
        handed_over = why.planned and successor is not None and successor.was_ready
        lost = Lost(
            workers=member.workers,
            reason=f"{name} handed over to its successor" if handed_over else f"{name} was lost: {why.reason}",
            planned=why.planned,
            handed_over=handed_over,
            traceback=why.traceback,
            host_loss=self._host_loss(incarnation, why, worker=None) if self._defers_blame_for(member) else None,
        )
        self._actions.append(v.Report(event=lost))
        for server in incarnation.servers.values():
            self._actions.append(v.Report(event=replace(server, state="lost", pid=None, built_policy=None)))
        if successor is not None:
            self._promote(member, successor)
            return
        avoid = self.bad_hosts if avoid_hosts else ()
        if host and host not in avoid and (leave_host or self._hosts.delivers_nothing(host)):
            avoid += (host,)
        member.current = self._new_incarnation(member, delay=_backoff(member.count_failures(None)), avoid=avoid)

    def _promote(self, member: Member, successor: Incarnation) -> None:
        member.current = successor
        if successor.submit_at is not None:  # a quota may have refused it while the old job ran
            successor.created_at, successor.submit_at, successor.refusal = self._now, self._now + 1, ""
        if successor.is_connected:
            self._actions.append(v.Route(id=successor.id))
            self._actions += [v.Report(event=server) for server in successor.servers.values()]
            self._actions += [v.Report(event=joined) for joined in successor.joined.values()]

    def _on_worker_lost(self, member: Member, incarnation: Incarnation, lost: Lost) -> None:
        """A node has lost one of its workers, and replaces it by itself."""
        [worker] = lost.workers
        was_ready = incarnation.joined.pop(worker, None) is not None
        why = Leaving(reason=lost.reason, planned=lost.planned, traceback=lost.traceback)
        if incarnation is member.successor:
            self._hang_up(incarnation, why)
            return
        text = f"{member.describe(incarnation)}: {lost.reason}"
        if not self._count(member, why, text=text, worker=worker, was_ready=was_ready):
            return
        host_loss = self._host_loss(incarnation, why, worker=worker) if self._defers_blame_for(member) else None
        incarnation.productive.discard(worker)
        self._actions.append(v.Report(event=replace(lost, reason=text, host_loss=host_loss)))
        # Its new workers would share the host's fault. A node that could not be kept off it stays where it is.
        host = incarnation.host
        if host and self._hosts.delivers_nothing(host) and host not in incarnation.avoided:
            self._hang_up(incarnation, Leaving(reason="its workers keep failing on that host", planned=True))

    def _count(self, member: Member, why: Leaving, *, text: str, worker: int | None, was_ready: bool) -> bool:
        """Record the loss of a member's current incarnation, or of one of its workers. Returns whether to go on."""
        incarnation = member.current
        member.history.append(Loss(time=self._now, worker=worker, text=text))
        if why.planned or (was_ready and member.tasks_take_losses):
            return True
        member.failures.append(Failure(worker=worker, host=incarnation.host))
        if not self._defers_blame_for(member):
            self._blame_host(self._host_loss(incarnation, why, worker=worker))
        if self._max_restarts is None or member.count_failures(worker) <= self._max_restarts:
            return True
        history = "".join(
            f"\n  {time.strftime('%H:%M:%S', time.localtime(self._epoch + loss.time))} {loss.text}"
            for loss in member.history
            if loss.worker == worker
        )
        subject = "was lost" if worker is None else f"lost worker {worker}"
        self._give_up(
            member,
            WorkerError,
            f"{subject}, and max_restarts={self._max_restarts} is spent:{history}",
            stage="user code" if why.traceback else "data plane" if incarnation.is_connected else "job",
            worker=worker,
            traceback=why.traceback,
            log_lines=0 if why.traceback else 10,
        )
        return False

    def _defers_blame_for(self, member: Member) -> bool:
        return self._defers_blame and member.current.phase == "running"

    def _host_loss(self, incarnation: Incarnation, why: Leaving, *, worker: int | None) -> HostLoss | None:
        """The loss of an incarnation, or of one of its workers, if that may be the fault of its host."""
        # An env's exception is the env's fault, and `max_restarts=0` asks for an error rather than for another host.
        if not incarnation.host or why.planned or why.traceback or not self._max_restarts:
            return None
        if worker in incarnation.productive:
            return None
        was_productive = worker is None and incarnation.was_productive
        return HostLoss(host=incarnation.host, launched_at=incarnation.created_at, was_productive=was_productive)

    def _blame_host(self, loss: HostLoss | None) -> None:
        if loss is not None:
            self._hosts.record_loss(
                loss.host, launched_at=loss.launched_at, was_productive=loss.was_productive, now=self._now
            )
            self._name_bad_hosts()

    def _name_bad_hosts(self) -> None:
        for host in self._hosts.find_bad(self._now):
            self._notify(f"nodes keep failing on {host} while they work elsewhere, so later jobs avoid that host")
            for member in self.members:  # those losses were not the members' fault
                member.failures = [failure for failure in member.failures if failure.host != host]

    # Telling the user.

    def _notify(self, text: str, *, is_warning: bool = True) -> None:
        self._actions.append(v.Report(event=Notice(text=text, is_warning=is_warning)))

    def _give_up(
        self,
        member: Member,
        error: type[Exception],
        problem: str,
        *,
        stage: Stage,
        worker: int | None = None,
        traceback: str | None = None,
        log_lines: int = 0,
    ) -> None:
        message = f"{member.describe(member.current)} {problem}"
        failure = Failed(error=error, message=message, stage=stage, worker=worker, traceback=traceback)
        self._end_run(member, member.current, failure, log_lines=log_lines)
        member.current.enter("stopped")
        member.current.submit_at = None

    def _end_run(self, member: Member, incarnation: Incarnation, failure: Failed, *, log_lines: int = 0) -> None:
        worker = member.workers[0] if failure.worker is None and len(member.workers) == 1 else failure.worker
        failure = replace(failure, node=incarnation.id.member, worker=worker)
        self._actions.append(v.GiveUp(failure=failure, id=incarnation.id, job=incarnation.job, log_lines=log_lines))

    # What the fleet needs to know.

    def jobs(self, *, connected: bool) -> dict[Job, tuple[v.LaunchId, str]]:
        """The jobs of the incarnations that have connected, or of those that have not, with their ids and names."""
        return {
            each.job: (each.id, member.describe(each))
            for member in self.members
            for each in member.incarnations()
            if each.job is not None and each.phase != "stopped" and each.is_connected == connected
        }

    def jobs_of_successors(self) -> set[Job]:
        return {member.successor.job for member in self.members if member.successor and member.successor.job}


def _backoff(failures: int) -> float:
    """The seconds before a replacement: none after the first failure in a row, then 0.5, 1, 2 and so on."""
    return 0 if failures <= 1 else min(_LONGEST_BACKOFF, 0.5 * 2 ** min(failures - 2, 10))
