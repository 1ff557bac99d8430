"""The warning for an env that returns NaN."""

import functools
import math

import pytest

import distcollect as dc
from tests.episode_fakes import Dice
from tests.fakes import Count
from tests.helpers import collect, episode_collector


class Diverges(Count):
    """Returns `value` as its `entry` whenever its count is `at`."""

    def __init__(self, entry, at, value=math.nan):
        super().__init__(length=3)
        self.entry, self.at, self.value = entry, at, value

    def observe(self):
        return super().observe() * (self.value if (self.entry, self.at) == ("observation", self.count) else 1)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.value if (self.entry, self.at) == ("reward", self.count) else reward, *rest


def said(recwarn):
    return [str(warning.message) for warning in recwarn if "NaN" in str(warning.message)]


@pytest.mark.parametrize(
    ("kind", "entry", "at", "steps"),
    [
        ("in-process", "observation", 1, 2),
        ("in-process", "observation", 3, 2),  # the last of a fragment
        ("in-process", "observation", 4, 4),  # a final one
        ("in-process", "reward", 3, 4),
        ("dist-sync", "observation", 2, 4),
    ],
)
def test_a_nan_draws_one_warning_with_its_key_and_env(kind, entry, at, steps, recwarn):
    env = dc.SerialEnv(2, [Count, functools.partial(Diverges, entry, at)])
    batches = collect(kind, env, frames=2 * steps, batches=1 if at == 3 else 3)
    [text] = said(recwarn)
    assert f"'{entry}'" in text and "env 1 of worker" in text
    assert any(td[entry].isnan().any() for td in (batches[0], batches[0]["next"]) if entry in td)


def test_the_warning_names_the_task(recwarn):
    class Solver(Dice):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, math.nan if self.length == 4 and self.count == 4 else reward, *rest

    tasks = [{"options": {"length": length}} for length in (2, 3, 2, 4, 4, 1)]
    with episode_collector("in-process", dc.SerialEnv(2, Solver), episodes=6, tasks=tasks) as running:
        next(running)
    [text] = said(recwarn)
    assert "env 1 of worker 0" in text and "task 3" in text


def test_infinities_draw_no_warning(recwarn):
    env = dc.SerialEnv(2, [functools.partial(Diverges, "observation", 2, value) for value in (math.inf, -math.inf)])
    [batch] = collect("in-process", env, frames=8)
    assert batch["observation"][:, 1, 0].tolist() == [math.inf, -math.inf] and not said(recwarn)
