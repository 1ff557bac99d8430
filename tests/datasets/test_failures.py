"""Tasks that fail, workers that are lost, and calls that are cut short."""

import concurrent.futures
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import distcollect as dc
from distcollect.worker.open_files import longest_wait
from tests.dataset_fakes import Fated, assert_recorded, give_fates, plainly_read, record, starts
from tests.helpers import sampled, started, until
from tests.served_fakes import Drift, Pilot, tasks

NODES = {"single": {}, "several": {"nodes": 1, "num_workers_per_collector": 2}, "served": {"inference": "node"}}
CAUSES = {
    "raises": "ZeroDivisionError: task 3 broke",
    "dies": "exit code 1",
    "hangs": "stuck in a step .*dataset_fakes",
}


@pytest.mark.parametrize(
    ("fate", "nodes"),
    sampled(
        [(fate, nodes) for fate in CAUSES for nodes in NODES],
        quick=[("raises", "single"), ("dies", "several"), ("hangs", "single")],
    ),
)
def test_a_task_that_always_fails_stops_no_other_and_is_tried_last_by_the_next_call(fate, nodes):
    give_fates({3: fate})
    options = {"max_restarts": 1, "step_timeout": 2 if fate == "hangs" else "auto", **NODES[nodes]}
    with pytest.raises(dc.WorkerError, match=f"(?s)1 of 12 tasks failed.*task 3.*{CAUSES[fate]}"):
        record(Fated, tasks=tasks(12), **options)
    assert starts().count(3) == 2
    assert_recorded(tasks(12), without=[3], exact=False)
    [failure] = dc.EpisodeDataset("out").failures
    assert failure["task_id"] == 3 and (fate != "raises" or "in step\n    raise ZeroDiv" in failure["traceback"])
    for path in ("fate-3", "starts"):
        Path(path).unlink()
    assert record(Fated, tasks=tasks(14), nodes=1).failures == []
    assert starts() == [12, 13, 3]
    assert_recorded(tasks(14), exact=False)


def test_a_traceback_that_repeats_is_logged_once(caplog):
    with pytest.raises(dc.WorkerError, match="2 of 2 tasks failed.*0 are finished"):
        record(policy=torch.nn.Linear(5, 2), episodes=2, nodes=1, max_restarts=1)
    assert caplog.text.count("replacing it") == 4 and caplog.text.count("Traceback") == 1


def test_an_exception_costs_no_other_episode_and_even_without_restarts_no_other_task():
    give_fates({2: "raises", 5: "raises", 6: "raises"})
    with pytest.raises(dc.WorkerError, match="3 of 9 tasks failed"):
        record(Fated, tasks=tasks(9), nodes=1, max_restarts=0)
    assert starts() == list(range(9))
    assert_recorded(tasks(9), without=[2, 5, 6])


def test_a_crash_costs_the_open_file_whose_tasks_run_again():
    give_fates({4: "dies once"})
    record(Fated, tasks=tasks(7), nodes=1)
    assert starts() == [0, 1, 2, 3, 4, 4, 0, 1, 2, 3, 5, 6]
    assert_recorded(tasks(7))


class Leaky(Drift):
    """Its process ends in its fourth episode, whichever that is."""

    resets = 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        if self.resets == 4:
            os._exit(1)
        return super().reset(seed=seed)


@pytest.mark.parametrize("nodes", sampled(list(NODES), quick=["single"]))
def test_a_run_gets_on_though_no_worker_lives_until_its_file_is_due(nodes):
    record(Leaky, tasks=tasks(14), **NODES[nodes])
    assert_recorded(tasks(14), exact=False)


def test_a_task_does_not_take_its_group_with_it():
    give_fates({5: "raises"})
    with pytest.raises(dc.WorkerError, match="1 of 10 tasks failed"):
        record(dc.SerialEnv(4, Fated), tasks=tasks(10), max_restarts=0)
    assert_recorded(tasks(10), without=[5], exact=False)


class Picky(Pilot):
    def forward(self, td):
        assert "go go go " not in td["instruction"], "that is too far"
        return super().forward(td)


def test_a_served_policys_exception_fails_only_the_task_whose_rows_raise_it():
    options = {"nodes": 1, "num_workers_per_collector": 4, "inference": "node", "max_restarts": 0}
    with pytest.raises(dc.WorkerError, match="3 of 14 tasks failed"):
        record(policy=Picky(delay=0.005), tasks=tasks(14), **options)
    assert_recorded(tasks(14), without=[3, 7, 11], exact=False)
    assert all("in forward\n    assert" in each["traceback"] for each in dc.EpisodeDataset("out").failures)


class Mixing(Pilot):
    def forward(self, td):
        td["observation"] = td["observation"] - td["observation"].mean(0)
        return super().forward(td)


def test_a_policy_that_cannot_be_shared_ends_the_run_and_nothing_is_stored():
    with pytest.raises(dc.WorkerError, match="depends on the other rows"):
        record(policy=Mixing(delay=0.02), tasks=tasks(40), nodes=1, num_workers_per_collector=3, inference="node")
    assert plainly_read() == {}


