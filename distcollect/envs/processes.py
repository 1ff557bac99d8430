"""The processes of a `ParallelEnv`, and calls of their methods.

They have no supervisor and no heartbeats, as workers do, because each step waits for a round trip to them.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import multiprocessing.reduction
import os
import pickle
import signal
import socket
import threading
import time
import traceback
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from select import POLLIN, poll
from types import FrameType
from typing import Any

import cloudpickle

from distcollect.loop.errors import FAILURES, EnvProcessLost, blame_env, env_raised, raised_by_env
from distcollect.process import forkserver, shutdown, stacks
from distcollect.process.descendants import keep_from_forks
from distcollect.process.devices import dump_result
from distcollect.process.hardware import reserve_descriptors, start_thread
from distcollect.process.warning_relay import SeenWarnings, Warned, WarningRelay
from distcollect.shipping.pickling import serialize
from distcollect.util.errors import WorkerError
from distcollect.util.waiting import next_notice

log = logging.getLogger("distcollect")
#: A process's pipe, its lifeline, the socket on which it says where it is, and one more while it is closed.
_DESCRIPTORS_PER_PROCESS = 4
#: A heartbeat may be waiting for that answer.
_WHERE_SECONDS = 0.25
_LONGEST_ANSWER = 1 << 16


@dataclass(frozen=True, kw_only=True)
class _Raised:
    """The reply to a call that raised."""

    traceback: str
    by_env: bool


class EnvProcesses:
    """`count` processes that run `target`, a "module:function" that passes its `fd` to `serve`.

    Their warnings are shown in this process, less those that have been `seen`.
    """

    def __init__(self, target: str, *, count: int, seen: SeenWarnings) -> None:
        self._pipes: list[Connection] = []
        self._processes: list[forkserver.Process] = []
        self._warnings = seen
        self._was_interrupted = False
        self._locators: list[socket.socket] = []
        self.close = weakref.finalize(self, _end_processes, os.getpid(), self._pipes, self._locators, self._processes)
        needed = _DESCRIPTORS_PER_PROCESS * count
        purpose = f"the {count} envs of a ParallelEnv"
        reserve_descriptors(needed=needed, wanted=needed + 256, purpose=purpose, otherwise="use fewer envs")
        for _ in range(count):
            ours, theirs = multiprocessing.Pipe()
            locator, their_locator = socket.socketpair(type=socket.SOCK_SEQPACKET)
            locator.settimeout(_WHERE_SECONDS)
            with theirs, their_locator:
                multiprocessing.reduction.send_handle(ours, their_locator.fileno(), None)
                self._processes.append(forkserver.Process(target, fd=theirs.fileno()))
            self._pipes.append(ours)
            self._locators.append(locator)

    def ask(self, method: str, arguments: Mapping[int, Mapping[str, Any]]) -> dict[int, Any]:
        """Call `method` at the same time in each process that has keyword `arguments`, and wait for the results."""
        if self._was_interrupted or not self.close.alive:
            raise WorkerError("this ParallelEnv was interrupted or lost a process: close() it to start again")
        # Only a call has arguments of the user's, and the plain pickler is quicker on every step.
        dump = functools.partial(serialize, "an argument") if method == "call" else cloudpickle.dumps
        requests = {i: dump((method, own)) for i, own in arguments.items()}
        replies = {}
        try:
            for i, request in requests.items():
                self._pipes[i].send_bytes(request)
            for i in requests:
                while type(reply := self._reply(i, method)) is Warned:
                    if self._warnings.is_new(reply):
                        reply.show()
                replies[i] = reply
        except (EOFError, ConnectionError):
            self.close()
            ending = self._processes[i].wait()
            raise EnvProcessLost(f"the process of env {i} in a ParallelEnv ended: {ending}") from None
        except BaseException as ending:  # a reply left unread would be taken for the next one
            self._was_interrupted = True
            if isinstance(ending, Exception | KeyboardInterrupt):  # a worker that is told to stop must first say so
                self.close()
            raise
        for i, reply in replies.items():
            if isinstance(reply, _Raised):
                error = WorkerError(f"env {i} of a ParallelEnv raised:", remote_traceback=reply.traceback)
                if reply.by_env:
                    blame_env(error, place=f"env {i} of a ParallelEnv")
                raise error
        return replies

    def _reply(self, i: int, method: str) -> Any:
        poller = poll()  # much quicker than the pipe's own
        poller.register(self._pipes[i], POLLIN)
        waited = 0.0
        while not poller.poll(1000 * next_notice(waited)):
            waited += next_notice(waited)
            log.warning(
                "waited %.0f s for env %d of a ParallelEnv to finish its %s%s", waited, i, method, self.where(i)
            )
        return self._pipes[i].recv()

    def where(self, i: int) -> str:
        """Where process `i` is, to be appended. It is empty if that is frozen or holds the GIL. For any thread."""
        question = os.urandom(8)  # the answer to an earlier one may have come late
        with contextlib.suppress(OSError):
            self._locators[i].send(question)
            while answer := self._locators[i].recv(_LONGEST_ANSWER):
                if answer.startswith(question):
                    return " " + answer.removeprefix(question).decode(errors="replace")
        return ""


def locate(stack: list[FrameType]) -> str:
    """Where this stack is. If it waits for a process of a `ParallelEnv`, that one is asked."""
    for frame in stack:
        if frame.f_code is EnvProcesses._reply.__code__:
            processes, i = frame.f_locals["self"], frame.f_locals["i"]
            return f"of env {i} of a ParallelEnv{processes.where(i)}"
    return stacks.describe(stack)


def _watch_main_thread(locator: socket.socket, pipe: Connection) -> None:
    """Say where it is whenever asked. At the end, interrupt a call that goes on, so that the env is closed."""
    with locator, contextlib.suppress(OSError):
        while question := locator.recv(_LONGEST_ANSWER):
            locator.send(question + locate(stacks.main_stack()).encode(errors="replace"))
    time.sleep(shutdown.STOP_SECONDS / 2)
    if not pipe.closed:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _end_processes(
    owner: int, pipes: list[Connection], locators: list[socket.socket], processes: list[forkserver.Process]
) -> None:
    if os.getpid() != owner:
        return
    began, cut_short = time.monotonic(), []
    try:
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(socket.socket(fileno=os.dup(pipe.fileno()))) for pipe in pipes]
            for each in (*sockets, *locators):
                each.shutdown(socket.SHUT_WR)
            have_stopped = [_hangs_up(each, deadline=began + shutdown.STOP_SECONDS) for each in sockets]
        for i, (process, has_stopped) in enumerate(zip(processes, have_stopped, strict=True)):
            if not has_stopped and not process.wait():
                cut_short.append(shutdown.did_not_stop(f"env {i} of a ParallelEnv"))
            elif not process.wait(began + shutdown.CLOSE_SECONDS - time.monotonic()):
                cut_short.append(shutdown.did_not_close(f"env {i} of a ParallelEnv"))
    finally:
        for pipe, locator in zip(pipes, locators, strict=False):
            pipe.close()
            locator.close()
        forkserver.stop_all(processes, grace=0)
    for text in cut_short:
        Warned(text=text, category=RuntimeWarning, filename=__file__, lineno=0).show()


def _hangs_up(pipe: socket.socket, *, deadline: float) -> bool:
    """Whether the other end leaves `serve` in time. Any reply that it was still sending is dropped."""
    try:
        while True:
            pipe.settimeout(max(deadline - time.monotonic(), 0.001))
            if not pipe.recv(1 << 20):
                return True
    except OSError as error:
        return isinstance(error, ConnectionError)


class _Terminated(BaseException):
    """Unwinds a process that got SIGTERM, as all of a preempted job's do, so that it closes its env."""


