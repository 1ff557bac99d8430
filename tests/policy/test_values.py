"""A policy's plain values, modes and devices are the script's."""

import collections
import dataclasses
import enum
import functools
import io
import os
import signal
import types

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

import distcollect as dc
from tests.fakes import Const, Count, cartpole
from tests.helpers import collector, on_nodes_if_full, sampled, values
from tests.policy import imported


def acted(batch):
    [action] = set(values(batch, "action"))
    return action


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


class Shifted(Const):
    def __init__(self, shift=0.0):
        super().__init__()
        self.shift, self.calls = shift, 0

    def forward(self, observation):
        self.calls += 1
        return super().forward(observation) + self.shift, torch.tensor(self.calls)


@dataclasses.dataclass(slots=True)
class Slotted:
    shift: float = 0.0


# Each of these returns a policy whose action is 0, and a function that sets that action through a plain value.
def attribute():
    return (policy := Shifted()), functools.partial(setattr, policy, "shift")


def in_a_closures_module():
    net = Shifted()
    return lambda td: td.set("action", net(td["observation"])[0]), functools.partial(setattr, net, "shift")


def closure_variable(*, has_weights=True):
    net, shift = Const() if has_weights else torch.zeros_like, 0.0

    def change(value):
        nonlocal shift
        shift = value

    return lambda td: td.set("action", net(td["observation"]) + shift), change


def global_variable():
    script = {"__name__": "__main__", "net": Const(), "shift": 0.0}
    exec("def add(x): return x + shift\ndef policy(td): td['action'] = add(net(td['observation']))", script)
    return script["policy"], functools.partial(script.__setitem__, "shift")


def held_by(make, read, write):
    class Holder(Const):
        def forward(self, observation):
            return super().forward(observation) + read(self.held)

    policy = Holder()
    policy.held = make()
    return policy, lambda value: write(policy.held, value)


def method_of_an_object():
    class Agent:
        shift = 0.0

        def act(self, td):
            return td.set("action", torch.tensor([self.shift]))

    return (agent := Agent()).act, functools.partial(setattr, agent, "shift")


def class_attribute():
    class Agent(Const):
        shift = 0.0

        def forward(self, observation):
            return super().forward(observation) + self.shift

    return Agent(), functools.partial(setattr, Agent, "shift")


def argument_of_a_partial():
    def act(net, options, td):
        return td.set("action", net(td["observation"]) + options["shift"])

    options = {"shift": 0.0}
    return functools.partial(act, Const(), options), functools.partial(options.__setitem__, "shift")


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.zeros(1)), 0.0

    def forward(self, observation):
        return self.weight + self.shift


def scripted():
    return (policy := torch.jit.script(Scriptable())), functools.partial(setattr, policy, "shift")


