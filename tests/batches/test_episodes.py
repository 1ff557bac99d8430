"""Batches of whole episodes."""

import functools
import io
import itertools
import os
import signal

import gymnasium
import numpy as np
import pytest
import torch

import distcollect as dc
from tests.episode_fakes import (
    WORKER_ID,
    Dice,
    Learner,
    assert_same_training,
    column,
    episodes_of,
    train,
    train_in_process,
    training_collector,
)
from tests.fakes import Const, Count, Wordy, echo, remember
from tests.helpers import ENGINES_AND_ASYNC, assert_equal, episode_collector, sampled, until, values

BATCHES = 6


@pytest.fixture(scope="module")
def expected():
    return train_in_process(BATCHES)


@pytest.mark.full
def test_the_training_run_is_worth_repeating(expected):
    """It learns, samples, and is what a plain loop over CartPole gives."""
    assert [set(values(batch[batch["collector", "mask"]], "collector", "policy_version")) for batch, _ in expected] == [
        {version} for version in range(BATCHES)
    ]
    episodes = [episode for batch, _ in expected for episode in episodes_of(batch)]
    assert len({tuple(episode["observation"][0].tolist()) for episode in episodes}) == len(episodes) == 10 * BATCHES
    assert len({episode["noise"][0].item() for episode in episodes}) == len(episodes)
    env = gymnasium.make("CartPole-v1")
    for episode in episodes:
        assert values(episode, "calls") == list(range(1, len(episode) + 1)) and not episode["memory"][0].any()
        env.reset()
        steps = []
        for state, action in zip(episode["observation"].double().numpy(), episode["action"].tolist(), strict=True):
            env.unwrapped.state = state  # on every step, since observations are rounded and errors would grow
            steps.append(env.step(action))
        assert np.allclose([step[0] for step in steps], episode["next", "observation"], atol=1e-5)
        assert torch.equal(episode["observation"][1:], episode["next", "observation"][:-1])
        assert [step[2] for step in steps] == values(episode, "next", "done") == [False] * (len(steps) - 1) + [True]


ON_NODES = [
    *((dc.DistributedDataCollector, nodes) for nodes in (1, 2, 3)),
    (dc.RPCDataCollector, 2),
    (dc.MultiSyncDataCollector, 2),
]


def on_nodes(cls, nodes, policy, **options):
    options |= {} if cls is dc.MultiSyncDataCollector else {"launcher": "mp", "sync": True}
    return training_collector(cls, nodes, policy, **options)


@pytest.mark.full
@pytest.mark.parametrize(("cls", "nodes"), ON_NODES)
def test_a_seed_gives_the_same_training_on_any_number_of_nodes(expected, cls, nodes):
    policy = Learner()
    with on_nodes(cls, nodes, policy) as running:
        assert_same_training(train(running, policy, BATCHES), expected)


@pytest.mark.full
def test_a_seed_gives_the_same_training_through_a_kill_and_a_resume(expected):
    def lose_a_node_with_its_group(index):
        if index == 1:
            pid = running.stats()["nodes"][0]["pid"]
            os.kill(pid, signal.SIGSTOP)
            with pytest.raises(TimeoutError):
                running.next(timeout=0.2)
            os.kill(pid, signal.SIGKILL)
        if index == 2:
            until(lambda: running.stats()["restarts"] == 1 and running.stats()["nodes"][0]["state"] == "running")

    policy, file = Learner(), io.BytesIO()
    with on_nodes(dc.DistributedDataCollector, 2, policy) as running:
        results = train(running, policy, 3, before_batch=lose_a_node_with_its_group)
        torch.save({"policy": policy.state_dict(), "collector": running.state_dict()}, file)
    policy, saved = Learner(), torch.load(io.BytesIO(file.getvalue()))
    policy.load_state_dict(saved["policy"])
    with on_nodes(dc.RPCDataCollector, 3, policy) as running:
        running.load_state_dict(saved["collector"])
        results += train(running, policy, BATCHES - 3)
        assert running.stats()["episodes"] == 10 * BATCHES
    assert_same_training(results, expected)


