"""What a node's job and a learner leave behind."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

import distcollect as dc
from tests.cluster.lab import run
from tests.fakes import Count, Stamped
from tests.helpers import alive, collector, until, values
from tests.node.test_endings import Solves, videos
from tests.oracle import Ledger

pytestmark = pytest.mark.full


class FilmsAndSolves(Solves):
    def close(self):
        time.sleep(2.5)  # the lab's KillWait is 5 s
        Path(f"video-{os.getpid()}").write_text("kept")


@pytest.mark.on_login_host
@pytest.mark.parametrize("workers", [1, 2])
def test_a_node_that_retires_or_is_cancelled_closes_its_envs_and_no_solver_outlives_it(workers):
    factory = FilmsAndSolves if workers == 1 else dc.ParallelEnv(1, FilmsAndSolves)
    options = {"launcher": "submitit", "num_workers_per_collector": workers}
    with collector("dist-sync", [factory], frames=3 * workers, **options) as running:
        for end in ("retires", "is cancelled", "is killed"):
            assert values(next(running), "observation") == [1, 2, 3] * workers
            envs = until(lambda: len(pids := running.call_env("pid")) == workers and set(pids))
            solvers, [node] = sum(running.call_env("solvers"), ()), running.stats()["nodes"]
            if end == "is cancelled":
                run("scancel", node["job_id"])
            else:
                os.kill(node["pid"], signal.SIGUSR2 if end == "retires" else signal.SIGKILL)
            until(lambda pids=(*envs, *solvers): not any(map(alive, pids)), 40)
            assert end == "is killed" or envs <= videos(), end


def wait_to_be_ended():
    Path("ready").touch()
    time.sleep(300)


def with_a_pending_job():
    """Two nodes that each need all of the partition's one host: one starts the run, and one stays in the queue."""
    ledger, job = Ledger(), {"cpus_per_task": 8, "partition": "short", "time": 10}
    with collector("dist-sync", Stamped, frames=5, launcher="submitit", min_nodes=1, slurm_kwargs=job) as running:
        for _ in range(5):
            ledger.add(next(running))
        nodes = running.stats()["nodes"]
        assert sorted(node["state"] for node in nodes) == ["pending", "running"] and ledger.frames == 50
        assert len({node["job_id"].partition("_")[0] for node in nodes}) == 1, "not one job array"
        wait_to_be_ended()


def with_two_nodes():
    next(_running := collector("dist-sync", Count, frames=3, launcher="submitit"))
    wait_to_be_ended()


def with_a_main_job():
    def main():
        next(_running := collector("dist-sync", [Count], frames=3, launcher="submitit_delayed"))
        wait_to_be_ended()

    dc.submitit_delayed_launcher(1)(main)()


@contextlib.contextmanager
def waiting_learner(lab, function):
    """A script on the login host that has run one of the functions above as far as its wait."""
    code = f"import {__name__} as tests; tests.{function.__name__}()"
    with lab.start(sys.executable, "-c", code, stdout=None) as learner:
        until(lambda: Path("ready").exists() or learner.poll() is not None, 200)
        assert learner.poll() is None and len(lab.queue()) >= 2
        yield learner


@pytest.mark.parametrize(
    ("function", "ending"),
    [
        (with_a_pending_job, "SIGKILL"),
        (with_two_nodes, "SIGINT"),
        (with_a_main_job, "SIGINT"),
        (with_a_main_job, "SIGKILL"),
    ],
)
def test_jobs_go_with_the_learner(lab, function, ending):
    with waiting_learner(lab, function) as learner:
        learner.send_signal(signal.Signals[ending])
        until(lambda: not lab.queue() and not lab.programs(), 20)
    assert not any("cannot reach the learner" in log.read_text() for log in Path().glob("distcollect-logs/*/*.out"))


def test_a_job_that_starts_after_its_learners_host_died_exits_at_once(lab):
    with waiting_learner(lab, with_a_pending_job) as learner:
        for process in [*psutil.Process(learner.pid).children(), learner]:  # nothing is left to cancel jobs
            os.kill(process.pid, signal.SIGKILL)
        until(lambda: len(lab.queue()) <= 1, 25)
        until(lambda: not lab.queue(), 45)
    assert sum("cannot reach the learner" in log.read_text() for log in Path().glob("distcollect-logs/*/*.out")) == 1
