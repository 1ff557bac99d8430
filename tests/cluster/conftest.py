"""A test marked `on_login_host` or `in_job` is run by a second pytest inside the cluster.

Its fixtures are set up on both sides, so only the test itself may run SLURM's commands.

Any other test stays outside, and starts the programs that it looks at through the fixture `lab`.
"""

import shlex
import sys
from pathlib import Path

import pytest

from tests.cluster import login
from tests.cluster.lab import Lab, is_inside
from tests.helpers import until


@pytest.fixture(scope="package")
def _cluster():
    with Lab.running() as lab:
        yield lab


@pytest.fixture(scope="package")
def _login(_cluster):
    with login.runner(_cluster) as run_pytest:
        yield run_pytest


@pytest.fixture
def lab(_cluster):
    """The cluster. A test that leaves a job or a process in it fails."""
    yield _cluster
    try:
        until(lambda: not _cluster.queue() and not _cluster.programs(), 20)
    finally:
        _cluster.run("scancel", "--user=root")


@pytest.fixture(autouse=True)
def _run_inside(request, tmp_path):
    """The function that runs this test inside the cluster, or None if it is to run here."""
    on_login_host, in_job = map(request.node.get_closest_marker, ("on_login_host", "in_job"))
    if is_inside() or not (on_login_host or in_job):
        return None
    arguments = [f"{request.path}::{request.node.name}", f"--basetemp={tmp_path / 'inside'}", "--no-skips"]
    arguments += ["-qs", "-p", "no:cacheprovider", "-o", "log_cli=true"]
    command = [sys.executable, "-m", "pytest", *arguments]

    def on_a_cluster_of_its_own():
        with Lab.running(settings=on_login_host.args) as own:
            own.run(*command)

    def as_a_job():
        lines = ["#!/bin/sh", *(f"#SBATCH {line}" for line in in_job.args), shlex.join(command)]
        Path("job.sh").write_text("\n".join(lines))
        lab.batch("job.sh")

    if on_login_host and on_login_host.args:
        return on_a_cluster_of_its_own
    lab = request.getfixturevalue("lab")
    if in_job:
        return as_a_job
    run_pytest = request.getfixturevalue("_login")
    return lambda: run_pytest(arguments, tmp_path / "inside.log")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if run_inside := pyfuncitem.funcargs.get("_run_inside"):
        run_inside()
        return True
    return None
