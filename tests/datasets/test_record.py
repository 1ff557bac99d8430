"""What a recording stores, and what a later call makes of it."""

import itertools
import pickle
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import distcollect as dc
from tests.dataset_fakes import Fated, assert_recorded, contents, plainly_read, record, starts
from tests.episode_fakes import WORKER_ID, Dice, Learner, episodes_of
from tests.helpers import assert_equal, python, sampled
from tests.served_fakes import Drift, Pilot, tasks

SETTINGS = {
    "single workers": {},
    "several workers": {"num_workers_per_collector": 2},
    "served": {"num_workers_per_collector": 2, "inference": "node"},
    "chunks": {"action_chunk": 3},
    "served chunks": {"action_chunk": 3, "inference": "node"},
    "submitit without SLURM": {"launcher": "submitit"},
}


@pytest.mark.parametrize("setting", sampled(list(SETTINGS), quick=["single workers", "served", "served chunks"]))
def test_each_task_is_stored_once_and_is_a_plain_loops_episode(setting):
    options = SETTINGS[setting]
    policy = Pilot(horizon=4 if "action_chunk" in options else None)
    record(policy=policy, tasks=tasks(15), **options)
    assert_recorded(tasks(15), policy=policy, chunk=options.get("action_chunk", 1), exact="inference" not in options)
    assert {path.name for path in Path("out").iterdir()} == {"dataset.json", "tasks.parquet", "episodes", "summary"}


def test_a_batch_of_envs_runs_its_tasks_side_by_side():
    record(dc.SerialEnv(4, Drift), tasks=tasks(10))
    assert_recorded(tasks(10), exact=False)


def cartpole():
    return dc.GymEnv("CartPole-v1", categorical_action_encoding=True)


@pytest.mark.parametrize("traj_format", ["padded", "cat"])
def test_an_episode_is_a_collectors_row_with_the_same_seed(traj_format):
    options = {"seed": 5, "exploration_type": "random", "max_frames_per_traj": 14, "traj_format": traj_format}
    options["tasks"] = [{"goal": [place, 0.5]} for place in range(6)]
    with dc.SyncDataCollector(cartpole, Learner(), trajs_per_batch=1, **options) as running:
        rows = [batch[0] if traj_format == "padded" else batch for batch in running]
        log = running.pop_episodes()
    dataset = record(cartpole, Learner(), **options)
    for episode, row in zip(dataset, rows, strict=True):
        assert_equal(episode, row, ignore=[WORKER_ID])
        assert episode.names == row.names and episode[WORKER_ID].dtype == row[WORKER_ID].dtype
    names = ["task_id", "return", "length", "end"]
    assert dataset.summary.select(names).to_pylist() == [{name: each[name] for name in names} for each in log]


class Drawn(Drift):
    """Part of it is drawn when it is built."""

    def __init__(self):
        super().__init__(lengths=np.random.randint(2, 30, size=4))


def test_an_episode_does_not_depend_on_the_order_or_the_number_of_nodes():
    given = [{"id": name} for name in ("a", "../b", "c d", "é\n", "e" * 300, "")]
    one = record(Drawn, dc.RandomPolicy(dc.GymWrapper(Drift()).action_spec), nodes=1, tasks=given)
    three = record(
        Drawn, dc.RandomPolicy(dc.GymWrapper(Drift()).action_spec), nodes=3, tasks=given[::-1], output="other"
    )
    for episode, other in zip(one, list(three)[::-1], strict=True):
        assert_equal(episode, other, ignore=[WORKER_ID, "id", ("next", "id")])
    assert len({float(episode["action"][0, 0]) for episode in one}) == len(given)
    assert all(path.stem.replace("-", "").isalnum() for path in Path("out").rglob("*"))


