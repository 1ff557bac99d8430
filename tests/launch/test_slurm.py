import signal
import subprocess

import pytest

from distcollect import LaunchError
from distcollect.launch import slurm
from distcollect.launch.base import Job
from distcollect.process.forkserver import python_command


def test_every_form_of_a_time():
    texts = ["5", "5:06", "4:05:06", "3-4", "3-4:05", "3-04:05:06", "UNLIMITED", "NOT_SET", "INVALID"]
    assert [slurm.parse_duration(text) for text in texts] == [300, 306, 14706, 273600, 273900, 273906, None, None, None]


def test_outside_a_job_there_is_nothing_to_ask(fake_slurm):
    assert slurm.own_seconds_left() is None and slurm.requeue_own_job() is False
    assert not fake_slurm.calls("squeue") and not fake_slurm.calls("scontrol")


@pytest.mark.parametrize(("cluster", "options"), [("here", []), ("there", ["--clusters=there"])])
def test_an_array_task_names_only_itself_and_its_cluster(fake_slurm, monkeypatch, cluster, options):
    for name, value in {"JOB_ID": "7", "ARRAY_JOB_ID": "7", "ARRAY_TASK_ID": "0", "CLUSTER_NAME": cluster}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    fake_slurm.prints("scontrol", "ClusterName = here")
    fake_slurm.prints("squeue", f"CLUSTER: {cluster}\n10:30")
    assert slurm.own_seconds_left() == 630 and slurm.requeue_own_job()
    assert fake_slurm.calls("squeue") == [[*options, "--noheader", "--jobs=7_0", "--format=%L"]]
    assert fake_slurm.calls("scontrol")[-1] == [*options, "requeue", "7_0"]


def test_a_refused_requeue_is_an_error(fake_slurm, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    fake_slurm.fails("scontrol", "Only batch jobs are accepted or processed for job 7")
    with pytest.raises(LaunchError, match="Only batch jobs"):
        slurm.requeue_own_job()


def test_a_warning_that_comes_during_imports_is_kept(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "slow.py").write_text(
        "import os, signal\n"
        "os.kill(os.getpid(), signal.SIGUSR2)\n"
        "def main():\n"
        "    signal.signal(signal.SIGUSR2, lambda number, frame: print(number))\n"
        "    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])\n"
    )
    assert int(subprocess.check_output(python_command("slow:main"))) == signal.SIGUSR2


def test_the_tail_of_a_log(tmp_path):
    job = Job("7", tmp_path / "log")
    assert job.log_tail(2) is None and Job("7", None).log_tail(2) is None
    job.log.write_bytes(b"x" * 100_000 + b"\na\n\xff\n")
    assert job.log_tail(2) == "a\n\ufffd" and job.log_tail(0) == ""
