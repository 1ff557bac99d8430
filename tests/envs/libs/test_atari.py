"""The emulator is stepped directly, and gives just what gymnasium's `step` gives."""

import gymnasium
import numpy as np
import pytest
import torch

import distcollect as dc
from tests.helpers import assert_equal, collector, rows

GAMES = ["Pong", "Breakout", "MsPacman", "Riverraid", "Enduro", "Qbert", "Seaquest"]


def game(name, **options):
    """With sticky actions, and episodes that end within a fragment."""
    options = {"frameskip": 4, "repeat_action_probability": 0.25, "max_num_frames_per_episode": 500} | options
    return gymnasium.make(f"ale_py:ALE/{name}-v5", **options)


def through_gymnasium(name, **options):
    return gymnasium.Wrapper(game(name, **options))


def first_action(td):
    return td.set("action", td["pixels"].sum() % 3)


def run(kind, factory, policy=None, **options):
    with collector(kind, [factory], policy, frames=100, batches=2, seed=1, **options) as running:
        return list(running), running.pop_episodes()


def assert_same(first, second):
    for ours, theirs in zip(first[0], second[0], strict=True):
        assert_equal(ours.reshape(theirs.shape), theirs)
    assert first[1] == second[1]


@pytest.mark.full
@pytest.mark.parametrize("name", GAMES)
def test_palette_indices_give_the_same_pixels(name):
    ours = run("dist-sync", lambda: game(name))
    assert_same(ours, run("in-process", lambda: through_gymnasium(name)))
    assert ours[1][0]["info"]["episode_frame_number"] > 0


@pytest.mark.full
@pytest.mark.parametrize("policy", [None, first_action])
def test_screens_that_are_drawn_into_the_tape_are_the_same(policy):
    options = {"frameskip": 1, "max_num_frames_per_episode": 70}
    assert_same(
        *(run("in-process", lambda m=make: m("Breakout", **options), policy) for make in (game, through_gymnasium))
    )


@pytest.mark.full
@pytest.mark.parametrize("excluded", [[], ["pixels"], [("next", "pixels")]])
def test_each_game_of_a_batch_of_envs_has_its_own_colours(excluded):
    def batch_of(make):
        options = {"render_mode": "rgb_array", "full_action_space": True}
        games = [lambda name=name: dc.GymWrapper(make(name, **options), from_pixels=True) for name in GAMES[:2]]
        return dc.SerialEnv(2, games)

    options = {"exclude_keys": excluded, "reset_at_each_iter": True, "max_frames_per_traj": 30}
    ours = run("dist-sync", batch_of(game), **options)
    assert_same(ours, run("in-process", batch_of(through_gymnasium), **options))
    pong, breakout = rows(ours[0][0])
    assert not torch.equal(*(each.get("pixels", each["next"].get("pixels", None)) for each in (pong, breakout)))


@pytest.mark.full
@pytest.mark.parametrize(
    ("make", "is_direct"),
    [
        (lambda: dc.GymEnv("ALE/Pong-v5"), True),
        (lambda: dc.GymEnv("ALE/Pong-v5", from_pixels=True, frame_skip=4), True),
        (lambda: dc.GymEnv("ALE/Pong-v5", obs_type="grayscale"), False),
        (lambda: dc.GymEnv("ALE/Pong-v5", info_keys=["lives"]), False),
        (lambda: dc.GymEnv("ALE/Pong-v5", max_episode_steps=5), False),
        (lambda: dc.GymWrapper(game("Pong", frameskip=(2, 5))), False),
        (lambda: dc.GymWrapper(game("Pong", continuous=True)), False),
        (lambda: dc.GymWrapper(gymnasium.wrappers.TransformObservation(game("Pong"), np.invert, None)), False),
    ],
)
def test_anything_else_goes_through_gymnasium(make, is_direct):
    assert bool(make().palette_keys) == is_direct
