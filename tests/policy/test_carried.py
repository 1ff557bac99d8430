"""What a policy wrote at the root, and `is_init`, as its inputs."""

import copy

import gymnasium
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential

import distcollect as dc
from distcollect.policy.tensordict_actor import TensorDictActor
from tests.fakes import Count, CountTD, echo
from tests.helpers import assert_equal, collect, collector, rows, sampled, streams, values

PAIR = [lambda: Count(3), lambda: Count(2)]
ENVS = {
    "single": lambda: dc.GymWrapper(Count()),
    "tensordict": lambda: CountTD([3, 2]),
    "serial": lambda: dc.SerialEnv(2, PAIR),
    "uneven": lambda: dc.GymWrapper(gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv(PAIR))),
}


def counts(td, key="count"):
    count = td.get(key, torch.zeros_like(td["observation"])) + 1
    return td.set(key, count).set("action", count)


def counts_in_place(td):
    if "count" not in td.keys():  # noqa: SIM118
        td["count"] = torch.zeros_like(td["observation"])
    td["count"] += 1
    return td.set("action", td["count"])


def reads_only_later(td):
    count = torch.ones_like(td["observation"])
    if not td["is_init"].all():
        count = count + td["count"]
    return td.set("count", count).set("action", count)


def counts_in_a_list(td):
    lists = td.get("list").tolist() if "list" in td else None
    if not td.batch_size:
        lists = [*(lists or []), 0]
        return td.set_non_tensor("list", lists).set("action", torch.tensor([float(len(lists))]))
    return counts(td)


def _next_count(observation, count):
    count = torch.ones_like(observation) if count is None else count + 1
    return count, count


COUNTERS = {
    "by name": counts,
    "in place": counts_in_place,
    "later": reads_only_later,
    "object": counts_in_a_list,
    "nested": lambda td: counts(td, ("memory", "count")),
    "from a clone": lambda td: counts(td.clone()),
    "from a copy": lambda td: counts(td.copy()),
    "from a deep copy": lambda td: counts(copy.deepcopy(td)),
    "from a selection": lambda td: counts(td.select("observation", "count", strict=False)),
    "from the rest": lambda td: counts(td.exclude("done")),
    "from a view": lambda td: counts(td.unsqueeze(0)).squeeze(0),
    "from a dict": lambda td: counts(TensorDict(td.to_dict(), td.batch_size)),
    "declared": TensorDictModule(_next_count, ["observation", "count"], ["action", "count"]),
    "in a sequence": TensorDictSequential(TensorDictModule(torch.abs, ["observation"], ["size"]), counts),
}


@pytest.mark.parametrize("name", COUNTERS)
@pytest.mark.parametrize("env", ENVS)
def test_a_root_entry_is_an_input_on_the_next_step(env, name):
    rollout = ENVS[env]().rollout(6, COUNTERS[name], False)
    [batch] = collect("in-process", ENVS[env], COUNTERS[name], frames=rollout.numel())
    for td in (rollout, batch):
        assert values(td, "action") == values(td, "observation")  # 1, 2, 3, and 1 in a new episode
    assert_equal(rollout, batch, ignore=["collector", "list"])


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("kind", sampled(["in-process", "dist-sync", "multi-async"], quick=["in-process"]))
def test_it_goes_on_from_one_batch_to_the_next(kind, frames):
    for stream in streams(collect(kind, Count, counts, frames=frames, batches=5)):
        assert values(stream, "count") == values(stream, "observation")


def test_it_is_absent_at_first_and_zeros_after_a_reset_or_a_warm_up():
    def policy(td):
        seen.append(td["mark"].item() if "mark" in td else None)
        return echo(td).set("mark", td["observation"] * 10)

    for options, expected in [
        ({}, [None, 10, 20, 0]),
        ({"max_frames_per_traj": 2}, [None, 10, 0, 10]),
        ({"reset_at_each_iter": True}, [None, 10, 0, 10]),
        ({"init_random_frames": 2}, [None, 0, 0]),
    ]:
        seen = []
        collect("in-process", Count, policy, frames=2, batches=2, **options)
        assert seen == expected


def test_an_entry_in_a_group_of_the_envs_is_carried():
    [batch] = collect("in-process", CountTD, lambda td: counts(td, ("state", "mine")), frames=5)
    assert values(batch, "state", "mine") == [1, 2, 3, 1, 2]


def test_actions_are_not_carried():
    [batch] = collect("in-process", Count, lambda td: counts(td.clone(), "action"), frames=3)
    assert values(batch, "action") == [1, 1, 1]


def test_an_entry_that_is_read_may_be_left_as_it_is_but_one_that_is_forgotten_is_refused():
    def draws_once(td):
        if td["is_init"]:
            td["noise"] = torch.rand(1)
        return td.set("action", td["noise"])

    [batch] = collect("in-process", Count, draws_once, frames=6)
    first, second = values(batch, "noise")[::3]
    assert first != second and values(batch, "action") == values(batch, "noise") == [first] * 3 + [second] * 3

    def forgets(td):
        return echo(td.set("log_prob", torch.ones(1)) if td["observation"] == 1 else td)

    with pytest.raises(dc.WorkerError, match="wrote 'log_prob' on some only"):
        collect("in-process", Count, forgets, frames=2)


def test_nothing_is_made_for_a_policy_that_does_not_read_it(monkeypatch):
    monkeypatch.setattr(TensorDictActor, "_entries", None)
    [batch] = collect("in-process", Count, lambda td: echo(td).set("value", td["observation"]), frames=4)
    assert values(batch, "value") == [1, 2, 3, 1] and "is_init" not in batch


@pytest.mark.parametrize("kind", ["in-process", "dist-sync"])
def test_a_policy_that_reads_is_init_gets_it_without_declaring_so(kind):
    with collector(kind, ENVS["serial"], lambda td: td.set("action", td["is_init"].float()), frames=8) as running:
        batch = torch.cat([next(running), next(running)], -1)
    for row in rows(batch):
        assert values(row, "action") == values(row, "is_init") == values(row.apply(lambda x: x == 1), "observation")
        assert values(row, "next", "is_init") == [False] * 8


@pytest.mark.parametrize("copied", [TensorDict.clone, lambda td: td.exclude("done")])
def test_a_copy_has_is_init_too_but_the_batch_gets_no_new_key(copied):
    [batch] = collect("in-process", Count, lambda td: td.set("action", copied(td)["is_init"].float()), frames=4)
    assert values(batch, "action") == [1, 0, 0, 1] and "is_init" not in batch


def test_a_policy_may_write_an_is_init_of_its_own():
    [batch] = collect("in-process", Count, lambda td: echo(td).set("is_init", td["observation"] == 2), frames=4)
    assert values(batch, "is_init") == [0, 1, 0, 0]


def test_a_policy_that_takes_every_entry_for_an_observation_is_not_given_more():
    def policy(td):
        [observation] = td.exclude("done", "terminated", "truncated").values()
        return td.set("action", observation).set("value", -observation)

    with pytest.warns(UserWarning, match=r"with \['(is_init|value)'\] among its inputs, so it will not get them"):
        [batch] = collect("in-process", Count, policy, frames=4)
    assert values(batch, "action") == [1, 2, 3, 1] and values(batch, "value") == [-1, -2, -3, -1]
