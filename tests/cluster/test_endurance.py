"""Runs that outlast time limits and bad hosts. They mostly sleep, so they all start together."""

import contextlib
import re
from pathlib import Path

import psutil
import pytest
import torch

from tests.cluster.endurance_scenarios import BAD_HOST
from tests.cluster.lab import scenario
from tests.helpers import ROOT, until

pytestmark = [pytest.mark.full, pytest.mark.timeout(600), pytest.mark.xdist_group("endurance")]


@pytest.fixture(scope="module")
def outcome(_cluster, tmp_path_factory):
    """Starts the scenarios, and gives the function that waits for one of them and returns its output."""

    def wait_for(name):
        code, output = learners[name].wait(), (folders[name] / "output").read_text()
        assert code == 0, output
        return output

    folders, learners = {name: tmp_path_factory.mktemp(name) for name in ("handover", "quota", "bad_hosts")}, {}
    with contextlib.ExitStack() as stack:
        stack.callback(_cluster.run, "scancel", "--user=root")
        for name, folder in folders.items():
            output = stack.enter_context((folder / "output").open("w"))
            command = scenario(name, module="endurance_scenarios")
            learners[name] = stack.enter_context(_cluster.start(*command, cwd=folder, stdout=output))
        yield wait_for
    until(lambda: not _cluster.queue() and not _cluster.programs(), 20)


@pytest.mark.usefixtures("outcome")
def test_training_saves_and_requeues_itself_whenever_the_signal_comes(_cluster):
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

    lab, log, checkpoint = _cluster, Path("train.log").absolute(), Path("run/checkpoint.pt").absolute()
    Path("examples").symlink_to(ROOT / "examples")
    flags = ["--num_nodes", 1, "--total_frames", 10240, "--out", checkpoint.parent, "--slurm", "hold=true"]
    flags += ["--slurm", f"nodelist={BAD_HOST}"]
    options = ["--parsable", f"--output={log}", "--time=2", f"--nodelist={BAD_HOST}"]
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


def test_a_host_that_kills_every_job_is_named_once_and_avoided_unless_it_is_the_only_one(outcome):
    _, *parts = outcome("bad_hosts").split("== ")
    assert [re.findall(r"nodes keep failing on (\S+)", part) for part in parts] == [[BAD_HOST], [BAD_HOST], []], parts


def test_nodes_hand_over_through_two_generations(outcome):
    output = outcome("handover")
    assert output.count("handed over to its successor") == 4 and "was lost" not in output, output


def test_a_quota_that_forbids_the_overlap_breaks_nothing(outcome):
    output = outcome("quota")
    assert output.count("submitting its successor") >= 2 and "SLURM warned of its time limit" in output, output
    assert "QOSMaxJobsPerUserLimit" not in output.partition("was lost")[0], "nobody was waiting for those jobs"
