"""The preallocated arrays that envs write into."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from distcollect.data.arrays import OBJECT, Arrays, Key, Shape, as_array, blank, conform, format_key, own_copy
from distcollect.data.compression import IMAGE_BYTES
from distcollect.data.keys import NEXT_REWARD, NEXT_TERMINATED, NEXT_TRUNCATED, REWARD
from distcollect.data.schema import Field, Role, Schema
from distcollect.data.widening import OBJECTS, Form, common_form, form_of, holds, widened

Rows = slice | np.ndarray


def reward_shape(given: Shape) -> Shape:
    """The shape under which a reward is recorded: its own, unless it is a single number."""
    return (1,) if math.prod(given) == 1 else tuple(given)


def new_column(rows: int, steps: int, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """A blank array of [rows, steps, ...].

    Small values lie step by step, since a step touches every row. Images lie row by row, as they are compressed.
    """
    if math.prod(shape) * dtype.itemsize >= IMAGE_BYTES:
        return blank((rows, steps, *shape), dtype)
    return blank((steps, rows, *shape), dtype).swapaxes(0, 1)


class Tape:
    """Room for `steps` steps of `rows` envs. Step t leads from observation t to observation t + 1."""

    #: None until the first reward has shown it.
    reward_shape: Shape | None = None

    def __init__(self, schema: Schema, *, rows: int, steps: int, as_indices: Collection[Key] = ()) -> None:
        self.rows, self.steps = rows, steps
        #: The env's schema, with the fields that have been added or widened since.
        self.schema = schema
        self._from_specs = set(schema.fields)
        #: Observations, and all else that lies between two steps: [rows, steps + 1, ...].
        self.obs: Arrays = {
            key: new_column(rows, steps + 1, field.shape, field.dtype) for key, field in schema.stored_once.items()
        }
        #: The images `as_indices` have a palette index for each pixel. The env writes each row's colours here, before
        #: it first uses their indices: [rows, 256, channels].
        self.palettes: Arrays = {}
        for key in as_indices:
            *shape, channels = self.obs[key].shape
            self.obs[key], self.palettes[key] = np.zeros(shape, np.uint8), np.zeros((rows, 256, channels), np.uint8)
        #: Rewards and flags, by their keys in a batch: [rows, steps, ...].
        self.outcomes: Arrays = {
            key: new_column(rows, steps, field.shape, field.dtype) for key, field in schema.per_step.items()
        }
        self._flags = [column for key, column in self.outcomes.items() if schema.fields[key].role is Role.FLAG]
        self._make_views()

    def _make_views(self) -> None:
        #: The two flags that end an episode: [rows, steps].
        self.terminated = self.outcomes[NEXT_TERMINATED][..., 0]
        self.truncated = self.outcomes[NEXT_TRUNCATED][..., 0]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_views()  # the copy of a view is an array of its own

    @property
    def scalar_reward(self) -> np.ndarray:
        """A view of the reward of an env that has one number as its reward: [rows, steps]."""
        return self.outcomes[NEXT_REWARD].squeeze(2)

    def vectors(self, key: Key) -> memoryview | None:
        """The numbers of an observation that is a vector, by step and then by row. None if they do not lie so."""
        by_step = self.obs[key].swapaxes(0, 1)
        lies_so = by_step.ndim == 3 and by_step.dtype.kind in "biuf" and by_step.flags.c_contiguous
        return by_step.reshape(-1).data if lies_so else None

    def expect_reward(self, shape: Shape) -> None:
        """Say what shape the rewards have. Few envs declare it, so the first reward sets it for the others."""
        if shape == self.reward_shape:
            return
        if self.reward_shape is not None:
            raise ValueError(
                f"{format_key(REWARD)} should have shape {list(self.reward_shape)}, as the first reward had, "
                f"but has shape {list(shape)}"
            )
        self.reward_shape, field = shape, self.schema.fields[NEXT_REWARD]
        if shape != field.shape:
            self.outcomes[NEXT_REWARD] = blank((self.rows, self.steps, *shape), field.dtype)
            self.schema = self.schema.with_fields({NEXT_REWARD: dataclasses.replace(field, shape=shape)})

    def read(self, key: Key, rows: Rows | list[int], t: int) -> np.ndarray:
        """A copy that user code may edit."""
        return own_copy(self.obs[key][rows, t])

    def put(self, key: Key, row: int, t: int, value: Any) -> None:
        """Store one env's value."""
        column = self.obs[key]
        if column.dtype == OBJECT:
            column[row, t] = copy.deepcopy(value)  # the env may go on editing it
        else:
            column[row, t] = conform(key, value, column.shape[2:], column.dtype)

    def put_rows(self, key: Key, rows: Rows, t: int, values: Any) -> None:
        """Store a value for each of `rows`."""
        column = self.obs[key]
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        if column.dtype != OBJECT:
            column[rows, t] = conform(key, values, (count, *column.shape[2:]), column.dtype)
            return
        if len(values) != count:
            raise ValueError(
                f"{format_key(key)} should hold {count} objects, one for each env, but holds {len(values)}"
            )
        for row, value in zip(np.arange(self.rows)[rows], values, strict=True):
            self.put(key, row, t, value)

    def put_any(self, key: Key, rows: Rows, t: int, values: np.ndarray, role: Role) -> None:
        """Like `put_rows`, but an entry outside the specs gets a column when it appears, and a wider one if need be."""
        if key not in self.obs:
            self._add_column(key, form_of(values, leading=1), role)
        column = self.obs[key]
        if key in self._from_specs or form_of(values, leading=1) == form_of(column, leading=2):
            self.put_rows(key, rows, t, values)
        elif values.dtype == OBJECT and role is Role.INFO:
            for row, value in zip(np.arange(self.rows)[rows], values, strict=True):
                self.put_info(key, row, t, value)
        else:
            self.put_rows(key, rows, t, self._make_room(key, values))

    def put_info(self, key: Key, row: int, t: int, value: Any) -> None:
        """Store one env's value of an entry outside the specs, or None if it is missing.

        An entry that starts as a number gets a numeric column, with 0 for None. Any other is kept as an object.
        """
        if key not in self.obs:
            numbers = _as_numbers(value) if isinstance(value, int | float | np.generic | np.ndarray) else None
            self._add_column(key, OBJECTS if numbers is None else form_of(numbers, leading=0), Role.INFO)
        column = self.obs[key]
        if column.dtype != OBJECT:
            if value is None:
                column[row, t] = blank((), column.dtype)
                return
            if (numbers := _as_numbers(value)) is None:
                self._widen(key, OBJECTS)
            elif (fitted := self._make_room(key, numbers[None])).dtype != OBJECT:
                self.obs[key][row, t] = fitted[0]
                return
        self.put(key, row, t, value.detach() if isinstance(value, torch.Tensor) else value)

    def mark_widened(self, key: Key) -> None:
        """Note that the values of `key` have changed their form, so that the learner can say so."""
        field = self.schema.fields[key]
        if not field.widened:
            self.schema = self.schema.with_fields({key: dataclasses.replace(field, widened=True)})

    def _add_column(self, key: Key, form: Form, role: Role) -> None:
        shape, dtype = form
        self.obs[key] = blank((self.rows, self.steps + 1, *shape), dtype)
        self.schema = self.schema.with_fields({key: Field(shape=shape, dtype=dtype, role=role, also_under_next=True)})

    def _make_room(self, key: Key, values: np.ndarray) -> np.ndarray:
        """Widen the column of `key` until it holds these numbers, [count, ...], and return them ready to store."""
        column = self.obs[key]
        if values.shape[1:] == column.shape[2:] and holds(column.dtype, values):
            return values
        form = common_form([column, values[None]], leading=2)
        if form == OBJECTS and self.schema.fields[key].role is not Role.INFO:
            return values  # a group's reward or flag must keep its shape, so `put_rows` refuses it
        if form != form_of(column, leading=2):
            self._widen(key, form)
        return widened(values, form, leading=1)

    def _widen(self, key: Key, form: Form) -> None:
        self.obs[key] = widened(self.obs[key], form, leading=2)
        field = dataclasses.replace(self.schema.fields[key], shape=form[0], dtype=form[1], widened=True)
        self.schema = self.schema.with_fields({key: field})

    def put_outcome(self, rows: slice, t: int, reward: Any, terminated: Any, truncated: Any) -> list[int]:
        """Store a reward and two flags for each of `rows`, and return the rows that ended."""
        rewards, count = as_array(reward), rows.stop - rows.start
        if rewards.ndim == 1 and self.reward_shape == (1,):  # the usual case, in fewer operations
            column = self.outcomes[NEXT_REWARD]
            column[rows, t, 0] = conform(REWARD, rewards, (count,), column.dtype)
        else:
            self.expect_reward(reward_shape(rewards.shape[1:]))
            column = self.outcomes[NEXT_REWARD]
            column[rows, t] = conform(REWARD, rewards, (count, *column.shape[2:]), column.dtype)
        self.terminated[rows, t] = terminated
        self.truncated[rows, t] = truncated
        return self.ended(rows, t)

    def put_group_reward(self, key: Key, rows: slice, t: int, values: np.ndarray, *, batch_dims: int) -> None:
        """Store a reward for each of `rows`. One that the schema lacks gets a column when it appears."""
        if key not in self.outcomes:
            field = Field(shape=values.shape[1:], dtype=np.dtype(np.float32), role=Role.REWARD, batch_dims=batch_dims)
            self.outcomes[key] = blank((self.rows, self.steps, *field.shape), field.dtype)
            self.schema = self.schema.with_fields({key: field})
        column = self.outcomes[key]
        column[rows, t] = conform(key, values, (len(values), *column.shape[2:]), column.dtype)

    def cut(self, rows: np.ndarray | list[int], t: int) -> None:
        """Truncate the running episodes of `rows` on step `t`, for every agent too."""
        self.truncated[rows, t] = True
        self.schema.cut_groups(self.outcomes, (rows, t))
        self.schema.cut_groups(self.obs, (rows, t + 1))

    def ended(self, rows: slice, t: int) -> list[int]:
        """Those of `rows` whose episodes ended on step `t`."""
        ended: list[int] = ((self.terminated[rows, t] | self.truncated[rows, t]).nonzero()[0] + rows.start).tolist()
        return ended

    def rewind(self, t: int | None = None) -> None:
        """Make observation `t`, by default the last, the start of the next steps, and clear the flags."""
        for column in self.obs.values():
            column[:, 0] = column[:, self.steps if t is None else t]
        for column in self._flags:
            column[...] = False


def _as_numbers(value: Any) -> np.ndarray | None:
    """`value` as an array of bools, integers or floats, if it is one."""
    try:
        array = as_array(value)
    except (TypeError, ValueError, RuntimeError):  # any object may come here, with any `__array__`
        return None
    return array if array.dtype.kind in "biuf" else None
