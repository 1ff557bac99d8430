"""Gives an actor a tape's observations, and records what it returns."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import numpy as np
import torch

from distcollect.data.arrays import Arrays, Key, Shape, blank, format_key, own_copy, same_values
from distcollect.data.keys import ACTION_MASK, FLAGS, IS_INIT, NEXT_DONE, NEXT_REWARD, STEP_COUNT, under_next
from distcollect.data.schema import Field, Role, Schema
from distcollect.loop.actions import Decode, refuse_nan_actions
from distcollect.loop.env import SteppedEnv
from distcollect.loop.errors import clear_blame
from distcollect.loop.previous_rewards import PreviousRewards, reward_keys
from distcollect.loop.random_actions import LegalActions, RandomActions, RandomPolicy
from distcollect.loop.tape import Tape, new_column
from distcollect.policy.actor import Actor, EnvKeys, Policy, Rows, other_form, other_keys
from distcollect.policy.local_actor import LocalActor
from distcollect.policy.networks import Networks


def keys_of(env: SteppedEnv) -> EnvKeys:
    has_masks = any(field.role is Role.MASK or ACTION_MASK[0] in key for key, field in env.schema.fields.items())
    return EnvKeys(
        batch_size=tuple(env.batch_size),
        observations=list(env.schema.stored_once),
        action=env.decode.key,
        actions=env.decode.group_dims,
        state=set(env.schema.keys_with(Role.STATE)),
        outcomes={*FLAGS, NEXT_DONE, NEXT_REWARD, *env.schema.per_step},
        groups=env.schema.groups,
        previous_rewards={key: env.schema.fields[reward].shape for key, reward in reward_keys(env.schema).items()},
        checks_idle_actions=has_masks and env.rows > 1 and not (env.can_step_some or env.dummy_steps),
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
        self.wants_is_init = IS_INIT in self._actor.reads and IS_INIT not in env.schema.fields
        #: None unless the policy reads one.
        self.previous_rewards: PreviousRewards | None = None
        self._env_state = env.schema.keys_with(Role.STATE)
        #: What the policy wrote, and its recurrent inputs: [rows, steps, ...].
        self.columns: Arrays = {}
        #: The fields of `columns`. Recurrent state has one field for its two columns, and is sent once.
        self.schema = Schema()
        #: Those of `columns` that the policy writes on each step, with time first, and a step's shape and dtype.
        self._outputs: dict[Key, tuple[np.ndarray, Shape, np.dtype]] = {}
        #: Decodes actions of the form that they had on the first call.
        self._decode: Decode | None = None
        #: The recurrent state that the next step starts from, by its key at the root: [rows, ...].
        self._state: Arrays = {}
        self.recurrent = False
        #: The entries of the running episodes' tasks, which are inputs on every step: [rows, ...].
        self.task_inputs: Arrays = {}
        #: The time spent on choosing actions, since somebody last cleared this.
        self.seconds = 0.0

    def bind(self, tape: Tape, episode_start: np.ndarray, *, random: bool, as_lists: bool) -> Callable[[int], Any]:
        """What gives the decoded actions for step `t`, when that step is next, during one filling of the tape.

        Each row's episode began on step `episode_start` of the tape. The caller keeps that array up to date.
        `as_lists` is the env's `takes_lists`.
        """
        if not (random or self.always_random):
            return self._bind_policy(tape, episode_start, as_lists=as_lists)
        began = perf_counter()
        drawn = self.draw(tape, episode_start, as_lists=as_lists)
        self.seconds += perf_counter() - began
        return drawn

    def draw(self, tape: Tape, episode_start: np.ndarray, *, as_lists: bool) -> Callable[[int], Any]:
        """`bind` for random actions, which are drawn for the whole tape at once."""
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
        return self._legal.among(drawn, tape=tape, columns=self.columns, episode_start=episode_start, as_lists=as_lists)

    def learn_keys(self, tape: Tape, episode_start: np.ndarray) -> None:
        """Call the policy once without using its actions, so that the warm-up has the keys that it writes."""
        idle, self.rows.idle = self.rows.idle, range(tape.rows)
        state = {key: own_copy(tape.obs[key][:, 0]) for key in self._env_state}
        with self._actor.trial():
            self._bind_policy(tape, episode_start, as_lists=False)(0)
        for key, values in state.items():  # which the policy may have set
            tape.obs[key][:, 0] = values
        self.rows.idle = idle

    def _bind_policy(self, tape: Tape, episode_start: np.ndarray, *, as_lists: bool) -> Callable[[int], Any]:
        rows, observations, actor, record = self.rows, tape.obs, self._actor, self._record
        rows.episode_start = episode_start
        # Before the first call it is not known.
        has_more_inputs = (
            not self._decode
            or self._state
            or self.task_inputs
            or self.wants_is_init
            or self.counts_steps
            or self.previous_rewards
        )

        def act(t: int) -> Any:
            began, inputs = perf_counter(), {}
            for key, column in observations.items():  # the policy may edit its inputs
                inputs[key] = copy.deepcopy(column[:, t]) if column.dtype.hasobject else column[:, t].copy()
            if has_more_inputs:
                self._add_inputs(inputs, tape, t, episode_start)
            rows.step = t
            try:
                written = actor.act(inputs, rows)
            except BaseException as error:
                clear_blame(error)
                raise
            rows.previous_step = t
            for key in self._env_state:
                if key in written:
                    tape.put_rows(key, slice(0, tape.rows), t, written.pop(key))
            actions = record(tape, t, written, inputs)
            self.seconds += perf_counter() - began
            return actions.tolist() if as_lists else actions

        return act

    def _add_inputs(self, inputs: Arrays, tape: Tape, t: int, episode_start: np.ndarray) -> None:
        for key, value in self._state.items():
            self.columns[key][:, t] = value
            inputs[key] = own_copy(value)
        for key, value in self.task_inputs.items():
            inputs[key] = own_copy(value)
        if self.wants_is_init:
            inputs[IS_INIT] = (episode_start == t)[:, None]
        if self.counts_steps:
            inputs[STEP_COUNT] = (t - episode_start)[:, None]
        if self.previous_rewards:
            inputs |= self.previous_rewards.inputs(tape, t, starts=episode_start == t)

    def _record(self, tape: Tape, t: int, written: Arrays, inputs: Arrays) -> Any:
        """Store what the policy wrote, and return the decoded actions."""
        if self._decode is None:
            try:
                self._decode = self._env.decode.bind(written, self.rows.idle)
            except ValueError as error:
                raise ValueError(f"{error}{self._actor.explain_misfit()}") from None
            self._allocate(tape, written, inputs)
            self._env.decode(written, 1, self.rows.idle)  # an action that is recurrent state too is no output any more
        self._store(t, written)
        return self._decode(written, self.rows.idle)

    def _allocate(self, tape: Tape, written: Arrays, inputs: Arrays) -> None:
        """Make the columns, from what the policy wrote on its first call."""
        self.wants_is_init |= IS_INIT in self._actor.reads and IS_INIT not in inputs
        if read := reward_keys(self._env.schema).keys() & set(self._actor.reads) - inputs.keys():
            self.previous_rewards = PreviousRewards(self._env.schema, keys=sorted(read), rows=tape.rows)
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
        self._expect_outputs(written)

    def _expect_outputs(self, keys: Iterable[Key]) -> None:
        columns, actions = {key: self.columns[key] for key in keys}, self._env.decode.group_dims
        self._outputs = {key: (each.swapaxes(0, 1), each[:, 0].shape, each.dtype) for key, each in columns.items()}
        self.rows.carried = {
            key: each for key, each in columns.items() if key[0] not in ("next", "collector") and key not in actions
        }
        self._describe_columns()

    def _add_column(self, tape: Tape, key: Key, value: np.ndarray) -> None:
        if key[0] == "collector" and key not in self._actor.collectors_keys:
            raise ValueError(f"the policy wrote {format_key(key)}, but 'collector' is for the collector's own entries")
        self.columns[key] = new_column(tape.rows, tape.steps, value.shape[1:], value.dtype)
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

    def _store(self, t: int, written: Arrays) -> None:
        if written.keys() != self._outputs.keys():
            raise other_keys(written.keys() ^ self._outputs.keys())
        for key, (by_step, shape, dtype) in self._outputs.items():
            value = written[key]
            if value.shape != shape or (value.dtype is not dtype and value.dtype != dtype):
                raise other_form(key, shape=shape, dtype=dtype, later=value)
            by_step[t] = own_copy(value) if dtype.hasobject else value
        for key in self._state:
            self._state[key] = own_copy(written[under_next(key)])

    def refuse_nan(self, tape: Tape, *, steps: int) -> None:
        """Raise if a row that is not idle has had a NaN action in the tape's first `steps`."""
        rows = np.setdiff1d(range(tape.rows), self.rows.idle)
        refuse_nan_actions(self.schema, {key: each[rows, :steps] for key, each in (tape.obs | self.columns).items()})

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

    def _record(self, tape: Tape, t: int, written: Arrays, inputs: Arrays) -> Any:
        actions = self._env.decode(written, 1, self.rows.idle)
        if not self.columns:
            self._allocate(tape, written, inputs)
        complete = {key: blank(shape, dtype) for key, (_, shape, dtype) in self._outputs.items()}
        for key, value in written.items():
            complete[key] = self._make_room(tape, key, value)
        self._store(t, complete)
        self._env.see_outputs(written)
        return actions

    def _make_room(self, tape: Tape, key: Key, value: np.ndarray) -> np.ndarray:
        """Add or widen the column of `key`, and return `value` in the column's dtype."""
        if key not in self._outputs:
            self._add_column(tape, key, value)
        elif value.dtype == self.columns[key].dtype:
            return value
        else:
            self.columns[key] = self.columns[key].astype(np.result_type(self.columns[key], value))
        self._expect_outputs([*self._outputs, key])
        return value.astype(self.columns[key].dtype)
