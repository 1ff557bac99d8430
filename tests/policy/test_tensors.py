"""Policies whose tensors are unusual, or are kept in unusual places."""

import io

import pytest
import torch
from torch import nn

from tests.fakes import Const, Count
from tests.helpers import collector, values

pytestmark = [
    pytest.mark.parametrize("kind", ["in-process", "dist-sync"]),
    pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage|deprecated|invariant checks)"),
]

LAYOUTS = {
    "coo": lambda dense: dense.to_sparse(),
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "bsr": lambda dense: dense.to_sparse_bsr((1, 1)),
    "bsc": lambda dense: dense.to_sparse_bsc((1, 1)),
    "mkldnn": lambda dense: dense.to_mkldnn(),
    "nested": lambda dense: torch.nested.nested_tensor([dense[0], dense[1, 1:]]),
    "quantized": lambda dense: torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
    "transposed": lambda dense: dense.T,
    "with_gaps": lambda dense: dense[:, ::2],
    "expanded": lambda dense: dense[0].expand(2, 3),
    "windows": lambda dense: dense.flatten().unfold(0, 3, 1),
    "channels_last": lambda dense: dense.expand(1, 2, 2, 3).contiguous(memory_format=torch.channels_last),
    "conjugate": lambda dense: (dense * 1j).conj(),
    "bfloat": lambda dense: dense.bfloat16(),
    "flags": lambda dense: dense > 0,
    "scalar": lambda dense: dense.sum(),
    "nothing": lambda dense: dense[:0],
}
if not torch.backends.mkldnn.is_available():
    del LAYOUTS["mkldnn"]


def elements(tensor):
    if tensor.is_nested:
        return torch.cat(tensor.unbind())
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return (dense.imag if dense.is_complex() else dense).flatten().float()


class Layouts(nn.Module):
    def __init__(self, rows):
        super().__init__()
        for name, convert in LAYOUTS.items():
            self.register_buffer(name, convert(torch.tensor(rows)))
        self.parameter = nn.Parameter(torch.tensor(rows).to_sparse())

    def shown(self):
        return torch.cat([elements(getattr(self, name).detach()) for name in [*LAYOUTS, "parameter"]])

    def forward(self, td):
        assert self.csr.layout is torch.sparse_csr and isinstance(self.parameter, nn.Parameter)
        assert self.channels_last.is_contiguous(memory_format=torch.channels_last)
        return td.set("shown", self.shown()).set("action", td["observation"])


@pytest.mark.full
def test_every_layout_acts_and_is_pushed_and_saved(kind):
    first, second = Layouts([[1.0, 0, 0], [0, 2, 0]]), Layouts([[3.0, 4, 0], [5, 0, 6]])
    with collector(kind, [Count], first, frames=1) as running:
        assert values(next(running), "shown") == first.shown().tolist()
        running.update_policy_weights_(second)
        assert values(next(running), "shown") == second.shown().tolist()
        torch.save(running.state_dict(), file := io.BytesIO())
    options = {"frames": 1, "policy_factory": lambda: Layouts([[7.0, 0, 0], [0, 0, 0]])}
    with collector(kind, Count, **options) as running:  # two workers find their unusual tensors equal
        assert values(next(running), "shown")[0] == 7
    with collector(kind, [Count], first, frames=1) as running:
        is_new = torch.__version__ >= "2.15"  # by default, those load no nested tensor
        with torch.serialization.safe_globals([torch._utils._rebuild_nested_tensor] if is_new else []):
            running.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert values(next(running), "shown") == second.shown().tolist()


class Functional(nn.Module):
    """Calls a module that has no values, as ensembles made with `torch.func` do."""

    def __init__(self, value):
        super().__init__()
        self.template, self.weight = Const().to("meta"), nn.Parameter(torch.tensor([value]))

    def forward(self, observation):
        return torch.func.functional_call(self.template, {"weight": self.weight}, (observation,))


def test_a_module_on_the_meta_device_is_left_alone_until_it_is_given_values(kind):
    with collector(kind, [Count], Functional(1.0), frames=1) as running:
        assert values(next(running), "action") == [1]
        running.update_policy_weights_(Functional(2.0).state_dict())
        assert values(next(running), "action") == [2]
        assert list(running.state_dict()["policy_weights"]) == ["weight"]
    with collector(kind, [Count], Const(3.0), frames=1, policy_factory=lambda: Const().to("meta")) as running:
        assert values(next(running), "action") == [3]


def test_a_collector_that_was_built_in_inference_mode(kind):
    with torch.inference_mode():
        policy = nn.Sequential(Const(1.0), nn.BatchNorm1d(1, eps=1e-30).eval())
        policy = nn.Sequential(nn.Unflatten(0, (1, 1)), *policy, nn.Flatten(0))
        running = collector(kind, [Count], policy, frames=1)
    with running:
        assert values(next(running), "action") == [1]
        running.update_policy_weights_({"1.weight": torch.tensor([2.0])}, strict=False)
        with torch.inference_mode():
            assert values(next(running), "action") == [2]
            running.update_policy_weights_()
        assert values(next(running), "action") == [1]


class Listed(Const):
    def __init__(self, value, hidden):
        super().__init__(value)
        self.layers = [Const(hidden)]

    def forward(self, observation):
        return super().forward(observation) + self.layers[0](observation)


def test_a_state_dict_is_completed_by_the_modules_in_a_plain_list(kind):
    policy = Listed(1.0, 10.0)
    with collector(kind, [Count], policy, frames=1) as running:
        assert values(next(running), "action") == [11]
        policy.weight.data += 1
        policy.layers[0].weight.data += 10
        running.update_policy_weights_(policy.state_dict())
        assert values(next(running), "action") == [22]
        running.update_policy_weights_(Listed(3.0, 30.0))
        assert values(next(running), "action") == [33]


class Caches(Const):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.doubled = 2 * self.weight.detach()

    def forward(self, observation):
        return self.doubled


def test_a_module_that_reads_its_weights_as_it_is_unpickled_finds_them(kind):
    with collector(kind, [Count], Caches(21.0), frames=1) as running:
        assert values(next(running), "action") == [42]
