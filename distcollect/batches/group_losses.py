"""Tells a group that ends its workers from a host that does. No I/O and no clock."""

from __future__ import annotations

import collections
from collections.abc import Collection

from distcollect.transport.messages import HostLoss, Lost

#: The number of a pending batch, and the group's slot in it.
GroupKey = tuple[int, int]


class GroupLosses:
    """A loss counts against its host only once the groups that ran there have come through, with the same seeds."""

    def __init__(self, *, max_restarts: int) -> None:
        self.max_restarts = max_restarts
        self._failures: collections.Counter[GroupKey] = collections.Counter()
        #: The losses that may be their hosts' fault, each with those of its groups that have not yet come through.
        self._undecided: list[tuple[HostLoss, set[GroupKey]]] = []

    def lose(self, lost: Lost, groups: Collection[GroupKey]) -> list[GroupKey]:
        """Note that these groups were running on the lost workers. Returns those that have failed too often."""
        if lost.planned:
            return []
        self._failures.update(groups)
        if lost.host_loss is not None:
            host = lost.host_loss.host
            # A group that fails on two hosts is at fault itself.
            self._undecided = [
                (loss, its) for loss, its in self._undecided if loss.host == host or its.isdisjoint(groups)
            ]
            self._undecided.append((lost.host_loss, set(groups)))
        return [group for group in groups if self._failures[group] > self.max_restarts]

    def arrive(self, group: GroupKey) -> None:
        del self._failures[group]
        for _, groups in self._undecided:
            groups.discard(group)

    def take_faults_of_hosts(self) -> list[HostLoss]:
        """The losses that no group can have caused."""
        decided = [loss for loss, groups in self._undecided if not groups]
        self._undecided = [(loss, groups) for loss, groups in self._undecided if groups]
        return decided
