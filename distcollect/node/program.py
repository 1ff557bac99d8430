"""A node's main program. Each worker of a node that has several runs it too, and so does a policy server."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from distcollect.launch.local import LocalLauncher
from distcollect.loop.errors import EnvProcessLost, EnvRaised
from distcollect.node.bundler import Bundler
from distcollect.node.call_watch import CallWatch
from distcollect.node.served_fleet import ServedFleet
from distcollect.node.server import Inference, PolicyServer
from distcollect.process import descendants, forkserver, shutdown
from distcollect.process.devices import use_device
from distcollect.process.hardware import (
    PYTHON_VERSION,
    require_device,
    reserve_descriptors,
    share_cpus,
    share_memory,
    start_thread,
)
from distcollect.process.warning_relay import WarningRelay
from distcollect.supervise.fleet import Fleet
from distcollect.supervise.report import unreachable_marker
from distcollect.supervise.supervisor import TIME_LIMIT_WARNING
from distcollect.supervise.vocabulary import LaunchId
from distcollect.transport import pipe
from distcollect.transport.channel import Channel
from distcollect.transport.control import Control
from distcollect.transport.links.base import LinkSettings
from distcollect.transport.links.streams import CallingStreams, Streams
from distcollect.transport.listener import Credentials, connect
from distcollect.transport.messages import (
    Close,
    Closed,
    Closing,
    Command,
    Credits,
    Event,
    Failed,
    Heartbeat,
    Hello,
    LearnedLimits,
    Leaving,
    LinkSpec,
    NodeSpec,
    Notice,
    Retiring,
    WeightsPart,
)
from distcollect.transport.weights import SharedWeightsReceiver, WeightsReceiver
from distcollect.util import private_folder
from distcollect.util.errors import LaunchError, WorkerError, headline, is_final
from distcollect.worker.worker import Worker

_GRACE_SECONDS = 1.5  # for the main thread to begin closing, once the supervisor is gone
_DESCRIPTORS_OF_A_LINK = 22  # RPC's, which takes the most
_SIGNAL_CHECK_SECONDS = 0.5  # the longest that an idle main thread leaves a signal unhandled


def main(run_dir: str, node: str, incarnation: str) -> None:
    """The entry point under SLURM."""
    if "SLURM_JOB_ID" not in os.environ:
        sys.exit("the command in slurm_kwargs' python must pass the environment on, which --cleanenv does not")
    id = LaunchId(int(node) + int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)), int(incarnation))
    try:
        credentials = Credentials.load(Path(run_dir))
    except FileNotFoundError:
        sys.exit(f"the run in {run_dir} has ended, or this host cannot see that folder")
    except private_folder.SwappedFolder as error:
        sys.exit(str(error))
    gc.freeze()  # so that `wind_up` need not search the imported modules
    forkserver.become_template()
    run(credentials, *id, on_unreachable=lambda: private_folder.write(Path(run_dir, unreachable_marker(id)), b""))


def run_with_door(door: int, credentials: Credentials, node: int, incarnation: int) -> NoReturn:
    """The entry point of a policy server, and of its workers."""
    run(credentials, node, incarnation, door=pipe.private(socket.socket(fileno=door)))


def run(
    credentials: Credentials,
    node: int,
    incarnation: int,
    on_unreachable: Callable[[], None] = lambda: None,
    door: socket.socket | None = None,
) -> NoReturn:
    """Join the supervisor, and serve it until it hangs up."""
    # A warning of the time limit stays pending until there is somebody to tell.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    faulthandler.enable()
    sys.setswitchinterval(0.001)  # or a busy env would hold up each message, several times, for 5 ms
    hello = Hello(
        host=socket.gethostname(), pid=os.getpid(), slurm_host=os.environ.get("SLURMD_NODENAME"), python=PYTHON_VERSION
    )
    try:
        control = Control(connect(credentials, node, incarnation))
        control.send(hello)
        spec: NodeSpec = control.receive()
    except LaunchError as error:
        print(f"node {node} cannot join: {error}", file=sys.stderr)
        with contextlib.suppress(OSError):
            on_unreachable()
        _exit(1)
    except ConnectionError:
        print(f"node {node} cannot join: it was turned away", file=sys.stderr)
        _exit(1)
    _Node(control, spec, CallingStreams(credentials, node=node, incarnation=incarnation), door).serve()


def _exit(code: int) -> NoReturn:
    # Not through the interpreter's exit, which would wait for threads that wait in torch or in an env.
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    with contextlib.suppress(OSError):
        descendants.kill_marked(descendants.mark_of(os.getpid()))  # the fork server may not outlive this process
    os._exit(code)


def _log(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # an env may have closed or replaced the stream
        print(text, file=sys.stderr)


class _Stop(BaseException):
    """Unwinds the main thread, from inside an env if need be."""


class _Node:
    """The main thread carries out commands. Others read them, send heartbeats, and watch the supervisor's host."""

    def __init__(self, control: Control, spec: NodeSpec, streams: Streams, door: socket.socket | None) -> None:
        self._control, self._spec, self._streams, self._door = control, spec, streams, door
        self._is_its_own_worker = spec.is_its_own_worker
        self._inbox: queue.SimpleQueue[Command | LearnedLimits] = queue.SimpleQueue()
        self._target: Worker | Fleet | PolicyServer | None = None
        self._launcher: LocalLauncher | None = None
        self._watch = CallWatch(
            worker=spec.workers[0].id, limits=spec.limits, is_served=door is not None and not spec.is_server
        )
        self._was_warned = self._is_stopping = self._is_closing = self._was_asked_to_close = False
        self._supervisor_is_gone = threading.Event()
        self._pid = os.getpid()
        self._wake_heartbeats = threading.Event()
        self._warnings = WarningRelay()
        self._warnings_lock = threading.Lock()

    def serve(self) -> NoReturn:
        try:
            self._set_up()
            try:
                self._target = self._start_workers()
                while not self._is_stopping:  # user code may swallow `_Stop`, as compiled code does
                    self._carry_out(self._next_command())
            except BaseException as error:  # an env may raise anything, such as asyncio.CancelledError
                self._watch.abandon()
                if not self._is_stopping:
                    self._report_and_wait(self._explain(error))
        except _Stop:
            pass
        finally:
            self._is_stopping = True
            with contextlib.suppress(BaseException):
                self._close()
            _exit(0)

    def _carry_out(self, command: Command | LearnedLimits | Inference) -> None:
        assert self._target is not None
        if isinstance(command, LearnedLimits):
            assert isinstance(self._target, Fleet)
            self._target.share_limits(command)
        elif isinstance(self._target, Fleet):
            self._target.send(command)  # type: ignore[arg-type]
        else:
            self._watch.begin(command)
            self._target.send(command)  # type: ignore[arg-type]
            self._watch.finish(command)

    def _next_command(self) -> Command | LearnedLimits | Inference:
        """Waits in short turns, since Python overlooks a signal that comes just before a wait until that wait ends."""
        while not self._was_asked_to_close:
            if isinstance(self._target, PolicyServer):
                if inference := self._target.take(timeout=_SIGNAL_CHECK_SECONDS):
                    return inference
                continue
            with contextlib.suppress(queue.Empty):
                return self._inbox.get(timeout=_SIGNAL_CHECK_SECONDS)
        self._is_stopping = True  # no signal did this, as when an env has its own handler
        raise _Stop

    def _close(self) -> None:
        self._is_closing = True
        self._watch.abandon()
        self._answer(Closing())
        try:
            if self._target is not None:
                self._target.close()
        except BaseException as error:
            _log(traceback.format_exc())
            self._answer(Notice(text=f"close() raised {error!r}"))
        shutdown.wind_up()
        self._target = None
        gc.collect()  # an env may finish its files only when it is destroyed
        if self._was_asked_to_close:
            self._pass_on_warnings()
            self._answer(Closed())
            self._supervisor_is_gone.wait()  # it takes the link down first

    def _answer(self, message: Closing | Notice | Closed) -> None:
        if self._was_asked_to_close:
            with contextlib.suppress(OSError):
                self._control.send(message)

    def _set_up(self) -> None:
        spec = self._spec
        settings = LinkSettings(
            spec=spec.link,
            timeout=spec.limits.heartbeat_timeout,
            node_device=spec.workers[0].device,
            is_supervisor=False,
            streams=self._streams,
        )
        try:
            reserve_descriptors(needed=_DESCRIPTORS_OF_A_LINK, wanted=256, purpose="a node's connections")
            self._start_helper(self._watch_supervisors_host)
            self._channel = Channel(self._control, settings)
            self._bundler = Bundler(send=self._emit, allocate=self._channel.link.allocate)
            signal.signal(signal.SIGTERM, self._on_sigterm)
            signal.signal(signal.SIGUSR2, self._on_time_limit_warning)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
            self._start_helper(self._read_commands)
            self._start_helper(self._send_heartbeats)
        except Exception as error:
            traceback.print_exc()
            if isinstance(error, ValueError | ImportError | LaunchError):  # a replacement would fare no better
                with contextlib.suppress(OSError):
                    self._control.send(Failed(error=LaunchError, message=str(error), stage="data plane"))
            _exit(1)

    def _start_workers(self) -> Worker | Fleet | PolicyServer:
        spec = self._spec
        share_cpus(spec.neighbours)
        share_memory(spec.neighbours)
        if self._is_its_own_worker:
            self._warnings.start(also_show=spec.has_log)
            assert spec.context is not None
            use_device(
                require_device("device", spec.workers[0].device)
            )  # before the script's imports, which may render
            pickle.loads(spec.context).apply()
            if spec.is_server:
                assert self._door is not None
                return PolicyServer(spec, self._door, self._emit)
            return Worker(spec, self._emit, self._channel.link.allocate, door=self._door)
        self._launcher = LocalLauncher(None)
        make_fleet: Callable[..., Fleet] = Fleet
        if spec.serving is not None:
            make_fleet = functools.partial(ServedFleet, max_server_restarts=spec.serving.max_restarts)
        fleet = make_fleet(
            launcher=self._launcher,
            emit=self._bundler.emit,
            of_workers=True,
            max_restarts=None,
            startup_timeout=spec.limits.startup_timeout,
        )
        fleet.add(
            [replace(spec, workers=(each,), link=LinkSpec("shm"), isolate_workers=False) for each in spec.workers]
        )
        return fleet

    def _explain(self, error: BaseException) -> Failed | Leaving:
        """What to tell the supervisor about the exception that is being handled."""
        fails_its_task = False
        if isinstance(self._target, Worker) and self._spec.storage is not None and not is_final(error):
            fails_its_task = True
            self._target.close_files()
        if isinstance(error, EnvProcessLost):
            return Leaving(reason=str(error), planned=self._was_warned)
        _log(trace := traceback.format_exc())
        if isinstance(error, LaunchError) and not self._is_its_own_worker:  # it could not start its workers
            return Failed(error=LaunchError, message=error.message, stage=error.stage)
        what = headline(error.__cause__ if isinstance(error, EnvRaised) and error.__cause__ else error)
        if fails_its_task or (isinstance(error, EnvRaised) and self._spec.limits.on_env_error == "restart"):
            reason = f"{'its env' if isinstance(error, EnvRaised) else 'it'} raised {what}"
            return Leaving(reason=reason, traceback=trace, planned=fails_its_task and self._was_warned)
        return Failed(error=WorkerError, message=what, stage="user code", traceback=trace)

    def _emit(self, event: Event | Leaving) -> None:
        if isinstance(event, Failed) and self._was_warned:
            # The warning goes to every process of the job, and kills an env's own programs.
            event = Leaving(reason=TIME_LIMIT_WARNING, planned=True)
        elif isinstance(event, Failed) and event.served and not event.traceback and event.error is WorkerError:
            event = Leaving(reason=event.message)  # its server keeps dying, and may fare better on another host
        if threading.current_thread() is threading.main_thread():  # files are closed while a step may be stuck
            self._watch.pause()
        try:
            self._pass_on_warnings()
            self._channel.send(event)
        except (OSError, RuntimeError) as error:  # the link broke; no fault of the user's code
            _log(f"the link to the learner broke: {error}")
            self._control.hang_up()

    def _pass_on_warnings(self) -> None:
        with self._warnings_lock:
            for warned in self._warnings.take():
                self._control.send(Notice(text=str(warned), warned=warned))

    def _report_and_wait(self, last_message: Failed | Leaving) -> None:
        """The supervisor answers by hanging up, which stops this thread."""
        self._emit(last_message)
        while not self._is_stopping:
            time.sleep(1)

    # The helper threads.

    def _start_helper(self, loop: Callable[[], None]) -> None:
        start_thread(threading.Thread(target=self._stop_after, args=(loop,), daemon=True))

    def _stop_after(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:
            if cause := self._broken_seal() or (None if isinstance(error, ConnectionError) else error):
                _log(f"lost the learner: {cause!r}")
        self._supervisor_is_gone.set()
        self._stop_main_thread()
        time.sleep(_GRACE_SECONDS)
        if self._is_closing:  # SLURM allows its KillWait after a preemption or a cancellation
            time.sleep(shutdown.CLOSE_SECONDS)
        _exit(0)

    def _broken_seal(self) -> Exception | None:
        """A relay that meets one only hangs up, and the supervisor then does."""
        return self._channel.link.broken_seal() if hasattr(self, "_channel") else None

    def _stop_main_thread(self) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _read_commands(self) -> None:
        weights = WeightsReceiver() if self._is_its_own_worker else SharedWeightsReceiver()
        while True:
            try:
                message = self._channel.unwrap(self._control.receive(), weights.places)
                if isinstance(message, WeightsPart):
                    message = weights.add(message)
            except MemoryError as error:  # a replacement would fare no better
                self._control.send(Failed(error=MemoryError, message=str(error), stage="data plane"))
                raise
            if isinstance(message, Close):
                self._was_asked_to_close = True
                self._stop_main_thread()
            elif isinstance(message, LearnedLimits) and self._is_its_own_worker:
                self._watch.hear(message)
            elif isinstance(message, Credits):
                self._bundler.expect(message.each)
                for credit in message.each:
                    self._inbox.put(credit)
            elif message is not None:
                self._inbox.put(message)

    def _send_heartbeats(self) -> None:
        has_passed_on_warning = False
        while True:
            if self._was_warned and not has_passed_on_warning:
                has_passed_on_warning = True
                self._control.send(Retiring(workers=tuple(worker.id for worker in self._spec.workers)))
            self._control.send(Heartbeat())
            self._pass_on_warnings()  # a fragment may be a long time coming
            if self._is_its_own_worker and not self._is_closing:
                for message in self._watch.look():
                    self._control.send(message)
            self._wake_heartbeats.wait(self._watch.interval)
            self._wake_heartbeats.clear()
            if self._was_asked_to_close and not self._is_stopping:  # the signal came just before a wait in an env
                self._stop_main_thread()

    def _watch_supervisors_host(self) -> None:
        """In a thread of its own, because every other one may be waiting to send or to receive."""
        while (seconds := self._control.seconds_out_of_reach()) < max(self._spec.limits.heartbeat_timeout, 5):
            time.sleep(1)
        raise TimeoutError(f"its host has not answered for {seconds:.0f} s")

    # Signals.

    def _on_time_limit_warning(self, *_: object) -> None:
        if os.getpid() == self._pid and not self._was_warned:
            self._was_warned = True
            self._wake_heartbeats.set()

    def _on_sigterm(self, *_: object) -> None:
        if os.getpid() != self._pid:  # a process that an env forked
            os._exit(1)
        if not self._was_asked_to_close:
            self._control.hang_up()
            if self._launcher is not None:  # SLURM signals its workers too, and they then close by themselves
                self._launcher.patience = shutdown.CLOSE_SECONDS
        if not self._is_stopping:
            self._is_stopping = True
            if not self._control.is_sending_in_this_thread():  # a message is the last thing that a command does
                raise _Stop
