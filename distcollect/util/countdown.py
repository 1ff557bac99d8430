"""A time limit that does not count the time for which this process was paused."""

from __future__ import annotations

import time

_LONGEST_GAP = 1.5  # seconds


class Countdown:
    """Runs out after `seconds`, provided that `expired` is called about once a second, or more often.

    A longer gap between two calls means that the process was stopped, or that some thread held the GIL. Whatever is
    being timed could not go on either, so only a small part of such a gap counts.
    """

    def __init__(self, seconds: float) -> None:
        self._left = seconds
        self._longest_gap = min(_LONGEST_GAP, seconds / 5)
        self._last_call = time.monotonic()

    def expired(self) -> bool:
        now = time.monotonic()
        self._left -= min(now - self._last_call, self._longest_gap)
        self._last_call = now
        return self._left < 0
