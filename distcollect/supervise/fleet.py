"""Does what the `Supervisor` decides: launches jobs, lets nodes in, and passes their messages on."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from distcollect.launch import slurm
from distcollect.launch.base import Job, Launcher, State, TooManyJobs
from distcollect.launch.first_jobs import start_first_jobs
from distcollect.launch.watcher import JobWatcher
from distcollect.process.hardware import PYTHON_VERSION, reserve_descriptors, start_thread
from distcollect.supervise import report
from distcollect.supervise import vocabulary as v
from distcollect.supervise.call_limits import CallLimits
from distcollect.supervise.closing import Departures, close_envs
from distcollect.supervise.peer import Peer
from distcollect.supervise.pool import WorkerPool
from distcollect.supervise.report import diagnose
from distcollect.supervise.supervisor import Supervisor
from distcollect.transport.control import Control
from distcollect.transport.listener import Claim, Credentials, Listener
from distcollect.transport.messages import (
    PROTOCOL,
    Bundle,
    Busy,
    Collect,
    Command,
    Event,
    Failed,
    FilesClosed,
    Hello,
    HostLoss,
    LearnedLimits,
    NodeSpec,
    Reply,
    Result,
    ServerLoad,
    SharedWeights,
    Weights,
)
from distcollect.transport.stream import Stream
from distcollect.util.errors import LaunchError, summary
from distcollect.util.locks import released

_TICK_SECONDS = 0.2
#: How often to ask for the time limits of running jobs, which an administrator may change.
_TIME_LIMIT_SECONDS = 60
#: A node's connection and link, and its lifeline if it is local.
_DESCRIPTORS_PER_NODE = 11


class Fleet(WorkerPool):
    """A pool of workers in other processes. It routes commands to them, and gives `emit` their events.

    Args:
        launcher: Starts and ends the jobs. The fleet closes it.
        emit: Gets every event, from the fleet's own threads. It may send, `dismiss`, `confirm` and `blame`.
        of_workers: Whether the members are single workers, and are called so, rather than nodes.
        max_restarts: See `Supervisor`.
        startup_timeout: See `Supervisor`.
        handover: See `Supervisor`.
        defers_blame: See `Supervisor`.
        min_members: How many members' jobs must fit within the site's limit on jobs; the rest come later. None is all.
        run_dir: Where remote nodes find the run's credentials.
        port: The port to listen on, or 0 for any.
        address: Where nodes find this host, in place of the launcher's own idea.
        before_hanging_up: Called in `close`, once the members have closed their envs.
    """

    def __init__(
        self,
        *,
        launcher: Launcher,
        emit: Callable[[Event], None],
        of_workers: bool,
        max_restarts: int | None,
        startup_timeout: float,
        handover: bool = False,
        defers_blame: bool = False,
        min_members: int | None = None,
        run_dir: Path | None = None,
        port: int = 0,
        address: str | None = None,
        before_hanging_up: Callable[[], None] = lambda: None,
    ) -> None:
        self._launcher, self._emit, self._of_workers, self._run_dir = launcher, emit, of_workers, run_dir
        self._before_hanging_up, self._min_members = before_hanging_up, min_members
        self._watcher = JobWatcher(poll=launcher.poll, interval=launcher.poll_interval)
        self._time_limits_due = 0.0
        self._seen_running: set[Job] = set()
        self._specs: list[NodeSpec] = []  # by member
        self._peers: dict[v.LaunchId, Peer] = {}
        self._routes: dict[int, Peer] = {}  # by worker
        self._weights: Weights | SharedWeights | None = None
        self._bytes_of_the_lost = 0
        # `emit` runs under `_lock`, so that events keep their order. What it may call must therefore not take `_lock`.
        self._lock = threading.RLock()
        self._confirmed: dict[int, None] = {}  # the workers to tell the supervisor of, before anything else
        self._blamed: collections.deque[HostLoss] = collections.deque()
        # The launcher may wait for SLURM, so its work is left to the fleet's own thread.
        self._launcher_lock = threading.RLock()
        self._launcher_work: collections.deque[v.Submit | v.Cancel] = collections.deque()
        #: A refusal that also holds for the other jobs which are due now, so that sbatch is not asked for each.
        self._queue_is_full: TooManyJobs | None = None
        self._departures = Departures(
            emit=emit, launch=self._add_launcher_work, replacements_wait=not launcher.has_time_limits
        )
        self._call_limits = CallLimits()
        self._wake = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="distcollect-fleet", daemon=True)
        with contextlib.ExitStack() as resources:
            resources.callback(launcher.close)
            addresses = [address] if address else launcher.addresses()
            # Until there are members nobody knows the secret, so `_admit` cannot run yet.
            self._listener = Listener(launcher.listen_on, port, self._admit, is_sealed=launcher.is_sealed)
            resources.callback(self._listener.close)
            self._credentials = Credentials(addresses, self._listener.port, self._listener.secret, launcher.is_sealed)
            if run_dir is not None:
                resources.callback(Credentials.withdraw, run_dir)
            self._supervisor = Supervisor(
                max_restarts=max_restarts,
                startup_timeout=startup_timeout,
                handover=handover,
                defers_blame=defers_blame,
                address=f"port {self._listener.port} of {' or '.join(addresses)}",
                epoch=time.time() - time.monotonic(),
            )
            start_thread(self._thread)
            self._resources = resources.pop_all()

    # What the user of the pool calls.

    def add(self, specs: Sequence[NodeSpec]) -> None:
        """Launch a member for each spec. If the launcher refuses, its error is raised and none is added.

        Those that do not fit within a limit on jobs, beyond `min_members`, are launched later.
        """
        first, total = len(self._specs), len(self._specs) + len(specs)
        reserve_descriptors(
            needed=_DESCRIPTORS_PER_NODE * (total - len(self._peers)),
            wanted=3 * _DESCRIPTORS_PER_NODE * total + 256,  # with successors, and some for the user's own files
            purpose=f"{total} {'workers' if self._of_workers else 'nodes'}",
            otherwise="use fewer workers there" if self._of_workers else "use fewer nodes with more workers each",
        )
        neighbours = self._launcher.neighbours(total)
        with self._launcher_lock:
            jobs, refusal = start_first_jobs(
                range(first, total),
                needed=(self._min_members or total) - first,
                start=functools.partial(self._start, incarnation=0, avoid=self._supervisor.bad_hosts),
                stop=self._launcher.stop,
            )
            with self._lock:
                self._specs += [replace(spec, neighbours=neighbours) for spec in specs]
                ids = [
                    self._supervisor.add(
                        name=self._name(number, spec),
                        builds="the policy" if spec.is_server else "its env",
                        workers=tuple(worker.id for worker in spec.workers),
                        now=time.monotonic(),
                        tasks_take_losses=spec.storage is not None and not spec.is_server,
                    )
                    for number, spec in enumerate(specs, first)
                ]
            if self._is_closing:  # a signal handler closed the fleet meanwhile
                self._launcher.close()
        for id, job in zip(ids, jobs, strict=False):
            self._handle(v.Submitted(id=id, job=job))
        for id in ids[len(jobs) :]:
            self._handle(v.SubmitFailed(id=id, reason=refusal))

    def _name(self, number: int, spec: NodeSpec) -> str:
        if spec.is_server:
            return f"the policy server on {spec.workers[0].device}"
        return f"worker {spec.workers[0].id}" if self._of_workers else f"node {number}"

    def send(self, command: Command) -> None:
        """Never waits. A command for a lost worker is dropped, as its `Lost` event is on the way."""
        if isinstance(command, Collect):
            self.send_credits([command])
        elif isinstance(command, Weights | SharedWeights):
            self._weights = command
        elif (peer := self._routes.get(command.worker)) is not None:
            peer.send(command)

    def send_credits(self, credits: Iterable[Collect]) -> None:
        """Like `send` for each, but in one message for each member."""
        by_peer: dict[Peer, list[Collect]] = {}
        for credit in credits:
            if (peer := self._routes.get(credit.worker)) is not None:
                by_peer.setdefault(peer, []).append(credit)
        for peer, its_credits in by_peer.items():
            peer.send_credits(its_credits, self._weights)

    def dismiss(self, worker: int) -> None:
        """Let this worker's retiring member go, since it owes no fragment any more."""
        for id, peer in list(self._peers.items()):
            if peer is self._routes.get(worker):
                self._let_go(id, peer, v.DISMISSED)

    def share_limits(self, limits: LearnedLimits) -> bool:
        """Pass on to every member the limits that have risen. Returns whether any has."""
        with self._lock:
            if has_risen := self._call_limits.merge(limits.seconds):
                for peer in self._peers.values():
                    peer.send_limits(LearnedLimits(seconds=self._call_limits.learned))
            return has_risen

    def confirm(self, workers: Iterable[int]) -> None:
        """Note that these workers' fragments are in a complete batch."""
        self._confirmed.update(dict.fromkeys(workers))

    def blame(self, loss: HostLoss) -> None:
        """Count this loss against its host after all."""
        self._blamed.append(loss)

    def describe(self, busy: set[int]) -> str:
        return report.what_is_awaited(self._supervisor.members, busy)

    def report(self) -> list[dict[str, Any]]:
        return [report.row(member, time.monotonic(), self._is_closing) for member in self._supervisor.members]

    def logs(self) -> dict[Path, str]:
        """The logs of the members' present jobs, each with the member's name."""
        return {
            each.job.log: member.name
            for member in self._supervisor.members
            for each in member.incarnations()
            if each.job is not None and each.job.log is not None
        }

    def bytes_received(self) -> int:
        return self._bytes_of_the_lost + sum(peer.bytes_received for peer in list(self._peers.values()))

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        with released(self._launcher_lock, self._lock), self._resources:
            with self._lock:  # once it is free, no new peer can appear
                peers = {peer: self._supervisor.members[id.member].name for id, peer in self._peers.items()}
            try:
                for notice in close_envs(peers):
                    self._emit(notice)
                self._departures.wait()
            finally:  # Ctrl-C ends only the wait
                self._before_hanging_up()
                for peer in peers:
                    peer.hang_up("the run ended")
                self._departures.wait(hang_up=True)
                for thread in (self._thread, *(peer.thread for peer in peers)):
                    thread.join()  # one that woke in gloo during the interpreter's exit would abort it
        self._weights = None

    # Between the supervisor and the world.

    def _handle(self, observation: v.Observation, control: Control | None = None) -> None:
        """Tell the supervisor, and do as it says. `control` is the connection that a `Connected` is about."""
        with self._lock:
            if self._is_closing:
                return
            now = time.monotonic()
            try:
                while self._confirmed:
                    self._supervisor.handle(v.FragmentUsed(worker=self._confirmed.popitem()[0]), now)
                while self._blamed:
                    for action in self._supervisor.handle(v.HostBlamed(loss=self._blamed.popleft()), now):
                        self._perform(action, None)
                for action in self._supervisor.handle(observation, now):
                    self._perform(action, control)
            except Exception as error:  # or this thread would end in silence, and the run would hang
                self._break_down(error)

    def _break_down(self, error: Exception) -> None:
        message = f"could not look after the jobs: {error!r}"
        self._emit(Failed(error=LaunchError, message=message, stage="job", traceback=traceback.format_exc()))

    def _perform(self, action: v.Action, control: Control | None) -> None:
        match action:
            case v.Submit() | v.Cancel():
                self._departures.launch_when_clear(action)
            case v.Admit():
                assert control is not None
                self._start_peer(action.id, control)
            case v.Route() if action.id in self._peers:
                workers = self._specs[action.id.member].workers
                self._routes.update({worker.id: self._peers[action.id] for worker in workers})
            case v.HangUp() if action.id in self._peers:
                self._let_go(action.id, self._peers[action.id], "it was told to go")
            case v.Report():
                self._emit(action.event)
            case v.GiveUp():
                self._emit(diagnose(action))

    def _add_launcher_work(self, action: v.Submit | v.Cancel) -> None:
        self._launcher_work.append(action)
        self._wake.set()

    def _let_go(self, id: v.LaunchId, peer: Peer, reason: str) -> None:
        self._departures.begin(id, peer, name=self._supervisor.members[id.member].name, reason=reason)

    def _admit(self, stream: Stream, claim: Claim) -> None:
        id = v.LaunchId(claim.node, claim.incarnation)
        if claim.protocol != PROTOCOL:
            stream.close()
            self._refuse_version(id, f"it speaks protocol version {claim.protocol}, and the learner {PROTOCOL}")
        elif not claim.is_link:
            self._admit_member(id, Control(stream))
        elif (peer := self._peers.get(id)) is not None:
            peer.streams.add(stream)
        else:
            stream.close()

    def _admit_member(self, id: v.LaunchId, control: Control) -> None:
        if id.member >= len(self._specs):
            with self._launcher_lock:  # `add` is still starting jobs, and may yet give them all up
                pass
        with self._lock:
            before = self._peers.get(id)
            self._handle(v.Connected(id=id), control)
            if self._peers.get(id) is before:  # it was turned away
                control.close()

    def _refuse_version(self, id: v.LaunchId, difference: str) -> None:
        message = f"{difference}: use the same Python environment on every host"
        self._handle(v.Heard(id=id, message=Failed(error=LaunchError, message=message, stage="versions")))

    def _start_peer(self, id: v.LaunchId, control: Control) -> None:
        spec = self._specs[id.member]
        if id.incarnation:
            spec = replace(spec, build_seed=(*spec.build_seed, id.incarnation))
        peer = Peer(
            control,
            spec,
            on_message=functools.partial(self._on_message, id),
            on_end=functools.partial(self._on_end, id),
        )
        try:
            start_thread(peer.thread)
        except LaunchError as error:
            self._emit(Failed(error=LaunchError, message=error.message, stage=error.stage, node=id.member))
        else:
            self._peers[id] = peer
            if self._call_limits.learned:
                peer.send_limits(LearnedLimits(seconds=self._call_limits.learned))

    def _on_message(self, id: v.LaunchId, message: Any) -> None:
        if isinstance(message, Result | Bundle | FilesClosed | Reply | Busy | ServerLoad):  # nothing for the supervisor
            self._emit(message)
            return
        if isinstance(message, LearnedLimits):
            if self.share_limits(message):
                self._emit(message)
            return
        self._handle(v.Heard(id=id, message=message))
        if isinstance(message, Hello) and message.python != PYTHON_VERSION:
            self._refuse_version(id, f"it runs Python {message.python}, and the learner {PYTHON_VERSION}")

    def _on_end(self, id: v.LaunchId, reason: str) -> None:
        ending = None if self._is_closing or reason == v.DISMISSED else self._how_it_ended(id)
        with self._lock:
            if self._is_closing:  # `close` is about to join this thread, and `bytes_received` stays as it is
                return
            peer = self._peers.pop(id)
            self._bytes_of_the_lost += peer.bytes_received
            for worker in self._specs[id.member].workers:
                if self._routes.get(worker.id) is peer:
                    del self._routes[worker.id]
            self._handle(v.Disconnected(id=id, reason=reason, ending=ending))

    def _how_it_ended(self, id: v.LaunchId) -> str | None:
        """A local process's exit code is known within moments. SLURM's is not worth keeping the survivors waiting."""
        deadline = time.monotonic() + 0.2
        while self._launcher.is_local and time.monotonic() < deadline:
            with self._launcher_lock:
                _, incarnation = self._supervisor.find(id)
                if self._is_closing or incarnation is None or incarnation.job is None or incarnation.leaving:
                    return None
                status = self._launcher.poll([incarnation.job])[incarnation.job.id]
            if status.state is State.ENDED:
                return status.reason
            time.sleep(0.005)
        return None

    # The fleet's own thread.

    def _run(self) -> None:
        try:
            while not self._is_closing:
                self._wake.wait(_TICK_SECONDS)
                self._wake.clear()
                self._queue_is_full = None
                while self._launcher_work and not self._is_closing:
                    self._use_launcher(self._launcher_work.popleft())
                self._watch_jobs()
                self._handle(v.Tick())
        except Exception as error:
            self._break_down(error)

    def _use_launcher(self, action: v.Submit | v.Cancel) -> None:
        with self._launcher_lock:
            if isinstance(action, v.Cancel):
                self._launcher.stop(action.job)
                self._queue_is_full = None
                return
            try:
                if self._queue_is_full is not None:
                    raise self._queue_is_full
                [job] = self._start([action.id.member], incarnation=action.id.incarnation, avoid=action.avoid)
            except LaunchError as error:
                self._queue_is_full = error if isinstance(error, TooManyJobs) else None
                self._handle(v.SubmitFailed(id=action.id, reason=summary(error)))
            else:
                self._handle(v.Submitted(id=action.id, job=job))

    def _start(self, members: Sequence[int], *, incarnation: int, avoid: Sequence[str]) -> list[Job]:
        try:
            if self._run_dir is not None:
                self._credentials.save(self._run_dir)
            return self._launcher.start(self._credentials, members, incarnation, avoid=avoid)
        except OSError as error:
            where = f"cannot write in {self._run_dir}" if self._run_dir else "cannot start a process"
            raise LaunchError(f"{where} ({error})", stage="log folder" if self._run_dir else "job") from None

    def _watch_jobs(self) -> None:
        with self._launcher_lock:
            with self._lock:
                if self._is_closing or self._launcher_work:
                    return
                jobs = self._supervisor.jobs(connected=False)
                successors = self._supervisor.jobs_of_successors()
                running = self._supervisor.jobs(connected=True) if self._launcher.has_time_limits else {}
            is_time = time.monotonic() >= self._time_limits_due or not running.keys() <= self._seen_running
            jobs |= running if is_time else {}
            statuses = self._watcher.look({job: name for job, (_, name) in jobs.items()}, unhurried=successors)
        if statuses and running and is_time:
            self._time_limits_due, self._seen_running = time.monotonic() + _TIME_LIMIT_SECONDS, set(running)
            self._handle(v.OwnJobSeen(seconds_left=slurm.own_seconds_left()))
        for job, status in statuses.items():
            self._handle(v.JobSeen(id=jobs[job][0], status=status))
