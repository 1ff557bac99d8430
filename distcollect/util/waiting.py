"""Waits: when one with no limit says what it waits for, and a limit that leaves out this process's pauses."""

from __future__ import annotations

import time

_LONGEST_GAP = 1.5  # seconds
_FIRST_NOTICE = 30.0


def next_notice(waited: float) -> float:
    """The seconds until the next notice: they come at doubling intervals, of at most 10 minutes."""
    return min(max(waited, _FIRST_NOTICE), 600)


def abbreviate(items: list[str]) -> str:
    """The first few of `items`, and how many more there are."""
    return ", ".join(items[:4]) + (f" and {len(items) - 4} more" if len(items) > 4 else "")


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
