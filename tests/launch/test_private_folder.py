"""Others may write in `log_dir`, and so can put something else in the place of a run's folder."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import threading
from pathlib import Path

import pytest

import distcollect as dc
from distcollect.launch import delayed, mailbox
from distcollect.launch.base import make_run_dir
from distcollect.launch.parameters import node_parameters
from distcollect.launch.submitit import SubmititLauncher
from distcollect.node import program as node
from distcollect.util import private_folder
from tests.fakes import Count
from tests.helpers import collector, sampled, until, values
from tests.transport.test_strangers import Marker


def writable(path):
    path.mkdir()
    path.chmod(0o777)


def link(path):
    Path("elsewhere").mkdir(mode=0o700)
    path.symlink_to(Path("elsewhere").absolute())


def our_notes(path):
    path.mkdir(mode=0o755)
    (path / "status.json").write_text("notes")


def another_run(path):
    make_run_dir(path.parent).rename(path)


def anothers(path):
    path.mkdir(mode=0o755)
    os.chown(path, 65534, 65534)


every_swap = pytest.mark.parametrize(
    "swap", [writable, link, our_notes, another_run, pytest.param(anothers, marks=pytest.mark.full)]
)


def swapped(folder, swap):
    folder.rename(folder.with_name("the real one"))
    swap(folder)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("swap", sampled([writable, link, our_notes, another_run, anothers], quick=[link]))
def test_a_run_puts_nothing_in_a_swapped_folder_and_goes_on_once_its_own_is_back(swap, caplog):
    with collector("dist-sync", Count, frames=3) as running:
        next(running)
        folder = swapped(running.run_dir, swap)
        before = contents(folder)
        os.kill(running.stats()["nodes"][0]["pid"], signal.SIGKILL)
        until(lambda: "cannot be replaced yet" in caplog.text or contents(folder) != before)
        assert values(next(running), "observation") == [1, 2, 3] * 2
        assert contents(folder) == before and "may have been swapped" in caplog.text
        folder.rename("the false one")
        folder.with_name("the real one").rename(folder)
        until(lambda: running.stats()["nodes"][0]["state"] == "running")


@every_swap
def test_a_node_takes_no_credentials_from_a_swapped_folder(swap, monkeypatch):
    folder = swapped(make_run_dir("logs"), swap)
    (folder / "credentials.json").write_text(json.dumps({}))
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.raises(SystemExit, match="may have been swapped"):
        node.main(str(folder), "0", "0")


@every_swap
def test_the_delayed_launcher_unpickles_nothing_from_a_swapped_folder(swap, monkeypatch):
    folder = swapped(make_run_dir("logs"), swap)
    for name in ("call.pkl", "a.request"):
        (folder / name).write_bytes(pickle.dumps(Marker()))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for side in (lambda: delayed._main(str(folder)), lambda: mailbox.MailboxServer(folder).answer(["a.request"])):
        with pytest.raises(PermissionError, match="may have been swapped"):
            side()
    assert not Path("unpickled").exists()


def test_the_login_host_says_that_its_folder_was_swapped_and_cancels_the_job(fake_slurm):
    def swap_once_submitted():
        [script] = until(lambda: list(Path("distcollect-logs").glob("*/1_submission.sh")))
        swapped(script.parent, writable)

    fake_slurm.numbers_jobs()
    fake_slurm.prints("squeue", "1|PENDING|n/a|1:00|1|main|normal|None")
    threading.Thread(target=swap_once_submitted, daemon=True).start()
    with pytest.raises(dc.LaunchError, match="may have been swapped"):
        dc.submitit_delayed_launcher(1)(print)()
    assert fake_slurm.calls("scancel")[0][-1] == "1"


def test_sbatch_reads_our_script_though_the_folder_is_swapped_as_it_starts(fake_slurm):
    folder = make_run_dir("logs")
    swap = f"/bin/mv {folder} gone; /bin/mkdir {folder}; for last; do :; done; echo theirs >{folder}/${{last##*/}}"
    fake_slurm.runs("sbatch", f'{swap}; /bin/cp "$last" submitted; echo 1')
    with contextlib.closing(SubmititLauncher(folder, node_parameters(1))) as launcher:
        launcher.start(None, [0], 0)
    assert "distcollect.node.program:main" in Path("submitted").read_text()


def test_a_projects_group_writable_folder_works_under_any_umask(request):
    before = os.umask(0o002)
    request.addfinalizer(lambda: os.umask(before))
    Path("project").mkdir()
    Path("project").chmod(0o2775)
    Path("link").symlink_to("project")
    with collector("dist-sync", [Count], frames=3, log_dir="link/logs") as running:
        next(running)
        shutil.rmtree(running.run_dir)  # it is made again
        os.kill(running.stats()["nodes"][0]["pid"], signal.SIGKILL)
        until(lambda: running.stats()["restarts"])
        assert values(next(running), "observation") == [1, 2, 3]
        assert running.run_dir.stat().st_mode & 0o777 == 0o700


def test_a_purged_name_is_written_again():
    (name := make_run_dir("logs") / ".name").unlink()
    private_folder.write(name.with_name("file"), b"")
    assert name.read_text() == name.parent.name


@pytest.mark.full
def test_the_secret_stays_private_when_the_logs_are_opened_to_a_colleague(caplog):
    with collector("dist-sync", [Count], frames=3) as running:
        next(running)
        for path in (running.run_dir, *running.run_dir.iterdir()):
            path.chmod(path.stat().st_mode | (0o050 if path.is_dir() else 0o040))
        until(lambda: "credentials.json was open to other accounts" in caplog.text, 30)
        modes = [(running.run_dir / name).stat().st_mode & 0o777 for name in ("credentials.json", "node-0.log")]
        assert modes == [0o600, 0o640] and values(next(running), "observation") == [1, 2, 3]


def test_a_file_system_with_one_owner_and_one_mode_works(monkeypatch):
    """As a Windows drive, or a share that maps every user to one."""

    def fstat(descriptor):
        mode, inode, device, links, _, *rest = real_fstat(descriptor)
        return os.stat_result([mode | 0o777, inode, device, links, 4711, *rest])

    real_fstat = os.fstat
    monkeypatch.setattr(os, "fstat", fstat)
    private_folder.write(path := make_run_dir("logs") / "file", b"text")
    assert private_folder.read(path) == b"text"
