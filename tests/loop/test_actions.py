"""An action is what the policy meant, or an error."""

import gymnasium
import pytest
import torch

import distcollect as dc
from tests.fakes import Count
from tests.helpers import collect, episode_collector, on_nodes_if_full, values


class PaysItsAction(Count):
    action_space = gymnasium.spaces.Discrete(3)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action), *rest


@on_nodes_if_full
def test_too_few_or_too_many_scores_are_refused(kind):
    for scores in (2, 4):
        with pytest.raises(dc.WorkerError, match=rf"last dimension of 3, but has shape \[{scores}\]"):
            collect(kind, [lambda: gymnasium.make("Acrobot-v1")], torch.nn.Linear(6, scores), frames=1)


@on_nodes_if_full
@pytest.mark.parametrize("bad", [0.9, 3.0, -1.0, float("nan"), float("inf")])
def test_one_float_is_an_index_on_every_step_and_in_every_row(kind, bad):
    def policy(td):
        return td.set("action", torch.where(td["observation"] < 3, 1.0, torch.tensor([[1.0], [bad]])))

    [batch] = collect(kind, [dc.SerialEnv(2, PaysItsAction)], policy, frames=4)
    assert values(batch, "next", "reward") == [1] * 4
    with pytest.raises(dc.WorkerError, match="must be from 0 to 2, but is .*an index must be whole"):
        collect(kind, [dc.SerialEnv(2, PaysItsAction)], policy, frames=6)


@on_nodes_if_full
@pytest.mark.parametrize("spec", [dc.BoundedTensorSpec(-1, 1, shape=(1,)), dc.OneHotDiscreteTensorSpec(2)])
def test_a_random_policy_whose_spec_does_not_fit_draws_from_the_envs(spec, kind, caplog, recwarn):
    batches = collect(kind, PaysItsAction, dc.RandomPolicy(spec), frames=30, batches=2, seed=0)
    for batch, expected in zip(batches, collect(kind, PaysItsAction, frames=30, batches=2, seed=0), strict=True):
        assert torch.equal(batch["action"], expected["action"]) and set(values(batch, "next", "reward")) == {0, 1, 2}
    assert (caplog.text + str([each.message for each in recwarn])).count("so it draws from the env's") == 1


def diverges(td):
    return td.set("action", torch.where(td["observation"] == 3, torch.nan, 0.0))


@on_nodes_if_full
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_action_is_refused_before_it_is_delivered(kind, dtype):
    with pytest.raises(dc.WorkerError, match="the policy wrote NaN in 'action'"):
        collect(kind, [Count], lambda td: td.set("action", diverges(td)["action"].to(dtype)), frames=3)


@on_nodes_if_full
def test_in_whole_episodes_it_is_refused_only_in_a_row_that_acts(kind):
    def make():  # its rows play on when their episodes have been recorded
        return gymnasium.vector.SyncVectorEnv([lambda: Count(2), lambda: Count(9)])

    with episode_collector(kind, [make], diverges, episodes=1) as running:
        assert values(next(running), "action") == [0, 0]
    with pytest.raises(dc.WorkerError, match="the policy wrote NaN in 'action'"):
        next(episode_collector(kind, [lambda: Count(10**9)], diverges, episodes=1))


@pytest.mark.parametrize("bad", [0.9, float("inf"), 1e30])
def test_a_float_that_no_integer_action_equals_is_refused(bad):
    class Counts(Count):
        action_space = gymnasium.spaces.Box(-5, 5, (1,), "int64")

    with pytest.raises(dc.WorkerError, match="dtype float32, with values that do not fit"):
        collect("in-process", Counts, lambda td: td.set("action", torch.tensor([bad])), frames=1)
