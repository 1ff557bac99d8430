import itertools
import os
import signal
import threading

import gymnasium
import psutil
import pytest
import torch

import distcollect as dc
from tests.episode_fakes import WORKER_ID, Dice, first_draw
from tests.fakes import Const, Count, Wordy
from tests.helpers import assert_equal, collector, until, values, workers_alive


class PaysTheAction(Dice):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action[0]), *rest


def test_rounds_play_the_same_starts_with_the_weights_of_their_submission():
    policy = Const(1.0)
    with (
        collector("dist-sync", Count, policy, frames=3) as training,
        dc.Evaluator([lambda: dc.SerialEnv(2, PaysTheAction)] * 2, policy, episodes=7) as evaluator,
    ):
        next(training)
        first = evaluator.evaluate()
        assert evaluator.poll() is None and first["tag"] is None
        for weight in (2, 3, 4):
            policy.weight.data.fill_(weight)
            evaluator.submit(tag=weight)
            assert set(values(next(training), "action")) == {1}
        other = evaluator.evaluate({"weight": torch.tensor([9.0])})
        assert evaluator.pending == 3
        results = [until(evaluator.poll) for _ in range(3)]
        assert evaluator.poll(timeout=None) is None
    assert first["returns"] == first["lengths"] == first["batch"]["observation"][:, 0, 0].tolist()
    assert len(set(first["lengths"])) > 1 and [result["tag"] for result in results] == [2, 3, 4]
    for weight, result in zip((2, 3, 4, 9), (*results, other), strict=True):
        assert result["returns"] == [weight * length for length in first["lengths"]]
        assert result["returns"] == [each["return"] for each in result["episodes"]]
        assert result["mean_return"] == pytest.approx(weight * sum(first["lengths"]) / 7)
        assert torch.equal(result["batch"]["observation"], first["batch"]["observation"])
    assert not workers_alive() and "distcollect-evaluator" not in [thread.name for thread in threading.enumerate()]


class Gaussian(Const):
    def forward(self, observation):
        return torch.distributions.Normal(super().forward(observation), 1.0)


def test_tasks_are_a_fixed_test_set_and_the_policy_does_not_sample():
    with dc.Evaluator(PaysTheAction, Gaussian(2.0), tasks=({"seed": seed} for seed in (5, 6, 7))) as evaluator:
        first = evaluator.evaluate()
        before = workers_alive()
        [node] = [pid for pid in before if psutil.Process(pid).ppid() not in before]
        os.kill(node, signal.SIGKILL)
        second = evaluator.evaluate()
    assert first["batch"]["observation"][:, 0, 2].tolist() == [first_draw(seed) for seed in (5, 6, 7)]
    assert first["returns"] == [2 * length for length in first["lengths"]]
    ids = [WORKER_ID, ("collector", "traj_ids"), ("collector", "policy_version")]
    assert_equal(first["batch"], second["batch"], ignore=ids)


def test_a_failed_round_raises_where_its_result_is_asked_for():
    with dc.Evaluator(Dice, tasks=[{"options": {"fate": "raises"}}]) as evaluator:
        evaluator.submit()
        with pytest.raises(dc.WorkerError, match="the env broke"):
            evaluator.poll(timeout=None)
        with pytest.raises(dc.WorkerError, match="the env broke"):
            evaluator.submit()
    assert not workers_alive()


def test_shutdown_does_not_wait_for_a_round():
    with dc.Evaluator(lambda: Count(10**9, delay=0.01), Const()) as evaluator:
        with pytest.raises(ValueError, match="'weight' has shape"):
            evaluator.submit({"weight": torch.zeros(2)})
        evaluator.submit()
        assert evaluator.poll(timeout=0.5) is None and evaluator.pending == 1
    assert evaluator.pending == 0 and not workers_alive()
    with pytest.raises(RuntimeError, match="shut down"):
        evaluator.evaluate()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "episodes"),
        ({"tasks": []}, "holds none"),
        ({"tasks": itertools.repeat({})}, "more than 100,000"),
        ({"tasks": [{}] * 2, "episodes": 3}, "leave out episodes=3"),
        ({"tasks": [{"seed": -1}]}, "the seed of task 0"),
    ],
)
def test_bad_rounds_are_refused_before_a_worker_starts(options, message):
    with pytest.raises(ValueError, match=message):
        dc.Evaluator(Dice, **options)
    assert not workers_alive()


class GoesOn(Dice):
    """Like a game with lives, it starts each episode where the last one ended."""

    def observe(self):
        return super().observe() + self.steps


class Numbered(Wordy):
    resets = 0

    def reset(self, **kwargs):
        self.resets += 1
        observation, info = super().reset(**kwargs)
        return observation | {"text": f"game {self.resets}"}, info


class Timed(Dice):
    """Its starts repeat. Its info does not, and what follows a start depends on the action."""

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"count": self.steps}

    def step(self, action):
        observation, *rest = super().step(action)
        return observation + action, *rest


STARTS = [
    (GoesOn, {"postproc": len}, [True, False, False]),
    (Numbered, {"traj_format": "cat"}, [True, False, False]),
    (lambda: dc.GymWrapper(Timed(), info_keys=["count"]), {}, [True, True, True]),
    (GoesOn, {"exclude_keys": ["observation"]}, [None, None, None]),
]


@pytest.mark.full
@pytest.mark.parametrize(("make", "options", "expected"), STARTS)
def test_a_result_says_whether_its_round_had_the_first_ones_starts(make, options, expected, caplog):
    with dc.Evaluator(make, Const(), episodes=3, **options) as evaluator:
        results = [evaluator.evaluate({"weight": torch.tensor([weight])}) for weight in (1.0, 2.0, 3.0)]
    assert [result["same_starts"] for result in results] == expected
    assert caplog.text.count("episodic lives") == (False in expected)


@pytest.mark.full
@pytest.mark.parametrize("by_life", [True, False])
def test_atari_episodes_that_end_with_a_life_do_not_have_the_same_starts(by_life):
    wrappers, ale = pytest.importorskip("stable_baselines3.common.atari_wrappers"), pytest.importorskip("ale_py")
    gymnasium.register_envs(ale)

    def make():
        return wrappers.AtariWrapper(gymnasium.make("ALE/Breakout-v5", frameskip=1), terminal_on_life_loss=by_life)

    with dc.Evaluator(make, episodes=2) as evaluator:
        first, second = evaluator.evaluate(), evaluator.evaluate()
    assert first["same_starts"] is True and second["same_starts"] is not by_life


@pytest.mark.full
@pytest.mark.parametrize("seconds", [1e12, 10**400], ids=["1e12", "10**400"])
def test_a_very_long_timeout_is_a_wait(seconds):
    limits = dict.fromkeys(("heartbeat_timeout", "step_timeout", "fragment_timeout", "startup_timeout"), seconds)
    with dc.Evaluator(lambda: Count(delay=0.05), episodes=1, **limits) as evaluator:
        evaluator.submit()
        assert evaluator.poll(seconds)["returns"] == [3]
    with collector("dist-sync", [lambda: Count(delay=0.05)], frames=2) as running:
        assert values(running.next(timeout=seconds), "observation") == [1, 2]
