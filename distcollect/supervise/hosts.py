"""Tells the hosts on which nodes keep failing from the rest. No I/O and no clock."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

#: A host is suspect after this many losses in a row of nodes or workers that had delivered nothing,
_FRUITLESS_LOSSES = 2
#: or after this many losses of one node after another, within `_MEMORY_SECONDS`, whatever they had delivered.
_REPEATED_LOSSES = 3
_MEMORY_SECONDS = 600


@dataclass(kw_only=True)
class _Record:
    fruitless_losses: int = 0
    loss_times: collections.deque[float] = field(default_factory=lambda: collections.deque(maxlen=_REPEATED_LOSSES))
    has_delivered: bool = False

    def recent_losses(self, now: float) -> int:
        return sum(now - time < _MEMORY_SECONDS for time in self.loss_times)


class Hosts:
    """A suspect host becomes a bad one only once another host is seen to work, since the fault may be the run's own."""

    def __init__(self) -> None:
        self._records: collections.defaultdict[str, _Record] = collections.defaultdict(_Record)
        #: In the order in which they were found.
        self.bad: list[str] = []

    def record_delivery(self, host: str) -> None:
        record = self._records[host]
        record.has_delivered, record.fruitless_losses = True, 0

    def record_loss(self, host: str, *, launched_at: float, was_productive: bool, now: float) -> None:
        record = self._records[host]
        if not was_productive:
            record.fruitless_losses += 1
        # Nodes that go down together, as in a reboot or a preemption, are one piece of evidence.
        if not record.loss_times or launched_at >= record.loss_times[-1]:
            record.loss_times.append(now)

    def delivers_nothing(self, host: str) -> bool:
        """Whether it is worth trying elsewhere, even before any other host is known to work."""
        return self._records[host].fruitless_losses >= _FRUITLESS_LOSSES

    def find_bad(self, now: float) -> list[str]:
        """The hosts that have just become bad."""
        records = self._records.items()
        if not any(record.has_delivered and not record.recent_losses(now) for _, record in records):
            return []
        found = [
            host
            for host, record in records
            if host not in self.bad and (self.delivers_nothing(host) or record.recent_losses(now) >= _REPEATED_LOSSES)
        ]
        self.bad += found
        return found
