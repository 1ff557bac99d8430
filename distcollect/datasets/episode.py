"""One episode, between a worker's recording, the rows of a file, and the TensorDict that the user sees."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from tensordict import TensorDictBase

from distcollect.data.arrays import Arrays, Key, Shape, nest, own_copy, to_tensor
from distcollect.data.keys import FLAGS, MASK, TASK_ID, TRAJ_IDS, VERSION, under_next
from distcollect.datasets.columns import STEP_COLUMN, TASK_COLUMN, Column, arrow_numbers
from distcollect.util.seeding import number_of_task


@dataclass(frozen=True, kw_only=True)
class Episode:
    task_id: int | str
    length: int
    columns: Sequence[Column]
    #: By key: [length, ...], or [length + 1, ...] for a value that lies between two steps.
    values: Arrays

    def to_rows(self) -> pa.RecordBatch:
        steps = np.arange(self.length)
        if isinstance(self.task_id, str):
            ids = pa.repeat(self.task_id, self.length)
        else:
            ids = arrow_numbers(np.full(self.length, self.task_id))
        cells = {TASK_COLUMN: ids, STEP_COLUMN: arrow_numbers(steps)}
        for column in (each for each in self.columns if each.is_in_file):
            encoded = column.encode(self.values[column.key])
            cells[column.name] = encoded[: self.length]
            if column.final is not None:
                cells[column.final] = pa.concat_arrays([pa.nulls(self.length - 1, encoded.type), encoded[-1:]])
        return pa.RecordBatch.from_arrays(list(cells.values()), names=list(cells))

    @staticmethod
    def from_rows(rows: pa.Table, columns: Sequence[Column]) -> Episode:
        values = {column.key: np.full(len(rows) + 1, None) for column in columns if not column.is_in_file}
        for column in (each for each in columns if each.is_in_file):
            cells = rows[column.name].chunks + ([] if column.final is None else rows[column.final][-1:].chunks)
            values[column.key] = column.decode(pa.concat_arrays(cells))
        return Episode(task_id=rows[TASK_COLUMN][0].as_py(), length=len(rows), columns=columns, values=values)

    def to_tensordict(self, *, with_mask: bool = True) -> TensorDictBase:
        """As a collector's row, in memory of its own."""
        length = self.length
        arrays: Arrays = {MASK: np.ones(length, bool)} if with_mask else {}
        for column in self.columns:
            if column.is_at_key:
                arrays[column.key] = own_copy(self.values[column.key][:length])
            if column.is_under_next:
                arrays[under_next(column.key)] = own_copy(self.values[column.key][1:])
        arrays |= {flag: np.zeros((length, 1), bool) for flag in FLAGS}
        number = number_of_task(self.task_id)
        arrays |= {key: np.full(length, each) for key, each in {TRAJ_IDS: number, TASK_ID: number, VERSION: 0}.items()}
        flat = {key: to_tensor(array) for key, array in arrays.items()}
        return nest(flat, (length,), ["time"], torch.device("cpu"), groups=_groups(self.columns))


def _groups(columns: Iterable[Column]) -> dict[Key, Shape]:
    """As `Schema.groups`."""
    groups = {}
    for column in columns:
        group = column.key[1:-1] if column.key[0] == "next" else column.key[:-1]
        if group and column.batch_dims:
            groups[group] = groups[under_next(group)] = column.shape[: column.batch_dims]
    return groups