@pytest.mark.parametrize("kind", sampled(ENGINES_AND_ASYNC, quick=["in-process", "dist-async"]))
def test_a_batch_is_a_padded_row_for_each_episode(kind):
    policy = Const()
    lag = {"max_policy_lag": 2} if "async" in kind else {}
    with episode_collector(kind, lambda: dc.SerialEnv(3, Dice), policy, episodes=7, seed=0, **lag) as running:
        for index, batch in zip(range(5), running, strict=False):
            lengths = batch["observation"][:, 0, 0].long()
            assert batch.shape == (7, lengths.max()) and batch.names[-1] == "time"
            assert torch.equal(batch["collector", "mask"], torch.arange(lengths.max()) < lengths[:, None])
            assert not any(value.any() for value in batch[~batch["collector", "mask"]].values(True, True))
            for number, episode in enumerate(episodes_of(batch), 7 * index):
                length, last = len(episode), [False] * (len(episode) - 1)
                assert episode["observation"][:, 1].tolist() == list(range(length))
                assert episode["next", "observation"][:, 1].tolist() == list(range(1, length + 1))
                assert torch.equal(episode["observation"][1:], episode["next", "observation"][:-1])
                assert values(episode, "next", "terminated") == [*last, length % 2 == 1]
                assert values(episode, "next", "truncated") == [*last, length % 2 == 0]
                assert set(values(episode, "collector", "task_id") + values(episode, "collector", "traj_ids")) == {
                    number
                }
                [version] = set(values(episode, "collector", "policy_version") + values(episode, "action"))
                assert index - lag.get("max_policy_lag", 0) <= version <= index
            policy.weight.data += 1
            running.update_policy_weights_()


def test_the_cat_format_is_the_padded_one_without_its_padding():
    batches = {}
    for name in ("padded", "cat"):
        make = functools.partial(dc.SerialEnv, 3, lambda: Dice((1, 63, 64, 65, 130)))
        with episode_collector("in-process", make, remember, episodes=10, seed=1, traj_format=name) as running:
            batches[name] = next(running)
    padded = batches["padded"]
    assert_equal(padded[padded["collector", "mask"]], batches["cat"], ignore=[("collector", "mask")])
    assert values(batches["cat"], "action") == batches["cat"]["observation"][:, 1].tolist()
    assert max(values(padded, "action")) == 129


@pytest.mark.full
@pytest.mark.parametrize("kind", ["dist-sync", "dist-async"])
def test_long_episodes_are_as_likely_as_in_the_env(kind):
    make = functools.partial(dc.SerialEnv, 4, lambda: Dice((2,) * 9 + (40,), delay=0.0001))
    with episode_collector(kind, make, episodes=10, seed=0) as running:
        lengths = np.array([next(running)["collector", "mask"].sum(1).tolist() for _ in range(200)])
    assert set(lengths.flat) == {2, 40}
    assert (lengths == 40).mean() == pytest.approx(0.1, abs=0.02)  # three standard errors


def test_a_long_episode_does_not_idle_the_other_worker():
    tasks = [{"options": {"length": length}} for length in [201, *[1] * 10]]
    with episode_collector("dist-sync", lambda: Dice(delay=0.005), episodes=11, tasks=tasks) as running:
        first, *others = column(next(running), *WORKER_ID)
    assert others == [1 - first] * 10


@pytest.mark.parametrize("cls", [dc.SerialEnv, dc.ParallelEnv])
def test_finished_and_unused_rows_are_not_stepped(cls):
    tasks = [{"options": {"length": length}} for length in (1, 70, 3, 5)]
    with episode_collector("in-process", cls(3, Dice), Const(), episodes=4, tasks=tasks) as running:
        assert next(running)["collector", "mask"].sum(1).tolist() == [1, 70, 3, 5]
        assert running.call_env("steps_taken") == [1 + 5, 70, 3]


