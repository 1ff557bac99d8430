"""The GPU paths over stand-ins. `tests/test_gpu.py` has the same cases for a real GPU."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn
from torch.overrides import TorchFunctionMode

import distcollect as dc
from tests.fakes import Count
from tests.helpers import collect, collector, values

WIDE = 50_000  # floats, so that a batch's memory is large enough to be recycled


class Wide(Count):
    observation_space = spaces.Box(0, np.inf, (WIDE,), np.float32)

    def __init__(self, delay=0):
        super().__init__(1000, delay)

    def observe(self):
        return np.full(WIDE, self.count, np.float32)


class SlowCopies(TorchFunctionMode):
    """Takes the meta device for a busy GPU: a copy that nobody waits for reads its source only in `finish`."""

    def __init__(self):
        super().__init__()
        self.copies = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.to and result.is_meta and result.shape[-1:] == (WIDE,):
            # Like the GPU, this knows the source by its address, and does not keep it from being recycled.
            source = ctypes.c_float.from_address(args[0].data_ptr())
            waits = not (kwargs.get("non_blocking") or True in args[1:])
            self.copies.append(ctypes.c_float(source.value) if waits else source)
        return result

    def finish(self):
        return sorted(copy.value for copy in self.copies)


def test_a_batchs_memory_is_not_recycled_before_it_has_been_copied_to_the_storing_device():
    with collector("in-process", Wide, frames=2, storing_device="meta") as running, SlowCopies() as gpu:
        for _ in range(3):
            assert next(running)["observation"].is_meta
        assert gpu.finish() == [1, 2, 3, 4, 5, 6]  # the first observation and next observation of each batch


def no_gpu():
    raise RuntimeError("Attempting to deserialize object on a CUDA device but torch.cuda.is_available() is False")


class GpuTensor(torch.Tensor):
    """Says that it is on a GPU which no process has, and like such a tensor cannot be unpickled."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True
    device = torch.device("cuda:99")

    def __reduce_ex__(self, protocol):
        return no_gpu, ()

    def __deepcopy__(self, memo):
        return on_gpu(self.item())


def on_gpu(value):
    return torch.tensor([value]).as_subclass(GpuTensor)


class Loose(nn.Module):
    """Its action has a digit for each of its tensors, which is 1 if that one is on the meta device."""

    in_keys, out_keys = ("observation",), ("action",)

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.scale, self.masks, self.on_the_cpu = on_gpu(2.0), {"legal": [on_gpu(3.0)]}, torch.ones(1)

    def forward(self, td):
        tensors = self.weight, self.scale, self.masks["legal"][0], self.on_the_cpu
        return TensorDict(action=torch.tensor([float("".join(str(int(tensor.is_meta)) for tensor in tensors))]))


@pytest.mark.parametrize("kind", ["in-process", "multi-sync"])
def test_a_policys_loose_gpu_tensors_move_with_it(kind):
    policy = Loose()
    [batch] = collect(kind, [Count], policy, frames=2, device="meta")
    assert values(batch, "action") == [1110, 1110]
    assert type(policy.scale) is GpuTensor and not policy.scale.is_meta


def test_a_gpu_tensor_in_a_closure_arrives_and_is_never_moved_under_the_user():
    scale = on_gpu(2.0)

    def policy(td):
        return td.set("action", torch.tensor([scale.item()]))

    assert values(collect("multi-sync", [Count], policy, frames=1)[0], "action") == [2]
    with collector("in-process", Count, policy, frames=1, device="meta"):
        assert type(scale) is GpuTensor and not scale.is_meta


class Simulator(Count):
    def state(self):
        return {"positions": [on_gpu(7.0)]}

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"contacts": SimpleNamespace(force=on_gpu(8.0))}


@pytest.mark.parametrize(
    ("kind", "factory"),
    [("multi-sync", Simulator), ("in-process", dc.ParallelEnv(1, Simulator))],
    ids=["worker", "parallel-env"],
)
def test_a_gpu_result_of_call_env_arrives_where_there_is_no_gpu(kind, factory):
    with collector(kind, [factory], frames=1) as running:
        [result] = running.call_env("state")
    assert result["positions"][0].device.type == "cpu" and result["positions"][0].tolist() == [7]


def test_a_gpu_tensor_inside_a_recorded_object_arrives_where_there_is_no_gpu():
    [batch] = collect("multi-sync", [lambda: dc.GymWrapper(Simulator(), info_keys=["contacts"])], frames=1)
    assert batch[0, 0]["next", "contacts"].force.tolist() == [8]
