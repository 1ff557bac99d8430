import random
from collections import deque

import pytest

from distcollect.batches.scheduler import Scheduler, Team
from distcollect.batches.topology import Topology


class Simulation:
    """Workers, a user and faults, acting in a random order."""

    def __init__(self, seed, faults, mixed=False):
        self.rng = rng = random.Random(seed)
        self.faults, self.sync = faults, rng.random() < 0.5
        nodes, workers, joint = rng.randint(1, 4), rng.randint(1, 3), rng.random() < 0.5
        self.lag = rng.choice([0, 1, 3] if self.sync else [None, 0, 1, 2, 5])
        self.window = self.lag + 1 if self.sync else 2
        self.topology = topology = Topology(
            workers_per_node=workers,
            nodes_share_batches=self.sync,
            workers_share_batches=joint,
            leading_shape=(),
            kinds=tuple(rng.randrange(3) for _ in range(nodes)) if mixed else (0,),
        )
        self.scheduler = Scheduler(window=self.window, max_lag=self.lag, kind_of=topology.kind_of)
        for team in topology.teams(range(nodes)):
            self.scheduler.add_team(team)
        self.total, self.random = rng.randint(1, 30), rng.randint(0, 4)
        self.scheduler.plan(batches=self.total, random_batches=self.random)
        self.queues = {worker: deque() for worker in range(nodes * workers)}
        for worker in self.queues:
            self.scheduler.join(worker)
        self.version, self.asking, self.arrived, self.delivered, self.stale = 0, False, {}, [], []

    def assign(self):
        for credit in self.scheduler.assign():
            assert credit.worker in self.scheduler.live
            assert self.topology.kind_of(credit.worker) == self.topology.kind_of(
                credit.batch.team.slots[credit.slot][0]
            )
            self.queues[credit.worker].append((credit, self.version))

    def ask(self):
        self.version += self.rng.random() < 0.7
        self.asking = True
        self.scheduler.request(self.version)
        self.assign()

    def finish(self, worker):
        credit, version = self.queues[worker].popleft()
        assert self.scheduler.credit(credit.serial) is credit
        slots = self.arrived.setdefault(credit.batch.number, {})
        assert credit.slot not in slots
        slots[credit.slot] = (credit, version)
        self.scheduler.arrive(credit)

    def toggle(self, worker):
        if worker in self.scheduler.live:
            self.stale += [credit for credit, _ in self.queues[worker]]
            self.queues[worker].clear()
            for batch in self.scheduler.leave(worker):
                self.arrived.pop(batch.number, None)
        else:
            self.scheduler.join(worker)
        self.assign()

    def take(self):
        if batch := self.scheduler.deliver():
            slots = self.arrived.pop(batch.number)
            assert sorted(slots) == list(range(len(batch.team.slots)))
            if self.lag is not None:
                assert all(self.version - version <= self.lag for _, version in slots.values())
            complete = [v for v in self.arrived.values() if not next(iter(v.values()))[0].batch.missing]
            assert self.faults or all(batch.version <= v[0][0].batch.version for v in complete)
            self.delivered.append((batch, slots))
            self.asking = False

    def run(self):
        while len(self.delivered) < self.total:
            busy = [worker for worker, queue in self.queues.items() if queue]
            lacks_a_kind = set(map(self.topology.kind_of, self.scheduler.live)) != set(self.topology.kinds)
            if self.faults and (self.rng.random() < 0.1 or (lacks_a_kind and not busy)):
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


@pytest.mark.parametrize(("faults", "mixed"), [(False, False), (True, False), (True, True)])
def test_no_fragment_is_lost_or_repeated_and_the_lag_bound_holds(faults, mixed):
    for seed in range(1000):
        run = Simulation(seed, faults, mixed).run()
        serials = [credit.serial for _, slots in run.delivered for credit, _ in slots.values()]
        assert len(serials) == len(set(serials))
        assert not run.arrived and not any(run.queues.values()), "more was collected than delivered"
        assert sum(batch.random for batch, _ in run.delivered) == min(run.random, run.total)
        assert all(run.scheduler.credit(credit.serial) is None for credit in run.stale)


def test_without_faults_each_slot_keeps_its_workers_and_their_order():
    for seed in range(300):
        latest = {}
        for batch, slots in Simulation(seed, faults=False).run().delivered:
            for slot, (credit, _) in slots.items():
                assert credit.worker in batch.team.slots[slot]
                assert credit.serial > latest.get(credit.worker, -1)
                latest[credit.worker] = credit.serial


def test_survivors_share_the_slots_of_the_lost():
    scheduler = Scheduler(window=1, max_lag=0)
    scheduler.add_team(Team(slots=[[0], [1], [2], [3]]))
    scheduler.join(1)
    scheduler.join(3)
    scheduler.request(0)
    assert [(credit.slot, credit.worker) for credit in scheduler.assign()] == [(0, 1), (1, 1), (2, 3), (3, 3)]


def test_each_group_runs_once_on_its_own_kind_and_no_free_worker_of_that_kind_idles():
    for seed in range(300):
        rng = random.Random(seed)
        kind_of = [rng.randrange(3) for _ in range(rng.randint(1, 5))]
        workers, scheduler = range(len(kind_of)), Scheduler(window=2, max_lag=None, kind_of=kind_of.__getitem__)
        scheduler.request(0)
        wanted = [rng.choices(kind_of, k=rng.randint(1, 6)) for _ in range(3)]
        batches = [scheduler.begin_groups(kinds=kinds, random=False) for kinds in wanted]
        ran, retired = [], set()
        while any(batch.missing for batch in batches):
            worker = rng.choice(workers)
            if worker not in scheduler.live:
                scheduler.join(worker)
            elif (fate := rng.random()) < 0.2:
                scheduler.leave(worker, has_successor=worker in retired)
                retired.discard(worker)
            elif fate < 0.3:
                scheduler.retire(worker)
                retired.add(worker)
            else:
                for credit in scheduler.held_by([worker]):
                    scheduler.arrive(credit)
                    ran.append((credit.batch.number, credit.slot, kind_of[worker]))
            scheduler.assign()
            waiting = {wanted[batch.number][slot] for batch in batches for slot in batch.unassigned}
            assert waiting.isdisjoint(kind_of[free] for free in scheduler.live - retired - scheduler.busy())
        assert sorted(ran) == [(n, slot, kind) for n, kinds in enumerate(wanted) for slot, kind in enumerate(kinds)]
        assert [scheduler.deliver() for _ in batches] == batches
