"""Envs that ignore `reset(seed=)`, and are seeded by a method."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import distcollect as dc
from tests.episode_fakes import Dice
from tests.fakes import Count
from tests.helpers import assert_equal, collect, episode_collector, rows, sampled

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Goals(Count):
    """Observes a goal that it draws at each reset."""

    def __init__(self, seed):
        super().__init__()
        self.seed(seed)

    def seed(self, seed):
        self.generator = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        self.goal = self.generator.random()
        return super().reset()

    def observe(self):
        return np.array([self.goal], np.float32)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.goal, *rest


def goals():
    return gymnasium.wrappers.TimeLimit(Goals(seed=1), 9)


FORMS = {
    "single": goals,
    "serial": dc.SerialEnv(2, goals),
    "sync": functools.partial(SyncVectorEnv, [goals] * 2),
    "async": functools.partial(AsyncVectorEnv, [goals] * 2),
}


@pytest.mark.parametrize("form", sampled(list(FORMS), quick=["single", "sync"]))
def test_every_env_plays_goals_of_its_own(form):
    [batch] = collect("dist-sync", FORMS[form], frames=6, seed=0)
    assert len({row["observation"][0].item() for row in rows(batch)}) == len(rows(batch))


@pytest.mark.parametrize("options", [None, {"unused": 0}])
@pytest.mark.parametrize("form", FORMS)
def test_the_seed_of_a_task_gives_the_goal_of_a_plain_loop(form, options):
    seeds = [5, 6, 5, 7]
    tasks = [{"seed": seed, **({"options": options} if options else {})} for seed in seeds]
    with episode_collector("in-process", FORMS[form], episodes=4, tasks=tasks) as running:
        assert next(running)["observation"][:, 0, 0].tolist() == [Goals(seed).reset()[0].item() for seed in seeds]


def test_rounds_with_equal_weights_score_the_same():
    with dc.Evaluator(goals, None, episodes=3) as evaluator:
        first, second = (evaluator.evaluate()["returns"] for _ in range(2))
    assert list(first) == list(second) and len(set(first)) == 3


class Global(Dice):
    def observe(self):
        return np.array([self.length, self.np_random.random(), np.random.random()], np.float32)


def unfinished(self, seed):
    raise NotImplementedError


@pytest.mark.parametrize("seed", [lambda self, seed=None: np.random.seed(seed), unfinished, 3])
def test_an_env_that_needs_no_such_method_gives_the_same_batches_with_one(seed, recwarn):
    with_it, without = (
        collect("in-process", cls, frames=20, seed=0)[0] for cls in (type("Seeded", (Global,), {"seed": seed}), Global)
    )
    assert_equal(with_it, without)
    assert not recwarn


def test_a_method_that_fails_is_named_and_the_run_goes_on():
    broken = type("Broken", (Global,), {"seed": lambda self, seed: 1 / 0})
    with pytest.warns(UserWarning, match=r"Broken.seed\(\) raised ZeroDivisionError"):
        [batch] = collect("in-process", broken, frames=20, seed=0)
    assert_equal(batch, collect("in-process", Global, frames=20, seed=0)[0])
