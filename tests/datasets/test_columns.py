"""Every kind of entry comes back as a collector gives it, or is refused by name."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from gymnasium import spaces
from tensordict import NonTensorData

import distcollect as dc
from distcollect.data.arrays import leaves
from tests.dataset_fakes import Fated, contents, plainly_read, record, starts
from tests.episode_fakes import WORKER_ID
from tests.helpers import ROOT
from tests.served_fakes import Drift, tasks


class Everything(gymnasium.Env):
    """Its values follow from the seed by arithmetic, so the fixture does not depend on a generator."""

    observation_space = spaces.Dict(
        {
            "pixels": spaces.Box(0, 255, (20, 20, 3), np.uint8),
            "step": spaces.Discrete(9),
            "a.b": spaces.Box(-9, 9, (2, 1), np.float64),
            "a": spaces.Dict({"b": spaces.MultiBinary(3)}),
            "words": spaces.Text(20, min_length=0),
        }
    )
    action_space = spaces.Discrete(3)

    def observe(self):
        value = self.task + self.count
        pixels = ((np.arange(1200) * (value + 1)) % 256).astype(np.uint8).reshape(20, 20, 3)
        nested = {"b": np.array([value % 2, 1, 0], np.int8)}
        return {
            "pixels": pixels,
            "step": self.count,
            "a.b": np.full((2, 1), value / 7),
            "a": nested,
            "words": "é" * value,
        }

    def reset(self, *, seed=None, options=None):
        self.task, self.count = seed, 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), self.count / 4, self.count > self.task % 3, False, {"success": self.task % 2 == 0}


def writes_everything(td):
    step = td["step"].reshape(-1)[-1] if td["step"].numel() == 1 else td["step"].argmax()
    td["action"] = step % 3
    for dtype in (torch.bfloat16, torch.float16, torch.complex64, torch.int16, torch.bool):
        td[str(dtype)[6:]] = (torch.tensor([0.0, 1.1, -3.0]) * (step + 1)).to(dtype)
    td["empty"], td["odd"] = torch.zeros(0, 2), torch.tensor([torch.inf, -0.0])
    td["plan"] = NonTensorData({"moves": [int(step), None, "x"], "p": 0.1})
    td["blob"], td["maybe"] = NonTensorData(bytes([255, step])), NonTensorData("yes" if step else None)
    return td


def everything_tasks(count):
    return [{"id": f"task/{seed}", "seed": seed, "goal": np.full((40, 40), seed, np.uint8)} for seed in range(count)]


def record_everything(count, **options):
    """With 4 tasks and `summarize=lambda episode: {"steps": len(episode)}` it wrote the fixture of format 1."""
    return record(Everything, writes_everything, tasks=everything_tasks(count), **options)


def assert_same_as_collected(dataset, env, policy, *, ignore=(), **options):
    with dc.SyncDataCollector(env, policy, trajs_per_batch=1, seed=0, total_frames=10**6, **options) as running:
        for episode in dataset:
            row = next(running)[0]
            ours, theirs = (dict(leaves(each.exclude(WORKER_ID, *ignore))) for each in (episode, row))
            assert ours.keys() == theirs.keys()
            for key, value in ours.items():
                assert episode[key[:-1]].batch_size == row[key[:-1]].batch_size if key[:-1] else True
                if isinstance(value, torch.Tensor):
                    torch.testing.assert_close(value, theirs[key], rtol=0, atol=0)
                else:
                    assert value.tolist() == theirs[key].tolist(), key


BY_ID = [("collector", "task_id"), ("collector", "traj_ids")]


def test_every_dtype_shape_and_plain_object_comes_back():
    dataset = record_everything(5)
    assert len(dataset) == 5
    assert_same_as_collected(dataset, Everything, writes_everything, tasks=everything_tasks(5), ignore=BY_ID)


def test_a_plain_reader_finds_each_image_once_and_the_final_one():
    episode = record_everything(3, nodes=1)[2]
    rows = pq.read_table("out/episodes", filters=[("task_id", "==", "task/2")]).to_pydict()
    assert "next.pixels" not in rows and rows["step"] == [0, 1, 2] and "step_" in rows
    assert rows["pixels"] == [image.numpy().tobytes() for image in episode["pixels"]]
    assert rows["final.pixels"] == [None, None, episode["next", "pixels"][-1].numpy().tobytes()]


def test_format_1_opens_whole_and_can_be_continued():
    shutil.copytree(ROOT / "tests/fixtures/dataset-v1", "out")
    before = contents()
    dataset = record_everything(4)
    assert contents() == before
    assert dataset.summary.to_pylist()[2] == {
        **{"task_id": "task/2", "id": "task/2", "seed": 2, "return": 1.5, "length": 3, "end": "terminated"},
        **{"kept": True, "steps": 3, "last_success": True},
    }
    assert dataset[0]["collector", "task_id"].tolist() == [2938554851092988857]
    dataset = record_everything(6)
    assert len(dataset) == len(plainly_read()) == 6
    assert_same_as_collected(dataset, Everything, writes_everything, tasks=everything_tasks(6), ignore=BY_ID)


def test_a_newer_format_is_refused():
    shutil.copytree(ROOT / "tests/fixtures/dataset-v1", "out")
    Path("out/dataset.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="has format 2.*upgrade"):
        dc.EpisodeDataset("out")


class Moody(Drift):
    """By its seed, its info entry is absent, a flag, a fraction, or a number on the last step alone."""

    def reset(self, *, seed=None, options=None):
        self.info, self.last = [({}, {}), ({"x": True},) * 2, ({"x": 0.5},) * 2, ({}, {"x": np.int32(7)})][seed]
        super().reset(seed=seed)
        self.left = 3
        return self.state, self.info

    def step(self, action):
        return *super().step(action)[:4], self.info if self.left else self.last


def moody():
    return dc.GymWrapper(Moody(), info_keys=["x"])


@pytest.mark.parametrize("seeds", [(0, 1, 2, 3), (3, 2, 1, 0)])
def test_info_entries_may_differ_between_episodes(seeds):
    for count in range(1, 5):  # each in a new worker
        dataset = dc.record(moody, tasks=[{"seed": seed} for seed in seeds[:count]], output="out", launcher="mp")
    stored = {seed: episode.get(("next", "x")).tolist() for seed, episode in zip(seeds, dataset, strict=True)}
    assert repr(sorted(stored.items())) == repr([*enumerate([[None] * 3, [True] * 3, [0.5] * 3, [None, None, 7]])])
    assert len(plainly_read()) == 4


@pytest.mark.parametrize("thing", [(1, 2), Path("x"), {1: 2}, "\udc80", np.ones(2)], ids=repr)
def test_an_object_that_would_need_a_pickle_is_refused_at_the_first_episode(thing):
    def policy(td):
        return td.update({"action": torch.zeros(2), "thought": NonTensorData(thing)})

    with pytest.raises(dc.WorkerError, match=r"cannot hold 'thought'.*exclude_keys=\['thought'\]"):
        record(Fated, policy, tasks=tasks(5), nodes=1)
    assert starts() == [0]
    assert len(record(Fated, policy, tasks=tasks(2), nodes=1, exclude_keys=["thought"])) == 2


def spread():
    from mpe2 import simple_adversary_v3

    return simple_adversary_v3.parallel_env(max_cycles=5)


@pytest.mark.full
@pytest.mark.parametrize(
    "env",
    [spread, lambda: dc.GymEnv("ALE/Pong-v5"), lambda: dc.DMControlEnv("cheetah", "run")],
    ids=["agents", "pong", "dm"],
)
def test_other_peoples_envs(env):
    dataset = dc.record(env, episodes=3, max_frames_per_traj=70, output="out", launcher="mp")
    assert len(dataset) == 3
    assert_same_as_collected(dataset, env, None, max_frames_per_traj=70)
