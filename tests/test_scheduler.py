import random
from collections import deque

import pytest

from distcollect.collectors.engine import Topology
from distcollect.scheduler import Scheduler


class Simulation:
    """Workers, a user and faults, acting in a random order."""

    def __init__(self, seed, faults):
        self.rng = rng = random.Random(seed)
        self.faults, self.sync = faults, rng.random() < 0.5
        nodes, workers, joint = rng.randint(1, 4), rng.randint(1, 3), rng.random() < 0.5
        self.lag = rng.choice([0, 1, 3] if self.sync else [None, 0, 1, 2, 5])
        self.window = self.lag + 1 if self.sync else 2
        self.scheduler = Scheduler(window=self.window, max_lag=self.lag)
        for slots in Topology(workers, self.sync, joint, ()).teams(range(nodes)):
            self.scheduler.add_team(slots)
        self.total, self.random = rng.randint(1, 30), rng.randint(0, 4)
        self.scheduler.plan(self.total, self.random)
        self.queues = {worker: deque() for worker in range(nodes * workers)}
        for worker in self.queues:
            self.scheduler.join(worker)
        self.version, self.asking, self.arrived, self.delivered, self.stale = 0, False, {}, [], []

    def assign(self):
        for grant in self.scheduler.assign():
            assert grant.worker in self.scheduler.live
            self.queues[grant.worker].append((grant, self.version))

    def ask(self):
        self.version += self.rng.random() < 0.7
        self.asking = True
        self.scheduler.request(self.version)
        self.assign()

    def finish(self, worker):
        grant, version = self.queues[worker].popleft()
        assert self.scheduler.grant(grant.serial) is grant
        slots = self.arrived.setdefault(grant.order.number, {})
        assert grant.slot not in slots
        slots[grant.slot] = (grant, version)
        self.scheduler.arrive(grant)

    def toggle(self, worker):
        if worker in self.scheduler.live:
            self.stale += [grant for grant, _ in self.queues[worker]]
            self.queues[worker].clear()
            for order in self.scheduler.leave(worker):
                self.arrived.pop(order.number, None)
        else:
            self.scheduler.join(worker)
        self.assign()

    def take(self):
        if order := self.scheduler.deliver():
            slots = self.arrived.pop(order.number)
            assert sorted(slots) == list(range(len(order.team.slots)))
            if self.lag is not None:
                assert all(self.version - version <= self.lag for _, version in slots.values())
            complete = [v for v in self.arrived.values() if not next(iter(v.values()))[0].order.missing]
            assert self.faults or all(order.version <= v[0][0].order.version for v in complete)
            self.delivered.append((order, slots))
            self.asking = False

    def run(self):
        while len(self.delivered) < self.total:
            busy = [worker for worker, queue in self.queues.items() if queue]
            if self.faults and (self.rng.random() < 0.1 or not self.scheduler.live):
                self.toggle(self.rng.choice(list(self.queues)))
            elif not self.asking and (not busy or self.rng.random() < 0.4):
                self.ask()
            else:
                assert busy, "the user waits for a batch that nobody is collecting"
                self.finish(self.rng.choice(busy))
            assert self.faults or all(len(queue) <= self.window for queue in self.queues.values())
            if self.asking:
                self.take()
        return self


@pytest.mark.parametrize("faults", [False, True])
def test_no_fragment_is_lost_or_repeated_and_the_lag_bound_holds(faults):
    for seed in range(1000):
        run = Simulation(seed, faults).run()
        serials = [grant.serial for _, slots in run.delivered for grant, _ in slots.values()]
        assert len(serials) == len(set(serials))
        assert not run.arrived and not any(run.queues.values()), "more was collected than delivered"
        assert sum(order.random for order, _ in run.delivered) == min(run.random, run.total)
        assert all(run.scheduler.grant(grant.serial) is None for grant in run.stale)


def test_without_faults_each_slot_keeps_its_workers_and_their_order():
    for seed in range(300):
        latest = {}
        for order, slots in Simulation(seed, faults=False).run().delivered:
            for slot, (grant, _) in slots.items():
                assert grant.worker in order.team.slots[slot]
                assert grant.serial > latest.get(grant.worker, -1)
                latest[grant.worker] = grant.serial


def test_survivors_share_the_slots_of_the_lost():
    scheduler = Scheduler(window=1, max_lag=0)
    scheduler.add_team([[0], [1], [2], [3]])
    scheduler.join(1)
    scheduler.join(3)
    scheduler.request(0)
    assert [(grant.slot, grant.worker) for grant in scheduler.assign()] == [(0, 1), (1, 1), (2, 3), (3, 3)]
