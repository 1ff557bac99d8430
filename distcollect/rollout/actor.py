"""Calls the policy on a tape's observations, and records what it writes."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule

from distcollect.arrays import Arrays, Key, as_key, leaves, nest, own_copy, show, to_rows, to_tensor
from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.base import FLAGS, IS_INIT, REWARD, blank
from distcollect.envs.tape import Tape
from distcollect.policies import (
    Policy,
    RandomPolicy,
    as_tensordict_policy,
    asks_for,
    missing_dimensions,
    require_passed_on,
)
from distcollect.specs import leaf_specs

STEP_COUNT = ("step_count",)
_OURS = {*FLAGS, *(("next", *key) for key in (*FLAGS, REWARD))}


class Actor:
    def __init__(self, env: ArrayEnv, policy: Policy | None, device: torch.device, counts_steps: bool) -> None:
        self._env, self._device, self._counts_steps = env, device, counts_steps
        self._size = tuple(env.batch_size)
        self._action_key = as_key(env.action_key)
        self._random_spec = env.action_spec
        if type(policy) is RandomPolicy:
            self._random_spec, policy = policy.action_spec, None
        self._policy: Any = None if policy is None else as_tensordict_policy(policy, list(env.fields), self._action_key)
        self.wants_is_init = asks_for(policy, IS_INIT) and IS_INIT not in env.fields
        self.always_random = policy is None
        self._flags = {flag: torch.zeros((*self._size, 1), dtype=torch.bool) for flag in FLAGS}
        self._env_state = leaf_specs(env.state_spec).keys()
        #: What the policy wrote, and its recurrent inputs: [rows, steps, ...].
        self.columns: Arrays = {}
        self._outputs: Arrays = {}
        self._state: Arrays = {}
        self.recurrent = False
        self._direct: tuple[list[Key], list[Key]] | None = None

    def draw(self, tape: Tape, age: np.ndarray) -> Any:
        """Random actions for the whole tape, decoded, with time first."""
        spec = self._random_spec
        value = spec.rand((tape.steps, *missing_dimensions(spec, self._size, self._env.action_spec)))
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
        inputs = {key: tape.read(key, slice(None), t) for key in tape.obs}
        for key, value in self._state.items():
            self.columns[key][:, t] = value
            inputs[key] = own_copy(value)
        if self.wants_is_init:
            inputs[IS_INIT] = (age + t == 0)[:, None]
        if self._counts_steps:
            inputs[STEP_COUNT] = (age + t)[:, None]
        written = self._call_directly(inputs) if self._direct else self._call(tape, t, inputs)
        actions = self._env.decode(written)
        if not self.columns:
            self._allocate(tape, written, inputs)
        self._record(t, written)
        return actions

    def _call(self, tape: Tape, t: int, inputs: Arrays) -> Arrays:
        given = {key: to_tensor(rows.reshape(self._size + rows.shape[1:])) for key, rows in inputs.items()}
        td = nest(given | self._flags, self._size)
        if self._device.type != "cpu":
            given = dict(leaves(td := td.to(self._device)))
        result = td if (result := self._policy(td)) is None else result
        if not isinstance(result, TensorDictBase):
            raise TypeError(
                f"the policy returned a {type(result).__name__}: it must return a TensorDict, "
                "or be a plain nn.Module from observation to action"
            )
        written = {}
        for key, value in leaves(result):
            if key in _OURS:
                continue
            if key not in inputs:
                written[key] = to_rows(key, value, self._size)
            elif key in self._env_state:
                tape.put_rows(key, slice(0, tape.rows), t, to_rows(key, value, self._size))
            elif not self.columns and isinstance(value, torch.Tensor) and not value.equal(given[key]):
                warnings.warn(f"the policy overwrote {show(key)}, but batches keep the env's value", stacklevel=1)
        if not self.columns and self._device.type == "cpu" and len(self._size) <= 1:
            self._direct = _direct_keys(self._policy, inputs, written)
        return written

    def _call_directly(self, inputs: Arrays) -> Arrays:
        """What a bare `TensorDictModule` would do, without the TensorDict, which costs as much as a small network."""
        assert self._direct is not None
        in_keys, [out_key] = self._direct
        output = self._policy.module(
            *[to_tensor(inputs[key] if self._size else inputs[key][0, ...]) for key in in_keys]
        )
        if not isinstance(output, torch.Tensor):
            output = output[0] if isinstance(output, tuple) else output[out_key if out_key[1:] else out_key[0]]
        return {out_key: to_rows(out_key, output, self._size)}

    def _allocate(self, tape: Tape, written: Arrays, inputs: Arrays) -> None:
        for key, value in written.items():
            if key[0] == "collector":
                raise ValueError(f"the policy wrote {show(key)}, but 'collector' is for the collector's own entries")
            self.columns[key] = blank((tape.rows, tape.steps, *value.shape[1:]), value.dtype)
            if key[0] == "next":
                self.columns.setdefault(key[1:], blank(self.columns[key].shape, value.dtype))
                self._state[key[1:]], self.recurrent = value, True
        for key in self._state:  # a first state, the env's or the policy's own; from now on it is an input
            if key in written or key in inputs:
                self.columns[key][:, 0] = written.pop(key) if key in written else tape.obs[key][:, 0]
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

    def restart(self, tape: Tape, t: int, rows: list[int]) -> None:
        """Clear the recurrent state of rows that start a trajectory: to the env's entry of that name, or to zeros."""
        for key, value in self._state.items():
            value[rows] = tape.read(key, rows, t) if key in tape.obs else blank((), value.dtype)

    def check_state(self, tape: Tape, t: int) -> None:
        """Call this straight after step `t`, before a reset or the policy writes over what it returned."""
        for key in self._state.keys() & tape.obs.keys():
            require_passed_on(key, tape.obs[key][:, t], tape.obs[key][:, t + 1])


def _direct_keys(policy: Any, inputs: Arrays, written: Arrays) -> tuple[list[Key], list[Key]] | None:
    """The keys of a policy that only passes tensors through a network, judged by its first call."""
    if type(policy) is not TensorDictModule or policy._forward_hooks or policy._forward_pre_hooks:
        return None
    in_keys, out_keys = (list(map(as_key, keys)) for keys in (policy.in_keys, policy.out_keys_source))
    plain = policy._kwargs is None and policy.method is None and not policy.method_kwargs
    tensors = all(key in inputs and inputs[key].dtype.kind != "O" for key in in_keys)
    return (in_keys, out_keys) if plain and tensors and len(out_keys) == 1 and out_keys == list(written) else None
