"""The one interface by which a policy is called."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distcollect.data.arrays import Arrays, Key, Shape, as_key

Policy = Callable[..., Any]


def asks_for(policy: Policy | None, key: Key) -> bool:
    """Whether `key` is among the policy's `in_keys`."""
    return key in map(as_key, getattr(policy, "in_keys", ()))


@dataclass(frozen=True, kw_only=True)
class EnvKeys:
    """All that an actor needs to know about the env. It never changes."""

    batch_size: Shape
    observations: Sequence[Key]
    #: Where a policy's one output goes. It is empty if the env takes several actions.
    action: Key
    #: The inputs that a policy may set.
    state: Collection[Key]
    #: The rewards and flags, which are the env's to give whatever a policy writes there.
    outcomes: Collection[Key]
    #: As in `Schema`.
    groups: Mapping[Key, Shape]


class Rows:
    """Where each env of a worker stands on the present step. The caller of an actor keeps it up to date."""

    def __init__(self) -> None:
        #: The rows whose action the env will ignore.
        self.idle: Sequence[int] = ()
        self.step = 0
        #: The step on which each row's episode began.
        self.episode_start: np.ndarray = np.empty(0, np.int64)
        #: The outputs that are inputs on the next step, if the policy looks for them: [rows, steps, ...].
        self.carried: Arrays = {}
        #: The step of `carried` that was written last, or None if it holds nothing to go on from.
        self.previous_step: int | None = None

    def starts(self) -> np.ndarray:
        """Whether this is the first step of each row's episode."""
        starts: np.ndarray = self.episode_start == self.step
        return starts


class Actor:
    """Turns the inputs of a step into the policy's outputs. Both are arrays with a row for each env."""

    #: Whether the policy uses `is_init`. Its first call may show that it does.
    reads_is_init = False

    def act(self, inputs: Arrays, rows: Rows) -> Arrays:
        """The actor may edit the inputs. The outputs are valid until its next call."""
        raise NotImplementedError

    def trial(self) -> contextlib.AbstractContextManager[None]:
        """A context for calls whose actions are not played. They leave no trace in the policy."""
        return contextlib.nullcontext()
