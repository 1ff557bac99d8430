"""A task's "env_kwargs", in the collectors and the evaluator."""

import os
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import distcollect as dc
from distcollect.batches.scheduler import Scheduler
from tests.episode_fakes import Dice, column, episodes_of
from tests.helpers import ENGINES, episode_collector
from tests.served_fakes import Drift, Pilot, assert_same_steps, plain_steps


class Room(Drift):
    """It needs a length, and notes when it is built and closed."""

    def __init__(self, length, size=3):
        super().__init__(lengths=[length])
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.note(f"+{length}")

    def reset(self, *, seed=None, options=None):
        return np.resize(super().reset(seed=seed)[0], self.observation_space.shape), {}

    def step(self, action):
        observation, *rest = super().step(action)
        return np.resize(observation, self.observation_space.shape), *rest

    def note(self, text):
        with open(f"notes-{os.getpid()}", "a") as file:
            print(text, file=file)

    def close(self):
        self.note(f"-{self.lengths[0]}")


def notes():
    return [path.read_text().split() for path in Path().glob("notes-*")]


def room_tasks(lengths):
    return [{"seed": seed, "env_kwargs": {"length": length}} for seed, length in enumerate(lengths)]


def assert_in_their_rooms(episodes, lengths):
    assert list(map(len, episodes)) == lengths
    for seed, episode in enumerate(episodes):
        assert_same_steps(episode, plain_steps(Drift(lengths=[len(episode)]), Pilot(), seed=seed))
        assert "env_kwargs" not in episode


@pytest.mark.parametrize("kind", [*ENGINES, "served", "evaluator", "record"])
def test_each_task_gets_its_env_and_a_worker_keeps_to_the_one_that_it_has(kind):
    lengths = [2, 3, 4] * 5
    if kind == "record":
        episodes = list(dc.record([Room] * 2, Pilot(), tasks=room_tasks(lengths), output="out", launcher="mp"))
    elif kind == "evaluator":
        with dc.Evaluator([Room] * 2, Pilot(), tasks=room_tasks(lengths)) as evaluator:
            result = evaluator.evaluate()
        assert [each["task_id"] for each in result["episodes"]] == list(range(15))
        episodes = episodes_of(result["batch"])
    else:
        kind, options = ("multi-sync", {"inference": "node"}) if kind == "served" else (kind, {})
        with episode_collector(kind, Room, Pilot(), episodes=15, tasks=room_tasks(lengths), **options) as running:
            episodes = episodes_of(next(running))
    assert_in_their_rooms(episodes, lengths)
    for own in notes():
        assert len(set(own)) == len(own) and own[1::2] == [each.replace("+", "-") for each in own[::2]]


@pytest.mark.parametrize("factory", [Room, lambda **kwargs: Room(**kwargs), lambda length=9: Room(length)])
def test_they_may_come_from_a_generator(factory):
    with episode_collector("in-process", factory, Pilot(), episodes=2, tasks=iter(room_tasks([2, 3, 3, 5]))) as running:
        assert_in_their_rooms([each for batch in running for each in episodes_of(batch)], [2, 3, 3, 5])
        assert [each["task_id"] for each in running.pop_episodes()] == [0, 1, 2, 3]
    assert notes()[0][-6:] == ["+2", "-2", "+3", "-3", "+5", "-5"]


def test_a_factory_that_lacks_its_arguments_still_says_so():
    with pytest.raises(dc.WorkerError, match="missing 1 required .* 'length'"):
        next(episode_collector("in-process", Room, episodes=1, tasks=iter([{}])))


def test_the_log_of_a_run_without_tasks_has_no_task_id():
    with episode_collector("in-process", Dice, episodes=1) as running:
        next(running)
        assert "task_id" not in running.pop_episodes()[0]


@pytest.mark.parametrize("kind", ["in-process", "multi-sync"])
def test_they_override_create_env_kwargs_and_new_envs_are_configured(kind):
    given = [{"env_kwargs": {"lengths": [2]}}, {}, {"env_kwargs": {"lengths": [4]}}] * 2
    with episode_collector(kind, Dice, episodes=3, tasks=given, create_env_kwargs={"lengths": [1]}) as running:
        for bonus in (100, 200):
            running.configure_env("set_bonus", bonus)
            batch = next(running)
            assert list(map(len, episodes_of(batch))) == [2, 1, 4]
            assert all(bonus <= reward < bonus + 10 for [reward] in column(batch, "next", "reward"))


class Lottery(Dice):
    def __init__(self, level):
        super().__init__(lengths=[np.random.randint(1, 50)])


def test_what_the_factory_draws_is_alike_on_all_workers_and_at_all_times():
    given = [{"env_kwargs": {"level": level}} for level in range(8)]
    with episode_collector("multi-sync", Lottery, episodes=8, tasks=given, seed=0) as running:
        assert len(set(map(len, episodes_of(next(running))))) == 1


def normalised(level):
    return gymnasium.wrappers.NormalizeObservation(Dice())


@pytest.mark.parametrize(
    ("factory", "kwargs", "message"),
    [
        (Room, [{"length": 2}, {"length": 2, "size": 4}], r"for 'observation' that of {'length': 2} gives shape \[3\]"),
        (dc.SerialEnv(2, Dice), [{"delay": 0}] * 2, "need one env for each worker, but this one has 2"),
        (lambda delay: dc.SerialEnv(3, Dice), [{"delay": 0}], "need one env for each worker, but this one has 3"),
        (normalised, [{"level": 1}], 'would start again whenever "env_kwargs" change'),
    ],
)
def test_what_cannot_work_is_refused(factory, kwargs, message):
    with pytest.raises(dc.WorkerError, match=message):
        next(episode_collector("in-process", factory, episodes=2, tasks=[{"env_kwargs": each} for each in kwargs]))


def test_workers_spread_over_the_setups_and_take_no_group_from_one_that_has_its_setup():
    scheduler = Scheduler(window=1, max_lag=None)
    for worker in range(2):
        scheduler.join(worker)
    scheduler.begin_groups(kinds=[0] * 5, random=False, setups="abbbc")
    taken = []
    while credits := scheduler.assign():
        taken.append({credit.worker: credit.slot for credit in credits})
        for credit in credits:
            scheduler.arrive(credit)
    assert taken == [{0: 0, 1: 1}, {0: 4, 1: 2}, {1: 3}]
