"""Follows each row's trajectory from one fragment to the next."""

from __future__ import annotations

import numpy as np

_NEVER = np.iinfo(np.int64).min


class StepCounter:
    """Holds the length so far of each row's unfinished trajectory."""

    def __init__(self, rows: int) -> None:
        self._length = np.zeros((rows, 1), np.int64)

    def advance(self, done: np.ndarray) -> np.ndarray:
        """Take in a fragment's episode ends, and return how many steps of its trajectory came before each step.

        Both are [rows, steps]. For a row that had taken 2 steps before this fragment:

            time         0    1    2    3
            done         no   yes  no
            began       -2   -2    2    2     When the trajectory that runs at this time began.
            count        2    3    0    1
        """
        time = np.arange(done.shape[1] + 1)
        beginnings = np.hstack([-self._length, np.where(done, time[1:], _NEVER)])
        count: np.ndarray = time - np.maximum.accumulate(beginnings, axis=1)
        self._length = count[:, -1:]
        return count[:, :-1]
