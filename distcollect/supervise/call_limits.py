"""How long a call of the user's code may last under `step_timeout`. No I/O and no clock."""

from __future__ import annotations

import math
from collections.abc import Mapping

SHORTEST_LIMIT = 600.0
TIMES_THE_LONGEST = 20


class CallLimits:
    """Under "auto" a kind of call has no limit until one has finished somewhere in the run, since it may compile.

    Limits only ever rise, so the run's processes agree on them by passing on each rise, in any order.
    """

    def __init__(self, step_timeout: float | str | None = "auto") -> None:
        self._step_timeout = step_timeout
        #: The limits in seconds that have been learned, by kind. It is replaced, never edited.
        self.learned: Mapping[str, float] = {}

    def record(self, kind: str, seconds: float) -> bool:
        """Learn from a call that has finished. Returns whether a limit rose."""
        return self._step_timeout == "auto" and self.merge({kind: max(SHORTEST_LIMIT, TIMES_THE_LONGEST * seconds)})

    def merge(self, limits: Mapping[str, float]) -> bool:
        """Learn what another process has. Returns whether a limit rose."""
        risen = {kind: limit for kind, limit in limits.items() if limit > self.learned.get(kind, 0)}
        self.learned = {**self.learned, **risen}
        return bool(risen)

    def limit(self, kind: str) -> float:
        if isinstance(self._step_timeout, str):
            return self.learned.get(kind, math.inf)
        return self._step_timeout or math.inf

    def explain(self, kind: str) -> str:
        """The limit, as the user would change it."""
        if isinstance(self._step_timeout, str):
            return f'{self.limit(kind):.0f} s, the limit of step_timeout="auto"'
        return f"step_timeout={self._step_timeout:g} s"