def test_a_later_call_runs_only_the_appended_tasks_and_then_starts_nothing():
    record(Fated, tasks=tasks(4))
    record(Fated, tasks=(task for task in tasks(5)), nodes=3)
    assert sorted(starts()) == list(range(5))
    assert len(list(max(Path("distcollect-logs").iterdir(), key=lambda run: run.stat().st_mtime).glob("*.log"))) == 1
    assert_recorded(tasks(5))
    before = contents()
    numpy_seeds = [task | {"seed": np.int64(task["seed"])} for task in tasks(5)]
    assert len(record(Fated, tasks=numpy_seeds, launcher="submitit", log_dir="unused")) == 5
    assert contents() == before and not Path("unused").exists()


def test_tasks_with_ids_may_be_reordered_added_and_left_out():
    given = [task | {"id": 10 * task["seed"] - 20} for task in tasks(6)]
    record(Fated, tasks=given[:4])
    record(Fated, tasks=[given[place] for place in (5, 3, 4, 1)])
    assert sorted(starts()) == list(range(6))
    assert_recorded([given[place] for place in (5, 3, 4, 1, 0, 2)])


def changed(gain):
    policy = Pilot()
    policy.head.bias.data *= gain
    return policy


DISAGREEMENTS = {
    "seed=0, and this call has 1": {"seed": 1},
    r"other weights, which differ in \['head.bias'\]": {"policy": changed(2)},
    "another task 1 than this call, and 1 more": {"tasks": [tasks(3)[place] for place in (0, 2, 1)]},
    "finished task 2, which this call lacks": {"tasks": tasks(2)},
    "known_by='position'": {"tasks": [task | {"id": task["seed"]} for task in tasks(5)]},
    "max_frames_per_traj=None": {"max_frames_per_traj": 3},
    "create_env_kwargs={}, and this call has {'delay': '0.1'}": {"create_env_kwargs": {"delay": 0.1}},
    "exploration_type='deterministic'": {"exploration_type": "random"},
    "for 'rows' they have shape .* and task [34] gives nothing": {"exclude_keys": ["rows"]},
}


def test_a_call_that_disagrees_is_refused_with_the_difference_and_changes_nothing():
    record(tasks=tasks(3))
    before = contents()
    for message, options in DISAGREEMENTS.items():
        with pytest.raises(ValueError, match=message):
            record(**{"tasks": tasks(5)} | options)
        assert contents() == before
    record(tasks=tasks(5), seed=None, create_env_kwargs={"delay": 0.001}, interchangeable=True)
    assert_recorded(tasks(5))


@pytest.mark.parametrize("count", [3, 5], ids=["finished", "unfinished"])
@pytest.mark.parametrize("inference", sampled(["worker", "node"], quick=["node"]))
def test_the_weights_that_a_factory_builds_count_too(count, inference):
    options = {"output": "out", "launcher": "mp", "inference": inference, "max_restarts": 0}
    dc.record(Drift, policy_factory=lambda: changed(2), tasks=tasks(3), **options)
    before = contents()
    with pytest.raises(ValueError, match=r"other weights, which differ in \['head.bias'\]"):
        dc.record(Drift, policy_factory=lambda: changed(3), tasks=tasks(count), **options)
    assert contents() == before
    dc.record(Drift, changed(2).state_dict(), policy_factory=Pilot, tasks=tasks(count), **options)
    assert_recorded(tasks(count), policy=changed(2), exact=False)


class NumpyPolicy:
    def __init__(self, gain):
        self.layers = [{"weight": np.full((3, 2), gain, np.float32)}]

    def __call__(self, td):
        return td.set("action", torch.from_numpy(td["observation"].numpy() @ self.layers[0]["weight"]))


def test_weights_in_bare_arrays_count_too():
    record(policy=NumpyPolicy(0.1), episodes=1)
    assert len(record(policy=NumpyPolicy(0.1), episodes=1)) == 1
    with pytest.raises(ValueError, match="other weights, which differ in .*layers"):
        record(policy=NumpyPolicy(0.2), episodes=1)


