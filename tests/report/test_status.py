import contextlib
import itertools
import json
import math
import os
import threading
from pathlib import Path

import pytest

import distcollect as dc
from distcollect.launch.local import LocalLauncher
from distcollect.report import status
from distcollect.transport.listener import Credentials
from distcollect.util import private_folder
from tests.fakes import Count
from tests.helpers import collector, python, until


@pytest.fixture(autouse=True)
def _write_often(monkeypatch):
    monkeypatch.setattr(status, "INTERVAL_SECONDS", 0.02)


def written(run_dir):
    with contextlib.suppress(FileNotFoundError):
        return json.loads((run_dir / "status.json").read_text())
    return {}


def writers():
    return [thread for thread in threading.enumerate() if thread.name == "distcollect-status"]


def test_the_file_follows_a_run_through_a_fault_and_holds_no_secret():
    with collector("dist-sync", Count, frames=3, batches=4) as running:
        next(running)
        alive = until(lambda: (now := written(running.run_dir)).get("stats", {}).get("frames") == 6 and now)
        assert (alive["state"], alive["total_frames"], alive["pid"]) == ("alive", 24, os.getpid())
        assert Credentials.load(running.run_dir).secret not in json.dumps(alive)
        os.kill(alive["stats"]["nodes"][1]["pid"], 9)
        list(running)
    until(lambda: not writers())
    last = written(running.run_dir)
    assert (last["state"], last["failure"], last["stats"]) == ("finished", None, running.stats())
    assert ["node 1" in event["text"] for event in last["events"] if event["kind"] == "loss"] == [True]
    assert sum(sample["faults"] for sample in last["history"]) == 1 and last["history"][-1]["frames"] == 24
    assert list(running.run_dir.parent.iterdir()) == [running.run_dir]


def raise_in_with(running):
    with running:
        raise ValueError("the loss\nis NaN")


def interrupt_before_finally(running):
    try:
        raise KeyboardInterrupt
    finally:
        running.shutdown()


def exit_cleanly(running):
    with running:
        raise SystemExit(0)


@pytest.mark.parametrize(
    ("end", "state", "failure"),
    [
        (raise_in_with, "failed", "ValueError: the loss is NaN"),
        (interrupt_before_finally, "failed", "KeyboardInterrupt"),
        (exit_cleanly, "stopped", None),
    ],
)
def test_how_a_run_ended(end, state, failure):
    running = collector("dist-async", [Count], frames=3, batches=2)
    with pytest.raises((ValueError, KeyboardInterrupt, SystemExit)):
        end(running)
    until(lambda: not writers())
    assert (written(running.run_dir)["state"], written(running.run_dir)["failure"]) == (state, failure)


@pytest.mark.full
@pytest.mark.parametrize(
    ("ending", "state", "failure"),
    [
        ("1 / 0", "failed", "ZeroDivisionError: division by zero"),
        ("running.requeue_on_signal(print); signal.raise_signal(signal.SIGUSR1); next(running)", "stopped", None),
    ],
)
def test_how_a_script_without_a_with_block_ended(ending, state, failure):
    start = "running = dc.DistributedDataCollector([Count], frames_per_batch=3, total_frames=9, launcher='mp')"
    python("-c", f"import signal, distcollect as dc\nfrom tests.fakes import Count\n{start}\n{ending}", check=False)
    [run_dir] = Path("distcollect-logs").iterdir()
    assert (written(run_dir)["state"], written(run_dir)["failure"]) == (state, failure)


def test_writing_goes_on_when_the_folder_comes_back(caplog):
    with collector("dist-async", [Count], frames=3) as running:
        next(running)
        running.run_dir.rename("away")
        until(lambda: "cannot write the run's status" in caplog.text)
        next(running)
        assert not running.run_dir.exists()
        Path("away").rename(running.run_dir)
        until(lambda: written(running.run_dir).get("stats", {}).get("frames") == 6)
    assert caplog.text.count("cannot write the run's status") == 1


