"""Runs that outlast SLURM's time limits."""

import contextlib
import functools
import itertools
import logging
import os
import re
from pathlib import Path

import psutil
import pytest
import torch

from tests.cluster.lab import NODES
from tests.fakes import Const, Stamped
from tests.helpers import ROOT, collector, until, values
from tests.oracle import Ledger

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]


class Witnessed(Stamped):
    """Adds its job's id to its node's file, at the beginning and the end of each step."""

    def __init__(self, node):
        super().__init__(delay=0.1)
        self.node = node

    def witness(self):
        with open(f"steps-{self.node}", "a") as file:
            print(os.environ["SLURM_JOB_ID"], file=file)

    def step(self, action):
        self.witness()
        outcome = super().step(action)
        self.witness()
        return outcome


def assert_trains_through_time_limits(*, minutes, replacements, **job):
    """Train on two nodes until each has been replaced so often."""
    ledger, policy = Ledger(), Const()
    # The warning comes up to 30 s early, and by default a limit of two minutes could then leave no time for a handover.
    job |= {"timeout_min": minutes, "signal_delay_s": 10 * minutes}
    factories = [functools.partial(Witnessed, node) for node in range(2)]
    options = {"launcher": "submitit", "max_restarts": 0, "slurm_kwargs": job, "interchangeable": True}
    with collector("dist-sync", factories, policy, frames=5, **options) as running:
        batches_left = 5
        while batches_left:
            ledger.add(batch := next(running))
            assert values(batch, "action") == values(batch, "collector", "policy_version")
            policy.weight.data += 1
            running.update_policy_weights_()
            nodes = running.stats()["nodes"]
            batches_left -= all(node["restarts"] >= replacements and node["state"] == "running" for node in nodes)
        assert len(ledger.stamps) == running.stats()["frames"]
    for node in range(2):
        turns = [job for job, _ in itertools.groupby(Path(f"steps-{node}").read_text().split())]
        assert len(turns) == len(set(turns)) == replacements + 1, f"these jobs collected in turn: {turns}"


@pytest.mark.on_login_host
def test_nodes_hand_over_through_two_generations(caplog):
    """Successors are submitted halfway. With two minutes they would have 35 s to start, too few on a busy machine."""
    caplog.set_level(logging.INFO, "distcollect")
    assert_trains_through_time_limits(minutes=3, replacements=2)
    assert caplog.text.count("handed over to its successor") == 4 and "was lost" not in caplog.text


@pytest.mark.on_login_host
def test_a_quota_that_forbids_the_overlap_breaks_nothing(caplog):
    """The successors cannot start while the two old jobs run."""
    caplog.set_level(logging.INFO, "distcollect")
    assert_trains_through_time_limits(minutes=2, replacements=1, qos="two")
    assert caplog.text.count("submitting its successor") >= 2 and "SLURM warned of its time limit" in caplog.text
    assert "QOSMaxJobsPerUserLimit" not in caplog.text.partition("was lost")[0], "nobody was waiting for those jobs"


@pytest.mark.on_login_host
def test_without_handover_a_node_is_replaced_before_its_time_limit(caplog):
    options = {"launcher": "submitit", "slurm_kwargs": {"timeout_min": 1}, "handover": False}
    with collector("dist-sync", [lambda: Stamped(delay=0.02)], frames=20, **options) as running:
        ledger = Ledger()
        while not running.stats()["restarts"]:
            ledger.add(next(running))
        ledger.add(next(running))
    assert "SLURM warned of its time limit" in caplog.text


def test_slurms_own_signal_reaches_the_ranks_of_a_job_on_two_hosts(lab):
    log = Path("train.log").absolute()
    Path("examples").symlink_to(ROOT / "examples")
    options = ["--parsable", f"--output={log}", "--time=2", f"--nodelist={NODES[0]},{NODES[1]}"]
    id = lab.run("sbatch", *options, ROOT / "launchers/train_impala.sbatch", "--slurm", "hold=true").strip()
    until(lambda: "Restarts=1 " in lab.run("scontrol", "show", "job", id), 150)
    lab.run("scancel", id)
    assert "saved the run after SIGUSR1" in log.read_text()
    assert torch.load("impala-run/CartPole-v1-0/checkpoint.pt")["collector"]["frames"] == 0


def test_training_saves_and_requeues_itself_whenever_the_signal_comes(lab):
    def saves():
        return log.read_text().count("saved the run after SIGUSR1") if log.exists() else 0

    def frames():
        return torch.load(checkpoint)["collector"]["frames"]

    def release_the_node():
        [node] = until(lambda: lab.queue("--name=ppo-run", "--states=PENDING"), 120)
        lab.run("scontrol", "release", node)

    def is_importing():
        """Whether the job's next attempt has got as far as the training script."""
        for process in psutil.process_iter(["cmdline"]):
            if str(checkpoint.parent) in (command := process.info["cmdline"] or []) and command[1] == "-u":
                with contextlib.suppress(psutil.Error):
                    return process.environ().get("SLURM_RESTART_COUNT") == "2"
        return False

    log, checkpoint = Path("train.log").absolute(), Path("run/checkpoint.pt").absolute()
    Path("examples").symlink_to(ROOT / "examples")
    flags = ["--num_nodes", 1, "--total_frames", 10240, "--out", checkpoint.parent, "--slurm", "hold=true"]
    flags += ["--slurm", f"nodelist={NODES[0]}"]
    options = ["--parsable", f"--output={log}", "--time=2", f"--nodelist={NODES[0]}"]
    id = lab.run("sbatch", *options, ROOT / "launchers/train.sbatch", *flags).strip()

    # SLURM's own signal comes while the node is held in the queue.
    until(lambda: saves() == 1, 120)
    assert frames() == 0
    lab.run("scontrol", "update", f"JobId={id}", "TimeLimit=10")

    # The next comes in the middle of training.
    release_the_node()
    until(frames, 120)
    lab.run("scancel", "--batch", "--signal=USR1", id)
    until(lambda: saves() == 2)
    assert 0 < (saved := frames()) < 10240

    # The last comes before the script has a handler for it.
    until(is_importing, 120)
    lab.run("scancel", "--batch", "--signal=USR1", id)
    until(lambda: saves() == 3, 120)

    release_the_node()
    output = lab.finish(id, log)
    assert [int(frame) for frame in re.findall(r"resumed from .* at frame (\d+)", output)] == [0, saved, saved]
    assert frames() == 10240 and not lab.queue("--name=ppo-run", "--states=PENDING,RUNNING")
