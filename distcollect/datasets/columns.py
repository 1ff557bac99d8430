"""How each entry of an episode lies in a Parquet column, with a row for each step."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from distcollect.data.arrays import OBJECT, Key, Shape, format_key, numpy_dtype, to_array, to_tensor
from distcollect.data.compression import IMAGE_BYTES
from distcollect.data.exclusion import is_excluded
from distcollect.data.keys import under_next
from distcollect.data.schema import Field
from distcollect.data.widening import holds
from distcollect.util.errors import final

#: The columns that every file has in front of the entries.
TASK_COLUMN, STEP_COLUMN = "task_id", "step"
_BFLOAT16 = numpy_dtype(torch.bfloat16)
#: For an info entry whose objects are numbers or None. They lie in float64, as in an episode that has them in a tensor.
_OBJECT_NUMBERS = {"flags": bool, "integers": int, "numbers": float}
_BLOBS = {"raw": pa.large_binary(), "bytes": pa.large_binary(), "text": pa.large_string(), "json": pa.large_string()}


@dataclass(frozen=True, kw_only=True)
class Column:
    """One entry. Files hold these as JSON."""

    name: str
    key: Key
    #: Those of one step's value. The dtype has numpy's name, or is "bfloat16".
    shape: Shape
    dtype: str
    #: The dtype of the numbers in the file, or "raw" for an array's own bytes. For objects: "text", "bytes", "json",
    #: one of `_OBJECT_NUMBERS`, or "nothing" for an info entry that is always None.
    stored_as: str
    #: As in a `Field`.
    role: str
    batch_dims: int
    #: For a value that lies between two steps: the column that has, in an episode's last row, the value after that.
    final: str | None
    #: Whether an episode shows it at `key`, and whether it shows the following value under "next".
    is_at_key: bool
    is_under_next: bool

    @staticmethod
    def from_json(entries: Mapping[str, Any]) -> Column:
        return Column(**{**entries, "key": tuple(entries["key"]), "shape": tuple(entries["shape"])})

    @property
    def is_info(self) -> bool:
        return self.role == "info" and self.final is not None

    @property
    def is_in_file(self) -> bool:
        """An entry that is always None has no type yet, so it must not give the column one."""
        return self.stored_as != "nothing"

    @property
    def arrow_type(self) -> pa.DataType:
        if self.stored_as in _OBJECT_NUMBERS:
            return pa.float64()
        if self.stored_as in _BLOBS:
            return _BLOBS[self.stored_as]
        number = pa.from_numpy_dtype(np.dtype(self.stored_as))
        return number if math.prod(self.shape) == 1 else pa.large_list(number)

    def shown_at(self) -> list[Key]:
        return [self.key] * self.is_at_key + [under_next(self.key)] * self.is_under_next

    def encode(self, values: np.ndarray) -> pa.Array:
        """`values` is [steps, *shape]. The result may share its memory."""
        if self.dtype == "object":
            cells = values.tolist()
            if self.stored_as in _OBJECT_NUMBERS:
                cells = [None if each is None else float(each) for each in cells]
            return pa.array([*map(json.dumps, cells)] if self.stored_as == "json" else cells, self.arrow_type)
        if self.stored_as == "raw":
            data = np.ascontiguousarray(values)
            offsets = np.arange(len(values) + 1) * data[0].nbytes
            return pa.Array.from_buffers(self.arrow_type, len(values), [None, *map(pa.py_buffer, (offsets, data))])
        values = to_tensor(values.copy()).float().numpy() if values.dtype == _BFLOAT16 else values
        numbers, size = arrow_numbers(values.astype(self.stored_as, copy=False)), math.prod(self.shape)
        if size == 1:
            return numbers
        return pa.LargeListArray.from_arrays(arrow_numbers(np.arange(len(values) + 1) * size), numbers)

    def decode(self, cells: pa.Array) -> np.ndarray:
        """The reverse of `encode`, in memory of its own."""
        shape = (len(cells), *self.shape)
        if kind := _OBJECT_NUMBERS.get(self.stored_as):
            return np.array([None if each is None else kind(each) for each in cells.to_pylist()], OBJECT)
        if self.dtype == "object":
            return _objects(cells.to_pylist(), shape, is_json=self.stored_as == "json")
        if self.stored_as == "raw":
            _, offsets, data = cells.buffers()
            start = np.frombuffer(offsets, np.int64)[cells.offset]
            return np.frombuffer(data, self.dtype, count=math.prod(shape), offset=start).reshape(shape).copy()
        numbers = (cells if math.prod(self.shape) == 1 else cells.flatten()).to_numpy(zero_copy_only=False)
        if self.dtype == "bfloat16":
            return to_array(torch.tensor(numbers).bfloat16()).reshape(shape)
        return numbers.astype(self.dtype).reshape(shape)


def arrow_numbers(values: np.ndarray) -> pa.Array:
    """Not `pa.array`, which would import pandas into every worker."""
    data = np.packbits(values.ravel(), bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, [None, pa.py_buffer(data)])


def _objects(cells: list[Any], shape: Shape, *, is_json: bool) -> np.ndarray:
    objects, nested = np.empty(shape, OBJECT), [json.loads(each) for each in cells] if is_json else cells
    for index in np.ndindex(shape):
        value = nested
        for place in index:
            value = value[place]
        objects[index] = value
    return objects


def lay_out(
    fields: Mapping[Key, Field], values: Mapping[Key, np.ndarray], *, exclude_keys: Collection[Key] = ()
) -> tuple[Column, ...]:
    """The columns that hold these values of these fields. Objects that none can hold are "unfit"."""
    taken, columns = {TASK_COLUMN, STEP_COLUMN}, []

    def free_name(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    for key, field in sorted(fields.items(), key=lambda item: item[1].is_info):  # so that those never displace a name
        is_at_key = not is_excluded(key, exclude_keys)
        is_under_next = field.also_under_next and not is_excluded(under_next(key), exclude_keys)
        if is_at_key or is_under_next:
            column = Column(
                name=(name := free_name(".".join(key))),
                key=key,
                shape=tuple(field.shape),
                dtype="bfloat16" if field.dtype == _BFLOAT16 else field.dtype.name,
                stored_as=_storage(field, values[key]),
                role=field.role.value,
                batch_dims=field.batch_dims,
                final=free_name(f"final.{name}") if field.also_under_next else None,
                is_at_key=is_at_key,
                is_under_next=is_under_next,
            )
            columns.append(column)
    return tuple(columns)


def _storage(field: Field, values: np.ndarray) -> str:
    if field.dtype == OBJECT:
        kinds = set(map(type, values.flat)) - {type(None)}
        if field.is_info and not field.shape and (kind := _kind_of_numbers(values)):
            return kind
        if not field.shape and (kinds <= {str, np.str_} or kinds == {bytes}):
            return "bytes" if kinds == {bytes} else "text" if all(map(_is_plain, values)) else "unfit"
        return "json" if all(map(_is_plain, values.flat)) else "unfit"
    if field.dtype.kind == "c" or (field.dtype == np.uint8 and math.prod(field.shape) >= IMAGE_BYTES):
        return "raw"
    if field.is_info and holds(np.dtype(np.float64), values):  # it may be a flag in one episode and 0.5 in the next
        return "float64"
    return "float32" if field.dtype in (_BFLOAT16, np.float16) else field.dtype.name


def _kind_of_numbers(objects: np.ndarray) -> str | None:
    given = [each for each in objects if each is not None]
    if not all(isinstance(each, int | float | np.number | np.bool_) for each in given):
        return None
    kind = {"b": "flags", "i": "integers", "u": "integers", "f": "numbers"}.get((numbers := np.array(given)).dtype.kind)
    return "nothing" if not given else kind if kind and holds(np.dtype(np.float64), numbers) else None


def _is_plain(value: Any) -> bool:
    """Whether JSON gives it back as it is."""
    if type(value) is list:
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(type(name) is str and _is_plain(each) for name, each in value.items())
    if type(value) in (str, np.str_):
        return value.isascii() or value.encode(errors="replace").decode() == value
    return value is None or type(value) in (bool, int, float)


def refuse_unfit(columns: Iterable[Column], values: Mapping[Key, np.ndarray]) -> None:
    for column in columns:
        if column.stored_as == "unfit":
            example = next(each for each in values[column.key].flat if not _is_plain(each))
            raise final(
                TypeError(
                    f"a data set cannot hold {format_key(column.key)}, which is {reprlib.repr(example)}. It holds "
                    "tensors, text, bytes, and lists and dicts of numbers and text: make it one of those, or pass "
                    f"exclude_keys={[each[0] if len(each) == 1 else each for each in column.shown_at()]}"
                )
            )


def difference(known: Sequence[Column], new: Sequence[Column]) -> tuple[str, str, str] | None:
    """A key that keeps `new` out of a folder of `known` columns, and its form in each. Info entries may be absent."""
    ours, theirs = ({key: column for column in each for key in column.shown_at()} for each in (known, new))
    for key in (*ours, *theirs):
        pair = [ours.get(key), theirs.get(key)]
        are_infos = all(column is None or column.is_info for column in pair)
        one, other = (_form(column, is_info=are_infos) for column in pair)
        if one != other and not (are_infos and None in pair):
            return format_key(key), one, other
    return None


def _form(column: Column | None, *, is_info: bool) -> str:
    if column is None:
        return "nothing"
    if is_info:
        return f"a column of {column.arrow_type}"
    return f"shape {list(column.shape)} and dtype {column.stored_as if column.dtype == 'object' else column.dtype}"


def find_column(typed: str, names: Sequence[str], *, flag: str) -> str:
    """The name that was typed after a command's flag, whole or from a dot on."""
    found = [typed] if typed in names else [name for name in names if name.endswith(f".{typed}")]
    if len(found) != 1:
        raise ValueError(f"{flag} must be one of {found or list(names)}, not {typed!r}")
    return found[0]
