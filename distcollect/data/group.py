"""A group: the consecutive episodes of one batch that one worker runs side by side."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from typing import Any

from distcollect.data.arrays import Arrays


@dataclass(frozen=True, kw_only=True, slots=True)
class Start:
    """What one task gives to its env's `reset`. None means that it gives nothing."""

    seed: int | None = None
    options: Any = None


@dataclass(frozen=True, kw_only=True, slots=True)
class EnvKwargs:
    """A task's keyword arguments for the env's factory. Two are equal if their pickles are."""

    pickled: bytes
    text: str = field(compare=False)

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True)
class Group:
    """The episodes that one credit asks for."""

    #: The `task_id` of its first episode, which is also the number that its seeds come from.
    first_task: int
    size: int
    #: What `tasks` returns, or None if the tasks are all empty. Only the worker can import what they may refer to.
    pickled: bytes | None
    env_kwargs: EnvKwargs | None = None
    #: For a data set: the start of each task's row in the summary, as JSON.
    labels: tuple[str, ...] = ()

    def tasks(self) -> tuple[list[Start], Arrays]:
        """Each episode's start, and the tasks' other entries, which are inputs of the policy: [size, ...]."""
        return ([Start()] * self.size, {}) if self.pickled is None else pickle.loads(self.pickled)
