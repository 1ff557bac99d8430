"""The observations on which episodes ended, which resets overwrite on the tape."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from distcollect.data.arrays import Arrays, Key
from distcollect.data.schema import Schema
from distcollect.data.widening import end_to_end, form_of
from distcollect.loop.tape import Tape


class Finals:
    """Copies of some of a tape's observations, in the order in which they were kept.

    The columns of numbers that the env has `declared` never change their form, so their values are kept as bytes. That
    takes a fraction of the time that an array for each end does.
    """

    def __init__(self, tape: Tape, *, declared: Schema) -> None:
        self._tape, self._count = tape, 0
        #: By key: the bytes that are kept, those of the column, its two strides, and the size of one value.
        self._bytes: dict[Key, tuple[bytearray, memoryview, int, int, int]] = {}
        #: For each call of `keep`: how many rows it had, and their values in the other columns.
        self._others: list[tuple[int, Arrays]] = []
        for key, column in tape.obs.items():
            if key in declared.fields and not column.dtype.hasobject:
                size = math.prod(column.shape[2:]) * column.itemsize
                row_stride, step_stride = column.strides[:2]
                self._bytes[key] = bytearray(), column.ravel("K").view(np.uint8).data, row_stride, step_stride, size

    def keep(self, rows: Sequence[int], t: int) -> None:
        """Copy observation `t` of these rows."""
        for kept, column, row_stride, step_stride, size in self._bytes.values():
            for row in rows:
                kept += column[(at := row * row_stride + t * step_stride) : at + size]
        if len(self._tape.obs) > len(self._bytes):
            others = {key: column[rows, t] for key, column in self._tape.obs.items() if key not in self._bytes}
            if not self._others:  # a column may have appeared after the first ends
                self._others.append((self._count, {}))
            self._others.append((len(rows), others))
        self._count += len(rows)

    def arrays(self) -> Arrays:
        """[ends, ...]. Nothing more can be kept after this."""
        finals: Arrays = {}
        for key, column in self._tape.obs.items():
            if key in self._bytes:
                finals[key] = np.ndarray((self._count, *column.shape[2:]), column.dtype, self._bytes[key][0])
            else:
                parts = [(0, {key: column[:0, 0]}), *(self._others or [(self._count, {})])]
                finals[key] = end_to_end(parts, key, form=form_of(column, leading=2))
        return finals
