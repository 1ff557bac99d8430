"""The preallocated arrays that envs write into."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from distcollect.arrays import OBJECT, Arrays, Key, Shape, conform, own_copy, show
from distcollect.envs.base import blank

Fields = Mapping[Key, tuple[Shape, np.dtype]]
Rows = slice | np.ndarray


class Tape:
    """Room for `steps` steps of `rows` envs. Step t leads from observation t to observation t + 1."""

    def __init__(self, fields: Fields, rows: int, steps: int) -> None:
        self._fields, self.rows, self.steps = fields, rows, steps
        self.obs: Arrays = {}
        self.reward = np.zeros((rows, steps), np.float32)
        self.terminated = np.zeros((rows, steps), bool)
        self.truncated = np.zeros((rows, steps), bool)
        for key, (shape, dtype) in fields.items():
            self.declare(key, shape, dtype)

    def declare(self, key: Key, shape: Shape, dtype: np.dtype) -> None:
        """Add a column, unless it is there. Entries outside an env's specs get theirs when they first appear."""
        if key not in self.obs:
            self.obs[key] = blank((self.rows, self.steps + 1, *shape), dtype)
        elif key not in self._fields and dtype.kind == "f" and self.obs[key].dtype.kind in "biu":
            self.obs[key] = self.obs[key].astype(dtype)  # it was 0 or 1 at reset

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
            raise ValueError(f"{show(key)} should hold {count} objects, one for each env, but holds {len(values)}")
        for row, value in zip(np.arange(self.rows)[rows], values, strict=True):
            self.put(key, row, t, value)

    def put_outcome(self, rows: slice, t: int, reward: Any, terminated: Any, truncated: Any) -> list[int]:
        """Store the rest of a batch's step, and return the rows that it ended."""
        shape = (rows.stop - rows.start,)
        self.reward[rows, t] = conform(("reward",), reward, shape, self.reward.dtype)
        self.terminated[rows, t] = terminated
        self.truncated[rows, t] = truncated
        ended: list[int] = (np.logical_or(terminated, truncated).nonzero()[0] + rows.start).tolist()
        return ended

    def rewind(self, t: int | None = None) -> None:
        """Make observation `t`, by default the last, the start of the next steps."""
        for column in self.obs.values():
            column[:, 0] = column[:, self.steps if t is None else t]
        self.terminated[:] = self.truncated[:] = False
