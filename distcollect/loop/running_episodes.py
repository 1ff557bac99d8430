"""The episode that each row of a tape runs, and how those on it have ended."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence

import numpy as np

from distcollect.data.arrays import Arrays, Key
from distcollect.data.infos import Infos
from distcollect.loop.env import SteppedEnv
from distcollect.loop.finals import Finals
from distcollect.loop.options import EpisodeLimits
from distcollect.loop.recorder import Recorder
from distcollect.loop.tape import Tape


class RunningEpisodes:
    """What the stepper and its ending both work on: an env, its recorder, and a tape of `steps` steps.

    The images named in `as_indices`, which must be among the env's `palette_keys`, are recorded as palette indices.
    """

    def __init__(
        self,
        env: SteppedEnv,
        recorder: Recorder,
        *,
        steps: int,
        limits: EpisodeLimits,
        as_indices: Collection[Key] = (),
    ) -> None:
        self.env, self.recorder, self._limits = env, recorder, limits
        self.tape = Tape(env.schema, rows=env.rows, steps=steps, as_indices=as_indices)
        self.all_rows = list(range(env.rows))
        #: How many steps the tape holds.
        self.taken = 0
        #: The step of the tape on which each row's episode began. It is negative if that was on an earlier tape.
        self.start = np.zeros(env.rows, np.int64)
        self._start = self.start.data  # which takes a number sooner
        #: The first step after which an episode may have reached a limit.
        self.next_check = sys.maxsize
        self._has_limits = bool(limits.in_force())
        self.forget_ends()

    def rewind(self, *, reset: bool = False) -> None:
        """Begin the tape again: from the observation after its last step, or with new episodes in every row."""
        taken, self.taken = 0 if reset else self.taken, 0
        self.tape.rewind(taken)
        self.start -= taken
        self.next_check = self._limits.next_check(self.start)
        if reset:
            self.env.reset_into(self.tape, 0, self.all_rows, 0)
            self.begin(self.all_rows, 0)

    def begin(self, rows: Sequence[int], t: int) -> None:
        """Note that these rows start trajectories on step `t`."""
        for row in rows:
            self._start[row] = t
        if self.recorder.recurrent:
            self.recorder.clear_state(self.tape, t, list(rows))
        if self._has_limits:
            self.next_check = self._limits.next_check(self.start)

    def cut_at_limits(self, t: int, ended: Sequence[int]) -> list[int]:
        """Truncate the episodes that reach a limit on step `t`. Returns their rows, with `ended`."""
        rows = list(ended)
        if t >= self.next_check:
            cut = self._limits.reached(self.tape, t, self.start)
            cut[rows] = False
            self.tape.cut(cut, t)
            rows = sorted(rows + np.flatnonzero(cut).tolist())
        return rows

    def keep_ends(self, rows: list[int], t: int) -> None:
        """Copy observation `t` of `rows` and their infos, which a reset is about to overwrite."""
        self.final_infos.append(self.env.last_infos(rows, 0))
        self.finals.keep(rows, t)

    def forget_ends(self) -> None:
        self.finals = Finals(self.tape, declared=self.env.schema)
        self.final_infos: Infos = []

    def columns(self) -> Arrays:
        """What the policy and the env have written for each step: [rows, steps of the tape, ...]."""
        return self.recorder.columns | self.tape.outcomes
