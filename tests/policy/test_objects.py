"""The objects that hold a policy's values: a change to one acts after the push, or the push is refused."""

import collections
import fractions
import os
import signal
import types

import gymnasium
import numpy as np
import pytest
import torch

from tests.fakes import Const, Count
from tests.helpers import collector, episode_collector, on_nodes_if_full
from tests.policy import imported_config
from tests.policy.test_values import acted, through_a_file

Step = collections.namedtuple("Step", "observation reward")


def adding(read):
    net = Const()
    return lambda td: td.set("action", net(td["observation"]) + float(read()))


@pytest.fixture(autouse=True)
def fresh_module(monkeypatch):
    for name, value in {"_config": None, "_session": None, "noise": imported_config.Noise()}.items():
        monkeypatch.setattr(imported_config, name, value)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], [Step(0, 1)]),
        (collections.deque([Step(0, 1)]), collections.deque([Step(0, 1)] * 2)),
        ([], [types.SimpleNamespace()]),
        (None, Step(0, 1)),
        (None, collections.UserDict(a=1)),
        (range(2), range(3)),
        (slice(2), slice(3)),
        (fractions.Fraction(1, 2), fractions.Fraction(1, 3)),
    ],
    ids=str,
)
def test_a_change_that_no_push_carries_is_refused(before, after):
    agent = types.SimpleNamespace(memory=before)
    with collector("in-process", Count, adding(lambda: len(str(agent.memory))), frames=1) as running:
        running.update_policy_weights_()
        agent.memory = after
        with pytest.raises(ValueError, match="memory' holds other objects"):
            running.update_policy_weights_()


def test_objects_that_the_policy_collects_itself_are_each_processs_own():
    class Remembers(Const):
        def __init__(self):
            super().__init__()
            self.history = []

        def forward(self, observation):
            self.history.append(Step(observation, 0))
            return super().forward(observation) + len(self.history)

    with collector("in-process", Count, policy := Remembers(), frames=1) as running:
        assert acted(next(running)) == 1
        policy(policy(torch.zeros(1)))
        running.update_policy_weights_()
        assert acted(next(running)) == 2


@on_nodes_if_full
@pytest.mark.parametrize("is_made_first", [False, True])
def test_a_config_that_is_made_on_first_use_is_the_scripts(kind, is_made_first):
    policy = adding(lambda: imported_config.get_config().noise.shift)
    if is_made_first:
        imported_config.get_config().noise.shift = 5.0
    with collector(kind, [Count], policy, frames=1) as running:
        assert acted(next(running)) == 5 * is_made_first
        for value in (1.0, 0.0, 2.0):
            imported_config.get_config().noise.shift = value
            running.update_policy_weights_()
            imported_config.get_config().noise.shift = 9.0
            assert acted(next(running)) == value
            assert imported_config.get_config().noise.shift == 9
        state = through_a_file(running.state_dict())
    imported_config._config = None
    with collector(kind, [Count], policy, frames=1) as running:
        running.load_state_dict(state)
        assert acted(next(running)) == 2


def test_an_object_that_can_be_closed_is_each_processs_own():
    policy = adding(lambda: imported_config.get_session().pid == os.getpid())
    imported_config.get_session()
    with collector("dist-sync", [Count], policy, frames=1) as running:
        assert acted(next(running)) == 1


def test_a_config_that_the_policy_both_holds_and_imports_is_pushed_to_both_places():
    held = imported_config.noise
    with collector("dist-sync", [Count], adding(lambda: held.shift + imported_config.noise.shift), frames=1) as running:
        next(running)
        held.shift = 1.0
        running.update_policy_weights_()
        assert acted(next(running)) == 2


def from_import():
    from tests.policy.imported_config import noise as renamed

    return renamed.shift


def dotted_import():
    import tests.policy.imported_config

    return tests.policy.imported_config.noise.shift


def relative_import():
    from . import imported_config as module

    return module.noise.shift


@on_nodes_if_full
@pytest.mark.parametrize("read", [from_import, dotted_import, relative_import])
def test_a_module_that_a_function_imports_itself_is_pushed(read, kind):
    with collector(kind, [Count], adding(read), frames=1) as running:
        next(running)
        imported_config.noise.shift = 4.0
        running.update_policy_weights_()
        imported_config.noise.shift = 9.0
        assert acted(next(running)) == 4


@on_nodes_if_full
def test_an_attribute_that_the_script_deletes_is_deleted(kind):
    class Agent(Const):
        shift = 1.0

        def forward(self, observation):
            return super().forward(observation) + self.shift

    policy = Agent()
    policy.shift = 2.0
    with collector(kind, [Count], policy, frames=1) as running:
        for value in (2.0, 3.0):
            policy.shift = value
            running.update_policy_weights_()
            assert acted(next(running)) == value
            del policy.shift
            running.update_policy_weights_()
            assert acted(next(running)) == 1
        state = through_a_file(running.state_dict())
    policy.shift = 2.0
    with collector(kind, [Count], policy, frames=1) as running:
        running.load_state_dict(state)
        assert acted(next(running)) == 1


@on_nodes_if_full
@pytest.mark.parametrize("cls", [list, tuple, collections.deque])
def test_numbers_beside_a_network_may_come_and_go(cls, kind):
    def make():
        held = types.SimpleNamespace(items=cls([Const(), 1.0, 2.0, 4.0]))
        return held, lambda td: td.set("action", held.items[0](td["observation"]) + sum(list(held.items)[1:]))

    held, policy = make()
    with collector(kind, [Count], policy, frames=1) as running:
        for numbers in ([1.0, 8.0, 4.0], [1.0], [1.0, 2.0, 4.0, 16.0, 32.0], [], [64.0]):
            held.items = cls([held.items[0], *numbers])
            running.update_policy_weights_()
            assert acted(next(running)) == sum(numbers)
            with collector("in-process", Count, make()[1], frames=1) as resumed:
                resumed.load_state_dict(through_a_file(running.state_dict()))
                assert acted(next(resumed)) == sum(numbers)


def test_a_replacement_gets_appended_numbers_whichever_changed_last():
    items = [Const()]
    with collector("dist-sync", [Count], adding(lambda: sum(items[1:])), frames=1) as running:
        for items[1:] in ([1.0, 2.0], [4.0, 2.0]):
            running.update_policy_weights_()
            assert acted(next(running)) == sum(items[1:])
        os.kill(running.call_env("pid")[0], signal.SIGKILL)
        assert acted(next(running)) == 6


def normalising():
    return gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1"))


@on_nodes_if_full
def test_the_statistics_of_a_wrapper_that_the_policy_holds_are_pushed(kind):
    env = gymnasium.wrappers.ClipAction(normalising())
    with collector(kind, [Count], adding(lambda: env.get_wrapper_attr("obs_rms").mean[0]), frames=1) as running:
        assert acted(next(running)) == 0
        env.env.obs_rms.update(np.full((8, 3), 2.0))
        running.update_policy_weights_()
        assert acted(next(running)) == pytest.approx(2, abs=1e-3)


def test_the_statistics_of_the_env_that_is_stepped_go_on_from_group_to_group():
    env, counts = normalising(), []

    def policy(td):
        return td.set("action", torch.tensor([0 * env.obs_rms.count], dtype=torch.float32))

    with episode_collector("in-process", lambda: env, policy, episodes=1) as running:
        for _ in range(3):
            next(running)
            running.update_policy_weights_()
            counts.append(round(env.obs_rms.count))
    assert np.diff(counts).tolist() == [201, 201]
