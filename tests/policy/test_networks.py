"""Every network that a policy reaches is pushed, under a name that lasts."""

import io
import threading
import types

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Normal, Uniform

import distcollect as dc
from tests.fakes import Const, Count
from tests.fixtures import write_checkpoint
from tests.helpers import ROOT, collector, on_nodes_if_full, values
from tests.policy import imported, imported_networks


def acted(batch):
    [action] = set(values(batch, "action"))
    return action


REACHED = {
    "helper": imported.through_a_helper,
    "generator": imported.through_a_generator,
    "module": imported.through_a_module,
    "list": imported.through_a_list,
    "default": imported.through_a_default,
    "decorator": imported.through_a_decorator,
    "method": imported.ThroughAMethod(),
    "class": imported.ThroughItsClass(),
    "wrapped function": TensorDictModule(lambda x, net=imported.NET: net(x), ["observation"], ["action"]),
    "wrapped method": TensorDictModule(imported.NET.forward, ["observation"], ["action"]),
    "lambda": lambda td: td.set("action", imported_networks.net(td["observation"])),
}


@on_nodes_if_full
@pytest.mark.parametrize("way", REACHED)
def test_a_network_in_imported_code_changes_by_a_push_and_only_so(way, kind):
    nets = imported.NET, imported_networks.net

    def train(value):
        for net in nets:
            net.weight.data.fill_(value)

    train(2)
    with collector(kind, [Count], REACHED[way], frames=2) as running:
        assert acted(next(running)) == 2
        train(3)
        assert acted(next(running)) == 2
        running.update_policy_weights_()
        train(4)
        assert acted(next(running)) == 3
    assert (imported.NET, imported_networks.net) == nets and [net.weight.item() for net in nets] == [4, 4]


@on_nodes_if_full
def test_a_network_that_the_script_put_in_a_module_or_in_the_place_of_another_acts(kind, monkeypatch):
    monkeypatch.setattr(imported_networks, "net", nn.Sequential(Const(0.0), Const(7.0)))
    with collector(kind, [Count], imported.through_a_module, frames=1) as running:
        assert acted(next(running)) == 7
        imported_networks.net = nn.Sequential(Const(0.0), Const(8.0))
        running.update_policy_weights_()
        assert acted(next(running)) == 8


@on_nodes_if_full
def test_a_factorys_function_gets_pushes_and_leaves_the_scripts_network_alone(kind):
    imported.NET.weight.data.fill_(1)
    with collector(kind, [Count], frames=1, policy_factory=lambda: imported.through_a_helper) as running:
        running.update_policy_weights_(Const(6.0))
        assert acted(next(running)) == 6 and imported.NET.weight == 1


@on_nodes_if_full
def test_a_state_dict_stands_for_the_functions_own_network(kind):
    actor = Const(1.0)

    def policy(td):
        return td.set("action", actor(td["observation"]) + imported.FROZEN(td["observation"]))

    with collector(kind, [Count], policy, frames=1) as running:
        running.update_policy_weights_(Const(2.0).state_dict())
        assert acted(next(running)) == 102


@on_nodes_if_full
def test_a_network_that_no_push_reaches_is_refused_unless_it_is_frozen(kind):
    def policy_with(*, trains):
        def policy(td):  # its first calls take no network
            late = td["observation"] > 2
            return td.set("action", imported.cached(trains=trains)(td["observation"]) if late else torch.zeros(1))

        return policy

    with pytest.raises(dc.WorkerError, match=r"a network that no push reaches, Const\(\)"):
        next(collector(kind, [Count], policy_with(trains=True), frames=3))
    with collector(kind, [Count], policy_with(trains=False), frames=3) as running:
        assert values(next(running), "action") == [0, 0, 5]


def test_a_network_or_function_that_comes_after_the_collector_is_refused_by_name():
    class League(Const):
        def __init__(self):
            super().__init__(1.0)
            self.opponents, self.squash, self.unused = [], nn.Identity(), None

        def forward(self, observation):
            return self.squash(sum((each(observation) for each in self.opponents), super().forward(observation)))

    with collector("in-process", Count, policy := League(), frames=1) as running:
        policy.unused = [Const()]
        running.update_policy_weights_()
        policy.squash = nn.Tanh()
        with pytest.raises(ValueError, match="the policy's 'squash' holds other objects"):
            running.update_policy_weights_()
        policy.squash = nn.Identity()
        policy.opponents.append(Const(2.0))
        with pytest.raises(ValueError, match="the policy's 'opponents' holds other objects"):
            running.update_policy_weights_()
        assert acted(next(running)) == 1


class Chooses(Const):
    def __init__(self, make, hold):
        super().__init__()
        self.first, self.second = make(), make()
        self.pool = hold([make(), make()])
        self.current, self.drawn = self.first, self.pool[0]

    def forward(self, observation):
        return self.first.weight + self.current.weight + self.drawn.weight + super().forward(observation)


@pytest.mark.parametrize(
    ("make", "hold"), [(Const, nn.ModuleList), (Const, list), (lambda: types.SimpleNamespace(weight=0.0), list)]
)
def test_an_attribute_that_points_to_another_of_the_policys_parts_is_pushed_or_refused(make, hold):
    with collector("in-process", Count, policy := Chooses(make, hold), frames=1) as running:
        policy.current = policy.second
        with pytest.raises(ValueError, match=r"the policy's '(current|first)' holds other objects"):
            running.update_policy_weights_()
        policy.first = policy.current = make()
        running.update_policy_weights_()
        policy.drawn = policy.pool[1]
        if make is Const:
            with pytest.raises(ValueError, match=r"(pool.0' holds other objects|pool.1.weight.* holds other networks)"):
                running.update_policy_weights_()
        else:
            policy.drawn.weight = 2.0
            running.update_policy_weights_()
            assert acted(next(running)) == 2


