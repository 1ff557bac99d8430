"""Containers, limits on submitted jobs and the path from which a node imports. `tests/cluster` has the real thing."""

import contextlib
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

import distcollect as dc
from distcollect.cli import site
from distcollect.launch.base import Job, TooManyJobs
from distcollect.launch.first_jobs import start_first_jobs
from distcollect.launch.local import LocalLauncher
from distcollect.launch.parameters import node_parameters
from distcollect.launch.submitit import SubmititLauncher
from distcollect.process.forkserver import python_command
from distcollect.process.hardware import PYTHON_VERSION
from distcollect.util.errors import summary
from tests.fakes import Count
from tests.helpers import collector, python, until, values, workers_alive


@pytest.mark.full
def test_a_node_imports_nothing_from_a_working_folder_that_is_not_on_the_scripts_path():
    for name in ("zstandard", "signal", "pkgutil", "torch", "pickle"):
        Path(f"{name}.py").write_text("open('imported', 'w')")
    script = Path("own/train.py")
    script.parent.mkdir()
    script.write_text(
        "import sys, distcollect as dc\nfrom tests.fakes import Count\n"
        "class Env(Count):\n    def path(self):\n        return sys.path\n"
        "with dc.DistributedDataCollector([Env], frames_per_batch=1, launcher='mp') as collector:\n"
        "    print(collector.call_env('path') == [sys.path])"
    )
    assert python(script).stdout == "True\n" and not Path("imported").exists()


def test_a_folder_on_the_scripts_path_stays_text(monkeypatch):
    folder = Path("a 'b' \"c\" $d\\ é:\n").absolute()
    folder.mkdir()
    (folder / "own.py").write_text("def main():\n    print('found')")
    monkeypatch.syspath_prepend(folder)
    assert subprocess.check_output(python_command("own:main"), text=True) == "found\n"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("./enter  --nv 'my image.sif' $WORD python\n", ["--nv", "my image.sif", "from-setup", "python"]),
        (["./enter", "--nv", Path("my image.sif"), "$WORD"], ["--nv", "my image.sif", "$WORD"]),
    ],
)
def test_python_names_the_command_that_a_job_starts(fake_slurm, tmp_path, given, words):
    Path("enter").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    Path("enter").chmod(0o755)
    fake_slurm.numbers_jobs()
    fake_slurm.runs("srun", 'while [ "$1" != /bin/sh ]; do shift; done; exec "$@"')
    settings = node_parameters(1, {"slurm_python": given, "setup": "export WORD=from-setup"})
    with contextlib.closing(SubmititLauncher(tmp_path, settings)) as launcher:
        launcher.start(None, [7], 0)
    lines = subprocess.check_output(["/bin/bash", *fake_slurm.scripts()], text=True).splitlines()
    assert lines[: len(words) + 2] == [*words, "-u", "-c"] and lines[-3:] == [str(tmp_path), "7", "0"]
    assert "#SBATCH --python" not in fake_slurm.scripts()[0].read_text() and sys.executable not in lines


@pytest.mark.parametrize(("given", "problem"), [(" ", "it is empty"), ([], "it is empty"), ("run 'a", "no closing")])
def test_a_python_that_is_no_command_is_refused(given, problem):
    with pytest.raises(ValueError, match=f"python=.* no command \\({problem}"):
        dc.DistributedDataCollector([Count], frames_per_batch=1, slurm_kwargs={"python": given})


def test_another_installation_of_python_keeps_its_own_libraries_and_gets_the_scripts_folders(monkeypatch):
    venv.create("image")
    [packages] = Path("image").absolute().glob("lib/*/site-packages")
    (packages / "numpy.py").write_text("WHOSE = 'the image'")
    Path("own.py").write_text("def main():\n    import numpy\n    print(numpy.WHOSE)")
    monkeypatch.syspath_prepend(Path.cwd())
    assert subprocess.check_output(["image/bin/python", *python_command("own:main")[1:]], text=True) == "the image\n"


def test_another_version_of_python_says_so_before_it_imports_anything(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 99, 0))
        command = python_command("own:main")
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr.startswith(f"this is Python {PYTHON_VERSION}, but the script runs 3.99")


