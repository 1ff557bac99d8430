"""The input "prev_reward": the reward of the step before, and 0 on an episode's first step."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from distcollect.data.arrays import Arrays, Key, format_key
from distcollect.data.keys import PREV_REWARD
from distcollect.data.schema import Role, Schema
from distcollect.loop.tape import Tape


def reward_keys(schema: Schema) -> dict[Key, Key]:
    """For each previous reward that the env does not give itself, the key of the reward that it repeats."""
    rewards = {key[1:-1] + PREV_REWARD: key for key, field in schema.per_step.items() if field.role is Role.REWARD}
    return {key: reward for key, reward in rewards.items() if key not in schema.fields}


class PreviousRewards:
    """Those of an env with this `schema` that the policy reads."""

    def __init__(self, schema: Schema, *, keys: Sequence[Key], rows: int) -> None:
        self._rewards = {key: reward_keys(schema)[key] for key in keys}
        self.fields = {
            key: dataclasses.replace(schema.fields[reward], role=Role.INFO) for key, reward in self._rewards.items()
        }
        #: Each row's last reward on the tape before this one, and in the recording before this one. They differ where
        #: a recording leaves steps out.
        self._before_tape = {key: np.zeros((rows, *each.shape), each.dtype) for key, each in self.fields.items()}
        self._before_recording = dict(self._before_tape)

    def inputs(self, tape: Tape, t: int, *, starts: np.ndarray) -> Arrays:
        """For step `t`, on which the rows of `starts` begin an episode."""
        inputs = {key: self._paid(key, tape, t - 1) if t else each.copy() for key, each in self._before_tape.items()}
        for values in inputs.values():
            values[starts] = 0
        return inputs

    def leave(self, tape: Tape, t: int) -> None:
        """Step `t` was the tape's last."""
        self._before_tape = {key: self._paid(key, tape, t) for key in self._rewards}

    def _paid(self, key: Key, tape: Tape, t: int) -> np.ndarray:
        rewards = tape.outcomes[self._rewards[key]][:, t].copy()
        if rewards.shape[1:] != self.fields[key].shape:
            raise ValueError(
                f"{format_key(key)} is for a reward that is one number, but the env's has shape "
                f"{list(rewards.shape[1:])}: have a wrapper add it to the observation"
            )
        return rewards

    def columns(self, columns: Arrays, *, starts: np.ndarray) -> Arrays:
        """What to add to the `columns` of a recording. `starts` is [rows, steps]."""
        added = {}
        for key, reward in self._rewards.items():
            rewards, before = columns[reward], self._before_recording[key]
            added[key] = np.concatenate([before[: len(rewards), None], rewards[:, :-1]], axis=1)
            added[key][starts] = 0
            self._before_recording[key] = rewards[:, -1].copy()
        return added
