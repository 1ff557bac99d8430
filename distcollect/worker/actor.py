"""Calls the policy on a tape's observations, and records what it writes."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDictBase

from distcollect.data.arrays import (
    Arrays,
    Key,
    as_key,
    blank,
    format_key,
    leaves,
    nest,
    own_copy,
    same_values,
    to_rows,
    to_tensor,
)
from distcollect.data.keys import FLAGS, IS_INIT, NEXT_DONE, NEXT_REWARD, STEP_COUNT, under_next
from distcollect.data.schema import Field, Role, Schema
from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.errors import clear_blame
from distcollect.envs.tape import Tape
from distcollect.util import compat
from distcollect.worker.carried import CarriedInputs
from distcollect.worker.legal_actions import LegalActions
from distcollect.worker.policies import PlainPolicy, Policy, asks_for, is_plain, output_rows
from distcollect.worker.random_actions import RandomActions, RandomPolicy


class Actor:
    """Chooses the actions of every row, and keeps a column for each entry that the policy writes.

    What a policy writes under "next" is its recurrent state: the actor hands it back at the root on the next step.
    Its other entries at the root, except for actions, come back too if it reads them.
    """

    def __init__(self, env: ArrayEnv, policy: Policy | None, *, device: torch.device, counts_steps: bool) -> None:
        self._env, self._device, self._counts_steps = env, device, counts_steps
        self._size = tuple(env.batch_size)
        self._random = RandomActions(env, policy if type(policy) is RandomPolicy else None)
        self._legal = LegalActions(env, idle_rows=lambda: self.idle_rows)
        self.always_random = policy is None or type(policy) is RandomPolicy
        self._policy = cast(Any, policy)
        #: Calls the policy on arrays, once it is known to need no TensorDict.
        self._direct: Callable[[Arrays], Arrays] | None = None
        if is_plain(policy):
            self._direct = PlainPolicy(
                self._policy,
                observation_keys=list(env.schema.stored_once),
                action_key=env.decode.key,
                batch_size=self._size,
                device=device,
            )
        self._carried = CarriedInputs(self._policy, batch_size=self._size, device=device)
        #: Whether `is_init` is an input on every step, and is recorded.
        self.wants_is_init = asks_for(policy, IS_INIT) and IS_INIT not in env.schema.fields
        self._flags = {flag: torch.zeros((*self._size, 1), dtype=torch.bool) for flag in FLAGS}
        self._env_state = set(env.schema.keys_with(Role.STATE))
        #: The rewards and flags, which are the env's to give whatever a policy writes there.
        self._ignored = {*FLAGS, NEXT_DONE, NEXT_REWARD, *env.schema.per_step}
        #: What the policy wrote, and its recurrent inputs: [rows, steps, ...].
        self.columns: Arrays = {}
        #: The fields of `columns`. Recurrent state has one field for its two columns, and is sent once.
        self.schema = Schema()
        #: Those of `columns` that the policy writes on each step.
        self._outputs: Arrays = {}
        #: The recurrent state that the next step starts from, by its key at the root: [rows, ...].
        self._state: Arrays = {}
        self.recurrent = False
        #: The rows whose next action the env will ignore.
        self.idle_rows: Sequence[int] = ()
        #: The entries of the running episodes' tasks, which are inputs on every step: [rows, ...].
        self.task_inputs: Arrays = {}

    def draw(self, tape: Tape, episode_start: np.ndarray) -> Any:
        """Random actions for the whole tape, decoded, with time first. Take each step's only when that step is next."""
        actions = self._random.draw(tape.steps)
        if self.always_random:
            self.columns = actions
            if not self.schema.fields:
                self._describe_columns()
        else:
            if not self.columns:
                self.learn_keys(tape, episode_start)
            for column in (*self.columns.values(), *self._state.values()):
                column[...] = blank((), column.dtype)
            self._carried.previous_step = None
            self._env.decode.rewrite(actions, self.columns)
        drawn = self._env.decode({key: self.columns[key].swapaxes(0, 1) for key in actions}, leading_dims=2)
        return self._legal.among(drawn, tape=tape, columns=self.columns, episode_start=episode_start)

    def learn_keys(self, tape: Tape, episode_start: np.ndarray) -> None:
        """Call the policy once without using its actions, so that the warm-up has the keys that it writes."""
        idle_rows, self.idle_rows = self.idle_rows, range(tape.rows)
        self.act(tape, 0, episode_start)
        self.idle_rows = idle_rows

    def act(self, tape: Tape, t: int, episode_start: np.ndarray) -> Any:
        """The decoded actions for step `t`. Each row's episode began on step `episode_start` of the tape."""
        inputs = {key: tape.read(key, slice(None), t) for key in tape.obs}
        for key, value in self._state.items():
            self.columns[key][:, t] = value
            inputs[key] = own_copy(value)
        if self.task_inputs:
            inputs |= {key: own_copy(value) for key, value in self.task_inputs.items()}
        if self.wants_is_init:
            inputs[IS_INIT] = (episode_start == t)[:, None]
        if self._counts_steps:
            inputs[STEP_COUNT] = (t - episode_start)[:, None]
        try:
            written = self._direct(inputs) if self._direct else self._call(tape, t, inputs, episode_start)
        except BaseException as error:
            clear_blame(error)
            raise
        actions = self._env.decode(written, 1, self.idle_rows)
        if not self.columns:
            self._allocate(tape, written, inputs)
        self._record(tape, t, written)
        return actions

    def _call(self, tape: Tape, t: int, inputs: Arrays, episode_start: np.ndarray) -> Arrays:
        """Call the policy on a TensorDict, and return the entries that it added."""
        given = {key: to_tensor(rows.reshape(self._size + rows.shape[1:])) for key, rows in inputs.items()}
        td = nest(given | self._flags, self._size, groups=self._env.schema.groups)
        if self._device.type != "cpu":
            td = td.to(self._device)
            given = dict(leaves(td))
        result = self._carried.call(td, t, episode_start)
        self._carried.previous_step = t
        if result is None:  # it wrote in place
            result = td
        if not isinstance(result, TensorDictBase):
            raise TypeError(
                f"the policy returned a {type(result).__name__}: it must return a TensorDict, "
                "or be a plain nn.Module from observation to action"
            )
        first_call = not self.columns
        written = {}
        for key, value in leaves(result):
            if key in self._ignored or (key == IS_INIT and self._carried.gives_is_init):
                continue
            if key not in inputs:
                written[key] = to_rows(key, value, self._size)
            elif key in self._env_state:
                tape.put_rows(key, slice(0, tape.rows), t, to_rows(key, value, self._size))
            elif first_call and isinstance(value, torch.Tensor) and not value.equal(given[key]):
                warnings.warn(f"the policy overwrote {format_key(key)}, but batches keep the env's value", stacklevel=1)
        if first_call:
            self.wants_is_init |= self._carried.reads_is_init and IS_INIT not in inputs
            if self._device.type == "cpu" and len(self._size) <= 1:
                keys = _direct_keys(self._policy, inputs, written)
                self._direct = keys and partial(self._call_directly, *keys)
        return written

    def _call_directly(self, in_keys: list[Key], out_key: Key, inputs: Arrays) -> Arrays:
        """What a bare `TensorDictModule` would do, without the TensorDict, which costs as much as a small network."""
        output = self._policy.module(
            *[to_tensor(inputs[key] if self._size else inputs[key][0, ...]) for key in in_keys]
        )
        if not isinstance(output, torch.Tensor):
            return output_rows(out_key, output[0] if isinstance(output, tuple) else output, self._size)
        return {out_key: to_rows(out_key, output, self._size)}

    def _allocate(self, tape: Tape, written: Arrays, inputs: Arrays) -> None:
        """Make the columns, from what the policy wrote on its first call."""
        for key, value in written.items():
            self._add_column(tape, key, value)
        for key in self._state:  # a first state, the policy's own or the env's; from now on it is an input
            if key in self.task_inputs:
                raise ValueError(
                    f"the policy writes {format_key(key)} under 'next', but a task's entry stays the same on every "
                    "step: give the task's another name, and copy it into the state where is_init is true"
                )
            if key in written:
                self.columns[key][:, 0] = written.pop(key)
            elif key in inputs:
                self.columns[key][:, 0] = tape.obs[key][:, 0]
        self._outputs = {key: self.columns[key] for key in written}
        self._describe_columns()
        self._carry_outputs(tape)

    def _carry_outputs(self, tape: Tape) -> None:
        actions = self._env.decode.group_dims
        carried = {key: column for key, column in self._outputs.items() if key[0] != "next" and key not in actions}
        self._carried.carry(carried, other_inputs=[*tape.obs, *self._state, *self.task_inputs])

    def _add_column(self, tape: Tape, key: Key, value: np.ndarray) -> None:
        if key[0] == "collector":
            raise ValueError(f"the policy wrote {format_key(key)}, but 'collector' is for the collector's own entries")
        self.columns[key] = blank((tape.rows, tape.steps, *value.shape[1:]), value.dtype)
        if key[0] == "next":
            self.columns.setdefault(key[1:], blank(self.columns[key].shape, value.dtype))
            self._state[key[1:]] = value
            self.recurrent = True

    def _describe_columns(self) -> None:
        actions = self._env.decode.group_dims
        fields = {}
        for key, column in self.columns.items():
            role = Role.ACTION if key in actions else Role.POLICY_OUTPUT
            fields[key] = Field(shape=column.shape[2:], dtype=column.dtype, role=role, batch_dims=actions.get(key, 0))
        for key in self._state:
            if fields[key] == fields[under_next(key)]:  # unless it is an action too, or began in another form
                fields[key] = dataclasses.replace(fields.pop(under_next(key)), also_under_next=True)
        self.schema = Schema(fields)

    def _record(self, tape: Tape, t: int, written: Arrays) -> None:
        if written.keys() != self._outputs.keys():
            changed = ", ".join(map(format_key, sorted(written.keys() ^ self._outputs.keys())))
            raise ValueError(
                f"the policy must write the same keys on every step, but wrote {changed} on some only: "
                "write each key from the first step on, and to keep a value, write back the one that you are given"
            )
        for key, column in self._outputs.items():
            value = written[key]
            if value.shape[1:] != column.shape[2:] or value.dtype != column.dtype:
                raise ValueError(
                    f"the policy wrote {format_key(key)} with shape {list(column.shape[2:])} and dtype {column.dtype}, "
                    f"and later with shape {list(value.shape[1:])} and dtype {value.dtype}"
                )
            column[:, t] = own_copy(value) if value.dtype.kind == "O" else value
        for key in self._state:
            self._state[key] = own_copy(written[under_next(key)])

    def clear_state(self, tape: Tape, t: int, rows: list[int]) -> None:
        """Clear the recurrent state of rows that start a trajectory: to the env's entry of that name, or to zeros."""
        for key, value in self._state.items():
            value[rows] = tape.read(key, rows, t) if key in tape.obs else blank((), value.dtype)

    def check_state(self, tape: Tape, t: int) -> None:
        """An env may give a first recurrent state and pass it on, but a policy must not displace what a step changes.

        Call this straight after step `t`, before a reset or the policy writes over what the step returned.
        """
        for key in self._state.keys() & tape.obs.keys():
            if not same_values(tape.obs[key][:, t], tape.obs[key][:, t + 1]):
                raise ValueError(
                    f"the policy wrote {format_key(under_next(key))}, which the env's step gives: use another key"
                )


def _direct_keys(policy: Any, inputs: Arrays, written: Arrays) -> tuple[list[Key], Key] | None:
    """The keys of a policy that only passes tensors through a network, judged by its first call."""
    if not compat.only_calls_its_module(policy):
        return None
    in_keys, out_keys = (list(map(as_key, keys)) for keys in (policy.in_keys, policy.out_keys_source))
    tensors = all(key in inputs and inputs[key].dtype.kind != "O" for key in in_keys)
    return (in_keys, out_keys[0]) if tensors and len(out_keys) == 1 and out_keys == list(written) else None
