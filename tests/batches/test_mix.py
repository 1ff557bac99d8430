"""Nodes with different envs: the data has the mix that `create_env_fn` asks for, whatever fails."""

import functools
import itertools
import json
import os
import signal
from pathlib import Path

import pytest
import torch

import distcollect as dc
from tests.episode_fakes import column
from tests.fakes import Count
from tests.helpers import collector, episode_collector, sampled, until


class Labelled(Count):
    """Pays its label on every step. It is not built while the file `hold-<label>` exists, and dies of `doom`."""

    def __init__(self, label=0, delay=0, **unused):
        super().__init__(delay=delay)
        self.label = label
        if Path(f"doom-{label}").exists():
            os._exit(1)
        until(lambda: not Path(f"hold-{label}").exists())

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.label), *rest


def labelled(*labels):
    return [functools.partial(Labelled, label) for label in labels]


def labels_of(batch):
    return batch["next", "reward"][..., 0, 0].int().flatten().tolist()


def lose(running, node, *, label, by=signal.SIGKILL):
    """Kill a node, and keep its replacement away until `hold-<label>` is removed."""
    Path(f"hold-{label}").touch()
    os.kill(running.stats()["nodes"][node]["pid"], by)
    until(lambda: running.stats()["restarts"])


TEAMS = [
    ("dist-sync", {}, [0, 1, 2]),
    ("multi-sync", {}, [0, 1, 2]),
    ("rpc-sync", {"max_policy_lag": 2}, [0, 1, 2]),
    ("dist-sync", {"num_workers_per_collector": 2}, [0, 0, 1, 1, 2, 2]),
    ("dist-sync", {"num_workers_per_collector": 2, "collector_class": "async"}, [0, 1, 2]),
]


@pytest.mark.parametrize(("kind", "options", "expected"), sampled(TEAMS, quick=TEAMS[:1]))
def test_a_lost_nodes_rows_wait_for_its_replacement(kind, options, expected, caplog):
    with collector(kind, labelled(0, 1, 2), frames=4, **options) as running:
        assert labels_of(next(running)) == expected
        lose(running, 1, label=1)
        with pytest.raises(TimeoutError):
            for _ in range(4):  # some were collected ahead
                assert labels_of(running.next(timeout=0.5)) == expected
        Path("hold-1").unlink()
        assert [labels_of(next(running)) for _ in range(5)] == [expected] * 5
    assert caplog.text.count("interchangeable=True") == 1


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    sampled(
        cases := [
            ((0, 1, 2, 1), {}, [0, 1, 2, 1]),
            ((0, 1), {"interchangeable": True}, [0, 0]),
            ((0, 1), {"min_nodes": 1}, [0, 0]),
        ],
        quick=cases[:2],
    ),
)
def test_a_node_stands_in_if_its_factory_is_equal_or_that_was_asked_for(labels, options, expected):
    with collector("dist-sync", labelled(*labels), frames=4, **options) as running:
        until(lambda: labels_of(next(running)) == list(labels))
        lose(running, 1, label=1)
        assert [labels_of(running.next(timeout=30)) for _ in range(3)] == [expected] * 3
        Path("hold-1").unlink()


def test_the_rows_of_a_node_that_reaches_its_time_limit_wait_too():
    with collector("dist-sync", labelled(0, 1), frames=4, max_restarts=0) as running:
        next(running)
        lose(running, 1, label=1, by=signal.SIGUSR2)
        with pytest.raises(TimeoutError, match="node 1"):
            running.next(timeout=0.3)
        Path("hold-1").unlink()
        assert labels_of(next(running)) == [0, 1]


def test_an_async_run_does_not_go_on_without_one_of_its_envs():
    with collector("dist-async", labelled(0, 1), frames=4) as running:
        next(running)
        lose(running, 1, label=1)
        with pytest.raises(TimeoutError, match="node 1"):
            for _ in range(5):  # some were collected ahead
                running.next(timeout=0.5)
        Path("hold-1").unlink()
        for label in (1, 0):
            until(lambda label=label: labels_of(next(running)) == [label])


