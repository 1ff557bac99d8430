"""Learners that run inside the test cluster, each with its own checks: python -m tests.cluster.scenarios NAME ARGS"""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import distcollect as dc
from tests import episode_fakes
from tests.cluster.lab import NODES, SCRIPT
from tests.fakes import Breaks, Const, Count, Sampler, Stamped, cartpole
from tests.helpers import collector, until, values
from tests.oracle import Ledger


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def node_jobs():
    return run("squeue", "-h", "-r", "-n", "distcollect", "-t", "PENDING,RUNNING", "-o", "%i").split()


@contextlib.contextmanager
def cluster_is_full():
    id = run("sbatch", "--parsable", "-N3", "--exclusive", "--output=/dev/null", "--wrap=sleep 300")
    until(lambda: run("squeue", "-h", "-j", id, "-o", "%T") == "RUNNING")
    try:
        yield id
    finally:
        run("scancel", id)


def seeded(kind, launcher):
    policy, batches = Sampler(), []
    options = {"seed": 11, "max_policy_lag": 1, "num_workers_per_collector": 2, "launcher": launcher}
    with collector(kind, cartpole, policy, frames=50, batches=4, **options) as running:
        for batch in running:
            batches.append(batch)
            hosts = {node["host"] for node in running.stats()["nodes"]}
            policy.weight.data *= 1.5
            running.update_policy_weights_()
    return torch.stack(batches).to_dict(), hosts


def same_seed(launcher):
    results = {}
    for kind, framework in (("dist-sync", "distributed"), ("rpc-sync", "rpc")):
        function = seeded
        if launcher == "submitit_delayed":  # its main job spans two hosts, the first with the long address
            conf = {"nodes": 2, "slurm_nodelist": ",".join(NODES[1:])}
            function = dc.submitit_delayed_launcher(2, framework, submitit_main_conf=conf)(seeded)
        results[kind], hosts = function(kind, launcher)
        assert hosts <= set(NODES) and (launcher != "srun" or len(hosts) == 2)
    torch.save(results, "batches.pt")


def across(there, kind):
    """A node on another host, with its own workers. The caller's environment is left as it was."""
    before = dict(os.environ)
    options = {"launcher": "submitit", "slurm_kwargs": {"slurm_nodelist": there}, "num_workers_per_collector": 2}
    with contextlib.ExitStack() as stack:
        for running in [
            stack.enter_context(collector(each, [Count], Const(5.0), frames=6, **options)) for each in kind.split()
        ]:
            batch = next(running)
            assert values(batch, "observation") == [1, 2, 3] * 2 and set(values(batch, "action")) == {5}
            [node] = running.stats()["nodes"]
            assert node["host"] == there != socket.gethostname()
            assert run("squeue", "-h", "-j", node["job_id"], "-O", "cpus-per-task,NumTasks").split() == ["3", "1"]
    assert dict(os.environ) == before
    print("crossed")


def long_queue():
    with (
        cluster_is_full() as blocker,
        collector("dist-sync", [Count], frames=3, launcher="submitit", startup_timeout=40) as running,
    ):
        canceller = subprocess.Popen(["sh", "-c", 'sleep 45; scancel "$0"', blocker])
        assert values(next(running), "observation") == [1, 2, 3]
        canceller.wait()


def bad_launches():
    def launch(factory=Count, **options):
        next(collector("dist-sync", [factory], frames=1, launcher="submitit", **options))

    with pytest.raises(dc.LaunchError, match="(?i)invalid partition"):
        launch(slurm_kwargs={"slurm_partition": "nowhere"})
    with pytest.raises(dc.LaunchError, match="PartitionConfig|configuration is not available"):
        launch(slurm_kwargs={"cpus_per_task": 99})
    with pytest.raises(
        dc.LaunchError, match=r"(?s)node 0 \(job \d+\) ended before it connected.*Log: .*no such module"
    ):
        launch(slurm_kwargs={"slurm_setup": ["echo no such module", "exit 1"]})
    with pytest.raises(dc.LaunchError, match="startup_timeout=2 s without connecting"):
        launch(slurm_kwargs={"slurm_setup": ["sleep 100"]}, startup_timeout=2)
    with pytest.raises(dc.LaunchError, match="(?s)cannot reach the learner.*set master_addr"):
        launch(master_addr="127.0.0.1")
    with pytest.raises(dc.LaunchError, match="QOSMaxCpuPerNode"):
        launch(slurm_kwargs={"qos": "small", "cpus_per_task": 4})
    with pytest.raises(ValueError, match="log_dir=.* has a %"):
        launch(log_dir="100%j")
    with pytest.raises(dc.WorkerError, match="(?s)node 0 .*ZeroDivisionError.*Log: .*a 'b' \\$c"):
        launch(lambda: 1 / 0, log_dir="a 'b' $c", slurm_kwargs={"slurm_comment": "$(touch x); 'y'"})
    assert not Path("x").exists()


