"""Cuts the rows of a batch where their trajectories end."""

from __future__ import annotations

import numpy as np


class Pieces:
    """A *piece* is a trajectory's steps within one row. Pieces and steps are both counted through all slots and rows.

    Args:
        done: Whether each step ends its trajectory: [slots, rows, steps].
    """

    def __init__(self, done: np.ndarray) -> None:
        ends_piece = done.copy()
        ends_piece[..., -1] = True
        #: The first and the last step of each piece, and its length.
        self.last_steps = ends_piece.ravel().nonzero()[0]
        self.first_steps = np.zeros(len(self.last_steps), np.int64)
        self.first_steps[1:] = self.last_steps[:-1] + 1
        self.lengths = self.last_steps - self.first_steps + 1
        #: Each row's first and last piece: [slots, rows].
        bounds = self.first_steps.searchsorted(np.arange(0, done.size + 1, done.shape[-1]))
        self.first_of_row, self.last_of_row = (
            bounds[:-1].reshape(done.shape[:2]),
            bounds[1:].reshape(done.shape[:2]) - 1,
        )
