"""A worker that ends in mid-run finishes its files as at a shutdown, and leaves nothing running."""

import atexit
import contextlib
import gzip
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest

import distcollect as dc
from distcollect.launch.local import LocalLauncher
from distcollect.process import shutdown
from tests.fakes import Count
from tests.helpers import alive, collect, collector, episode_collector, python, sampled, started, until, values
from tests.supervise.test_hardships import is_first, node_pid


class Films(Count):
    """Its `close` writes a video, but not while there is a file named "busy". It raises once, when told to."""

    def step(self, action):
        if Path("raise").exists() and is_first("has-raised"):
            raise OSError("the simulator went away")
        return super().step(action)

    def close(self):
        Path(f"closing-{os.getpid()}").touch()
        until(lambda: not Path("busy").exists())
        Path(f"video-{os.getpid()}").write_text("kept")


def videos():
    return {int(path.name.split("-")[1]) for path in Path().glob("video-*") if path.read_text() == "kept"}


ENDS = [
    ("retires", 1, False),
    ("raises", 2, False),
    ("retires", 2, True),
    ("raises", 1, True),
    ("hands over", 1, False),
]


@pytest.mark.full
@pytest.mark.parametrize(("end", "workers", "is_parallel"), ENDS)
def test_training_goes_on_while_a_worker_that_ends_closes_its_env(end, workers, is_parallel, monkeypatch, caplog):
    monkeypatch.setattr(shutdown, "STOP_SECONDS", 100)
    monkeypatch.setattr(LocalLauncher, "has_time_limits", end == "hands over")
    factory = dc.ParallelEnv(1, Films) if is_parallel else Films
    options = {"num_workers_per_collector": workers, "on_env_error": "restart"}
    with collector("dist-sync", factory, frames=3 * workers, **options) as running:
        before, node = set(running.call_env("pid")), node_pid(running)
        Path("busy").touch()
        Path("raise").touch() if end == "raises" else os.kill(node, signal.SIGUSR2)
        ending = 1 if end == "raises" else workers
        until(lambda: next(running) is not None and len(list(Path().glob("closing-*"))) == ending, 20)
        for _ in range(10):
            assert values(next(running), "observation") == [1, 2, 3] * 2 * workers
            time.sleep(0.2)
        # A job of its own starts at once. On the same host, the new env may need what the old one holds.
        assert until(lambda: end != "hands over" or node_pid(running) != node)
        assert len(running.call_env("pid")) == 2 * workers - (0 if end == "hands over" else ending)
        Path("busy").unlink()
        until(lambda: len(videos()) == ending and not any(map(alive, videos())), 20)
        assert videos() <= before
        until(lambda: len(running.call_env("pid")) == 2 * workers)
    assert "close()" not in caplog.text and running.stats()["restarts"] == 1


@pytest.mark.full
def test_a_shutdown_waits_for_a_node_that_is_still_closing(monkeypatch):
    monkeypatch.setattr(shutdown, "STOP_SECONDS", 100)
    with collector("dist-sync", [Films], frames=3) as running:
        [pid] = running.call_env("pid")
        Path("busy").touch()
        os.kill(pid, signal.SIGUSR2)
        until(lambda: running.stats()["restarts"] and Path(f"closing-{pid}").exists())
        threading.Timer(1, Path("busy").unlink).start()
    assert videos() == {pid}


def test_a_retired_node_that_never_closes_is_cut_short_and_replaced(monkeypatch, caplog):
    monkeypatch.setattr(shutdown, "STOP_SECONDS", 100)
    with collector("dist-sync", [Films], frames=3) as running, monkeypatch.context() as patch:
        patch.setattr(shutdown, "CLOSE_SECONDS", 0.3)
        [pid] = running.call_env("pid")
        Path("busy").touch()
        os.kill(pid, signal.SIGUSR2)
        until(lambda: running.stats()["restarts"])
        assert values(next(running), "observation") == [1, 2, 3] and not alive(pid)
        Path("busy").unlink()
    assert "node 0 was still in close() 0.3 s" in caplog.text


class Destroyed:
    def __del__(self):
        Path("destroyed").write_text("kept")


class Relies(Count):
    """It has no `close`, and relies on all that happens when a script ends."""

    def __init__(self):
        super().__init__()
        self.folder, self.writer = tempfile.TemporaryDirectory(prefix="scratch", dir="."), Destroyed()
        zipped = gzip.open("zipped", "wt")  # noqa: SIM115
        atexit.register(zipped.write, "kept")
        threading.Thread(target=write_after_the_main_thread).start()


def write_after_the_main_thread():
    threading.main_thread().join()
    time.sleep(0.1)
    Path("threaded").write_text("kept")