def test_a_hanging_folder_holds_up_neither_batches_nor_the_shutdown(monkeypatch):
    is_back, write = threading.Event(), status.write
    monkeypatch.setattr(status, "write", lambda *args: is_back.wait() and write(*args))
    monkeypatch.setattr(status, "_CLOSING_SECONDS", 0.01)
    try:
        with collector("dist-async", [Count], frames=3, batches=2) as running:
            assert len(list(running)) == 2
        assert written(running.run_dir) == {}
    finally:
        is_back.set()
    until(lambda: not writers())
    assert written(running.run_dir)["state"] == "finished"


def test_a_full_disk_leaves_the_last_status_whole(monkeypatch):
    run_dir = Path("run").absolute()
    run_dir.mkdir(mode=0o700)
    private_folder.mark(run_dir)
    status.write({"returns": [1.5, math.nan, -math.inf]}, run_dir)
    real_open = os.open
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "open", lambda *args: os.close(real_open(*args)) or real_open("/dev/full", os.O_WRONLY))
        status.write({"returns": []}, run_dir)
    assert written(run_dir) == {"returns": [1.5, None, None]} and os.listdir() == ["run"]


def test_a_long_history_is_thinned_evenly_and_keeps_its_start_its_faults_and_its_peaks():
    history, count = status.History(), 20_000
    for i in range(count):
        lag, faults = 9 * (i == 777), int(i % 1000 == 1)
        history.add(
            status.Sample(time=30.0 * i, frames=i, collecting_seconds=i, policy_lag=lag, mean_return=i, faults=faults)
        )
        assert len(history.samples) <= status.MOST_SAMPLES
    samples = history.samples
    assert (samples[0].frames, samples[-1].frames) == (0, count - 1)
    assert max(later.frames - earlier.frames for earlier, later in itertools.pairwise(samples)) < count / 150
    assert sum(sample.faults for sample in samples) == 20
    assert [0 <= sample.frames - 777 < count / 150 for sample in samples if sample.policy_lag == 9] == [True]


def stats(*, node_frames, last_batch_at, waited):
    rate = sum(node_frames) / last_batch_at if last_batch_at else 0.0
    return {"nodes": [{"frames": each} for each in node_frames], "frames_per_second": rate, "wait_seconds": waited}


def test_the_pace_is_recent_and_falls_in_a_stall():
    pace = status.Pace()
    assert pace.measure(stats(node_frames=[0], last_batch_at=0, waited=0), now=0) is None
    for now in range(3, 300, 3):
        pace.measure(stats(node_frames=[100 * now], last_batch_at=now, waited=now), now=now)
    for now in range(300, 400, 3):  # the first node slows down, a second is added, and the learner waits less
        latest = {"node_frames": [30_000 + 10 * (now - 300), 5 * (now - 300)], "last_batch_at": now}
        recent = pace.measure(stats(**latest, waited=300 + (now - 300) / 4), now=now)
    assert [*recent.node_frames_per_second, recent.wait_share] == pytest.approx([10, 5, 0.25], rel=0.1)
    stalled = pace.measure(stats(**latest, waited=325 + 3000), now=now + 3000)
    assert stalled.frames_per_second < 0.2 and stalled.wait_share > 0.99 and stalled.seconds_since_batch == 3000


def test_slow_batches_give_a_steady_rate():
    pace = status.Pace()
    for now in range(300, 1500, 3):
        batches = now // 300
        recent = pace.measure(stats(node_frames=[600 * batches], last_batch_at=300 * batches, waited=0), now=now)
        assert recent.frames_per_second == pytest.approx(2)


def test_a_run_whose_jobs_are_refused_has_a_status(monkeypatch):
    def refuse(*args, **kwargs):
        raise dc.LaunchError("SLURM refused the job")

    monkeypatch.setattr(LocalLauncher, "start", refuse)
    with pytest.raises(dc.LaunchError):
        collector("dist-sync", Count, frames=1)
    [path] = Path("distcollect-logs").glob("*/status.json")
    written = json.loads(path.read_text())
    assert (written["state"], written["failure"]) == ("failed", "LaunchError: SLURM refused the job")
