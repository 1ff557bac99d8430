"""`get_worker_info`: which env this is, and its scratch folder."""

import os
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import distcollect as dc
from tests.episode_fakes import Dice
from tests.helpers import collector, episode_collector, sampled, started, until


class Placed(Dice):
    def __init__(self, level=0):
        super().__init__()
        info = dc.get_worker_info()
        self.place, self.scratch = (info.node, info.worker_id, info.env_index), info.scratch
        (self.scratch / "case").mkdir()  # it would fail in a folder that another env has used
        (self.scratch / "case/mesh").touch()

    def where(self):
        return self.place

    def own(self):
        return os.getpid(), self.scratch

    def index_in_a_thread(self):
        found = []
        thread = threading.Thread(target=lambda: found.append(dc.get_worker_info().env_index))
        thread.start(), thread.join()
        return found[0]

    def index_now(self):
        return dc.get_worker_info().env_index


ENVS = {
    "single": (Placed, 1),
    "serial": (dc.SerialEnv(2, Placed), 2),
    "serial from a function": (lambda: dc.SerialEnv(3, Placed), 3),
    "parallel": (dc.ParallelEnv(2, Placed), 2),
    "nested": (lambda: dc.ParallelEnv(2, lambda: dc.SerialEnv(2, Placed)), 4),
}


@pytest.mark.parametrize("name", sampled(list(ENVS), quick=["single", "serial from a function", "parallel"]))
def test_each_env_has_its_number_and_a_private_folder_that_goes_with_it(name):
    factory, size = ENVS[name]
    with collector("dist-sync", factory, frames=24, num_workers_per_collector=2) as running:
        assert running.call_env("where") == [(i // size // 2, i // size, i) for i in range(4 * size)]
        folders = {folder for _, folder in running.call_env("own")}
        assert len(folders) == 4 * size and all(stat.S_IMODE(folder.stat().st_mode) == 0o700 for folder in folders)
    assert not any(folder.parent.exists() for folder in folders)


def test_it_is_none_outside_a_worker_even_beside_one_in_this_process():
    with collector("in-process", dc.SerialEnv(2, Placed), frames=2) as running:
        assert dc.get_worker_info() is None
        assert running.call_env("where") == [(0, 0, 0), (0, 0, 1)]
        [(_, folder), _] = running.call_env("own")
        with pytest.raises(dc.WorkerError, match="each with its own env_index"):
            running.call_env("index_now")
    assert not folder.exists()
    assert dc.SerialEnv(1, lambda: dc.get_worker_info() or Dice()).rollout(1).numel() == 1


def test_a_replacement_has_the_same_number_and_a_kill_leaves_no_folder():
    with collector("multi-sync", Placed, frames=2) as running:
        _, (pid, folder) = running.call_env("own")
        os.killpg(pid, signal.SIGKILL)
        until(lambda: not folder.parent.exists())
        until(lambda: running.call_env("where") == [(0, 0, 0), (1, 1, 1)])
        assert running.call_env("index_in_a_thread") == running.call_env("index_now") == [0, 1]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_nor_does_a_kill_of_the_script(kind):
    code = (
        f"from {__name__} import *; running = collector({kind!r}, [Placed], frames=2); "
        "print(running.call_env('own')[0][1], flush=True); input()"
    )
    with started([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        folder = Path(script.stdout.readline().strip())
        assert folder.exists()
    until(lambda: not folder.parent.exists())


def test_an_env_that_is_built_for_other_env_kwargs_starts_with_an_empty_folder():
    given = [{"env_kwargs": {"level": level}} for level in range(2)]
    with episode_collector("in-process", Placed, episodes=1, tasks=given) as running:
        first, second = (running.call_env("own")[0][1] for _ in zip(given, running, strict=False))
        assert second.exists() and not first.exists()


def test_batches_of_different_sizes_are_counted_through_or_refused():
    with collector("multi-async", [dc.SerialEnv(size, Placed) for size in (3, 1, 2)], frames=6) as running:
        assert [index for _, _, index in running.call_env("where")] == list(range(6))
    for batch in (dc.SerialEnv, dc.ParallelEnv):
        hidden = [lambda size=size, batch=batch: batch(size, Placed) for size in (2, 1)]
        with pytest.raises(ValueError, match="both got env_index 1"):
            next(collector("multi-async", hidden, frames=2))
