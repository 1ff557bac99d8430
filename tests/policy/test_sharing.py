"""A server refuses the policies that would mix its workers' rows up, and no others."""

import collections
import itertools
import time

import gymnasium
import numpy as np
import pytest
import torch

import distcollect as dc
from distcollect.policy.memory_check import MemoryCheck
from tests.fakes import Count, cartpole
from tests.helpers import assert_equal, collect, collector, episode_collector, values
from tests.served_fakes import SERVED, Drift, tasks


class Queue(torch.nn.Module):
    """Plays chunks from a queue of its own, which it empties when an episode starts."""

    def __init__(self):
        super().__init__()
        self.queue = collections.deque()

    def forward(self, td):
        if td["is_init"].any() or not self.queue:
            self.queue = collections.deque(td["observation"] + step for step in range(50))
        td["action"] = self.queue.popleft()[:1].expand(*td.shape, 1)


class Hidden(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, observation):
        self.total += observation.sum()
        return observation + self.total


class Difference:
    """Gives the same twice in a row, and only a discrete action shows its state."""

    last = 0

    def __call__(self, td):
        td["action"], self.last = (td["observation"] >= self.last).float(), td["observation"].max().item()


class EpisodesNoise:
    def __call__(self, td):
        if td["is_init"].any():
            self.noise = np.random.random()
        td["action"] = td["observation"] + self.noise


def cycling():
    actions = itertools.cycle(range(7))
    return lambda td: td.set("action", td["observation"] + next(actions))


@pytest.mark.parametrize(
    ("make", "name"),
    [(Queue, "queue"), (Hidden, "total"), (Difference, "last"), (EpisodesNoise, "noise"), (cycling, "actions")],
)
def test_a_policy_that_remembers_is_refused_by_name_before_any_batch(make, name):
    with pytest.raises(dc.WorkerError, match=rf"remembers earlier calls in \['{name}'\].*TensorDict.*action_chunk"):
        collect("multi-sync", [lambda: Count(9)], make(), frames=20, **SERVED)


class Harmless(torch.nn.Module):
    """Samples, counts its calls, keeps its last output, and fills a cache on its first call with a random draw."""

    def __init__(self):
        super().__init__()
        self.calls, self.cache, self.last = 0, {}, None
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, observation):
        self.calls, self.rows = self.calls + 1, self.rows + len(observation)
        if not self.cache:
            self.cache["scale"] = torch.rand(()).ceil()
        self.last = observation * self.cache["scale"] + torch.rand_like(observation) / 2
        return self.last


def test_caches_and_counters_pass():
    [batch] = collect("multi-sync", Count, Harmless(), frames=30, **SERVED)
    assert torch.equal(batch["action"].floor(), batch["observation"]) and len(batch["action"].unique()) == 60


def test_a_policy_that_changes_nothing_is_called_for_nothing():
    def policy(td):
        with open("calls", "a") as file:
            file.write(".")
        td["action"] = td["observation"]

    [batch] = collect("multi-sync", [Count], policy, frames=30, **SERVED)
    with open("calls") as file:
        assert len(file.read()) == 30 and values(batch, "action") == [1, 2, 3] * 10


@pytest.mark.parametrize(
    "mixes",
    [
        lambda seen: seen.softmax(0),
        lambda seen: seen / seen.norm(),
        lambda seen: seen - seen.mean() + torch.rand_like(seen),
    ],
    ids=["softmax", "norm", "sampled"],
)
def test_a_policy_for_one_observation_that_reduces_over_rows_is_refused(mixes):
    def policy(td):
        time.sleep(0.005)
        td["action"] = mixes(td["observation"])[..., :2]

    with pytest.raises(dc.WorkerError, match="'action' for one row depends on the other rows"):
        collect("multi-sync", [Drift] * 3, policy, frames=20, seed=0, **SERVED)


def unseeded(td):
    td["action"] = torch.tensor(np.random.default_rng().random((*td.shape, 2)))


def draws_by_need(td):
    """The second draw's place in the stream depends on all rows."""
    torch.rand(int((td["observation"] > 0).sum()))
    td["action"] = torch.rand(*td.shape, 2)


def experts(td):
    """It always draws as many numbers, but which of them a row gets depends on the others."""
    action, chosen = torch.zeros(*td.shape, 2), td["observation"][:, 0] > 0
    for rows in (chosen, ~chosen):
        action[rows] = torch.rand(int(rows.sum()), 2)
    td["action"], td["coin"] = action, action > 0.5


