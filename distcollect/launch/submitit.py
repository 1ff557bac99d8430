"""Nodes as SLURM jobs of their own, none of which outlives the process that submitted it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from distcollect.compat.others import submitit_batch_script, submitit_log
from distcollect.launch import janitor, parameters, slurm, squeue
from distcollect.launch.base import Job, Launcher, Status, TooManyJobs, node_command
from distcollect.process.descendants import keep_from_forks
from distcollect.process.surroundings import Surroundings
from distcollect.util import private_folder
from distcollect.util.errors import LaunchError

_SBATCH_TIMEOUT = 120  # seconds
# Such as QOSMaxSubmitJobPerUserLimit, AssocGrpSubmitJobsLimit and MaxSubmitJobsPerAccount.
_SUBMIT_LIMIT = re.compile(r"\w*(Max|Grp)SubmitJob\w*")
# A site's wrapper may add a banner to the output of --parsable, or drop that option.
_ID_LINES = (r"^Submitted batch job (\d+)(?: on cluster (\S+))?", r"^(\d+)(?:;(\S+))?\s*$")


class SubmititLauncher(Launcher):
    """Submits the nodes in as few job arrays as the site allows, and a single node as a plain job."""

    has_time_limits = True

    def __init__(self, run_dir: Path, settings: Mapping[str, Any], surroundings: Surroundings | None = None) -> None:
        self._run_dir = run_dir
        self._submitter = Submitter(run_dir, settings, surroundings)

    @functools.cached_property
    def _largest_array(self) -> int:
        return max(1, slurm.largest_array(slurm.config(self._submitter.cluster)))

    def addresses(self) -> list[str]:
        return slurm.own_addresses(self._submitter.cluster)

    def start(
        self, credentials: Any, nodes: Sequence[int], incarnation: int, *, avoid: Collection[str] = ()
    ) -> list[Job]:
        size = self._largest_array if len(nodes) > 1 else 1
        jobs: list[Job] = []
        try:
            for first in range(0, len(nodes), size):
                command = node_command(self._run_dir, nodes[first], incarnation)
                jobs += self._submitter.submit(command, count=min(size, len(nodes) - first), avoid=avoid)
        except BaseException:
            cancel(jobs)
            raise
        return jobs

    def poll(self, jobs: Sequence[Job]) -> dict[str, Status]:
        return squeue.statuses(jobs)

    def stop(self, job: Job) -> None:
        cancel([job])  # this also ends a copy that SLURM has requeued

    def close(self) -> None:
        self._submitter.close()


class Submitter:
    """Submits commands, and cancels them when it is closed or its process dies.

    Args:
        folder: Where the batch scripts and logs go.
        settings: The jobs' parameters, from `parameters.merge`.
        surroundings: What sbatch runs in, and so passes on to every job. By default, the present ones.
    """

    def __init__(self, folder: Path, settings: Mapping[str, Any], surroundings: Surroundings | None = None) -> None:
        if any(character in str(folder) for character in "%\\\n"):
            raise ValueError(
                f"log_dir={str(folder.parent)!r} has a %, \\ or line break, which SLURM would rewrite: rename it"
            )
        self._folder, self._settings = folder, settings
        self._surroundings = surroundings or Surroundings.capture()
        self.cluster = parameters.cluster(settings)
        self._submitted: list[Job] = []  # an array counts as one
        self._unanswered: set[Path] = set()  # the scripts that may yet become jobs
        self._janitor: subprocess.Popen[bytes] | None = None

    def submit(self, command: list[str], *, count: int = 1, avoid: Collection[str] = ()) -> list[Job]:
        """One job, or one array of `count`, for a `python_command`. `avoid` is as in `Launcher.start`."""
        self._cancel_latecomers()
        # A plain command: submitit's own runner would ignore SIGTERM and requeue the job by itself.
        text = submitit_batch_script(
            shlex.join(parameters.with_python(command, self._settings)),
            folder=self._folder,
            array_size=count if count > 1 else None,
            parameters=parameters.for_submitit({"array_parallelism": count, **self._settings}),
        )
        # On the command line, since SBATCH_ACCOUNT would win over the script.
        options = [f"--account={self._settings['account']}"] if "account" in self._settings else []
        # Not from the run's folder, which others may be able to swap before sbatch reads it.
        with tempfile.TemporaryDirectory(prefix="distcollect-") as folder:
            script = Path(folder, f"batch-{uuid.uuid4().hex[:8]}.sh")
            script.write_text(text)
            submission = self._sbatch(script, [*options, *self._exclusion(avoid, [*options, str(script)])])
        self._submitted.append(submission)
        with contextlib.suppress(OSError):  # the copy is only a convenience, and the job is in the queue by now
            private_folder.write(self._folder / f"{submission.id}_submission.sh", text.encode())
        ids = [f"{submission.id}_{task}" for task in range(count)] if count > 1 else [submission.id]
        return [Job(id=id, log=submitit_log(self._folder, id), cluster=submission.cluster) for id in ids]

    def _exclusion(self, avoid: Collection[str], arguments: list[str]) -> list[str]:
        """The option that keeps a job off as many of the newest of `avoid` as leave it somewhere to run."""
        own = [str(self._settings["exclude"])] if "exclude" in self._settings else []
        if not avoid or any("/" in hosts for hosts in own):  # with a slash it names a file, which cannot be added to
            return []
        try:
            known = slurm.run("sinfo", "--noheader", "--all", "--Node", "--format=%N", cluster=self.cluster).split()
        except slurm.CommandError:
            return []
        hosts = [host for host in dict.fromkeys(avoid) if host in known]
        for oldest in range(len(hosts)):
            option = f"--exclude={','.join([*own, *hosts[oldest:]])}"
            try:
                # SLURM itself knows best what is left, given the partition, nodelist, features and drained hosts.
                slurm.run("sbatch", "--test-only", option, *arguments, cluster=self.cluster)
            except slurm.CommandError as error:
                if error.unanswered:
                    break
            else:
                return [option]
        return []

    def _sbatch(self, script: Path, options: list[str]) -> Job:
        self._unanswered.add(script)
        self._tell_janitor(script=str(script), cluster=self.cluster, id=None)
        try:
            output = slurm.run(
                "sbatch",
                "--parsable",
                *options,
                str(script),
                cluster=self.cluster,
                timeout=_SBATCH_TIMEOUT,
                surroundings=self._surroundings,
            )
        except slurm.CommandError as error:
            if not error.unanswered:
                self._unanswered.discard(script)
                self._tell_janitor(script=str(script), refused=True)
                if limit := _SUBMIT_LIMIT.search(error.stderr):
                    raise TooManyJobs(f"SLURM refused the job: {limit[0]}", stage="job") from None
                raise LaunchError(f"SLURM refused the job: {error.stderr or error.message}", stage="job") from None
            submission, problem = None, error.message
        else:
            submission, problem = self._read_id(output), f"sbatch printed no job id, but {output.strip()!r}"
        if submission is None and (submission := self._look_up(script)) is None:
            raise LaunchError(f"SLURM did not take the job: {problem}", stage="job")
        self._unanswered.discard(script)
        self._tell_janitor(script=str(script), cluster=submission.cluster, id=submission.id)
        return submission

    def _read_id(self, output: str) -> Job | None:
        for pattern in _ID_LINES:
            if len(found := set(re.findall(pattern, output, re.MULTILINE))) == 1:
                [(id, cluster)] = found
                return Job(id=id, log=None, cluster=cluster or self.cluster)
        return None

    def _look_up(self, script: Path) -> Job | None:
        """The job that SLURM made from a script, though sbatch did not say so."""
        with contextlib.suppress(slurm.CommandError):
            listing = slurm.run("squeue", *janitor.listing_arguments(), cluster=self.cluster)
            if id := janitor.id_in_listing(listing, str(script)):
                return Job(id=id, log=None, cluster=self.cluster)
        return None

    def _cancel_latecomers(self) -> None:
        """Cancel the jobs that SLURM accepted only after we had given up on them."""
        for script in list(self._unanswered):
            if (job := self._look_up(script)) and cancel([job]):
                self._unanswered.discard(script)

    def _tell_janitor(self, **submission: Any) -> None:
        if self._janitor is None:
            self._janitor = subprocess.Popen(
                [sys.executable, "-I", "-S", os.path.abspath(janitor.__file__)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                env=slurm.clean_environment(),
                start_new_session=True,
            )
            keep_from_forks(self._janitor.stdin)
        assert self._janitor.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._janitor.stdin.write(f"{json.dumps(submission)}\n".encode())

    def close(self) -> None:
        """Cancel every job. What cannot be cancelled now, the janitor tries again for two minutes."""
        process, self._janitor = self._janitor, None
        if process is None or process.stdin is None:
            return
        with process.stdin:
            is_cancelled = cancel(self._submitted)
            self._cancel_latecomers()
            if is_cancelled and not self._unanswered:
                process.kill()
        self._submitted, self._unanswered = [], set()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)


def cancel(jobs: Sequence[Job]) -> bool:
    """Cancel jobs, whether they wait, run or have ended. Returns whether SLURM answered."""
    answered = True
    for cluster in {job.cluster for job in jobs}:
        try:
            slurm.run("scancel", "--quiet", *(job.id for job in jobs if job.cluster == cluster), cluster=cluster)
        except slurm.CommandError:
            answered = False
    return answered
