import os
import signal
from pathlib import Path

import psutil
import pytest
import torch
from tensordict import TensorDict

from tests.cluster import scenarios
from tests.cluster.lab import NODES, scenario
from tests.helpers import assert_equal, until

pytestmark = pytest.mark.full


def in_job(lab, flags, command):
    Path("job.sh").write_text('#!/bin/sh\nexec "$@"\n')
    return lab.batch(*flags, "job.sh", *command)


@pytest.mark.parametrize("launcher", ["submitit", "submitit_delayed", "srun"])
def test_a_seed_gives_the_batches_of_a_local_run(lab, launcher):
    command = scenario("same_seed", launcher)
    in_job(lab, ["-N2", "-c3"], command) if launcher == "srun" else lab.run(*command)
    expected, _ = scenarios.seeded("dist-sync", "mp")
    results = torch.load("batches.pt")
    for kind in ("dist-sync", "rpc-sync"):
        assert_equal(TensorDict(results[kind]), TensorDict(expected))


@pytest.mark.parametrize(("here", "flag"), [(0, "-n4"), (1, "--mem=1G"), (2, "--array=5")])
def test_the_learner_and_a_node_on_each_host_and_from_each_kind_of_job(lab, here, flag):
    command = scenario("across", NODES[(here + 1) % 3], "dist-sync rpc-async")
    assert "crossed" in in_job(lab, [f"--nodelist={NODES[here]}", "-N1", flag], command)


def test_time_in_the_queue_is_reported_and_never_counts(lab):
    assert "waiting in SLURM's queue (Resources): node 0 (job" in lab.run(*scenario("long_queue"))


def test_launches_that_cannot_work_say_why(lab):
    lab.run(*scenario("bad_launches"))


def test_the_delayed_launcher_copes_with_every_ending(lab):
    assert "waiting in SLURM's queue (Resources): the main job" in lab.run(*scenario("delayed_endings"))


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("dist-sync", "scancel"),
        ("dist-async", "preempt"),
        ("dist-sync", "cut"),
        ("rpc-sync", "preempt"),
        ("rpc-async", "cut"),
    ],
)
def test_a_run_survives(lab, kind, fault):
    output = lab.run(*scenario("recovers", kind, fault))
    assert "recovered" in output and output.count("was lost") == 1


def test_a_seed_gives_the_same_episodes_through_a_preemption_and_beside_an_evaluator(lab):
    assert "repeated" in lab.run(*scenario("episodes_through_a_preemption"))


def test_a_step_is_replaced(lab):
    assert "recovered" in in_job(lab, ["-N3"], scenario("recovers", "dist-sync", "kill", "srun"))


def test_the_delayed_launcher_replaces_a_node(lab):
    assert "recovered" in lab.run(*scenario("delayed_recovers"))


def test_a_node_is_replaced_before_its_time_limit(lab):
    assert "SLURM warned of its time limit" in lab.run(*scenario("time_limit"))


@pytest.mark.parametrize(
    ("command", "ending"),
    [
        (scenario("elastic"), signal.SIGKILL),
        (scenario("waits", "submitit"), signal.SIGINT),
        (scenario("waits", "submitit_delayed"), signal.SIGINT),
        (scenario("waits", "submitit_delayed"), signal.SIGKILL),
    ],
    ids=["kill-with-a-pending-job", "interrupt", "interrupt-delayed", "kill-delayed"],
)
def test_jobs_go_with_the_learner(lab, command, ending):
    with lab.start(*command) as learner:
        seen = []
        while (line := learner.stdout.readline()) != "ready\n":
            seen.append(line)
            assert line, "".join(seen)
        assert len(lab.queue()) >= 2
        learner.send_signal(ending)
        until(lambda: not lab.queue() and not lab.programs(), 10)


def test_a_job_that_starts_after_its_learners_host_died_exits_at_once(lab):
    with lab.start(*scenario("elastic")) as learner:
        while (line := learner.stdout.readline()) != "ready\n":
            assert line
        for process in [*psutil.Process(learner.pid).children(), learner]:  # nothing is left to cancel jobs
            os.kill(process.pid, signal.SIGKILL)
        until(lambda: len(lab.queue()) <= 1, 15)
        until(lambda: not lab.queue(), 20)
    assert sum("cannot reach the learner" in log.read_text() for log in Path().glob("distcollect-logs/*/*.out")) == 1
