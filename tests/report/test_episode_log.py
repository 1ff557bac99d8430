"""`pop_episodes` and the episode statistics."""

import collections
import functools
import math
import os
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import distcollect as dc
from tests.episode_fakes import Dice, episodes_of
from tests.fakes import Count
from tests.helpers import collector, episode_collector, rows, sampled, until, values
from tests.oracle import SeedSpy

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Scripted(Dice):
    """Ignores seeds, so that a plain loop plays the same episodes. Its rewards depend on the episode alone."""

    def __init__(self, number):
        super().__init__()
        self.number, self.episodes = number, 0

    def reset(self, *, seed=None, options=None):
        self.episodes += getattr(self, "count", 0) > 0
        return super().reset(seed=1000 * self.number + self.episodes)


def plain_loop(env, *, seed=None, actions):
    """What the log should say of each episode that ends within these actions."""
    env.reset(seed=seed)
    total, length = 0.0, 0
    for action in actions:
        _, reward, terminated, truncated, info = env.step(action)
        total, length = total + reward, length + 1
        if terminated or truncated:
            info = {name: value for name, value in info.items() if not isinstance(value, np.ndarray)}
            yield {"return": total, "length": length, "end": "terminated" if terminated else "truncated", "info": info}
            total, length = 0.0, 0
            env.reset()


def essentials(episodes):
    return [{name: episode[name] for name in ("return", "length", "end", "info")} for episode in episodes]


MAKERS = [functools.partial(Scripted, number) for number in range(2)]


def legacy_vector():
    import gym

    class Legacy(gym.Env):
        observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
        action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)

        def __init__(self, make):
            inner = make()
            self.reset, self.step = inner.reset, inner.step

    return gym.vector.SyncVectorEnv([functools.partial(Legacy, make) for make in MAKERS])


BACK_ENDS = {
    "serial": lambda: dc.SerialEnv(2, MAKERS),
    "parallel": lambda: dc.ParallelEnv(2, MAKERS),
    "serial-of-vectors": lambda: dc.SerialEnv(2, [functools.partial(SyncVectorEnv, [make]) for make in MAKERS]),
    **{f"sync-{mode.name}": functools.partial(SyncVectorEnv, MAKERS, autoreset_mode=mode) for mode in AutoresetMode},
    # Once imported, TorchRL makes "spawn" the default, and each process would then import torch.
    **{
        f"async-{mode.name}": functools.partial(AsyncVectorEnv, MAKERS, autoreset_mode=mode, context="fork")
        for mode in AutoresetMode
    },
    "wrapped-SAME_STEP": lambda: VectorWrapper(SyncVectorEnv(MAKERS, autoreset_mode=AutoresetMode.SAME_STEP)),
    "legacy": legacy_vector,
}
UNEVEN = {"wrapped-NEXT_STEP": lambda: VectorWrapper(SyncVectorEnv(MAKERS))}


def back_ends(names):
    return pytest.mark.parametrize("name", sampled(list(names), quick=[name for name in names if "async" not in name]))


@back_ends(BACK_ENDS)
def test_the_log_of_frames_is_that_of_a_plain_loop(name):
    log, ids = [], [set(), set()]
    with collector("in-process", BACK_ENDS[name], frames=14, batches=12) as running:
        for batch in running:
            log += running.pop_episodes()
            for own, row in zip(ids, rows(batch), strict=True):
                own.update(row["collector", "traj_ids"].tolist())
        stats = running.stats()
    for make, own in zip(MAKERS, ids, strict=True):
        expected = list(plain_loop(make(), actions=[None] * 7 * 12))
        assert essentials(each for each in log if each["traj_id"] in own) == expected and len(expected) > 10
    assert stats["episodes"] == len({each["traj_id"] for each in log}) == len(log)
    assert stats["episode_returns"] == [each["return"] for each in log]
    assert stats["episode_lengths"] == [each["length"] for each in log]