@pytest.mark.parametrize(
    ("at_first", "later"),
    [
        (None, [Normal(0.0, 1.0)]),
        (Normal(0.0, 1.0), [Uniform(0.0, 1.0)]),
        (noise := Normal(0.0, 1.0), [None, noise]),
        (np.broadcast(1), [np.broadcast(2)]),  # whose state is hidden in C, as a fitted tree's is
    ],
)
def test_a_librarys_object_that_no_push_can_carry_is_refused(at_first, later):
    class Noisy(Const):
        def forward(self, observation):
            return super().forward(observation) + (self.noise is None)

    policy = Noisy()
    policy.noise = at_first
    with collector("in-process", Count, policy, frames=1) as running:
        for policy.noise in later[:-1]:
            running.update_policy_weights_()
            assert acted(next(running)) == 1
        policy.noise = later[-1]
        with pytest.raises(ValueError, match="the policy's 'noise' holds other objects"):
            running.update_policy_weights_()


def test_a_hook_that_comes_or_goes_after_the_collector_is_refused_unless_it_returns_nothing():
    def logs(module, inputs, output):
        if output is None:
            return
        print(output)

    policy = nn.Sequential(Const(1.0), nn.Identity())
    first = policy[0].register_forward_hook(doubles)
    with collector("in-process", Count, policy, frames=1) as running:
        policy.register_forward_hook(logs)
        running.update_policy_weights_()
        with policy[1].register_forward_hook(doubles), pytest.raises(ValueError, match="doubles of '1' has come"):
            running.update_policy_weights_()
        running.update_policy_weights_()
        first.remove()
        with pytest.raises(ValueError, match="the forward hook doubles of '0' has come or gone"):
            running.update_policy_weights_()
        assert acted(next(running)) == 2


def scripts_policy(*lines, actor=0.0, critic=0.0):
    script = {"__name__": "__main__", "actor": Const(actor), "critic": Const(critic)}
    exec("def policy(td):\n" + "".join(f"    td['{key}'] = {net}(td['observation'])\n" for key, net in lines), script)
    return script["policy"]


@on_nodes_if_full
def test_weights_are_saved_under_their_variables_names(kind):
    lines = ("action", "actor"), ("value", "critic")
    with collector(kind, [Count], scripts_policy(*lines, actor=1.0, critic=-1.0), frames=1) as running:
        next(running)
        torch.save(running.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    with collector(kind, [Count], scripts_policy(*reversed(lines)), frames=1) as running:
        running.load_state_dict(state)
        batch = next(running)
    assert (acted(batch), values(batch, "value")) == (1, [-1])
    assert state["policy_weights"] == {"actor.weight": 1, "critic.weight": -1}


@on_nodes_if_full
@pytest.mark.parametrize("name", ["checkpoint-v2-function.pt", "checkpoint-v3.pt"])
def test_a_stored_checkpoint_of_a_function_with_two_networks_resumes(name, kind):
    with collector(kind, [write_checkpoint.Levelled], write_checkpoint.policy, frames=6) as running:
        running.load_state_dict(torch.load(ROOT / "tests/fixtures" / name))
        batch = next(running)
    assert acted(batch) == 3 and set(values(batch, "value")) == {-7}
    assert values(batch, "observation") == [1, 2, 3, 4, 5, 1]
    assert set(values(batch, "collector", "policy_version")) == {2}


def test_a_stored_checkpoint_of_format_3_has_its_plain_values():
    actor, critic = Const(), Const()

    def policy(td):
        rate, array = actor.notes["rates"]
        return td.set("action", actor(td["observation"]) * rate + array[1]).set("value", critic(td["observation"]))

    with collector("in-process", write_checkpoint.Levelled, policy, frames=1) as running:
        running.load_state_dict(torch.load(ROOT / "tests/fixtures/checkpoint-v3.pt"))
        assert acted(next(running)) == 2.5


def doubles(module, inputs, output):
    return 2 * output


@pytest.mark.full
@on_nodes_if_full
def test_wandbs_hooks_stay_in_the_learner_and_others_travel(kind, monkeypatch):
    from wandb.integration.torch.wandb_torch import TorchHistory

    policy, logged = Const(1.0), []
    monkeypatch.setattr(TorchHistory, "log_tensor_stats", lambda self, tensor, name: logged.append(name))
    history = TorchHistory()  # what `wandb.watch(log="all")` does, without a run
    history.add_log_parameters_hook(policy, log_freq=1)
    history.add_log_gradients_hook(policy, log_freq=1)
    policy.register_forward_hook(doubles)
    with collector(kind, [Count], policy, frames=2) as running:
        assert acted(next(running)) == 2 and logged == []
        policy(torch.ones(1))
        running.update_policy_weights_()
        assert acted(next(running)) == 2 and logged == ["parameters/weight"]


@on_nodes_if_full
def test_a_hook_that_fails_is_named(kind):
    def plots(module, inputs):
        raise OSError("no display")

    policy = nn.Sequential(Const())
    policy[0].register_forward_pre_hook(plots)
    with pytest.raises(dc.WorkerError, match=r"the forward hook \S*plots of '0' raised OSError: no display"):
        next(collector(kind, [Count], policy, frames=1))


def test_a_hook_that_cannot_be_sent_is_named():
    policy, lock = Const(), threading.Lock()
    policy.register_forward_hook(lambda *_: lock and None)
    with pytest.raises(TypeError, match=r"the forward hook \S*<lambda> of the policy cannot be sent"):
        collector("dist-sync", [Count], policy, frames=1)
