"""`policy_factory`."""

import os
import signal
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import distcollect as dc
from tests.fakes import Const, Count
from tests.helpers import ENGINES_AND_ASYNC, collector, on_nodes_if_full, sampled, until, values


class Adapted(nn.Module):
    """Its action is a random base, plus an adapter. It cannot be pickled or copied."""

    def __init__(self):
        super().__init__()
        self.base, self.adapter = Const(float(torch.randint(1, 10_000, ()))), Const()
        self.lock = threading.Lock()

    def forward(self, observation):
        return self.base(observation) + self.adapter(observation)


def adapter(value):
    return nn.ModuleDict({"adapter": Const(value)})


def acted(batch):
    [action] = set(values(batch, "action"))
    return action


def drawn_base(seed=None):
    with collector("in-process", Count, frames=1, policy_factory=Adapted, seed=seed) as running:
        return acted(next(running))


@pytest.mark.parametrize("kind", sampled(ENGINES_AND_ASYNC, quick=["in-process", "dist-async"]))
def test_all_workers_build_one_policy_and_the_learner_supplies_a_part(kind):
    base, policy = drawn_base(seed=3), adapter(0.25)
    policy.lock = threading.Lock()
    with collector(kind, Count, policy, frames=2, policy_factory=Adapted, seed=3) as running:
        for _ in range(6):
            batch = next(running)
            assert acted(batch) == base + 0.25 + values(batch, "collector", "policy_version")[0]
            policy.adapter.weight.data += 1
            running.update_policy_weights_()
    assert base != drawn_base(seed=4)


def test_the_common_seed_reaches_neither_the_envs_nor_the_script():
    class Draws(Count):
        def __init__(self):
            super().__init__()
            self.drawn = float(torch.rand(()))

    with collector("multi-sync", Draws, frames=1, policy_factory=Adapted, seed=0) as running:
        assert len(set(running.call_env("drawn"))) == 2
    before = torch.get_rng_state()
    drawn_base()
    assert torch.equal(before, torch.get_rng_state())


@on_nodes_if_full
def test_a_checkpoint_holds_all_that_was_supplied_and_the_rest_is_built_again(kind):
    base, weight = drawn_base(), torch.tensor([0.5])
    options = {"frames": 1, "policy_factory": Adapted}
    with collector(kind, [Count], {"adapter.weight": weight}, **options) as running:
        assert acted(next(running)) == base + 0.5
        only_the_adapter = running.state_dict()
        running.update_policy_weights_({"base.weight": torch.tensor([-7.0])}, strict=False)
        weight += 1
        running.update_policy_weights_()
        assert acted(next(running)) == -5.5
        both = running.state_dict()
    assert list(only_the_adapter["policy_weights"]) == ["adapter.weight"]
    for state, policy, expected in ((only_the_adapter, None, base + 0.5), (both, adapter(9.0), -5.5)):
        with collector(kind, [Count], policy, **options) as running:
            running.load_state_dict(state)
            assert acted(next(running)) == expected


@on_nodes_if_full
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"adaptor.weight": torch.zeros(1)}, r"unknown \['adaptor.weight'\]"),
        ({"adapter.weight": torch.zeros(2)}, r"'adapter.weight' has shape \[2\], not \[1\]"),
    ],
)
def test_names_and_shapes_are_checked_when_the_first_worker_joins_and_then_at_each_push(kind, weights, message):
    with pytest.raises(ValueError, match=message):
        next(collector(kind, [Count], weights, frames=1, policy_factory=Adapted))
    with collector(kind, [Count], frames=1, policy_factory=Adapted) as running:
        before = acted(next(running))
        with pytest.raises(ValueError, match=message):
            running.update_policy_weights_(weights, strict=False)
        with pytest.raises(ValueError, match=r"missing \['base.weight'\]"):
            running.update_policy_weights_(adapter(1.0))
        assert acted(next(running)) == before and running.policy_version == 0


def tied_once_told_to():
    until(Path("go").exists)
    policy = nn.Sequential(Const(), Const())
    policy[1].weight = policy[0].weight
    return policy


def test_pushes_before_any_worker_has_joined():
    with collector("dist-sync", [Count], frames=1, policy_factory=tied_once_told_to) as running:
        for value, name in enumerate(["0.weight", "1.weight", "0.weight"]):
            running.update_policy_weights_({name: torch.tensor([value])}, strict=False)
        with pytest.raises(TimeoutError):
            running.next(timeout=0)
        running.update_policy_weights_({"1.weight": torch.tensor([5.0])}, strict=False)
        assert running.state_dict()["policy_weights"] == {"1.weight": 1, "0.weight": 2}
        Path("go").touch()
        assert [acted(next(running)) for _ in range(2)] == [2, 5]
    Path("go").unlink()
    with collector("dist-sync", [Count], frames=1, policy_factory=tied_once_told_to) as running:
        running.update_policy_weights_({"2.weight": torch.zeros(1)}, strict=False)
        Path("go").touch()
        with pytest.raises(ValueError, match=r"unknown \['2.weight'\]"):
            next(running)


def unequal():
    return nn.Sequential(Const(1.0), Const(float(os.getpid())))


@pytest.mark.full
def test_tensors_that_differ_between_workers_must_be_supplied():
    with pytest.raises(ValueError, match=r"built \['1.weight'\] with other values .* nothing supplies them"):
        next(collector("dist-sync", Count, {"0.weight": torch.ones(1)}, frames=1, policy_factory=unequal))
    with collector("dist-sync", Count, frames=1, policy_factory=unequal) as running:
        running.call_env("pid")  # both have joined before anything is supplied
        running.update_policy_weights_({"1.weight": torch.ones(1)}, strict=False)
        assert acted(next(running)) == 1


def test_a_replacement_that_builds_other_values_never_acts():
    with collector("dist-sync", [Count], frames=1, policy_factory=unequal) as running:
        os.kill(int(acted(next(running))), signal.SIGKILL)
        with pytest.raises(ValueError, match=r"built \['1.weight'\] with other values"):
            next(running)


def test_policies_of_different_shapes_are_refused():
    with pytest.raises(ValueError, match=r"differ in the presence, shape or dtype of \['weight'\]"):
        next(collector("multi-sync", Count, frames=1, policy_factory=lambda: nn.Linear(os.getpid() % 9973, 1)))


@on_nodes_if_full
def test_a_factory_that_returns_the_users_own_module_does_not_share_it(kind):
    mine = Adapted()
    mine.lock, base = None, mine.base.weight.item()
    with collector(kind, [Count], frames=1, policy_factory=lambda: mine) as running:
        running.update_policy_weights_(adapter(0.5), strict=False)
        mine.base.weight.data += 1
        assert acted(next(running)) == base + 0.5 and mine.adapter.weight == 0


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="policy_factory must be None or a function .* not a Const"):
        collector("in-process", Count, frames=1, policy_factory=Const())
    with pytest.raises(dc.WorkerError, match="policy_factory must return a policy, such as a module, not None"):
        collector("in-process", Count, frames=1, policy_factory=lambda: None)
    with pytest.raises(TypeError, match="policy must be None or a callable"):
        collector("in-process", Count, {"weight": torch.ones(1)}, frames=1)
    running = collector("in-process", Count, frames=1, policy_factory=Const)
    with running, pytest.warns(UserWarning, match="a push changes nothing"):
        running.update_policy_weights_()
