"""The running statistics of an env's wrappers last through a replacement and a resume."""

import functools
import io
import os
import signal

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import distcollect as dc
from tests.fakes import Count
from tests.helpers import collector, episode_collector, rows, sampled, until, values

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Pays(Count):
    """Its last step pays nothing, so that `NormalizeReward` takes no discounted return into the next episode."""

    def step(self, action):
        observation, _, terminated, *rest = super().step(action)
        return observation, 0.0 if terminated else float(self.count), terminated, *rest


def normalised(length=3, frozen=False):
    inner = wrappers.NormalizeObservation(Pays(length))
    outer = wrappers.NormalizeReward(inner)
    inner.update_running_mean = outer.update_running_mean = not frozen
    return wrappers.TimeLimit(outer, 99)


def legacy():
    import gym

    class Legacy(gym.Env):
        observation_space = action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)

        def __init__(self):
            inner = Pays()
            self.reset, self.step = inner.reset, inner.step

    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(Legacy()))


def legacy_vector():
    import gym

    return gym.vector.SyncVectorEnv([legacy] * 2)


def torchrl(name):
    envs = pytest.importorskip("torchrl.envs")
    return envs.TransformedEnv(envs.GymWrapper(Pays()), getattr(envs, name)(["observation", "reward"], decay=0.9))


class Subclass(dc.GymWrapper):
    def _step(self, td):
        return super()._step(td)


PAIR = [normalised, functools.partial(normalised, 2)]
FORMS = {
    "single": normalised,
    "subclass": lambda: Subclass(normalised()),
    "serial": dc.SerialEnv(2, PAIR),
    "parallel": dc.ParallelEnv(2, PAIR),
    "sync": functools.partial(SyncVectorEnv, PAIR),
    "async": functools.partial(AsyncVectorEnv, PAIR, context="fork"),
    "vector-wrappers": lambda: wrappers.vector.NormalizeReward(
        wrappers.vector.NormalizeObservation(SyncVectorEnv([Pays] * 2))
    ),
    "legacy": legacy,
    "legacy-vector": legacy_vector,
    "VecNorm": functools.partial(torchrl, "VecNorm"),
    "VecNormV2": functools.partial(torchrl, "VecNormV2"),
}


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def normalised_values(td):
    return values(td, "observation"), values(td, "next", "observation"), values(td, "next", "reward")


def plain_loop(env, steps):
    """What `normalised_values` should give for these steps, after a reset."""
    observation, found = env.reset()[0], ([], [], [])
    for _ in range(steps):
        following, reward, terminated, _, _ = env.step(None)
        for column, value in zip(found, (observation, following, reward), strict=True):
            column.append(np.float32(value).item())
        observation = env.reset()[0] if terminated else following
    return found


@pytest.mark.parametrize("form", sampled(list(FORMS), quick=[name for name in FORMS if "VecNorm" not in name]))
def test_a_resume_goes_on_as_the_run_itself_would_after_a_reset(form):
    with collector("in-process", FORMS[form], frames=12, reset_at_each_iter=True) as running:
        first, state, second = next(running), through_a_file(running.state_dict()), next(running)
    with collector("in-process", FORMS[form], frames=12, reset_at_each_iter=True) as running:
        running.load_state_dict(state)
        resumed = next(running)
    for ours, expected, fresh in zip(*map(normalised_values, (resumed, second, first)), strict=True):
        assert ours == expected != fresh


def after(steps, length=3):
    """A fresh env with the statistics of one that has taken these steps."""
    old, new = normalised(length), normalised(length)
    plain_loop(old, steps)
    for name in ("obs_rms", "return_rms"):
        new.set_wrapper_attr(name, old.get_wrapper_attr(name))
    return new


def test_a_replacement_goes_on_from_the_last_statistics_delivered():
    with collector("dist-sync", [normalised], frames=5, max_policy_lag=2) as running:
        delivered = [next(running), next(running)]
        running.call_env("length")  # which waits for the fragments that were collected ahead
        os.kill(running.stats()["nodes"][0]["pid"], signal.SIGKILL)
        until(lambda: (stats := running.stats())["restarts"] and stats["nodes"][0]["state"] == "running")
        running.call_env("length")
        later = [normalised_values(next(running)) for _ in range(4)]
    assert normalised_values(torch.cat(delivered, -1)) == plain_loop(normalised(), 10)
    assert plain_loop(after(10), 5) in later


@pytest.mark.full
def test_a_new_node_takes_the_statistics_of_one_with_the_same_factory_and_of_no_other():
    with collector("dist-sync", PAIR, frames=5) as running:
        next(running)
        state = through_a_file(running.state_dict())
    with collector("dist-sync", [*PAIR, PAIR[1], functools.partial(normalised, 4)], frames=5) as running:
        running.load_state_dict(state)
        resumed = [normalised_values(row) for row in rows(next(running))]
    assert resumed == [plain_loop(env, 5) for env in (after(5), after(5, 2), after(5, 2), normalised(4))]
    with collector("in-process", dc.SerialEnv(2, normalised), frames=10) as running:
        running.load_state_dict(state)
        assert [normalised_values(row) for row in rows(next(running))] == [plain_loop(after(5), 5)] * 2


def test_an_added_node_does_not_start_from_nothing():
    with collector("dist-async", [normalised], frames=5) as running:
        next(running)
        running.add_nodes(1)
        until(lambda: running.stats()["nodes"][1]["state"] == "running" and len(running.call_env("length")) == 2)
        while 1 not in (batch := next(running))["collector", "worker_id"]:
            pass
    assert normalised_values(batch) == plain_loop(after(5), 5)


def test_whole_episodes_go_on_too():
    with episode_collector("in-process", normalised, episodes=2) as running:
        _, state, second = next(running), through_a_file(running.state_dict()), next(running)
    with episode_collector("in-process", normalised, episodes=2) as running:
        running.load_state_dict(state)
        assert values(next(running), "observation") == values(second, "observation")


def test_statistics_that_never_changed_are_the_factorys():
    with collector("in-process", functools.partial(normalised, frozen=True), frames=3) as running:
        next(running)
        assert not running.state_dict()["env_statistics"]


def test_statistics_of_another_shape_are_refused():
    with collector("in-process", normalised, frames=3) as running:
        next(running)
        state = running.state_dict()
    with (
        collector(
            "in-process", lambda: wrappers.NormalizeObservation(gymnasium.make("CartPole-v1")), frames=3
        ) as other,
        pytest.raises(dc.WorkerError, match=r"obs_rms.*shape \[1\].*\[4\]"),
    ):
        other.load_state_dict(state)
        next(other)


@pytest.mark.parametrize("form", sampled(["serial", "async", "vector-wrappers", "VecNormV2"], quick=["serial"]))
def test_an_evaluator_refuses_a_wrapper_that_is_still_learning(form):
    with pytest.raises(dc.WorkerError, match="RunningNorm"), dc.Evaluator(FORMS[form], None, episodes=2) as evaluator:
        evaluator.evaluate()


def test_an_evaluator_takes_a_frozen_wrapper():
    with dc.Evaluator(functools.partial(normalised, frozen=True), None, episodes=2) as evaluator:
        assert list(evaluator.evaluate()["returns"]) == pytest.approx([5, 5])
