"""The loop's bookkeeping for vector envs that spend a dummy step on each reset."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distcollect.arrays import Arrays
from distcollect.rollout.fragment import NEXT_TERMINATED, NEXT_TRUNCATED
from distcollect.rollout.loop import Rollout


class UnevenRollout(Rollout):
    """Steps until every row has enough real steps, and keeps the first of them."""

    def _capacity(self) -> int:
        return 2 * self._steps  # at worst, a dummy step before every real one

    def _rewind(self) -> None:
        if self._stop < 0:
            self._dummy: list[int] = []
        super()._rewind()
        self._real = np.zeros(self._tape.reward.shape, bool)
        self._filled = np.zeros(self._tape.rows, np.int64)

    def _set_alarm(self) -> None:
        self._alarm = 0

    def _boundary(self, t: int, ended: Sequence[int]) -> bool:
        self._real[:, t] = True
        if self._dummy:
            self._real[self._dummy, t] = False
            self._begin(self._dummy, t + 1)
        self._dummy = list(ended)
        self._filled += self._real[:, t]
        return t + 1 >= self._steps and bool(self._filled.min() >= self._steps)

    def _gather(self) -> tuple[Arrays, Arrays, Arrays]:
        rows = np.arange(self._tape.rows)[:, None]
        kept = np.argsort(~self._real, axis=1, kind="stable")[:, : self._steps]
        columns = {key: column[rows, kept] for key, column in self._columns().items()}
        overfull = self._filled > self._steps
        columns[NEXT_TRUNCATED][overfull & ~columns[NEXT_TERMINATED][:, -1, 0], -1] = True
        if overfull.any():
            self._begin(np.flatnonzero(overfull).tolist(), self._stop)
        step, row = np.nonzero((columns[NEXT_TERMINATED] | columns[NEXT_TRUNCATED])[..., 0].T)
        tail = np.concatenate([rows[:, 0], row]), np.concatenate([kept[:, -1], kept[row, step]]) + 1
        observed = self._tape.obs.items()
        return (
            {key: column[rows, kept] for key, column in observed},
            {key: column[tail] for key, column in observed},
            columns,
        )