def test_a_folder_with_no_finished_task_binds_no_call():
    with pytest.raises(dc.WorkerError, match="ZeroDivisionError"):
        record(lambda: 1 / 0, policy=changed(2), tasks=tasks(9), seed=4)
    record(tasks=tasks(2))
    assert_recorded(tasks(2))


def dice_tasks(lengths):
    return [{"options": {"length": length}, "name": f"n{length}", "length": 0.1} for length in lengths]


def test_the_summary_has_the_tasks_entries_the_results_and_the_last_info():
    def summarize(episode):
        assert "observation" in episode
        episode["next", "reward"].zero_()  # its own copy
        return {"last": episode["next", "observation"][-1, 1], "is": {"long": len(episode) > 2}, "none": None}

    dataset = dc.record(
        Dice,
        tasks=dice_tasks([3, 2, 5]),
        summarize=summarize,
        keep=lambda episode: episode["next", "terminated"][-1],
        exclude_keys=["observation"],
        output="out",
        launcher="mp",
    )
    rows = dataset.summary.to_pylist()
    assert rows[1] == {
        **{"task_id": 1, "options.length": 2, "name": "n2", "task.length": 0.1, "return": rows[1]["return"]},
        **{"length": 2, "end": "truncated", "kept": False, "last": 2.0, "is.long": False},
        **{"last_count": 2, "last_note": "n2", "last_inner.length": 2},
    }
    assert plainly_read() == {0: 3, 2: 5} and [len(episode) for episode in dataset] == [3, 5]
    assert [float(episode["next", "reward"].sum()) for episode in dataset] == [rows[0]["return"], rows[2]["return"]]
    assert "observation" not in dataset[-1] and dataset[-1]["next", "observation"][:, 1].tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(IndexError, match="3 of 3 tasks finished, 0 failed, 2 kept"):
        dataset[2]


def test_without_keep_only_summaries_are_stored_and_a_later_call_may_keep_more():
    dataset = record(Fated, tasks=tasks(4), keep=False)
    assert len(dataset) == 0 and len(dataset.summary) == 4 and not list(Path("out/episodes").iterdir())
    with pytest.raises(ValueError, match="only the summaries of 4 tasks"):
        record(Fated, tasks=tasks(6))
    assert record(Fated, tasks=tasks(6), keep=len).summary["kept"].to_pylist() == [False] * 4 + [True] * 2
    assert sorted(starts()) == list(range(6)) and plainly_read().keys() == {4, 5}


def test_a_summarys_columns_widen_for_a_plain_reader_too():
    given = [{"a": True, "b": 1, "c": 2}, {"a": 2, "b": 0.5, "c": "two", "d": False}, {"a": False, "b": 2**70}]
    for count, entries in enumerate(given, 1):
        dataset = record(episodes=count, summarize=lambda episode, entries=entries: entries, keep=False)
    expected = {"a": [1, 2, 0], "b": ["1", "0.5", str(2**70)], "c": ["2", "two", None], "d": [None, False, None]}
    assert dataset.summary.select(list("abcd")).to_pydict() == expected
    assert pq.read_table("out/summary", columns=list("abcd")).to_pydict() == expected


def test_it_works_in_a_data_loader_and_reads_only_its_episodes_file(monkeypatch):
    for count in (2, 4, 6):
        dataset = record(tasks=tasks(count), nodes=1)
    for context in ("fork", "spawn") if "--no-skips" in sys.argv else ("fork",):
        options = {"num_workers": 2, "collate_fn": torch.cat, "multiprocessing_context": context}
        loaded = list(torch.utils.data.DataLoader(dataset, batch_size=2, **options))
        assert len(loaded) == 3 and torch.equal(torch.cat(loaded)["action"], torch.cat(list(dataset))["action"])
        assert [*loaded[1]["instruction"]] == [*dataset[2]["instruction"], *dataset[3]["instruction"]]
    expected = pickle.loads(pickle.dumps(dataset))[3]
    first, _, last = sorted(Path("out/episodes").iterdir())
    for path in (first, last):
        path.write_bytes(b"any reader would fail on this")
    monkeypatch.setattr(pickle, "loads", None)
    assert torch.equal(dc.EpisodeDataset("out")[3]["action"], expected["action"])
    with pytest.raises(ValueError, match=f"{last.name} is damaged"):
        dc.EpisodeDataset("out")[5]


