"""Runs a function on the ranks of a real gloo group, each in a process of its own."""

import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch.distributed as dist

from distcollect.process import forkserver
from tests.helpers import until


def main(folder, rank, count, timeout, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # so that two ranks may share one GPU
    try:
        function = pickle.loads((folder / "function").read_bytes())
        store = dist.FileStore(str(folder / "store"), count)
        store.set(f"here-{rank}", "")
        store.wait([f"here-{each}" for each in range(count)])  # so that a short timeout is not spent on imports
        dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=timedelta(seconds=timeout))
        result = function(rank)
    except SystemExit as error:
        result = error
    except BaseException:
        result = AssertionError(f"rank {rank} raised:\n{traceback.format_exc()}")
    (folder / f"partial-{rank}").write_bytes(cloudpickle.dumps(result))
    (folder / f"partial-{rank}").rename(folder / f"result-{rank}")


def on_ranks(count, function, *, timeout=120, backend="gloo"):
    """What `function(rank)` returns on each. A `SystemExit` is a result, and so is how a rank that left none ended."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "function").write_bytes(cloudpickle.dumps(function))
        ranks = [forkserver.Process(f"{__name__}:main", folder, rank, count, timeout, backend) for rank in range(count)]
        try:
            until(lambda: all(each.wait() for each in ranks), 240)
            endings = [each.wait() for each in ranks]
        finally:
            for each in ranks:
                each.kill()
        files = [folder / f"result-{rank}" for rank in range(count)]
        results = [pickle.loads(file.read_bytes()) if file.exists() else endings[n] for n, file in enumerate(files)]
    failures = [str(each) for each in results if isinstance(each, AssertionError)]
    assert not failures, "\n".join(failures)
    return results


def world():
    return {"process_group": dist.group.WORLD}
