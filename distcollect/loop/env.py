"""All that the loop needs of an env."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from distcollect.data.arrays import Arrays, Key, as_key
from distcollect.data.group import Start
from distcollect.data.infos import Info
from distcollect.data.schema import Schema
from distcollect.data.specs import TensorSpec
from distcollect.loop.actions import ActionDecoder
from distcollect.loop.tape import Tape


class Bound(NamedTuple):
    """An env's work during one filling of a tape. `node/call_watch.py` knows each call by the name of its function."""

    #: `step_into(t, actions)`
    step: Callable[[int, Any], Sequence[int]]
    #: `reset_into(t, rows)`, for rows that have just taken a step. It returns the `last_infos` of that step.
    reset: Callable[[int, Any], Iterable[Info]]
    #: `step_into(t, actions, rows)`, for these ascending rows, if the env `can_step_some` and has the whole tape.
    step_some: Callable[[int, Any, list[int]], Sequence[int]] | None = None
    #: Whether the actions, which are then indices, come as a list. That is quicker to read than an array.
    takes_lists: bool = False

    def step_on_arrays(self, t: int, actions: Any) -> Sequence[int]:
        return self.step(t, actions.tolist() if self.takes_lists else actions)


class SteppedEnv:
    """An env that writes straight into a tape. Its envs are the tape's rows from `row_offset` on.

    It never resets by itself as far as the caller can see: a step always writes the true next observation.
    """

    batch_size: torch.Size
    #: The fields that the env writes.
    schema: Schema
    action_spec: TensorSpec
    action_key: str | Key
    #: True if a row that ended must not be reset: its next step is a dummy that yields the first observation.
    dummy_steps = False
    #: True if a step may leave rows out.
    can_step_some = False

    @cached_property
    def rows(self) -> int:
        """The number of envs in the batch."""
        return math.prod(self.batch_size)

    @cached_property
    def decode(self) -> ActionDecoder:
        return ActionDecoder(self.action_spec, as_key(self.action_key), len(self.batch_size))

    def reset_into(self, tape: Tape, t: int, rows: list[int], row_offset: int) -> None:
        """Start new episodes in these ascending rows of the tape, and write their observation `t`.

        Like `start_episodes`, it raises `SpecsChanged` if the env's first reset, or a task's options, changed them.
        """
        raise NotImplementedError

    def step_into(self, tape: Tape, t: int, actions: Any, row_offset: int) -> Sequence[int]:
        """Take step `t` with the decoded actions of all the tape's rows; return the rows that ended, ascending.

        The step's flags are false beforehand. Only `bind` calls this.
        """
        raise NotImplementedError

    def bind(self, tape: Tape, row_offset: int) -> Bound:
        """An env whose steps are short overrides this, to decide once what it would otherwise ask on each of them."""

        def reset_into(t: int, rows: Sequence[int]) -> Iterable[Info]:
            infos = self.last_infos(list(rows), row_offset)
            self.reset_into(tape, t, list(rows), row_offset)
            return infos

        return Bound(lambda t, actions: self.step_into(tape, t, actions, row_offset), reset_into)

    def start_episodes(self, tape: Tape, starts: Sequence[Start], row_offset: int) -> None:
        """Reset the env's first rows as their tasks say, and write observation 0. It has just been seeded.

        The other rows are reset too, unless the env can leave them out of its steps.
        """
        raise NotImplementedError

    def last_infos(self, rows: list[int], row_offset: int) -> list[Info]:
        """The numbers and strings in the info of the latest step, for these ascending rows of the tape."""
        return [{}] * len(rows)

    def see_outputs(self, written: Arrays) -> None:
        """Take note of all that the policy wrote for the next step. Only `rollout` shows an env that."""

    def continue_from(self, tape: Tape, t: int) -> None:
        """Let the script's `step` go on from observation `t` of the tape on which `rollout` has ended."""
