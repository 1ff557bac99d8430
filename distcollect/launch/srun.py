"""Nodes as steps of the current allocation."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from distcollect.launch import parameters, slurm
from distcollect.launch.base import Job, Launcher, State, Status, node_command
from distcollect.process.forkserver import describe_exit
from distcollect.process.surroundings import Surroundings
from distcollect.util import private_folder
from distcollect.util.errors import LaunchError

# There is no CPU count, which would imply --exact: a step without one gets all of the job's CPUs on its host.
_STEP_OPTIONS = (
    "--nodes=1",
    "--ntasks=1",
    "--overlap",  # or the step would wait for the CPUs that the learner's own step holds
    "--cpu-bind=none",  # it may use all that the allocation has on its host
)


class SrunLauncher(Launcher):
    """Spreads the nodes over the allocation's hosts, the learners' last."""

    poll_interval = 0.2

    def __init__(self, run_dir: Path, settings: Mapping[str, Any]) -> None:
        if "SLURM_JOB_ID" not in os.environ or "SLURM_JOB_NODELIST" not in os.environ:
            raise LaunchError(
                "launcher='srun' needs an allocation: run under sbatch or salloc, or use launcher='submitit'",
                stage="job",
            )
        if not (shutil.which("srun") and shutil.which("scontrol")):
            slurm.refuse_inside_a_job("or use launcher='mp' to run the nodes on this host")
        if cluster := slurm.own_cluster():  # srun cannot be told a step's cluster
            raise LaunchError(
                f"launcher='srun' cannot start steps on another cluster, {cluster}: run the learner there, with sbatch",
                stage="job",
            )
        self._run_dir, self._settings, self._allocation = run_dir, settings, os.environ["SLURM_JOB_ID"]
        self._components = _allocated_hosts()
        self.share_hosts(rank=0, learner_hosts=[os.environ.get("SLURMD_NODENAME")])
        self._surroundings = Surroundings.capture()
        self._steps: dict[str, subprocess.Popen[bytes]] = {}
        self._step_hosts: dict[str, str] = {}
        self._stopped: list[subprocess.Popen[bytes]] = []

    def share_hosts(self, *, rank: int, learner_hosts: Sequence[str | None]) -> None:
        self._hosts = sorted(self._components, key=learner_hosts.count)
        self._rank, self._ranks = rank, len(learner_hosts)

    def addresses(self) -> list[str]:
        return slurm.own_addresses()

    def start(
        self, credentials: Any, nodes: Sequence[int], incarnation: int, *, avoid: Collection[str] = ()
    ) -> list[Job]:
        avoided = [host for host in dict.fromkeys(avoid) if host in self._hosts]
        if len(avoided) == len(self._hosts):
            del avoided[0]
        hosts = [host for host in self._hosts if host not in avoided]
        # A replacement moves on to the next host, as its last one may have been the fault.
        turns = {node: node * self._ranks + self._rank + incarnation for node in nodes}
        return [self._start(node, incarnation, hosts[turn % len(hosts)]) for node, turn in turns.items()]

    def _start(self, node: int, incarnation: int, host: str) -> Job:
        log_path = self._run_dir / f"node-{node}.log"
        job = Job(id=f"{self._allocation}/{node}.{incarnation}", log=log_path)
        srun = ["srun", f"--jobid={self._allocation}", *self._components[host], f"--nodelist={host}", *_STEP_OPTIONS]
        command = parameters.with_python(node_command(self._run_dir, node, incarnation), self._settings)
        environment = slurm.clean_environment(self._surroundings)
        environment.pop(slurm.TOKEN_VARIABLE, None)
        with private_folder.open_file(log_path, "ab") as log:
            self._steps[job.id] = subprocess.Popen(
                [*srun, f"--job-name={self._settings['job_name']}", *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                cwd=self._surroundings.usable_folder(),
                start_new_session=True,
            )
        self._step_hosts[job.id] = host
        return job

    def poll(self, jobs: Sequence[Job]) -> dict[str, Status]:
        return {job.id: self._status(job) for job in jobs}

    def _status(self, job: Job) -> Status:
        host = self._step_hosts[job.id]
        if (code := self._steps[job.id].poll()) is None:
            return Status(State.RUNNING, host=host)
        return Status(State.ENDED, reason=describe_exit(code), host=host)

    def stop(self, job: Job) -> None:
        step = self._steps.pop(job.id)
        del self._step_hosts[job.id]
        step.terminate()  # srun answers by killing its step
        self._stopped = [other for other in (*self._stopped, step) if other.poll() is None]

    def close(self) -> None:
        steps = [*self._steps.values(), *self._stopped]
        _wait_for(steps)  # most have been told to exit
        for step in steps:
            step.terminate()
        _wait_for(steps)
        for step in steps:
            step.kill()
        _wait_for(steps)

    def neighbours(self, nodes: int) -> int:
        return math.ceil(nodes * self._ranks / len(self._hosts))


def _allocated_hosts() -> dict[str, list[str]]:
    """Each with the option that picks its component, if the job is heterogeneous."""
    ids = {value for name, value in os.environ.items() if name.startswith("SLURM_JOB_ID_HET_GROUP_")}
    components = {f"_HET_GROUP_{number}": [f"--het-group={number}"] for number in range(len(ids))}
    return {
        host: options
        for suffix, options in (components if len(ids) > 1 else {"": []}).items()
        for host in slurm.run("scontrol", "show", "hostnames", os.environ[f"SLURM_JOB_NODELIST{suffix}"]).split()
    }


def _wait_for(steps: list[subprocess.Popen[bytes]], seconds: float = 2) -> None:
    deadline = time.monotonic() + seconds
    for step in steps:
        with contextlib.suppress(subprocess.TimeoutExpired):
            step.wait(max(0, deadline - time.monotonic()))