def recovers(kind, fault, launcher="submitit"):
    """Batches keep coming through a fault, the node is replaced once, and the run ends with exactly its frames."""
    ledger, policy = Ledger(), Const()
    # Each node fills its host, so that the two are apart and an urgent job must displace one.
    options = {
        "launcher": launcher,
        "heartbeat_timeout": 5,
        "slurm_kwargs": {"cpus_per_task": 8, "slurm_partition": "main"},
    }
    with collector(kind, lambda: Stamped(delay=0.02), policy, frames=5, batches=700, **options) as running:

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
            os.kill(victim["pid"], 9)
        elif fault == "preempt":
            run("sbatch", "-p", "urgent", "-w", victim["host"], "-c8", "--output=/dev/null", "--wrap=sleep 5")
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
        assert launcher == "srun" or len(node_jobs()) == 2, "SLURM's requeue was doubled"
        while ledger.frames < running.total_frames:
            running.call_env("__setattr__", "delay", 0)
            train()
        assert running.next() is None and running.stats()["restarts"] == 1
    assert len(ledger.stamps) == running.total_frames
    print("recovered")


def episodes_through_a_preemption():
    """Trains through the preemption of a node that holds a group, beside an evaluator with a job of its own."""

    def preempt(index):
        if index == 2:
            victim = running.stats()["nodes"][1]
            os.kill(victim["pid"], signal.SIGSTOP)
            with pytest.raises(TimeoutError):
                running.next(timeout=0.5)
            run("sbatch", "-p", "urgent", "-w", victim["host"], "-c8", "--output=/dev/null", "--wrap=sleep 1")
        if index == 4:
            until(lambda: running.stats()["restarts"] and running.stats()["nodes"][1]["state"] == "running", 120)
        evaluator.submit(tag=index)

    policy = episode_fakes.Learner()
    options = {"launcher": "submitit", "slurm_kwargs": {"cpus_per_task": 8, "slurm_partition": "main"}}
    with (
        episode_fakes.training_collector(dc.DistributedSyncDataCollector, 2, policy, **options) as running,
        dc.Evaluator(episode_fakes.four_cartpoles, policy, episodes=6, **options) as evaluator,
    ):
        results = episode_fakes.train(running, policy, 6, before_batch=preempt)
        rounds = [evaluator.poll(timeout=None) for _ in range(6)]
        assert running.stats()["restarts"] == 1 and len(node_jobs()) == 3
    assert [each["tag"] for each in rounds] == list(range(6))
    with dc.Evaluator(episode_fakes.four_cartpoles, episode_fakes.Learner(), episodes=6) as local:
        assert local.evaluate()["returns"] == rounds[0]["returns"] != rounds[-1]["returns"]
    episode_fakes.assert_same_training(results, episode_fakes.train_in_process(6))
    print("repeated")


def delayed_recovers():
    dc.submitit_delayed_launcher(2)(recovers)("dist-async", "scancel", "submitit_delayed")


def elastic():
    """Four nodes that each need a whole host: three start the run, and the fourth stays in the queue."""
    ledger = Ledger()
    with collector(
        "dist-sync", [Stamped] * 4, frames=5, launcher="submitit", min_nodes=3, slurm_kwargs={"cpus_per_task": 8}
    ) as running:
        for _ in range(5):
            ledger.add(next(running))
        nodes = running.stats()["nodes"]
        assert sorted(node["state"] for node in nodes) == ["pending"] + ["running"] * 3 and ledger.frames == 100
        assert len({node["job_id"].partition("_")[0] for node in nodes}) == 1, "not one job array"
        print("ready")
        time.sleep(300)


def time_limit():
    options = {"launcher": "submitit", "slurm_kwargs": {"timeout_min": 1}, "handover": False}
    with collector("dist-sync", [Stamped], frames=20, **options) as running:
        ledger = Ledger()
        while not running.stats()["restarts"]:
            ledger.add(next(running))
        ledger.add(next(running))


def waits(launcher):
    def main():
        running = collector("dist-sync", Count, frames=3, launcher=launcher)
        next(running)
        print("ready")
        time.sleep(300)

    (dc.submitit_delayed_launcher(2)(main) if launcher == "submitit_delayed" else main)()


def delayed_endings():
    def launch(function, **conf):
        return dc.submitit_delayed_launcher(1, submitit_main_conf=conf)(function)()

    def exits():
        next(collector("dist-sync", [Count], frames=3, launcher="submitit_delayed"))
        exit()

    with cluster_is_full() as blocker:
        canceller = subprocess.Popen(["sh", "-c", 'sleep 6; scancel "$0"', blocker])
        assert launch(exits, slurm_nodelist=NODES[2]) is None
        canceller.wait()
    with pytest.raises(dc.WorkerError, match="the env broke on step 5"):
        launch(lambda: next(collector("dist-sync", [lambda: Breaks(9)], frames=9, launcher="submitit_delayed")))
    with pytest.raises(KeyError, match="early") as caught:
        launch(lambda: {}["early"])
    assert "scenarios.py" in str(caught.value.__cause__)
    with pytest.raises(dc.LaunchError, match="(?s)ended without a result.*no such module"):
        launch(exits, slurm_setup=["echo no such module", "exit 1"])
    with pytest.raises(dc.LaunchError, match="PartitionConfig|configuration is not available"):
        launch(exits, cpus_per_task=99)
    with pytest.raises(dc.LaunchError, match="can never start the main job.*QOSMinCpuNotSatisfied"):
        launch(exits, qos="big")


if __name__ == "__main__":
    logging.basicConfig()
    globals()[sys.argv[1]](*sys.argv[2:])
