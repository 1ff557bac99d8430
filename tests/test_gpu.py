"""What needs a real GPU. `make test-gpu` runs these, and one GPU is enough."""

import os
import time

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import distcollect as dc
from tests.episode_fakes import Dice, column
from tests.fakes import Const, Count
from tests.helpers import collect, collector, episode_collector, python, values
from tests.process.test_devices import Wide
from tests.ranks import on_ranks, world
from tests.served_fakes import Drift, Pilot, assert_plain_episodes, tasks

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
        ("multi-sync", {"devices": "cuda:0", "inference": "node"}),
        ("dist-sync", {"collector_kwargs": {"device": "cuda:0"}, "inference": "node"}),
    ],
)
def test_the_policy_and_batches_on_a_gpu(kind, options):
    assert_follows_pushes(kind, Count, **options)


class SeesCuda(Drift):
    def has_started_cuda(self):
        return torch.cuda.is_initialized()


def test_a_served_policy_on_a_gpu_with_versions_in_use_at_once_and_workers_that_never_start_cuda():
    policy, mine, given, biases = Pilot(horizon=3).cuda(), Pilot(horizon=3), tasks(400), []
    options = {"tasks": given, "action_chunk": 2, "device": "cuda:0", "inference": "node"}
    with episode_collector(
        "multi-async", [lambda: SeesCuda(delay=0.005)] * 4, policy, episodes=2, **options
    ) as running:
        for _ in range(20):
            biases.append(policy.head.bias.detach().cpu())
            batch = next(running)
            for row, version in enumerate(column(batch, "collector", "policy_version")):
                mine.head.bias.data = biases[version]
                assert_plain_episodes(batch[row : row + 1], given, mine, chunk=2)
            policy.head.bias.data += 0.1
            running.update_policy_weights_()
        assert not any(running.call_env("has_started_cuda"))


def test_async_batches_are_not_overwritten_while_the_gpu_is_busy():
    with collector("multi-async", [Wide], frames=2, storing_device="cuda:0") as running:
        batches, matrix = [], torch.ones(8192, 8192, device="cuda:0")
        for _ in range(20):
            for _ in range(10):  # a copy has to queue behind this work
                matrix @ matrix
            batches.append(next(running))
    observations = torch.cat([batch["observation"] for batch in batches]).cpu()
    assert (observations == torch.arange(1, 41)[:, None]).all()


class Loose(Const):
    def __init__(self):
        super().__init__(1.0)
        self.scale, self.offsets = torch.tensor(2.0, device="cuda:0"), [torch.ones(1, device="cuda:0")]

    def forward(self, observation):
        assert self.scale.device == self.offsets[0].device == observation.device
        return observation * self.scale + self.offsets[0]


@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
@pytest.mark.parametrize("kind", ["in-process", "multi-sync"])
def test_a_policys_loose_tensors_move_with_it(kind, device):
    policy = Loose().cuda()
    [batch] = collect(kind, [Count], policy, frames=3, device=device)
    assert values(batch, "action") == [3, 5, 7] and policy.scale.is_cuda


LEARNER_WITHOUT_A_GPU = """
import os, torch, distcollect as dc
from tests.fakes import Count

class Simulator(Count):
    def __init__(self):
        super().__init__()
        os.environ["CUDA_VISIBLE_DEVICES"] = visible

    def state(self):
        return torch.arange(3, device="cuda:0")

visible, os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0"), ""
with dc.MultiSyncDataCollector([Simulator], frames_per_batch=1) as collector:
    print(torch.cuda.device_count(), *collector.call_env("state"))
"""


def test_a_result_of_call_env_reaches_a_learner_without_a_gpu():
    assert python("-c", LEARNER_WITHOUT_A_GPU).stdout == "0 tensor([0, 1, 2])\n"


class Rendering(Count):
    def __init__(self, table):
        super().__init__()
        self.place = torch.cuda.current_device(), os.environ["MUJOCO_EGL_DEVICE_ID"], table.device.index
        self.drawn = torch.rand(1, device="cuda").item()


