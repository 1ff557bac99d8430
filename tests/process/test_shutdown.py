"""An orderly shutdown waits for `close()` and for open files, and says when it cuts one short."""

import contextlib
import ctypes
import gzip
import operator
import os
import signal
import threading
import time
import types
from pathlib import Path

import pytest

import distcollect as dc
from distcollect.launch.local import LocalLauncher
from distcollect.process import shutdown
from distcollect.transport import control
from tests.fakes import Count
from tests.helpers import alive, collect, collector, sampled, until


class Records(Count):
    """Writes a video in `close`, and leaves two files open."""

    def __init__(self, seconds=0):
        super().__init__()
        self.seconds = seconds
        self.text = open(f"text-{os.getpid()}", "w")  # noqa: SIM115
        self.zipped = gzip.open(f"zipped-{os.getpid()}", "wt")  # noqa: SIM115
        self.text.write("kept")
        self.zipped.write("kept")

    def close(self):
        time.sleep(self.seconds)
        Path(f"video-{os.getpid()}").write_text("kept")


def kept_files():
    """How many videos, text files and zipped files are complete."""
    plain = [[path.read_text() for path in Path().glob(f"{name}-*")].count("kept") for name in ("video", "text")]
    return [*plain, [gzip.decompress(path.read_bytes()) for path in Path().glob("zipped-*")].count(b"kept")]


@pytest.fixture
def _patience(monkeypatch):
    """On a busy machine, a healthy process may be slow to answer."""
    monkeypatch.setattr(shutdown, "STOP_SECONDS", 100)


LEVELS = [
    ("multi-sync", 1, False, 0),
    ("dist-async", 2, True, 3),
    ("dist-sync", 1, False, 3),
    ("rpc-async", 1, False, 3),
    ("multi-async", 1, True, 3),
]


@pytest.mark.usefixtures("_patience")
@pytest.mark.parametrize(("kind", "workers", "is_parallel", "seconds"), sampled(LEVELS, quick=LEVELS[:1]))
def test_jobs_are_ended_only_once_envs_are_closed_and_files_flushed(
    kind, workers, is_parallel, seconds, monkeypatch, caplog
):
    kept_when_jobs_end, end_jobs = [], LocalLauncher.close
    monkeypatch.setattr(LocalLauncher, "close", lambda self: (kept_when_jobs_end.append(kept_files()), end_jobs(self)))
    make = dc.EnvCreator(Records, seconds=seconds)
    options = {"num_workers_per_collector": workers} if workers > 1 else {}
    with collector(kind, dc.ParallelEnv(1, make) if is_parallel else make, frames=200, **options) as running:
        next(running)
        until(lambda: len(running.call_env("pid")) == 2 * workers)
        next(running)  # an async run is now in the middle of other fragments
    assert kept_when_jobs_end == [[2 * workers] * 3]
    assert "close()" not in caplog.text


@pytest.mark.full
@pytest.mark.usefixtures("_patience")
@pytest.mark.parametrize("is_parallel", [False, True])
def test_a_worker_is_interrupted_in_a_step_and_then_has_its_time_to_close(is_parallel, caplog):
    class Sleeps(Records):
        def step(self, action):
            Path("stepping").touch()
            time.sleep(1e6)

    make = dc.EnvCreator(Sleeps, seconds=3)
    with collector("dist-async", [dc.ParallelEnv(1, make) if is_parallel else make], frames=2) as running:
        while not Path("stepping").exists():
            with contextlib.suppress(TimeoutError):
                running.next(timeout=0.1)
    assert kept_files() == [1, 1, 1] and "shutdown" not in caplog.text


def test_a_worker_whose_code_swallows_the_interruption_closes_after_its_fragment(monkeypatch, caplog):
    """A policy under torch.compile may swallow it too."""

    class Swallows(Records):
        def step(self, action):
            if not Path("stepping").exists():
                with contextlib.suppress(BaseException):
                    Path("stepping").touch()
                    time.sleep(1e6)
            return super().step(action)

    monkeypatch.setattr(shutdown, "STOP_SECONDS", 20)
    with collector("dist-async", [Swallows], frames=2) as running:
        while not Path("stepping").exists():
            with contextlib.suppress(TimeoutError):
                running.next(timeout=0.1)
    assert kept_files() == [1, 1, 1] and "shutdown" not in caplog.text


