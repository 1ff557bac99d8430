"""The schema: which fields a step has, and what each of them is for.

An env describes its own fields, and the loop adds the policy's. The tape, a `ParallelEnv`'s shared memory, the fragment
and the batch are all laid out from that description.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distcollect.data.arrays import Arrays, Key, Shape, format_key
from distcollect.data.keys import DONE, FLAGS, NEXT_DONE, NEXT_TERMINATED, TERMINATED, TRUNCATED, under_next


class Role(enum.Enum):
    """What a field is for. Whoever adds a field states its role."""

    OBSERVATION = "observation"
    #: An entry of the env's `state_spec`, which a policy may set.
    STATE = "state"
    ACTION = "action"
    #: Says which actions are legal, or which agents are present.
    MASK = "mask"
    REWARD = "reward"
    #: Says that an episode begins or ends.
    FLAG = "flag"
    #: Recorded, but in no spec: an entry of gym's `info`, or the step count.
    INFO = "info"
    #: What a policy writes besides its actions, recurrent state included.
    POLICY_OUTPUT = "policy output"
    #: An entry of the episode's task, in a data set. Elsewhere the learner adds those.
    TASK = "task"


@dataclass(frozen=True, kw_only=True)
class Field:
    """The value of one key, for one env and one step."""

    shape: Shape
    dtype: np.dtype
    role: Role
    #: How many of the first dimensions of `shape` are batch dimensions of the group that holds the key, as agents are.
    batch_dims: int = 0
    #: True for a value that lies between two steps, as an observation does. It is stored once, and a batch shows it
    #: twice: under "next" for the step before it, and at the root for the step after it.
    also_under_next: bool = False
    #: True for an entry outside the specs whose values have outgrown the shape or dtype that it began with.
    widened: bool = False
    #: True for an action mask that allows nothing at a dead end, where the env takes any action and ends the episode.
    may_be_empty: bool = False

    @property
    def is_info(self) -> bool:
        """Whether it is an entry of the env's outside its specs, which may come, go and change its form."""
        return self.role is Role.INFO and self.also_under_next

    def __str__(self) -> str:
        return f"shape {list(self.shape)} and dtype {self.dtype}"


class Schema:
    """Fields by their keys in a batch, in the order in which they are stored. A schema never changes."""

    def __init__(self, fields: Mapping[Key, Field] | None = None) -> None:
        self.fields: Mapping[Key, Field] = dict(fields or {})

    def with_fields(self, fields: Mapping[Key, Field]) -> Schema:
        """A new schema, in which `fields` are added or replace those with the same keys."""
        return Schema({**self.fields, **fields})

    def keys_with(self, role: Role) -> list[Key]:
        return [key for key, field in self.fields.items() if field.role is role]

    @cached_property
    def stored_once(self) -> Mapping[Key, Field]:
        """The fields that are `also_under_next`."""
        return {key: field for key, field in self.fields.items() if field.also_under_next}

    @cached_property
    def per_step(self) -> Mapping[Key, Field]:
        """The other fields, which have one value for each step."""
        return {key: field for key, field in self.fields.items() if not field.also_under_next}

    @cached_property
    def unpacked(self) -> Mapping[Key, Field]:
        """The fields of an unpacked fragment: the stored ones, and those that are worked out from them."""
        fields = {}
        for key, field in self.stored_once.items():
            fields[key] = fields[under_next(key)] = field
        return {**fields, **self.per_step, NEXT_DONE: self.fields[NEXT_TERMINATED]}

    @cached_property
    def unpacked_bytes(self) -> int:
        """The size of one unpacked frame."""
        return sum(math.prod(field.shape) * field.dtype.itemsize for field in self.unpacked.values())

    @cached_property
    def groups(self) -> Mapping[Key, Shape]:
        """The batch dimensions that groups add to the env's, such as one for agents. They hold under "next" too."""
        groups = {}
        for key, field in self.fields.items():
            group = key[1:-1] if key[0] == "next" else key[:-1]
            if group and field.batch_dims:
                groups[group] = groups[under_next(group)] = field.shape[: field.batch_dims]
        return groups

    @cached_property
    def group_flags(self) -> list[Key]:
        """The keys of the groups' own "done", "terminated" and "truncated"."""
        return [key for key in self.keys_with(Role.FLAG) if key[-1:] in FLAGS and key[:-1] not in ((), ("next",))]

    def cut_groups(self, arrays: Arrays, index: Any) -> None:
        """End every agent at `index` of those flags that `arrays` holds. One that has not terminated is truncated."""
        for key in self.group_flags:
            if key not in arrays:
                continue
            if key[-1:] == DONE:
                arrays[key][index] = True
            elif key[-1:] == TRUNCATED:
                terminated = arrays.get(key[:-1] + TERMINATED)
                arrays[key][index] |= True if terminated is None else ~terminated[index]

    def difference(self, other: Schema) -> tuple[str, str, str] | None:
        """A key in which they differ, and its form in each. Order, roles and the env's info entries do not count."""
        for key in (*other.unpacked, *self.unpacked):
            fields = [each.unpacked.get(key) for each in (self, other)]
            ours, theirs = (str(field or "nothing") for field in fields)
            if ours != theirs and not all(field is None or field.is_info for field in fields):
                return format_key(key), ours, theirs
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and list(self.fields.items()) == list(other.fields.items())

    def __hash__(self) -> int:
        return hash(tuple(self.fields.items()))

    def __reduce__(self) -> tuple[type[Schema], tuple[Mapping[Key, Field]]]:
        return Schema, (self.fields,)  # without the cached properties

    def __repr__(self) -> str:
        entries = (f"{format_key(key)}: {field.role.value} of {field}" for key, field in self.fields.items())
        return f"Schema({'; '.join(entries)})"
