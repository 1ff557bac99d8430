"""Envs, a policy and a training loop for the tests of whole episodes."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict

import distcollect as dc
from tests.helpers import assert_equal

WORKER_ID = ("collector", "worker_id")


class Dice(gymnasium.Env):
    """Draws each episode's length from `lengths`, unless the options give one. It observes [length, count, a draw].

    An episode of odd length is terminated, and one of even length truncated. The option "fate" ends the process on the
    episode's last step: "dies" always, and "dies once" only the first time. "raises" raises there.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def __init__(self, lengths=(1, 2, 3, 6, 9), delay=0, bonus=0):
        self.lengths, self.delay, self.bonus, self.steps = lengths, delay, bonus, 0

    def observe(self):
        return np.array([self.length, self.count, self.np_random.random()], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length, self.count = int(self.np_random.choice(self.lengths)), 0
        self.length, self.fate = (options or {}).get("length", self.length), (options or {}).get("fate")
        return self.observe(), {"count": 0}

    def step(self, action):
        assert self.count < self.length, "stepped after the episode's end"
        if self.delay:
            time.sleep(self.delay)
        self.count, self.steps = self.count + 1, self.steps + 1
        is_over = self.count == self.length
        if is_over and self.fate:
            self.meet_fate()
        info = {"count": self.count, "note": f"n{self.count}", "inner": {"length": self.length}, "array": np.ones(2)}
        reward = float(self.np_random.integers(10) + self.bonus)
        return self.observe(), reward, is_over and self.length % 2 == 1, is_over and self.length % 2 == 0, info

    def meet_fate(self):
        if self.fate == "raises":
            raise ZeroDivisionError("the env broke")
        if self.fate == "dies" or not Path("died").exists():
            Path("died").touch()
            os._exit(1)

    def set_bonus(self, bonus):
        self.bonus = float(bonus)
        return self.bonus

    def steps_taken(self):
        return self.steps


def first_draw(seed):
    return float(Dice().reset(seed=seed)[0][2])


def episodes_of(batch):
    """A padded batch's episodes, without their padding."""
    return [row[: int(row["collector", "mask"].sum())] for row in batch.unbind(0)]


def column(batch, *key):
    """An entry on the first step of each episode of a padded batch."""
    return batch[key][:, 0].tolist()


class Learner(torch.nn.Module):
    """A sampling CartPole policy with recurrent state, and with a buffer that it changes itself."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 8).reshape(4, 2))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, td):
        self.calls += 1
        memory = td.get("memory", torch.zeros(*td.batch_size, 2))
        logits = td["observation"] @ self.weight + memory
        td["action"] = torch.distributions.Categorical(logits=logits).sample()
        td["calls"] = self.calls.expand(td.batch_size).clone()
        td["noise"] = torch.tensor(np.random.random(td.batch_size))
        td["next", "memory"] = logits / 4
        return td

    def learn(self, batch):
        """One step of REINFORCE."""
        mask = batch["collector", "mask"]
        scores = torch.log_softmax(batch["observation"] @ self.weight + batch["memory"], -1)
        log_prob = scores.gather(-1, batch["action"].reshape(*mask.shape, -1)[..., -1:])[..., 0]
        returns = mask.sum(1, keepdim=True).float()
        [gradient] = torch.autograd.grad(((returns - returns.mean()) * log_prob)[mask].mean(), self.weight)
        self.weight.data += gradient


def four_cartpoles():
    return dc.SerialEnv(4, lambda: dc.GymEnv("CartPole-v1", categorical_action_encoding=True))


def training_collector(cls, nodes, policy, **options):
    """`nodes` is None for the in-process collector."""
    envs = four_cartpoles if nodes is None else [four_cartpoles] * nodes
    return cls(envs, policy, trajs_per_batch=10, seed=7, **options)


def train(running, policy, batches, *, before_batch=lambda index: None):
    """Train and push on every batch. Returns the batches, each with the episode log less its workers."""
    results = []
    for index in range(batches):
        before_batch(index)
        batch = next(running)
        log = [{name: each[name] for name in each if name != "worker_id"} for each in running.pop_episodes()]
        results.append((TensorDict(batch.exclude(WORKER_ID).to_dict(), batch.shape), log))
        policy.learn(batch)
        running.update_policy_weights_()
    return results


def train_in_process(batches):
    policy = Learner()
    with training_collector(dc.SyncDataCollector, None, policy) as running:
        return train(running, policy, batches)


def assert_same_training(results, expected):
    for (batch, log), (expected_batch, expected_log) in zip(results, expected, strict=True):
        assert_equal(batch, expected_batch)
        assert log == expected_log