def test_a_lost_or_copied_file_is_named():
    record(tasks=tasks(2), nodes=1)
    [path] = Path("out/episodes").iterdir()
    path.with_name("copy.parquet").write_bytes(path.read_bytes())
    with pytest.raises(ValueError, match="has a task twice"):
        dc.EpisodeDataset("out")
    path.with_name("copy.parquet").unlink()
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"{path.name} is gone"):
        record(tasks=tasks(2))
    Path("out/summary", path.name).unlink()
    record(tasks=tasks(2))
    assert_recorded(tasks(2))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "give tasks"),
        ({"tasks": []}, ValueError, "holds none"),
        ({"tasks": range(10**9)}, ValueError, "more than 1,000,000"),
        ({"episodes": 10**9}, ValueError, "at most 1,000,000"),
        ({"tasks": tasks(2), "episodes": 3}, ValueError, "leave out episodes=3"),
        ({"tasks": [{"id": "a"}, {"id": "a"}]}, ValueError, "tasks 0 and 1 both have"),
        ({"tasks": [{"id": "a"}, {"id": 1}]}, TypeError, "task 1 has 1"),
        ({"tasks": [{"id": 0.5}]}, TypeError, "task 0 has 0.5"),
        ({"tasks": [{"id": 1}, {}]}, ValueError, "whether they have 'id'"),
        ({"tasks": [{"env_kwargs": "fast"}]}, TypeError, "must be a dict of keyword arguments"),
        ({"episodes": 1, "keep": "all"}, TypeError, "keep"),
        ({"episodes": 1, "sumarize": len}, TypeError, "did you mean 'summarize'"),
        ({"episodes": 2, "create_env_kwargs": [{"delay": 0}, {"delay": 1}]}, ValueError, "env_kwargs.*interchangeable"),
    ],
)
def test_bad_arguments_are_refused_before_any_job(options, error, message):
    with pytest.raises(error, match=message):
        record(**options)
    assert not Path("distcollect-logs").exists()


@pytest.mark.full
def test_endless_tasks_are_refused():
    with pytest.raises(ValueError, match="more than 1,000,000"):
        record(tasks=itertools.repeat({}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"summarize": len}, "must return a dict"),
        ({"summarize": lambda episode: {"x": episode["action"]}}, r"but 'x' is of shape \[\d+, 2\]"),
        ({"summarize": lambda episode: {"length": 1}}, "gave 'length'"),
        ({"keep": lambda episode: None}, "keep must return True or False"),
    ],
)
def test_a_result_that_the_summary_cannot_hold_ends_the_run_at_once(options, message):
    with pytest.raises(dc.WorkerError, match=message):
        record(Fated, tasks=tasks(30), nodes=1, **options)
    assert starts() == [0]


def test_somebody_elses_folder_is_left_alone():
    Path("out/episodes").mkdir(parents=True)
    Path("out/episodes/mine.parquet").touch()
    with pytest.raises(FileExistsError, match="is no data set"):
        record(episodes=1)
    with pytest.raises(FileNotFoundError, match="no data set in"):
        dc.EpisodeDataset("out")


def test_the_evaluator_plays_the_same_episodes():
    with dc.Evaluator(Drift, Pilot(), episodes=4) as evaluator:
        played = episodes_of(evaluator.evaluate()["batch"])
    for episode, row in zip(record(episodes=4), played, strict=True):
        assert_equal(episode, row, ignore=[WORKER_ID])


@pytest.mark.full
def test_a_run_without_a_data_set_does_not_import_its_writer():
    python("-c", "import sys, distcollect.node.program; assert 'distcollect.datasets' not in sys.modules")
