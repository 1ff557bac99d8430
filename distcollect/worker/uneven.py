"""The loop's bookkeeping for vector envs that spend a dummy step on each reset."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distcollect.data.keys import NEXT_TERMINATED, NEXT_TRUNCATED
from distcollect.data.recording import episode_ends
from distcollect.envs.infos import Info
from distcollect.worker.loop import Rollout, Steps


class UnevenRollout(Rollout):
    """Steps until every row has enough real steps, and keeps the first of them.

    A row with fewer resets gets there sooner. Its surplus is dropped, so its trajectory is truncated at the gap.
    The trajectories on both sides of a gap are cuts, since neither is a whole episode.
    """

    def _capacity(self) -> int:
        return 2 * self._steps  # at worst, a dummy step before every real one

    def _rewind(self) -> None:
        if self._needs_reset:
            self.recorder.rows.idle = ()
            #: Whether each row's trajectory began at a gap, in the middle of an episode.
            self._began_at_gap = np.zeros(self._tape.rows, bool)
        super()._rewind()
        self._is_real = np.zeros((self._tape.rows, self._tape.steps), bool)
        self._real_steps = np.zeros(self._tape.rows, np.int64)
        #: By row and real step: the infos of the steps that end an episode or a row.
        self._infos: dict[tuple[int, int], Info] = {}

    def _find_next_limit_step(self) -> int:
        return 0  # every step must be counted

    def _after_step(self, t: int, ended: Sequence[int]) -> bool:
        self._is_real[:, t] = True
        if dummy_rows := list(self.recorder.rows.idle):
            self._is_real[dummy_rows, t] = False
            self._begin_trajectories(dummy_rows, t + 1)
        self.recorder.rows.idle = ended
        self._real_steps += self._is_real[:, t]
        rows = list(ended)
        if t + 1 >= self._steps:
            rows = sorted({*rows, *np.flatnonzero(self._is_real[:, t] & (self._real_steps == self._steps)).tolist()})
        for row, info in zip(rows, self._env.last_infos(rows, 0) if rows else (), strict=True):
            self._infos[row, int(self._real_steps[row]) - 1] = info
        return t + 1 >= self._steps and bool(self._real_steps.min() >= self._steps)

    def _gather(self) -> Steps:
        rows = np.arange(self._tape.rows)
        # Where each row's first real steps lie on the tape: a stable sort puts them in front, in order.
        kept = np.argsort(~self._is_real, axis=1, kind="stable")[:, : self._steps]
        columns = {key: column[rows[:, None], kept] for key, column in self._columns().items()}

        has_surplus = self._real_steps > self._steps
        ended = (columns[NEXT_TERMINATED] | columns[NEXT_TRUNCATED])[..., 0]
        columns[NEXT_TRUNCATED][has_surplus & ~ended[:, -1], -1] = True
        cuts = self._note_gaps(ended, has_surplus)
        if has_surplus.any():
            self._begin_trajectories(np.flatnonzero(has_surplus).tolist(), self._taken)

        # No reset overwrites a final observation here: it lies on the tape, right after its step.
        end_rows, end_steps = episode_ends(columns[NEXT_TERMINATED] | columns[NEXT_TRUNCATED])
        obs = self._tape.obs.items()
        return Steps(
            observations={key: column[rows[:, None], kept] for key, column in obs},
            last_observations={key: column[rows, kept[:, -1] + 1] for key, column in obs},
            final_observations={key: column[end_rows, kept[end_rows, end_steps] + 1] for key, column in obs},
            columns=columns,
            last_infos=[self._infos[row, self._steps - 1] for row in self._all_rows],
            final_infos=[self._infos[end] for end in zip(end_rows.tolist(), end_steps.tolist(), strict=True)],
            cuts=cuts,
        )

    def _note_gaps(self, ended: np.ndarray, has_surplus: np.ndarray) -> list[int]:
        """Returns the cuts among the kept steps, of which those in `ended` end an episode: [rows, steps]."""
        is_cut = np.zeros_like(ended)
        is_cut[:, -1] = has_surplus & ~ended[:, -1]
        ends_now = self._began_at_gap & ended.any(axis=1)
        is_cut[ends_now, ended[ends_now].argmax(axis=1)] = True
        is_in_an_episode = self._is_real[:, self._taken - 1].copy()
        is_in_an_episode[list(self.recorder.rows.idle)] = False
        self._began_at_gap = np.where(has_surplus, is_in_an_episode, self._began_at_gap & ~ends_now)
        return np.flatnonzero(is_cut).tolist()
