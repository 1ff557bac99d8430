"""Every job is started in the environment and the folder that the collector's constructor saw."""

import contextlib
import os
import threading

import pytest

from distcollect.launch.mailbox import MailboxLauncher, MailboxServer
from distcollect.launch.parameters import node_parameters
from distcollect.launch.srun import SrunLauncher
from distcollect.launch.submitit import SubmititLauncher
from distcollect.process.surroundings import Surroundings
from tests.helpers import until


@pytest.fixture
def seen(fake_slurm, tmp_path):
    """The file in which sbatch and srun note their surroundings."""
    for program in ("sbatch", "srun"):
        fake_slurm.runs(program, f'echo "$LEVEL|$MORE|$SLURM_JWT|$(pwd -P)" >{tmp_path}/seen; echo 1')
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "seen").touch()
    return tmp_path / "seen"


@pytest.mark.parametrize("name", ["submitit", "srun"])
def test_a_later_job_gets_the_first_surroundings_but_the_newest_token(name, seen, fake_slurm, tmp_path, monkeypatch):
    for variable, value in {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a", "LEVEL": "1", "SLURM_JWT": "old"}.items():
        monkeypatch.setenv(variable, value)
    fake_slurm.prints("scontrol", "a")
    launcher = (
        SrunLauncher(tmp_path, node_parameters(1))
        if name == "srun"
        else SubmititLauncher(tmp_path, node_parameters(1, {}))
    )
    with contextlib.closing(launcher):
        for variable, value in {"LEVEL": "2", "MORE": "yes", "SLURM_JWT": "new"}.items():
            monkeypatch.setenv(variable, value)
        monkeypatch.chdir("elsewhere")
        launcher.start(None, [0], 1)
        token = "" if name == "srun" else "new"  # srun cannot use one, and refuses to start with it
        assert until(seen.read_text) == f"1||{token}|{tmp_path}\n"


def test_the_login_host_submits_with_what_the_main_job_has_changed(seen, tmp_path, monkeypatch):
    monkeypatch.setenv("LEVEL", "of the login host")
    login = Surroundings.capture()
    at_start = Surroundings(environment=login.environment | {"LEVEL": "set by SLURM"}, folder=login.folder)
    in_job = Surroundings(environment=at_start.environment | {"MORE": "yes"}, folder=str(tmp_path / "elsewhere"))
    monkeypatch.setattr(Surroundings, "capture", lambda: in_job if threading.current_thread() is job else login)
    job = threading.Thread(
        target=lambda: MailboxLauncher(tmp_path, tmp_path, node_parameters(1, {}), at_start=at_start).start(
            None, [0], 0
        )
    )
    with contextlib.closing(MailboxServer(tmp_path)) as server:
        job.start()
        until(lambda: not server.answer(os.listdir(tmp_path)) and not job.is_alive())
    assert seen.read_text() == f"of the login host|yes||{tmp_path}/elsewhere\n"
