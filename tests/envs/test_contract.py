"""One suite over every back end that can host the counting env."""

import functools
import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import distcollect as dc
from tests.fakes import Count, CountTD, ObjectCounter, Wordy, echo, objects, remember
from tests.helpers import collect, rows, sampled, values


def makers(lengths, cls=Count):
    return [functools.partial(cls, length) for length in lengths]


def legacy_vector(lengths, name, **options):
    import gym

    class Legacy(gym.Env):
        observation_space = gym.spaces.Box(0, np.inf, (1,), np.float32)
        action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)

        def __init__(self, length):
            inner = Count(length)
            self.reset, self.step = inner.reset, inner.step

    return getattr(gym.vector, name)(makers(lengths, Legacy), **options)


def vector(cls, mode, wrapper=lambda env: env):
    return lambda lengths: wrapper(cls(makers(lengths), autoreset_mode=mode))


BACK_ENDS = {
    "serial": lambda lengths: dc.SerialEnv(len(lengths), makers(lengths)),
    "parallel": lambda lengths: dc.ParallelEnv(len(lengths), makers(lengths)),
    "parallel-unbuffered": lambda lengths: dc.ParallelEnv(len(lengths), makers(lengths), use_buffers=False),
    "tensordict": CountTD,
    "serial-of-tensordict": lambda lengths: dc.SerialEnv(len(lengths), makers(lengths, CountTD)),
    "parallel-of-tensordict": lambda lengths: dc.ParallelEnv(len(lengths), CountTD, [{"lengths": n} for n in lengths]),
    "serial-of-vectors": lambda lengths: dc.SerialEnv(
        len(lengths), [lambda n=n: SyncVectorEnv(makers([n])) for n in lengths]
    ),
    **{f"sync-{mode.name}": vector(SyncVectorEnv, mode) for mode in AutoresetMode},
    # Once imported, TorchRL makes "spawn" the default, and each process would then import torch.
    **{f"async-{mode.name}": vector(functools.partial(AsyncVectorEnv, context="fork"), mode) for mode in AutoresetMode},
    "wrapped-SAME_STEP": vector(SyncVectorEnv, AutoresetMode.SAME_STEP, gymnasium.vector.VectorWrapper),
    "legacy-sync": lambda lengths: legacy_vector(lengths, "SyncVectorEnv"),
}
NO_PARTIAL_RESETS = {
    "legacy-async": lambda lengths: legacy_vector(lengths, "AsyncVectorEnv", context="fork"),
    "uneven": vector(SyncVectorEnv, AutoresetMode.NEXT_STEP, gymnasium.vector.VectorWrapper),
}
ALL = BACK_ENDS | NO_PARTIAL_RESETS
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def run(name, lengths, steps, policy=echo, kind="in-process", **options):
    make = ALL[name]
    return collect(kind, lambda: make(lengths), policy, frames=steps * len(lengths), **options)


def back_ends(names):
    """The quick tests leave out those that start processes, but for one."""
    slow = [name for name in names if ("async" in name or "parallel" in name) and name != "parallel"]
    return pytest.mark.parametrize("name", sampled(names, [name for name in names if name not in slow]))


@pytest.mark.parametrize(
    ("name", "kind"),
    sampled(
        list(itertools.product(ALL, ["in-process", "dist-sync"])),
        [*((name, "in-process") for name in ALL), *((name, "dist-sync") for name in ("parallel", "uneven"))],
    ),
)
def test_episode_ends_keep_the_final_observation(name, kind):
    for batch in run(name, [3, 3], 9, kind=kind, batches=2):
        for row in rows(batch):
            assert values(row, "observation") == values(row, "action") == [1, 2, 3] * 3
            assert values(row, "next", "observation") == [2, 3, 4] * 3
            assert values(row, "next", "terminated") == values(row, "next", "done") == [False, False, True] * 3
            assert values(row, "next", "reward") == [1] * 9


@back_ends([*BACK_ENDS, "legacy-async"])
def test_each_env_of_a_batch_resets_by_itself(name):
    [batch] = run(name, [2, 5], 10)
    ids, reward = batch["collector", "traj_ids"], batch["next", "reward"][..., 0]
    assert [reward[ids == id].sum() for id in ids.unique()] == [2] * 5 + [5] * 2
    assert values(batch, "next", "observation") == [2, 3] * 5 + [2, 3, 4, 5, 6] * 2


@back_ends(BACK_ENDS)
def test_a_step_limit_cuts_one_env_while_another_ends(name):
    short, long = rows(run(name, [2, 100], 7, max_frames_per_traj=4)[0])
    assert values(short, "next", "observation") == [2, 3, 2, 3, 2, 3, 2] and not short["next", "truncated"].any()
    assert values(long, "next", "observation") == [2, 3, 4, 5, 2, 3, 4]
    assert values(long, "observation") == [1, 2, 3, 4, 1, 2, 3]
    assert values(long, "next", "truncated") == [0, 0, 0, 1, 0, 0, 0]


@back_ends(ALL)
def test_reset_at_each_iter_restarts_every_env(name):
    for batch in run(name, [2, 3], 4, batches=3, reset_at_each_iter=True):
        assert values(batch, "observation") == [1, 2, 1, 2, 1, 2, 3, 1]
        assert values(batch, "next", "observation") == [2, 3, 2, 3, 2, 3, 4, 2]
        assert values(batch, "next", "truncated") == [0] * 7 + [1]


