"""The summary: a row for each finished task. A column goes from flags to integers, numbers and text as it must."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

Value = bool | int | float | str
Row = dict[str, Value]
Types = dict[str, pa.DataType]
#: The columns that users are not shown: the task's digest, and where a kept episode lies in its file.
DIGEST, ROW_GROUP, FIRST_ROW = HIDDEN = "_digest", "_row_group", "_first_row"
_WIDTHS = [pa.bool_(), pa.int64(), pa.float64(), pa.string()]
_PYTHON_TYPES = (bool, int, float, str)


def types_of(rows: Iterable[Row]) -> Types:
    widths: dict[str, int] = {}
    for row in rows:
        for name, value in row.items():
            widths[name] = max(widths.get(name, 0), _PYTHON_TYPES.index(type(value)))
    return {name: _WIDTHS[width] for name, width in widths.items()}


def widest(all_types: Iterable[Mapping[str, pa.DataType]]) -> Types:
    joined: Types = {}
    for types in all_types:
        joined |= {name: max(kind, joined.get(name, kind), key=_WIDTHS.index) for name, kind in types.items()}
    return joined


def types_in(table: pa.Table | pa.Schema) -> Types:
    return {field.name: field.type for field in (table.schema if isinstance(table, pa.Table) else table)}


def to_table(rows: Sequence[Row], types: Types) -> pa.Table:
    return pa.table({name: _column([row.get(name) for row in rows], kind) for name, kind in types.items()})


def _column(values: list[Value | None], kind: pa.DataType) -> pa.Array:
    convert = _text if kind == pa.string() else _PYTHON_TYPES[_WIDTHS.index(kind)]
    return pa.array([None if value is None else convert(value) for value in values], kind)


def _text(value: Value) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def widened(table: pa.Table, types: Types) -> pa.Table:
    has = types_in(table)
    columns = {
        name: table[name].cast(kind, safe=False) if name in has else pa.nulls(len(table), kind)
        for name, kind in types.items()
    }
    return pa.table(columns)