def test_what_the_policy_does_for_a_finished_row_is_not_checked():
    def policy(td):
        is_over = td["step_count"] != td["observation"][..., 1:2]
        return td.set("action", torch.where(is_over, torch.nan, 1.0))

    tasks = [{"options": {"length": length}} for length in (3, 9)]
    options = {"episodes": 2, "tasks": tasks, "max_frames_per_traj": 50, "traj_format": "cat"}
    with episode_collector("in-process", dc.SerialEnv(3, Dice), policy, **options) as running:
        assert values(next(running), "action") == [1] * 12


def test_a_step_limit_ends_an_episode():
    make = dc.SerialEnv(2, [lambda: Count(2), lambda: Count(1000)])
    with episode_collector("in-process", make, echo, episodes=2, max_frames_per_traj=70) as running:
        short, long = episodes_of(next(running))
        assert [each["end"] for each in running.pop_episodes()] == ["terminated", "truncated"]
    assert values(short, "step_count") == [0, 1] and values(long, "next", "step_count") == list(range(1, 71))
    assert values(long, "next", "truncated") == [False] * 69 + [True]


def test_an_episode_that_does_not_end_draws_a_warning():
    with (
        episode_collector("in-process", lambda: Count(30_100), episodes=1) as running,
        pytest.warns(UserWarning, match="30,000 steps.*max_frames_per_traj"),
    ):
        assert next(running).shape == (1, 30_100)


@pytest.mark.parametrize("kind", ["in-process", "dist-async"])
def test_frames_are_counted_without_padding(kind):
    tasks = ({"options": {"length": length}} for length in itertools.cycle([1, 9]))
    options = {"episodes": 2, "tasks": tasks, "total_frames": 35, "init_random_frames": 11}
    with episode_collector(kind, Dice, Const(5.0), **options) as running:
        with pytest.raises(TypeError, match="only if its tasks have one"):
            len(running)
        batches = [batch[batch["collector", "mask"]] for batch in running]
        assert running.stats()["frames"] == 40
    assert [set(values(batch, "action")) == {5} for batch in batches] == [False, False, True, True]
    assert [set(values(batch, "collector", "policy_version")) for batch in batches] == [{-1}, {-1}, {0}, {0}]


def test_objects_are_padded_too():
    make = functools.partial(dc.SerialEnv, 2, [lambda: Wordy(1), lambda: Wordy(3)])
    with episode_collector("dist-sync", make, episodes=3) as running:
        batch = next(running)
    assert [list(episode["next", "text"]) for episode in episodes_of(batch)] == [
        ["step 2"],
        ["step 2", "step 3", "step 4"],
        ["step 2"],
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "frames_per_batch .* or trajs_per_batch"),
        ({"frames_per_batch": 4, "trajs_per_batch": 4}, ValueError, "only one of them"),
        ({"trajs_per_batch": 0}, ValueError, "trajs_per_batch"),
        ({"trajs_per_batch": 10**15}, ValueError, "trajs_per_batch=.* cannot fit"),
        ({"trajs_per_batch": 4, "split_trajs": True}, ValueError, "split_trajs is for batches of frames"),
        ({"trajs_per_batch": 4, "reset_at_each_iter": True}, ValueError, "reset_at_each_iter is for batches of frames"),
        ({"trajs_per_batch": 4, "traj_format": "flat"}, ValueError, "traj_format.*padded.*cat"),
        ({"trajs_per_batch": 4, "tasks": {"seed": 1}}, TypeError, "a dict for each episode"),
        ({"frames_per_batch": 4, "tasks": [{}]}, ValueError, "tasks is for whole episodes"),
        ({"frames_per_batch": 4, "traj_format": "cat"}, ValueError, "traj_format is for whole episodes"),
    ],
)
def test_arguments_that_do_not_go_together(options, error, message):
    with pytest.raises(error, match=message):
        dc.SyncDataCollector(Dice, **options)


def test_nodes_must_have_equally_many_envs():
    with pytest.raises(ValueError, match="batch size|envs"):
        next(episode_collector("dist-sync", [lambda: dc.SerialEnv(2, Dice), lambda: dc.SerialEnv(3, Dice)], episodes=6))
