"""Each optional library, collected through nodes and compared with that library stepped directly."""

import gymnasium
import numpy as np
import pytest
import torch

import distcollect as dc
from distcollect.util.seeding import spawn_seeds
from tests.helpers import assert_equal, collect, collector, rows, streams, values
from tests.oracle import SeedSpy, assert_replays

pytestmark = pytest.mark.full


def collect_with_seeds(cls, *args, frames, nodes=1, policy=None, **kwargs):
    """Two batches joined in time, and the seed that each node's env was given.

    Each node spends seconds on importing its library, so only a test that compares nodes asks for two.
    """

    class Spy(cls):
        seed_used = None

        def set_seed(self, seed):
            self.seed_used = super().set_seed(seed)

    with collector("dist-sync", [lambda: Spy(*args, **kwargs)] * nodes, policy, frames=frames, seed=3) as running:
        return torch.cat([next(running), next(running)], -1), running.call_env("seed_used")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CartPole-v1", {}),
        ("ALE/Pong-v5", {"max_episode_steps": 15}),
        ("Pong-v5", {"max_episode_steps": 15}),
        ("HalfCheetah-v4", {"max_episode_steps": 9}),
    ],
)
def test_envpool(name, options):
    import envpool

    batch, seeds = collect_with_seeds(dc.MultiThreadedEnv, 3, name, options, frames=90, nodes=1 if options else 2)
    for node, seed in zip(batch, seeds, strict=True):
        for row, own in zip(node, spawn_seeds(seed, 3), strict=True):
            pool = envpool.make(name.removeprefix("ALE/"), "gymnasium", num_envs=1, seed=own, **options)
            observation, _ = pool.reset()
            for step in row.unbind(0):
                assert np.array_equal(step["observation"], observation[0])
                observation, reward, terminated, truncated, _ = pool.step(step["action"][None].numpy())
                assert np.array_equal(step["next", "observation"], observation[0])
                assert [step["next", key].item() for key in ("reward", "terminated", "truncated")] == [
                    np.float32(reward[0]),
                    terminated[0],
                    truncated[0],
                ]
                if terminated or truncated:
                    observation = pool.step(step["action"][None].numpy())[0]  # its own dummy step
    assert batch["next", "done"].sum() >= 6


