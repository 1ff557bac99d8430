"""One suite over the collectors: each class's batch, and everything else once for each engine that can differ."""

import gc
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule, TensorDictSequential

import distcollect as dc
from tests.fakes import Const, Count, Sampler, Stamped, cartpole, echo, remember
from tests.helpers import (
    ENGINES_AND_ASYNC,
    KINDS,
    SYNC,
    assert_equal,
    collect,
    collector,
    rows,
    sampled,
    streams,
    until,
    values,
)
from tests.oracle import Ledger

# What the loop does cannot depend on the link that carries its fragments.
loop_option = pytest.mark.parametrize("kind", sampled(["in-process", "dist-sync", "dist-async"], ["in-process"]))


@pytest.mark.parametrize("kind", KINDS)
def test_keys_shapes_and_contents(kind):
    [batch] = collect(kind, Count, echo, frames=9)
    assert batch.shape == ((2, 9) if kind in SYNC else (9,)) and batch.names[-1] == "time"
    flags = dict.fromkeys(["done", "terminated", "truncated"], ((1,), torch.bool))
    step = {"observation": ((1,), torch.float32), **flags}
    assert {key: (value.shape[batch.ndim :], value.dtype) for key, value in batch.items(True, True)} == {
        **step,
        **{("next", key): form for key, form in step.items()},
        **dict.fromkeys(["action", ("next", "reward")], ((1,), torch.float32)),
        **{("collector", key): ((), torch.int64) for key in ("traj_ids", "worker_id", "policy_version")},
    }
    for row in rows(batch):
        assert values(row, "observation") == values(row, "action") == [1, 2, 3] * 3
        assert values(row, "next", "observation") == [2, 3, 4] * 3
        assert values(row, "next", "done") == [0, 0, 1] * 3 and not row["done"].any()


@loop_option
def test_max_frames_per_traj(kind):
    for row in streams(collect(kind, lambda: Count(100), frames=3, batches=6, max_frames_per_traj=4)):
        assert values(row, "next", "observation")[:6] == [2, 3, 4, 5, 2, 3]
        assert values(row, "observation")[:6] == values(row, "next", "step_count")[:6] == [1, 2, 3, 4, 1, 2]
        assert values(row, "step_count")[:6] == [0, 1, 2, 3, 0, 1]
        assert values(row, "next", "truncated")[:6] == [0, 0, 0, 1, 0, 0] and not row["next", "terminated"].any()


@loop_option
def test_reset_at_each_iter(kind):
    batches = collect(kind, Count, frames=8, batches=3, reset_at_each_iter=True)
    every_row = [row for batch in batches for row in rows(batch)]
    for row in every_row:
        assert values(row, "next", "observation") == [2, 3, 4, 2, 3, 4, 2, 3]
        assert values(row, "next", "done") == [0, 0, 1, 0, 0, 1, 0, 1]
        assert values(row, "next", "terminated") == [0, 0, 1, 0, 0, 1, 0, 0]
    assert len(torch.cat(every_row)["collector", "traj_ids"].unique()) == 3 * len(every_row)


@loop_option
def test_recurrent_state_crosses_batches_and_clears_at_reset(kind):
    policy = TensorDictSequential(remember, TensorDictModule(lambda first: first.float(), ["is_init"], ["saw"]))
    for row in streams(collect(kind, Count, policy, frames=4, batches=4)):
        assert values(row, "steps")[:8] == values(row, "action")[:8] == [0, 1, 2, 0, 1, 2, 0, 1]
        assert values(row, "next", "steps")[:8] == [1, 2, 3, 1, 2, 3, 1, 2]
        assert values(row, "is_init")[:8] == values(row, "saw")[:8] == [1, 0, 0, 1, 0, 0, 1, 0]


def test_split_trajs():
    [batch] = collect("dist-sync", [lambda: Count(3), lambda: Count(4)], frames=12, split_trajs=True)
    mask = batch["collector", "mask"]
    assert batch.shape == (7, 4) and mask.sum() == 24 and batch.names[-1] == "time"
    assert len(batch["collector", "traj_ids"][mask].unique()) == 7
    assert batch["observation"][..., 0].tolist() == [[1, 2, 3, 0]] * 4 + [[1, 2, 3, 4]] * 3


@loop_option
def test_warm_up_has_the_policys_keys(kind):
    policy = Sampler()
    batches = collect(kind, cartpole, policy, frames=40, batches=3, init_random_frames=1)
    [warm_up] = [batch for batch in batches if (batch["collector", "policy_version"] == -1).all()]
    assert kind == "dist-async" or warm_up is batches[0]
    assert not warm_up["log_prob"].any() and set(values(warm_up, "action")) == {0, 1}
    for batch in batches:
        assert set(batch.keys(True, True)) == set(warm_up.keys(True, True)) and batch["action"].shape == batch.shape
        pushed_right = batch["next", "observation"][..., 1] > batch["observation"][..., 1]
        assert torch.equal(pushed_right, batch["action"] == 1)
        expected = torch.distributions.Categorical(logits=batch["observation"] @ policy.weight).log_prob(
            batch["action"]
        )
        assert batch is warm_up or torch.allclose(batch["log_prob"], expected, atol=1e-5)


