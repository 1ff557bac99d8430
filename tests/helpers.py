import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import distcollect as dc

ROOT = Path(__file__).parents[1]
SYSTEM_PATH = os.environ["PATH"]
PYTHON_PATH = f"{ROOT}:{ROOT / 'tests/startup'}"

SYNC = ["multi-sync", "dist-sync", "always-sync", "rpc-sync"]
#: Every class and mode. Most are thin layers over an engine, and need a test only of what they add.
KINDS = ["in-process", *SYNC, "multi-async", "dist-async", "rpc-async"]
#: One kind for each engine: in the caller's process, local workers over shared memory, and nodes over a link.
ENGINES = ["in-process", "multi-sync", "dist-sync"]
#: For a test that can also tell whether batches wait for every worker.
ENGINES_AND_ASYNC = [*ENGINES, "dist-async"]
_CLASSES = {
    "multi-sync": (dc.MultiSyncDataCollector, {}),
    "multi-async": (dc.MultiaSyncDataCollector, {}),
    "dist-sync": (dc.DistributedDataCollector, {"launcher": "mp", "sync": True}),
    "dist-async": (dc.DistributedDataCollector, {"launcher": "mp"}),
    "always-sync": (dc.DistributedSyncDataCollector, {"launcher": "mp"}),
    "rpc-sync": (dc.RPCDataCollector, {"launcher": "mp", "sync": True}),
    "rpc-async": (dc.RPCDataCollector, {"launcher": "mp"}),
}


def sampled(cases, quick):
    """Parameters of which only those in `quick` run under `make test`. The rest are marked `full`."""
    assert all(case in cases for case in quick)
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if case in quick else pytest.mark.full)
        for case in cases
    ]


#: For a test with many cases of its own: `make test` runs them in process, and `full` on nodes too.
on_nodes_if_full = pytest.mark.parametrize("kind", sampled(["in-process", "dist-sync"], quick=["in-process"]))


def collector(kind, factory, policy=None, *, frames, batches=None, **options):
    """A collector of any kind, with two nodes unless `factory` is a list, and `frames` from each in a batch."""
    factories = factory if isinstance(factory, list) else [factory] * 2
    if kind in SYNC:
        frames *= len(factories)
    options |= {"frames_per_batch": frames, "total_frames": batches * frames if batches else -1}
    if kind == "in-process":
        return dc.SyncDataCollector(factories[0], policy, **options)
    cls, defaults = _CLASSES[kind]
    return cls(factories, policy, **(defaults | options))


def episode_collector(kind, factory, policy=None, *, episodes, **options):
    """Like `collector`, for batches of so many whole episodes."""
    factories = factory if isinstance(factory, list) else [factory] * 2
    if kind == "in-process":
        return dc.SyncDataCollector(factories[0], policy, trajs_per_batch=episodes, **options)
    cls, defaults = _CLASSES[kind]
    return cls(factories, policy, trajs_per_batch=episodes, **(defaults | options))


def collect(*args, batches=1, **options):
    with collector(*args, batches=batches, **options) as running:
        return list(running)


def rows(batch):
    """A batch's rows, each consecutive steps of one env."""
    return list(batch.reshape(-1, batch.shape[-1]).unbind(0))


def streams(batches):
    """All that each worker with a single env delivered, in order."""
    parts = {}
    for row in (row for batch in batches for row in rows(batch)):
        parts.setdefault(int(row["collector", "worker_id"][0]), []).append(row)
    return [torch.cat(parts[worker]) for worker in sorted(parts)]


def values(td, *key):
    return td[key].flatten().tolist()


def assert_equal(first, second, ignore=()):
    first, second = first.exclude(*ignore), second.exclude(*ignore)
    assert first.shape == second.shape
    assert set(first.keys(True, True)) == set(second.keys(True, True))
    for key, value in first.items(True, True):
        assert value.dtype == second[key].dtype and torch.equal(value, second[key]), key


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return result


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def workers_alive():
    """Our descendants, less the fork server itself."""
    me = psutil.Process()
    return {child.pid for child in me.children(recursive=True) if alive(child.pid)} - {c.pid for c in me.children()}


@contextlib.contextmanager
def started(command, **options):
    """A process that is killed on the way out, so that a failing test does not wait for it."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def python(*args, check=True, **options):
    result = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=280, **options)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result