def test_envpool_threads_fit_the_job_and_unseeded_pools_differ(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    first, second = (dc.MultiThreadedEnv(8, "CartPole-v1") for _ in range(2))
    assert first.call("config")[0]["num_threads"] == 1
    assert len(torch.cat([first.reset(), second.reset()])["observation"].unique(dim=0)) == 16


def test_mujoco():
    def make():
        return SeedSpy(gymnasium.make("HalfCheetah-v5", max_episode_steps=11))

    with collector("dist-sync", make, frames=25) as running:
        batches, seeds = [next(running), next(running)], running.call_env("seed_used")
    assert [assert_replays(stream, make(), seed) for stream, seed in zip(streams(batches), seeds, strict=True)] == [
        4,
        4,
    ]


def test_dm_control():
    from dm_control import suite

    batch, seeds = collect_with_seeds(
        dc.DMControlEnv, "cartpole", "swingup", task_kwargs={"time_limit": 0.1}, frames=13, nodes=2
    )
    for row, seed in zip(batch, seeds, strict=True):
        env = suite.load("cartpole", "swingup", task_kwargs={"time_limit": 0.1, "random": seed})
        now = env.reset()
        for step in row.unbind(0):
            assert all(np.array_equal(step[key], value) for key, value in now.observation.items())
            now = env.step(step["action"].numpy())
            assert all(np.array_equal(step["next", key], value) for key, value in now.observation.items())
            assert step["next", "reward"] == np.float32(now.reward) and step["next", "truncated"] == now.last()
            now = env.reset() if now.last() else now
    assert batch["next", "truncated"].sum() == 4 and not batch["next", "terminated"].any()


def replay_jax(node, seed, start, advance):
    """Step each env alone, from the keys that the batch draws at each reset. Yields each step with its two results."""
    import jax

    key, states, ended = jax.random.PRNGKey(seed), {}, [True] * len(node)
    for steps in node.unbind(1):
        if any(ended):
            key, use = jax.random.split(key)
            states |= {i: start(own) for i, own in enumerate(jax.random.split(use, len(node))) if ended[i]}
        for i, step in enumerate(steps.unbind(0)):
            before, states[i] = states[i], advance(states[i], step["action"].numpy())
            yield step, before, states[i]
        ended = values(steps, "next", "done")


def test_brax():
    import jax
    from brax import envs

    options = {"backend": "spring", "episode_length": 3}
    batch, seeds = collect_with_seeds(dc.BraxEnv, "inverted_pendulum", batch_size=(3,), frames=18, **options)
    env = envs.create("inverted_pendulum", auto_reset=False, **options)
    start, advance = jax.jit(env.reset), jax.jit(env.step)
    for node, seed in zip(batch, seeds, strict=True):
        for step, before, after in replay_jax(node, seed, start, advance):
            assert np.allclose(step["observation"], before.obs, atol=1e-3)
            assert np.allclose(step["next", "observation"], after.obs, atol=1e-3)
            assert [step["next", key].item() for key in ("reward", "done", "truncated")] == [
                after.reward,
                after.done,
                after.info["truncation"],
            ]
    starts = [
        torch.cat([row["observation"][:1], row["observation"][1:][row["next", "done"][:-1, 0]]]) for row in rows(batch)
    ]
    assert all(len(some) >= 4 for some in starts) and len(torch.cat(starts).unique(dim=0)) == sum(map(len, starts))


def any_of_four_moves(td):
    """Unlike random actions, it ignores the mask, and so soon ends a game of Snake."""
    return td.set("action", torch.rand(*td.batch_size, 4))


def test_jumanji():
    import jax
    import jumanji

    batch, seeds = collect_with_seeds(dc.JumanjiEnv, "Snake-v1", batch_size=(3,), policy=any_of_four_moves, frames=120)
    env = jumanji.make("Snake-v1")
    start, step_once = jax.jit(env.reset), jax.jit(env.step)
    for node, seed in zip(batch, seeds, strict=True):
        for step, (_, before), (_, after) in replay_jax(
            node, seed, start, lambda old, a: step_once(old[0], a.argmax())
        ):
            assert all(np.array_equal(step[key], value) for key, value in before.observation._asdict().items())
            assert all(np.array_equal(step["next", key], value) for key, value in after.observation._asdict().items())
            assert step["next", "reward"].item() == after.reward and step["next", "done"].item() == after.last()
    assert batch["next", "done"].sum() >= 6


@pytest.mark.parametrize("batch_size", [(), (2, 2)])
def test_jax_envs_compile_once(batch_size):
    env = dc.BraxEnv("fast", batch_size=batch_size, episode_length=3)
    result = env.rollout(7, break_when_any_done=False)
    assert result.shape == (*batch_size, 7) and values(rows(result)[0], "next", "truncated") == [0, 0, 1, 0, 0, 1, 0]
    assert env._step_all._cache_size() == env._reset_all._cache_size() == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: dc.MultiThreadedEnv(2, "CartPole-v1"),
        lambda: dc.BraxEnv("fast", batch_size=(2,)),
        lambda: dc.JumanjiEnv("Game2048-v1", batch_size=(2,)),
        lambda: dc.DMControlEnv("cartpole", "balance"),
    ],
    ids=["envpool", "brax", "jumanji", "dm_control"],
)
def test_the_common_contract(make):
    dc.check_env(make, steps=5)
    first, second = (collect("in-process", make, frames=14, seed=0, max_frames_per_traj=3)[0] for _ in range(2))
    assert_equal(first, second)
    for row in rows(first):
        assert values(row, "step_count")[:7] == [0, 1, 2, 0, 1, 2, 0]
        for key in set(row["next"].keys()) - {"reward", "done", "terminated", "truncated"}:
            assert torch.equal(row["next", key][:2], row[key][1:3])