@pytest.mark.parametrize("kind", ENGINES_AND_ASYNC)
def test_ids_follow_episodes_and_no_step_repeats(kind):
    ledger = Ledger()
    with collector(kind, dc.SerialEnv(3, lambda: Stamped(delay=0)), frames=15, batches=12) as running:
        assert len(running) == 12
        for batch in running:
            ledger.add(batch)
        stats = running.stats()
    assert ledger.frames == running.total_frames == stats["frames"] == sum(node["frames"] for node in stats["nodes"])
    unfinished = sum(last is not None for last in ledger.last_of.values())
    assert unfinished <= 6, "an episode changed its id between batches"
    assert set(stats["episode_returns"]) == set(stats["episode_lengths"]) == {7}
    assert running.next() is None


class Picture(Count):
    observation_space = Count.observation_space.__class__(0, 255, (64, 64, 3), np.uint8)

    def observe(self):
        return np.full((64, 64, 3), self.count, np.uint8)


@pytest.mark.parametrize(
    "kind", sampled([*ENGINES_AND_ASYNC, "multi-async", "rpc-async"], ["in-process", "dist-async"])
)
def test_a_batch_belongs_to_the_user(kind):
    with collector(kind, lambda: Picture(250), frames=20) as running:
        batch = next(running)
        expected = batch.clone()
        for key in list(batch.keys(True, True)):
            batch[key].fill_(1)
            expected[key].fill_(1)
            assert_equal(batch, expected)
        view = next(running)["next", "pixels"][..., 3:5, 0, :, :].numpy()[::2]
        copy, addresses = view.copy(), set()
        for _ in range(30):
            gc.collect(0)
            addresses.add(next(running)["pixels"].data_ptr())
    assert_equal(batch, expected)
    assert np.array_equal(view, copy)
    assert len(addresses) < 15, "memory is not recycled"


def seeded_run(kind, seed, **options):
    policy = Sampler()
    batches = []
    with collector(kind, dc.SerialEnv(2, cartpole), policy, frames=60, batches=4, seed=seed, **options) as running:
        for batch in running:
            batches.append(batch)
            policy.weight.data += 0.5 * policy.weight.data
            running.update_policy_weights_()
    return torch.cat(batches, -1)


@pytest.mark.parametrize("lag", [0, pytest.param(1, marks=pytest.mark.full)])
def test_a_seed_gives_the_same_batches_in_every_sync_class(lag):
    first, *others = [seeded_run(kind, 7, max_policy_lag=lag) for kind in SYNC]
    for other in others:
        assert_equal(first, other)
    assert values(first[0, 0, ::30], "collector", "policy_version") == ([0, 0, 1, 2] if lag else [0, 1, 2, 3])
    if not lag:
        assert_equal(first[0], seeded_run("in-process", 7), ignore=[("collector", "traj_ids")])


@pytest.mark.full
def test_all_streams_differ_seeded_or_not():
    runs = torch.stack([seeded_run("dist-sync", seed) for seed in (0, 1, None, None)])
    assert len(runs["observation"][..., 0, :].reshape(16, 4).unique(dim=0)) == 16
    assert len(runs["action"].reshape(16, -1).unique(dim=0)) == 16


@pytest.mark.full
@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_set_seed_works_until_the_first_batch(kind):
    with collector(kind, cartpole, frames=20) as running:
        assert running.set_seed(4) == 4
        assert_equal(next(running), collect(kind, cartpole, frames=20, seed=4)[0])
        with pytest.raises(RuntimeError, match="before the first batch"):
            running.set_seed(5)


@pytest.mark.full
def test_factories_and_envs_that_use_global_generators_are_seeded():
    class Global(Count):
        def __init__(self):
            super().__init__()
            self.offset = np.random.rand()

        def observe(self):
            return np.float32([self.offset + random.random() + torch.rand(()).item()])

    first, second = (collect("multi-sync", dc.ParallelEnv(2, Global), frames=4, seed=1)[0] for _ in range(2))
    assert_equal(first, second)
    assert len(first["observation"].unique()) == 8


def test_collecting_in_process_leaves_the_callers_generators_alone():
    def draws(disturb):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        if disturb:
            collect("in-process", cartpole, Sampler(), frames=5, seed=3)
        return torch.rand(()), np.random.rand(), random.random()

    assert draws(True) == draws(False)


@pytest.mark.parametrize("kind", sampled(["in-process", "dist-async"], ["in-process"]))
@pytest.mark.parametrize(("exploration", "varies"), [({}, True), ({"exploration_type": "mean"}, False)])
def test_exploration_is_random_by_default(kind, exploration, varies):
    policy = TensorDictSequential(
        TensorDictModule(lambda o: (o * 0, o * 0 + 1), ["observation"], ["loc", "scale"]),
        ProbabilisticTensorDictModule(["loc", "scale"], ["action"], distribution_class=torch.distributions.Normal),
    )
    assert bool(collect(kind, Count, policy, frames=5, **exploration)[0]["action"].any()) == varies