@pytest.mark.parametrize("name", NO_PARTIAL_RESETS)
def test_a_step_limit_is_refused_without_partial_resets(name):
    with pytest.raises(ValueError, match="max_frames_per_traj needs envs that can be reset one by one"):
        run(name, [3, 3], 4, max_frames_per_traj=2)


def test_uneven_rows_drop_their_surplus_and_mark_the_gap():
    first, second = run("uneven", [2, 100], 6, remember, batches=2)
    assert values(first, "observation") == [1, 2] * 3 + [1, 2, 3, 4, 5, 6]
    assert values(first[1], "next", "truncated") == [0] * 5 + [1]
    assert values(second, "observation") == [1, 2] * 3 + [9, 10, 11, 12, 13, 14]
    assert values(second, "next", "observation") == [2, 3] * 3 + [10, 11, 12, 13, 14, 15]
    assert values(second, "action") == [0, 1] * 3 + [0, 1, 2, 3, 4, 5]
    assert set(values(first, "collector", "traj_ids")).isdisjoint(values(second, "collector", "traj_ids"))


@back_ends([*BACK_ENDS, "legacy-async"])
def test_the_tensordict_face(name):
    env = ALL[name]([2, 5])
    env = env if isinstance(env, dc.EnvBase) else dc.GymWrapper(env)
    try:
        whole = env.rollout(6, remember, break_when_any_done=False)
        assert whole.shape == (*env.batch_size, 6) and whole.names[-1] == "time"
        assert values(whole, "observation") == [1, 2, 1, 2, 1, 2, 1, 2, 3, 4, 5, 1]
        assert values(whole, "next", "observation") == [2, 3, 2, 3, 2, 3, 2, 3, 4, 5, 6, 2]
        assert values(whole, "steps") == [0, 1, 0, 1, 0, 1, 0, 1, 2, 3, 4, 0]
        short = env.rollout(6)
        assert short.shape[-1] == 2
        step = short[..., 0]
        assert env.observation_spec.is_in(step) and env.action_spec.is_in(step["action"])
        assert env.reward_spec.is_in(step["next", "reward"]) and env.done_spec.is_in(step["next", "done"])
        with pytest.raises(ValueError, match=r"batch size \[1.*\], but the env's batch size is \[2"):
            env.step(step[:1])
    finally:
        env.close()
    dc.check_env(lambda: ALL[name]([2, 5]), steps=8)


WORDY = {
    "single": Wordy,
    "serial": dc.SerialEnv(2, Wordy),
    "parallel": dc.ParallelEnv(2, Wordy),
    "parallel-unbuffered": dc.ParallelEnv(2, Wordy, use_buffers=False),
    **{mode.name: functools.partial(SyncVectorEnv, [Wordy] * 2, autoreset_mode=mode) for mode in AutoresetMode},
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "in-process") for name in WORDY),
        *sampled(
            [("parallel", kind) for kind in ("multi-sync", "dist-sync", "dist-async")], [("parallel", "dist-async")]
        ),
    ],
)
def test_objects_arrive_intact(name, kind):
    [batch] = collect(kind, WORDY[name], frames=8)
    for row in rows(batch):
        for td in (row, row["next"]):
            counts = [int(count) for count in values(td, "observation")]
            for key in objects(1):
                assert td.get(key).tolist() == [objects(count)[key] for count in counts]
            assert [list(array) for array in td.get("ragged").tolist()] == [list(range(count)) for count in counts]
        assert values(row, "next", "observation")[:4] == [2, 3, 4, 2]
        assert row[0]["next", "record"] is not row[1]["record"]


@pytest.mark.full
@pytest.mark.parametrize("use_buffers", [True, False])
@pytest.mark.parametrize("cls", [dc.SerialEnv, dc.ParallelEnv])
def test_objects_as_state_and_as_actions(cls, use_buffers):
    env = cls(2, ObjectCounter, use_buffers=use_buffers)
    result = env.rollout(50)
    env.close()
    assert result.get("counter").tolist() == [list(range(50))] * 2
    assert result.get(("next", "heard")).tolist() == [["go"] * 50] * 2


@pytest.mark.parametrize("kind", sampled(["in-process", "multi-sync", "rpc-async"], ["in-process", "multi-sync"]))
def test_a_policy_may_write_objects(kind):
    def speak(td):
        return td.set_non_tensor("action", {"said": td["counter"]})

    for row in rows(collect(kind, ObjectCounter, speak, frames=3)[0]):
        assert row.get("action").tolist() == row.get(("next", "heard")).tolist() == [{"said": n} for n in range(3)]


@pytest.mark.parametrize("mode", [None, "parallel", *AutoresetMode])
def test_info_keys(mode):
    def make():
        if mode == "parallel":
            return dc.ParallelEnv(2, lambda: dc.GymWrapper(Count(), info_keys=["count", "note"]))
        env = SyncVectorEnv([Count] * 2, autoreset_mode=mode) if mode else Count()
        return dc.GymWrapper(env, info_keys=["count", "note"])

    for row in rows(collect("in-process", make, frames=8)[0]):
        assert values(row, "count")[:4] == [1, 2, 3, 1] and values(row, "next", "count")[:4] == [2, 3, 4, 2]
        assert row.get("note").tolist()[:4] == [None, "n2", "n3", None]
        assert row.get(("next", "note")).tolist()[:4] == ["n2", "n3", "n4", "n2"]
