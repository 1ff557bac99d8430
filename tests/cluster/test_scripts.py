"""The examples, batch scripts and command, as a user would run them."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, until

pytestmark = pytest.mark.full
EXAMPLES = ROOT / "examples/multi_nodes"


@pytest.fixture
def checkout():
    """The batch scripts expect to be submitted from the project's folder."""
    Path("examples").symlink_to(ROOT / "examples")


def assert_collected(output, frames):
    assert re.search(rf"collected {frames} frames at [1-9]\d* frames per second", output), output
    assert "100%" in output and "SLURM was not found" not in output


@pytest.mark.parametrize(
    ("script", "flags", "frames"),
    [
        ("sync.py", "--num_nodes 2", 16000),
        ("generic.py", "--num_nodes 2 --num_workers 2 --slurm_partition main", 1600),
        ("rpc.py", "--num_nodes 2 --sync", 1600),
        ("delayed_dist.py", "--num-jobs 2 -p main -c 2 -t 0:10:00 --tcp-port 29611 --sync", 1600),
        ("delayed_rpc.py", "--num_jobs 2 --num_workers 2", 1600),
    ],
)
def test_examples_from_the_login_host(lab, script, flags, frames):
    assert_collected(lab.run(sys.executable, EXAMPLES / script, *flags.split(), "--total_frames", frames), frames)


def test_a_job_that_submits_workers(lab, checkout):
    assert_collected(lab.batch(ROOT / "launchers/submit_workers.sbatch"), 16000)


def test_a_single_allocation(lab):
    output = lab.batch(ROOT / "launchers/single_allocation.sbatch")
    assert len(set(re.findall(r"compute-node-with-long-name-\d", output))) == 3 and re.search(r"all +0 +16000", output)


def test_training_survives_a_cancelled_worker_and_its_own_requeue(lab, checkout):
    def frames():
        return torch.load(checkpoint)["collector"]["frames"] if checkpoint.exists() else 0

    log, checkpoint = Path("train.log").absolute(), Path("ppo-run/CartPole-v1-0/checkpoint.pt")
    id = lab.run("sbatch", "--parsable", f"--output={log}", ROOT / "launchers/train.sbatch").strip()
    until(frames)
    lab.run("scancel", lab.queue("--name=distcollect")[0])
    until(lambda: "was lost" in log.read_text() and frames() >= 10_000)
    first_attempt = lab.queue("--name=distcollect")
    lab.run("scontrol", "requeue", id)
    until(lambda: not set(first_attempt) & set(lab.queue()), 15)
    output = lab.finish(id, log)
    assert int(re.search(r"resumed from .* at frame (\d+)", output)[1]) >= 10_000
    assert float(re.fullmatch(r"mean return: (.*)", output.splitlines()[-1])[1]) >= 475


def doctor(lab, *flags):
    return lab.run(sys.executable, "-m", "distcollect", "doctor", *flags, check=False)


def test_doctor_on_a_sound_cluster_measures_the_link(lab):
    lab.control("limit", "200mbit")
    try:
        output = doctor(lab, "--partition", "main")
    finally:
        lab.control("limit", "off")
    checks = {"SLURM commands", "address", "job", "log folder", "control plane", "data plane", "versions", "link speed"}
    assert set(re.findall(r"^ok +(.*?):", output, re.M)) == checks and "FAIL" not in output
    assert 0 < float(re.search(r"([\d.]+) Gbit/s", output)[1]) < 0.25


@pytest.mark.parametrize(
    ("flags", "check"),
    [
        (["--partition", "nowhere"], "job"),
        (["--master-addr", "127.0.0.1"], "control plane"),
        (["--log-dir", "/proc/x"], "log folder"),
    ],
)
def test_doctor_names_the_fault_and_a_remedy(lab, flags, check):
    assert re.search(rf"(?s)FAIL  {check}: .*remedy: [^\n]*{flags[0]}", doctor(lab, *flags))


def test_doctor_notices_a_folder_that_nodes_cannot_see(lab):
    os.mkdir("private")
    script = 'mount -t tmpfs none private && exec "$0" -m distcollect doctor --log-dir private'
    assert "FAIL  log folder" in lab.run("unshare", "--mount", "sh", "-c", script, sys.executable, check=False)


def test_a_full_dev_shm_is_a_clear_error(lab):
    script = 'mount -t tmpfs -o size=1m none /dev/shm && exec "$0" -c "$1"'
    code = "from distcollect import *; next(MultiSyncCollector([lambda: GymEnv('ALE/Pong-v5')], frames_per_batch=50))"
    output = lab.run("unshare", "--mount", "sh", "-c", script, sys.executable, code, check=False)
    assert re.search("/dev/shm on login has no room", output) and "Bus error" not in output