@back_ends(BACK_ENDS | UNEVEN)
def test_the_log_of_whole_episodes_describes_the_rows_of_their_batch(name):
    with episode_collector("in-process", (BACK_ENDS | UNEVEN)[name], episodes=5) as running:
        for batch in (next(running) for _ in range(3)):
            for logged, episode in zip(running.pop_episodes(), episodes_of(batch), strict=True):
                length = int(episode["observation"][0, 0])
                assert episode["next", "observation"][:, 1].tolist() == list(range(1, length + 1))
                assert logged == {
                    "return": episode["next", "reward"].sum().item(),
                    "length": length,
                    "traj_id": episode["collector", "traj_ids"][0].item(),
                    "worker_id": 0,
                    "policy_version": 0,
                    "end": "terminated" if length % 2 else "truncated",
                    "info": {"count": length, "note": f"n{length}", "inner": {"length": length}},
                }


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "FrozenLake-v1", *(pytest.param(name, marks=pytest.mark.full) for name in ["Hopper-v5"])]
)
def test_the_log_of_a_real_env_is_that_of_a_plain_loop(name):
    def make():
        return SeedSpy(gymnasium.make(name))

    with collector(
        "in-process", lambda: dc.GymWrapper(make(), categorical_action_encoding=True), frames=150
    ) as running:
        actions = [action for _ in range(3) for action in next(running)["action"].numpy()]
        [seed], log = running.call_env("__getattribute__", "seed_used"), essentials(running.pop_episodes())
    expected = list(plain_loop(make(), seed=seed, actions=[a.item() if a.ndim == 0 else a for a in actions]))
    assert log == [each | {"return": pytest.approx(each["return"], rel=1e-5)} for each in expected] and log


@pytest.mark.full
@pytest.mark.parametrize(
    "make",
    [
        lambda: dc.MultiThreadedEnv(3, "CartPole-v1"),
        lambda: dc.JumanjiEnv("Knapsack-v1", batch_size=[3]),
    ],
    ids=["envpool", "jumanji"],
)
def test_the_log_of_a_library_that_steps_many_envs_adds_up_its_frames(make):
    with collector("in-process", make, frames=60, seed=0) as running:
        batches, log = [next(running) for _ in range(6)], running.pop_episodes()
    assert_adds_up(log, batches)
    assert len(log) > 5


@pytest.mark.full
@pytest.mark.parametrize(
    "options", [{"frames_per_batch": 300}, {"frames_per_batch": 300, "max_frames_per_traj": 15}, {"trajs_per_batch": 9}]
)
def test_a_pools_episodes_have_the_infos_of_their_own_last_steps(options):
    with dc.SyncDataCollector(lambda: dc.MultiThreadedEnv(5, "CartPole-v1"), seed=0, **options) as running:
        batch, log = next(running), running.pop_episodes()
    for each in log:
        env = int((batch["collector", "traj_ids"] == each["traj_id"]).nonzero()[0, 0]) % 5
        assert each["info"] == {"env_id": env, "players": {"env_id": env}, "elapsed_step": each["length"]}
    assert len(log) > 5


def assert_adds_up(log, batches):
    """Every trajectory whose end was delivered is in the log, none twice, and each with its delivered steps."""
    returns, lengths, ended = collections.Counter(), collections.Counter(), set()
    for batch in batches:
        columns = (
            batch[key].flatten().tolist() for key in [("collector", "traj_ids"), ("next", "reward"), ("next", "done")]
        )
        for traj_id, reward, done in zip(*columns, strict=True):
            returns[traj_id] += reward
            lengths[traj_id] += 1
            ended |= {traj_id} if done else set()
    assert len({each["traj_id"] for each in log}) == len(log)
    assert {each["traj_id"] for each in log if each["end"] in ("terminated", "truncated")} <= ended
    assert ended <= {each["traj_id"] for each in log if each["end"] != "lost"}
    assert [(each["return"], each["length"]) for each in log] == [
        (returns[each["traj_id"]], lengths[each["traj_id"]]) for each in log
    ]
    return lengths.keys() - {each["traj_id"] for each in log}


