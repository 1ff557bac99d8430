"""Envs whose spaces are final only after a reset."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

import distcollect as dc
from tests.helpers import collect, collector, episode_collector, rows, sampled, values


class Road(gymnasium.Env):
    """Applies its configuration in `reset`. It observes [resets so far, its first seed or -1, the last action, ...]."""

    def __init__(self, **config):
        self.config, self.resets, self.first_seed = {"width": 3, "actions": 5}, 0, -1
        self.define_spaces()
        self.configure(config)

    def configure(self, config):
        self.config.update(config)

    def define_spaces(self):
        self.observation_space = spaces.Box(-1, np.inf, (self.config["width"],), np.float64)
        self.action_space = spaces.Discrete(self.config["actions"])

    def observe(self, action):
        return np.array([self.resets, self.first_seed, action, *[7] * (self.config["width"] - 3)], np.float64)

    def reset(self, *, seed=None, options=None):
        self.configure(options or {})
        self.define_spaces()
        self.resets, self.steps = self.resets + 1, 0
        self.first_seed = seed if self.resets == 1 and seed is not None else self.first_seed
        return self.observe(0), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        return self.observe(action), 0.0, self.steps == 100, False, {}


class Subclass(dc.GymWrapper):
    def _step(self, td):
        return super()._step(td)


FORMS = {
    "single": lambda make: make,
    "subclass": lambda make: lambda: Subclass(make()),
    "serial": lambda make: dc.SerialEnv(2, make),
    "parallel": lambda make: dc.ParallelEnv(2, make),
    "nested": lambda make: dc.SerialEnv(2, dc.SerialEnv(2, make)),
}
CASES = [(form, "in-process") for form in FORMS] + [("single", "dist-sync"), ("parallel", "dist-sync")]


def actions_of(steps):
    return set(steps["next", "observation"][..., 2].flatten().tolist())


@pytest.mark.parametrize("width", [3, 4])
@pytest.mark.parametrize(("form", "kind"), sampled(CASES, quick=[("single", "in-process"), ("serial", "in-process")]))
def test_the_spaces_after_the_first_reset_count_and_no_reset_is_added(form, kind, width):
    [batch] = collect(kind, FORMS[form](functools.partial(Road, width=width, actions=9)), frames=360, seed=0)
    assert batch["observation"].shape[-1] == width and actions_of(batch) == set(range(9))
    for row in rows(batch):
        resets, seed, _, *rest = row["observation"][0].tolist()
        assert resets == 1 and seed >= 0 and rest == [7] * (width - 3)


def test_a_configuration_before_the_first_step_may_change_the_spaces():
    with collector("in-process", Road, frames=200, seed=0) as running:
        running.configure_env("configure", {"width": 4, "actions": 9})
        batch = next(running)
    assert batch["observation"].shape == (200, 4) and actions_of(batch) == set(range(9))


@pytest.mark.full
@pytest.mark.parametrize("cls", [dc.SerialEnv, dc.ParallelEnv])
def test_envs_that_a_small_group_left_out_change_later_and_the_others_are_not_reset_again(cls):
    env = cls(2, functools.partial(Road, width=4, actions=9))
    with episode_collector("in-process", env, episodes=1, seed=0) as running:
        assert actions_of(next(running)) == set(range(9))
    env = cls(2, functools.partial(Road, width=4, actions=9))
    try:
        env.reset(TensorDict(_reset=torch.tensor([[True], [False]]), batch_size=[2]))
        assert env.reset()["observation"][:, 0].tolist() == [2, 1]
    finally:
        env.close()


def test_each_task_has_the_spaces_that_its_options_give():
    tasks = [{"options": {"actions": count}} for count in (9, 2, 7)]
    wrapped = lambda: dc.GymWrapper(Road(), categorical_action_encoding=True)  # noqa: E731
    with episode_collector("in-process", wrapped, episodes=3, tasks=tasks, seed=0) as running:
        batch = next(running)
    assert [actions_of(row) for row in rows(batch)] == [set(range(count)) for count in (9, 2, 7)]
    assert batch["observation"][:, 0, 0].tolist() == [1, 2, 3]


def test_an_env_without_a_collector():
    make = functools.partial(Road, width=4, actions=9)
    assert dc.GymWrapper(make()).reset()["observation"].tolist() == [1, -1, 0, 7]
    assert dc.GymWrapper(make()).rollout(3)["observation"][0].tolist() == [1, -1, 0, 7]
    dc.check_env(make)


class Late(dc.EnvBase):
    def __init__(self):
        super().__init__()
        self.resets = 0
        self.describe(1)

    def describe(self, size):
        self.observation_spec = dc.CompositeSpec(observation=dc.UnboundedContinuousTensorSpec(size))
        self.action_spec = dc.BoundedTensorSpec(size, size + 1, (1,))

    def _reset(self, td):
        self.resets += 1
        self.describe(2)
        return TensorDict(observation=torch.full((2,), float(self.resets)))

    def _step(self, td):
        return TensorDict(observation=td["observation"], reward=torch.zeros(1))

    def _set_seed(self, seed):
        pass


def test_a_tensordict_env_may_assign_its_specs_in_its_first_reset():
    [batch] = collect("in-process", Late, frames=10)
    assert values(batch, "observation") == [1] * 20 and min(values(batch, "action")) >= 2
    assert values(Late().rollout(2), "observation") == [1] * 4
    dc.check_env(Late)
