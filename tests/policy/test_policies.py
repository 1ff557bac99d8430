"""What a plain module may return."""

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import distributions as D

import distcollect as dc
from tests.fakes import Count, cartpole
from tests.helpers import assert_equal, collect, rows, values


class Plain(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, observation):
        return self.function(observation)


def single():
    return dc.GymWrapper(Count())


def pair():
    return dc.SerialEnv(2, Count)


@pytest.mark.parametrize(("kind", "make"), [("in-process", single), ("in-process", pair), ("dist-sync", pair)])
def test_the_first_of_a_tuple_acts_and_the_others_are_recorded(kind, make):
    policy = Plain(lambda x: (x, x[..., 0] * 2, None, x.numpy() * 3, {"h": x * 4}))
    rollout = make().rollout(4, policy, False)
    [batch] = collect(kind, make, policy, frames=rollout.numel())
    for row in rows(batch):
        assert_equal(row, rows(rollout)[0], ignore=["collector"])
        assert values(row, "action") == [1, 2, 3, 1] and row["output_1"].tolist() == [2, 4, 6, 2]
        assert "output_2" not in row and values(row, "output_3") == [3, 6, 9, 3]
        assert values(row, "output_4", "h") == [4, 8, 12, 4]


@pytest.mark.parametrize("wrap", [Plain, lambda function: TensorDictModule(function, ["observation"], ["action"])])
def test_a_numpy_array_acts(wrap):
    for make in (single, pair):
        [batch] = collect("in-process", make, wrap(lambda x: x.numpy() + 1), frames=6)
        assert torch.equal(batch["action"], batch["observation"] + 1)
    [batch] = collect("in-process", cartpole, wrap(lambda x: np.int64(x[2] > 0)), frames=9)
    assert values(batch, "action") == (batch["observation"][:, 2] > 0).tolist()


@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_a_distribution_is_sampled(kind):
    policy = Plain(lambda x: (D.Independent(D.Normal(x, 0.1), 1), -x))
    [batch] = collect(kind, pair, policy, frames=200, seed=0)
    for td in (batch, pair().rollout(100, policy, False)):
        assert 0.07 < (td["action"] - td["observation"]).std() < 0.13
        assert torch.allclose(td["action_log_prob"], policy(td["observation"])[0].log_prob(td["action"]))
        assert torch.equal(td["output_1"], -td["observation"])


def squashed(x):
    return D.TransformedDistribution(D.Normal(x, 1), [D.TanhTransform()])


def categorical(x):
    return D.Categorical(logits=torch.tensor([0.0, 0.1]))


@pytest.mark.parametrize(
    ("make", "distribution", "exploration", "expected"),
    [
        (single, lambda x: D.Gamma(x + 2, 1), "mean", 3),
        (single, lambda x: D.Gamma(x + 2, 1), "mode", 2),
        (single, lambda x: D.Gamma(x + 2, 1), "deterministic", 3),
        (single, lambda x: D.Independent(squashed(x), 1), "deterministic", np.tanh(1)),
        (cartpole, categorical, "deterministic", 1),
        (cartpole, categorical, "mode", 1),
    ],
)
def test_the_exploration_type_chooses_from_a_distribution(make, distribution, exploration, expected):
    [batch] = collect("in-process", make, Plain(distribution), frames=1, exploration_type=exploration)
    assert values(batch, "action") == pytest.approx([expected])
    log_prob = distribution(batch["observation"][0]).log_prob(batch["action"][0])
    assert torch.allclose(batch["action_log_prob"][0], log_prob)


@pytest.mark.parametrize(("make", "distribution"), [(single, squashed), (cartpole, categorical)])
def test_a_mean_that_does_not_exist_is_refused(make, distribution):
    with pytest.raises(dc.WorkerError, match="has no mean: use exploration_type='deterministic'"):
        collect("in-process", make, Plain(distribution), frames=1, exploration_type="mean")


def test_a_module_that_needs_a_batch_gets_a_single_env_as_a_batch_of_one():
    [batch] = collect("in-process", single, Plain(lambda x: (x.flatten(1), x.sum(1))), frames=3)
    assert batch["action"].tolist() == [[1], [2], [3]] and batch["output_1"].tolist() == [1, 2, 3]
    with pytest.raises(dc.WorkerError, match=r"no good: \[1\]"):
        collect("in-process", single, Plain(lambda x: int(f"no good: {list(x.shape)}")), frames=1)


@pytest.mark.parametrize("make", [cartpole, lambda: dc.SerialEnv(2, cartpole)])
def test_outputs_in_a_list_are_refused_and_not_taken_for_scores(make):
    policy = Plain(lambda x: [torch.zeros_like(x[..., 0]), torch.ones_like(x[..., 0])])
    with pytest.raises(dc.WorkerError, match="returned a list of tensors: return a tuple"):
        collect("in-process", make, policy, frames=2)


def test_an_output_without_the_batch_dimension_is_named():
    with pytest.raises(dc.WorkerError, match=r"'output_1' has shape \[\], but the batch size is \[2\]"):
        collect("in-process", pair, Plain(lambda x: (x, x.sum())), frames=2)


def test_one_whole_float_is_an_index():
    class PaysItsAction(Count):
        action_space = gymnasium.spaces.Discrete(2)

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(action), *rest

    [batch] = collect("in-process", PaysItsAction, lambda td: td.set("action", td["observation"] % 2), frames=3)
    assert values(batch, "next", "reward") == values(batch, "action") == [1, 0, 1]