@pytest.mark.parametrize("kind", sampled(["dist-sync", "dist-async"], quick=["dist-async"]))
def test_each_episode_is_logged_once_through_lost_nodes(kind):
    batches, log = [], []
    with collector(kind, lambda: dc.SerialEnv(2, lambda: Dice((13, 1001))), frames=10, seed=0) as running:
        for losses in (1, 2):
            batches += [next(running) for _ in range(10)]
            while 1 not in batches[-1]["collector", "worker_id"]:
                batches.append(next(running))
            os.kill(running.stats()["nodes"][1]["pid"], signal.SIGKILL)
            until(
                lambda n=losses: (stats := running.stats())["restarts"] == n and stats["nodes"][1]["state"] == "running"
            )
            log += running.pop_episodes()
        batches += [next(running) for _ in range(10)]
        log += running.pop_episodes()
        stats = running.stats()
    assert len(assert_adds_up(log, batches)) <= 4, "only the running trajectories may be missing"
    lost = [each for each in log if each["end"] == "lost"]
    assert 2 <= len(lost) <= 4 and {each["worker_id"] for each in lost} == {1}
    assert [each["info"]["count"] for each in log] == [each["length"] for each in log]
    assert stats["episodes"] == len(log) - len(lost) and set(stats["episode_lengths"]) == {13}


class DiesOnce(Count):
    def __init__(self, marker):
        super().__init__(length=11)
        self.marker = marker

    def step(self, action):
        if self.count == 6 and not self.marker.exists():
            self.marker.touch()
            os._exit(1)
        return super().step(action)


@pytest.mark.full
@pytest.mark.parametrize("lag", [0, 2])
def test_parts_of_an_episode_that_a_stand_in_delivers_out_of_order_are_cut_and_not_counted(lag, tmp_path):
    factories = [lambda: DiesOnce(tmp_path / "died"), lambda: Count(length=11)]
    with collector("dist-sync", factories, frames=4, batches=20, max_policy_lag=lag, interchangeable=True) as running:
        batches, log, stats = list(running), running.pop_episodes(), running.stats()
    assert_adds_up(log, batches)
    assert set(stats["episode_lengths"]) == {11}
    assert all((each["end"] == "terminated") == (each["length"] == 11) for each in log)
    parts = [each for each in log if each["length"] != 11]
    of_survivor = [each for each in parts if each["worker_id"] == 1]
    assert {each["end"] for each in of_survivor} == {"cut"} and sum(each["length"] for each in of_survivor) % 11 == 0


class Pays(Count):
    def __init__(self, rewards, length=1):
        super().__init__(length)
        self.rewards = iter(rewards)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, next(self.rewards), *rest


def test_the_statistics_favour_no_node():
    factories = [lambda: Pays([0.0] * 300), lambda: Pays([1.0] * 300)]
    with collector("dist-sync", factories, frames=300) as running:
        next(running)
        assert np.mean(running.stats()["episode_returns"]) == 0.5


@pytest.mark.parametrize("penalty", [-math.inf, -1e20])
def test_an_extreme_reward_touches_only_its_own_episode(penalty):
    with collector("in-process", lambda: Pays([1, penalty, 2, 3, 4, 5], length=2), frames=3, batches=2) as running:
        list(running)
        assert running.stats()["episode_returns"] == [np.float32(penalty), 5, 9]


def test_a_vector_reward_gives_a_list():
    with collector("in-process", lambda: Pays([np.array([1.0, 10.0])] * 4, length=2), frames=4) as running:
        next(running)
        assert [each["return"] for each in running.pop_episodes()] == [[2, 20]] * 2


def test_cuts_of_reset_at_each_iter_are_marked_and_counted():
    with collector("in-process", Count, frames=4, batches=2, reset_at_each_iter=True) as running:
        list(running)
        log = running.pop_episodes()
        assert running.stats()["episode_lengths"] == [3, 1, 3, 1]
    assert [(each["end"], each["info"]["count"]) for each in log] == [("terminated", 4), ("cut", 2)] * 2


class Witness(VectorWrapper):
    """Keeps the return and length of each episode that its envs play, and of those that are running."""

    def reset(self, **keywords):
        self.played, self.running = [], np.zeros((self.num_envs, 2))
        self.ended = np.zeros(self.num_envs, bool)
        return super().reset(**keywords)

    def step(self, actions):
        _, reward, terminated, truncated, _ = result = super().step(actions)
        self.running[~self.ended] += np.stack([reward, np.ones(self.num_envs)], 1)[~self.ended]
        self.ended = terminated | truncated
        self.played += map(tuple, self.running[self.ended].tolist())
        self.running[self.ended] = 0
        return result


