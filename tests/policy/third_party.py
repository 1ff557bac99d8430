"""The env of the tests that compare third-party policies and transforms. Nodes import this without pytest."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces


class Walk(gymnasium.Env):
    """Moves by its actions, for episodes of 4, 6, 5, 4... steps, whatever the seed.

    It seeds torch at each reset and step, so a policy draws the same noise in every loop that calls it correctly.
    """

    def __init__(self, *, discrete=False, offset=0, dtype=np.float32, form="vector"):
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (2,), np.float32)
        vector = spaces.Box(-np.inf, np.inf, (3,), dtype)
        self.observation_space = {
            "vector": vector,
            "dict": spaces.Dict(place=vector, speed=vector),
            "pixels": spaces.Dict(observation=vector, pixels=spaces.Box(0, 255, (8, 8, 3), np.uint8)),
        }[form]
        self.episode, self.dtype, self.form = offset, dtype, form

    def observe(self):
        torch.manual_seed(100 * self.episode + self.steps)
        vector = np.array([*self.place, self.steps / 4], self.dtype)
        if self.form == "dict":
            return {"place": vector, "speed": -vector}
        if self.form == "pixels":
            return {"observation": vector, "pixels": (np.arange(192).reshape(8, 8, 3) + self.steps).astype(np.uint8)}
        return vector

    def reset(self, *, seed=None, options=None):
        self.place, self.steps = np.array([0.1 * self.episode, -0.2]), 0
        return self.observe(), {}

    def step(self, action):
        self.place, self.steps = self.place + action - 0.3, self.steps + 1
        observation, ended = self.observe(), self.steps == (4, 6, 5)[self.episode % 3]
        self.episode += ended
        return observation, float(self.place.sum()), ended and self.steps != 5, ended and self.steps == 5, {}
