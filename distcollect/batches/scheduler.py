"""Who collects what next. No I/O and no clock.

A batch has one or more *slots*, each filled by one worker's fragment. A batch is collected by a *team*: all workers
in a sync run, and each node or worker by itself in an async one. A worker collects only against a *credit*, and this
is the only ledger of credits.

A batch of whole episodes has no team. Its slots are *groups*, and whichever worker is free takes the next one. A group
may need a *setup*, which stands for its "env_kwargs". A worker keeps to its setup while the batch has groups for it.

A worker does only the work of its own *kind*, which stands for its env. While no worker of some kind is left, that work
waits, so a loss does not take an env out of the data.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field


@dataclass(kw_only=True, eq=False)
class Team:
    """Workers that fill batches together. Those of one kind stand in for each other."""

    #: For each slot of the team's batches, the workers that usually fill it.
    slots: Sequence[Sequence[int]]
    workers: frozenset[int] = field(init=False)
    pending_batches: int = 0
    latest_batch: int = -1

    def __post_init__(self) -> None:
        self.workers = frozenset(itertools.chain.from_iterable(self.slots))


class GroupQueue:
    """The unassigned groups of one batch and kind, by setup."""

    def __init__(self) -> None:
        #: A heap of slots for each. The setup that has waited longest for another worker comes first.
        self._slots: OrderedDict[Hashable, list[int]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._slots)

    def __contains__(self, setup: Hashable) -> bool:
        return setup in self._slots

    def add(self, slot: int, setup: Hashable) -> None:
        heapq.heappush(self._slots.setdefault(setup, []), slot)

    def take(self, setup: Hashable) -> tuple[int, Hashable]:
        """The first group for this setup, or else for another, with that group's setup."""
        if setup not in self._slots:
            self._slots.move_to_end(setup := next(iter(self._slots)))
        slot = heapq.heappop(self._slots[setup])
        if not self._slots[setup]:
            del self._slots[setup]
        return slot, setup


@dataclass(kw_only=True)
class PendingBatch:
    """A batch that has been begun, and not yet delivered."""

    number: int
    #: None if its slots are groups.
    team: Team | None
    #: No fragment of it has an older version.
    version: int
    random: bool
    #: The slots for which no worker holds a credit.
    unassigned: set[int]
    #: How many slots have no fragment yet.
    missing: int
    #: If its slots are groups: the unassigned ones, by kind.
    queues: dict[int, GroupQueue] = field(default_factory=lambda: defaultdict(GroupQueue))
    #: The workers that get its groups only if no other is there.
    avoided: Collection[int] = ()


@dataclass(frozen=True, kw_only=True)
class Credit:
    """Entitles a worker to fill one slot of one batch."""

    serial: int
    batch: PendingBatch
    slot: int
    worker: int
    #: Whether the worker takes the place of one that was lost.
    stands_in: bool