def test_minigrid_missions():
    def make():
        return SeedSpy(gymnasium.make("minigrid:MiniGrid-Fetch-5x5-N2-v0", max_steps=5))

    with collector("dist-sync", make, frames=30, seed=0) as running:
        batch, seeds = next(running), running.call_env("seed_used")
    for row, seed in zip(batch, seeds, strict=True):
        env = make()
        observation, _ = env.reset(seed=seed)
        for step in row.unbind(0):
            assert step["mission"] == step["next", "mission"] == observation["mission"]
            observation = env.step(int(step["action"].argmax()))[0]
            assert np.array_equal(step["next", "image"], observation["image"])
            observation = env.reset()[0] if step["next", "done"] else observation
        assert len(set(row.get("mission").tolist())) > 1


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_pool_from_envpool_make_is_seeded_by_the_collector(wrapped):
    def make():
        import envpool

        pool = envpool.make("Pendulum-v1", "gymnasium", num_envs=2, max_episode_steps=5)
        return gymnasium.wrappers.vector.TransformReward(pool, lambda reward: -reward) if wrapped else pool

    [first] = collect("dist-sync", [make] * (1 if wrapped else 2), frames=20, seed=1)
    again, other = (collect("in-process", make, frames=20, seed=seed)[0] for seed in (1, 2))
    assert_equal(first[0], again, ignore=[("collector", "traj_ids")])
    starts = torch.cat([first.flatten(0, 1), other])["observation"][:, 0]
    assert len(starts.unique(dim=0)) == len(starts)
    assert values(first, "next", "truncated") == [0, 0, 0, 0, 1] * 4 * len(first)
    assert ((first["next", "reward"] > 0) == wrapped).all()


def test_envpools_info_is_recorded_under_new_names():
    keys = {"raw_reward": "reward", "steps": "elapsed_step", "player": ("players", "env_id")}
    options = {"reward_clip": True, "max_episode_steps": 150}
    batch, _ = collect_with_seeds(dc.MultiThreadedEnv, 2, "SpaceInvaders-v5", options, info_keys=keys, frames=200)
    raw = batch["next", "raw_reward"]
    assert raw.max() >= 5 and torch.equal(raw.sign(), batch["next", "reward"][..., 0])
    for index, row in enumerate(rows(batch)):
        assert values(row, "steps") == [*range(150), *range(50)] and set(values(row, "player")) == {index % 2}
        assert torch.equal(row["next", "steps"], row["steps"] + 1)


def test_a_jumanji_time_limit_is_a_truncation_unless_the_episode_also_ends():
    env = dc.JumanjiEnv("Snake-v1", batch_size=(64,), time_limit=2, categorical_action_encoding=True)
    env.set_seed(0)
    torch.manual_seed(0)
    batch = env.rollout(6, any_of_four_moves, break_when_any_done=False)
    is_illegal = ~batch["action_mask"].gather(-1, batch["action"].argmax(-1, keepdim=True))
    is_last = batch["next", "step_count"][..., None] == 2
    assert (is_illegal & is_last).any() and (~is_illegal & is_last).any()
    assert torch.equal(batch["next", "terminated"], is_illegal)
    assert torch.equal(batch["next", "truncated"], is_last & ~is_illegal)


@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_envpools_episodic_lives_go_on_as_in_a_plain_loop(kind):
    def make():
        return dc.MultiThreadedEnv(2, "Breakout-v5", episodic_life=True, info_keys="lives")

    [batch] = collect(kind, [make], lambda td: td.set("action", torch.ones(2, dtype=torch.int64)), frames=400, seed=0)
    for row in rows(batch):
        assert row["lives"][1:][row["next", "done"][:-1, 0]].flatten().tolist()[:5] == [4, 3, 2, 1, 5]


@pytest.mark.parametrize("raw", [False, True])
def test_a_pool_that_steps_only_some_of_its_envs_is_refused(raw):
    def make():
        import envpool

        if raw:
            return envpool.make("CartPole-v1", "gymnasium", num_envs=4, batch_size=2)
        return dc.MultiThreadedEnv(4, "CartPole-v1", batch_size=2)

    with pytest.raises(dc.WorkerError, match="batch_size=2.* of its 4 envs"):
        collect("in-process", make, frames=8)