def test_each_worker_has_its_own_gpu_and_its_factories_are_seeded_there(monkeypatch):
    monkeypatch.delenv("MUJOCO_EGL_DEVICE_ID", raising=False)
    table, indices = torch.ones(1, device="cuda:0"), [0, torch.cuda.device_count() - 1]

    def run():
        options = {"devices": indices, "seed": 0, "policy_factory": lambda: torch.nn.Linear(1, 1, device="cuda")}
        with collector("multi-sync", lambda: Rendering(table), frames=1, **options) as running:
            return values(next(running), "action"), running.call_env("drawn"), running.call_env("place")

    actions, drawn, places = first = run()
    assert first == run() and actions[0] == actions[1] and drawn[0] != drawn[1]
    assert [(current, of_table) for current, _, of_table in places] == [(index, index) for index in indices]
    assert len({renderer for _, renderer, _ in places}) == len(set(indices))


def test_batches_that_arrive_while_a_graph_is_captured_do_not_break_it():
    ones, graph = torch.ones(1, device="cuda:0"), torch.cuda.CUDAGraph()
    with collector("multi-async", lambda: Wide(delay=0.2), frames=2, storing_device="cuda:0") as running:
        next(running)
        with torch.cuda.graph(graph):
            twos = ones * 2
            time.sleep(2)
        graph.replay()
        assert twos.item() == 2 and next(running)["observation"].is_cuda


def test_nccl_with_one_gpu_for_the_learner_and_a_node_names_gloo():
    with pytest.raises(dc.LaunchError, match="share one GPU.*backend='gloo'"):
        collect("dist-sync", [Count], frames=1, backend="nccl", collector_kwargs={"device": "cuda:0"})


# To try the link on one GPU, both we and NCCL must take it for two. Nodes inherit `os.environ`, while NCCL in the
# learner reads what `putenv` has set. It does so once, which is why this runs in a new process.
LEARNER_OVER_NCCL = """
import os, signal
os.environ.update(NCCL_HOSTID="node", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
os.putenv("NCCL_HOSTID", "learner")
from distcollect.transport.links import nccl
from tests.test_gpu import Count, assert_follows_pushes, collector, values

nccl._gpu_id = lambda device: b"the learner's"
options = dict(backend="nccl", collector_kwargs={"device": "cuda:0"})
assert_follows_pushes("dist-sync", [Count] * 2, max_restarts=0, **options)
with collector("dist-sync", [Count], frames=3, **options) as running:
    next(running)
    os.kill(running.stats()["nodes"][0]["pid"], signal.SIGKILL)
    print(values(next(running), "observation"), running.stats()["restarts"])
"""


def test_nccl_carries_weights_and_fragments_and_a_nodes_death_is_a_loss():
    assert python("-c", LEARNER_OVER_NCCL).stdout.splitlines()[-1] == "[1.0, 2.0, 3.0] 1"


def test_brax_on_a_gpu():
    if pytest.importorskip("jax").default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA build")
    [batch] = collect(
        "dist-sync", lambda: dc.BraxEnv("fast", batch_size=(2,), device="cuda", episode_length=3), frames=12
    )
    assert values(batch, "next", "truncated") == [0, 0, 1] * 8


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_a_run_over_an_nccl_group(wrapper):
    def run(rank):
        torch.cuda.set_device(rank % torch.cuda.device_count())
        net, norm = torch.nn.Linear(3, 1).cuda(), dc.RunningNorm(3).cuda()
        policy = DistributedDataParallel(net) if wrapper == "DDP" else fully_shard(net)
        optimizer, task_ids = torch.optim.SGD(policy.parameters(), 0.01), []
        options = {"episodes": 2, "tasks": [{}] * 8, "traj_format": "cat", "storing_device": "cuda", **world()}
        with episode_collector("always-sync", [Dice], policy, **options) as running:
            for batch in running:
                actions = policy(batch["observation"])
                torch.testing.assert_close(actions.detach(), batch["action"], rtol=1e-2, atol=1e-2)
                actions.sum().backward()
                optimizer.step()
                norm.update(batch["observation"], **world())
                task_ids += batch["collector", "task_id"].unique().tolist()
            assert norm.count == running.stats()["frames"]
        return task_ids

    assert on_ranks(2, run, backend="nccl") == [[0, 1, 4, 5], [2, 3, 6, 7]]
