"""Records chosen entries of a gym `info` dict beside the observation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from distcollect.arrays import OBJECT
from distcollect.envs.base import blank
from distcollect.envs.tape import Tape


def check_info_keys(keys: Iterable[str] | str, taken: Iterable[str]) -> tuple[str, ...]:
    keys = (keys,) if isinstance(keys, str) else tuple(keys)
    if clash := set(keys) & {*taken, "action", "reward", "done", "terminated", "truncated", "next", "collector"}:
        raise ValueError(f"info_keys has {sorted(clash)}, which batches use for something else")
    return keys


def put_info(tape: Tape, row: int, t: int, keys: tuple[str, ...], info: Mapping[str, Any], stepped: bool) -> None:
    """An entry that is numeric at the first reset or step becomes a tensor; any other is kept as an object."""
    for name in keys:
        key, value = (name,), info.get(name)
        if (
            isinstance(value, int | float | np.generic | np.ndarray)
            and (array := np.asarray(value)).dtype.kind in "biuf"
        ):
            tape.declare(key, array.shape, array.dtype)
        elif value is not None or stepped:
            tape.declare(key, (), OBJECT)
        elif key not in tape.obs:
            continue
        column = tape.obs[key]
        if value is None and column.dtype != OBJECT:
            value = blank(column.shape[2:], column.dtype)
        tape.put(key, row, t, value)


def row_info(info: Mapping[str, Any], names: Iterable[str], row: int) -> dict[str, Any]:
    """One env's share of a vector env's `info`, where "_name" says which envs have "name"."""
    found = {}
    for name in names:
        if name in info and not name.startswith("_") and (f"_{name}" not in info or info[f"_{name}"][row]):
            values = info[name]
            found[name] = row_info(values, values, row) if isinstance(values, dict) else values[row]
    return found