def beta(td):
    td["action"] = torch.distributions.Beta(td["observation"][:, :2].abs() + 0.1, 1).sample()


@pytest.mark.parametrize("policy", [unseeded, draws_by_need, beta, experts])
def test_noise_is_not_taken_for_that(policy):
    [batch] = collect("multi-sync", [dc.SerialEnv(4, Drift)], policy, frames=1200, **SERVED)
    assert len(batch["action"].unique()) > 150


def test_batch_norm_is_refused_unless_it_uses_running_statistics():
    policy = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))
    with pytest.raises(dc.WorkerError, match=r"batch norm '0' is in train mode.*eval\(\)"):
        collect("multi-sync", cartpole, policy, frames=2, **SERVED)
    with dc.Evaluator(cartpole, policy, episodes=1, **SERVED) as evaluator:
        assert evaluator.evaluate()["lengths"][0] > 1
    with collector("multi-sync", cartpole, policy.eval(), frames=5, **SERVED) as running:
        batch = next(running).reshape(-1)
        torch.testing.assert_close(batch["action"], policy(batch["observation"]))
    policy[0] = torch.nn.BatchNorm1d(4, track_running_stats=False).eval()
    with pytest.raises(dc.WorkerError, match="track_running_stats=False"):
        collect("multi-sync", cartpole, policy, frames=2, **SERVED)


def sampled_after_a_softmax(td):
    distribution = torch.distributions.Categorical(probs=td["observation"].softmax(0))
    td["index"] = distribution.sample()
    td["action"], td["action_log_prob"] = torch.zeros(*td.shape, 2), distribution.log_prob(td["index"])


def first_goal(td):
    td["action"] = td["observation"][:, :2] + td["goal"].reshape(-1)[0]


def first_instruction(td):
    td["action"] = td["observation"][:, :2] + len(td["instruction"][0])


def normalised_beside_text(td):
    td["action"] = td["observation"][:, :2] / td["observation"].norm()


@pytest.mark.parametrize("policy", [sampled_after_a_softmax, first_goal, first_instruction, normalised_beside_text])
def test_so_is_any_output_that_comes_from_other_rows(policy):
    given = [{"goal": float(each), "instruction": "go " * each} for each in range(8)]
    envs = [dc.SerialEnv(4, Drift)]
    with pytest.raises(dc.WorkerError, match="for one row depends on the other rows"):
        next(episode_collector("multi-sync", envs, policy, episodes=8, tasks=given, seed=0, **SERVED))


def test_text_may_be_padded_to_the_longest():
    def policy(td):
        td["action"] = torch.full((*td.shape, 2), float(max(map(len, td["instruction"]))))

    given, envs = tasks(8), [dc.SerialEnv(4, Drift)]
    with episode_collector("multi-sync", envs, policy, episodes=8, tasks=given, **SERVED) as running:
        assert (next(running)["action"][:, 0] == 9).all()


class RarelyShows(torch.nn.Module):
    """Its last observation changes its discrete action in about one call of ten."""

    last = 0.0

    def forward(self, observation):
        action, self.last = (observation[:, 2] + self.last / 5 > 0).long(), observation[0, 2].item()
        return action


@pytest.mark.parametrize("seed", range(4))
def test_memory_that_seldom_changes_a_discrete_action_is_found(seed):
    def env():
        return gymnasium.wrappers.TransformAction(Drift(), lambda _: np.zeros(2), gymnasium.spaces.Discrete(2))

    with pytest.raises(dc.WorkerError, match=r"remembers earlier calls in \['last'\]"):
        collect("multi-sync", [env], RarelyShows(), frames=1000, seed=seed, **SERVED)


class InChunks(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.noise = inner, np.random.default_rng()

    def forward(self, observation):
        return self.inner(observation)[..., None, :] + torch.tensor(self.noise.random((2, 1))) / 4


def test_chunks_for_several_envs_of_one_worker_refuse_memory_too_and_the_check_leaves_no_trace(monkeypatch):
    def run(policy, factory=lambda: dc.SerialEnv(2, [lambda: Count(3), lambda: Count(4)])):
        return collect("in-process", factory, InChunks(policy), frames=40, action_chunk=2, seed=0)[0]

    with pytest.raises(dc.WorkerError, match=r"remembers earlier calls in \['inner.total'\]"):
        run(Hidden())
    assert run(Hidden(), Count)["action"].max() > 10  # a single env keeps its one row
    checked = run(Harmless())
    monkeypatch.setattr(MemoryCheck, "is_due", lambda self: False)
    assert_equal(checked, run(Harmless()))