def totals(episodes):
    return [(each["return"], each["length"]) for each in episodes]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_the_log_of_uneven_rows_has_the_episodes_that_the_env_played(kind):
    with collector(kind, lambda: Witness(gymnasium.make_vec("CartPole-v1", 8)), frames=8 * 32, seed=0) as running:
        for _ in range(10):
            next(running)
        log, stats, played = running.pop_episodes(), running.stats(), running.call_env("played")
    for worker, its_episodes in enumerate(played):
        assert totals(each for each in log if each["worker_id"] == worker) == its_episodes
    assert stats["episodes"] == len(log) > 100 and {each["end"] for each in log} == {"terminated"}
    assert stats["episode_lengths"] == [each["length"] for each in log][-100:]


def test_an_episode_of_uneven_rows_has_its_last_info_and_the_id_of_its_last_delivered_step():
    makers = [functools.partial(Dice, (1,)), *MAKERS]
    with collector("in-process", lambda: VectorWrapper(SyncVectorEnv(makers)), frames=30, batches=20) as running:
        batches, log = list(running), running.pop_episodes()
    lengths = {}
    for batch in batches:
        lengths.update(zip(values(batch, "collector", "traj_ids"), batch["observation"][..., 0].flatten(), strict=True))
    assert [each["length"] for each in log] == [each["info"]["count"] for each in log]
    assert [each["end"] for each in log] == ["terminated" if each["length"] % 2 else "truncated" for each in log]
    seen = [each for each in log if each["traj_id"] != -1]
    assert [each["length"] for each in seen] == [lengths[each["traj_id"]] for each in seen]
    assert len({each["traj_id"] for each in seen}) == len(seen) < len(log)


@pytest.mark.parametrize("end", ["reset_at_each_iter", "call_env", "lost"])
def test_the_running_episodes_of_uneven_rows_are_logged_once_when_they_are_broken_off(end):
    kind, cuts = "dist-sync" if end == "lost" else "in-process", end == "reset_at_each_iter"
    makers = [functools.partial(Count, length) for length in (1, 5, 50)]
    with collector(kind, [lambda: VectorWrapper(SyncVectorEnv(makers))], frames=12, reset_at_each_iter=cuts) as running:
        next(running)  # 7 calls of `step`: the second env has just been reset after 5 steps, and taken one more
        if end == "call_env":
            running.call_env("reset")
            next(running)
        elif end == "lost":
            os.kill(running.stats()["nodes"][0]["pid"], signal.SIGKILL)
            until(lambda: running.stats()["restarts"])
            next(running)
        parts = [each for each in running.pop_episodes() if each["end"] != "terminated"]
    name = "lost" if end == "lost" else "cut"
    assert [(each["end"], each["length"], each["info"]["count"]) for each in parts] == [(name, 1, 2), (name, 7, 8)]


def test_uneven_rows_may_share_a_batch_with_others():
    makers = [functools.partial(Count, length) for length in (1, 7)]
    factories = [lambda: VectorWrapper(SyncVectorEnv(makers)), dc.SerialEnv(2, makers)]
    with collector("dist-sync", factories, frames=8) as running:
        for _ in range(4):
            next(running)
        log = running.pop_episodes()
    counts = collections.Counter((each["worker_id"], each["length"], each["info"]["count"]) for each in log)
    assert counts == {(0, 1, 2): 16, (0, 7, 8): 4, (1, 1, 2): 16, (1, 7, 8): 2}


def test_a_reset_through_call_env_is_a_cut():
    with collector("in-process", Count, frames=2) as running:
        next(running)
        running.call_env("reset")
        next(running)
        assert [(each["end"], each["length"]) for each in running.pop_episodes()] == [("cut", 2)]
        assert running.stats()["episodes"] == 0


@pytest.mark.full
@pytest.mark.parametrize(("frames", "kept"), [(4000, 10_000), (11_000, 11_000)])
def test_the_log_keeps_the_newest(frames, kept):
    with collector("in-process", lambda: Count(1), frames=frames, batches=3) as running:
        list(running)
        assert [each["traj_id"] for each in running.pop_episodes()] == list(range(3 * frames - kept, 3 * frames))
        assert running.stats()["episodes_dropped"] == 3 * frames - kept and running.pop_episodes() == []
