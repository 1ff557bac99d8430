"""Batches of whole episodes. Their slots are groups, and a credit carries its group's tasks and seeds."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from distcollect.arguments.options import CollectOptions, WorkerOptions
from distcollect.batches.base import Batches, Progress
from distcollect.batches.group_buffer import GroupBuffer
from distcollect.batches.scheduler import Credit, PendingBatch
from distcollect.batches.starts import Starts
from distcollect.batches.tasks import TaskBatch, Tasks, count_tasks
from distcollect.batches.topology import Topology
from distcollect.data.arrays import Arrays, Shape
from distcollect.data.group import Group
from distcollect.report.episode_log import EpisodeLog
from distcollect.supervise.pool import WorkerPool
from distcollect.transport.messages import Collect, HostLoss, Lost
from distcollect.util.errors import WorkerError
from distcollect.util.memory import Recycler
from distcollect.util.seeding import GROUP_STREAM, spawn_seeds

#: What a group is known by.
Key = TypeVar("Key", bound=Hashable)


class EpisodeBatches(Batches[GroupBuffer]):
    """In a run of rounds, each batch numbers its tasks from 0, and `starts` sees it.

    Each rank draws the tasks of all ranks' batches, as a single learner would, and runs its own share of them.
    """

    defers_blame = newer_will_do = True

    def __init__(
        self, *, topology: Topology, options: CollectOptions, workers: WorkerOptions, starts: Starts | None = None
    ) -> None:
        super().__init__(topology=topology, options=options, workers=workers)
        assert options.trajs_per_batch is not None
        self._size = options.trajs_per_batch
        self._tasks = Tasks(options.tasks, batch_size=self._size * topology.world_size, in_rounds=starts is not None)
        self._starts = starts
        self._losses = GroupLosses[tuple[int, int]](max_restarts=workers.max_restarts)
        self.may_be_endless = options.max_frames_per_traj is None
        #: The batches that have been drawn and not delivered, oldest first, and how many of them have been planned.
        self._drawn: collections.deque[TaskBatch] = collections.deque()
        self._planned_count = 0
        self._has_run_out = False
        #: What went wrong while drawing ahead. It is raised once the batches before it have been delivered.
        self._error: Exception | None = None
        self._planned: list[GroupedBatch] = []
        self._begun: dict[int, GroupedBatch] = {}  # by pending batch, until its groups have arrived

    def start(self, progress: Progress, *, entropy: int, generation: int) -> None:
        self._entropy = entropy
        self._tasks.skip_to(
            progress.next_task_id, checksum=progress.task_checksum, is_of_last_task=progress.checksum_is_of_last_task
        )

    def batches_left(self, progress: Progress) -> int:
        """`total_frames` may end the run sooner."""
        if (tasks := count_tasks(self.options.tasks)) is None:
            raise TypeError("a collector of whole episodes has a length only if its tasks have one")
        return max(0, -((progress.next_task_id - tasks) // self._tasks.batch_size))

    def has_another_batch(self) -> bool:
        if not self._drawn:
            self._draw()
        if not self._drawn and self._error is not None:
            raise self._error
        return bool(self._drawn)

    def identify_tasks(self) -> str:
        if not self._drawn:
            return "no more"
        tasks = self._drawn[0]
        return f"the checksum {tasks.checksum:08x} for the first {tasks.first_task + len(tasks)}"

    def _own_share(self, tasks: TaskBatch) -> TaskBatch:
        return tasks.part(self.topology.rank * self._size, self._size)

    def _draw(self) -> bool:
        try:
            batch = None if self._has_run_out else self._tasks.draw()
        except Exception as error:
            batch, self._error = None, error
        self._has_run_out = batch is None
        if batch is not None:
            self._drawn.append(batch)
        return batch is not None

    def plan(self, progress: Progress) -> None:
        """Tasks are drawn no earlier than the workers can use them."""
        group_size = math.prod(next(iter(self.env_sizes.values())))
        groups_per_batch, workers = -(-self._size // group_size), self.nodes * self.topology.workers_per_node
        window = self.scheduler.window_for_groups(groups_per_batch=groups_per_batch, workers=workers)
        if random := progress.frames < (self.options.init_random_frames or 0):
            window = 1  # whether the next batch is random too depends on the length of this one
        frames_left = math.inf if self.total_frames is None else self.total_frames - progress.frames
        while len(self._drawn) < window and sum(map(len, self._drawn)) < frames_left and self._draw():
            pass
        for tasks in map(self._own_share, list(self._drawn)[self._planned_count :]):
            # Groups are numbered by their tasks, so that a resumed run goes on with the same numbers.
            first = tasks.first_task // self._size * groups_per_batch
            self._planned.append(
                GroupedBatch(tasks=tasks, groups=tasks.groups(group_size), first_group=first, random=random)
            )
        self._planned_count = len(self._drawn)

    def request(self, version: int) -> None:
        self.scheduler.request(version)
        planned, self._planned = self._planned, []
        for batch in planned:
            kinds = [self.topology.kind_in_turn(batch.first_group + slot) for slot in range(len(batch.groups))]
            setups = [group.env_kwargs for group in batch.groups]
            self._begun[self.scheduler.begin_groups(kinds=kinds, random=batch.random, setups=setups).number] = batch
        self.send_credits()

    def command(self, credit: Credit) -> Collect:
        group = self._begun[credit.batch.number].groups[credit.slot]
        seeds = spawn_seeds(self._entropy, 2, key=(GROUP_STREAM, group.first_task))
        return Collect(worker=credit.worker, serial=credit.serial, random=credit.batch.random, seeds=seeds, group=group)

    def count_as_used(self, credit: Credit) -> None:
        self.pool.confirm([credit.worker])  # a batch of groups is never given up
        self._losses.arrive((credit.batch.number, credit.slot))
        self._losses.blame_hosts(self.pool)
        if not credit.batch.missing:
            del self._begun[credit.batch.number]
        self.send_credits()  # the worker is free for the next group

    def describe_work(self, workers: Collection[int]) -> str:
        return "; ".join(self._describe_group(each.batch.number, each.slot) for each in self.scheduler.held_by(workers))

    def _describe_group(self, number: int, slot: int) -> str:
        batch = self._begun[number]
        return batch.tasks.describe(batch.groups[slot])

    def lose(self, lost: Lost) -> list[PendingBatch]:
        held = {(credit.batch.number, credit.slot): credit.worker for credit in self.scheduler.held_by(lost.workers)}
        for group in self._losses.lose(lost, held.keys()):
            raise WorkerError(
                f"a group keeps failing, and max_restarts={self._losses.max_restarts} is spent. It holds "
                f"{self._describe_group(*group)}. The last time, {lost.reason}",
                stage="user code",
                node=self.topology.node_of(held[group]),
                worker=held[group],
                remote_traceback=lost.traceback,
            )
        self._losses.blame_hosts(self.pool)
        return super().lose(lost)

    def new_buffer(self, memory: Recycler) -> GroupBuffer:
        return GroupBuffer(memory, is_padded=self.options.traj_format != "cat")

    def take_oldest_tasks(self) -> TaskBatch:
        """Those of the batch that is being delivered."""
        self._planned_count -= 1
        return self._drawn.popleft()

    def finish(self, buffer: GroupBuffer, progress: Progress, log: EpisodeLog) -> tuple[Arrays, Progress]:
        tasks = self.take_oldest_tasks()
        arrays: Arrays = {}
        if own := self._own_share(tasks):
            arrays = buffer.finish(own, first_traj_id=progress.next_traj_id + own.first_task - tasks.first_task)
            log.add_episodes(arrays, buffer.sources, has_tasks=self.options.tasks is not None)
        if self._starts is not None:
            self._starts.compare(buffer.first_observations(arrays))
        return arrays, replace(
            progress,
            next_traj_id=progress.next_traj_id + len(tasks),
            next_task_id=progress.next_task_id + len(tasks),
            task_checksum=tasks.checksum,
            checksum_is_of_last_task=False,
        )

    def lay_out(self, arrays: Arrays, buffer: GroupBuffer) -> tuple[Arrays, Shape]:
        return buffer.lay_out(arrays)


class GroupLosses(Generic[Key]):
    """A loss counts against its host only once the groups that ran there have come through, with the same seeds."""

    def __init__(self, *, max_restarts: int) -> None:
        self.max_restarts = max_restarts
        self._failures: collections.Counter[Key] = collections.Counter()
        #: The losses that may be their hosts' fault, each with those of its groups that have not yet come through.
        self._undecided: list[tuple[HostLoss, set[Key]]] = []

    def lose(self, lost: Lost, groups: Collection[Key]) -> list[Key]:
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

    def arrive(self, group: Key) -> None:
        del self._failures[group]
        for _, groups in self._undecided:
            groups.discard(group)

    def forget(self, group: Key) -> None:
        """This group will not run again, so its losses stay its own."""
        del self._failures[group]
        self._undecided = [(loss, groups) for loss, groups in self._undecided if group not in groups]

    def blame_hosts(self, pool: WorkerPool) -> None:
        """For the losses that no group can have caused."""
        for loss, groups in self._undecided:
            if not groups:
                pool.blame(loss)
        self._undecided = [(loss, groups) for loss, groups in self._undecided if groups]


@dataclass(frozen=True, kw_only=True)
class GroupedBatch:
    """A batch that is ready to begin."""

    tasks: TaskBatch
    groups: list[Group]
    #: The number of its first group in the run, or in its round.
    first_group: int
    random: bool
