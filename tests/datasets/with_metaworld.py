"""The Meta-World example against a plain loop: `make test-metaworld`."""

import re

import gymnasium
import numpy as np
import pytest
from metaworld.policies import ENV_POLICY_MAP

import distcollect as dc
from tests.helpers import ROOT, python

EPISODES = 4


def play(name, seed):
    """In an env of its own, so that no episode can depend on another."""
    env = gymnasium.make("Meta-World/MT1", env_name=name, seed=0, terminate_on_success=True)
    env.unwrapped.seed(seed)
    observations, expert, has_ended = [env.reset(seed=seed)[0].copy()], ENV_POLICY_MAP[name](), False
    while not has_ended:
        observation, _, terminated, truncated, info = env.step(expert.get_action(observations[-1].copy()))
        observations.append(observation.copy())
        has_ended = terminated or truncated
    return np.array(observations), info["success"]


@pytest.mark.timeout(1800)
@pytest.mark.filterwarnings("ignore")
def test_each_episode_and_success_is_a_plain_loops():
    command = [ROOT / "examples/record_metaworld.py", "--output=out"]
    python(*command, "--episodes=1", "--names", "push-v3", "door-open-v3")
    output, dataset = python(*command, f"--episodes={EPISODES}").stdout, dc.EpisodeDataset("out")
    assert len(dataset) == 50 * EPISODES
    successes = dict.fromkeys(ENV_POLICY_MAP, 0)
    for episode, row in zip(dataset, dataset.summary.to_pylist(), strict=True):
        observations, success = play(row["name"], row["seed"])
        assert np.array_equal(episode["observation"], observations[:-1]), row["task_id"]
        assert np.array_equal(episode["next", "observation"], observations[1:]) and row["last_success"] == success
        successes[row["name"]] += success / EPISODES
    assert {name: float(mean) for name, mean in re.findall(r"(\S+-v3) +\d+ +(\S+)", output)} == successes
    print(f"{sum(successes.values()) * EPISODES:g} of {len(dataset)} succeeded")
