"""Who collects what next. No I/O and no clock.

A batch is an *order* of one or more *slots*, each filled by one worker's fragment. Orders go to a *team*:
all workers in a sync run, and each node or worker by itself in an async one. A worker collects only against
a *grant*, the scheduler's half of a credit.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

Slots = Sequence[Sequence[int]]  # for each slot of a team's orders, the workers that usually fill it


@dataclass
class Team:
    slots: Slots
    workers: frozenset[int]
    open: int = 0
    last_order: int = -1


@dataclass
class Order:
    number: int
    team: Team
    version: int  # no fragment of it is older
    random: bool
    unassigned: set[int] = field(default_factory=set)
    missing: int = 0


@dataclass(frozen=True)
class Grant:
    serial: int
    order: Order
    slot: int
    worker: int


class Scheduler:
    def __init__(self, *, window: int, max_lag: int | None) -> None:
        """A team has at most `window` orders undelivered; none is delivered more than `max_lag` versions late."""
        self._window, self._max_lag = window, max_lag
        self._teams: list[Team] = []
        self._orders: dict[int, Order] = {}  # oldest first
        self._grants: dict[int, Grant] = {}
        self._load: Counter[int] = Counter()
        self._last_grant: dict[int, int] = {}
        self._serials, self._numbers = itertools.count(), itertools.count()
        self._version = 0
        self._asked = False
        self._unordered: int | None = None
        self._random = 0
        self.live: set[int] = set()

    def plan(self, batches: int | None, random_batches: int) -> None:
        """Set how many batches to order (None is endless), and how many of the first are random."""
        self._unordered, self._random = batches, random_batches

    def add_team(self, slots: Slots) -> None:
        self._teams.append(Team(slots, frozenset(itertools.chain.from_iterable(slots))))

    def join(self, worker: int) -> None:
        self.live.add(worker)

    def leave(self, worker: int) -> list[Order]:
        """Take back the worker's grants. Returns the orders given up because their whole team is gone."""
        self.live.discard(worker)
        for grant in [grant for grant in self._grants.values() if grant.worker == worker]:
            del self._grants[grant.serial]
            grant.order.unassigned.add(grant.slot)
        del self._load[worker]
        dropped = [
            order for order in self._orders.values() if order.missing and self.live.isdisjoint(order.team.workers)
        ]
        for order in dropped:
            self._close(order)
            self._random += order.random
            if self._unordered is not None:
                self._unordered += 1
        return dropped

    def request(self, version: int) -> None:
        """The user asks for a batch, which returns the credits of the one before."""
        self._version, self._asked = version, True

    def assign(self) -> list[Grant]:
        """The grants to send now. Each is to be collected with the newest weights, in the order given."""
        # Only while the user waits: that is when the version at the coming delivery is known.
        while self._asked and self._unordered != 0 and (team := self._next_team()):
            self._open(team)
        return [grant for order in self._orders.values() if order.unassigned for grant in self._fill(order)]

    def _next_team(self) -> Team | None:
        # The version rises by at most one a batch, so an order may queue behind max_lag others and no more.
        if self._max_lag is not None and len(self._orders) > self._max_lag:
            return None
        free = (team for team in self._teams if team.open < self._window and not self.live.isdisjoint(team.workers))
        return min(free, key=lambda team: (team.open, team.last_order), default=None)

    def _open(self, team: Team) -> None:
        count = len(team.slots)
        order = Order(next(self._numbers), team, self._version, self._random > 0, set(range(count)), count)
        self._orders[order.number] = order
        team.open += 1
        team.last_order = order.number
        self._random -= order.random
        if self._unordered is not None:
            self._unordered -= 1

    def _close(self, order: Order) -> None:
        del self._orders[order.number]
        order.team.open -= 1

    def _fill(self, order: Order) -> list[Grant]:
        usual = {slot: self.live.intersection(order.team.slots[slot]) for slot in sorted(order.unassigned)}
        grants = []
        for slot in sorted(usual, key=lambda slot: not usual[slot]):  # stand-ins are chosen last, by load
            candidates = usual[slot] or self.live & order.team.workers
            worker = min(candidates, key=lambda worker: (self._load[worker], self._last_grant.get(worker, -1), worker))
            grant = Grant(next(self._serials), order, slot, worker)
            self._grants[grant.serial] = grant
            self._load[worker] += 1
            self._last_grant[worker] = grant.serial
            grants.append(grant)
        order.unassigned.clear()
        return sorted(grants, key=lambda grant: grant.slot)  # so that a worker's rows follow each other in time

    def grant(self, serial: int) -> Grant | None:
        """The grant with this serial, unless it was taken back."""
        return self._grants.get(serial)

    def arrive(self, grant: Grant) -> None:
        del self._grants[grant.serial]
        self._load[grant.worker] -= 1
        grant.order.missing -= 1

    def deliver(self) -> Order | None:
        """The oldest complete order, unless taking it could make an older one too late."""
        waiting: set[int] = set()
        for place, order in enumerate(self._orders.values(), 1):
            if not order.missing and id(order.team) not in waiting:
                self._close(order)
                self._asked = False
                return order
            if self._max_lag is not None and self._version + place > order.version + self._max_lag:
                return None
            waiting.add(id(order.team))
        return None

    def busy(self) -> set[int]:
        """The workers that owe a fragment."""
        return {grant.worker for grant in self._grants.values()}
