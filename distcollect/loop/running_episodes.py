"""The episode that each row of a tape runs, and how those on it have ended."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence

import numpy as np

from distcollect.data.arrays import Arrays, Key
from distcollect.data.widening import end_to_end, form_of
from distcollect.loop.env import Info, SteppedEnv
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
        #: The first step after which an episode may have reached a limit.
        self.next_check = sys.maxsize
        self._has_limits = bool(limits.in_force())
        #: For each step on which episodes ended: how many did, and their final observations.
        self._finals: list[tuple[int, Arrays]] = []
        self.final_infos: list[Info] = []

    def rewind(self, *, reset: bool = False) -> None:
        """Begin the tape again: from the observation after its last step, or with new episodes in every row."""
        taken, self.taken = 0 if reset else self.taken, 0
        self.tape.rewind(taken)
        self.start -= taken
        self.next_check = self._limits.next_check(self.start)
        if reset:
            self.env.reset_into(self.tape, 0, self.all_rows, 0)
            self.begin(self.all_rows, 0)

    def begin(self, rows: list[int], t: int) -> None:
        """Note that these rows start trajectories on step `t`."""
        self.start[rows[0] if len(rows) == 1 else rows] = t
        self.recorder.clear_state(self.tape, t, rows)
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
        self.final_infos += self.env.last_infos(rows, 0)
        index = slice(rows[0], rows[0] + 1) if len(rows) == 1 else np.array(rows)  # a slice is much quicker
        self._finals.append((len(rows), {key: column[index, t].copy() for key, column in self.tape.obs.items()}))

    def forget_ends(self) -> None:
        self._finals, self.final_infos = [], []

    def final_observations(self) -> Arrays:
        """Those that `keep_ends` has kept, in its order."""
        finals = {}
        for key, column in self.tape.obs.items():
            if key in self.env.schema.fields and self._finals:
                finals[key] = np.concatenate([values[key] for _, values in self._finals], dtype=column.dtype)
            else:
                finals[key] = end_to_end(
                    [(0, {key: column[:0, 0]}), *self._finals], key, form=form_of(column, leading=2)
                )
        return finals

    def columns(self) -> Arrays:
        """What the policy and the env have written for each step: [rows, steps of the tape, ...]."""
        return self.recorder.columns | self.tape.outcomes