PLACES = {
    "attribute": attribute,
    "module in a closure": in_a_closures_module,
    "closure variable": closure_variable,
    "closure without weights": functools.partial(closure_variable, has_weights=False),
    "global variable": global_variable,
    "object": method_of_an_object,
    "class": class_attribute,
    "partial": argument_of_a_partial,
    "scripted": scripted,
    "array": lambda: held_by(lambda: np.zeros(1, np.float32), torch.from_numpy, np.ndarray.fill),
    "tensor": lambda: held_by(lambda: torch.zeros(1), torch.clone, torch.Tensor.fill_),
    "list": lambda: held_by(list, lambda held: held[-1] if held else 0, list.append),
    "namespace": lambda: held_by(
        lambda: types.SimpleNamespace(x=0.0), lambda held: held.x, lambda held, value: setattr(held, "x", value)
    ),
    "slots": lambda: held_by(Slotted, lambda held: held.shift, lambda held, value: setattr(held, "shift", value)),
    "beside a network": lambda: held_by(
        lambda: (nn.Tanh(), [0.0]), lambda held: held[1][0], lambda held, value: held[1].insert(0, value)
    ),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@on_nodes_if_full
@pytest.mark.parametrize("place", PLACES)
def test_a_push_and_a_checkpoint_carry_a_changed_value(place, kind):
    policy, change = PLACES[place]()
    with collector(kind, [Count], policy, frames=2) as running:
        change(1.0)
        assert acted(next(running)) == 1
        for value in (2.0, 0.0, 3.0):
            change(value)
            running.update_policy_weights_()
            change(9.0)
            assert acted(next(running)) == value
        state = through_a_file(running.state_dict())
    policy, change = PLACES[place]()
    with collector(kind, [Count], policy, frames=2) as running:
        running.load_state_dict(state)
        assert acted(next(running)) == 3
        running.update_policy_weights_()
        assert acted(next(running)) == 3
    assert acted(dc.GymWrapper(Count()).rollout(1, policy)) == 0, "the script's own policy is left alone"


class Mood(enum.Enum):
    CALM, BOLD = 1, 2


SAMPLES = [None, True, 1, 1.0, 2**70, -0.0, float("nan"), 1j, "é\n", b"", b"\x00", Mood.BOLD, torch.half]
SAMPLES += [np.float16(2), np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(["a", "bc"]), np.zeros((0, 2))]
SAMPLES += [torch.ones(2).bfloat16(), [1], (1,), ("tensor", 1), (1, [2.0, {"a": (None,), (1, 2): {3}}])]
SAMPLES += [collections.deque([1], 3), collections.Counter("aab"), collections.OrderedDict(b=1)]
SAMPLES += [collections.defaultdict(list, {(0, 1): [2]})]


@on_nodes_if_full
def test_a_value_keeps_its_type_in_a_push_and_in_a_checkpoint(kind):
    class Tells(Const):
        def __init__(self):
            super().__init__()
            self.value, self.table = 0, collections.defaultdict(list)

        def forward(self, td):
            return td.set("action", td["observation"]).set_non_tensor("told", repr([self.value, self.table]))

    policy = Tells()
    with collector(kind, [Count], policy, frames=1) as running:
        for sample in SAMPLES:
            setattr(policy, "table" if isinstance(sample, collections.defaultdict) else "value", sample)
            running.update_policy_weights_()
            assert next(running).reshape(-1)[0]["told"] == repr([policy.value, policy.table])
            with collector("in-process", Count, Tells(), frames=1) as resumed:
                resumed.load_state_dict(through_a_file(running.state_dict()))
                assert next(resumed)[0]["told"] == repr([policy.value, policy.table])


@pytest.mark.parametrize(
    ("kind", "options"),
    sampled(
        [("in-process", {}), ("dist-sync", {"num_workers_per_collector": 2}), ("multi-sync", {})],
        quick=[("in-process", {}), ("dist-sync", {"num_workers_per_collector": 2})],
    ),
)
def test_a_value_that_the_script_left_alone_keeps_the_workers(kind, options):
    policy, calls = Shifted(), []
    with collector(kind, [Count], policy, frames=options.get("num_workers_per_collector", 1), **options) as running:
        for number in range(5):
            calls += set(values(next(running), "output_1"))
            policy.shift += 1
            policy.calls = 10 if number >= 1 else 0
            running.update_policy_weights_()
    assert calls == [1, 2, 11, 12, 13]


def test_a_replacement_gets_the_values_and_automatic_pushes_carry_them():
    with collector("always-sync", [Count], policy := Shifted(), frames=1) as running:
        next(running)
        policy.shift = 5.0
        assert acted(next(running)) == 5
        os.kill(running.call_env("pid")[0], signal.SIGKILL)
        assert acted(next(running)) == 5


@on_nodes_if_full
@pytest.mark.parametrize("has_factory", [False, True])
def test_a_pushed_module_brings_its_values_and_only_a_partial_push_leaves_the_policys_behind(kind, has_factory):
    policy = Shifted()
    with collector(kind, [Count], policy, frames=1, policy_factory=Shifted if has_factory else None) as running:
        next(running)
        running.update_policy_weights_(Shifted(4.0))
        assert acted(next(running)) == 4
        policy.shift = 1.0
        running.update_policy_weights_({"weight": torch.tensor([10.0])}, strict=False)
        assert acted(next(running)) == 14
        running.update_policy_weights_(policy.state_dict())
        assert acted(next(running)) == 1


@on_nodes_if_full
def test_an_imported_modules_variable_is_pushed_but_its_own_state_is_not(kind, monkeypatch):
    for name, value in {"shift": 0.0, "_is_ready": False, "_offset": None}.items():
        monkeypatch.setattr(imported, name, value)
    with collector(kind, [Count], imported.shifted, frames=1) as running:
        imported.shifted(dc.GymWrapper(Count()).reset())
        imported.shift = 1.0
        assert acted(next(running)) == 11


@on_nodes_if_full
def test_an_object_in_an_imported_module_has_the_scripts_values_from_the_start(kind, monkeypatch):
    monkeypatch.setattr(imported.config, "shift", 2.0)
    with collector(kind, [Count], imported.Configured(), frames=1) as running:
        assert acted(next(running)) == 2
        monkeypatch.setattr(imported, "shift", 10.0)
        running.update_policy_weights_()
        assert acted(next(running)) == 12


@pytest.mark.full
def test_a_replay_buffer_beside_the_network_is_not_pushed():
    class Agent:
        def __init__(self):
            self.net, self.memory, self.table = Const(), [], np.zeros(10_000)
            self.earlier = collections.deque(Slotted() for _ in range(20_000))

        def act(self, td):
            return td.set("action", self.net.train(False)(td["observation"]) + getattr(self, "table", None)[-1])

        def train(self, batch):
            self.memory += [np.ones(1000) for _ in range(100)]

    with collector("dist-sync", [Count], (agent := Agent()).act, frames=1) as running:
        agent.train(next(running))
        agent.table[-1] = 2
        running.update_policy_weights_()
        assert acted(next(running)) == 2
        assert list(dict(running.state_dict()["policy_values"])) == [("__self__", "table")]


AGENTS = {
    "module": lambda agent: agent,
    "method": lambda agent: agent.act,
    "closure": lambda agent: lambda td: agent.act(td),
    "wrapped": lambda agent: TensorDictModule(agent, ["observation"], ["action"]),
}


@pytest.mark.full
@pytest.mark.parametrize("form", AGENTS)
def test_a_method_that_trains_does_not_act_although_it_has_the_name_of_one_that_does(form, monkeypatch):
    monkeypatch.setattr(imported.Schedule, "shift", 0.0)
    monkeypatch.setattr(imported.Schedule, "is_late", False)
    with collector("dist-sync", [Count], AGENTS[form](agent := imported.Agent()), frames=1) as running:
        assert acted(next(running)) == 0
        agent.update()
        running.update_policy_weights_()
        assert acted(next(running)) == 111
        assert {path[-1] for path, _ in running.state_dict()["policy_values"]} == {"alpha", "shift", "is_late"}


class Table:
    def __init__(self):
        self.rows = np.zeros(10_000, np.float32)

    def get(self):
        return self.rows[-1]

    def by_itself(self):
        return sum(self.get() for _ in range(1))

    def by_a_helper(self):
        return (lambda table: table.get())(self)

    def as_tensor(self):
        return torch.tensor(self.get())

    last = property(get)


class Derived(Table):
    def by_itself(self):
        return super().get()


WAYS_TO_A_METHOD = {
    "variable": lambda table: lambda: table.get(),
    "default": lambda table: lambda table=table: table.get(),
    "local variable": lambda table: lambda: [each := table, each.get()][-1],
    "list": lambda table: (lambda tables: lambda: tables[0].get())([table]),
    "attribute": lambda table: (lambda held: lambda: held.table.get())(types.SimpleNamespace(table=table)),
    "partial": lambda table: functools.partial(lambda each: each.get(), table),
    "self": lambda table: table.by_itself,
    "self as an argument": lambda table: table.by_a_helper,
    "function bound later": lambda table: types.MethodType(lambda each: each.get(), table),
    "class": lambda table: lambda: Table.get(table),
    "property": lambda table: lambda: table.last,
    "named method": lambda table: (lambda wrapped: lambda: wrapped(TensorDict())["row"])(
        TensorDictModule(table, [], ["row"], method="as_tensor")
    ),
    "text": lambda table: lambda: getattr(table, "last", None),
}


@pytest.mark.parametrize("cls", [Table, Derived])
@pytest.mark.parametrize("way", WAYS_TO_A_METHOD)
def test_a_large_value_is_pushed_however_the_method_that_reads_it_is_reached(way, cls):
    net, read = Const(), WAYS_TO_A_METHOD[way](table := cls())

    def policy(td):
        return td.set("action", net(td["observation"]) + read())

    with collector("in-process", Count, policy, frames=1) as running:
        table.rows = table.rows + 2
        assert acted(next(running)) == 2
        assert [path[-1] for path, _ in running.state_dict()["policy_values"]] == ["rows"]


def test_a_number_in_an_imported_module_is_pushed_although_the_policy_changes_it_too(monkeypatch):
    monkeypatch.setattr(imported, "rate", 0.0)
    with collector("dist-sync", [Count], imported.decays, frames=2) as running:
        next(running)
        imported.rate = 8.0
        running.update_policy_weights_()
        assert values(next(running), "action") == [4, 2]


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays_are_pushed_and_saved(dtype):
    import jax.numpy as jnp

    def make(value):
        params = {"weights": jnp.full((2000,), value, dtype)}

        def policy(td):
            assert params["weights"].dtype == dtype and params["weights"].at
            return td.set("action", torch.tensor([float(params["weights"][-1])]))

        return policy, params

    policy, params = make(0)
    with collector("dist-sync", [Count], policy, frames=1) as running:
        next(running)
        params["weights"] += 3
        running.update_policy_weights_()
        assert acted(next(running)) == 3
        state = through_a_file(running.state_dict())
    with collector("in-process", Count, make(0)[0], frames=1) as running:
        running.load_state_dict(state)
        assert acted(next(running)) == 3


class Recurrent(Const):
    hidden = 0

    def forward(self, observation):
        self.hidden = self.hidden + super().forward(observation)
        return self.hidden


class WithAHistory(Const):
    def __init__(self, value):
        super().__init__(value)
        self.history = collections.deque(maxlen=8)

    def forward(self, observation):
        self.history.append(super().forward(observation))
        return sum(self.history)


class WithADict(Const):
    def __init__(self, value):
        super().__init__(value)
        self.state = {"hidden": 0}

    def forward(self, observation):
        self.state["hidden"] = self.state["hidden"] + super().forward(observation)
        return self.state["hidden"]


@on_nodes_if_full
@pytest.mark.parametrize("cls", [Recurrent, WithAHistory, WithADict])
def test_the_state_that_a_call_for_the_loss_leaves_behind_stays_in_the_learner(cls, kind):
    with collector(kind, [Count], policy := cls(1.0), frames=2) as running:
        assert values(next(running), "action") == [1, 2]
        policy(torch.ones(512, 1)).sum().backward()
        running.update_policy_weights_()
        assert values(next(running), "action") == [3, 4]


def noisy_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 1))


