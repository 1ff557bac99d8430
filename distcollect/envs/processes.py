"""The processes of a `ParallelEnv`, and calls of their methods.

They have no supervisor and no heartbeats, as workers do, because each step waits for a round trip to them.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import multiprocessing
import os
import pickle
import socket
import time
import traceback
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from select import POLLIN, poll
from typing import Any

import cloudpickle

from distcollect.envs.errors import FAILURES, EnvProcessLost, blame_env, env_raised, raised_by_env
from distcollect.util import forkserver, shutdown
from distcollect.util.devices import dump_result
from distcollect.util.errors import WorkerError
from distcollect.util.forks import keep_from_forks
from distcollect.util.pickling import serialize
from distcollect.util.waiting import next_notice
from distcollect.util.warning_relay import SeenWarnings, Warned, WarningRelay

log = logging.getLogger("distcollect")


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
        self.close = weakref.finalize(self, _end_processes, os.getpid(), self._pipes, self._processes)
        for _ in range(count):
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                self._processes.append(forkserver.Process(target, fd=theirs.fileno()))
            self._pipes.append(ours)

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
            ending = self._processes[i].wait(2)
            self.close()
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
            log.warning("waited %.0f s for env %d of a ParallelEnv to finish its %s", waited, i, method)
        return self._pipes[i].recv()


def _end_processes(owner: int, pipes: list[Connection], processes: list[forkserver.Process]) -> None:
    if os.getpid() != owner:
        return
    began, cut_short = time.monotonic(), []
    try:
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(socket.socket(fileno=os.dup(pipe.fileno()))) for pipe in pipes]
            for each in sockets:
                each.shutdown(socket.SHUT_WR)
            have_stopped = [_hangs_up(each, deadline=began + shutdown.STOP_SECONDS) for each in sockets]
        for i, (process, has_stopped) in enumerate(zip(processes, have_stopped, strict=True)):
            if not has_stopped and not process.wait():
                cut_short.append(shutdown.did_not_stop(f"env {i} of a ParallelEnv"))
            elif not process.wait(began + shutdown.CLOSE_SECONDS - time.monotonic()):
                cut_short.append(shutdown.did_not_close(f"env {i} of a ParallelEnv"))
    finally:
        for pipe in pipes:
            pipe.close()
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


def serve(target: object, fd: int) -> None:
    """Answer calls of `target`'s methods until the other end closes the pipe."""
    relay = WarningRelay()
    relay.start(also_show=False)
    with Connection(fd) as pipe, contextlib.suppress(EOFError, ConnectionError):
        keep_from_forks(pipe)
        while True:
            request, method = pipe.recv_bytes(), None
            try:
                method, arguments = pickle.loads(request)
                reply = dump_result(getattr(target, method)(**arguments))
            except (*FAILURES, KeyboardInterrupt) as error:  # a terminal's Ctrl-C does not reach this process group
                reply = pickle.dumps(_describe(error, in_step_or_reset=method in ("step", "reset")))
            for warned in relay.take():
                pipe.send(warned)
            pipe.send_bytes(reply)
    relay.stop()


def _describe(error: BaseException, *, in_step_or_reset: bool) -> _Raised:
    by_env = in_step_or_reset and raised_by_env(error)
    text = "".join(traceback.format_exception(error))
    if by_env and hasattr(error, "__notes__"):  # the text is to end with the error itself, not with a note
        text += str(env_raised(error))
    return _Raised(traceback=text, by_env=by_env)
