"""The examples, batch scripts and command, as a user would run them."""

import contextlib
import os
import re
import sys
from pathlib import Path

import pytest
import torch

from distcollect.cli import main
from tests.cluster.lab import Lab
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


@contextlib.contextmanager
def single_tasks(lab, steps):
    """Check that the block runs this many job steps, each of one task."""
    before = lab.newest_job()
    yield
    until(lambda: len(lab.task_counts(before)) >= steps, 20)
    assert lab.task_counts(before) == [1] * steps


@pytest.mark.parametrize(
    ("script", "flags", "steps"),
    [
        ("sync.py", "--num_nodes 2 --slurm partition=whole --slurm account=projb --slurm time=30", 2),
        ("generic.py", "--num_nodes 1 --num_workers 2 --slurm_partition whole", 1),
        ("rpc.py", "--num_nodes 1 --sync", 1),
        ("delayed_dist.py", "--num-jobs 2 -p main -c 1 -t 0:10:00 --tcp-port 29611 --sync", 3),
        ("delayed_rpc.py", "--num_jobs 1 --num_workers 2 --slurm partition=whole", 2),
    ],
)
def test_examples_from_the_login_host(lab, script, flags, steps):
    with single_tasks(lab, steps):
        assert_collected(lab.run(sys.executable, EXAMPLES / script, *flags.split(), "--total_frames", 1600), 1600)


def test_the_main_job_on_an_old_slurm_with_no_accounting(checkout):
    with Lab.running(suite="") as lab:
        assert_collected(lab.batch(ROOT / "launchers/submit_workers.sbatch", "--total_frames", 1600), 1600)
        until(lambda: not lab.queue() and not lab.programs(), 10)


def test_a_job_that_submits_workers_gives_them_its_account_but_not_its_partition_or_qos(lab, checkout):
    before = lab.newest_job()
    with single_tasks(lab, 2):
        flags = ["--account=projb", "--qos=two", "--partition=whole"]
        assert_collected(lab.batch(*flags, ROOT / "launchers/submit_workers.sbatch"), 16000)
    rows = lab.run("squeue", "-h", "-r", "-t", "all", "-n", "distcollect", "-o", "%A %a %P %q").splitlines()
    assert [row.split()[1:] for row in rows if int(row.split()[0]) > before] == [["projb", "main", "normal"]] * 2


def test_a_single_allocation(lab):
    with single_tasks(lab, 3):
        output = lab.batch(ROOT / "launchers/single_allocation.sbatch", "--total_frames", 2400)
    assert len(set(re.findall(r"compute-node-with-long-name-\d", output))) == 3 and re.search(r"all +0 +2400", output)


@pytest.mark.parametrize(
    ("flags", "least"),
    [(["--total_frames=20480", "--evaluate_every=0"], 0), pytest.param([], 475, marks=pytest.mark.long)],
    ids=["short", "learns"],
)
def test_training_survives_a_cancelled_worker_and_its_own_requeue(lab, checkout, flags, least):
    def frames():
        return torch.load(checkpoint)["collector"]["frames"] if checkpoint.exists() else 0

    log, checkpoint = Path("train.log").absolute(), Path("ppo-run/CartPole-v1-0/checkpoint.pt")
    before = lab.newest_job()
    id = lab.run("sbatch", "--parsable", f"--output={log}", ROOT / "launchers/train.sbatch", *flags).strip()
    until(frames, 120)
    lab.run("scancel", lab.queue("--name=ppo-CartPole-v1-0")[0])
    until(lambda: "was lost" in log.read_text() and frames() >= 4096)
    first_attempt = lab.queue("--name=ppo-CartPole-v1-0")
    lab.run("scontrol", "requeue", id)
    until(lambda: not set(first_attempt) & set(lab.queue()), 15)
    output = lab.finish(id, log)
    assert int(re.search(r"resumed from .* at frame (\d+)", output)[1]) >= 4096
    assert float(re.fullmatch(r"mean return: (.*)", output.splitlines()[-1])[1]) >= least
    assert set(lab.task_counts(before)) == {1}


def test_mappo_trains_through_a_cancelled_node(lab):
    log = Path("mappo.log")
    command = [sys.executable, ROOT / "examples/train_mappo.py", "--launcher=submitit", "--total_frames=10000"]
    with log.open("w") as file, lab.start(*command, stdout=file) as process:
        until(lambda: "mean return" in log.read_text() or process.poll() is not None, 200)
        lab.run("scancel", lab.queue("--name=mappo-0")[0])
        process.wait()
    output = log.read_text()
    assert process.returncode == 0 and "was lost" in output and "10000/10000" in output, output
    assert -40 < float(re.fullmatch(r"mean return: (.*)", output.splitlines()[-1])[1]) < 0
    assert Path("mappo-run/0/learning_curve.png").read_bytes().startswith(b"\x89PNG")


def doctor(lab, *flags):
    return lab.run(sys.executable, "-m", "distcollect", "doctor", *flags, check=False)


def test_doctor_says_what_its_job_got_and_measures_the_link(lab, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "urgent")
    lab.control("limit", "200mbit")
    try:
        output = doctor(
            lab, "--partition", "short", "--slurm", "account=projb", "--slurm", "qos=two", "--tcp-port", "4712"
        )
    finally:
        lab.control("limit", "off")
    checks = {"SLURM commands", "address", "job", "log folder", "control plane", "data plane", "versions", "link speed"}
    checks |= {"firewall", "security"}
    assert set(re.findall(r"^ok +(.*?):", output, re.M)) == checks and "FAIL" not in output
    assert "only TCP port 4712" in output
    assert 0 < float(re.search(r"([\d.]+) Gbit/s", output)[1]) < 0.25
    assert re.search(r"SLURM \d\d\.\d\d", output) and "account projb, partition short, QOS two, 2 CPUs" in output
    notes = dict(re.findall(r"^note +(.*?): (.*)\n +remedy: \w", output, re.M))
    assert notes.keys() == {"variables", "CPUs", "MaxTime", "PreemptMode", "limits"}, output
    assert "SBATCH_PARTITION" in notes["variables"] and notes["limits"] == "QOS two has MaxJobsPU 2"


@pytest.mark.parametrize(
    ("flags", "check"),
    [
        (["--partition", "nowhere"], "job"),
        (["--master-addr", "127.0.0.1"], "control plane"),
        (["--log-dir", "/proc/x"], "log folder"),
    ],
)
@pytest.mark.on_login_host
def test_doctor_names_the_fault_and_a_remedy(flags, check, capsys):
    assert main(["doctor", *flags]) == 1
    assert re.search(rf"(?s)FAIL  {check}: .*remedy: [^\n]*{flags[0]}", capsys.readouterr().out)


def test_doctor_notices_a_folder_that_nodes_cannot_see(lab):
    os.mkdir("private")
    script = 'mount -t tmpfs none private && exec "$0" -m distcollect doctor --log-dir private'
    assert "FAIL  log folder" in lab.run("unshare", "--mount", "sh", "-c", script, sys.executable, check=False)


def test_a_full_dev_shm_is_a_clear_error(lab):
    script = 'mount -t tmpfs -o size=1m none /dev/shm && exec "$0" -c "$1"'
    code = "from distcollect import *; next(MultiSyncCollector([lambda: GymEnv('ALE/Pong-v5')], frames_per_batch=50))"
    output = lab.run("unshare", "--mount", "sh", "-c", script, sys.executable, code, check=False)
    assert re.search("/dev/shm on login has no room", output) and "Bus error" not in output
