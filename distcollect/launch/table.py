"""The launchers, by the name that `launcher=` takes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from distcollect.launch import slurm
from distcollect.launch.base import Launcher
from distcollect.launch.delayed import Delayed
from distcollect.launch.local import LocalLauncher
from distcollect.launch.mailbox import MailboxLauncher
from distcollect.launch.srun import SrunLauncher
from distcollect.launch.submitit import SubmititLauncher

log = logging.getLogger("distcollect")


def _submitit(run_dir: Path, settings: Mapping[str, Any]) -> Launcher:
    if slurm.is_installed():
        return SubmititLauncher(run_dir, settings)
    slurm.refuse_inside_a_job(
        "use launcher='mp' to run the nodes in this job, "
        "or use submitit_delayed_launcher, which submits them from the login host"
    )
    log.warning("SLURM was not found, so the nodes run on this machine; launcher='mp' does that without this note")
    return LocalLauncher(run_dir)


def _submitit_delayed(run_dir: Path, settings: Mapping[str, Any]) -> Launcher:
    delayed = Delayed.current
    if delayed is None or delayed.mailbox is None or delayed.at_start is None:
        return LocalLauncher(run_dir)
    return MailboxLauncher(delayed.mailbox, run_dir, settings, at_start=delayed.at_start)


#: Each makes a launcher from the run's folder and the merged job parameters of its nodes.
LAUNCHERS: dict[str, Callable[[Path, Mapping[str, Any]], Launcher]] = {
    "submitit": _submitit,
    "submitit_delayed": _submitit_delayed,
    "srun": SrunLauncher,
    "mp": lambda run_dir, settings: LocalLauncher(run_dir),
}
#: Those that work only inside a decorated function, and so not for the `distcollect` command.
NEEDS_A_DECORATOR = {"submitit_delayed"}
