"""The array-level env interface that the stepping loop drives."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from distcollect.data.arrays import OBJECT, Arrays, Key, as_key, flatten, format_key, from_rows, numpy_dtype
from distcollect.data.group import Start
from distcollect.data.keys import FLAGS, NEXT_REWARD, NEXT_TERMINATED, NEXT_TRUNCATED, PRESENT, RESET, REWARD
from distcollect.data.running_statistics import RunningStatistics
from distcollect.data.schema import Field, Role, Schema
from distcollect.data.spec_trees import group_dims, leaf_specs, observation_specs
from distcollect.data.specs import TensorSpec
from distcollect.envs.base import EnvBase
from distcollect.envs.infos import Info
from distcollect.envs.outcome import root_flags
from distcollect.loop.actions import ActionDecoder
from distcollect.loop.errors import OUR_CODE, again_if_specs_change
from distcollect.loop.masks import is_action_mask
from distcollect.loop.tape import Tape

#: The names at the root of a batch that no observation or group may have.
RESERVED = {("next",), ("collector",), REWARD, *FLAGS}
_FLAG = Field(shape=(1,), dtype=np.dtype(bool), role=Role.FLAG)
_SCALAR_REWARD = Field(shape=(1,), dtype=np.dtype(np.float32), role=Role.REWARD)


class ArrayEnv(EnvBase):
    """An env that writes straight into a tape. Its envs are the tape's rows from `row_offset` on.

    It never resets by itself as far as the caller can see: `step_into` always writes the true next observation.
    `reset` and `step` on TensorDicts come for free, through a tape of one step.
    """

    #: False if `reset_into` cannot cut one running episode short and leave the others alone.
    partial_resets = True
    #: True if a row that ended must not be reset: its next step is a dummy that yields the first observation.
    dummy_steps = False
    #: True if the action mask may allow nothing, and any action then ends the episode.
    has_dead_ends = False
    #: True if the env has `step_some_into`.
    can_step_some = False
    #: The images that the env can also write as palette indices, if a tape asks for that.
    palette_keys: tuple[Key, ...] = ()
    _how_to_rename = "rename it in the specs and in what the env returns, as TorchRL's RenameTransform does"

    def start(self) -> None:
        """Tell an env that starts lazily that it is about to be used."""

    def was_disturbed(self) -> bool:
        """Whether somebody else has reset or stepped the env since the last call, as for an evaluation."""
        disturbed, self._disturbed = self._disturbed, False
        return disturbed

    def reset_into(self, tape: Tape, t: int, rows: list[int], row_offset: int) -> None:
        """Start new episodes in these ascending rows of the tape, and write their observation `t`.

        Like `start_episodes`, it raises `SpecsChanged` if the env's first reset, or a task's options, changed them.
        """
        raise NotImplementedError

    def hold_reset(self) -> None:
        """Let the next reset write what the latest one gave, in place of resetting. See `SpecsChanged`."""

    def _forget_specs(self) -> None:
        """Drop what has been worked out from the specs."""
        for name in ("schema", "decode", "_tape", "_declared_groups"):
            vars(self).pop(name, None)

    def step_into(self, tape: Tape, t: int, actions: Any, row_offset: int) -> Sequence[int]:
        """Take step `t` with the decoded actions of all the tape's rows; return the rows that ended, ascending.

        The step's flags are false beforehand.
        """
        raise NotImplementedError

    def step_some_into(self, tape: Tape, t: int, actions: Any, rows: list[int]) -> Sequence[int]:
        """Like `step_into`, for these ascending rows alone. The env has the whole tape to itself."""
        raise NotImplementedError

    def start_episodes(self, tape: Tape, starts: Sequence[Start], row_offset: int) -> None:
        """Reset the env's first rows as their tasks say, and write observation 0. It has just been seeded.

        The other rows are reset too, unless the env can leave them out of its steps.
        """
        if any(start.options is not None for start in starts):
            raise refusal(self, "options", "its reset takes none")
        if self.rows == 1 and starts[0].seed is not None:
            self.set_seed(starts[0].seed)
        elif any(start.seed is not None for start in starts):
            raise refusal(self, "seed", "its envs share one seed. Use a SerialEnv of single envs")
        self.reset_into(tape, 0, list(range(row_offset, row_offset + self.rows)), row_offset)

    def last_infos(self, rows: list[int], row_offset: int) -> list[Info]:
        """The numbers and strings in the info of the latest step, for these ascending rows of the tape."""
        return [{}] * len(rows)

    def running_statistics(self) -> RunningStatistics:
        """A copy of what the env's normalising wrappers have learnt. It is empty if there are none."""
        return {}

    def load_running_statistics(self, statistics: RunningStatistics) -> None:
        """Go on from these. Each of their kinds has as many entries as in `running_statistics()`."""

    @cached_property
    def rows(self) -> int:
        """The number of envs in the batch."""
        return math.prod(self.batch_size)

    @cached_property
    def schema(self) -> Schema:
        """The fields that the env writes: those of its specs, then `_outcome_fields`."""
        observations = self._fields(observation_specs(self.observation_spec), self.observation_spec, Role.OBSERVATION)
        state = self._fields(leaf_specs(self.state_spec), self.state_spec, Role.STATE)
        return Schema({**observations, **state, **self._outcome_fields()})

    def _outcome_fields(self) -> Mapping[Key, Field]:
        """The rewards and flags of a step. An env may have any rewards and more flags, but needs these two flags."""
        return {NEXT_REWARD: _SCALAR_REWARD, NEXT_TERMINATED: _FLAG, NEXT_TRUNCATED: _FLAG}

    def _fields(self, leaves: Mapping[Key, TensorSpec], root: TensorSpec, role: Role) -> dict[Key, Field]:
        size = tuple(self.batch_size)
        actions = {as_key(self.action_key), *leaf_specs(self.action_spec, as_key(self.action_key))}
        fields = {}
        for key, spec in leaves.items():
            if key[:1] in RESERVED or key in actions:
                raise ValueError(
                    f"the env has an observation named {format_key(key)}, which batches use: {self._how_to_rename}"
                )
            if tuple(spec.shape[: len(size)]) != size:
                raise ValueError(
                    f"the spec of {format_key(key)} has shape {list(spec.shape)}, "
                    f"which must start with the env's batch size {list(size)}"
                )
            dtype, shape = numpy_dtype(spec.dtype), tuple(spec.shape[len(size) :])
            batch_dims = group_dims(root, key, len(size))
            is_mask = is_action_mask(key) or (batch_dims and key[-1:] == PRESENT)
            fields[key] = Field(
                shape=shape[:batch_dims] if dtype == OBJECT else shape,
                dtype=dtype,
                role=Role.MASK if is_mask and role is Role.OBSERVATION else role,
                batch_dims=batch_dims,
                also_under_next=True,
                may_be_empty=self.has_dead_ends and is_action_mask(key),
            )
        return fields

    @cached_property
    def decode(self) -> ActionDecoder:
        return ActionDecoder(self.action_spec, as_key(self.action_key), len(self.batch_size))

    def continue_from(self, tape: Tape, t: int) -> None:
        """Let `step` go on from observation `t` of another tape, on which this env was stepped last."""
        for key, field in tape.schema.stored_once.items():
            self._tape.put_any(key, slice(0, self.rows), 1, tape.obs[key][:, t], field.role)

    @cached_property
    def _tape(self) -> Tape:
        return Tape(self.schema, rows=self.rows, steps=1)

    def _reset(self, td: TensorDictBase | None) -> TensorDictBase:
        with OUR_CODE:
            self.start()
            mask = None if td is None else td.get(RESET, None)
            rows = list(range(self.rows)) if mask is None else np.flatnonzero(mask.numpy(force=True)).tolist()
            if rows:
                again_if_specs_change(lambda: self.reset_into(self._tape, 1, rows, 0))
            return from_rows(self._observation(), tuple(self.batch_size), self._tape.schema.groups)

    def _step(self, td: TensorDictBase) -> TensorDictBase:
        with OUR_CODE:
            tape, size = self._tape, tuple(self.batch_size)
            given = flatten(td, size)
            tape.rewind()
            for key in self.schema.keys_with(Role.STATE):
                if key in given:
                    tape.put_rows(key, slice(0, self.rows), 0, given[key])
            self.step_into(tape, 0, self.decode(given), 0)
            outcomes = {key[1:]: column[:, 0].copy() for key, column in tape.outcomes.items()}  # less their "next"
            return from_rows(self._observation() | outcomes, size, tape.schema.groups)

    def _outcome(self, result: TensorDictBase) -> Arrays:
        return super()._outcome(result) if NEXT_REWARD in self.schema.fields else root_flags(result, self)

    def _observation(self) -> Arrays:
        return {key: self._tape.read(key, slice(None), 1) for key in self._tape.obs}


def refusal(env: Any, entry: str, reason: str) -> ValueError:
    """The error for an entry of a task that this env would have to ignore."""
    return ValueError(f"a task has {entry!r}, which {type(env).__name__} cannot honour: {reason}")
