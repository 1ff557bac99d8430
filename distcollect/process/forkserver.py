"""Starts local processes from one preloaded server, so that they don't each import torch.

The server has run none of the user's code. Its children share it with their own children, and it
ends with its last lease. Each child hangs on a lifeline, a socket held by the process that asked for
it: when that closes, for whatever reason, the server kills the child and all that it has started.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from distcollect.process import descendants
from distcollect.process.shutdown import forget_exit_handlers
from distcollect.process.surroundings import SearchPath, Surroundings
from distcollect.process.warning_relay import forgive_failed_output
from distcollect.util import private_folder
from distcollect.util.seeding import seed_globals, take_over_generators

# Before anything is imported: one BLAS thread for each process, and a CUDA check that leaves fork usable.
_FORKABLE = {"OPENBLAS_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
# On a lifeline the server says that the child has started, and later how it ended.
_STARTED = "started "
_ORPHANED = "its fork server ended"


def python_command(target: str, *args: str, forkable: bool = True) -> list[str]:
    """The command that calls a "module:function" in a new interpreter, which imports from this one's `sys.path`.

    The function starts with SIGUSR2 blocked, and unblocks it once it has a handler. That signal is SLURM's warning of
    the time limit, and would otherwise kill a process that is still importing torch.
    """
    version = tuple(sys.version_info[:2])
    mismatch = "this is Python %d.%d, but the script runs {}.{}: use one version on every host".format(*version)
    code = (
        f"import sys; sys.version_info[:2] == {version} or sys.exit({mismatch!r} % sys.version_info[:2]); "
        f"{SearchPath.capture().as_code()}; sys.path += {{sys.argv[1]}} - {{*sys.path}}; "
        "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2]); "
        f"import os, pkgutil; os.environ.update({_FORKABLE if forkable else {}} | os.environ); "
        "pkgutil.resolve_name(sys.argv[2])(*sys.argv[3:])"
    )
    return [sys.executable, "-u", "-c", code, str(Path(__file__).parents[2]), target, *args]


class _Client:
    """This process's connection to its server."""

    def __init__(self, requests: socket.socket | None = None) -> None:
        self.lock = threading.RLock()
        self.requests = requests
        self.server: subprocess.Popen[bytes] | None = None
        self.leases = 0

    def request(self, fds: list[int]) -> None:
        with self.lock:
            if self.requests is not None:
                with contextlib.suppress(ConnectionError):  # somebody killed the server: start another
                    socket.send_fds(self.requests, [b"+"], fds)
                    return
                self.stop()
            self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                self.server = subprocess.Popen(
                    python_command(f"{__name__}:_main", str(theirs.fileno()), str(os.getpid())),
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the learner alone
                )
            socket.send_fds(self.requests, [b"+"], fds)

    def stop(self) -> None:
        if self.server is not None and self.requests is not None:
            self.requests.close()
            self.server.terminate()
            self.server.send_signal(signal.SIGCONT)  # a stopped one must still end its children
            try:
                self.server.wait(5)
            except subprocess.TimeoutExpired:  # it waits for a killed child that is stuck in the kernel, as on NFS
                self.server.kill()
            self.requests = self.server = None


_client = _Client()
os.register_at_fork(after_in_child=lambda: _client.__init__())  # type: ignore[misc]


class Lease:
    """Keeps the server running until `close`."""

    def __init__(self) -> None:
        self._open = True
        with _client.lock:
            _client.leases += 1

    def close(self) -> None:
        with _client.lock:
            if self._open:
                self._open = False
                _client.leases -= 1
                if not _client.leases:
                    _client.stop()


class Process:
    """Runs `target(*args)` with the caller's `sys.path` and CPU affinity, in `surroundings` or else the caller's.

    `target` is a "module:function" of this package. With `fd`, the child's copy of that file
    descriptor is the first argument. Output goes to `log`, or else where the caller's does.
    """

    def __init__(
        self,
        target: str,
        *args: Any,
        log: Path | None = None,
        fd: int | None = None,
        surroundings: Surroundings | None = None,
    ) -> None:
        surroundings = surroundings or Surroundings.capture()
        environment, folder = _FORKABLE | surroundings.environment, surroundings.usable_folder()
        self._ending: str | None = None
        #: Its process id, and the mark that tells it from a later process with the same id.
        self._identity: tuple[int, int] | None = None
        self._lifeline, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, tempfile.TemporaryFile() as job, contextlib.ExitStack() as stack:
            pickle.dump((environment, folder, sys.path, os.sched_getaffinity(0), target, args), job)
            job.seek(0)
            output = [stack.enter_context(private_folder.open_file(log, "ab")).fileno()] * 2 if log else [1, 2]
            self._lease = Lease()
            _client.request([theirs.fileno(), job.fileno(), *output, *([] if fd is None else [fd])])

    def wait(self, timeout: float = 0) -> str | None:
        """How the process ended, or None if it still runs after `timeout` seconds."""
        if self._ending is None:
            self._lifeline.settimeout(max(timeout, 0))
            try:
                while (news := self._lifeline.recv(256).decode()).startswith(_STARTED):
                    pid, mark = news.removeprefix(_STARTED).split()
                    self._identity = int(pid), int(mark)
            except (BlockingIOError, TimeoutError):
                return None
            self._ending = news or _ORPHANED
        return self._ending

    def kill(self) -> None:
        """End the process and all that it started."""
        if self._lifeline.fileno() >= 0:
            self._lifeline.shutdown(socket.SHUT_WR)
            self._ending = self.wait(1) or "killed"
            if self._ending in (_ORPHANED, "killed") and self._identity is not None:  # the server is dead or stopped
                pid, mark = self._identity
                with contextlib.suppress(OSError):
                    if descendants.mark_of(pid) == mark:
                        _kill_group(pid)
                descendants.kill_marked(mark)
            self._lifeline.close()
            self._lease.close()


