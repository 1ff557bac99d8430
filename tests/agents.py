"""Envs with groups of agents, whose data can be worked out by hand."""

import numpy as np
import torch
from tensordict import TensorDict

import distcollect as dc
from distcollect.data.keys import NEXT_TERMINATED, NEXT_TRUNCATED
from distcollect.data.schema import Field, Role
from distcollect.envs.native import NativeEnv

SIZES = {"red": 3, "blue": 2}
CHOICES = 4


def state(count, size):
    """What a group sees after `count` steps. Its first agent leaves on the second step, and is then allowed nothing.

    Agent i may take the actions `count + i` and the one after it, modulo `CHOICES`.
    """
    present = (np.arange(size) > 0) | (count < 2)
    allowed = (np.arange(CHOICES) - count - np.arange(size)[:, None]) % CHOICES < 2
    observation = np.full((size, 1), count, np.float32)
    return {"observation": observation, "mask": present, "action_mask": allowed & present[:, None]}


def outcome(count, action, length):
    """What the step that leads to `count` gives. An agent is paid one more than its action."""
    before, after = (state(each, len(action))["mask"][:, None] for each in (count - 1, count))
    return {"reward": ((action[:, None] + 1) * before).astype(np.float32), "done": ~after | (count == length)}


def set_specs(env):
    def bools(*shape):
        return dc.DiscreteTensorSpec(2, shape, dtype=torch.bool)

    env.action_key, env.observation_spec, env.action_spec = (), dc.CompositeSpec(), dc.CompositeSpec()
    for group, size in env.sizes.items():
        seen = dc.UnboundedContinuousTensorSpec((size, 1))
        env.observation_spec[group] = dc.CompositeSpec(
            observation=seen, mask=bools(size), action_mask=bools(size, CHOICES), shape=(size,)
        )
        env.action_spec[group] = dc.CompositeSpec(action=dc.DiscreteTensorSpec(CHOICES, (size,)), shape=(size,))


class TeamsTD(dc.EnvBase):
    """It declares no rewards or flags, gives its groups only "done", and has no root reward."""

    def __init__(self, length=5, sizes=SIZES):
        super().__init__()
        self.length, self.sizes = length, sizes
        set_specs(self)

    def _reset(self, td):
        return TensorDict({group: state(0, size) for group, size in self.sizes.items()})

    def _step(self, td):
        result = {}
        for group, size in self.sizes.items():
            assert td[group].batch_size == (size,)
            count = int(td[group, "observation"][0]) + 1
            result[group] = state(count, size) | outcome(count, td[group, "action"].numpy(), self.length)
        return TensorDict(result | {"done": torch.tensor([count == self.length])})

    def _set_seed(self, seed):
        pass


class TeamsArray(NativeEnv):
    """The same game, written straight into the tape."""

    def __init__(self, length=5, sizes=SIZES):
        super().__init__()
        self.length, self.sizes = length, sizes
        set_specs(self)

    def _outcome_fields(self):
        fields = dict.fromkeys([NEXT_TERMINATED, NEXT_TRUNCATED], super()._outcome_fields()[NEXT_TERMINATED])
        for group, size in self.sizes.items():
            for name in ("reward", "done", "terminated", "truncated"):
                dtype, role = ("f4", Role.REWARD) if name == "reward" else ("?", Role.FLAG)
                fields["next", group, name] = Field(shape=(size, 1), dtype=np.dtype(dtype), role=role, batch_dims=1)
        return fields

    def _set_seed(self, seed):
        pass

    def _observe(self, tape, row, t):
        for group, size in self.sizes.items():
            for name, value in state(self.count, size).items():
                tape.put((group, name), row, t, value)

    def reset_into(self, tape, t, rows, row_offset):
        self.count = 0
        self._observe(tape, row_offset, t)

    def step_into(self, tape, t, actions, row_offset):
        self.count += 1
        self._observe(tape, row_offset, t + 1)
        for group in self.sizes:
            given = outcome(self.count, actions[group, "action"][row_offset], self.length)
            for name, value in (given | {"terminated": given["done"]}).items():
                tape.outcomes["next", group, name][row_offset, t] = value
        tape.terminated[row_offset, t] = self.count == self.length
        return (row_offset,) if self.count == self.length else ()


def first_legal(td):
    """A policy that needs each group's batch size to end in its agents."""
    for group in SIZES.keys() & td.keys():
        agents = td[group]
        assert agents.batch_size == (*td.batch_size, SIZES[group])
        agents["action"] = agents["action_mask"].int().argmax(-1)
        agents["value"] = torch.ones(*agents.batch_size, 1)
    return td


def assert_follows_the_rules(batch, *, length=5, cut_at=None, sizes=SIZES):
    """Check every step of a batch. `cut_at` is the count at which the collector cuts episodes."""
    for group, size in sizes.items():
        assert batch[group].batch_size == batch["next", group].batch_size == (*batch.batch_size, size)
        assert "reward" not in batch[group]
    steps = batch.reshape(-1)
    if ("collector", "mask") in steps.keys(True):
        steps = steps[steps["collector", "mask"]]
    for step in steps.unbind(0):
        for group, size in sizes.items():
            before, after = step[group], step["next", group]
            count = int(after["observation"][0])
            is_cut = count == cut_at and count != length
            expected = state(count, size) | outcome(count, before["action"].numpy(), length)
            ended = expected["done"]
            expected |= {"terminated": ended, "truncated": ~ended & is_cut, "done": ended | is_cut}
            for name, value in expected.items():
                assert after[name].tolist() == value.tolist(), (group, name, count)
            for name, value in state(count - 1, size).items():
                assert before[name].tolist() == value.tolist(), (group, name, count)
            assert torch.equal(before["action_mask"][range(size), before["action"]], before["mask"])
        assert step["next", "terminated"].item() == (count == length) and step["next", "truncated"].item() == is_cut
