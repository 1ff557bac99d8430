"""The one interface by which a policy is called."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distcollect.data.arrays import Arrays, Key, Shape, as_key, format_key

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
    #: The key of each action, with the number of batch dimensions that its group adds to the env's.
    actions: Mapping[Key, int]
    #: The inputs that a policy may set.
    state: Collection[Key]
    #: The rewards and flags, which are the env's to give whatever a policy writes there.
    outcomes: Collection[Key]
    #: As in `Schema`.
    groups: Mapping[Key, Shape]
    #: The previous rewards that a policy may ask for, each with its shape.
    previous_rewards: Mapping[Key, Shape] = field(default_factory=dict)
    #: Whether an idle row needs a legal action all the same, since the env has masks and cannot leave the row out.
    checks_idle_actions: bool = False


class Rows:
    """Where each env of a worker stands on the present step. The caller of an actor keeps it up to date."""

    #: The rows whose steps are not recorded.
    idle: Sequence[int] = ()
    step = 0
    #: That of the weights.
    version = 0

    def __init__(self) -> None:
        #: The step on which each row's episode began.
        self.episode_start: np.ndarray = np.empty(0, np.int64)
        #: The outputs that are inputs on the next step, if the policy looks for them: [rows, steps, ...].
        self.carried: Arrays = {}
        #: The step of `carried` that was written last, or None if it holds nothing to go on from.
        self.previous_step: int | None = None

    def __len__(self) -> int:
        return len(self.episode_start)

    def starts(self) -> np.ndarray:
        """Whether this is the first step of each row's episode."""
        starts: np.ndarray = self.episode_start == self.step
        return starts

    def afresh(self) -> np.ndarray:
        """Whether the policy has written nothing for each row that it could go on from."""
        return np.ones(len(self), bool) if self.previous_step is None else self.starts()

    def last_output(self, key: Key) -> np.ndarray:
        """What it wrote last under a key of `carried`."""
        return self.carried[key][:, self.previous_step or 0]


class Actor:
    """Turns the inputs of a step into the policy's outputs. Both are arrays with a row for each env."""

    #: Which of `is_init` and the previous rewards the policy uses. They are inputs from its second call on, and
    #: perhaps only its first call shows them.
    reads: tuple[Key, ...] = ()
    #: The outputs that it adds under "collector", where a policy may not write.
    collectors_keys: Collection[Key] = ()

    def act(self, inputs: Arrays, rows: Rows) -> Arrays:
        """The actor may edit the inputs. The outputs are valid until its next call."""
        raise NotImplementedError

    def explain_misfit(self) -> str:
        """What to add to the error if the env cannot take the actions of its first call."""
        return ""

    def trial(self) -> contextlib.AbstractContextManager[None]:
        """A context for calls whose actions are not played. They leave no trace in the policy."""
        return contextlib.nullcontext()


class SizedActor(Actor):
    """An actor that calls the policy with one batch size, which is at first the env's."""

    _size: Shape

    def resize(self, rows: int) -> None:
        self._size = (rows,)


def other_keys(changed: Collection[Key]) -> ValueError:
    return ValueError(
        f"the policy must write the same keys on every step, but wrote {', '.join(map(format_key, sorted(changed)))} "
        "on some only: write each key from the first step on, and to keep a value, write back the one you are given"
    )


def other_form(key: Key, *, shape: Shape, dtype: np.dtype, later: np.ndarray) -> ValueError:
    return ValueError(
        f"the policy wrote {format_key(key)} with shape {list(shape[1:])} and dtype {dtype}, "
        f"and later with shape {list(later.shape[1:])} and dtype {later.dtype}"
    )
