"""`submitit_delayed_launcher`: runs a function as a job, and submits its collectors' nodes from the login host."""

from __future__ import annotations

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
from typing import Any, ClassVar

import cloudpickle

from distcollect.envs.gym_backend import current_backend, set_gym_backend
from distcollect.envs.shipping import Context, ship
from distcollect.errors import LaunchError
from distcollect.forkserver import python_command
from distcollect.launch import parameters, slurm
from distcollect.launch.base import Launched, State, make_run_dir
from distcollect.launch.mailbox import MailboxClerk, write_atomically
from distcollect.launch.parameters import DEFAULT_SLURM_CONF, DEFAULT_SLURM_CONF_MAIN
from distcollect.launch.submitit import Submitter, node_parameters

log = logging.getLogger("distcollect")
_CALL, _OUTCOME = "call.pkl", "outcome.pkl"


@dataclass(frozen=True)
class Delayed:
    """What a collector inside the decorated function needs to know."""

    num_jobs: int
    framework: str
    backend: str
    tcpport: int | str | None
    collection_conf: Mapping[str, Any]
    mailbox: Path | None = None  # None where there is no SLURM

    current: ClassVar[Delayed | None] = None

    def run(self, function: Callable[[], Any]) -> Any:
        Delayed.current = self
        try:
            return function()
        except SystemExit as ending:
            if ending.code:
                raise
            return None
        finally:
            Delayed.current = None


def submitit_delayed_launcher(
    num_jobs: int,
    framework: str = "distributed",
    backend: str = "gloo",
    tcpport: int | str | None = None,
    submitit_main_conf: Mapping[str, Any] = DEFAULT_SLURM_CONF_MAIN,
    submitit_collection_conf: Mapping[str, Any] = DEFAULT_SLURM_CONF,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function whose collectors, of `num_jobs` nodes, have `launcher="submitit_delayed"`.

    Calling it runs it as a SLURM job, shows its output, and returns its result or raises its error.
    """
    if not isinstance(num_jobs, int) or num_jobs < 1:
        raise ValueError(f"num_jobs must be an integer of at least 1, not {num_jobs!r}")
    if framework not in ("distributed", "rpc"):
        raise ValueError(f"framework must be 'distributed' or 'rpc', not {framework!r}")
    if backend not in ("gloo", "nccl"):
        raise ValueError(f"backend must be 'gloo' or 'nccl', not {backend!r}")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def launch(*args: Any, **kwargs: Any) -> Any:
            settings = parameters.merge({"name": "distcollect-main"}, DEFAULT_SLURM_CONF_MAIN, submitit_main_conf)
            node_parameters(1, submitit_collection_conf)  # refuse a bad one before anything waits in the queue
            delayed = Delayed(num_jobs, framework, backend, tcpport, dict(submitit_collection_conf))
            call = functools.partial(function, *args, **kwargs)
            if slurm.is_installed():
                return _supervise(delayed, call, settings)
            log.warning("SLURM was not found, so the function and its nodes run on this machine")
            return delayed.run(call)

        return launch

    return decorate


def _supervise(delayed: Delayed, call: Callable[[], Any], settings: Mapping[str, Any]) -> Any:
    folder = make_run_dir("distcollect-logs")
    payload = Context.capture(), DEFAULT_SLURM_CONF, current_backend(), replace(delayed, mailbox=folder)
    write_atomically(folder / _CALL, pickle.dumps((payload, ship("the decorated function", call))))
    with contextlib.closing(Submitter(folder, settings)) as submitter:
        [job] = submitter.submit(python_command(f"{__name__}:_main", str(folder), forkable=False))
        log.warning("submitted the main job, %s; its log is %s", job.id, job.log)
        with contextlib.closing(MailboxClerk(folder, lambda: _addresses(job))) as clerk:
            ending = _watch(job, clerk)
    if _OUTCOME not in os.listdir(folder):
        raise LaunchError(f"the main job, {job.id}, ended without a result ({ending}){job.log_note(20)}")
    pickled, trace = pickle.loads((folder / _OUTCOME).read_bytes())
    if trace is None:
        return pickle.loads(pickled)
    cause = LaunchError(f"the main job, {job.id}, raised:\n{trace}")
    try:
        error = pickle.loads(pickled)
    except Exception:  # not every exception survives pickling
        raise cause from None
    raise error from cause


def _addresses(job: Launched) -> list[str]:
    host = slurm.run("squeue", "-h", "-j", job.id, "-o", "%B").strip()  # %N would be a range for several nodes
    return list(dict.fromkeys([slurm.node_address(host) or host, host]))


def _watch(job: Launched, clerk: MailboxClerk) -> str:
    """Serve the main job and show its output, until it ends."""
    assert job.log is not None
    shown, last, due, began = 0, None, 0.0, time.monotonic()
    while last is None or last.state not in (State.ENDED, State.EVICTED):
        time.sleep(0.1)
        clerk.answer()
        if (now := time.monotonic()) >= due:
            due = now + min(10, 1 + (now - began) / 60)
            status = slurm.statuses([job.id]).get(job.id, last)
            if status is not None and status != last:
                if status.state is State.IMPOSSIBLE:
                    raise LaunchError(
                        f"SLURM can never start the main job, {job.id} ({status.reason}): check submitit_main_conf"
                    )
                if status.state is State.PENDING and status.reason not in ("None", "COMPLETING"):
                    log.warning("the main job, %s, is waiting in SLURM's queue (%s)", job.id, status.reason)
                if status.state is not State.RUNNING:
                    clerk.close()  # if it is requeued, it asks for new nodes
            last = status
        with contextlib.suppress(FileNotFoundError), job.log.open("rb") as file:
            file.seek(shown)
            print(file.read().decode(errors="replace"), end="", flush=True)
            shown = file.tell()
    return last.reason


def _main(path: str) -> None:
    """The main job's program. If it has several tasks, the first runs the function."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # the warning of the time limit
    if os.environ.get("SLURM_PROCID", "0") != "0":
        return
    folder = Path(path)
    outcome: tuple[bytes, str | None]
    try:
        (context, defaults, gym_backend, delayed), call = pickle.loads((folder / _CALL).read_bytes())
        context.apply()
        DEFAULT_SLURM_CONF.clear()
        DEFAULT_SLURM_CONF.update(defaults)
        with set_gym_backend(gym_backend):
            outcome = ship("the function's result", delayed.run(pickle.loads(call))), None
    except (Exception, SystemExit) as error:
        outcome = b"", traceback.format_exc()
        with contextlib.suppress(Exception):
            outcome = cloudpickle.dumps(error), outcome[1]
    write_atomically(folder / _OUTCOME, pickle.dumps(outcome))
    sys.exit(outcome[1] is not None)