@pytest.mark.parametrize("size", sampled(cases := [{"frames_per_batch": 4}, {"trajs_per_batch": 2}], quick=cases[:1]))
def test_a_node_that_cannot_be_replaced_ends_the_run(size):
    with dc.DistributedDataCollector(labelled(0, 1), sync=True, launcher="mp", max_restarts=1, **size) as running:
        next(running)
        Path("doom-1").touch()
        lose(running, 1, label=1)
        with pytest.raises(dc.WorkerError, match="node 1.*max_restarts=1 is spent"):
            running.next(timeout=60)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["dist-sync", "dist-async"])
def test_groups_take_the_factories_in_turn_through_a_loss_added_nodes_and_a_resume(kind):
    def pairs(*labels):
        return [dc.SerialEnv(2, make) for make in labelled(*labels)]

    def expected(labels, first_group, batches):
        turns = itertools.islice(itertools.cycle(labels), first_group, None)
        return [[next(turns)] * 2 + [next(turns)] for _ in range(batches)]

    with episode_collector(kind, pairs(0, 1, 2), episodes=3) as running:
        batches = [next(running) for _ in range(2)]
        lose(running, 1, label=1)
        Path("hold-1").unlink()
        if kind == "dist-async":
            running.add_nodes(1)
            until(lambda: running.stats()["nodes"][3]["state"] == "running")
        batches += [next(running) for _ in range(5)]
        state = running.state_dict()
    assert list(map(labels_of, batches)) == expected((0, 1, 2), 0, 7)
    with episode_collector(kind, pairs(0, 1, 2, 0), episodes=3) as running:
        running.load_state_dict(state)
        batches = [next(running) for _ in range(3)]
    assert list(map(labels_of, batches)) == expected((0, 1, 2, 0), 14, 3)
    assert column(batches[0], "collector", "task_id") == [21, 22, 23]


@pytest.mark.full
def test_each_round_of_an_evaluation_gives_each_factory_its_episodes():
    kwargs = [{"label": label, "delay": label / 200} for label in range(4)]
    with dc.Evaluator([Labelled] * 4, create_env_kwargs=kwargs, episodes=41) as evaluator:
        for _ in range(2):
            assert evaluator.evaluate()["returns"] == [0, 3, 6, 9] * 10 + [0]


def closure(label):
    return lambda: Labelled(label)


def kwargs_in_two_orders():
    return [{"label": 1, "a": "same", "b": "same"}, json.loads('{"b": "same", "a": "same", "label": 1}')]


EQUAL = {
    "one function": lambda: ([Labelled] * 2, None),
    "a comprehension": lambda: ([lambda: Labelled(1) for _ in range(2)], None),
    "written twice": lambda: ([lambda: Labelled(1), lambda: Labelled(1)], None),
    "closures": lambda: ([closure(1), closure(1)], None),
    "partials": lambda: (labelled(1, 1), None),
    "creators": lambda: ([dc.EnvCreator(lambda label: Labelled(label), label=1) for _ in range(2)], None),
    "batches": lambda: ([dc.SerialEnv(2, lambda: Labelled(1)) for _ in range(2)], None),
    "kwargs": lambda: ([Labelled] * 2, kwargs_in_two_orders()),
    "tensors": lambda: (
        [Labelled] * 2,
        [{"goal": torch.ones(2), "none": torch.ones(0), "one": torch.tensor(1)} for _ in range(2)],
    ),
}
DIFFERENT = {
    "constants": lambda: ([lambda: Labelled(1), lambda: Labelled(2)], None),
    "defaults": lambda: ([lambda label=label: Labelled(label) for label in range(2)], None),
    "other closures": lambda: ([closure(1), closure(2)], None),
    "other batches": lambda: ([dc.SerialEnv(2, labelled(1, label)) for label in range(2)], None),
    "other tensors": lambda: ([Labelled] * 2, [{"goal": goal} for goal in torch.eye(2)]),
}


@pytest.mark.parametrize("name", [*EQUAL, *DIFFERENT])
def test_factories_are_equal_however_they_are_written(name, caplog):
    factories, kwargs = (EQUAL | DIFFERENT)[name]()
    collector("multi-sync", factories, frames=2, create_env_kwargs=kwargs).shutdown()
    assert caplog.text.count("interchangeable=True") == (name in DIFFERENT)
