"""Saves a run and requeues its job when a signal says that its time is nearly up."""

from __future__ import annotations

import contextlib
import logging
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from distcollect.launch import slurm
from distcollect.learner.ranks import RankLost
from distcollect.learner.run import Run
from distcollect.util.errors import LaunchError

log = logging.getLogger("distcollect")
_CALL = "requeue_on_signal's save"


class RequeueOnSignal:
    """The handler only takes note, because the script may be in the middle of an update of its model."""

    def __init__(self, *, save: Callable[[], Any], number: Any) -> None:
        if not callable(save):
            raise TypeError(f"save must be a function of no arguments that writes a checkpoint, not {save!r}")
        self._save, self._signal = save, _catchable_signal(number)
        self._has_come = False
        # It stays after the run, so that a late signal does not kill a script that is writing its results.
        signal.signal(self._signal, self._take_note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [self._signal])

    def _take_note(self, *_: object) -> None:
        self._has_come = True

    def is_due(self) -> bool:
        return self._has_come

    def carry_out(self, run: Run, *, shutdown: Callable[[], None]) -> NoReturn:
        """The first rank in each job requeues it, once all ranks have saved and ended their nodes."""
        self._has_come = False
        try:
            run.share(_CALL, self._save_only)
        finally:
            shutdown()
        with contextlib.suppress(OSError):  # a full log must not keep the job from being requeued
            sys.stdout.flush()  # SLURM ends a job as soon as it is requeued
        jobs = run.share(_CALL, slurm.own_job_id)
        # A rank that exits early could make its launcher kill the one that requeues. After that, SLURM ends them all.
        with contextlib.suppress(RankLost):
            run.share(_CALL, self._requeue if jobs.index(jobs[run.rank]) == run.rank else lambda: None)
        sys.exit(0)

    def _save_only(self) -> None:
        """What `save` returns is not for the other ranks."""
        self._save()

    def _requeue(self) -> None:
        log.warning("saved the run after %s; it ends here, to be requeued if it is a SLURM job", self._signal.name)
        try:
            slurm.requeue_own_job()
        except LaunchError as error:  # as for an interactive job
            raise LaunchError(f"the run is saved, but its job must be submitted again: {error}", stage="job") from None


def _catchable_signal(value: Any) -> signal.Signals:
    """A signal, by number or by name as sbatch's `--signal` spells it."""
    catchable = [each for each in signal.Signals if each not in (signal.SIGKILL, signal.SIGSTOP)]
    for each in catchable:
        if value == each or (isinstance(value, str) and value.upper().removeprefix("SIG") == each.name[3:]):
            return each
    raise ValueError(f"signal must be one that a program can catch, such as signal.SIGUSR1, not {value!r}")
