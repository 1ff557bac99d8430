"""The workers of one host together with their policy servers, of which each device has one."""

from __future__ import annotations

import contextlib
import math
import socket
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from distcollect.launch.local import LocalLauncher
from distcollect.node.admission import Admission
from distcollect.policy.supply import BuiltPolicy
from distcollect.supervise.fleet import Fleet
from distcollect.transport.messages import (
    Busy,
    Call,
    CloseFiles,
    Collect,
    Command,
    Event,
    Failed,
    Joined,
    LearnedLimits,
    Lost,
    NodeSpec,
    Notice,
    Result,
    ServerLoad,
    ServerReport,
    SharedWeights,
    Weights,
)
from distcollect.transport.pipe import socket_pair
from distcollect.transport.weights import SharedWeightsReceiver, WeightsSender
from distcollect.util.locks import released


@dataclass(kw_only=True, eq=False)
class _Server:
    """One device's server, through all its replacements."""

    report: ServerReport
    admission: Admission
    #: The workers' end, and the server's.
    door: tuple[socket.socket, socket.socket] = field(default_factory=socket_pair)
    #: Its workers that were ready before it first was. None after that.
    early: dict[int, Joined] | None = field(default_factory=dict)
    built_policy: BuiltPolicy | None = None


class ServedFleet(Fleet):
    """A fleet of workers that has a second fleet, of servers. Whoever uses it sees only the workers.

    A server gets no commands: its workers' requests name their version, which this keeps in shared memory until they
    have answered their credits. So a lost server is replaced without anybody's credit being taken back.

    Args:
        launcher: That of the workers.
        emit: Gets the workers' events, and the servers' reports, notices and failures.
        max_server_restarts: How often a server may be lost before it has answered the requests that were waiting.
        startup_timeout: See `Supervisor`.
        **options: The other arguments of `Fleet`, for the workers.
    """

    def __init__(
        self,
        *,
        launcher: LocalLauncher,
        emit: Callable[[Event], None],
        max_server_restarts: int,
        startup_timeout: float,
        **options: Any,
    ) -> None:
        self._emit_up = emit
        self._servers: list[_Server] = []  # by member of their fleet
        self._server_of: dict[int, _Server] = {}  # by worker, in the order of the members
        self._newest: SharedWeights | None = None
        #: The two ends of the way into shared memory, in the learner's process. A node has its versions there already.
        self._shared: tuple[WeightsSender, SharedWeightsReceiver] | None = None
        # The first keeps the events of both fleets in order. `emit` may send, which therefore takes only the second.
        self._order_lock, self._admission_lock = threading.RLock(), threading.RLock()
        launcher.door_of = lambda member: list(self._server_of.values())[member].door[0]
        super().__init__(launcher=launcher, emit=self._on_event_of_worker, startup_timeout=startup_timeout, **options)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(super().close)
            servers_launcher = LocalLauncher(None)
            servers_launcher.door_of = lambda member: self._servers[member].door[1]
            self._fleet_of_servers = Fleet(
                launcher=servers_launcher,
                emit=self._on_event_of_server,
                of_workers=True,
                max_restarts=max_server_restarts,
                startup_timeout=startup_timeout,
            )
            on_failure.pop_all()

    def add(self, specs: Sequence[NodeSpec]) -> None:
        with self._order_lock:
            known = len(self._servers)
            for spec in specs:
                self._assign(spec)
            for server in self._servers:
                self._report(server)
        first_specs = {self._server_of[spec.workers[0].id]: spec for spec in reversed(specs)}
        if new := [first_specs[server] for server in self._servers[known:]]:
            self._fleet_of_servers.add([_spec_of_server(spec) for spec in new])
        super().add([replace(spec, policy=None) for spec in specs])

    def _assign(self, spec: NodeSpec) -> None:
        [worker], serving = spec.workers, spec.serving
        assert serving is not None
        device = server_device(worker.device)
        if (server := next((each for each in self._servers if each.report.device == device), None)) is None:
            admission = Admission(newer_will_do=serving.newer_will_do)
            report = ServerReport(workers=(), device=device)
            self._servers.append(server := _Server(report=report, admission=admission))
        server.report = replace(server.report, workers=(*server.report.workers, worker.id))
        self._server_of[worker.id] = server

    def send(self, command: Command) -> None:
        if isinstance(command, Weights):
            sender, receiver = self._shared = self._shared or (WeightsSender(), SharedWeightsReceiver())
            *_, self._newest = map(receiver.add, sender.parts(command, large=True))
        elif isinstance(command, SharedWeights):
            self._newest = command
        else:
            self._admit_commands([command])

    def send_credits(self, credits: Iterable[Collect]) -> None:
        self._admit_commands(credits)

    def _admit_commands(self, commands: Iterable[Collect | Call | CloseFiles] = ()) -> None:
        with self._admission_lock:
            for command in commands:
                self._server_of[command.worker].admission.add(command, self._newest)
            for server in () if self._is_closing else self._servers:
                for released_command in server.admission.release(self._newest):
                    if isinstance(released_command, Collect):
                        super().send_credits([released_command])
                    else:
                        super().send(released_command)

    def share_limits(self, limits: LearnedLimits) -> bool:
        self._fleet_of_servers.share_limits(limits)
        return super().share_limits(limits)

    def describe(self, busy: set[int]) -> str:
        are_running = all(server.report.state == "running" for server in self._servers)
        return super().describe(busy) if are_running else self._fleet_of_servers.describe(set())

    def close(self) -> None:
        with released(self._order_lock, self._admission_lock), contextlib.ExitStack() as last:
            for end in (end for server in self._servers for end in server.door):
                last.callback(end.close)
            last.callback(self._fleet_of_servers.close)
            super().close()
        # A collector that has been shut down may be kept, but its shared memory should go.
        self._newest, self._shared = None, None

    # In the fleets' threads.

    def _on_event_of_worker(self, event: Event) -> None:
        if isinstance(event, Result):
            with self._admission_lock:
                self._server_of[event.worker].admission.finish(event.worker)
                self._admit_commands()
        if not isinstance(event, Joined | Lost):
            self._emit_up(event)
            return
        with self._order_lock:
            worker = event.worker if isinstance(event, Joined) else event.workers[0]
            server = self._server_of[worker]
            if isinstance(event, Lost):
                (server.early or {}).pop(worker, None)
                with self._admission_lock:
                    server.admission.lose(worker)
                    self._admit_commands()
                self._emit_up(event)
            elif server.early is None:
                self._report_ready(server, event)
            else:
                server.early[worker] = event

    def _report_ready(self, server: _Server, joined: Joined) -> None:
        with self._admission_lock:
            server.admission.join(joined.worker)
        self._emit_up(replace(joined, built_policy=server.built_policy))

    def _on_event_of_server(self, event: Event) -> None:
        match event:
            case Joined():
                self._on_server_ready(self._server_of[event.worker], event.built_policy)
            case ServerLoad():
                server = self._server_of[event.worker]
                self._fleet_of_servers.confirm([event.worker])
                self._report(server, load=server.report.load.plus(event))
            case Lost():
                self._on_server_lost(self._server_of[event.workers[0]], event)
            case Busy():
                self._emit_up(replace(event, is_server=True))
            case Failed():  # no one worker is to blame
                served = () if event.worker is None else self._server_of[event.worker].report.workers
                self._emit_up(replace(event, node=None, worker=None, served=served))
            case Notice() | LearnedLimits():
                self._emit_up(event)

    def _on_server_ready(self, server: _Server, built: BuiltPolicy | None) -> None:
        with self._order_lock:
            server.built_policy = built
            forms = () if built is None else built.catalogue.forms.values()
            server.admission.built_bytes = sum(math.prod(form.shape) * form.dtype.itemsize for form in forms)
            row = self._fleet_of_servers.report()[self._servers.index(server)]
            self._report(server, state="running", pid=row["pid"], built_policy=built)
            early, server.early = server.early or {}, None
            for joined in early.values():
                self._report_ready(server, joined)

    def _on_server_lost(self, server: _Server, lost: Lost) -> None:
        self._emit_up(Busy(worker=lost.workers[0], is_server=True))
        self._emit_up(Notice(text=f"{lost.reason}; replacing it"))
        self._report(server, state="lost", pid=None, restarts=server.report.restarts + 1)

    def _report(self, server: _Server, *, built_policy: BuiltPolicy | None = None, **changes: Any) -> None:
        with self._order_lock:
            server.report = replace(server.report, **changes)
            self._emit_up(replace(server.report, built_policy=built_policy))


def server_device(device: torch.device) -> str:
    """The same for all workers that share a server."""
    return "cpu" if device.type == "cpu" else f"{device.type}:{device.index or 0}"


def _spec_of_server(spec: NodeSpec) -> NodeSpec:
    """It goes by the number of its first worker."""
    return replace(spec, workers=(replace(spec.workers[0], factory=None),), is_server=True)
