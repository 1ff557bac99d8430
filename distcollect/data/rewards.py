"""Adds rewards up to returns."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from distcollect.data.arrays import Arrays, Key, Shape
from distcollect.data.keys import NEXT_DONE, NEXT_REWARD
from distcollect.data.pieces import Pieces
from distcollect.data.schema import Role, Schema


class Rewards:
    """Makes a trajectory's *totals*: its length, and then all its returns side by side."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._places: dict[Key, tuple[slice, Shape]] = {}
        self._width = 1
        for key, field in schema.unpacked.items():
            if field.role is Role.REWARD and key[0] == "next":
                size = math.prod(field.shape)
                self._places[key] = slice(self._width, self._width + size), field.shape
                self._width += size

    def add_up(self, arrays: Arrays, pieces: Pieces) -> np.ndarray:
        """The totals of each piece."""
        totals = np.empty((len(pieces.lengths), self._width))
        totals[:, 0] = pieces.lengths
        for key, (place, _) in self._places.items():
            steps = arrays[key].reshape(arrays[NEXT_DONE].size, -1).astype(np.float64)
            totals[:, place] = np.add.reduceat(steps, pieces.first_steps)
        return totals

    def as_numbers(self, totals: np.ndarray) -> np.ndarray:
        """One return for each trajectory: the sum of the root's, or else the mean of the agents'."""
        root = self._places.get(NEXT_REWARD)
        numbers: np.ndarray = totals[:, 1:].mean(axis=1) if root is None else totals[:, root[0]].sum(axis=1)
        return numbers

    def describe(self, totals: np.ndarray) -> Iterator[dict[str, Any]]:
        """Each trajectory's "return", and its "returns" if there are groups of agents."""
        values = {
            key: totals[:, place].reshape(-1, *(shape[:-1] if shape[-1:] == (1,) else shape)).tolist()
            for key, (place, shape) in self._places.items()
        }
        root = values.pop(NEXT_REWARD, None) or self.as_numbers(totals).tolist()
        groups = {key[1] if len(key) == 3 else key[1:-1]: each for key, each in values.items()}
        for index, value in enumerate(root):
            by_group = {group: each[index] for group, each in groups.items()}
            yield {"return": value, "returns": by_group} if groups else {"return": value}
