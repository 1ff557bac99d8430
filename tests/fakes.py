"""Envs and policies whose data tells where it came from."""

import os
import secrets
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import NonTensorData, TensorDict

import distcollect as dc


class Count(gymnasium.Env):
    """The observation is 1 after reset and rises by 1; the reward is 1; it terminates on step `length`."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def __init__(self, length=3, delay=0):
        self.length, self.delay = length, delay

    def observe(self):
        return np.array([self.count], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 1
        return self.observe(), {"count": 1}

    def step(self, action):
        assert self.count <= self.length, "stepped after the episode's end"
        if self.delay:
            time.sleep(self.delay)
        self.count += 1
        return self.observe(), 1.0, self.count > self.length, False, {"count": self.count, "note": f"n{self.count}"}

    def set_length(self, length):
        self.length, old = length, self.length
        return old

    def pid(self):
        return os.getpid()

    def threads(self):
        return torch.get_num_threads(), os.sched_getaffinity(0)


class Anything(gymnasium.Space):
    def contains(self, x):
        return True


def objects(count):
    return {"text": f"step {count}", "record": {"count": count, "list": [count] * count}, "nothing": None}


class Wordy(Count):
    """Adds a string, a dict that it edits in place, None and a ragged array to each observation."""

    observation_space = spaces.Dict(
        observation=Count.observation_space,
        text=spaces.Text(20),
        record=Anything(),
        nothing=Anything(),
        ragged=spaces.Sequence(spaces.Discrete(9), stack=True),
    )

    def observe(self):
        record = self.record = self.record if self.count > 1 else {}
        record.update(objects(self.count)["record"])
        return {
            **objects(self.count),
            "record": record,
            "observation": super().observe(),
            "ragged": np.arange(self.count),
        }


class Stamped(Count):
    """Observes [a number of its own, steps in its life, count, a random draw]. It hangs once when told to by a file."""

    observation_space = spaces.Box(0, 2**62, (4,), np.int64)

    def __init__(self, length=7, delay=0.001):
        super().__init__(length, delay)
        self.name, self.steps = secrets.randbits(60), 0

    def observe(self):
        return np.array([self.name, self.steps, self.count, self.np_random.integers(2**60)])

    def step(self, action):
        if Path(f"hang-{os.getpid()}").exists():
            time.sleep(1e6)
        self.steps += 1
        return super().step(action)


class Breaks(Count):
    def step(self, action):
        if self.count == 5:
            Path("raised-at").write_text(str(time.time()))
            raise ZeroDivisionError("the env broke on step 5")
        return super().step(action)


class CountTD(dc.EnvBase):
    """`Count` as a TensorDict env, one for each of `lengths`, with its state in a nested key."""

    def __init__(self, lengths=3):
        self.lengths = torch.as_tensor(lengths)[..., None]
        super().__init__(batch_size=self.lengths.shape[:-1])
        number = dc.UnboundedContinuousTensorSpec(self.lengths.shape)
        self.observation_spec = dc.CompositeSpec(observation=number, shape=self.batch_size)
        self.state_spec = dc.CompositeSpec({("state", "count"): number}, shape=self.batch_size)
        self.action_spec = number

    def _state(self, count):
        return TensorDict({"observation": count, "state": {"count": count}}, self.batch_size)

    def _reset(self, td):
        return self._state(torch.ones(self.lengths.shape))

    def _step(self, td):
        count = td["state", "count"] + 1
        return self._state(count).update({"reward": torch.ones_like(count), "done": count > self.lengths})

    def _set_seed(self, seed):
        pass


class ObjectCounter(dc.EnvBase):
    """Counts steps in a Python int, and repeats its action, a string, in the next observation."""

    def __init__(self):
        super().__init__()
        self.observation_spec = dc.CompositeSpec(heard=dc.NonTensorSpec())
        self.state_spec = dc.CompositeSpec(counter=dc.NonTensorSpec())
        self.action_spec = dc.NonTensorSpec(example_data="go")

    def _reset(self, td):
        return TensorDict(counter=NonTensorData(0), heard=NonTensorData(None))

    def _step(self, td):
        return TensorDict(
            counter=NonTensorData(td["counter"] + 1), heard=NonTensorData(td["action"]), reward=torch.zeros(1)
        )

    def _set_seed(self, seed):
        pass


class Const(torch.nn.Module):
    """Its action is its one parameter."""

    def __init__(self, value=0.0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([value]))

    def forward(self, observation):
        return self.weight.expand(*observation.shape[:-1], 1)


def echo(td):
    return td.set("action", td["observation"])


def remember(td):
    """Counts its steps in its recurrent state, and acts with that count."""
    steps = td.get("steps", torch.zeros(*td.batch_size, 1))
    return td.set("action", steps).set(("next", "steps"), steps + 1)


def cartpole():
    return dc.GymEnv("CartPole-v1")


class Sampler(torch.nn.Module):
    """A stochastic CartPole policy that also writes a log-probability."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 8).reshape(4, 2))

    def forward(self, td):
        distribution = torch.distributions.Categorical(logits=td["observation"] @ self.weight)
        action = distribution.sample()
        return td.set("action", action).set("log_prob", distribution.log_prob(action))