@pytest.mark.parametrize("kind", sampled(ENGINES_AND_ASYNC, ["in-process", "dist-async"]))
def test_call_env_reaches_every_env(kind):
    with collector(kind, dc.SerialEnv(2, Count), frames=12, create_env_kwargs=None) as running:
        envs = 2 if kind == "in-process" else 4
        assert running.call_env("set_length", length=2) == [3] * envs
        assert values(rows(next(running))[0], "observation") == [1, 2] * 3
        with pytest.raises(dc.WorkerError, match="no attribute 'missing'"):
            running.call_env("missing")
        assert running.call_env("length") == [2] * envs


TOPOLOGIES = [
    (False, 2, "sync", (2, 3, 8)),
    (True, 2, None, (2, 2, 3, 4)),
    (True, 2, "async", (2, 3, 8)),
    (True, 1, None, (2, 3, 8)),
    (True, 1, dc.MultiSyncDataCollector, (2, 1, 3, 8)),
    (False, 1, "single", (3, 16)),
    (False, 2, dc.MultiaSyncDataCollector, (3, 16)),
]
CASES = [*((dc.DistributedDataCollector, *each) for each in TOPOLOGIES), (dc.RPCDataCollector, *TOPOLOGIES[2])]


@pytest.mark.parametrize(("cls", "sync", "workers", "node_class", "shape"), sampled(CASES, quick=CASES[:2]))
def test_topologies(cls, sync, workers, node_class, shape):
    ledger, seen = Ledger(), set()
    options = {"sync": sync, "num_workers_per_collector": workers, "collector_class": node_class, "launcher": "mp"}
    for batch in cls([dc.SerialEnv(3, Stamped)] * 2, frames_per_batch=48, total_frames=480, **options):
        assert batch.shape == shape
        ledger.add(batch)
        seen.update(values(batch, "collector", "worker_id"))
    assert seen == set(range(2 * workers)) and len({name for name, _ in ledger.stamps}) == 6 * workers


def test_postproc_env_kwargs_and_unusual_outputs():
    def policy(td):
        return echo(td).set("half", td["observation"].bfloat16()).set(("deep", "er"), td["observation"].add_(1))

    kwargs = [{"length": 2}, {"length": 4}]
    [batch] = collect(
        "dist-sync", Count, policy, frames=4, create_env_kwargs=kwargs, postproc=lambda td: td.reshape(-1)
    )
    assert values(batch, "observation") == values(batch, "half") == [1, 2, 1, 2, 1, 2, 3, 4]
    assert batch["half"].dtype == torch.bfloat16 and values(batch, "deep", "er") == [2, 3, 2, 3, 2, 3, 4, 5]


def test_async_does_not_wait_for_a_slow_node_nor_forget_it():
    gate = Path("gate").absolute()

    class Gated(Count):
        def step(self, action):
            until(gate.exists)
            return super().step(action)

    with collector("dist-async", [Count, Gated], Const(), frames=1) as running:
        assert [values(next(running), "collector", "worker_id") for _ in range(12)] == [[0]] * 12
        gate.touch()
        assert any(values(next(running), "collector", "worker_id") == [1] for _ in range(100_000))


@pytest.mark.full
def test_current_class_names_collect_as_their_old_names_do():
    def shape(cls, factories, **options):
        with cls(factories, frames_per_batch=4, **options) as running:
            return tuple(next(running).shape)

    assert shape(dc.Collector, Count) == shape(dc.MultiAsyncCollector, [Count]) == (4,)
    assert shape(dc.MultiSyncCollector, [Count]) == shape(dc.DistributedSyncCollector, [Count], launcher="mp") == (1, 4)
    assert shape(dc.DistributedCollector, [Count], launcher="mp") == (4,)
    assert shape(dc.RPCCollector, [Count], launcher="mp") == (4,)


@pytest.mark.full
def test_habits_of_old_scripts():
    with dc.set_gym_backend("gym"):
        env = dc.ParallelEnv(2, dc.EnvCreator(lambda: dc.GymEnv("ALE/Pong-v5")))
    assert env.action_spec.shape == (2, 6)
    policies = dc.RandomPolicy(env.action_spec), dc.RandomPolicy(dc.BoundedTensorSpec(-1, 1, shape=(1,)))
    for policy in policies:
        kwargs = [{"devices": "cpu", "storing_devices": "cpu"}] * 3
        with collector("always-sync", env, policy, frames=6, collector_kwargs=kwargs, tcp_port="0") as running:
            batch = next(running)
        assert batch["pixels"].shape == (2, 2, 3, 210, 160, 3) and batch["action"].shape == (2, 2, 3, 6)
    assert "so it draws from the env's" in (running.run_dir / "node-0.log").read_text()
