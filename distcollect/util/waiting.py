"""When a wait with no limit says what it is waiting for."""

from __future__ import annotations

_FIRST_NOTICE = 30.0


def next_notice(waited: float) -> float:
    """The seconds until the next notice: they come at doubling intervals, of at most 10 minutes."""
    return min(max(waited, _FIRST_NOTICE), 600)


def abbreviate(items: list[str]) -> str:
    """The first few of `items`, and how many more there are."""
    return ", ".join(items[:4]) + (f" and {len(items) - 4} more" if len(items) > 4 else "")
