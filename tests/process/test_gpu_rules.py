"""What a worker does about its GPU, over a stand-in for `torch.cuda`. `tests/test_gpu.py` has these for a real one.

From torch's manual: each GPU has a generator of its own, "cuda" means the current device, which starts as the first,
and while a graph is captured no other thread may allocate pinned memory.
"""

import contextlib
import os
import pkgutil
import threading

import pytest
import torch
from tensordict import TensorDict

import distcollect as dc
from distcollect.process import devices, forkserver
from tests.fakes import Count
from tests.helpers import collector, episode_collector, values
from tests.process.test_devices import Wide, on_gpu


class TwoGpus:
    """Its memory is the CPU's. A tensor that was moved to a GPU says so in `moved_to`."""

    def __init__(self, set_attribute):
        self.current, self.is_started, self.waiting = 0, False, []
        self.generators = [torch.Generator().manual_seed(int.from_bytes(os.urandom(7), "big")) for _ in range(2)]
        for name in "device_count is_initialized set_device _lazy_call manual_seed_all".split():  # noqa: SIM905
            set_attribute(torch.cuda, name, getattr(self, name))
        set_attribute(torch.cuda, "device", self.device)
        set_attribute(torch.cuda, "get_rng_state_all", self.get_rng_state_all)
        set_attribute(torch.cuda, "set_rng_state_all", self.set_rng_state_all)
        set_attribute(torch.cuda, "stand_in", self)
        to = torch.Tensor.to

        def move(tensor, *args, **kwargs):
            device = args[0] if args else kwargs.get("device")
            if not (isinstance(device, torch.device) and device.type == "cuda"):
                return to(tensor, *args, **kwargs)
            tensor.moved_to = device.index
            return tensor

        set_attribute(torch.Tensor, "to", move)

    def device_count(self):
        return 2

    def is_initialized(self):
        return self.is_started

    def start(self):
        self.is_started = True
        while self.waiting:
            self.waiting.pop(0)()
        return self

    def _lazy_call(self, function):
        function() if self.is_started else self.waiting.append(function)

    def set_device(self, device):
        self.start().current = device.index

    @contextlib.contextmanager
    def device(self, device):
        before = self.start().current
        self.set_device(device)
        yield
        self.current = before

    def manual_seed_all(self, seed):
        self._lazy_call(lambda: [generator.manual_seed(seed) for generator in self.generators])

    def get_rng_state_all(self):
        return [generator.get_state() for generator in self.start().generators]

    def set_rng_state_all(self, states):
        for generator, state in zip(self.generators, states, strict=False):
            generator.set_state(state)


def draw_on_the_gpu():
    gpus = torch.cuda.stand_in.start()
    return torch.rand(1, generator=gpus.generators[gpus.current])


def run_with_two_gpus(target, *args):
    TwoGpus(setattr)
    pkgutil.resolve_name(target)(*args)


def start_with_two_gpus(*args):
    """The entry point of each process of the run. With a descriptor, that comes first."""
    *descriptor, target, rest = args
    forkserver.Process = with_two_gpus(forkserver.Process)
    run_with_two_gpus(target, *descriptor, *rest)


def with_two_gpus(process):
    return lambda target, *args, **options: process(f"{__name__}:start_with_two_gpus", target, args, **options)


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr(forkserver, "Process", with_two_gpus(forkserver.Process))
    for name in ("CUDA_VISIBLE_DEVICES", "MUJOCO_EGL_DEVICE_ID"):
        monkeypatch.delenv(name, raising=False)
    return TwoGpus(lambda *change: monkeypatch.setattr(*change, raising=False))


class Rendering(Count):
    def __init__(self, table=None):
        super().__init__()
        self.had_started = torch.cuda.is_initialized()
        self.place = torch.cuda.stand_in.start().current, os.environ.get("MUJOCO_EGL_DEVICE_ID")
        self.table, self.drawn = getattr(table, "moved_to", None), draw_on_the_gpu().item()


