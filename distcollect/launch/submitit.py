"""Nodes as SLURM jobs, submitted through submitit."""

from __future__ import annotations

import contextlib
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError

from distcollect.errors import LaunchError
from distcollect.forks import keep_from_forks
from distcollect.forkserver import python_command
from distcollect.launch import parameters, slurm
from distcollect.launch.base import Launched, Launcher, Status

# Reads job ids until its input closes, which happens however the submitting process ends, and cancels them.
_JANITOR = 'trap "" HUP INT TERM; ids=$(cat); [ -z "$ids" ] || exec scancel --quiet $ids'


class _Executor(SlurmExecutor):
    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        # Not submitit's clean_env(): replacements are submitted from a thread, and it edits os.environ.
        unset = [word for name in slurm.inherited_variables() for word in ("-u", name)]
        return ["env", *unset, "timeout", "120", "sbatch", str(submission_file_path)]


class Submitter:
    """Submits commands, and cancels them when it is closed or its process dies."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        if any(character in str(folder) for character in "%\\\n"):
            raise ValueError(
                f"log_dir={str(folder.parent)!r} has a %, \\ or line break, which SLURM would rewrite: rename it"
            )
        self._folder, self._settings = folder, settings
        self._ids: set[str] = set()
        self._janitor: subprocess.Popen[bytes] | None = None

    def submit(self, command: list[str], count: int = 1) -> list[Launched]:
        """One job, or one array of `count`."""
        executor = _Executor(self._folder)
        executor.update_parameters(**{"array_parallelism": count, **self._settings, "stderr_to_stdout": True})
        executor.parameters["map_count"] = count if count > 1 else None
        if self._janitor is None:
            self._janitor = subprocess.Popen(
                ["sh", "-c", _JANITOR],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                env=slurm.clean_environment(),
                start_new_session=True,
            )
            keep_from_forks(self._janitor.stdin)
        try:
            # A plain command: submitit's own runner would ignore SIGTERM and requeue the job by itself.
            id = executor._submit_command(shlex.join(command)).job_id
        except FailedJobError as error:
            raise LaunchError(f"SLURM refused the job: {str(error).strip() or 'sbatch did not answer'}") from None
        assert self._janitor.stdin is not None
        self._ids.add(id)
        with contextlib.suppress(BrokenPipeError):
            self._janitor.stdin.write(f"{id}\n".encode())
        ids = [f"{id}_{task}" for task in range(count)] if count > 1 else [id]
        return [Launched(id, self._folder / f"{id}_0_log.out") for id in ids]

    def cancel(self, *ids: str) -> bool:
        with contextlib.suppress(LaunchError):
            slurm.run("scancel", "--quiet", *ids)
            return True
        return False

    def close(self) -> None:
        janitor, self._janitor = self._janitor, None
        if janitor is not None and janitor.stdin is not None:
            if not self._ids or self.cancel(*self._ids):  # or else the janitor tries again
                janitor.kill()
            janitor.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                janitor.wait(5)


def node_parameters(cpus: int, *layers: Mapping[str, Any] | None) -> dict[str, Any]:
    ours = {"cpus_per_task": cpus, "name": "distcollect"}
    settings = parameters.merge(ours, parameters.DEFAULT_SLURM_CONF, *layers)
    for name in ("nodes", "ntasks_per_node"):
        if str(settings.get(name, 1)) != "1":
            raise ValueError(
                f"slurm_kwargs has {name}={settings[name]}, but each entry of create_env_fn is one task: use 1"
            )
    return settings


def node_command(run_dir: Path, node: int, incarnation: int) -> list[str]:
    """In a job array, each task adds its index to `node`."""
    return python_command("distcollect.node:main", str(run_dir), str(node), str(incarnation))


class SubmititLauncher(Launcher):
    def __init__(self, run_dir: Path, settings: Mapping[str, Any]) -> None:
        self._run_dir = run_dir
        self._submitter = Submitter(run_dir, settings)

    def addresses(self) -> list[str]:
        return slurm.own_addresses()

    def start(self, invitation: Any, nodes: Sequence[int], incarnation: int) -> list[Launched]:
        return self._submitter.submit(node_command(self._run_dir, nodes[0], incarnation), len(nodes))

    def poll(self, jobs: Sequence[Launched]) -> dict[str, Status]:
        return slurm.statuses(job.id for job in jobs)

    def stop(self, job: Launched) -> None:
        self._submitter.cancel(job.id)  # this also ends a copy that SLURM has requeued

    def close(self) -> None:
        self._submitter.close()