def test_a_summary_gives_the_cause_and_not_what_slurm_printed_after_it():
    tail = "the cause\nsrun: error: host: task 0: Exited with exit code 1\nsrun: Terminating StepId=7.0"
    assert summary(dc.LaunchError("it ended", log_tail=tail)) == "it ended the cause"


def test_a_port_in_master_addr_is_refused():
    with pytest.raises(ValueError, match="master_addr='login:29500' .* tcp_port"):
        dc.DistributedDataCollector([Count], frames_per_batch=1, master_addr="login:29500")


def test_inside_a_job_a_missing_sbatch_is_an_error(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "81")
    with pytest.raises(dc.LaunchError, match="job 81, but sbatch.* launcher='mp' .* submitit_delayed_launcher"):
        dc.DistributedDataCollector([Count], frames_per_batch=1)
    with pytest.raises(dc.LaunchError, match="job 81, but sbatch.* on the login host"):
        dc.submitit_delayed_launcher(1)(print)()
    monkeypatch.setenv("SLURM_JOB_NODELIST", "a")
    with pytest.raises(dc.LaunchError, match="job 81, but sbatch.* launcher='mp'"):
        dc.DistributedDataCollector([Count], frames_per_batch=1, launcher="srun")
    with collector("dist-sync", [Count], frames=2) as running:
        assert values(next(running), "observation") == [1, 2]


def test_doctor_notes_a_container_that_the_nodes_would_not_enter(monkeypatch):
    monkeypatch.setenv("APPTAINER_CONTAINER", "/images/a.sif")
    [note] = site.container_notes({})
    assert f"'python=apptainer exec /images/a.sif {sys.executable}'" in note.remedy
    assert not list(site.container_notes({"python": "any"}))


def test_as_many_jobs_as_fit_are_started_in_few_calls():
    for room in range(35):
        started, calls = [], []

        def start(nodes, room=room, started=started, calls=calls):
            calls.append(nodes)
            if len(started) + len(nodes) > room:
                raise TooManyJobs("full")
            started += nodes
            return [Job(str(node), None) for node in nodes]

        jobs, refusal = start_first_jobs(range(5, 37), needed=0, start=start, stop=pytest.fail)
        assert [int(job.id) for job in jobs] == started == list(range(5, 5 + min(room, 32)))
        assert refusal == ("full" if room < 32 else "") and len(calls) <= 12


@pytest.fixture
def limit(monkeypatch):
    """Local nodes under a limit on their number, which is the entry of the list that this gives."""
    start, limit = LocalLauncher.start, [2]

    def limited(self, credentials, nodes, *args, **kwargs):
        if len(self._processes) + len(nodes) > limit[0]:
            raise TooManyJobs("SLURM refused the job: QOSMaxSubmitJobPerUserLimit", stage="job")
        jobs = start(self, credentials, nodes, *args, **kwargs)
        time.sleep(0.3)  # they call before the others' fate is known
        return jobs

    monkeypatch.setattr(LocalLauncher, "start", limited)
    return limit


@pytest.mark.full
def test_nodes_past_the_limit_come_when_there_is_room(limit, caplog):
    with collector("dist-sync", [Count] * 5, frames=3, min_nodes=2) as running:
        assert values(next(running), "observation") == [1, 2, 3] * 5
        nodes = running.stats()["nodes"]
        assert [node["state"] for node in nodes] == ["running"] * 2 + ["pending"] * 3
        assert "QOSMaxSubmitJobPerUserLimit" in nodes[4]["queue_reason"]
        limit[0] = 5
        until(lambda: {node["state"] for node in running.stats()["nodes"]} == {"running"})
        assert values(next(running), "collector", "worker_id")[::3] == [0, 1, 2, 3, 4]
        assert running.stats()["restarts"] == 0
    assert [record.levelname for record in caplog.records if "only 2 of 5" in record.message] == ["WARNING"]
    assert "replaced" not in caplog.text


@pytest.mark.parametrize("min_nodes", [None, 3])
def test_a_limit_below_the_nodes_that_are_needed_is_an_error(limit, min_nodes):
    with pytest.raises(dc.LaunchError, match="only 2 of 5 .* min_nodes .*QOSMaxSubmitJobPerUserLimit"):
        collector("dist-sync", [Count] * 5, frames=3, min_nodes=min_nodes)
    assert not workers_alive()
