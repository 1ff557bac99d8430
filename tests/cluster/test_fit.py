"""Containers, limits on submitted jobs and heterogeneous jobs."""

import os
import shlex
import signal
import socket
import sys
from pathlib import Path

import pytest

import distcollect as dc
from distcollect.launch import slurm
from tests.cluster.lab import NODES, jobs_named, run
from tests.fakes import Count
from tests.helpers import collector, until, values

pytestmark = pytest.mark.full


class Inside(Count):
    def image(self):
        return os.environ.get("IMAGE")


def images(launcher, python):
    with collector("dist-sync", [Inside], frames=2, launcher=launcher, slurm_kwargs={"python": python}) as running:
        assert values(next(running), "observation") == [1, 2]
        return os.environ.get("IMAGE"), running.call_env("image")


@pytest.mark.in_job("-N1")
def test_every_launcher_starts_its_nodes_with_the_given_python(monkeypatch):
    wrapper = Path("apptainer").absolute()
    wrapper.write_text('#!/bin/sh\nexport IMAGE="$2"\nshift 2\nexec "$@"\n')
    wrapper.chmod(0o755)
    python = shlex.join([str(wrapper), "exec", "my image.sif", sys.executable])
    for launcher in ("submitit", "srun"):
        assert images(launcher, python) == (None, ["my image.sif"])
    main = dc.submitit_delayed_launcher(1, submitit_main_conf={"python": python})(images)
    assert main("submitit_delayed", python) == ("my image.sif", ["my image.sif"])
    with pytest.raises(dc.LaunchError, match="must pass the environment on"):
        images("submitit", f"env -i {sys.executable}")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(dc.LaunchError, match="is not on its PATH"):
        images("submitit", python)


@pytest.mark.on_login_host
def test_as_many_nodes_as_the_site_takes_are_submitted_and_the_rest_later(caplog):
    run("sacctmgr", "-i", "modify", "qos", "two", "set", "MaxSubmitJobsPerUser=2")
    try:
        options = {"frames": 3, "launcher": "submitit", "slurm_kwargs": {"qos": "two"}}
        with pytest.raises(dc.LaunchError, match="only 2 of 3 .* min_nodes .*QOSMaxSubmitJobPerUserLimit"):
            collector("dist-sync", [Count] * 3, **options)
        until(lambda: not run("squeue", "-h"))
        other = run("sbatch", "--parsable", "--qos=two", "--output=/dev/null", "--wrap=sleep 300")
        with collector("dist-sync", [Count] * 3, min_nodes=1, **options) as running:
            assert values(next(running), "observation") == [1, 2, 3] * 3 and len(jobs_named("distcollect")) == 1
            run("scancel", other)
            until(lambda: [node["state"] for node in running.stats()["nodes"]].count("running") == 2, 150)
            assert len(set(values(next(running), "collector", "worker_id"))) == 2 and not running.stats()["restarts"]
    finally:
        run("sacctmgr", "-i", "modify", "qos", "two", "set", "MaxSubmitJobsPerUser=-1")
    assert "only 1 of 3 nodes' jobs fit" in caplog.text


@pytest.mark.in_job(f"--nodelist={NODES[1]} --time=10", "hetjob", "--nodes=2 --time=10")
def test_nodes_use_every_component_of_a_heterogeneous_job_and_the_learners_host_last():
    assert socket.gethostname() == NODES[1] and 200 < slurm.own_seconds_left() <= 600
    with collector("dist-sync", [Count] * 3, frames=3, launcher="srun") as running:
        assert values(next(running), "observation") == [1, 2, 3] * 3
        assert [node["host"] for node in running.stats()["nodes"]] == [NODES[0], NODES[2], NODES[1]]
        os.kill(running.stats()["nodes"][0]["pid"], signal.SIGKILL)
        until(lambda: running.stats()["restarts"] and running.stats()["nodes"][0]["state"] == "running", 150)
        assert values(next(running), "observation") == [1, 2, 3] * 3
