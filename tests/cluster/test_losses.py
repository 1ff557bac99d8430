"""Runs that go on through cancelled jobs, preemptions, a cut network and bad hosts."""

import logging
import os
import re
import signal
import time
from pathlib import Path

import pytest

import distcollect as dc
from tests import episode_fakes
from tests.cluster.lab import NODES, SCRIPT, jobs_named, run
from tests.fakes import Const, Stamped
from tests.helpers import collector, episode_collector, until, values
from tests.oracle import Ledger
from tests.served_fakes import Drift, Pilot, assert_plain_episodes, tasks

pytestmark = [pytest.mark.full, pytest.mark.on_login_host]
# Each node fills its host, so that two are apart and an urgent job must displace one.
WHOLE_HOST = {"cpus_per_task": 8, "slurm_partition": "main"}
BAD_HOST, GOOD_HOST, UNWANTED_HOST = NODES


def preempt(node, seconds):
    run("sbatch", "-p", "urgent", "-w", node["host"], "-c8", "--output=/dev/null", f"--wrap=sleep {seconds}")


def assert_recovers(kind, fault, launcher):
    """Batches keep coming through a fault, the node is replaced once, and the run ends with exactly its frames."""
    ledger, policy = Ledger(), Const()
    options = {"launcher": launcher, "heartbeat_timeout": 5, "slurm_kwargs": WHOLE_HOST}
    with collector(kind, lambda: Stamped(delay=0.04), policy, frames=5, batches=400, **options) as running:

        def train():
            ledger.add(batch := next(running))
            assert values(batch, "action") == values(batch, "collector", "policy_version")
            policy.weight.data += 1
            running.update_policy_weights_()
            return values(batch, "collector", "worker_id")

        train()
        victim = running.stats()["nodes"][1]
        if fault == "scancel":
            run("scancel", victim["job_id"])
        elif fault == "kill":
            os.kill(victim["pid"], signal.SIGKILL)
        elif fault == "preempt":
            preempt(victim, seconds=5)
        else:
            run(SCRIPT, "cut", victim["host"])
        try:
            while not running.stats()["restarts"]:
                train()
        finally:
            if fault == "cut":
                run(SCRIPT, "heal", victim["host"])
        while running.stats()["nodes"][1]["state"] != "running":
            train()
        while 1 not in train():
            pass
        assert running.stats()["nodes"][1]["job_id"] != victim["job_id"]
        assert launcher == "srun" or len(jobs_named("distcollect")) == 2, "SLURM's requeue was doubled"
        running.call_env("__setattr__", "delay", 0)
        while ledger.frames < running.total_frames:
            train()
        assert running.next() is None and running.stats()["restarts"] == 1
    assert len(ledger.stamps) == running.total_frames


# Only a cut leaves a link waiting, so only a cut is tried on both links.
@pytest.mark.parametrize(("kind", "fault"), [("dist-async", "preempt"), ("dist-sync", "cut"), ("rpc-async", "cut")])
def test_a_run_survives(kind, fault, caplog):
    assert_recovers(kind, fault, "submitit")
    assert caplog.text.count("was lost") == 1


@pytest.mark.in_job("-N3")
def test_a_killed_step_is_replaced():
    assert_recovers("dist-sync", "kill", "srun")


def test_the_delayed_launcher_replaces_a_cancelled_node():
    dc.submitit_delayed_launcher(2)(assert_recovers)("dist-sync", "scancel", "submitit_delayed")


def test_served_episodes_equal_a_plain_loops_through_a_killed_server_and_a_preemption():
    given, options = tasks(2000), {"inference": "node", "action_chunk": 2, "num_workers_per_collector": 2}
    envs, policy = [lambda: Drift(delay=0.02)] * 2, Pilot(horizon=3)
    with episode_collector(
        "dist-async", envs, policy, episodes=4, tasks=given, launcher="submitit", **options
    ) as running:
        batches, stats = [next(running)], running.stats()
        assert run("squeue", "-h", "-j", stats["nodes"][0]["job_id"], "-o", "%C") == "4"
        os.kill(stats["servers"][0]["pid"], signal.SIGKILL)
        preempt(stats["nodes"][1], seconds=1)
        until(lambda: batches.append(next(running)) or running.stats()["nodes"][1]["restarts"], 120)
        until(lambda: [node["state"] for node in running.stats()["nodes"]] == ["running"] * 2, 120)
        while not {2, 3} & set(values(batch := next(running), "collector", "worker_id")):
            batches.append(batch)
        assert running.stats()["servers"][1]["pid"] not in (None, stats["servers"][1]["pid"])
    for number, each in enumerate([*batches, batch]):
        assert episode_fakes.column(each, "collector", "task_id") == [*range(4 * number, 4 * number + 4)]
        assert_plain_episodes(each, given, policy, chunk=2)


