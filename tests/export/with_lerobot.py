"""The export to LeRobot, read back by its own loader: `make test-lerobot`."""

import os

import numpy as np
import pytest
import torch
from gymnasium import spaces

import distcollect as dc
from tests.datasets.test_columns import record_everything
from tests.export.fakes import Camera, export, refusal

os.environ["HF_HUB_OFFLINE"] = "1"
FLAGS = ["--to", "lerobot", "new", "--fps", "10"]


def frames_beside(ours):
    """Each of LeRobot's frames, with our step."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    theirs = LeRobotDataset("local/new", root="new")
    steps = [(number, step) for number, episode in enumerate(ours) for step in episode]
    assert len(theirs) == len(steps) and theirs.num_episodes == len(ours) and theirs.fps == 10
    for index, (number, step) in enumerate(steps):
        frame = theirs[index]
        assert frame["episode_index"] == number
        yield frame, step


def test_values_are_equal_and_images_within_the_codecs_loss():
    given = [{"seed": seed, "instruction": f"pick {{up}} cube {seed % 2}"} for seed in range(4)]
    ours = dc.record(lambda: dc.GymWrapper(Camera(), info_keys=["success"]), tasks=given, output="out", launcher="mp")
    export(*FLAGS, "--task-column", "instruction")
    for frame, step in frames_beside(ours):
        assert frame["task"] == step["instruction"] and torch.equal(frame["action"], step["action"])
        assert torch.equal(frame["observation.state"], step["joints"].float())  # the loader gives float32
        for name in ("reward", "done", "terminated", "truncated", "success"):
            assert frame[f"next.{name}"].item() == step["next", name].item()
        for camera, loss in {"front": 4, "grey": 4, "wrist": 1e-4}.items():
            image = 255 * frame[f"observation.images.{camera}"].movedim(0, -1).numpy()
            assert np.abs(image - Camera.as_rgb(camera, step[camera][None])[0]).mean() < loss


def test_discrete_actions_become_indices():
    ours = dc.record(lambda: dc.GymEnv("CartPole-v1"), episodes=3, output="out", launcher="mp")
    export(*FLAGS, "--task", "Balance.")
    for frame, step in frames_beside(ours):
        assert frame["task"] == "Balance." and frame["action"] == step["action"].argmax()
        assert torch.equal(frame["observation.state"], step["observation"])


class Grid(Camera):
    """As in MiniGrid, its "image" is no picture, and it says what to do."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (7, 7, 3), np.uint8), side=spaces.Discrete(4), mission=spaces.Text(9)
    )

    def observe(self):
        return {"image": np.full((7, 7, 3), self.count, np.uint8), "side": 1, "mission": f"door{self.task}"}


def test_an_entry_may_only_be_called_an_image_and_the_env_may_give_the_task():
    ours = dc.record(Grid, tasks=[{"seed": 1}, {"seed": 2}], output="out", launcher="mp")
    export(*FLAGS, "--task-column", "mission")
    for frame, step in frames_beside(ours):
        assert (
            frame["task"] == step["mission"] and frame["observation.img"].tolist() == step["image"].flatten().tolist()
        )


def test_it_gets_every_entry_that_it_can_hold_and_names_the_others(capsys):
    ours, flags = record_everything(4), [*FLAGS, "--task", "x"]
    for name in ("complex64", "empty", "plan", "blob", "maybe"):
        assert refusal(capsys, f"cannot hold '{name}'", *flags)
        flags += ["--without", name]
    export(*flags[:5], "--task-column", "seed", *flags[7:])
    names = {"observation.a.b": ("a", "b"), "observation.a.b_": "a.b", "observation.step_": "step"}
    for frame, step in frames_beside(ours):
        assert frame["task"] == step["id"][-1]
        assert frame["observation.words"] == step["words"] and frame["task.id"] == step["id"]
        for name, key in (names | {name: name for name in ("bfloat16", "float16", "int16", "bool", "odd")}).items():
            assert torch.equal(frame[name].float().flatten(), step[key].float().flatten())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--task TEXT or --task-column"),
        (["--task-column", "goal"], "must be one of"),
        (["--task=x", "--fps=2.5"], "whole"),
    ],
)
def test_what_is_missing_is_named(flags, message, capsys):
    dc.record(Camera, tasks=[{"seed": 0}], output="out", launcher="mp")
    assert refusal(capsys, message, *FLAGS, *flags)