@pytest.mark.full
@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "01"), ({"CUDA_VISIBLE_DEVICES": "5, 2"}, "52"), ({"MUJOCO_EGL_DEVICE_ID": "3"}, "33")],
    ids=str,
)
def test_each_worker_computes_and_renders_on_its_own_gpu(gpus, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with collector("multi-sync", Rendering, frames=1, devices=["cuda:0", "cuda:1"]) as running:
        assert running.call_env("place") == [(0, expected[0]), (1, expected[1])]


def test_the_processes_of_a_parallel_env_follow_their_worker_and_do_not_start_cuda(gpus):
    with collector("multi-sync", [dc.ParallelEnv(2, Rendering)], frames=2, device="cuda:1") as running:
        assert running.call_env("place") == [(1, "1")] * 2 and running.call_env("had_started") == [False] * 2


def test_the_worker_in_the_scripts_process_leaves_its_gpu_and_generators_alone(gpus):
    before = gpus.get_rng_state_all()
    with collector("in-process", Rendering, frames=1, device="cuda:1") as running:
        assert running.call_env("place") == [(1, "1")]
    assert gpus.current == 0 and "MUJOCO_EGL_DEVICE_ID" not in os.environ and devices.own_gpu() is None
    assert all(map(torch.equal, before, gpus.get_rng_state_all()))


class Watchful(Count):
    def has_started_cuda(self):
        return torch.cuda.is_initialized()


@pytest.mark.full
def test_each_gpu_has_a_server_whose_draws_follow_the_seed_and_whose_workers_do_not_start_cuda(gpus):
    def policy(observation):
        return torch.cat([torch.tensor([float(torch.cuda.stand_in.start().current)]), draw_on_the_gpu()]).sum()[
            None, None
        ]

    class Policy(torch.nn.Module):
        forward = staticmethod(policy)

    def actions(seed):
        options = {"devices": ["cuda", "cuda:1", "cuda:0"], "inference": "node", "max_inference_rows": 1, "seed": seed}
        with episode_collector("multi-sync", [Watchful] * 3, Policy(), episodes=9, **options) as running:
            batch = next(running)
            assert [(each["device"], each["workers"]) for each in running.stats()["servers"]] == [
                ("cuda:0", [0, 2]),
                ("cuda:1", [1]),
            ]
            assert running.call_env("has_started_cuda") == [False] * 3
        assert torch.equal(batch["action"][..., 0] >= 1, batch["collector", "worker_id"] == 1)
        return batch["action"] % 1

    assert torch.allclose(first := actions(0), actions(0), atol=1e-6) and not torch.allclose(
        first, actions(1), atol=1e-6
    )


def policy_from_the_gpu():
    weight = draw_on_the_gpu()
    return lambda td: TensorDict(action=weight.clone())


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "device"), [("multi-sync", "cpu"), ("multi-sync", ["cuda:0", "cuda:1"]), ("in-process", "cuda:1")], ids=str
)
def test_what_factories_draw_on_a_gpu_follows_the_seed(gpus, kind, device):
    def drawn(seed):
        options = {"devices" if isinstance(device, list) else "device": device, "seed": seed}
        with collector(kind, Rendering, frames=1, policy_factory=policy_from_the_gpu, **options) as running:
            return set(values(next(running), "action")), running.call_env("drawn")

    (weights, of_envs), again, other = drawn(1), drawn(1), drawn(2)
    assert (weights, of_envs) == again and len(weights) == 1 and len(set(of_envs)) == len(of_envs)
    assert other[0] != weights and other[1] != of_envs


@pytest.mark.parametrize(("device", "expected"), [("cuda:1", 1), ("cpu", 0)])
def test_a_gpu_tensor_that_a_factory_holds_arrives_on_a_gpu(gpus, device, expected):
    table = on_gpu(1.0)
    with collector("multi-sync", [lambda: Rendering(table)], frames=1, device=device) as running:
        assert running.call_env("table") == [expected]


def test_memory_is_pinned_only_in_the_scripts_thread_and_then_holds_the_batches(monkeypatch):
    empty, pinned, threads = torch.empty, [], set()

    def allocate(*args, pin_memory=False, **kwargs):
        tensor = empty(*args, **kwargs)
        if pin_memory:
            threads.add(threading.current_thread())
            pinned.append(range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes))
        return tensor

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(TensorDict, "to", lambda batch, *args, **kwargs: batch)
    with collector("multi-async", [Wide], frames=2, storing_device="cuda:0") as running:
        for number in range(12):
            observations = next(running)["observation"]
            assert observations[:, 0].tolist() == [2 * number + 1, 2 * number + 2]
    assert threads == {threading.main_thread()} and any(observations.data_ptr() in block for block in pinned)