@on_nodes_if_full
@pytest.mark.parametrize("in_a_function", [False, True])
def test_modules_act_in_the_mode_that_they_have_when_a_batch_is_asked_for(kind, in_a_function):
    net = noisy_network()
    net(torch.randn(8, 1))
    policy = (lambda td: td.set("action", net(td["observation"]))) if in_a_function else net

    def acts_in_eval_mode(batch):
        was_training = net.training
        expected = net.eval()(batch["observation"].reshape(-1, 1))
        net.train(was_training)
        return torch.allclose(batch["action"].reshape(-1, 1), expected, atol=1e-6)

    with collector(kind, [dc.SerialEnv(2, Count)], policy, frames=8) as running:
        for _ in range(2):
            net.eval()
            assert acts_in_eval_mode(next(running))
            net.train()(torch.randn(8, 1))
            running.update_policy_weights_()
        assert not acts_in_eval_mode(next(running))
    net.eval()
    with collector(kind, [dc.SerialEnv(2, Count)], policy, frames=8) as running:
        net.train()
        assert acts_in_eval_mode(next(running)) and net.training


def test_the_mode_of_a_module_without_weights_in_process():
    policy = nn.Dropout(1.0).eval()
    with collector("in-process", Count, policy, frames=2) as running:
        policy.train()
        assert values(next(running), "action") == [1, 2] and policy.training


