"""One copy of a policy goes back and forth between versions."""

import copy
import random
from dataclasses import replace

import pytest
import torch

from distcollect.learner.versions import PushRule, Versions
from distcollect.policy.acting import ActingPolicy
from distcollect.policy.holdings import Holdings
from distcollect.policy.supply import WeightSupply
from distcollect.policy.switching import Version, VersionSwitch
from distcollect.transport.weights import SharedWeightsReceiver, WeightsSender, open_shared

CPU = torch.device("cpu")
#: An old torch cannot tell whether a parameter has views, so the server copies into it.
CAN_POINT = hasattr(torch._C, "_storage_Use_Count")


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
        self.strided = torch.nn.Parameter(torch.randn(4, 4).t())
        self.settings, self.scale = {"shift": 0.0}, 1.0

    def shown(self):
        tensors = {name: tensor.tolist() for name, tensor in self.state_dict().items()}
        return tensors, dict(self.settings), self.scale, self.norm.training

    def forward(self, observation):
        return self.norm(self.second(self.first(observation))) @ self.strided * self.scale + self.settings["shift"]

    def change_something(self, draws):
        for tensor in draws.sample(list(self.state_dict().values()), 3):
            tensor += 1
        match draws.randrange(4):
            case 0:
                self.scale += 1
            case 1:
                self.settings["shift"] += 1
            case 2:
                self.norm.train(not self.norm.training)


class Node:
    """Takes versions into shared memory, and keeps them there."""

    def __init__(self):
        self.sender, self.receiver, self.kept = WeightsSender(), SharedWeightsReceiver(), []

    def take(self, weights):
        *_, shared = map(self.receiver.add, self.sender.parts(weights))
        self.kept.append(shared)
        return Version(number=shared.version, stored=open_shared(shared), lent=open_shared(shared), late=shared.late)


def pushes_of(policy):
    return Versions(supply=WeightSupply(source=Holdings(policy), built=None), rule=PushRule(every=1))


@pytest.mark.parametrize("keeps_spares", [False, True], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("seed", range(3))
def test_it_is_each_version_in_any_order(seed, keeps_spares):
    draws, policy, node = random.Random(seed), Mixed(), Node()
    served, pushes, versions = copy.deepcopy(policy), pushes_of(policy), []
    for number in range(8):
        versions.append((node.take(pushes.choose(number)), policy.shown()))
        policy.change_something(draws)
    switch = VersionSwitch(ActingPolicy(Holdings(served)), device=CPU, in_eval_mode=False)
    switch._keeps_spares, addresses = keeps_spares, [each.data_ptr() for each in served.parameters()]
    for turn in range(60):
        (version, expected), (other, _) = draws.sample(versions, 2)
        switch.use(version, others=[other])
        assert served.shown() == expected and len(switch._spares) <= len(other.stored)
        if turn == 10:
            view = served.first.weight.detach()[0]
        assert turn < 10 or torch.equal(view, served.first.weight[0])
    assert (addresses == [each.data_ptr() for each in served.parameters()]) == (keeps_spares or not CAN_POINT)


def test_on_the_cpu_a_parameter_takes_no_memory_of_its_own_and_cannot_spoil_the_nodes():
    policy, node = torch.nn.Linear(4, 4), Node()
    served, version = copy.deepcopy(policy), node.take(pushes_of(policy).choose(0))
    VersionSwitch(ActingPolicy(Holdings(served)), device=CPU, in_eval_mode=False).use(version, others=[])
    assert (served.weight.data_ptr() == version.lent["weight"].data.ctypes.data) == CAN_POINT
    served.weight.data += 1
    assert torch.equal(open_shared(node.kept[0])["weight"].read(), policy.weight)


def test_a_tensor_that_only_later_versions_supply_goes_back_to_what_the_factory_built():
    policy, served, node = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), Node()
    built, whole = served.bias.detach().clone(), pushes_of(policy).choose(0)
    early = node.take(replace(whole, tensors={"weight": whole.tensors["weight"]}))
    late = node.take(replace(whole, version=1))
    switch = VersionSwitch(ActingPolicy(Holdings(served)), device=CPU, in_eval_mode=False)
    for version, bias in [(late, policy.bias), (early, built), (late, policy.bias)]:
        switch.use(version, others=[])
        assert torch.equal(served.bias, bias) and torch.equal(served.weight, policy.weight)
