"""`submitit_delayed_launcher`: runs a function as a job, and submits its collectors' nodes from the login host."""

from __future__ import annotations

import codecs
import contextlib
import functools
import logging
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, ParamSpec, TypeVar

import cloudpickle

from distcollect.envs.libs.gym.backend import current_backend, set_gym_backend
from distcollect.launch import slurm, squeue
from distcollect.launch.base import Job, State, Status, make_run_dir
from distcollect.launch.mailbox import MailboxServer
from distcollect.launch.options import normalise
from distcollect.launch.parameters import (
    DEFAULT_SLURM_CONF,
    DEFAULT_SLURM_CONF_MAIN,
    main_parameters,
    node_parameters,
)
from distcollect.launch.submitit import Submitter
from distcollect.launch.watcher import JobWatcher
from distcollect.process.forkserver import python_command
from distcollect.process.surroundings import Surroundings
from distcollect.shipping.context import Context
from distcollect.shipping.pickling import serialize
from distcollect.util import checks, private_folder
from distcollect.util.errors import LaunchError

log = logging.getLogger("distcollect")
_CALL, _OUTCOME = "call.pkl", "outcome.pkl"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0  # seconds between two listings of the mailbox

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Delayed:
    """What a collector inside the decorated function needs to know."""

    num_jobs: int
    framework: str
    backend: str
    tcpport: int | str | None
    collection_conf: Mapping[str, Any]
    mailbox: Path | None = None  # None where there is no SLURM
    #: The main job's surroundings before the function ran.
    at_start: Surroundings | None = None

    current: ClassVar[Delayed | None] = None

    def run(self, function: Callable[[], Any]) -> Any:
        Delayed.current = replace(self, at_start=Surroundings.capture())
        try:
            return function()
        except SystemExit as ending:
            if ending.code:
                raise
            return None
        finally:
            Delayed.current = None


@dataclass(frozen=True, kw_only=True)
class _Call:
    """What the login host leaves for the main job."""

    function: bytes  # pickled apart, since it may need `context` before it can be loaded
    context: Context
    gym_backend: str
    default_slurm_conf: dict[str, Any]
    delayed: Delayed


@dataclass(frozen=True, kw_only=True)
class _Outcome:
    """What the main job leaves for the login host."""

    pickled: bytes  # the result, or else the exception; empty if that cannot be pickled
    traceback: str | None = None