@pytest.mark.full
@pytest.mark.parametrize("has_factory", [False, True])
def test_an_evaluator_plays_in_eval_mode_and_leaves_the_scripts_object_alone(has_factory):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.5), nn.Linear(32, 2))

    policy, tasks = make(), [{"seed": seed} for seed in range(6)]
    with dc.Evaluator(cartpole, policy, tasks=tasks, policy_factory=make if has_factory else None) as evaluator:
        steps = (batch := evaluator.evaluate()["batch"])[batch["collector", "mask"]]
    assert policy.training
    assert torch.allclose(steps["action"], policy.eval()(steps["observation"]), atol=1e-6)


def test_an_evaluators_round_has_the_values_of_its_submission():
    with dc.Evaluator(Count, policy := Shifted(), episodes=1) as evaluator:
        for policy.shift in (1.0, 0.0, 2.0):
            evaluator.submit()
        assert [acted(evaluator.poll(None)["batch"]) for _ in range(3)] == [1, 0, 2]


@on_nodes_if_full
@pytest.mark.parametrize("device", [torch.device("cuda:99"), "cuda:99"])
def test_a_device_that_the_policy_holds_follows_its_weights(device, kind):
    class Moves(Const):
        def __init__(self):
            super().__init__(1.0)
            self.device, self.config, self.name = device, {"device": str(device)}, "cuda"

        def forward(self, observation):
            assert self.name == "cuda" and type(self.device) is type(device)
            return observation.to(self.device).to(self.config["device"]) * self.weight

    with collector(kind, [Count], policy := Moves(), frames=2) as running:
        assert values(next(running), "action") == [1, 2]
        policy.config["more"] = 1
        running.update_policy_weights_()
        assert values(next(running), "action") == [3, 1] and policy.device == device


@pytest.mark.parametrize("kind", ["in-process", "multi-sync"])
def test_the_cpu_follows_the_weights_to_another_device(kind):
    class Tells(Const):
        in_keys = ("observation",)
        device = torch.device("cpu")

        def forward(self, td):
            return type(td)(action=torch.tensor([float(self.device == self.weight.device)]))

    with collector(kind, [Count], Tells(), frames=1, device="meta") as running:
        assert acted(next(running)) == 1 and Tells.device.type == "cpu"
