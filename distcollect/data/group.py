"""A group: the consecutive episodes of one batch that one worker runs side by side."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any

from distcollect.data.arrays import Arrays


@dataclass(frozen=True, kw_only=True)
class Start:
    """What one task gives to its env's `reset`. None means that it gives nothing."""

    seed: int | None = None
    options: Any = None


@dataclass(frozen=True, kw_only=True)
class Group:
    """The episodes that one credit asks for."""

    #: The `task_id` of its first episode, which is also the number that its seeds come from.
    first_task: int
    size: int
    #: What `tasks` returns, or None if the tasks are all empty. Only the worker can import what they may refer to.
    pickled: bytes | None

    def tasks(self) -> tuple[list[Start], Arrays]:
        """Each episode's start, and the tasks' other entries, which are inputs of the policy: [size, ...]."""
        return ([Start()] * self.size, {}) if self.pickled is None else pickle.loads(self.pickled)
