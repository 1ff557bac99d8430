"""A node's main program. Each worker of a node that has several runs it too."""

from __future__ import annotations

import collections
import contextlib
import faulthandler
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from distcollect import forkserver
from distcollect.envs.parallel import EnvProcessLost
from distcollect.errors import LaunchError, WorkerError
from distcollect.fleet import Fleet
from distcollect.hardware import share_cpus
from distcollect.launch.local import LocalLauncher
from distcollect.transport.channel import STALLED, Channel
from distcollect.transport.control import Control
from distcollect.transport.door import Invitation, dial
from distcollect.transport.messages import (
    Credit,
    Event,
    Failed,
    Fragment,
    Heartbeat,
    Hello,
    Job,
    Leaving,
    LinkSpec,
    Lost,
)
from distcollect.worker import Worker

_TIME_IS_UP = Leaving("SLURM warned of its time limit", planned=True)
_GRACE = 1.5  # seconds for envs to close


def main(run_dir: str, node: str, incarnation: str) -> None:
    """The entry point under SLURM."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        invitation = Invitation.load(Path(run_dir))
    except FileNotFoundError:
        sys.exit(f"the run in {run_dir} has ended, or this host cannot see that folder")
    forkserver.become_template()
    run(invitation, int(node) + int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)), int(incarnation))


def run(invitation: Invitation, node: int, incarnation: int) -> NoReturn:
    faulthandler.enable()
    sys.setswitchinterval(0.001)  # or a busy env would hold up each message, several times, for 5 ms
    try:
        control = dial(invitation, node, incarnation)
        control.send(Hello(socket.gethostname(), os.getpid()))
        job = control.receive()
    except (LaunchError, ConnectionError) as error:
        print(
            f"node {node} cannot join: {error if isinstance(error, LaunchError) else 'it was turned away'}",
            file=sys.stderr,
        )
        _exit(1)
    control.expect_acknowledgement(max(job.limits.heartbeat_timeout, 5))
    try:
        channel = Channel(control, job, supervisor=False)
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, ValueError | LaunchError):
            with contextlib.suppress(OSError):
                control.send(Failed(LaunchError, str(error)))
        _exit(1)
    _Node(control, channel, job).serve()


def _exit(code: int) -> NoReturn:
    # Not through the interpreter's exit, which would wait for threads that wait in torch or in an env.
    with contextlib.suppress(OSError, RuntimeError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)


class _Stop(BaseException):
    """Unwinds the main thread, from inside an env if need be."""


class _Node:
    """The main thread carries out orders; one thread reads them, and one sends heartbeats and watches the time."""

    def __init__(self, control: Control, channel: Channel, job: Job) -> None:
        self._control, self._channel, self._job = control, channel, job
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._owed: collections.Counter[int] = collections.Counter()
        self._owed_lock = threading.Lock()
        self._busy_since: float | None = None
        self._retiring = self._stopping = False
        self._pid = os.getpid()

    def serve(self) -> NoReturn:
        crew: Worker | Fleet | None = None
        try:
            signal.signal(signal.SIGTERM, self._on_sigterm)
            signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "_retiring", True))
            for target in (self._read, self._beat):
                threading.Thread(target=self._until_cut_off, args=(target,), daemon=True).start()
            try:
                crew = self._gather_crew()
                while True:
                    self._carry_out(crew, self._inbox.get())
            except EnvProcessLost as error:
                self._say_last(Leaving(str(error)))
            except (Exception, SystemExit):
                self._say_last(Failed(WorkerError, traceback.format_exc()))
        except _Stop:
            pass
        finally:
            self._stopping = True
            with contextlib.suppress(BaseException):
                if crew is not None:
                    crew.close()
            _exit(0)

    def _gather_crew(self) -> Worker | Fleet:
        job = self._job
        share_cpus(job.neighbours)
        if len(job.workers) == 1:
            job.context.apply()
            return Worker(job, self._emit, self._channel.link.allocate)
        fleet = Fleet(LocalLauncher(None), self._emit, noun="worker")
        fleet.add([replace(job, workers=(worker,), link=LinkSpec("shm")) for worker in job.workers])
        return fleet

    def _carry_out(self, crew: Worker | Fleet, order: Any) -> None:
        if isinstance(order, Credit):
            with self._owed_lock:
                if self._retiring:
                    return
                self._owed[order.worker] += 1
        self._busy_since = time.monotonic()
        crew.send(order)
        self._busy_since = None

    def _emit(self, event: Event | Leaving) -> None:
        if isinstance(event, Failed) and self._retiring:
            event = _TIME_IS_UP  # the warning goes to every process of the job, and kills an env's own programs
        self._busy_since = None  # waiting for the learner is not being stuck
        try:
            self._channel.send(event)
        except (OSError, RuntimeError) as error:  # the link broke; no fault of the user's code
            print(f"the link to the learner broke: {error}", file=sys.stderr)
            self._control.hang_up()
        with self._owed_lock:
            if isinstance(event, Fragment):
                self._owed[event.worker] -= 1
            for worker in event.workers if isinstance(event, Lost) else ():
                del self._owed[worker]

    def _say_last(self, message: Failed | Leaving) -> None:
        """Report, and wait for the supervisor to hang up, which stops this thread."""
        if isinstance(message, Failed):
            print(message.text, file=sys.stderr)
        self._emit(message)
        while True:
            time.sleep(1)

    def _read(self) -> None:
        while True:
            self._inbox.put(self._channel.unwrap(self._control.receive()))

    def _beat(self) -> None:
        limits = self._job.limits
        interval = min(1, limits.heartbeat_timeout / 5, (limits.fragment_timeout or 5) / 5)
        while True:
            busy_since = self._busy_since
            with self._owed_lock:
                drained = self._retiring and not +self._owed
            if drained:
                self._control.send(_TIME_IS_UP)
            elif self._channel.stalled():
                self._control.send(Leaving(STALLED))
            elif busy_since and limits.fragment_timeout and time.monotonic() - busy_since > limits.fragment_timeout:
                frame = sys._current_frames()[threading.main_thread().ident or 0]
                where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                self._control.send(
                    Leaving(f"it was stuck at {where} for fragment_timeout={limits.fragment_timeout:g} s")
                )
            else:
                self._control.send(Heartbeat())
            time.sleep(interval)

    def _until_cut_off(self, loop: Any) -> None:
        try:
            loop()
        except Exception as error:
            if not isinstance(error, ConnectionError):
                print(f"lost the learner: {error!r}", file=sys.stderr)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(_GRACE)
        _exit(0)

    def _on_sigterm(self, *_: object) -> None:
        if os.getpid() != self._pid:  # a process that an env forked
            os._exit(1)
        self._control.hang_up()
        if not self._stopping:
            self._stopping = True
            raise _Stop
