"""Runs whose learners are several ranks."""

import os
import re
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.cluster.lab import NODES, jobs_named, run
from tests.fakes import Count
from tests.helpers import ROOT, collector, until
from tests.ranks import on_ranks, world

pytestmark = pytest.mark.full


@pytest.mark.timeout(600)
def test_a_job_on_two_hosts_is_signalled_saves_once_is_requeued_once_and_ends_with_all_its_frames(lab):
    def output():
        return log.read_text() if log.exists() else ""

    def release_the_nodes():
        until(lambda: len(lab.queue("--name=impala-nodes", "--states=PENDING")) == 2, 200)
        lab.run("scontrol", "release", *lab.queue("--name=impala-nodes"))

    log, checkpoint = Path("train.log").absolute(), Path("run/checkpoint.pt").absolute()
    Path("examples").symlink_to(ROOT / "examples")
    # Acrobot is not solved this soon. The third host's name stands for a loopback address, which gloo would take.
    flags = ["--env", "Acrobot-v1", "--total_frames", 51_000, "--out", checkpoint.parent, "--slurm", "hold=true"]
    options = ["--parsable", f"--output={log}", f"--nodelist={NODES[0]},{NODES[1]}"]
    id = lab.run("sbatch", *options, ROOT / "launchers/train_impala.sbatch", *flags).strip()

    release_the_nodes()
    until(lambda: re.search(r"[1-9]\d*/51000", output()), 200)
    lab.run("scancel", "--signal=USR1", id)
    until(lambda: "saved the run" in output())
    assert 0 < (saved := torch.load(checkpoint)["collector"]["frames"]) < 51_000

    release_the_nodes()
    text = lab.finish(id, log)
    assert text.count("saved the run after SIGUSR1") == 1 and "Restarts=1 " in lab.run("scontrol", "show", "job", id)
    assert re.findall(r"resumed from .* at frame (\d+)", text) == [str(saved)]
    state = torch.load(checkpoint)
    assert state["collector"]["frames"] == state["scaler"]["statistics"]["count"] == 51_200


@pytest.mark.on_login_host
def test_a_rank_whose_job_is_held_past_the_groups_timeout_breaks_nothing_and_a_killed_one_leaves_no_job():
    def learn(rank):
        options = {"launcher": "submitit", "run_name": f"rank-{rank}", "slurm_kwargs": {"hold": bool(rank)}, **world()}
        with collector("dist-sync", [Count], frames=3, **options) as running:
            with pytest.raises(TimeoutError, match=r"on rank 1, node 0 .*is pending \(JobHeld"):
                running.next(timeout=25)
            if rank:
                run("scontrol", "release", *jobs_named("rank-1"))
            assert next(running)["observation"].flatten().tolist() == [1, 2, 3]
            dist.barrier()
            if rank:
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(RuntimeError, match="rank 0 lost another rank"):
                next(running)
        until(lambda: not jobs_named("rank-0,rank-1"))
        return "raised"

    assert on_ranks(2, learn, timeout=20)[0] == "raised"
