import os

import pytest
import torch

import distcollect as dc
from tests.fakes import Const, Count
from tests.helpers import collect, collector, values

pytestmark = [
    pytest.mark.full,
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


class OnGpu(Const):
    def forward(self, observation):
        assert observation.is_cuda and self.weight.is_cuda
        return observation * self.weight


def assert_follows_pushes(kind, factory, **options):
    policy = OnGpu(1.0).cuda()
    with collector(kind, factory, policy, frames=3, storing_device="cuda:0", **options) as running:
        for scale in (1, 2, 3):
            batch = next(running)
            assert batch.device == torch.device("cuda:0") and batch["action"].is_cuda
            assert values(batch, "action")[:3] == [scale, 2 * scale, 3 * scale]
            policy.weight.data += 1
            running.update_policy_weights_()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("in-process", {"device": "cuda:0"}),
        ("multi-sync", {"devices": "cuda:0"}),
        ("dist-sync", {"collector_kwargs": {"device": "cuda:0"}}),
        ("rpc-sync", {"visible_devices": [0, 0]}),
    ],
)
def test_the_policy_and_batches_on_a_gpu(kind, options):
    assert_follows_pushes(kind, Count, **options)


def test_nccl(monkeypatch):
    # NCCL refuses two ranks on one GPU unless it takes them for two hosts. Nodes copy the environment at launch.
    launch = dc.DistributedDataCollector._launch

    def as_another_host(self, count):
        os.environ["NCCL_HOSTID"] = "node"
        launch(self, count)
        os.environ["NCCL_HOSTID"] = "learner"

    monkeypatch.setenv("NCCL_HOSTID", "learner")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dc.DistributedDataCollector, "_launch", as_another_host)
    assert_follows_pushes("dist-sync", [Count], backend="nccl", collector_kwargs={"device": "cuda:0"}, max_restarts=0)


def test_brax_on_a_gpu():
    if pytest.importorskip("jax").default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA build")
    [batch] = collect(
        "dist-sync", lambda: dc.BraxEnv("fast", batch_size=(2,), device="cuda", episode_length=3), frames=12
    )
    assert values(batch, "next", "truncated") == [0, 0, 1] * 8
