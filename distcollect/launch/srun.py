"""Nodes as steps of the current allocation."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distcollect.errors import LaunchError
from distcollect.forkserver import describe_exit
from distcollect.launch import slurm
from distcollect.launch.base import Launched, Launcher, State, Status
from distcollect.launch.submitit import node_command


class SrunLauncher(Launcher):
    poll_interval = 0.2

    def __init__(self, run_dir: Path) -> None:
        if "SLURM_JOB_ID" not in os.environ or "SLURM_JOB_NODELIST" not in os.environ:
            raise LaunchError(
                "launcher='srun' needs an allocation: run under sbatch or salloc, or use launcher='submitit'"
            )
        self._run_dir, self._job = run_dir, os.environ["SLURM_JOB_ID"]
        hosts = slurm.run("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
        self._hosts = sorted(hosts, key=lambda host: host == os.environ.get("SLURMD_NODENAME"))  # the learner's last
        self._steps: dict[str, subprocess.Popen[bytes]] = {}
        self._stopped: list[subprocess.Popen[bytes]] = []

    def addresses(self) -> list[str]:
        return slurm.own_addresses()

    def start(self, invitation: Any, nodes: Sequence[int], incarnation: int) -> list[Launched]:
        return [self._start(node, incarnation) for node in nodes]

    def _start(self, node: int, incarnation: int) -> Launched:
        host = self._hosts[(node + incarnation) % len(self._hosts)]  # a replacement moves on: its host may be the fault
        job = Launched(f"{self._job}/{node}.{incarnation}", self._run_dir / f"node-{node}.log")
        # Overlapping, or a step would wait for the CPUs that the learner's own step holds.
        flags = ["--nodes=1", "--ntasks=1", "--overlap", "--whole", "--cpu-bind=none", "--job-name=distcollect"]
        assert job.log is not None
        with job.log.open("ab") as log:
            self._steps[job.id] = subprocess.Popen(
                [
                    "srun",
                    f"--jobid={self._job}",
                    f"--nodelist={host}",
                    *flags,
                    *node_command(self._run_dir, node, incarnation),
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=slurm.clean_environment(),
                start_new_session=True,
            )
        return job

    def poll(self, jobs: Sequence[Launched]) -> dict[str, Status]:
        codes = {job.id: self._steps[job.id].poll() for job in jobs}
        return {
            id: Status(State.RUNNING) if code is None else Status(State.ENDED, describe_exit(code))
            for id, code in codes.items()
        }

    def stop(self, job: Launched) -> str | None:
        step = self._steps.pop(job.id)
        code = step.poll()
        step.terminate()  # srun answers by killing its step
        self._stopped = [other for other in (*self._stopped, step) if other.poll() is None]
        return None if code is None else describe_exit(code)

    def close(self) -> None:
        steps = [*self._steps.values(), *self._stopped]
        for end in (subprocess.Popen.terminate, subprocess.Popen.kill, subprocess.Popen.poll):
            deadline = time.monotonic() + 2
            for step in steps:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    step.wait(max(0, deadline - time.monotonic()))
                end(step)

    def neighbours(self, nodes: int) -> int:
        return -(-nodes // len(self._hosts))
