"""Each launcher starts nodes, waits for the queue, and says why it cannot."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import pytest
import torch

import distcollect as dc
from tests.cluster.lab import NODES, run
from tests.fakes import Breaks, Const, Count, Sampler, cartpole
from tests.helpers import assert_equal, collector, until, values

pytestmark = pytest.mark.full


def seeded(kind, launcher):
    policy, batches = Sampler(), []
    options = {"seed": 11, "max_policy_lag": 1, "num_workers_per_collector": 2, "launcher": launcher}
    with collector(kind, cartpole, policy, frames=50, batches=4, **options) as running:
        for batch in running:
            batches.append(batch)
            hosts = {node["host"] for node in running.stats()["nodes"]}
            policy.weight.data *= 1.5
            running.update_policy_weights_()
    return torch.stack(batches), hosts


@pytest.mark.parametrize(
    ("launcher", "kind"),
    [
        pytest.param("submitit", "dist-sync", marks=pytest.mark.on_login_host),
        pytest.param("submitit_delayed", "rpc-sync", marks=pytest.mark.on_login_host),
        pytest.param("srun", "dist-sync", marks=pytest.mark.in_job("-N2 -c3")),
    ],
)
def test_a_seed_gives_the_batches_of_a_local_run(launcher, kind):
    function = seeded
    if launcher == "submitit_delayed":  # its main job spans two hosts, the first with the long address
        conf = {"nodes": 2, "slurm_nodelist": ",".join(NODES[1:])}
        function = dc.submitit_delayed_launcher(2, "rpc", submitit_main_conf=conf)(seeded)
    batches, hosts = function(kind, launcher)
    assert hosts <= set(NODES) and (launcher != "srun" or len(hosts) == 2)
    assert_equal(batches, seeded("dist-sync", "mp")[0])


@pytest.mark.parametrize(
    "there",
    [
        pytest.param(NODES[(here + 1) % 3], marks=pytest.mark.in_job(f"--nodelist={NODES[here]} -N1 {flag}"), id=flag)
        for here, flag in enumerate(["-n4", "--mem=1G", "--array=5"])
    ],
)
def test_the_learner_and_a_node_on_each_host_and_from_each_kind_of_job(there):
    before = dict(os.environ)
    options = {"launcher": "submitit", "slurm_kwargs": {"slurm_nodelist": there}, "num_workers_per_collector": 2}
    with (
        collector("dist-sync", [Count], Const(5.0), frames=6, **options) as over_gloo,
        collector("rpc-async", [Count], Const(5.0), frames=6, **options) as over_rpc,
    ):
        for running in (over_gloo, over_rpc):
            batch = next(running)
            assert values(batch, "observation") == [1, 2, 3] * 2 and set(values(batch, "action")) == {5}
            [node] = running.stats()["nodes"]
            assert node["host"] == there != socket.gethostname()
            assert run("squeue", "-h", "-j", node["job_id"], "-O", "cpus-per-task,NumTasks").split() == ["3", "1"]
    assert dict(os.environ) == before


@contextlib.contextmanager
def cluster_is_full(seconds):
    id = run("sbatch", "--parsable", "-N3", "--exclusive", "--output=/dev/null", "--wrap=sleep 300")
    until(lambda: run("squeue", "-h", "-j", id, "-o", "%T") == "RUNNING")
    with subprocess.Popen(["sh", "-c", 'sleep "$0"; scancel "$1"', str(seconds), id]):
        yield


@pytest.mark.long
@pytest.mark.on_login_host
def test_time_in_the_queue_is_reported_and_never_counts(caplog):
    with (
        cluster_is_full(seconds=47),
        collector("dist-sync", [Count], frames=3, launcher="submitit", startup_timeout=40) as running,
    ):
        assert values(next(running), "observation") == [1, 2, 3]
    assert "waiting in SLURM's queue (Resources): node 0 (job" in caplog.text


@pytest.mark.on_login_host
def test_launches_that_cannot_work_say_why():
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


@pytest.mark.on_login_host
def test_the_delayed_launcher_copes_with_every_ending(caplog):
    def launch(function, **conf):
        return dc.submitit_delayed_launcher(1, submitit_main_conf=conf)(function)()

    def exits():
        next(collector("dist-sync", [Count], frames=3, launcher="submitit_delayed"))
        exit()

    with cluster_is_full(seconds=6):
        assert launch(exits, slurm_nodelist=NODES[2]) is None
    assert "waiting in SLURM's queue (Resources): the main job" in caplog.text
    with pytest.raises(dc.WorkerError, match="the env broke on step 5"):
        launch(lambda: next(collector("dist-sync", [lambda: Breaks(9)], frames=9, launcher="submitit_delayed")))
    with pytest.raises(KeyError, match="early") as caught:
        launch(lambda: {}["early"])
    assert "test_launchers.py" in str(caught.value.__cause__)
    with pytest.raises(dc.LaunchError, match="(?s)ended without a result.*no such module"):
        launch(exits, slurm_setup=["echo no such module", "exit 1"])
    with pytest.raises(dc.LaunchError, match="PartitionConfig|configuration is not available"):
        launch(exits, cpus_per_task=99)
    with pytest.raises(dc.LaunchError, match="can never start the main job.*QOSMinCpuNotSatisfied"):
        launch(exits, qos="big")