def submitit_delayed_launcher(
    num_jobs: int,
    framework: Literal["distributed", "rpc"] = "distributed",
    backend: Literal["gloo", "nccl"] = "gloo",
    tcpport: int | str | None = None,
    submitit_main_conf: Mapping[str, Any] = DEFAULT_SLURM_CONF_MAIN,
    submitit_collection_conf: Mapping[str, Any] = DEFAULT_SLURM_CONF,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorate a function whose collectors have `launcher="submitit_delayed"`, for where jobs cannot submit jobs.

    Calling the function on the login host runs it as a SLURM job, the main job. The call shows the job's output,
    submits the nodes that its collectors ask for, and returns its result or raises its error. Where there is no
    SLURM, the function and its nodes run on this machine.

    Args:
        num_jobs: The number of nodes of each collector.
        framework: "rpc" for an `RPCDataCollector`, and "distributed" for the other classes.
        backend: The collectors' `backend`.
        tcpport: The one port that nodes call. None picks a free one.
        submitit_main_conf: The job parameters of the main job, in the form of `slurm_kwargs`.
        submitit_collection_conf: The job parameters of the nodes. A collector's `slurm_kwargs` override them.

    Example:
        >>> from distcollect import DistributedDataCollector, GymEnv, submitit_delayed_launcher
        >>> @submitit_delayed_launcher(num_jobs=2, submitit_main_conf={"timeout_min": 10})
        ... def main(frames: int) -> int:
        ...     envs = [lambda: GymEnv("CartPole-v1")] * 2
        ...     with DistributedDataCollector(envs, frames_per_batch=frames, launcher="submitit_delayed") as collector:
        ...         return next(collector).numel()
        >>> main(8)
        8
    """
    num_jobs = checks.integer("num_jobs", num_jobs, 1)
    checks.choice("framework", framework, ("distributed", "rpc"))
    checks.choice("backend", backend, ("gloo", "nccl"))
    checks.port("tcpport", tcpport)

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def launch(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            settings = main_parameters(submitit_main_conf)
            # Refuse the nodes' parameters now, and not after the main job's wait in the queue.
            normalise(submitit_collection_conf, argument="submitit_collection_conf")
            node_parameters(1, submitit_collection_conf)
            delayed = Delayed(
                num_jobs=num_jobs,
                framework=framework,
                backend=backend,
                tcpport=tcpport,
                collection_conf=dict(submitit_collection_conf),
            )
            call = functools.partial(function, *args, **kwargs)
            if slurm.is_installed():
                return _run_as_job(call, delayed, settings)
            slurm.refuse_inside_a_job("call the decorated function on the login host, or use launcher='mp' without it")
            log.warning("SLURM was not found, so the function and its nodes run on this machine")
            return delayed.run(call)

        return launch

    return decorate


def _run_as_job(function: Callable[[], Any], delayed: Delayed, settings: Mapping[str, Any]) -> Any:
    folder = make_run_dir("distcollect-logs")
    call = _Call(
        function=serialize("the decorated function", function),
        context=Context.capture(),
        gym_backend=current_backend(),
        default_slurm_conf=DEFAULT_SLURM_CONF,
        delayed=replace(delayed, mailbox=folder),
    )
    private_folder.write(folder / _CALL, pickle.dumps(call))
    with contextlib.closing(Submitter(folder, settings)) as submitter:
        [job] = submitter.submit(python_command(f"{__name__}:_main", str(folder), forkable=False))
        log.warning("submitted the main job, %s; its log is %s", job.id, job.log)
        try:
            ending = _serve(job, folder)
        except private_folder.SwappedFolder as swapped:
            raise LaunchError(str(swapped), stage="log folder") from None
    if _OUTCOME not in private_folder.names(folder):
        raise _no_result(job, ending)
    outcome = pickle.loads(private_folder.read(folder / _OUTCOME))
    if outcome.traceback is None:
        return pickle.loads(outcome.pickled)
    cause = LaunchError(f"the main job, {job.id}, raised:", stage="user code", remote_traceback=outcome.traceback)
    try:
        error = pickle.loads(outcome.pickled)
    except Exception:  # not every exception survives pickling
        raise cause from None
    raise error from cause


def _no_result(job: Job, ending: Status) -> LaunchError:
    message = f"the main job, {job.id}, ended without a result ({ending.reason})"
    if (tail := job.log_tail(20)) is None and ending.host is not None:
        return LaunchError(
            f"{message}, and there is no log at {job.log}: is that folder shared with the nodes?", stage="log folder"
        )
    return LaunchError(message, stage="job", log=None if tail is None else job.log, log_tail=tail or "")


def _serve(job: Job, folder: Path) -> Status:
    """Answer the main job's requests and show its output. Returns how it ended."""
    new_watcher = functools.partial(JobWatcher, poll=squeue.statuses, interval=1, advise=False)
    watcher, output = new_watcher(), _Output(job)
    pause, has_outcome = _SHORTEST_PAUSE, False
    with contextlib.closing(MailboxServer(folder, cluster=job.cluster)) as server:
        while True:
            time.sleep(pause)
            names = private_folder.names(folder)
            pause = _SHORTEST_PAUSE if server.answer(names) else min(2 * pause, _LONGEST_PAUSE)
            if _OUTCOME in names and not has_outcome:  # it is about to end, so look often again
                watcher, pause, has_outcome = new_watcher(), _SHORTEST_PAUSE, True
            status = watcher.look({job: f"the main job, {job.id}"}).get(job)
            output.show_new()
            if status is None or status.state is State.RUNNING:
                continue
            if status.state is State.IMPOSSIBLE:
                raise LaunchError(
                    f"SLURM can never start the main job, {job.id} ({status.reason}): check submitit_main_conf",
                    stage="job",
                )
            if status.state is not State.PENDING:
                return status
            server.close()  # if it was requeued, it will ask for new nodes


class _Output:
    """Copies a job's log to stdout as it grows."""

    def __init__(self, job: Job) -> None:
        assert job.log is not None
        self._path, self._bytes_shown = job.log, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a read may end inside a character

    def show_new(self) -> None:
        # There may be no log yet, and a full disk behind stdout must not end the jobs.
        with contextlib.suppress(OSError), private_folder.open_file(self._path, "rb") as file:
            file.seek(self._bytes_shown)
            print(self._decoder.decode(file.read()), end="", flush=True)
            self._bytes_shown = file.tell()


def _main(path: str) -> None:
    """The main job's program. If it has several tasks, the first runs the function."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # the warning of the time limit
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
    if os.environ.get("SLURM_PROCID", "0") != "0":
        return
    folder = Path(path)
    try:
        call = pickle.loads(private_folder.read(folder / _CALL))
        call.context.apply()
        DEFAULT_SLURM_CONF.clear()
        DEFAULT_SLURM_CONF.update(call.default_slurm_conf)
        with set_gym_backend(call.gym_backend):
            result = call.delayed.run(pickle.loads(call.function))
        outcome = _Outcome(pickled=serialize("the function's result", result))
    except (Exception, SystemExit) as error:
        outcome = _Outcome(pickled=b"", traceback=traceback.format_exc())
        with contextlib.suppress(Exception):
            outcome = replace(outcome, pickled=cloudpickle.dumps(error))
    private_folder.write(folder / _OUTCOME, pickle.dumps(outcome))
    sys.exit(outcome.traceback is not None)
