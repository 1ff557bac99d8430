import socket
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import distcollect as dc
from tests.fakes import Count
from tests.helpers import values, workers_alive

NO_CUDA = "cuda:99"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"frames_per_batch": 7}, ValueError, "frames_per_batch=7 .* use 6 or 8"),
        ({"frames_per_batch": 0}, ValueError, "frames_per_batch must be an integer of at least 1"),
        ({"frames_per_batch": "8"}, TypeError, "frames_per_batch must be an integer"),
        ({"total_frames": -5}, ValueError, "total_frames .* or -1"),
        ({"seed": 1.5}, ValueError, "seed must be an integer"),
        ({"launcher": "slurm"}, ValueError, "launcher must be one of 'submitit'"),
        ({"launcher": "srun"}, dc.LaunchError, "needs an allocation"),
        ({"launcher": "submitit_delayed"}, ValueError, "decorated with submitit_delayed_launcher"),
        ({"backend": "mpi"}, ValueError, "backend must be one of 'gloo', 'nccl'"),
        ({"compression": "lz4"}, ValueError, "compression must be one of"),
        ({"tcp_port": "http"}, ValueError, "tcp_port must be a port number"),
        ({"heartbeat_timeout": 0}, ValueError, "heartbeat_timeout must be a positive"),
        ({"max_policy_lag": -2}, ValueError, "max_policy_lag must be"),
        ({"min_nodes": 3}, ValueError, "min_nodes=3 .* use 1 to 2"),
        ({"exploration_type": "greedy"}, ValueError, "exploration_type must be one of"),
        ({"collector_class": "single", "num_workers_per_collector": 2}, ValueError, "use 'sync'"),
        ({"collector_class": dict}, ValueError, "collector_class must be"),
        ({"collector_kwargs": {"seed": 1}}, ValueError, r"pass \['seed'\] to the collector itself"),
        ({"collector_kwargs": [{}]}, ValueError, "collector_kwargs has 1 entries for 2 nodes"),
        ({"collector_kwargs": {"device": NO_CUDA}}, ValueError, "device='cuda:99' needs a CUDA device"),
        ({"storing_device": NO_CUDA}, ValueError, "storing_device='cuda:99' needs a CUDA device"),
        ({"storing_device": "gpu"}, ValueError, "storing_device='gpu' is not a device"),
        ({"create_env_kwargs": [{}] * 3}, ValueError, "create_env_kwargs has 3 entries"),
        ({"slurm_kwargs": {"slurm_partiton": "x"}}, ValueError, "unknown parameter 'slurm_partiton'.*slurm_partition"),
        ({"slurm_kwargs": {"nodes": 2}}, ValueError, "nodes=2"),
        ({"slurm_kwargs": {"slurm_comment": "a\ntouch b"}}, ValueError, "line break in 'comment'"),
        ({"log_dir": "/proc/nowhere"}, dc.LaunchError, "cannot write in log_dir='/proc/nowhere'"),
        ({"sync": "false"}, TypeError, "sync must be True or False, not 'false'"),
        ({"split_trajs": "no"}, TypeError, "split_trajs must be True or False"),
        ({"update_after_each_batch": 5}, TypeError, "update_after_each_batch must be True or False"),
        ({"slurm_kwargs": "gpu"}, TypeError, "slurm_kwargs must be a dict"),
        ({"collector_kwargs": "cuda"}, TypeError, "collector_kwargs must be a dict"),
        ({"create_env_kwargs": ["a", "b"]}, TypeError, "create_env_kwargs must be a dict"),
        ({"log_dir": None}, TypeError, "log_dir must be the path of a folder"),
        ({"master_addr": 5}, TypeError, "master_addr must be one line of text"),
        ({"run_name": "a\nb"}, TypeError, "run_name must be one line of text"),
        ({"on_env_error": "ignore"}, ValueError, "on_env_error must be one of 'raise', 'restart'"),
        ({"frames_per_batch": 10**12}, ValueError, "frames_per_batch=1000000000000 cannot fit in this host's"),
        ({"frame_per_batch": 4}, TypeError, "unexpected keyword argument 'frame_per_batch'"),
        ({"create_env_fn": Count}, TypeError, r"must be a list .* \[make_env\] \* 4"),
        ({"create_env_fn": [Count()]}, TypeError, "must be a function or class that makes an env"),
        ({"policy": "random"}, TypeError, "policy must be None or a callable"),
        ({"policy": torch.nn.LazyLinear(2)}, ValueError, "uninitialised lazy parameters"),
        (
            {"policy": (lambda lock: lambda td: lock)(threading.Lock())},
            TypeError,
            "policy cannot be sent to another process",
        ),
    ],
)
def test_bad_arguments_are_refused_by_the_constructor(options, error, message):
    good = {"create_env_fn": [Count] * 2, "frames_per_batch": 8, "sync": True, "launcher": "mp"}
    with pytest.raises(error, match=message):
        dc.DistributedDataCollector(**(good | options))
    assert not workers_alive()


@pytest.mark.full
@pytest.mark.parametrize(("flag", "shape"), [(0, (6,)), (1, (2, 3)), (np.True_, (2, 3))])
def test_numbers_are_valid_flags(flag, shape):
    with dc.DistributedDataCollector([Count] * 2, frames_per_batch=6, launcher="mp", sync=flag) as running:
        assert next(running).shape == shape


def test_nccl_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(ValueError, match="backend='nccl'.* CUDA.* use backend='gloo'"):
        dc.DistributedDataCollector([Count], frames_per_batch=1, backend="nccl", launcher="mp")


def test_the_envs_batch_size_is_checked_as_nodes_join():
    with pytest.raises(ValueError, match="frames_per_batch=8 cannot be shared evenly by 6 envs: use 6 or 12"):
        next(dc.MultiSyncDataCollector([lambda: dc.SerialEnv(3, Count)] * 2, frames_per_batch=8))


def test_total_frames_is_rounded_up_with_a_warning():
    with pytest.warns(UserWarning, match="12 frames will be collected") as caught:
        running = dc.SyncDataCollector(Count(), frames_per_batch=4, total_frames=1e1)
    assert caught[0].filename == __file__
    assert [values(batch, "observation") for batch in running] == [[1, 2, 3, 1], [2, 3, 1, 2], [3, 1, 2, 3]]


def test_an_endless_collector_has_no_length_and_a_closed_one_no_batches():
    with dc.SyncDataCollector(Count, frames_per_batch=4) as running, pytest.raises(TypeError, match="endless"):
        len(running)
    with pytest.raises(RuntimeError, match="shut down"):
        next(running)


def test_a_taken_port_is_named_at_once():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(dc.LaunchError, match=f"tcp_port={port} .*already in use"):
            dc.DistributedDataCollector([Count], frames_per_batch=1, launcher="mp", tcp_port=str(port))


def test_without_slurm_the_default_launcher_says_so_once_and_runs_locally(caplog):
    [batch] = dc.DistributedSyncDataCollector([Count] * 2, frames_per_batch=4, total_frames=4, log_dir="a b'c")
    assert values(batch, "observation") == [1, 2, 1, 2] and caplog.text.count("SLURM was not found") == 1
    assert [path.name for path in sorted(Path("a b'c").glob("*/[!.]*"))] == ["node-0.log", "node-1.log", "status.json"]
