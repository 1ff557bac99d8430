"""Exports, read back by each format's own library. LeRobot's tests are in with_lerobot.py."""

import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import distcollect as dc
from tests.dataset_fakes import contents, record
from tests.datasets.test_columns import moody, record_everything
from tests.export.fakes import Camera, export, refusal
from tests.served_fakes import tasks


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--to mp4 new", "pass --fps"),
        ("--to lerobot new --task x", "pass --fps"),
        ("--to minari new --fps 3", "takes no --fps"),
        ("--to minari new --without nothing", "--without must be one of"),
        ("--to minari mine", "never overwritten"),
        ("--to minari dangling", "never overwritten"),
        ("--to minari out/episodes/new", "the data set's own files"),
        ("--to mp4 new --fps 3", r"needs the extra mp4"),
    ],
)
def test_what_is_missing_or_in_the_way_is_named(flags, message, capsys, monkeypatch):
    record(tasks=tasks(1), nodes=1)
    Path("mine").mkdir(), Path("dangling").symlink_to("nowhere")
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "distcollect.export.mp4", raising=False)
    assert refusal(capsys, message, *flags.split())


def test_summaries_alone_are_no_export(capsys):
    record(tasks=tasks(1), keep=False)
    assert refusal(capsys, "no kept episode", "--to", "minari", "new")


@pytest.mark.full
@pytest.mark.parametrize("policy", [None, torch.nn.Linear(4, 2)], ids=["one-hot", "scores"])
def test_minaris_episodes_replay_in_the_env(policy, monkeypatch):
    import minari

    given = [{"seed": seed} for seed in range(5)]
    dc.record(lambda: dc.GymEnv("CartPole-v1"), policy, tasks=given, output="out", launcher="mp")
    export("--to", "minari", "sets/cartpole-v3")
    monkeypatch.setenv("MINARI_DATASETS_PATH", "sets")
    dataset, env = minari.load_dataset("cartpole-v3"), gymnasium.make("CartPole-v1")
    assert dataset.spec.version == 3 and dataset.action_space == env.action_space
    for episode, metadata in zip(dataset, dataset.storage.get_episode_metadata(range(5)), strict=True):
        first = env.reset(seed=int(metadata["summary"]["seed"]))[0]
        observations, rewards, terminations, truncations, _ = zip(*map(env.step, episode.actions), strict=True)
        assert np.array_equal(episode.observations, [first, *observations]) and episode.rewards.tolist() == [*rewards]
        assert (episode.terminations.tolist(), episode.truncations.tolist()) == ([*terminations], [*truncations])


@pytest.mark.full
def test_minari_gets_every_entry_that_it_can_hold_and_names_the_others(capsys):
    import minari

    ours, flags = record_everything(4), ["--to", "minari", "set-v0"]
    assert refusal(capsys, "like my-set-v0", "--to", "minari", "my set")
    for name in ("complex64", "empty", "plan", "blob", "maybe"):
        assert refusal(capsys, f"cannot hold '{name}'.*--without '{name}'", *flags)
        flags += ["--without", name]
    export(*flags)
    theirs = minari.MinariDataset("set-v0/data")
    assert theirs.spec.dataset_id == "set-v0" and theirs.total_steps == sum(map(len, ours))
    for episode, other in zip(ours, theirs, strict=True):
        for key in ("pixels", "step", "a.b"):
            assert np.array_equal(other.observations[key], torch.cat([episode[key], episode["next", key][-1:]]))
            assert other.observations[key][0] in theirs.observation_space[key]
        assert np.array_equal(other.observations["a"]["b"][1:], episode["next", "a", "b"])
        assert other.observations["words"][1:] == [*episode["next", "words"]]
        assert np.array_equal(other.actions, episode["action"])
        for key in ("bfloat16", "float16", "int16", "bool", "odd", "goal"):
            assert other.infos[key][: len(episode)].tolist() == episode[key].tolist()


@pytest.mark.full
def test_minari_gets_an_actions_bounds_and_says_that_a_set_is_incomplete(capsys):
    import minari

    def make_env(g):
        return dc.GymEnv("Pendulum-v1", g=10 / g)

    given = [{"env_kwargs": {"g": g}} for g in (1, 0)]
    with pytest.raises(dc.WorkerError):
        dc.record(make_env, tasks=given, output="out", launcher="mp", max_restarts=0)
    export("--to", "minari", "new-v0")
    assert capsys.readouterr().out.startswith("INCOMPLETE: 1 of 2")
    theirs = minari.MinariDataset("new-v0/data")
    assert theirs.action_space == gymnasium.make("Pendulum-v1").action_space
    assert np.array_equal(theirs[0].actions, dc.EpisodeDataset("out")[0]["action"]) and theirs[0].truncations[-1]


@pytest.mark.full
def test_an_info_entry_gets_the_dtype_that_holds_it_in_every_episode():
    import minari

    dc.record(moody, tasks=[{"seed": 1}, {"seed": 2}], output="out", launcher="mp")
    export("--to", "minari", "new-v0")
    assert [each.infos["x"].tolist() for each in minari.MinariDataset("new-v0/data")] == [[1] * 4, [0.5] * 4]


@pytest.mark.full
@pytest.mark.parametrize("camera", ["front", "wrist", "grey"])
def test_a_video_has_each_image_and_the_final_one(camera, capsys):
    import av

    given = [{"id": f"../{seed}", "seed": seed} for seed in range(3)]
    ours = dc.record(Camera, tasks=given, output="out", launcher="mp")
    assert refusal(capsys, "with --camera", "--to", "mp4", "new", "--fps", "12.5")
    export("--to", "mp4", "new", "--fps", "12.5", "--camera", camera)
    for path, episode, task in zip(sorted(Path("new").iterdir()), ours, given, strict=True):
        with av.open(path) as video:
            assert video.metadata["title"] == task["id"] and video.streams.video[0].average_rate == 12.5
            frames = np.array([frame.to_ndarray(format="rgb24") for frame in video.decode()], int)
        expected = Camera.as_rgb(camera, torch.cat([episode[camera], episode["next", camera][-1:]]))
        assert len(frames) == len(expected)
        assert np.abs(frames[:, : expected.shape[1], : expected.shape[2]] - expected).mean((1, 2, 3)).max() < 4


@pytest.mark.full
def test_a_video_needs_images_and_a_failed_export_leaves_nothing(capsys):
    record(tasks=tasks(2))
    before = contents(".")
    assert refusal(capsys, r"observation is float32 \[3\]", "--to", "mp4", "new", "--fps", "30")
    assert contents(".") == before
