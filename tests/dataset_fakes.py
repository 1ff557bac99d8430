"""What the tests of data sets share: an env whose tasks may go wrong, and checks of a folder's contents."""

import collections
import hashlib
import os
import time
from pathlib import Path

import pyarrow.parquet as pq

import distcollect as dc
from tests.served_fakes import Drift, Pilot, assert_same_steps, plain_steps, wait_at


class Fated(Drift):
    """Meets the fate that the file "fate-<seed>" names on its episode's last step, and notes each start in "starts"."""

    def reset(self, *, seed=None, options=None):
        self.task = seed
        with open("starts", "a") as file:
            print(seed, file=file)
        return super().reset(seed=seed)

    def step(self, action):
        if self.left == 1 and (path := Path(f"fate-{self.task}")).exists():
            fate = path.read_text()
            if fate.endswith("once"):
                path.unlink()
            if fate.startswith("raises"):
                raise ZeroDivisionError(f"task {self.task} broke")
            if fate.startswith("dies"):
                os._exit(1)
            time.sleep(1000) if fate == "hangs" else wait_at(self.task)
        return super().step(action)


def give_fates(fates):
    for seed, fate in fates.items():
        Path(f"fate-{seed}").write_text(fate)


def starts():
    return [int(line) for line in Path("starts").read_text().split()]


def record(env=Drift, policy=None, *, nodes=2, **options):
    return dc.record([env] * nodes, policy or Pilot(), **{"output": "out", "launcher": "mp"} | options)


def plainly_read(path="out"):
    """The length of each episode that a plain reader sees, after a check that each is there once and whole."""
    if not list(Path(path, "episodes").glob("*")):
        return {}
    steps = collections.defaultdict(list)
    for row in pq.read_table(Path(path, "episodes"), columns=["task_id", "step", "next.done"]).to_pylist():
        steps[row["task_id"]].append((row["step"], row["next.done"]))
    for own in steps.values():
        assert own == [(step, step == len(own) - 1) for step in range(len(own))]
    return {task_id: len(own) for task_id, own in steps.items()}


def assert_recorded(given, *, path="out", policy=None, chunk=1, without=(), exact=True):
    """The folder has each task, but for those at the places `without`, once and as a plain loop plays it."""
    dataset = dc.EpisodeDataset(path)
    expected = {task.get("id", place): task for place, task in enumerate(given) if place not in without}
    assert dataset.summary["task_id"].to_pylist() == list(expected)
    assert plainly_read(path) == dict(zip(expected, dataset.summary["length"].to_pylist(), strict=True))
    for episode, task in zip(dataset, expected.values(), strict=True):
        own = {"seed": task["seed"], "instruction": task.get("instruction")}
        assert_same_steps(episode, plain_steps(Drift(), policy or Pilot(), chunk=chunk, **own), exact=exact)
        assert episode["next", "done"].flatten().tolist() == [False] * (len(episode) - 1) + [True]


def contents(path="out"):
    return {each: each.is_file() and hashlib.sha256(each.read_bytes()).digest() for each in Path(path).rglob("*")}
