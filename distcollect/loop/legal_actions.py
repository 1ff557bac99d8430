"""Keeps a fragment's random actions within the env's action masks, which are known only one step at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distcollect.data.arrays import Arrays, Key
from distcollect.data.schema import Role, Schema
from distcollect.loop.actions import select
from distcollect.loop.env import SteppedEnv
from distcollect.loop.masks import ActionMask, find_masks, warn_of_misfit
from distcollect.loop.tape import Tape


class LegalActions:
    """Knows the masks on an env's tape. `idle_rows` gives the rows whose next step is not recorded."""

    def __init__(self, env: SteppedEnv, *, idle_rows: Callable[[], Sequence[int]]) -> None:
        self._env, self._idle_rows = env, idle_rows
        self._masks: list[ActionMask] = []
        #: The schema in which `_masks` were found.
        self._schema: Schema | None = None
        self._tape: Tape | None = None
        self._warned: set[Key] = set()

    def among(self, drawn: Any, *, tape: Tape, columns: Arrays, episode_start: np.ndarray) -> Any:
        """`drawn` itself if there is no mask. Otherwise, a stand-in whose item `t` is legal after observation `t`.

        `drawn` are decoded actions with time first, and `columns` record them.
        """
        is_new, self._tape = tape is not self._tape, tape  # a mask in `info` may come only with the first step
        if not self._masks_on(tape) and not is_new:
            return drawn
        return _ByStep(lambda t: self._take(select(drawn, t), tape, t, columns, episode_start))

    def _take(self, actions: Any, tape: Tape, t: int, columns: Arrays, episode_start: np.ndarray) -> Any:
        for mask in self._masks_on(tape):
            field = tape.schema.fields[mask.key]
            strict = np.full(tape.rows, not field.may_be_empty)
            if len(idle_rows := self._idle_rows()):  # they get legal actions too, since some envs step them anyway
                strict[list(idle_rows)] = False
            if field.role is Role.INFO:  # it is recorded as zeros if a reset does not give it
                strict &= episode_start != t
            own = actions[mask.action_key] if isinstance(actions, dict) else actions
            if mask.make_legal(own, lambda key: tape.obs[key][:, t], strict=strict):
                self._env.decode.write(mask.action_key, own, columns[mask.action_key][:, t])
        return actions

    def _masks_on(self, tape: Tape) -> list[ActionMask]:
        if tape.schema is not self._schema:
            self._schema = tape.schema
            forms = {key: (field.shape, field.dtype) for key, field in tape.schema.stored_once.items()}
            self._masks, misfits = find_masks(self._env.decode.specs, len(self._env.batch_size), forms)
            for key in misfits:
                if key not in self._warned:
                    self._warned.add(key)
                    warn_of_misfit(key, forms[key])
        return self._masks


@dataclass(frozen=True)
class _ByStep:
    """Actions that are worked out when they are looked up."""

    take: Callable[[int], Any]

    def __getitem__(self, t: int) -> Any:
        return self.take(t)