def test_a_seed_gives_the_same_episodes_through_a_preemption_and_beside_an_evaluator():
    """The preempted node holds a group, and the evaluator has a job of its own."""

    def before_batch(index):
        if index == 2:
            victim = running.stats()["nodes"][1]
            os.kill(victim["pid"], signal.SIGSTOP)
            with pytest.raises(TimeoutError):
                running.next(timeout=0.5)
            preempt(victim, seconds=1)
        if index == 4:
            until(lambda: running.stats()["restarts"] and running.stats()["nodes"][1]["state"] == "running", 120)
        evaluator.submit(tag=index)

    policy = episode_fakes.Learner()
    options = {"launcher": "submitit", "slurm_kwargs": WHOLE_HOST}
    with (
        episode_fakes.training_collector(dc.DistributedSyncDataCollector, 2, policy, **options) as running,
        dc.Evaluator(episode_fakes.four_cartpoles, policy, episodes=6, **options) as evaluator,
    ):
        results = episode_fakes.train(running, policy, 6, before_batch=before_batch)
        rounds = [evaluator.poll(timeout=None) for _ in range(6)]
        assert running.stats()["restarts"] == 1 and len(jobs_named("distcollect")) == 3
    assert [each["tag"] for each in rounds] == list(range(6))
    with dc.Evaluator(episode_fakes.four_cartpoles, episode_fakes.Learner(), episodes=6) as local:
        assert local.evaluate()["returns"] == rounds[0]["returns"] != rounds[-1]["returns"]
    episode_fakes.assert_same_training(results, episode_fakes.train_in_process(6))


class DiesOnTheBadHost(Stamped):
    def step(self, action):
        if os.environ["SLURMD_NODENAME"] == BAD_HOST:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class DiesOnce(Stamped):
    def step(self, action):
        if not Path("has-died").exists():
            Path("has-died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


def assert_finishes(running, ledger):
    for batch in running:
        ledger.add(batch)
    assert len(ledger.stamps) == ledger.frames == running.total_frames


def retire_first_node(running):
    """Have it replaced in a way that counts against no host."""

    def first_node():
        return running.stats()["nodes"][0]

    old = until(lambda: (node := first_node())["state"] == "running" and node, 120)
    os.kill(old["pid"], signal.SIGUSR2)
    until(lambda: first_node()["job_id"] not in (None, old["job_id"]))


@pytest.mark.parametrize(
    ("factories", "setup"),
    [([Stamped] * 2, [f'[ "$SLURMD_NODENAME" != {BAD_HOST} ] || exit 1']), ([DiesOnTheBadHost], [])],
    ids=["at its start", "in its env"],
)
def test_a_host_that_kills_every_job_is_named_once_and_avoided(factories, setup, caplog, request):
    """SLURM prefers the bad host. The user has excluded another, which leaves one."""
    caplog.set_level(logging.INFO, "distcollect")
    run("scontrol", "update", f"NodeName={GOOD_HOST}", "Weight=2")
    request.addfinalizer(lambda: run("scontrol", "update", f"NodeName={GOOD_HOST}", "Weight=1"))
    ledger, job = Ledger(), {"slurm_exclude": UNWANTED_HOST, "slurm_setup": setup}
    options = {"launcher": "submitit", "slurm_kwargs": job, "interchangeable": True}
    with collector("dist-sync", factories, frames=5, batches=30, **options) as running:
        is_named = False
        while not is_named:  # SLURM passes over a host on which a job is still ending, so this may take several jobs
            ledger.add(next(running))
            time.sleep(1)  # the supervisor learns of the delivery with its next tick
            is_named = "keep failing" in caplog.text
            retire_first_node(running)
        excluded = run("squeue", "-h", "-j", running.stats()["nodes"][0]["job_id"], "-o", "%x")
        assert set(run("scontrol", "show", "hostnames", excluded).split()) == {BAD_HOST, UNWANTED_HOST}
        assert_finishes(running, ledger)
    assert re.findall(r"nodes keep failing on (\S+)", caplog.text) == [BAD_HOST]


def test_the_only_host_is_neither_named_nor_avoided(caplog):
    """Two jobs in a row die on the one host that the user allows, and the third goes there all the same."""
    caplog.set_level(logging.INFO, "distcollect")
    job = {"slurm_nodelist": BAD_HOST, "slurm_setup": ["[ -e has-started ] || { touch has-started; exit 1; }"]}
    options = {"launcher": "submitit", "run_name": "only-host", "slurm_kwargs": job}
    with collector("dist-sync", [DiesOnce], frames=5, batches=30, **options) as running:
        assert_finishes(running, Ledger())
    exclusions = jobs_named("only-host", "[%x]", states="all")
    assert len(exclusions) == 3 and not any("compute-node" in hosts for hosts in exclusions)
    assert "keep failing" not in caplog.text