def _on_sigterm(owner: int, pipe: Connection, *_: object) -> None:
    if os.getpid() != owner:  # a process that the env forked
        os._exit(1)
    if not pipe.closed:  # or else the env is being closed already
        raise _Terminated


def serve(target: object, fd: int) -> None:
    """Answer calls of `target`'s methods until the other end closes the pipe, or SIGTERM comes."""
    relay = WarningRelay()
    relay.start(also_show=False)
    with contextlib.suppress(EOFError, ConnectionError, _Terminated), Connection(fd) as pipe:
        keep_from_forks(pipe)
        signal.signal(signal.SIGTERM, functools.partial(_on_sigterm, os.getpid(), pipe))
        locator = socket.socket(fileno=multiprocessing.reduction.recv_handle(pipe))
        locator.set_inheritable(False)
        start_thread(threading.Thread(target=_watch_main_thread, args=(locator, pipe), daemon=True))
        while True:
            request = pipe.recv_bytes()
            try:
                method, arguments = pickle.loads(request)
                reply = dump_result(getattr(target, method)(**arguments))
            except (*FAILURES, KeyboardInterrupt) as error:  # a terminal's Ctrl-C does not reach this process group
                reply = pickle.dumps(_describe(error))
            for warned in relay.take():
                pipe.send(warned)
            pipe.send_bytes(reply)
    relay.stop()


def _describe(error: BaseException) -> _Raised:
    by_env = raised_by_env(error)
    text = "".join(traceback.format_exception(error))
    if by_env and hasattr(error, "__notes__"):  # the text is to end with the error itself, not with a note
        text += str(env_raised(error))
    return _Raised(traceback=text, by_env=by_env)
