"""When to submit a node's successor. No I/O and no clock."""

from __future__ import annotations

import collections

from distcollect.supervise.member import Incarnation

#: SLURM's warning comes 90 s before a time limit, or up to 30 s sooner, and a successor should be ready by then.
_MARGIN_SECONDS = 150
_SAFETY_FACTOR = 1.5
#: A time limit that seems to move by less than this has not been changed: SLURM rounds, and answers late.
_SAME_LIMIT_SECONDS = 30


class HandoverClock:
    """Learns from this run how long a new node takes, from its submission until its envs are built."""

    def __init__(self) -> None:
        self._launch_seconds: collections.deque[float] = collections.deque(maxlen=64)
        #: When the learner's own job reaches its time limit, if it has one.
        self.learner_ends_at: float | None = None

    def record_launch(self, seconds: float) -> None:
        self._launch_seconds.append(seconds)

    def is_due(self, incarnation: Incarnation, now: float) -> bool:
        """Whether this incarnation should have a successor by now."""
        started_at, ends_at = incarnation.started_at, incarnation.ends_at
        if started_at is None or ends_at is None or not incarnation.was_ready:
            return False
        if self._learner_ends_first(ends_at) or now < (started_at + ends_at) / 2:
            return False
        was_warned = incarnation.retire_at is not None
        return was_warned or now >= ends_at - _SAFETY_FACTOR * max(self._launch_seconds) - _MARGIN_SECONDS

    def is_still_needed(self, incarnation: Incarnation, now: float) -> bool:
        """Whether its successor should stay. Only a change of a time limit is worth that job's place in the queue."""
        ends_at, planned_end = incarnation.ends_at, incarnation.planned_end
        if ends_at is None or planned_end is None or self._learner_ends_first(ends_at):
            return False
        return ends_at < planned_end + _SAME_LIMIT_SECONDS or self.is_due(incarnation, now)

    def _learner_ends_first(self, ends_at: float) -> bool:
        return self.learner_ends_at is not None and self.learner_ends_at <= ends_at