def test_a_worker_that_misses_the_interruption_is_interrupted_again(monkeypatch, caplog):
    """Python overlooks a signal that comes just before a wait. Here `pause` takes it, with no bytecode in between."""

    class Misses(Records):
        def step(self, action):
            held = threading.Lock()
            held.acquire()
            waits = [Path("stepping").touch, ctypes.CDLL(None).pause, held.acquire]
            list(map(operator.methodcaller("__call__"), waits))  # calls each from C, where no handler runs

    monkeypatch.setattr(shutdown, "STOP_SECONDS", 20)
    with collector("dist-async", [Misses], frames=2) as running:
        while not Path("stepping").exists():
            with contextlib.suppress(TimeoutError):
                running.next(timeout=0.1)
    assert kept_files() == [1, 1, 1] and "shutdown" not in caplog.text


def test_an_env_that_takes_sigterm_for_itself_is_closed(monkeypatch, caplog):
    class Ignores(Records):
        def __init__(self):
            super().__init__()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    monkeypatch.setattr(shutdown, "STOP_SECONDS", 20)
    collect("dist-sync", [Ignores], frames=2)
    assert kept_files() == [1, 1, 1] and "shutdown" not in caplog.text


@pytest.mark.usefixtures("_patience")
def test_a_shutdown_that_interrupts_a_write_to_the_node_is_orderly(monkeypatch):
    """As a signal handler would, this runs while its own thread holds the connection."""
    length = control._LENGTH

    def pack_and_shut_down(size):
        if threading.current_thread() is threading.main_thread():
            monkeypatch.setattr(control, "_LENGTH", length)
            running.shutdown()
        return length.pack(size)

    with collector("multi-sync", [Records], frames=2) as running:
        next(running)
        hooked = types.SimpleNamespace(pack=pack_and_shut_down, unpack=length.unpack, size=length.size)
        monkeypatch.setattr(control, "_LENGTH", hooked)
        with pytest.raises(RuntimeError, match="has been shut down"):
            next(running)
    assert kept_files() == [1, 1, 1]


@pytest.mark.usefixtures("_patience")
def test_a_close_that_raises_is_told(caplog):
    class Raises(Count):
        def close(self):
            raise OSError("the disk is full")

    collect("dist-sync", [Raises], frames=2)
    assert caplog.messages[-1] == "node 0: close() raised OSError('the disk is full')"


@pytest.mark.usefixtures("_patience")
def test_a_close_that_outlasts_the_limit_is_cut_short(monkeypatch, caplog):
    monkeypatch.setattr(shutdown, "CLOSE_SECONDS", 0.1)
    with collector("dist-sync", [lambda: Records(seconds=1e6)], frames=2) as running:
        [pid] = running.call_env("pid")
    assert caplog.messages[-1] == "node 0 was still in close() 0.1 s into the shutdown, so it was cut short"
    until(lambda: not alive(pid))


@pytest.mark.full
@pytest.mark.parametrize(
    ("workers", "is_parallel", "name"),
    [(1, False, "node 0 was"), (2, False, "node 0: worker 0 was"), (1, True, "env 0 of a ParallelEnv was")],
)
def test_a_frozen_process_is_not_waited_for_and_the_others_close(workers, is_parallel, name, monkeypatch, caplog):
    monkeypatch.setattr(shutdown, "CLOSE_SECONDS", 1e6)
    factory = dc.ParallelEnv(1, Records) if is_parallel else Records
    with collector("dist-sync", factory, frames=2, num_workers_per_collector=workers) as running:
        frozen = running.call_env("pid")[0]
        os.kill(frozen, signal.SIGSTOP)
    [message] = caplog.messages
    assert f"{name} still frozen or busy 2 s into the shutdown" in message
    assert kept_files() == [2 * workers - 1] * 3
    until(lambda: not alive(frozen))


@pytest.mark.usefixtures("_patience")
def test_a_parallel_env_of_the_scripts_own_flushes_files_and_says_when_it_cuts_short(monkeypatch):
    with contextlib.closing(dc.ParallelEnv(1, Records)) as quick:
        quick.start()
        quick.reset()
    assert kept_files() == [1, 1, 1]
    monkeypatch.setattr(shutdown, "CLOSE_SECONDS", 0.1)
    slow = dc.ParallelEnv(1, Records, {"seconds": 1e6})
    slow.start()
    slow.reset()
    with pytest.warns(RuntimeWarning, match=r"env 0 of a ParallelEnv was still in close\(\) 0.1 s into the shutdown"):
        slow.close()
