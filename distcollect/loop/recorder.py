"""Gives an actor a tape's observations, and records what it returns."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch

from distcollect.data.arrays import Arrays, Key, blank, format_key, own_copy, same_values
from distcollect.data.keys import FLAGS, IS_INIT, NEXT_DONE, NEXT_REWARD, STEP_COUNT, under_next
from distcollect.data.schema import Field, Role, Schema
from distcollect.loop.env import SteppedEnv
from distcollect.loop.errors import clear_blame
from distcollect.loop.random_actions import LegalActions, RandomActions, RandomPolicy
from distcollect.loop.tape import Tape
from distcollect.policy.actor import Actor, EnvKeys, Policy, Rows
from distcollect.policy.local_actor import LocalActor
from distcollect.policy.networks import Networks


def keys_of(env: SteppedEnv) -> EnvKeys:
    return EnvKeys(
        batch_size=tuple(env.batch_size),
        observations=list(env.schema.stored_once),
        action=env.decode.key,
        state=set(env.schema.keys_with(Role.STATE)),
        outcomes={*FLAGS, NEXT_DONE, NEXT_REWARD, *env.schema.per_step},
        groups=env.schema.groups,
    )


def choose_actor(
    env: SteppedEnv, policy: Policy | None, *, device: torch.device, pushed: Networks | None
) -> Actor | RandomActions:
    """What acts for `policy`. The other arguments are those of `LocalActor`."""
    if policy is None or type(policy) is RandomPolicy:
        return RandomActions(env, policy)
    return LocalActor(policy, keys=keys_of(env), device=device, pushed=pushed)


class Recorder:
    """Gets the actions of every row, and keeps a column for each entry that the policy writes.

    What a policy writes under "next" is its recurrent state, which comes back at the root on the next step. Its other
    entries at the root, except for actions, come back too if it reads them.
    """

    def __init__(self, env: SteppedEnv, actor: Actor | RandomActions, *, counts_steps: bool) -> None:
        self._env, self.counts_steps = env, counts_steps
        self.always_random = isinstance(actor, RandomActions)
        self._actor = Actor() if isinstance(actor, RandomActions) else actor
        self._random = actor if isinstance(actor, RandomActions) else RandomActions(env, None)
        self.rows = Rows()
        self._legal = LegalActions(env, idle_rows=lambda: self.rows.idle)
        #: Whether `is_init` is an input on every step, and is recorded.
        self.wants_is_init = self._actor.reads_is_init and IS_INIT not in env.schema.fields
        self._env_state = env.schema.keys_with(Role.STATE)
        #: What the policy wrote, and its recurrent inputs: [rows, steps, ...].
        self.columns: Arrays = {}
        #: The fields of `columns`. Recurrent state has one field for its two columns, and is sent once.
        self.schema = Schema()
        #: Those of `columns` that the policy writes on each step.
        self._outputs: Arrays = {}
        #: The recurrent state that the next step starts from, by its key at the root: [rows, ...].
        self._state: Arrays = {}
        self.recurrent = False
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
            self.rows.previous_step = None
            self._env.decode.rewrite(actions, self.columns)
        drawn = self._env.decode({key: self.columns[key].swapaxes(0, 1) for key in actions}, leading_dims=2)
        return self._legal.among(drawn, tape=tape, columns=self.columns, episode_start=episode_start)

    def learn_keys(self, tape: Tape, episode_start: np.ndarray) -> None:
        """Call the policy once without using its actions, so that the warm-up has the keys that it writes."""
        idle, self.rows.idle = self.rows.idle, range(tape.rows)
        state = {key: own_copy(tape.obs[key][:, 0]) for key in self._env_state}
        with self._actor.trial():
            self.act(tape, 0, episode_start)
        for key, values in state.items():  # which the policy may have set
            tape.obs[key][:, 0] = values
        self.rows.idle = idle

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
        if self.counts_steps:
            inputs[STEP_COUNT] = (t - episode_start)[:, None]
        rows = self.rows
        rows.step, rows.episode_start = t, episode_start
        try:
            written = self._actor.act(inputs, rows)
        except BaseException as error:
            clear_blame(error)
            raise
        rows.previous_step = t
        for key in self._env_state:
            if key in written:
                tape.put_rows(key, slice(0, tape.rows), t, written.pop(key))
        actions = self._env.decode(written, 1, rows.idle)
        if not self.columns:
            self.wants_is_init |= self._actor.reads_is_init and IS_INIT not in inputs
            self._allocate(tape, written, inputs)
        self._record(tape, t, written)
        return actions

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
        self._carry_outputs()

    def _carry_outputs(self) -> None:
        actions = self._env.decode.group_dims
        self.rows.carried = {
            key: each for key, each in self._outputs.items() if key[0] != "next" and key not in actions
        }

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


class LenientRecorder(Recorder):
    """Allows what a loop written by hand allows, since a rollout need not fit other workers' fragments.

    The policy may write a key on some steps only, or in several dtypes, and a TensorDict env sees all that it wrote.
    """

    def _record(self, tape: Tape, t: int, written: Arrays) -> None:
        complete = {key: blank(column[:, t].shape, column.dtype) for key, column in self._outputs.items()}
        for key, value in written.items():
            complete[key] = self._make_room(tape, key, value)
        super()._record(tape, t, complete)
        self._env.see_outputs(written)

    def _make_room(self, tape: Tape, key: Key, value: np.ndarray) -> np.ndarray:
        """Add or widen the column of `key`, and return `value` in the column's dtype."""
        if key not in self._outputs:
            self._add_column(tape, key, value)
        elif value.dtype == self.columns[key].dtype:
            return value
        else:
            self.columns[key] = self.columns[key].astype(np.result_type(self.columns[key], value))
        self._outputs[key] = self.columns[key]
        self._describe_columns()
        self._carry_outputs()
        return value.astype(self.columns[key].dtype)
