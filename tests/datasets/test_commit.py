"""A fault at each step of a commit, and who may write."""

import concurrent.futures
import contextlib
import errno
import itertools
import json
import os
import resource
import shutil
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import distcollect as dc
from distcollect.datasets import publisher, staging
from tests.dataset_fakes import Fated, assert_recorded, plainly_read, record, starts
from tests.helpers import SYSTEM_PATH
from tests.served_fakes import Drift, tasks


def widening(episode):
    """The last tasks bring a new column, so that the summaries before them are written again."""
    return {"late": 1} if episode["collector", "task_id"][0] >= 2 else {}


def assert_can_be_finished(path):
    """What is in it now is right, and the next call runs the rest."""
    stored = plainly_read(path)
    if list(Path(path, "summary").glob("*")):
        summarised = pq.read_table(Path(path, "summary"))["task_id"].to_pylist()
        assert len(set(summarised)) == len(summarised) and set(summarised) <= stored.keys()
    if Path(path, "dataset.json").exists():
        assert_recorded(tasks(4), path=path, without=set(range(4)) - stored.keys())
    Path("starts").write_text("")
    record(Fated, tasks=tasks(4), output=path, nodes=1, summarize=widening)
    assert starts() == sorted(set(range(4)) - stored.keys())
    assert_recorded(tasks(4), path=path)
    assert pq.read_table(Path(path, "summary")).sort_by("task_id")["late"].to_pylist() == [None, None, 1, 1]


def two_calls(path):
    for count in (2, 4):
        record(tasks=tasks(count), output=path, nodes=1, summarize=widening)


def edit_owner(path, **changes):
    [owner] = Path(path).glob("staging/*/owner.json")
    owner.write_text(json.dumps(json.loads(owner.read_text()) | changes))


def test_a_learner_may_die_before_any_rename(monkeypatch):
    move, copies = publisher._move, {}

    def copy_and_move(source, destination):
        """The copy is what a kill would leave."""
        copies[shutil.copytree("out", f"copy-{len(copies)}")] = destination.parent.name + destination.suffix
        move(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(publisher, "_move", copy_and_move)
        two_calls("out")
    small, commit = ["out.parquet", "out.json"], ["episodes.parquet", "summary.parquet"]
    assert list(copies.values()) == [*small, "out.json", *commit, "out.parquet", *commit, "summary.parquet"]
    for copy in copies:
        edit_owner(copy, mark=0)
        assert_can_be_finished(copy)


@pytest.mark.parametrize("fault", ["full disk", "Ctrl-C after it"])
@pytest.mark.parametrize(
    "step", [3, 4, *(pytest.param(step, marks=pytest.mark.full) for step in (0, 1, 2, 5, 6, 7, 8))]
)
def test_any_rename_may_fail_or_be_the_last(fault, step, monkeypatch):
    move, steps = publisher._move, itertools.count()

    def failing_move(source, destination):
        if (present := next(steps)) >= step and fault == "full disk":
            raise OSError(errno.EDQUOT, "anything")
        move(source, destination)
        if present == step:
            raise KeyboardInterrupt

    expected = pytest.raises(OSError, match="out: Disk quota exceeded") if fault == "full disk" else None
    with monkeypatch.context() as patch, expected or pytest.raises(KeyboardInterrupt):
        patch.setattr(publisher, "_move", failing_move)
        two_calls("out")
    assert_can_be_finished("out")


def with_small_quota():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    return Drift()


def test_a_worker_that_cannot_write_ends_the_run():
    record(tasks=tasks(2))
    with pytest.raises(OSError, match="cannot write in .*out: File too large") as raised:
        record(with_small_quota, tasks=tasks(200), nodes=1)
    assert raised.value.errno == errno.EFBIG
    assert_recorded(tasks(2))


def dying_in_close():
    from distcollect.datasets.episode_file import EpisodeFile

    close = EpisodeFile.close
    EpisodeFile.close = lambda file: (
        close(file) if Path("died").exists() else (close(file), os.mkdir("died"), os._exit(1))
    )
    return Fated()


def test_a_file_that_its_worker_closed_but_never_announced_is_not_published():
    record(dying_in_close, tasks=tasks(3), nodes=1)
    assert starts() == [0, 1, 2] * 2
    assert_recorded(tasks(3))


def always_dying_in_close():
    from distcollect.datasets.episode_file import EpisodeFile

    EpisodeFile.close = lambda file: os._exit(1)
    return Drift()


def test_a_worker_that_can_never_close_its_file_ends_the_run():
    with pytest.raises(dc.WorkerError, match="keeps being lost before it has closed its file"):
        record(always_dying_in_close, tasks=tasks(2), nodes=1, max_restarts=1)


@pytest.mark.full
def test_a_disk_that_really_fills_up():
    def system(*command):
        subprocess.run(command, check=True, env={"PATH": SYSTEM_PATH})

    Path("disk").mkdir()
    system("mount", "-t", "tmpfs", "-o", "size=200k", "tmpfs", "disk")
    try:
        record(tasks=tasks(20), output="disk/out")
        for _ in range(2):
            with pytest.raises(OSError, match="disk/out: No space left on device"):
                record(tasks=tasks(1500), output="disk/out")
        stored = plainly_read("disk/out")
        assert stored.keys() >= set(range(20))
        assert_recorded(tasks(1500), path="disk/out", without=set(range(1500)) - stored.keys())
        system("mount", "-o", "remount,size=20m", "disk")
        assert len(record(tasks=tasks(1500), output="disk/out")) == len(plainly_read("disk/out")) == 1500
    finally:
        system("umount", "--lazy", "disk")


def test_a_writer_on_another_host_is_displaced_only_once_it_is_silent():
    first = staging.Staging(Path.cwd(), timeout=1)
    edit_owner(".", processes=["elsewhere"], host="far", mark=0)
    (first.path / "file").touch()
    with pytest.raises(RuntimeError, match="on far is recording"):
        staging.Staging(Path.cwd(), timeout=1000)
    first._closing.set()
    first._thread.join()
    with contextlib.closing(staging.Staging(Path.cwd(), timeout=1)) as second:
        with pytest.raises(FileNotFoundError):
            (first.path / "file").rename("published")
        first.close()
        assert second.path.exists()
    assert not list(Path().iterdir())


def test_of_writers_that_start_together_one_wins():
    dead = staging.Staging(Path.cwd(), timeout=1)
    dead._closing.set()
    edit_owner(".", mark=0)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(staging.Staging, Path.cwd(), timeout=100) for _ in range(8)]
    [winner] = [call.result() for call in calls if not call.exception()]
    winner.close()
    assert all(type(call.exception()) in (RuntimeError, type(None)) for call in calls)