class Scheduler:
    """Begins batches, gives out their credits, and says which batch to deliver.

    Args:
        window: The most batches that one team may have pending.
        max_lag: No batch is delivered more than this many versions late. None means no limit.
        kind_of: Gives a worker's kind.
    """

    def __init__(self, *, window: int, max_lag: int | None, kind_of: Callable[[int], int] = lambda worker: 0) -> None:
        self._window, self._max_lag, self._kind_of = window, max_lag, kind_of
        self._teams: list[Team] = []
        #: The live workers of each kind. Every kind in a team has an entry.
        self._live_by_kind: dict[int, set[int]] = {}
        self._pending: dict[int, PendingBatch] = {}  # oldest first
        self._credits: dict[int, Credit] = {}
        self._owed: Counter[int] = Counter()  # by worker
        self._latest_credit: dict[int, int] = {}  # by worker
        self._setups: dict[int, Hashable] = {}  # by worker: that of its latest group
        self._numbers = itertools.count()
        #: Credits are numbered in the order in which they are given.
        self.next_serial = 0
        self._version = 0
        self._user_is_waiting = False
        self._batches_to_begin: int | None = None
        self._random_batches_to_begin = 0
        #: The workers that have joined and not left.
        self.live: set[int] = set()
        #: Those of them that may be given credits.
        self._available: set[int] = set()
        #: Workers that are retiring, or whose successors are about to join. Their slots wait, and get no stand-in.
        self._changing: set[int] = set()

    def plan(self, *, batches: int | None, random_batches: int) -> None:
        """Set how many batches to collect (None is endless), and how many of the first are random."""
        self._batches_to_begin, self._random_batches_to_begin = batches, random_batches

    def add_team(self, team: Team) -> None:
        self._teams.append(team)
        for worker in team.workers:
            self._live_by_kind.setdefault(self._kind_of(worker), set())

    def join(self, worker: int) -> None:
        self.live.add(worker)
        self._live_by_kind.setdefault(self._kind_of(worker), set()).add(worker)
        self._available.add(worker)
        self._changing.discard(worker)

    def retire(self, worker: int) -> None:
        """Give this worker no more credits. It still owes those that it has."""
        self._available.discard(worker)
        if worker in self.live:
            self._changing.add(worker)

    def leave(self, worker: int, *, has_successor: bool = False) -> list[PendingBatch]:
        """Take back the worker's credits. Returns the batches given up because their whole team is gone."""
        self.live.discard(worker)
        self._live_by_kind.get(self._kind_of(worker), set()).discard(worker)
        self._available.discard(worker)
        if has_successor:
            self._changing.add(worker)
        else:
            self._changing.discard(worker)
        for credit in self.held_by([worker]):
            del self._credits[credit.serial]
            credit.batch.unassigned.add(credit.slot)
            if credit.batch.team is None:
                credit.batch.queues[self._kind_of(worker)].add(credit.slot, self._setups[worker])
        del self._owed[worker]
        self._setups.pop(worker, None)
        given_up = [
            batch
            for batch in self._pending.values()
            if batch.missing and batch.team is not None and self.live.isdisjoint(batch.team.workers)
        ]
        for batch in given_up:
            self.close(batch)
            self._random_batches_to_begin += batch.random
            if self._batches_to_begin is not None:
                self._batches_to_begin += 1
        return given_up

    def request(self, version: int) -> None:
        """The user waits for a batch, with the policy at `version`. Only now may new batches begin."""
        self._version, self._user_is_waiting = version, True

    def begin_groups(self, *, kinds: Sequence[int], random: bool, setups: Sequence[Hashable] = ()) -> PendingBatch:
        """Begin a batch with a group for each of `kinds`, while the user waits, and within `window_for_groups`."""
        batch = self._open(team=None, slots=len(kinds), random=random)
        for slot, (kind, setup) in enumerate(itertools.zip_longest(kinds, setups)):
            batch.queues[kind].add(slot, setup)
        return batch

    def put_first(self, batch: PendingBatch) -> None:
        """Give out this batch's groups before those of the others."""
        self._pending = {batch.number: batch, **self._pending}

    def window_for_groups(self, *, groups_per_batch: int, workers: int) -> int:
        """How many batches of groups may be pending: those in which each of `workers` finds `window` groups."""
        window = max(self._window, -(-self._window * workers // groups_per_batch) + 1)
        return window if self._max_lag is None else min(window, self._max_lag + 1)

    def assign(self) -> list[Credit]:
        """The credits to send now. Each is to be collected with the newest weights, in the order given."""
        # Only while the user waits: that is when the version at the coming delivery is known.
        while self._user_is_waiting and self._batches_to_begin != 0 and (team := self._next_team()):
            self._begin(team)
        return [credit for batch in self._pending.values() if batch.unassigned for credit in self._fill(batch)]

    def _next_team(self) -> Team | None:
        # The version rises by at most one a batch, so a batch may queue behind max_lag others and no more.
        if self._max_lag is not None and len(self._pending) > self._max_lag:
            return None
        if not all(self._live_by_kind.values()):  # or an async run would go on with the other kinds alone
            return None
        free = (
            team
            for team in self._teams
            if team.pending_batches < self._window and not self._available.isdisjoint(team.workers)
        )
        return min(free, key=lambda team: (team.pending_batches, team.latest_batch), default=None)

    def _begin(self, team: Team) -> None:
        batch = self._open(team=team, slots=len(team.slots), random=self._random_batches_to_begin > 0)
        team.pending_batches += 1
        team.latest_batch = batch.number
        self._random_batches_to_begin -= batch.random
        if self._batches_to_begin is not None:
            self._batches_to_begin -= 1

    def _open(self, *, team: Team | None, slots: int, random: bool) -> PendingBatch:
        batch = PendingBatch(
            number=next(self._numbers),
            team=team,
            version=self._version,
            random=random,
            unassigned=set(range(slots)),
            missing=slots,
        )
        self._pending[batch.number] = batch
        return batch

    def close(self, batch: PendingBatch) -> None:
        del self._pending[batch.number]
        if batch.team is not None:
            batch.team.pending_batches -= 1

    def _fill(self, batch: PendingBatch) -> list[Credit]:
        if batch.team is None:
            return self._give_out_groups(batch)
        if self._available.isdisjoint(batch.team.workers):  # those that are left are retiring
            return []
        credits, orphans = [], []
        for slot in sorted(batch.unassigned):
            if usual := self._available.intersection(batch.team.slots[slot]):
                credits.append(self._grant(batch, slot, usual.pop() if len(usual) == 1 else min(usual, key=self._turn)))
            elif self._changing.isdisjoint(batch.team.slots[slot]):
                orphans.append(slot)
        if not orphans:
            return credits
        for slot in orphans:  # stand-ins are chosen last, by load
            alike = self._live_by_kind[self._kind_of(batch.team.slots[slot][0])]
            if stand_ins := alike & self._available & batch.team.workers:
                credits.append(self._grant(batch, slot, min(stand_ins, key=self._turn), stands_in=True))
        return sorted(credits, key=lambda credit: credit.slot)  # so that a worker's rows follow each other in time

    def _give_out_groups(self, batch: PendingBatch) -> list[Credit]:
        """A worker holds one group at a time, so that none waits behind a long episode."""
        credits, workers = [], self._available.difference(batch.avoided) or self._available
        queues = {worker: batch.queues[self._kind_of(worker)] for worker in workers if not self._owed[worker]}
        for worker in sorted(queues, key=lambda each: (self._setups.get(each) not in queues[each], self._turn(each))):
            if queues[worker]:
                slot, self._setups[worker] = queues[worker].take(self._setups.get(worker))
                credits.append(self._grant(batch, slot, worker))
        return credits

    def _turn(self, worker: int) -> tuple[int, int, int]:
        """The worker that owes least, and then the one that has waited longest, gets a credit first."""
        return self._owed[worker], self._latest_credit.get(worker, -1), worker

    def _grant(self, batch: PendingBatch, slot: int, worker: int, *, stands_in: bool = False) -> Credit:
        batch.unassigned.remove(slot)
        credit = self._credits[self.next_serial] = Credit(
            serial=self.next_serial, batch=batch, slot=slot, worker=worker, stands_in=stands_in
        )
        self.next_serial += 1
        self._owed[worker] += 1
        self._latest_credit[worker] = credit.serial
        return credit

    def credit(self, serial: int) -> Credit | None:
        """The credit with this serial, unless it was taken back."""
        return self._credits.get(serial)

    def arrive(self, credit: Credit) -> None:
        """The fragment for this credit is in its slot."""
        del self._credits[credit.serial]
        self._owed[credit.worker] -= 1
        credit.batch.missing -= 1

    def deliver(self) -> PendingBatch | None:
        """The oldest complete batch, unless taking it could make an older one too late."""
        teams_behind: set[Team | None] = set()  # a team's batches are delivered in order
        for place, batch in enumerate(self._pending.values(), 1):
            if not batch.missing and batch.team not in teams_behind:
                self.close(batch)
                self._user_is_waiting = False
                return batch
            # If a later batch went first, this one might be delivered `place` batches from now, and the version may
            # rise by one with each of them.
            if self._max_lag is not None and self._version + place > batch.version + self._max_lag:
                return None
            teams_behind.add(batch.team)
        return None

    def held_by(self, workers: Collection[int]) -> list[Credit]:
        return [credit for credit in self._credits.values() if credit.worker in workers]

    def owes(self, worker: int) -> bool:
        return self._owed[worker] > 0

    def busy(self) -> set[int]:
        """The workers that owe a fragment."""
        return {credit.worker for credit in self._credits.values()}
