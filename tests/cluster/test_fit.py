"""Containers, limits on submitted jobs and heterogeneous jobs. Each test runs the function before it in the cluster."""

import os
import shlex
import signal
import socket
import sys
from pathlib import Path

import pytest

import distcollect as dc
from distcollect.launch import slurm
from tests.cluster.lab import NODES, scenario
from tests.cluster.scenarios import node_jobs, run
from tests.fakes import Count
from tests.helpers import collector, until, values

pytestmark = pytest.mark.full


def part(*args):
    return scenario(*args, module="test_fit")


class Inside(Count):
    def image(self):
        return os.environ.get("IMAGE")


def images(launcher, python):
    with collector("dist-sync", Inside, frames=2, launcher=launcher, slurm_kwargs={"python": python}) as running:
        assert values(next(running), "observation") == [1, 2] * 2
        return os.environ.get("IMAGE"), running.call_env("image")


def contained():
    wrapper = Path("apptainer").absolute()
    wrapper.write_text('#!/bin/sh\nexport IMAGE="$2"\nshift 2\nexec "$@"\n')
    wrapper.chmod(0o755)
    python = shlex.join([str(wrapper), "exec", "my image.sif", sys.executable])
    for launcher in ("submitit", "srun"):
        assert images(launcher, python) == (None, ["my image.sif"] * 2)
    main = dc.submitit_delayed_launcher(2, submitit_main_conf={"python": python})(images)
    assert main("submitit_delayed", python) == ("my image.sif", ["my image.sif"] * 2)
    with pytest.raises(dc.LaunchError, match="must pass the environment on"):
        images("submitit", f"env -i {sys.executable}")
    os.environ["PATH"] = ""
    with pytest.raises(dc.LaunchError, match="is not on its PATH"):
        images("submitit", python)


def test_every_launcher_starts_its_nodes_with_the_given_python(lab):
    lab.batch("--wrap", shlex.join(part("contained")))


def limited():
    run("sacctmgr", "-i", "modify", "qos", "two", "set", "MaxSubmitJobsPerUser=2")
    try:
        options = {"frames": 3, "launcher": "submitit", "slurm_kwargs": {"qos": "two"}}
        with pytest.raises(dc.LaunchError, match="only 2 of 3 .* min_nodes .*QOSMaxSubmitJobPerUserLimit"):
            collector("dist-sync", [Count] * 3, **options)
        until(lambda: not run("squeue", "-h"))
        other = run("sbatch", "--parsable", "--qos=two", "--output=/dev/null", "--wrap=sleep 300")
        with collector("dist-sync", [Count] * 3, min_nodes=1, **options) as running:
            assert values(next(running), "observation") == [1, 2, 3] * 3 and len(node_jobs()) == 1
            run("scancel", other)
            until(lambda: [node["state"] for node in running.stats()["nodes"]].count("running") == 2, 150)
            assert len(set(values(next(running), "collector", "worker_id"))) == 2 and not running.stats()["restarts"]
    finally:
        run("sacctmgr", "-i", "modify", "qos", "two", "set", "MaxSubmitJobsPerUser=-1")


def test_as_many_nodes_as_the_site_takes_are_submitted_and_the_rest_later(lab):
    assert "only 1 of 3 nodes' jobs fit" in lab.run(*part("limited"))


def heterogeneous():
    assert socket.gethostname() == NODES[1] and 200 < slurm.own_seconds_left() <= 600
    with collector("dist-sync", [Count] * 3, frames=3, launcher="srun") as running:
        assert values(next(running), "observation") == [1, 2, 3] * 3
        assert [node["host"] for node in running.stats()["nodes"]] == [NODES[0], NODES[2], NODES[1]]
        os.kill(running.stats()["nodes"][0]["pid"], signal.SIGKILL)
        until(lambda: running.stats()["restarts"] and running.stats()["nodes"][0]["state"] == "running", 150)
        assert values(next(running), "observation") == [1, 2, 3] * 3


def test_nodes_use_every_component_of_a_heterogeneous_job_and_the_learners_host_last(lab):
    Path("job.sh").write_text(
        f"#!/bin/sh\n#SBATCH --nodelist={NODES[1]} --time=10\n#SBATCH hetjob\n#SBATCH --nodes=2 --time=10\n"
        f"{shlex.join(part('heterogeneous'))} && echo spread"
    )
    lab.run("sbatch", "--wait", "--output=job.log", "job.sh", check=False)
    assert "spread" in Path("job.log").read_text()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
