"""A log that is full, memory that runs out, and too few open files."""

import functools
import os
import resource
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import distcollect as dc
from distcollect.node import program as node
from distcollect.process import forkserver, hardware
from tests.fakes import Anything, Count
from tests.helpers import collect, episode_collector, values


class Prints(Count):
    """Its output goes to a device that is always full."""

    def __init__(self, raises=False):
        super().__init__()
        self.raises = raises
        with open("/dev/full", "w") as full:
            os.dup2(full.fileno(), 1)
            os.dup2(full.fileno(), 2)

    def step(self, action):
        print("stepping")
        sys.stderr.buffer.write(b"stepping")
        if self.raises:
            raise ZeroDivisionError("the real cause")
        return super().step(action)


@pytest.mark.parametrize("factory", [Prints, dc.ParallelEnv(1, Prints)], ids=["worker", "parallel"])
def test_a_full_log_does_not_end_the_run(factory, caplog):
    batches = collect("dist-sync", [factory], frames=3, batches=2, max_restarts=0)
    assert [values(batch, "observation") for batch in batches] == [[1, 2, 3]] * 2
    [warning] = caplog.messages
    assert "cannot write to a worker's log (No space left on device)" in warning


@pytest.mark.parametrize(
    "make", [lambda: Prints(raises=True), lambda: sys.stderr.close() or 1 / 0], ids=["full", "closed"]
)
def test_a_log_that_cannot_be_written_hides_no_error(make):
    with pytest.raises(dc.WorkerError, match="failed: ZeroDivisionError"):
        collect("dist-sync", [make], frames=3)


class Pixels(Count):
    """A step takes 100 kB."""

    observation_space = spaces.Box(0, 255, (100_000,), np.uint8)

    def observe(self):
        return np.full(100_000, self.count % 256, np.uint8)


class Texts(Count):
    observation_space = spaces.Dict(text=Anything())

    def observe(self):
        return {"text": str(self.count % 10) * 100_000}


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "env", "workers", "steps"),
    [("in-process", Pixels, 1, 896), ("dist-sync", Pixels, 4, 256), ("in-process", Texts, 1, 896)],
)
def test_an_episode_that_goes_on_is_an_error_at_half_of_the_jobs_memory(kind, env, workers, steps, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "160")
    options = {"num_workers_per_collector": 2} if workers > 1 else {}
    divided = f", divided among its {workers} workers" if workers > 1 else ""
    expected = f"not ended after {steps} steps.* half of the job's 160 MiB{divided}: set max_frames_per_traj"
    with pytest.raises(dc.WorkerError, match=f"(?s){expected}.*It was running task 0"):
        next(episode_collector(kind, lambda: env(length=1500), episodes=1, tasks=[{}], **options))


@pytest.mark.full
def test_with_max_frames_per_traj_one_worker_may_take_more_than_its_share(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "160")
    factories = [lambda: Pixels(length=1500)] * 4
    with episode_collector("multi-sync", factories, episodes=1, tasks=[{}], max_frames_per_traj=400) as running:
        assert next(running)["observation"][0, :, 0].tolist() == [count % 256 for count in range(1, 401)]


@pytest.mark.parametrize(
    ("variables", "files", "megabytes"),
    [
        ({"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "3"}, {}, 300),
        ({"SLURM_MEM_PER_GPU": "200", "SLURM_GPUS_ON_NODE": "2"}, {"job/memory.max": 500 << 20}, 400),
        ({"SLURM_MEM_PER_NODE": "0"}, {"job/memory.max": 500 << 20, "job/task/memory.max": "max"}, 500),
        ({"SLURM_MEM_PER_NODE": "700"}, {"memory/old/memory.limit_in_bytes": 600 << 20}, 600),
    ],
)
def test_the_jobs_memory_is_the_least_that_slurm_and_any_cgroup_allow(variables, files, megabytes, monkeypatch):
    for name, text in {**files, "own": "4:memory:/old/task\n3:cpu:/other\n0::/job/task\n"}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(str(text))
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(hardware, "_CGROUPS", Path())
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert hardware.job_bytes() == megabytes << 20


def run_with_few_files(limit, *args):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    node.run(*args)


@pytest.mark.parametrize(
    ("kind", "limit", "expected"),
    [("dist-sync", 32, "2 workers need .*, or use fewer workers there"), ("rpc-sync", 16, "a node's connections need")],
)
def test_a_node_with_too_few_open_files_names_its_limit(kind, limit, expected, monkeypatch):
    start = functools.partial(forkserver.Process, f"{__name__}:run_with_few_files", limit)
    monkeypatch.setattr(forkserver, "Process", lambda target, *args, **options: start(*args, **options))
    with pytest.raises(dc.LaunchError, match=f"node 0 .*{expected}") as caught:
        collect(kind, [Count], frames=2, num_workers_per_collector=2)
    assert f"hard limit is {limit}: raise `ulimit -n`" in caught.value.message
