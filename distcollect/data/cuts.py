"""What a cut by the collector does to the flags of groups of agents."""

from __future__ import annotations

from typing import Any

from distcollect.data.arrays import Arrays
from distcollect.data.keys import DONE, TERMINATED, TRUNCATED
from distcollect.data.schema import Schema


def cut_groups(schema: Schema, arrays: Arrays, index: Any) -> None:
    """End every agent at `index` of those flags that `arrays` holds. One that has not terminated is truncated."""
    for key in schema.group_flags:
        if key not in arrays:
            continue
        if key[-1:] == DONE:
            arrays[key][index] = True
        elif key[-1:] == TRUNCATED:
            terminated = arrays.get(key[:-1] + TERMINATED)
            arrays[key][index] |= True if terminated is None else ~terminated[index]
