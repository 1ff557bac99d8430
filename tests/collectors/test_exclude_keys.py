import pytest
import torch

import distcollect as dc
from tests.agents import TeamsTD
from tests.fakes import Count, CountTD, Wordy, remember
from tests.helpers import assert_equal, collect, collector, episode_collector, sampled


def counting():
    return dc.SerialEnv(
        2, [lambda length=length: dc.GymWrapper(Count(length), info_keys=["count"]) for length in (3, 4)]
    )


KEYS = {
    "the next observation": [("next", "observation")],
    "the observation": ["observation"],
    "both": ["observation", ("next", "observation")],
    "next state": [("next", "steps")],
    "state and action": ["steps", "action"],
    "reward": [("next", "reward")],
    "one copy of an info entry": ["count"],
    "both copies of it": ["count", ("next", "count")],
    "step count": ["step_count"],
}


def run(make, **options):
    with make(**options) as running:
        return [next(running) for _ in range(3)], running.pop_episodes()


@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
@pytest.mark.parametrize(
    "options",
    [{"frames_per_batch": 10}, {"frames_per_batch": 10, "split_trajs": True}, {"trajs_per_batch": 3}],
    ids=["frames", "split", "episodes"],
)
def test_all_else_stays_as_it_is(keys, options):
    def make(**more):
        return dc.SyncDataCollector(counting, remember, seed=0, max_frames_per_traj=9, **options, **more)

    (whole, whole_log), (reduced, reduced_log) = run(make), run(make, exclude_keys=keys)
    for expected, batch in zip(whole, reduced, strict=True):
        assert all(key in expected.keys(True) for key in keys)
        assert_equal(batch, expected.exclude(*keys))
    assert reduced_log == whole_log and whole_log[0]["return"] == 3


@pytest.mark.parametrize("kind", sampled(["dist-sync", "multi-sync"], quick=["dist-sync"]))
def test_what_is_excluded_is_not_sent_and_recurrent_state_is_sent_once(kind):
    def wide_memory(td):
        memory = td.get("memory", torch.zeros(1000))
        return td.set("action", memory[:1]).set(("next", "memory"), memory + 1)

    def bytes_a_step(**options):
        with collector(kind, [lambda: Count(50)], wide_memory, frames=100, batches=2, **options) as running:
            batch = next(running)
            assert batch["action"].flatten().tolist() == [*range(50)] * 2
            before = running.stats()["bytes_received"]
            batch = next(running)
            return batch, (running.stats()["bytes_received"] - before) / 100

    batch, size = bytes_a_step()
    assert 4000 < size < 4300 and torch.equal(batch["next", "memory"], batch["memory"] + 1)
    batch, size = bytes_a_step(exclude_keys=["memory", ("next", "memory")])
    assert size < 100 and "memory" not in batch


def test_objects_and_the_entries_of_tasks():
    keys = ["record", ("next", "text"), "goal"]
    with episode_collector("in-process", Wordy, episodes=1, tasks=[{"goal": 1.0}], exclude_keys=keys) as running:
        [episode] = next(running).unbind(0)
    assert not any(key in episode.keys(True) for key in keys)
    assert episode["text"] == ["step 1", "step 2", "step 3"]
    assert [each["count"] for each in episode["next", "record"]] == [2, 3, 4]


@pytest.mark.filterwarnings("ignore:the env gives no reward at the root")
def test_a_group_goes_as_a_whole_but_for_its_flags():
    [whole], [batch] = (
        collect("in-process", TeamsTD, frames=6, seed=0, exclude_keys=keys) for keys in ([], [("next", "red")])
    )
    assert_equal(
        batch, whole.exclude(*(("next", "red", name) for name in ("observation", "mask", "action_mask", "reward")))
    )
    assert batch["next", "red"].batch_size == batch["red"].batch_size == (6, 3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([("next", "obsrvation")], r"has \('next', 'obsrvation'\).*did you mean \('next', 'observation'\)"),
        ([("next", "action")], "did you mean 'action'"),
        (["pixels"], "has 'pixels', which the first batch lacks$"),
        (("state", "count"), r"has 'count'.*did you mean \[\('state', 'count'\)\]"),
    ],
)
def test_a_misspelt_key_draws_a_warning(keys, message):
    with pytest.warns(UserWarning, match=message):
        collect("in-process", CountTD, frames=2, exclude_keys=keys)


def test_a_key_may_hold_a_nested_key_as_it_may_in_a_tensordict():
    [whole], [batch] = (
        collect("in-process", CountTD, frames=2, seed=0, exclude_keys=keys)
        for keys in ([], [("next", ("state", "count"))])
    )
    assert_equal(batch, whole.exclude(("next", "state")))


@pytest.mark.parametrize("keys", ["observation", ["observation"], {"observation"}, [["observation"]]])
def test_ways_to_write_a_key(keys):
    [batch] = collect("in-process", Count, frames=2, exclude_keys=keys)
    assert "observation" not in batch.keys() and batch["next", "observation"].tolist() == [[2], [3]]  # noqa: SIM118


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        (["done"], ValueError, "flags and ids cannot be excluded"),
        ([("next", "agent", "terminated")], ValueError, "flags and ids"),
        ([("collector", "traj_ids")], ValueError, "flags and ids"),
        (("next", "pixels"), ValueError, "A nested key is a tuple inside the list"),
        ([3], TypeError, "must be a list of keys"),
        (True, TypeError, "must be a list of keys"),
    ],
)
def test_refusals(keys, error, message):
    with pytest.raises(error, match=message):
        collect("in-process", Count, frames=2, exclude_keys=keys)