def stop_all(processes: list[Process], *, grace: float) -> None:
    """Give processes that were told to end `grace` seconds to do so."""
    deadline = time.monotonic() + grace
    for process in processes:
        process.wait(deadline - time.monotonic())
        process.kill()


def describe_exit(code: int) -> str:
    return f"exit code {code}" if code >= 0 else f"killed by signal {-code} ({signal.strsignal(-code)})"


def become_template() -> None:
    """Fork a server from this process, which has imported torch but started no thread and run no user code.

    This process is then prepared as a child of the server is, and what it starts ends with it too.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    owner, mark = os.getpid(), descendants.mark_of(os.getpid())
    if os.fork() == 0:
        ours.close()
        os.setpgid(0, 0)  # so as to outlive a kill of the owner's group
        _Server(theirs, owner, owners_mark=mark).run()
    theirs.close()
    _client.requests = ours
    _prepare_for_user_code()


def _prepare_for_user_code() -> None:
    descendants.take_mark()
    take_over_generators()
    forget_exit_handlers()
    forgive_failed_output()


def _main(fd: str, owner: str) -> None:
    _Server(socket.socket(fileno=int(fd)), int(owner)).run()


class _Server:
    def __init__(self, requests: socket.socket, owner: int, *, owners_mark: int | None = None) -> None:
        self._owner, self._owners_mark = owner, owners_mark
        self._family, self._for_children = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests = requests
        self._wake, self._alarm = socket.socketpair()
        self._children: dict[int, socket.socket] = {}
        self._marks: dict[int, int] = {}
        self._killed: set[int] = set()

    def run(self) -> NoReturn:
        self._alarm.setblocking(False)
        signal.set_wakeup_fd(self._alarm.fileno())
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
        gc.freeze()  # or each child's first collection would copy every page of the imported modules
        try:
            # A process that the owner forked may hold its sockets open, so watch the owner itself too.
            while os.getppid() == self._owner and self._serve():
                self._reap()
        except BaseException:
            traceback.print_exc()
        for pid in self._children:
            _kill_group(pid)
            descendants.kill_marked(self._marks[pid])
        for pid in self._children:
            os.waitpid(pid, 0)
        if self._owners_mark is not None:
            for held in (self._requests, self._family, *self._children.values()):  # an owner that lives starts another
                held.close()
            while os.getppid() == self._owner:
                time.sleep(0.05)
            descendants.kill_marked(self._owners_mark)
        os._exit(0)

    def _serve(self) -> bool:
        lifelines = {line.fileno(): pid for pid, line in self._children.items() if pid not in self._killed}
        doors = {door.fileno(): door for door in (self._requests, self._family)}
        poller = select.poll()
        for fd in (*lifelines, *doors, self._wake.fileno()):
            poller.register(fd, select.POLLIN)
        for fd, _ in poller.poll(500):
            if fd in lifelines:
                self._killed.add(lifelines[fd])
                _kill_group(lifelines[fd])
            elif fd in doors:
                fds = socket.recv_fds(doors[fd], 1, 8)[1]
                if not fds:
                    return False
                self._fork(*fds)
            elif signal.SIGTERM in self._wake.recv(4096) and self._owners_mark is None:
                return False  # in a node's job it comes from SLURM, and the children use their time to close
        return True

    def _reap(self) -> None:
        while self._children and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            _kill_group(ended.si_pid)  # before reaping, while the id cannot have been given to another
            descendants.kill_marked(self._marks.pop(ended.si_pid))
            code = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
            self._killed.discard(ended.si_pid)
            with self._children.pop(ended.si_pid) as lifeline, contextlib.suppress(OSError):
                lifeline.send(describe_exit(code).encode())

    def _fork(self, lifeline: int, *fds: int) -> None:
        if pid := os.fork():
            self._marks[pid] = descendants.mark_of(pid)
            self._children[pid] = socket.socket(fileno=lifeline)
            with contextlib.suppress(OSError):  # whoever asked for it may be gone already
                self._children[pid].send(f"{_STARTED}{pid} {self._marks[pid]}".encode())
            for fd in fds:
                os.close(fd)
            return
        code = 1
        try:
            os.close(lifeline)
            self._become_child(*fds)
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _become_child(self, job: int, stdout: int, stderr: int, *extra: int) -> None:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        for held in (self._requests, self._family, self._wake, self._alarm, *self._children.values()):
            held.close()
        _client.requests = self._for_children
        for source, destination in ((stdout, 1), (stderr, 2)):
            os.dup2(source, destination)
            os.close(source)
        with open(job, "rb") as file:
            environment, folder, sys.path[:], cpus, target, args = pickle.load(file)
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        os.sched_setaffinity(0, cpus)
        seed_globals(int.from_bytes(os.urandom(16), "little"))
        _prepare_for_user_code()
        pkgutil.resolve_name(target)(*extra, *args)
        gc.collect()  # an env may finish its files only when it is destroyed


def _kill_group(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)  # it may not have made its group yet
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
