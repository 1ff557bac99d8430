"""Notices rounds of an evaluation that do not begin as the first one did."""

from __future__ import annotations

import logging

import numpy as np

from distcollect.batches.checksums import checksum

log = logging.getLogger("distcollect")


class Starts:
    """Compares the first observation of each episode with that of the same episode in the first round."""

    def __init__(self) -> None:
        self._first_round: list[int] | None = None
        self._has_warned = False
        #: Whether the latest round had the first one's starts. None if `exclude_keys` leaves no observation to tell by.
        self.are_same: bool | None = None

    def compare(self, columns: list[np.ndarray]) -> None:
        """Take a round's first observations, an array of [episodes, ...] for each key."""
        if not columns:
            return
        starts = [checksum(list(values)) for values in zip(*columns, strict=True)]
        self._first_round = self._first_round or starts
        differing = sum(now != first for now, first in zip(starts, self._first_round, strict=True))
        self.are_same = not differing
        if differing and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%d of %d episodes of this evaluation began with other observations than in its first round, so rounds "
                "differ by more than their weights. The likely causes are a wrapper that remembers earlier episodes, "
                "such as Atari's episodic lives (turn those off for evaluation), a generator that reset(seed=) does "
                "not reach, and an env that depends on the clock or a server",
                differing,
                len(starts),
            )
