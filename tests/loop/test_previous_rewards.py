"""The input "prev_reward"."""

import functools
import importlib

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

import distcollect as dc
from tests.episode_fakes import Dice, episodes_of
from tests.helpers import collect, collector, episode_collector, sampled

DICE = functools.partial(Dice, bonus=1)


def echo():
    """Its action is what it was given."""
    return TensorDictModule(lambda previous: previous.clone(), ["prev_reward"], ["action"])


def assert_follows(batches):
    """By a plain loop over each trajectory."""
    last, count = {}, 0
    for step in torch.cat([batch.reshape(-1) for batch in batches]).unbind(0):
        expected = last.get(id := int(step["collector", "traj_ids"]), torch.zeros(1))
        assert step["prev_reward"].dtype is torch.float32 and torch.equal(step["prev_reward"], expected)
        if step["collector", "policy_version"] >= 0:
            assert torch.equal(step["action"], expected)
        last[id], count = step["next", "reward"], count + bool(expected)
    assert count and ("next", "prev_reward") not in batches[0].keys(True)


def several():
    return dc.SerialEnv(3, DICE)


def with_dummy_steps():
    return gymnasium.vector.SyncVectorEnv([DICE] * 3)


CASES = [
    ("in-process", DICE, {}),
    ("in-process", several, {"max_frames_per_traj": 4}),
    ("in-process", several, {"reset_at_each_iter": True}),
    ("in-process", several, {"init_random_frames": 20}),
    ("in-process", with_dummy_steps, {}),
    ("multi-sync", several, {"inference": "node"}),
    ("dist-async", several, {}),
]


@pytest.mark.parametrize(("kind", "env", "options"), sampled(CASES, CASES[:-1]))
def test_it_is_the_reward_of_the_step_before_across_batches(kind, env, options):
    assert_follows(collect(kind, env, echo(), frames=15, batches=8, seed=0, **options))


@pytest.mark.parametrize(("kind", "options"), [("in-process", {}), ("multi-sync", {"inference": "node"})])
def test_whole_episodes_from_a_built_policy_longer_than_a_tape(kind, options):
    def make_env():
        return dc.SerialEnv(3, functools.partial(Dice, lengths=(2, 5, 70), bonus=1))

    with episode_collector(kind, make_env, policy_factory=echo, episodes=7, seed=0, **options) as running:
        episodes = episodes_of(next(running))
    assert max(map(len, episodes)) == 70
    assert_follows(episodes)


def test_a_chunk_gets_the_reward_before_its_first_step():
    policy = TensorDictModule(lambda previous: torch.stack([previous] * 2, -2), ["prev_reward"], ["action"])
    [batch] = collect("in-process", several, policy, frames=60, action_chunk=2, seed=0)
    called = batch[batch["collector", "chunk_step"] == 0]
    assert called["prev_reward"].any() and torch.equal(called["action"], called["prev_reward"])
    assert torch.equal(batch["prev_reward"][:, 1:], (batch["next", "reward"] * ~batch["next", "done"])[:, :-1])


def test_a_rollout_and_a_data_set_have_it():
    steps = dc.GymWrapper(Dice(lengths=(9,), bonus=1)).rollout(9, echo())
    [episode] = dc.record([functools.partial(Dice, lengths=(9,))], echo(), episodes=1, output="set", launcher="mp")
    for each in (steps, episode):
        assert each["prev_reward"].tolist() == each["action"].tolist() == [[0], *each["next", "reward"][:-1].tolist()]


def test_it_is_absent_unless_listed_and_an_envs_own_entry_stays():
    policy = TensorDictModule(lambda observation: observation[..., :1], ["observation"], ["action"])
    assert "prev_reward" not in collect("in-process", DICE, policy, frames=4)[0]
    space = gymnasium.spaces.Dict(prev_reward=gymnasium.spaces.Box(0, 9, (1,)))
    env = gymnasium.wrappers.TransformObservation(DICE(), lambda _: {"prev_reward": np.float32([-7])}, space)
    assert collect("in-process", lambda: env, echo(), frames=4)[0]["action"].tolist() == [[-7]] * 4


def test_a_vector_reward_is_refused():
    env = gymnasium.wrappers.TransformReward(Dice(lengths=(9,)), lambda reward: np.array([reward, 1]))
    with pytest.raises(dc.WorkerError, match=r"'prev_reward' is for a reward that is one number.* shape \[2\]"):
        next(collector("in-process", lambda: env, echo(), frames=4))


@pytest.mark.full
def test_a_group_of_agents_gets_its_own():
    def act(previous):
        return previous.clone(), torch.zeros(previous.shape[:-1], dtype=torch.int64)

    policy = TensorDictModule(act, [("agent", "prev_reward")], [("agent", "seen"), ("agent", "action")])
    env = importlib.import_module("mpe2.simple_spread_v4").parallel_env
    batch = torch.cat(collect("in-process", env, policy, frames=10, batches=3))
    expected = (batch["next", "agent", "reward"] * ~batch["next", "done"][..., None])[:-1]
    assert expected.any() and torch.equal(batch["agent", "prev_reward"][1:], expected)
    assert torch.equal(batch["agent", "seen"], batch["agent", "prev_reward"])
