"""`action_chunk`, under both kinds of inference, against a plain loop with a queue of actions."""

import copy

import gymnasium
import pytest
import torch

import distcollect as dc
from tests.agents import SIZES, TeamsTD
from tests.fakes import Count, CountTD
from tests.helpers import collect, collector, episode_collector, rows, streams, values
from tests.oracle import SeedSpy
from tests.served_fakes import SERVED, Drift, Pilot, assert_plain_episodes, assert_same_steps, plain_steps, tasks

CHUNK_STEP = ("collector", "chunk_step")
both = pytest.mark.parametrize(("kind", "options"), [("in-process", {}), ("multi-sync", SERVED)], ids=["own", "served"])
ENVS = {
    "single": Drift,
    "serial": lambda: dc.SerialEnv(3, Drift),
    "vector": lambda: gymnasium.vector.SyncVectorEnv([Drift] * 3, autoreset_mode="SameStep"),
    "dummy steps": lambda: gymnasium.vector.SyncVectorEnv([Drift] * 3),
}


@both
@pytest.mark.parametrize("env", ENVS)
def test_whole_episodes_equal_a_plain_loops(kind, options, env):
    policy, given = Pilot(horizon=4), tasks(14)
    with episode_collector(kind, ENVS[env], policy, episodes=7, tasks=given, action_chunk=3, **options) as running:
        batches = list(running)
    assert len(batches) == 2
    for batch in batches:
        assert_plain_episodes(batch, given, policy, chunk=3)


@both
def test_a_chunk_crosses_a_fragments_end_and_is_dropped_by_an_episodes_end_or_a_push(kind, options):
    policy, pushed_at = Pilot(horizon=5), {}
    mine = copy.deepcopy(policy)

    def push(step):
        if step in pushed_at:
            mine.load_state_dict(pushed_at[step])
        return step in pushed_at

    with collector(
        kind, lambda: SeedSpy(Drift((7, 11))), policy, frames=3, action_chunk=4, seed=1, **options
    ) as running:
        batches = []
        for number in range(1, 13):
            batches.append(next(running))
            if number in (2, 5):
                policy.head.bias.data += 1
                pushed_at[3 * number] = copy.deepcopy(policy.state_dict())
                running.update_policy_weights_()
        seeds = running.call_env("seed_used")
    for stream, seed in zip(streams(batches), seeds, strict=True):
        assert values(stream, *CHUNK_STEP)[:7] == [0, 1, 2, 3, 0, 1, 0] and stream[CHUNK_STEP].shape == (36,)
        mine.load_state_dict(Pilot(horizon=5).state_dict())
        assert_same_steps(stream, plain_steps(Drift((7, 11)), mine, seed=seed, chunk=4, before_step=push))


class Ramp(torch.nn.Module):
    """A plain module: the observation, and then tenths more. Its second output is its number of rows."""

    def forward(self, observation):
        rows = observation[..., 0]
        return observation[..., None, :] + torch.arange(3)[:, None] / 10, torch.full_like(rows, rows.numel())


@both
def test_the_policy_is_called_only_on_the_rows_that_need_a_chunk(kind, options):
    [batch] = collect(kind, [lambda: CountTD([2, 9])], Ramp(), frames=12, action_chunk=3, **options)
    short, long = rows(batch)
    assert values(short, "action") == pytest.approx([1, 1.1] * 3)
    assert values(long, "action") == pytest.approx([1, 1.1, 1.2, 4, 4.1, 4.2])
    assert values(short, "output_1") == [2, 2, 1, 1, 1, 1] and values(long, "output_1") == [2, 2, 2, 1, 1, 1]


@both
def test_the_random_warm_up_and_a_limit_leave_no_chunk_running(kind, options):
    options = options | {"action_chunk": 3, "init_random_frames": 2, "max_frames_per_traj": 4}
    [stream] = streams(collect(kind, [lambda: Count(9)], Ramp(), frames=2, batches=4, **options))
    assert values(stream, *CHUNK_STEP) == [0, 0, 0, 1, 0, 1, 2, 0]
    assert values(stream, "action")[2:] == pytest.approx([3, 3.1, 1, 1.1, 1.2, 4])


@both
def test_agents_have_their_horizon_after_their_own_dimension(kind, options):
    def policy(td):
        for group, size in SIZES.items():
            count = td[group, "observation"].long()
            td[group, "action"] = (count + torch.arange(size)[:, None] + torch.arange(2)) % 4

    [batch] = collect(kind, [TeamsTD], policy, frames=5, action_chunk=2, **options)
    assert batch["red", "action"].reshape(5, 3).tolist() == [[(t + i) % 4 for i in range(3)] for t in range(5)]
    assert batch["blue"].batch_size[-1] == 2 and values(batch, *CHUNK_STEP) == [0, 1, 0, 1, 0]


@both
def test_a_first_state_of_the_policys_own_and_state_of_the_envs(kind, options):
    def policy(td):
        td["memory"] = td.get("memory", torch.full((*td.shape, 1), 5.0))
        td["next", "memory"], td["action"] = td["memory"] + 1, torch.zeros(*td.shape, 2, 1)
        td["state", "count"] = td["state", "count"] + 10

    [batch] = collect(kind, [lambda: CountTD(99)], policy, frames=4, action_chunk=2, **options)
    assert values(batch, "memory") == [5, 6, 6, 7] and values(batch, "next", "observation") == [12, 13, 24, 25]


@both
@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Ramp(), r"action_chunk=4, but the policy's 'action' has a horizon of 3: its shape for one env is \[3, 1\]"),
        (lambda td: td.set("action", torch.zeros(td.shape)), "action_chunk=4, but .* has no horizon"),
        (
            lambda td: td.set("action", torch.zeros(*td.shape, 4, 2)),
            r"'action' must have shape \[1\], but has shape \[2\].*got 'action' with shape \[4, 2\]",
        ),
    ],
)
def test_an_output_that_is_no_such_chunk_is_refused(kind, options, policy, message):
    with pytest.raises(dc.WorkerError, match=message):
        collect(kind, Count, policy, frames=2, action_chunk=4, **options)


@pytest.mark.parametrize(
    ("later", "message"), [({"value": torch.zeros(1)}, r"shape \[2\] .* later with shape \[1\]"), ({}, "same keys")]
)
def test_other_outputs_must_keep_their_form(later, message):
    def policy(td):
        td.update({"action": torch.zeros(2, 1), **({"value": torch.zeros(2)} if td["is_init"] else later)})
        return td.select("action", "value", strict=False) if later or td["is_init"] else td.select("action")

    with pytest.raises(dc.WorkerError, match=message):
        collect("in-process", Count, policy, frames=3, action_chunk=2)


def test_a_chunk_without_the_argument_names_it():
    with pytest.raises(dc.WorkerError, match=r"has shape \[3, 1\] .* pass action_chunk"):
        collect("in-process", Count, Ramp(), frames=2)


def test_arguments_that_cannot_work_are_refused_at_once():
    for policy, options, message in [
        (None, {"action_chunk": 2}, "action_chunk needs a policy"),
        (Ramp(), {"action_chunk": 0}, "action_chunk must be"),
        (Ramp(), {"max_inference_rows": 2}, "pass inference='node'"),
        (Ramp(), {"inference": "server"}, "inference must be .*'node'"),
    ]:
        with pytest.raises(ValueError, match=message):
            collector("multi-sync", Count, policy, frames=2, **options)
