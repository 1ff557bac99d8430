"""Images of whole episodes, which are unpacked straight into a batch whose memory has been used before."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch

import distcollect as dc
from tests.helpers import sampled

LENGTHS = [70, 3, 9, 1, 5, 2, 66, 4, 1, 30, 65, 2]


def screen(length, step):
    pixels = np.full((64, 64, 3), length, np.uint8)
    pixels[step % 64, :5] = step + 1
    return pixels


class Screen(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        count=gymnasium.spaces.Box(0, 99, (1,)), screen=gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    )
    action_space = gymnasium.spaces.Discrete(2)

    def show(self):
        return {"count": np.float32([self.count]), "screen": screen(self.length, self.count)}

    def reset(self, *, seed=None, options=None):
        self.length, self.count = (options or {}).get("length", 1), 0
        return self.show(), {}

    def step(self, action):
        self.count += 1
        return self.show(), 0.0, self.count == self.length, False, {}


@pytest.mark.parametrize("exclude_keys", sampled([[], ["screen"], [("next", "screen")]], [[]]))
@pytest.mark.parametrize("traj_format", ["padded", "cat"])
@pytest.mark.parametrize(("rows", "compression"), [(1, "zstd"), (3, "zstd"), (3, None)])
def test_each_episode_lies_in_its_place_and_padding_is_zero(rows, compression, traj_format, exclude_keys):
    with dc.DistributedSyncDataCollector(
        [lambda: dc.SerialEnv(rows, Screen)],
        launcher="mp",
        trajs_per_batch=4,
        tasks=[{"options": {"length": length}} for length in LENGTHS],
        traj_format=traj_format,
        compression=compression,
        exclude_keys=exclude_keys,
    ) as collector:
        for first in range(0, len(LENGTHS), 4):
            batch = next(collector)
            keys = {key: ahead for ahead, key in enumerate(["screen", ("next", "screen")]) if key not in exclude_keys}
            assert [key for key in batch.keys(True, True) if "screen" in key] == list(keys)
            for key, ahead in keys.items():
                episodes = [
                    torch.tensor(np.array([screen(length, step + ahead) for step in range(length)]))
                    for length in LENGTHS[first : first + 4]
                ]
                join = torch.cat if traj_format == "cat" else lambda each: torch.nn.utils.rnn.pad_sequence(each, True)
                assert torch.equal(batch[key], join(episodes))
                batch[key].fill_(255)
            del batch


@pytest.mark.full
def test_atari_episodes_that_were_recorded_as_indices_equal_a_plain_loops():
    plain = gymnasium.make("ale_py:ALE/Breakout-v5", frameskip=4, max_num_frames_per_episode=600)
    with dc.DistributedSyncDataCollector(
        [lambda: dc.GymEnv("ALE/Breakout-v5", frame_skip=4, max_num_frames_per_episode=600)],
        launcher="mp",
        trajs_per_batch=3,
        tasks=[{"seed": seed} for seed in range(3)],
    ) as collector:
        batch = next(collector)
    for seed, episode in enumerate(batch):
        seen = plain.reset(seed=seed)[0]
        for step in itertools.compress(episode, episode["collector", "mask"]):
            assert np.array_equal(step["pixels"], seen)
            seen, _, terminated, truncated, _ = plain.step(int(step["action"].argmax()))
            assert np.array_equal(step["next", "pixels"], seen)
            assert (step["next", "terminated"].item(), step["next", "truncated"].item()) == (terminated, truncated)
        assert terminated or truncated
    assert batch["next", "truncated"].any()
