"""Networks that torch does not pickle or copy as they are: they act with the pushed weights, and only with those."""

import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import distcollect as dc
from tests.fakes import Count
from tests.helpers import collector, sampled

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")


def network():
    return nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1))


class OnTensorDicts(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, td):
        return td.set("action", self.net(td["observation"]))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 1)

    def forward(self, observation):
        return self.lstm(observation.reshape(1, -1, 1))[0].reshape(observation.shape)


class StoredLambda(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()
        self.register_buffer("offset", offset := torch.ones(1))
        self.head, self.shift = lambda x: self.net(x), lambda x: x + offset

    def forward(self, observation):
        return self.shift(self.head(observation))


# Each of these returns a policy, and a module that acts as it does and shares its weights.
def parametrized(wrap):
    net = network()
    wrap(net[0])
    return net.eval(), net


def parametrized_lstm():
    net = Recurrent()
    parametrizations.weight_norm(net.lstm, "weight_ih_l0")
    return net, net


def scripted(net):
    return torch.jit.script(net), net


def traced():
    return torch.jit.trace(net := network(), torch.ones(1)), net


def scripted_beside_its_original():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.original = network()
            self.script = torch.jit.script(self.original)

        def forward(self, observation):
            return self.script(observation)

    return (both := Both()), both.original


def scripted_in_a_closure():
    script = torch.jit.script(net := network())
    return lambda td: td.set("action", script(td["observation"])), net


def double(x: torch.Tensor):
    return 2 * x


def scripted_function():
    net, script = network(), torch.jit.script(double)
    return lambda td: td.set("action", script(net(td["observation"])) / 2), net


def compiled_module(backend="eager"):
    return torch.compile(OnTensorDicts(net := network()), backend=backend), net


def compiled_function():
    net = network()
    return torch.compile(lambda td: td.set("action", net(td["observation"])), backend="eager", dynamic=False), net


def compiled_forward():
    policy = OnTensorDicts(network())
    policy.forward = torch.compile(policy.forward, backend="eager")
    return policy, policy.net


def compiled_plain_forward():
    net = nn.Linear(1, 1)
    net.forward = torch.compile(net.forward, backend="aot_eager")
    return net, net


def compiled_in_place():
    policy = OnTensorDicts(network())
    policy.compile(backend="eager")
    return policy, policy.net


def compiled_in_a_closure():
    compiled, net = compiled_module()
    return lambda td: compiled(td), net


def class_with_a_closure():
    net = network()

    class Policy:
        def __call__(self, td):
            return td.set("action", net(td["observation"]))

    return Policy(), net


POLICIES = {
    "spectral norm": lambda: parametrized(parametrizations.spectral_norm),
    "weight norm": lambda: parametrized(parametrizations.weight_norm),
    "orthogonal": lambda: parametrized(parametrizations.orthogonal),
    "old spectral norm": lambda: parametrized(nn.utils.spectral_norm),
    "parametrized lstm": parametrized_lstm,
    "scripted": lambda: scripted(network()),
    "scripted lstm": lambda: scripted(Recurrent()),
    "traced": traced,
    "scripted beside its original": scripted_beside_its_original,
    "scripted in a closure": scripted_in_a_closure,
    "scripted function": scripted_function,
    "stored lambda": lambda: (net := StoredLambda(), net),
    "class with a closure": class_with_a_closure,
    "compiled module": compiled_module,
    "compiled plain module": lambda: (torch.compile(net := network(), backend="eager"), net),
    "compiled function": compiled_function,
    "compiled forward": compiled_forward,
    "compiled plain forward": compiled_plain_forward,
    "compiled in place": compiled_in_place,
    "compiled in a closure": compiled_in_a_closure,
}
CASES = [(name, kind) for name in POLICIES for kind in ("in-process", "dist-sync")]
QUICK = [(name, "in-process") for name in POLICIES if "compiled" not in name]
QUICK += [(name, "dist-sync") for name in ("spectral norm", "stored lambda")]


@pytest.mark.parametrize(("name", "kind"), sampled(CASES, quick=QUICK))
@torch.no_grad()
def test_only_a_push_changes_the_actions(name, kind):
    torch.manual_seed(0)
    policy, net = POLICIES[name]()
    observations = torch.tensor([[1.0], [2.0], [3.0]])
    before = net(observations)
    # One node is enough, and each that runs a compiled policy spends seconds on importing the compiler.
    with collector(kind, [Count], policy, frames=3) as running:
        assert torch.allclose(next(running)["action"], before, atol=1e-6)
        for tensor in (*net.parameters(), *net.buffers()):
            tensor.add_(torch.rand_like(tensor))
        after = net(observations)
        assert not torch.allclose(before, after, atol=1e-3)
        assert torch.allclose(next(running)["action"], before, atol=1e-6)
        running.update_policy_weights_()
        assert torch.allclose(next(running)["action"], after, atol=1e-6)
    for tensor in net.parameters():  # the user's own policy still uses the user's weights
        tensor.add_(1)
    assert torch.allclose(dc.GymWrapper(Count()).rollout(3, policy)["action"], net(observations), atol=1e-6)


@pytest.mark.full
@pytest.mark.parametrize("hidden", [False, True])
def test_a_compiled_policy_gets_its_root_entries_and_is_init(hidden):
    def counts(td):
        count = td.get("count", torch.zeros(1)) + 1
        return td.set("count", count).set("action", count * ~td["is_init"])

    compiled = torch.compile(counts, backend="eager")
    with collector("in-process", Count, (lambda td: compiled(td)) if hidden else compiled, frames=5) as running:
        assert next(running)["action"].flatten().tolist() == [0, 2, 3, 0, 2]


def test_in_process_nothing_needs_to_pickle(tmp_path):
    policy, calls = StoredLambda(), []
    policy.lock, policy.numbers = threading.Lock(), (number for number in range(9))
    policy.register_forward_hook(lambda module, inputs, output: calls.append(next(module.numbers)))
    with (tmp_path / "log").open("w") as policy.file, collector("in-process", Count, policy, frames=3) as running:
        first = next(running)["action"]
        policy.net[2].bias.data.add_(1)
        assert torch.equal(next(running)["action"], first)
    assert calls == list(range(6))  # a function that refers to no weights is shared, with all that it refers to


def frames_compiled():
    from torch._dynamo.utils import counters

    return counters["frames"]["ok"]


class KnowsTheCompiler(Count):
    def compilations(self):
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        return frames_compiled(), cache_dir()


@pytest.mark.full
def test_a_push_compiles_nothing_again_and_a_nodes_workers_share_their_cache():
    policy = torch.compile(net := torch.nn.Linear(1, 1), backend="aot_eager")
    with collector("dist-sync", [KnowsTheCompiler], policy, frames=8, num_workers_per_collector=2) as running:
        next(running)
        before = running.call_env("compilations")
        for value in range(4):
            torch.nn.init.constant_(net.bias, value)
            running.update_policy_weights_()
            batch = next(running)
            assert torch.allclose(batch["action"], net(batch["observation"]))
        assert running.call_env("compilations") == before
    assert before[0] == before[1] and before[0][0] == 1
