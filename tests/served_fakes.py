"""An env and policies in which any wrong row shows, and the plain loop that plays them."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import NonTensorData, TensorDict

from tests.episode_fakes import episodes_of

SERVED = {"inference": "node"}


class Drift(gymnasium.Env):
    """Each action moves the state for the rest of the episode, whose length comes from its seed."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def __init__(self, lengths=(1, 2, 5, 7, 11), delay=0):
        self.lengths, self.delay = lengths, delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.state = self.np_random.choice(self.lengths), self.np_random.normal(size=3).astype(np.float32)
        return self.state, {}

    def step(self, action):
        assert action.shape == (2,)
        time.sleep(self.delay * self.np_random.random())
        self.left -= 1
        self.state = (0.5 * self.state + np.append(action, self.np_random.normal())).astype(np.float32)
        return self.state, float(self.state[0]), self.left == 0, False, {}

    def pid(self):
        return os.getpid()


class Pilot(torch.nn.Module):
    """A deterministic policy with recurrent state, which also reads `is_init`, an earlier output and an instruction.

    It records the number of rows in its call. With a `horizon` it writes chunks.
    """

    def __init__(self, horizon=None, delay=0):
        super().__init__()
        self.horizon, self.delay, self.gain = horizon, delay, 1.0
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.cell, self.head = torch.nn.GRUCell(3, 4), torch.nn.Linear(4, 2 * (horizon or 1))

    def forward(self, td):
        time.sleep(self.delay)
        size, seen = td.batch_size, td["observation"]
        zeros = seen.new_zeros(*size, 1)
        words = td["instruction"] if "instruction" in td else np.full(size, "").tolist()
        letters = torch.tensor(np.vectorize(len)(np.array(words, object))).to(seen)[..., None]
        inputs = (seen + letters / 10 + td["is_init"]).reshape(-1, 3)
        hidden = self.cell(inputs, td.get("hidden", zeros.expand(*size, 4)).reshape(-1, 4)).reshape(*size, 4)
        td["next", "hidden"], td["calls"] = hidden, td.get("calls", zeros) + 1
        action = self.gain * self.head(hidden) + td["calls"] / 100
        td["action"] = action.unflatten(-1, (self.horizon, 2)) if self.horizon else action
        td["rows"] = torch.full(size, size.numel(), device=seen.device)
        return td


def tasks(count):
    return [{"seed": seed, "instruction": "go " * (seed % 4)} for seed in range(count)]


@torch.no_grad()
def plain_steps(env, policy, *, seed, instruction=None, chunk=1, before_step=lambda step: False):
    """The steps of one episode after another. `before_step` may change the policy, and then returns True."""
    observation, kept, queue, is_init, number = env.reset(seed=seed)[0], {}, [], True, 0
    while True:
        if before_step(number) or not queue:
            td = TensorDict(observation=torch.tensor(observation)[None], batch_size=[1]).update(kept)
            td["is_init"] = torch.tensor([[is_init]])
            if instruction is not None:
                td["instruction"] = torch.stack([NonTensorData(instruction)])
            policy(td)
            kept = {"hidden": td["next", "hidden"], "calls": td["calls"]}
            queue = list(enumerate(td["action"][0, :chunk] if policy.horizon else td["action"]))
        chunk_step, action = queue.pop(0)
        step = {"observation": torch.tensor(observation), "action": action, "calls": kept["calls"][0]}
        observation, _, is_init, _, _ = env.step(action.numpy())
        step |= {("next", "hidden"): kept["hidden"][0], ("next", "done"): torch.tensor([is_init])}
        yield TensorDict(step | ({("collector", "chunk_step"): torch.tensor(chunk_step)} if policy.horizon else {}))
        number += 1
        if is_init:
            observation, kept, queue = env.reset()[0], {}, []


def assert_same_steps(recorded, steps, *, exact=False):
    expected = torch.stack([next(steps) for _ in range(len(recorded))])
    for key, values in expected.items(True, True):
        tolerance = 0 if exact else 1e-4
        torch.testing.assert_close(recorded[key], values, rtol=tolerance, atol=tolerance, msg=lambda m: f"{key}: {m}")  # noqa: B023


def assert_plain_episodes(batch, given_tasks, policy, *, env=None, chunk=1, exact=False):
    """Each episode of a padded batch is whole, and is what a plain loop plays for its task."""
    for episode in episodes_of(batch):
        steps = plain_steps(env or Drift(), policy, chunk=chunk, **given_tasks[episode["collector", "task_id"][0]])
        assert_same_steps(episode, steps, exact=exact)
        assert episode["next", "done"][-1]


def wait_at(gate):
    """Say that this process has come here, and wait until the test opens the gate."""
    Path(f"at-{gate}").touch()
    while not Path(f"open-{gate}").exists():
        time.sleep(0.01)
