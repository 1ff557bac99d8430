"""`tasks`: what each episode starts from, and what becomes of a task that cannot be run."""

import dataclasses
import functools
import gc
import itertools
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from tensordict import NonTensorData
from torch.utils.data import DataLoader

import distcollect as dc
from tests.episode_fakes import WORKER_ID, Dice, column, episodes_of, first_draw
from tests.fakes import Const, CountTD, remember
from tests.helpers import ROOT, assert_equal, episode_collector, sampled, values

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
TASK_ID = ("collector", "task_id")

BACK_ENDS = {
    "single": Dice,
    "serial": lambda: dc.SerialEnv(3, Dice),
    "parallel": lambda: dc.ParallelEnv(3, Dice),
    "serial-of-vectors": lambda: dc.SerialEnv(2, lambda: SyncVectorEnv([Dice] * 2)),
    **{
        f"sync-{mode.name}": functools.partial(SyncVectorEnv, [Dice] * 3, autoreset_mode=mode) for mode in AutoresetMode
    },
    "async-NEXT_STEP": lambda: AsyncVectorEnv([Dice] * 3, context="fork"),
}


@pytest.mark.parametrize("name", sampled(list(BACK_ENDS), quick=[name for name in BACK_ENDS if "async" not in name]))
def test_seeds_and_options_reach_the_reset_of_their_own_episode(name):
    tasks = [{"seed": seed // 2} | ({"options": {"length": 11 + seed}} if seed % 3 else {}) for seed in range(7)]
    with episode_collector("in-process", BACK_ENDS[name], episodes=5, tasks=tasks) as running:
        assert len(running) == 2
        episodes = [episode for batch in running for episode in episodes_of(batch)]
    env = Dice()
    for task, episode in zip(tasks, episodes, strict=True):
        assert episode["observation"][0].tolist() == env.reset(**task)[0].tolist()
        steps = [env.step(None) for _ in range(env.length)]
        assert episode["next", "observation"].tolist() == [step[0].tolist() for step in steps]
        assert values(episode, "next", "reward") == [step[1] for step in steps]


def act_on_the_goal(td):
    return td.set("action", td["goal", "place"].sum(-1, keepdim=True) * td["scale"][..., None])


@pytest.mark.parametrize("kind", sampled(["in-process", "dist-async", "dist-sync"], quick=["in-process", "dist-async"]))
def test_other_entries_are_inputs_of_the_policy_and_are_recorded(kind):
    def tasks():
        task = {"goal": {"place": torch.zeros(2)}}  # one dict and one tensor, edited in place
        for number in range(9):
            task["goal"]["place"] += 1
            yield task | {"scale": number / 2, "name": f"task {number}"}

    with episode_collector(kind, BACK_ENDS["serial"], act_on_the_goal, episodes=4, tasks=tasks()) as running:
        batches = list(running)
    assert [column(batch, *TASK_ID) for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    for number, episode in enumerate(episode for batch in batches for episode in episodes_of(batch)):
        assert set(values(episode, "action")) == {(number + 1) * number}
        assert set(values(episode, "goal", "place")) == {number + 1} and set(episode["name"]) == {f"task {number}"}


ALIVE = weakref.WeakSet()


class Watched:
    """It is in `ALIVE`, and so are its copies."""

    def __new__(cls):
        ALIVE.add(new := super().__new__(cls))
        return new


@pytest.mark.parametrize(
    ("kind", "most_ahead"), sampled([("in-process", 0), ("dist-sync", 0), ("dist-async", 2)], [("in-process", 0)])
)
def test_endless_tasks_are_drawn_as_needed_and_let_go(kind, most_ahead):
    numbers = itertools.count()
    tasks = ({"seed": number, "options": {"watched": Watched()}} for number in numbers)
    with episode_collector(kind, Dice, episodes=4, tasks=tasks) as running:
        assert repr(numbers) == "count(0)"
        for index in range(25):
            assert next(running)["observation"][0, 0, 2] == first_draw(4 * index)
        assert 100 <= next(numbers) <= 100 + 4 * most_ahead
        gc.collect()
        assert len(ALIVE) <= 4 * (most_ahead + 1)


@pytest.mark.parametrize("kind", ["in-process", "dist-async"])
def test_a_resume_neither_repeats_nor_skips_a_task(kind):
    state, draws, ids = None, [], []
    for episodes in (3, 5, 2):
        tasks = ({"seed": seed} for seed in itertools.count())
        with episode_collector(kind, Dice, episodes=episodes, tasks=tasks) as running:
            if state is not None:
                running.load_state_dict(state)
            for batch in itertools.islice(running, 2):
                draws += batch["observation"][:, 0, 2].tolist()
                ids += column(batch, *TASK_ID)
            state = running.state_dict()
    assert ids == list(range(20)) and draws == [first_draw(seed) for seed in range(20)]
    with episode_collector("in-process", Dice, episodes=2, tasks=[{}] * 19) as running:
        running.load_state_dict(state)
        with pytest.raises(ValueError, match="at task 20, but tasks ended after 19"):
            next(running)


@dataclasses.dataclass
class Scene:
    number: int


FORMS = {
    "tensor": lambda number: {"goal": torch.tensor([number]), "options": {"thing": object()}},
    "seed": lambda number: {"seed": number},
    "path": lambda number: {"options": {"scene": Path(f"{number}.xml")}},
    "dataclass": lambda number: {"options": {"scene": Scene(number)}},
    "set": lambda number: {"options": {"parts": {"floor", f"part {number}"}}},
}


def state_after(batches, tasks, state=None):
    with episode_collector("in-process", Dice, episodes=2, tasks=tasks) as running:
        if state is not None:
            running.load_state_dict(state)
        assert len(list(itertools.islice(running, batches))) == batches
        return running.state_dict()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("changed", [0, 3, 5])
def test_a_resume_refuses_a_list_in_which_any_delivered_task_has_changed(form, changed):
    def tasks(order):
        return [FORMS[form](number) for number in order]

    state = state_after(2, tasks(range(8)), state_after(1, tasks(range(8))))
    assert state_after(2, tasks([0, 1, 2, 3, 4, 5, 9, 8, 7]), state)["next_task_id"] == 9
    shuffled = list(range(8))
    shuffled[changed], shuffled[7] = 7, changed
    with pytest.raises(ValueError, match="first 6 tasks are not those .* seed any shuffling"):
        state_after(1, tasks(shuffled), state)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"seed": seed} for seed in (7, 1, 2, 3))


@pytest.mark.parametrize(
    "others", [lambda: iter(Stream()), lambda: DataLoader(Stream(), batch_size=None), lambda: None]
)
def test_tasks_without_a_length_may_differ_after_a_resume(others):
    state = state_after(1, [{"seed": seed} for seed in range(4)])
    with pytest.warns(UserWarning, match="first 2 tasks are not those"):
        assert state_after(1, others(), state)["next_task_id"] == 4


def test_a_checkpoint_of_format_2_is_judged_on_its_last_task_and_its_successors_on_all():
    def run(seeds, state, *, batches=1):
        with episode_collector("in-process", Dice, Const(), episodes=1, tasks=[{"seed": s} for s in seeds]) as running:
            running.load_state_dict(state)
            list(itertools.islice(running, batches))
            return running.state_dict()

    old = torch.load(ROOT / "tests/fixtures/checkpoint-v2.pt")
    with pytest.raises(ValueError, match="first 6 tasks are not those"):
        run([0, 1, 2, 3, 4, 6, 5, 7], old)
    new = run(range(8), run(range(8), old, batches=0))
    assert run(range(8), new)["next_task_id"] == 8
    with pytest.raises(ValueError, match="first 7 tasks are not those"):
        run([7, 1, 2, 3, 4, 5, 6, 0], new)


def holds_a_lock():
    lock = threading.Lock()
    return lambda: lock


@pytest.mark.parametrize("make", [threading.Lock, holds_a_lock])
@pytest.mark.parametrize("entry", ["options", "tool"])
@pytest.mark.parametrize("kind", sampled(["in-process", "dist-sync", "evaluator"], quick=["in-process", "evaluator"]))
def test_a_task_that_cannot_be_pickled_is_named(kind, entry, make):
    tasks = [{entry: {"thing": make() if number == 3 else None}} for number in range(5)]
    with pytest.raises(TypeError, match="task 3 cannot be .*lock"):
        if kind == "evaluator":
            dc.Evaluator(Dice, tasks=tasks)
        else:
            list(episode_collector(kind, BACK_ENDS["serial"], episodes=2, tasks=tasks))


class Generated(torch.utils.data.Dataset):
    """It has a length, and never raises `IndexError`."""

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return {"date": np.float64(20240101 + index), "tokens": NonTensorData([7] * (index + 1))}


@pytest.mark.parametrize("load", [lambda data: data, lambda data: DataLoader(data, batch_size=None, collate_fn=dict)])
def test_a_data_set_gives_each_of_its_items_once_and_unchanged(load):
    with episode_collector("in-process", Dice, episodes=1, tasks=load(Generated()), total_frames=1000) as running:
        steps = [batch[0, 0] for batch in running]
    assert [(step["date"].item(), step["tokens"]) for step in steps] == [
        (20240101, [7]),
        (20240102, [7, 7]),
        (20240103, [7, 7, 7]),
    ]


def test_a_data_loader_that_makes_batches_is_refused():
    with pytest.raises(ValueError, match="batch_size=None"):
        dc.SyncDataCollector(Dice, trajs_per_batch=1, tasks=DataLoader(Generated()))


def test_a_task_entry_cannot_be_recurrent_state():
    with pytest.raises(dc.WorkerError, match="writes 'steps' under 'next', but a task's entry stays the same"):
        next(episode_collector("in-process", Dice, remember, episodes=1, tasks=[{"steps": [1.0]}]))


def test_format_version_2_loads():
    """Another process wrote it: after `set_bonus(100)`, 2 batches of 3 such tasks, and a push after each."""
    tasks = [{"seed": seed} for seed in range(8)]
    with episode_collector("dist-sync", Dice, Const(), episodes=3, tasks=tasks) as running:
        running.load_state_dict(torch.load(ROOT / "tests/fixtures/checkpoint-v2.pt"))
        [batch] = list(running)
        assert running.stats()["episodes"] == 8
    assert column(batch, *TASK_ID) == [6, 7] and batch["observation"][0, 0, 2] == first_draw(6)
    steps = batch[batch["collector", "mask"]]
    assert set(values(steps, "action") + values(steps, "collector", "policy_version")) == {2}
    assert steps["next", "reward"].min() >= 100


@pytest.mark.parametrize("kind", ["in-process", "dist-async"])
def test_an_exception_from_the_iterable_comes_as_it_is_after_the_batches_before_it(kind):
    error = KeyError("no such file")

    def tasks():
        yield from [{}] * 4
        raise error

    with episode_collector(kind, Dice, episodes=2, tasks=tasks()) as running:
        assert [column(next(running), *TASK_ID) for _ in range(2)] == [[0, 1], [2, 3]]
        with pytest.raises(KeyError) as caught:
            next(running)
    assert caught.value is error


def test_no_tasks_give_no_batches():
    with episode_collector("dist-sync", Dice, episodes=2, tasks=[]) as running:
        assert len(running) == 0 and list(running) == []


@pytest.mark.parametrize(
    ("tasks", "error", "message"),
    [
        ([1, 2], TypeError, "each task must be a dict.* task 0 is 1"),
        ([{"seed": -1}], ValueError, "the seed of task 0"),
        ([{"seed": "7"}], TypeError, "the seed of task 0"),
        ([{"a": 1}, {"b": 1}], ValueError, "task 1 and task 0 differ in whether they have 'a'"),
        ([{"a": 1}, {"a": 2}, {"a": 2.5}], ValueError, "cannot hold task 2's 2.5"),
        ([{"action": 1}], ValueError, "'action', which batches use"),
        ([{"observation": 1}], (ValueError, dc.WorkerError), "'observation', and so has the env"),
    ],
)
def test_a_bad_task_is_named(tasks, error, message):
    with pytest.raises(error, match=message):
        list(episode_collector("in-process", Dice, episodes=2, tasks=tasks))


@pytest.mark.parametrize(
    ("make", "entry"),
    [
        (lambda: CountTD([3, 3]), "seed"),
        (CountTD, "options"),
        (lambda: VectorWrapper(SyncVectorEnv([Dice] * 2)), "options"),
        pytest.param(lambda: dc.MultiThreadedEnv(2, "CartPole-v1"), "seed", marks=pytest.mark.full),
        pytest.param(lambda: dc.MultiThreadedEnv(2, "CartPole-v1"), "options", marks=pytest.mark.full),
    ],
)
def test_what_an_env_cannot_honour_is_refused_by_name(make, entry):
    tasks = [{entry: {"seed": 1, "options": {"length": 2}}[entry]}]
    with pytest.raises(dc.WorkerError, match=rf"a task has '{entry}', which \w+ cannot honour"):
        next(episode_collector("in-process", make, episodes=1, tasks=tasks))


def test_a_group_that_was_lost_runs_again_with_the_same_seeds():
    def batch_with(fate):
        tasks = [{"options": {"fate": fate if number == 4 else None}} for number in range(8)]
        with episode_collector("dist-sync", BACK_ENDS["serial"], episodes=8, tasks=tasks, seed=3) as running:
            return next(running), running.stats()["restarts"]

    (plain, _), (disturbed, restarts) = batch_with(None), batch_with("dies once")
    assert_equal(disturbed, plain, ignore=[WORKER_ID])
    assert restarts == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "fate", "options", "message"),
    [
        ("dist-async", "dies", {"max_restarts": 1}, "a group keeps failing, and max_restarts=1 is spent"),
        ("dist-sync", "raises", {"max_restarts": 1, "on_env_error": "restart"}, "a group keeps failing"),
        ("dist-sync", "raises", {}, "the env broke"),
        ("in-process", "raises", {}, "the env broke"),
    ],
)
def test_a_group_that_keeps_failing_is_named_with_its_tasks(kind, fate, options, message, caplog):
    tasks = [{"seed": number, "options": {"fate": fate if number == 3 else None}} for number in range(6)]
    with pytest.raises(dc.WorkerError, match=message) as caught:
        next(episode_collector(kind, lambda: dc.SerialEnv(2, Dice), episodes=6, tasks=tasks, **options))
    assert "tasks 2 to 3" in str(caught.value) and f"'fate': '{fate}'" in str(caught.value)
    assert "bad host" not in caplog.text


