"""Calls the policy on a tape's observations, and records what it writes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from distcollect.arrays import Arrays, as_key, from_rows, leaves, nest, own_copy, show, to_rows
from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.base import FLAGS, REWARD, blank
from distcollect.envs.tape import Tape
from distcollect.policies import Policy, RandomPolicy, as_tensordict_policy, missing_dimensions

IS_INIT, STEP_COUNT = ("is_init",), ("step_count",)
_OURS = {*FLAGS, *(("next", *key) for key in (*FLAGS, REWARD))}


class Actor:
    def __init__(self, env: ArrayEnv, policy: Policy | None, device: torch.device, counts_steps: bool) -> None:
        self._env, self._device, self._counts_steps = env, device, counts_steps
        self._size = tuple(env.batch_size)
        self._action_key = as_key(env.action_key)
        self._random_spec = env.action_spec
        if type(policy) is RandomPolicy:
            self._random_spec, policy = policy.action_spec, None
        self._policy = None if policy is None else as_tensordict_policy(policy, list(env.fields), self._action_key)
        self.wants_is_init = IS_INIT in map(as_key, getattr(policy, "in_keys", ())) and IS_INIT not in env.fields
        self.always_random = policy is None
        #: What the policy wrote, and its recurrent inputs: [rows, steps, ...].
        self.columns: Arrays = {}
        self._outputs: Arrays = {}
        self._state: Arrays = {}

    def draw(self, tape: Tape, age: np.ndarray) -> Any:
        """Random actions for the whole tape, decoded, with time first."""
        spec = self._random_spec
        one_env = tuple(spec.shape) == tuple(self._env.action_spec.shape[len(self._size) :])
        value = spec.rand((tape.steps, *(self._size if one_env else missing_dimensions(spec, self._size))))
        drawn = leaves(nest({self._action_key: value}, ()))
        shape = (tape.steps, *self._size)
        actions = {
            key: to_rows(key, leaf, shape).reshape(tape.steps, tape.rows, *leaf.shape[len(shape) :]).swapaxes(0, 1)
            for key, leaf in drawn
        }
        if self.always_random:
            self.columns = actions
        else:
            if not self.columns:
                self.act(tape, 0, age)  # to learn the keys that it writes
            for column in (*self.columns.values(), *self._state.values()):
                column[...] = blank((), column.dtype)
            self._env.decode.rewrite(actions, self.columns)
        return self._env.decode({key: self.columns[key].swapaxes(0, 1) for key in actions}, 2)

    def act(self, tape: Tape, t: int, age: np.ndarray) -> Any:
        """The decoded actions for step `t`. At step 0 of the tape, each row's episode was `age` steps old."""
        assert self._policy is not None
        inputs = {key: tape.read(key, slice(None), t) for key in tape.obs}
        for key, value in self._state.items():
            self.columns[key][:, t] = value
            inputs[key] = own_copy(value)
        if self.wants_is_init:
            inputs[IS_INIT] = (age + t == 0)[:, None]
        if self._counts_steps:
            inputs[STEP_COUNT] = (age + t)[:, None]
        td = from_rows(inputs, self._size)
        if self._device.type != "cpu":
            td = td.to(self._device)
        result = self._policy(td)
        if not isinstance(result, TensorDictBase):
            if result is not None:
                raise TypeError(
                    f"the policy returned a {type(result).__name__}: it must return a TensorDict, "
                    "or be a plain nn.Module from observation to action"
                )
            result = td
        written = {
            key: to_rows(key, value, self._size)
            for key, value in leaves(result)
            if key not in inputs and key not in _OURS
        }
        actions = self._env.decode(written)
        if not self.columns:
            self._allocate(tape, written)
        self._record(t, written)
        return actions

    def _allocate(self, tape: Tape, written: Arrays) -> None:
        for key, value in list(written.items()):
            if key[0] == "collector":
                raise ValueError(f"the policy wrote {show(key)}, but 'collector' is for the collector's own entries")
            self.columns[key] = blank((tape.rows, tape.steps, *value.shape[1:]), value.dtype)
            if key[0] == "next":
                self.columns.setdefault(key[1:], blank(self.columns[key].shape, value.dtype))
                self._state[key[1:]] = value
        for key in self._state.keys() & written.keys():  # a first state of its own; from now on it is an input
            self.columns[key][:, 0] = written.pop(key)
        self._outputs = {key: self.columns[key] for key in written}

    def _record(self, t: int, written: Arrays) -> None:
        if written.keys() != self._outputs.keys():
            changed = ", ".join(map(show, sorted(written.keys() ^ self._outputs.keys())))
            raise ValueError(f"the policy must write the same keys on every step, but wrote {changed} on some only")
        for key, column in self._outputs.items():
            value = written[key]
            if value.shape[1:] != column.shape[2:] or value.dtype != column.dtype:
                raise ValueError(
                    f"the policy wrote {show(key)} with shape {list(column.shape[2:])} and dtype {column.dtype}, "
                    f"and later with shape {list(value.shape[1:])} and dtype {value.dtype}"
                )
            column[:, t] = own_copy(value) if value.dtype.kind == "O" else value
        for key in self._state:
            self._state[key] = own_copy(written[("next", *key)])

    def restart(self, rows: Any) -> None:
        """Clear the recurrent state of rows that start a new trajectory."""
        for value in self._state.values():
            value[rows] = blank((), value.dtype)