def test_an_exception_in_summarize_or_in_a_tasks_factory_is_that_tasks():
    given = [task | {"env_kwargs": {"delay": 0} if task["seed"] != 1 else {"dleay": 0}} for task in tasks(4)]
    with pytest.raises(dc.WorkerError, match="2 of 4 tasks failed"):
        record(tasks=given, max_restarts=0, summarize=lambda episode: {"x": 1 / (len(episode["instruction"][0]) - 6)})
    errors = [each["error"] for each in dc.EpisodeDataset("out").failures]
    assert "'dleay'" in errors[0] and "ZeroDivisionError" in errors[1]
    assert_recorded(given, without=[1, 2])


@pytest.mark.full
def test_summarize_may_be_stuck_too():
    def summarize(episode):
        while episode["collector", "task_id"][0] == 1:
            pass
        return {}

    with pytest.raises(dc.WorkerError, match="1 of 3 tasks failed.*stuck in summarize or keep"):
        record(tasks=tasks(3), summarize=summarize, step_timeout=1, max_restarts=0)


def test_a_run_ends_early_only_if_ten_tasks_have_failed_and_none_is_finished():
    give_fates(dict.fromkeys(range(12), "raises"))
    with pytest.raises(dc.WorkerError, match="tasks have failed and none has finished"):
        record(Fated, tasks=tasks(14), nodes=1, max_restarts=0)
    assert [each["task_id"] for each in dc.EpisodeDataset("out").failures] == list(range(10))
    with pytest.raises(dc.WorkerError, match="12 of 14 tasks failed"):
        record(Fated, tasks=tasks(14), nodes=1, max_restarts=0)
    assert_recorded(tasks(14), without=range(12))


def test_nothing_waits_for_a_slow_episode_not_even_those_before_it_in_its_file():
    give_fates({1: "waits", 2: "waits"})
    with concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(record, Fated, tasks=tasks(20), nodes=3)
        try:
            until(lambda: Path("out/dataset.json").exists() and len(dc.EpisodeDataset("out")) == 18)
            assert_recorded(tasks(20), without=[1, 2])
            Path("open-1").touch()
            until(lambda: len(plainly_read()) == 19)
            [status] = Path("distcollect-logs").glob("*/status.json")
            counts = {"total": 20, "finished": 19, "unsaved": 0, "failed": 0}
            until(lambda: json.loads(status.read_text())["stats"]["tasks"] == counts)
        finally:
            Path("open-1").touch(), Path("open-2").touch()
        call.result()
    assert_recorded(tasks(20))


@pytest.mark.full
def test_a_file_is_closed_on_time_while_its_worker_is_in_a_step():
    give_fates({3: "waits"})
    with concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(record, Fated, tasks=tasks(6), nodes=1)
        try:
            assert until(plainly_read).keys() == {0, 1, 2}
        finally:
            Path("open-3").touch()
        call.result()
    assert len(list(Path("out/episodes").iterdir())) == 2


def test_an_episode_waits_for_a_tenth_of_the_calls_time():
    assert [longest_wait(age) for age in (-100, 0, 900, 10**6)] == [5, 5, 100, 600]


def small_files():
    from distcollect.datasets import episode_file
    from distcollect.worker import open_files

    episode_file._ROW_GROUP_BYTES, open_files.LARGEST_FILE = 2000, 8000
    return Fated()


def test_a_file_is_closed_when_it_is_large():
    record(small_files, tasks=tasks(40), nodes=1)
    assert 3 <= len(list(Path("out/episodes").iterdir())) < 20
    assert_recorded(tasks(40))


# torch comes before pyarrow, whose wheel would load a libstdc++ that is too old for conda-forge's build.
CALL = """from tests.served_fakes import tasks
from tests.dataset_fakes import Fated, record
record(Fated, tasks=tasks(6), nodes=1)"""


@pytest.mark.parametrize("number", sampled([signal.SIGTERM, signal.SIGINT, signal.SIGKILL], quick=[signal.SIGTERM]))
def test_a_signal_first_saves_the_episodes_that_have_ended_and_a_dead_writer_blocks_nobody(number):
    give_fates({3: "waits"})
    with started([sys.executable, "-c", CALL], stderr=subprocess.DEVNULL) as call:
        until(Path("at-3").exists)
        call.send_signal(number)
        os.waitid(os.P_PID, call.pid, os.WEXITED | os.WNOWAIT)  # it stays a zombie
        if number != signal.SIGKILL:
            assert_recorded(tasks(3))
        Path("fate-3").unlink()
        record(Fated, tasks=tasks(6), heartbeat_timeout=1000)
        assert call.wait() != 0
    assert_recorded(tasks(6))
    assert not [*Path("out").glob("staging"), *Path("out").glob(".*")]


@pytest.mark.full
def test_a_second_writer_is_refused_and_one_that_was_stopped_can_publish_nothing_more():
    give_fates({3: "waits"})
    with started([sys.executable, "-c", CALL], stderr=subprocess.PIPE, text=True) as call:
        until(Path("at-3").exists)
        with pytest.raises(RuntimeError, match=f"process {call.pid} on .* is recording"):
            record(tasks=tasks(6))
        call.send_signal(signal.SIGSTOP)
        Path("open-3").touch()
        record(tasks=tasks(6), heartbeat_timeout=2)
        call.send_signal(signal.SIGCONT)
        assert "another call has taken" in call.communicate()[1] and call.returncode == 1
    assert_recorded(tasks(6))