@pytest.mark.full
@pytest.mark.parametrize(
    ("make", "takes_seeds"),
    [
        (lambda: dc.MultiThreadedEnv(3, "CartPole-v1"), False),
        (lambda: dc.JumanjiEnv("Knapsack-v1", batch_size=[3]), True),
        (lambda: dc.SerialEnv(3, lambda: dc.DMControlEnv("cartpole", "swingup")), True),
        (lambda: dc.SerialEnv(3, lambda: dc.GymEnv("Hopper-v5")), True),
        (lambda: dc.GymEnv("ALE/Breakout-v5"), True),
    ],
    ids=["envpool", "jumanji", "dm_control", "mujoco", "ale"],
)
def test_a_group_of_a_library_does_not_depend_on_what_its_worker_ran_before(make, takes_seeds):
    tasks = [{"seed": number // 2} if takes_seeds else {} for number in range(4)]
    options = {"episodes": 2, "tasks": tasks, "seed": 5, "max_frames_per_traj": 40}
    with episode_collector("in-process", make, **options) as running:
        next(running)
        state, expected = running.state_dict(), next(running)
    with episode_collector("in-process", make, **options) as running:
        running.load_state_dict(state)
        assert_equal(next(running), expected)
    if takes_seeds:
        first = expected[:, 0].exclude("next", "collector", "action")
        assert_equal(first[0], first[1])
    for episode in episodes_of(expected):
        assert values(episode, "next", "done") == [False] * (len(episode) - 1) + [True]
