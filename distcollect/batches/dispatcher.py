"""Joins the scheduler to a pool of workers. No I/O of its own, no clock and no lock."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

import numpy as np

from distcollect.batches.episodes import GroupedBatch
from distcollect.batches.group_losses import GroupLosses
from distcollect.batches.scheduler import Credit, PendingBatch, Scheduler
from distcollect.batches.topology import Topology
from distcollect.supervise.pool import WorkerPool
from distcollect.transport.messages import Collect, Lost
from distcollect.util.errors import WorkerError
from distcollect.util.seeding import spawn_seeds

#: The most batches that a sync run collects ahead, however much lag it is allowed.
MAX_BATCHES_AHEAD = 64
#: An async team collects one batch, and has the credits for its next one at hand.
_ASYNC_WINDOW = 2
#: The first entry of the spawn key of the seeds that come with credits. A worker's build seed starts with 0.
_COLLECTION_STREAM = 1
_GROUP_STREAM = 2


class Dispatcher:
    """Sends the scheduler's credits whenever it has any, with seeds for new workers, and lets retiring nodes go.

    Args:
        pool: Takes the credits.
        topology: Which workers share a batch of frames.
        max_lag: See `Scheduler`.
        entropy: The run's seed.
        group_losses: Given in a run of whole episodes, and only there.
    """

    def __init__(
        self,
        *,
        pool: WorkerPool,
        topology: Topology,
        max_lag: int | None,
        entropy: int,
        group_losses: GroupLosses | None = None,
    ) -> None:
        self._pool, self._topology, self._group_losses = pool, topology, group_losses
        self._grouped: dict[int, GroupedBatch] = {}  # by pending batch, until its groups have arrived
        self._is_sending = False
        window = min(max_lag or 0, MAX_BATCHES_AHEAD) + 1 if topology.nodes_share_batches else _ASYNC_WINDOW
        self.scheduler = Scheduler(window=window, max_lag=max_lag, kind_of=topology.kind_of)
        self._join_count: collections.Counter[int] = collections.Counter()  # by worker
        self._unseeded: set[int] = set()
        self._retiring_nodes: set[int] = set()
        self._contributors: dict[int, set[int]] = {}  # by pending batch: the workers whose fragments have arrived
        self.nodes = 0
        #: The run's entropy on this rank and how often it has been resumed, from which every worker's seeds come.
        self.entropy, self.generation = entropy, 0

    def add_nodes(self, count: int) -> None:
        if self._group_losses is None:
            for team in self._topology.teams(range(self.nodes, self.nodes + count)):
                self.scheduler.add_team(team)
        self.nodes += count

    def ready_nodes(self) -> int:
        """How many nodes have all their workers ready."""
        joined = collections.Counter(map(self._topology.node_of, self.scheduler.live))
        return sum(workers == self._topology.workers_per_node for workers in joined.values())

    def request(self, version: int, grouped: Sequence[GroupedBatch] = ()) -> None:
        """The user waits for a batch. `grouped` are the batches of whole episodes that begin now."""
        self.scheduler.request(version)
        for batch in grouped:
            kinds = [self._topology.kind_in_turn(batch.first_group + slot) for slot in range(len(batch.groups))]
            self._grouped[self.scheduler.begin_groups(kinds=kinds, random=batch.random).number] = batch
        self._send_credits()

    def join(self, worker: int) -> None:
        self._join_count[worker] += 1
        self._unseeded.add(worker)
        self.scheduler.join(worker)
        self._send_credits()

    def arrive(self, credit: Credit) -> None:
        self.scheduler.arrive(credit)
        if self._group_losses is None:
            self._contributors.setdefault(credit.batch.number, set()).add(credit.worker)
            if not credit.batch.missing:  # only now is it certain that the fragments will be delivered
                self._pool.confirm(self._contributors.pop(credit.batch.number))
        else:
            self._group_arrived(credit, self._group_losses)
        if self._retiring_nodes:
            self._dismiss_finished_nodes()

    def _group_arrived(self, credit: Credit, losses: GroupLosses) -> None:
        self._pool.confirm([credit.worker])  # a batch of groups is never given up
        losses.arrive((credit.batch.number, credit.slot))
        for loss in losses.take_faults_of_hosts():
            self._pool.blame(loss)
        if not credit.batch.missing:
            del self._grouped[credit.batch.number]
        self._send_credits()

    def describe_groups(self, workers: Collection[int]) -> str:
        """The tasks that these workers are running. It is empty if there are none."""
        credits = self.scheduler.held_by(workers) if self._grouped else []
        return "; ".join(self._describe_group(credit.batch.number, credit.slot) for credit in credits)

    def _describe_group(self, number: int, slot: int) -> str:
        batch = self._grouped[number]
        return batch.tasks.describe(batch.groups[slot])

    def _lose_groups(self, lost: Lost, losses: GroupLosses) -> None:
        held = {(credit.batch.number, credit.slot): credit.worker for credit in self.scheduler.held_by(lost.workers)}
        for group in losses.lose(lost, held.keys()):
            raise WorkerError(
                f"a group keeps failing, and max_restarts={losses.max_restarts} is spent. It holds "
                f"{self._describe_group(*group)}. The last time, {lost.reason}",
                stage="user code",
                node=self._topology.node_of(held[group]),
                worker=held[group],
                remote_traceback=lost.traceback,
            )
        for loss in losses.take_faults_of_hosts():
            self._pool.blame(loss)

    def retire(self, workers: tuple[int, ...]) -> None:
        for worker in workers:
            self.scheduler.retire(worker)
        self._retiring_nodes.add(self._topology.node_of(workers[0]))
        self._dismiss_finished_nodes()

    def lose(self, lost: Lost) -> list[PendingBatch]:
        """Returns the batches that were given up, since none of their workers is left."""
        if self._group_losses is not None:
            self._lose_groups(lost, self._group_losses)
        given_up = [
            batch for worker in lost.workers for batch in self.scheduler.leave(worker, has_successor=lost.handed_over)
        ]
        for batch in given_up:
            self._contributors.pop(batch.number, None)
        self._dismiss_finished_nodes()
        self._send_credits()
        return given_up

    def _dismiss_finished_nodes(self) -> None:
        for node in list(self._retiring_nodes):
            workers = self._topology.workers_of(node)
            if not any(map(self.scheduler.owes, workers)):
                self._retiring_nodes.remove(node)
                self._pool.dismiss(workers[0])

    def _send_credits(self) -> None:
        if self._is_sending:  # a worker in this process answers within `send`, and a call for each group would nest
            return
        self._is_sending = True
        try:
            while credits := self.scheduler.assign():
                self._pool.send_credits([self._command(credit) for credit in credits])
        finally:
            self._is_sending = False

    def _command(self, credit: Credit) -> Collect:
        group, seeds = None, None
        if credit.batch.team is None:
            group = self._grouped[credit.batch.number].groups[credit.slot]
            seeds = spawn_seeds(np.random.SeedSequence(self.entropy, spawn_key=(_GROUP_STREAM, group.first_task)), 2)
        elif credit.worker in self._unseeded:
            seeds = self._first_seeds(credit.worker)
        return Collect(
            worker=credit.worker,
            serial=credit.serial,
            random=credit.batch.random,
            seeds=seeds,
            group=group,
            batch=credit.batch.number if group is None and not credit.stands_in else None,
        )

    def _first_seeds(self, worker: int) -> list[int]:
        self._unseeded.remove(worker)
        key = (_COLLECTION_STREAM, self.generation, worker, self._join_count[worker])
        return spawn_seeds(np.random.SeedSequence(self.entropy, spawn_key=key), 2)