@pytest.mark.parametrize("where", sampled(["worker", "node", "parallel", "own"], quick=["worker", "own"]))
def test_what_runs_when_a_script_ends_runs_when_a_worker_does(where, monkeypatch):
    monkeypatch.setattr(shutdown, "STOP_SECONDS", 100)
    if where == "own":
        with contextlib.closing(dc.ParallelEnv(1, Relies)) as env:
            env.start()
            env.reset()
    else:
        factory = dc.ParallelEnv(1, Relies) if where == "parallel" else Relies
        collect("rpc-sync" if where == "node" else "multi-sync", [factory], frames=3)
    assert sorted(path.name for path in Path().iterdir() if "logs" not in path.name) == [
        "destroyed",
        "threaded",
        "zipped",
    ]
    assert gzip.decompress(Path("zipped").read_bytes()) == b"kept"


def test_a_thread_that_never_ends_keeps_no_handler_from_running(monkeypatch, caplog):
    def make():
        shutdown.CLOSE_SECONDS = 0.3
        threading.Thread(target=threading.Event().wait).start()
        atexit.register(Path("handled").write_text, "kept")
        return Count()

    monkeypatch.setattr(shutdown, "STOP_SECONDS", 100)
    collect("multi-sync", [make], frames=3)
    assert Path("handled").read_text() == "kept" and "threads that are no daemons still ran 0.1 s" in caplog.text


@pytest.mark.full
def test_the_handlers_of_the_process_that_a_worker_is_forked_from_do_not_run():
    Path("script.py").write_text("""
import atexit, os, tempfile, distcollect as dc
from distcollect.process import forkserver
from tests.fakes import Count
folder = tempfile.TemporaryDirectory(dir=".")
atexit.register(print, "inherited")
forkserver.become_template()
make = lambda: atexit.register(print, "own") and Count()
list(dc.MultiSyncDataCollector([make], frames_per_batch=1, total_frames=1))
print(os.path.isdir(folder.name), flush=True)
os._exit(0)
""")
    assert python("-u", "script.py").stdout == "own\nTrue\n"


class FailsOneReset(Count):
    def reset(self, **keywords):
        if is_first("has-raised"):
            raise OSError("the simulator went away")
        return super().reset(**keywords)


@pytest.mark.full
@pytest.mark.parametrize("batch", [dc.SerialEnv, dc.ParallelEnv])
def test_a_reset_that_raises_at_the_start_of_a_group_costs_one_restart(batch, caplog):
    with episode_collector("multi-sync", [batch(2, FailsOneReset)], episodes=2, on_env_error="restart") as running:
        assert values(next(running), "observation") == [1, 2, 3] * 2
    assert running.stats()["restarts"] == 1 and "the simulator went away" in caplog.text


SLEEP = [sys.executable, "-S", "-c", "import time; time.sleep(300)"]


class Solves(Count):
    """Starts a solver in a session of its own with no environment, and another as a daemon."""

    def __init__(self):
        super().__init__()
        quiet = {"start_new_session": True, "env": {}, "stderr": subprocess.DEVNULL}
        self.solver = subprocess.Popen(SLEEP, stdout=subprocess.DEVNULL, **quiet)
        self.daemon = int(subprocess.check_output(["/bin/sh", "-c", '"$@" >&2 & echo $!', "sh", *SLEEP], **quiet))
        with open("solvers", "a") as file:
            print(self.solver.pid, self.daemon, file=file)

    def solvers(self):
        return self.solver.pid, self.daemon


@pytest.fixture
def solvers():
    """Lists the solvers that have been started. Those that a failing test leaves are killed."""

    def listed():
        return [int(pid) for pid in Path("solvers").read_text().split()] if Path("solvers").exists() else []

    yield listed
    for pid in listed():
        with contextlib.suppress(psutil.Error):
            if psutil.Process(pid).cmdline() == SLEEP:
                os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("is_parallel", sampled([False, True], quick=[False]))
def test_an_envs_programs_end_with_their_worker_and_no_others_do(is_parallel, solvers):
    factory = dc.ParallelEnv(1, Solves) if is_parallel else Solves
    with started(SLEEP, start_new_session=True) as scripts_own:
        with collector("dist-sync", factory, frames=3) as running:
            doomed, spared = running.call_env("solvers")
            os.kill(node_pid(running), signal.SIGKILL)
            until(lambda: not any(map(alive, doomed)), 10)
            until(lambda: len(running.call_env("pid")) == 2)
            assert all(map(alive, spared))
        until(lambda: not any(map(alive, solvers())), 10)
        assert len(solvers()) == 6 and scripts_own.poll() is None


@pytest.mark.full
@pytest.mark.parametrize(
    "program",
    [
        "collector = dc.MultiSyncDataCollector([Solves], frames_per_batch=1); next(collector)",
        "from distcollect.process import forkserver; forkserver.become_template(); Solves()",
    ],
    ids=["learner", "slurm's node"],
)
def test_an_envs_programs_end_when_this_is_killed(program, solvers):
    script = f"import distcollect as dc; from {__name__} import Solves; {program}; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started([sys.executable, "-c", script], start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == b"\n" and [*map(alive, solvers())] == [True, True]
        os.killpg(process.pid, signal.SIGKILL)
        until(lambda: not any(map(alive, solvers())), 10)
