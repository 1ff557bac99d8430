"""The ledger of a data set's run. Workers keep the episodes, and nothing is delivered but news. No I/O and no clock.

A task waits, runs, lies *unsaved* in its worker's open file, and is finished once that is closed. The loss of its
worker before then puts it back, so a task is in at most one of the files that are in the news.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from distcollect.arguments.options import CollectOptions, WorkerOptions
from distcollect.batches.base import Batches, Progress
from distcollect.batches.episodes import GroupLosses
from distcollect.batches.scheduler import Credit, PendingBatch
from distcollect.batches.task_list import TaskList
from distcollect.batches.topology import Topology
from distcollect.transport.messages import CloseFiles, Collect, FilesClosed, Lost, Stored
from distcollect.util.errors import WorkerError
from distcollect.util.seeding import GROUP_STREAM, number_of_task, spawn_seeds

#: The places of a group's tasks.
Places = tuple[int, ...]


@dataclass(kw_only=True)
class News:
    """What has happened since the user's thread last asked."""

    stored: list[Stored] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    #: The tasks that have been given up, as `EpisodeDataset.failures` shows them.
    failures: list[dict[str, Any]] = field(default_factory=list)
    #: Whether every task is in one of the files so far, or has been given up.
    is_last: bool = False


class DataSetBatches(Batches[Any]):
    """Runs the tasks at the places of each of `stages`, one stage after the other."""

    defers_blame = True

    def __init__(
        self,
        *,
        topology: Topology,
        options: CollectOptions,
        workers: WorkerOptions,
        tasks: TaskList,
        stages: Sequence[Sequence[int]],
    ) -> None:
        super().__init__(topology=topology, options=options, workers=workers)
        self.may_be_endless = options.max_frames_per_traj is None
        self._tasks, self._stages = tasks, list(stages)
        self._losses = GroupLosses[Places](max_restarts=workers.max_restarts)
        #: The groups of each pending batch, by its number.
        self._groups: dict[int, list[Places]] = {}
        self._unsaved: dict[int, list[int]] = {}  # by worker
        self._asked_to_close: set[int] = set()
        #: The workers whose open file has a task that was taken back, and so must not be published.
        self._spoilt: set[int] = set()
        #: For a worker that has lost a file, how many tasks the next may have: half as many, and then twice that.
        #: Otherwise one that never lives until its file is due, as with a leak, would run the same tasks for ever.
        self._most_unsaved: dict[int, int] = {}
        #: By worker: how often in a row it was lost after it was asked to close its files.
        self._lost_in_closing: collections.Counter[int] = collections.Counter()
        self._left = sum(map(len, stages))
        self._news = News()

    @property
    def unsaved(self) -> int:
        """Any thread may read it."""
        return sum(map(len, list(self._unsaved.values())))

    def start(self, progress: Progress, *, entropy: int, generation: int) -> None:
        self._entropy = entropy

    def request(self, version: int) -> None:
        stages, self._stages = self._stages, []
        for places in filter(None, stages):
            self._begin(self._in_groups(places))
        super().request(version)

    def _in_groups(self, places: Sequence[int]) -> list[Places]:
        size = math.prod(next(iter(self.env_sizes.values())))
        return [tuple(places[first : first + size]) for first in range(0, len(places), size)]

    def _begin(self, groups: list[Places]) -> PendingBatch:
        setups = [self._tasks.env_kwargs[places[0]] for places in groups]
        batch = self.scheduler.begin_groups(kinds=[0] * len(groups), random=False, setups=setups)
        self._groups[batch.number] = groups
        return batch

    def _places(self, credit: Credit) -> Places:
        return self._groups[credit.batch.number][credit.slot]

    def command(self, credit: Credit) -> Collect:
        places = self._places(credit)
        seeds = spawn_seeds(self._entropy, 2, key=(GROUP_STREAM, number_of_task(self._tasks.ids[places[0]])))
        group = self._tasks.group(places)
        return Collect(worker=credit.worker, serial=credit.serial, random=False, seeds=seeds, group=group)

    def send_credits(self) -> None:
        super().send_credits()
        for worker in self._unsaved.keys() - self._asked_to_close:
            if not self.scheduler.owes(worker):  # there is nothing left for it, or its node is retiring
                self._ask_to_close(worker)

    def _ask_to_close(self, worker: int) -> None:
        self._asked_to_close.add(worker)
        self.pool.send(CloseFiles(worker=worker))

    def _has_enough_unsaved(self, worker: int) -> bool:
        return len(self._unsaved.get(worker, ())) >= self._most_unsaved.get(worker, math.inf)

    def owes(self, worker: int) -> bool:
        return worker in self._unsaved or super().owes(worker)

    def hear(self, event: Stored | FilesClosed) -> None:
        worker = event.worker
        if isinstance(event, FilesClosed) and worker in self._spoilt:
            self._take_back_unsaved([worker])
        elif isinstance(event, FilesClosed):
            if self._has_enough_unsaved(worker):
                self._most_unsaved[worker] *= 2
            self._left -= len(self._unsaved.pop(worker))
            self._news.files += event.names
            del self._lost_in_closing[worker]
        elif (credit := self.scheduler.credit(event.serial)) is not None:
            self._unsaved.setdefault(worker, []).extend(places := self._settle(credit))
            self._news.stored.append(event)
            self._losses.arrive(places)
            self.pool.confirm([worker])
        else:  # the credit was on its way while the worker's node replaced it
            self._spoilt.add(worker)
            self._unsaved.setdefault(worker, [])
        self._asked_to_close.discard(worker)
        if self._has_enough_unsaved(worker) or worker in self._spoilt:
            self._ask_to_close(worker)
        self._losses.blame_hosts(self.pool)
        self.send_credits()
        self._dismiss_finished_nodes()

    def _settle(self, credit: Credit) -> Places:
        places = self._places(credit)
        self.scheduler.arrive(credit)
        if not credit.batch.missing:
            self.scheduler.close(credit.batch)
            del self._groups[credit.batch.number]
        return places

    def describe_work(self, workers: Collection[int]) -> str:
        return "; ".join(self._tasks.describe(self._places(each)) for each in self.scheduler.held_by(workers))

    def lose(self, lost: Lost) -> list[PendingBatch]:
        for worker in () if lost.planned else self._unsaved.keys() & lost.workers:
            self._most_unsaved[worker] = max(len(self._unsaved[worker]) // 2, 1)
            if worker in self._asked_to_close:
                self._count_loss_in_closing(worker, lost)
        running = [self._settle(credit) for credit in self.scheduler.held_by(lost.workers)]
        self._take_back_unsaved(lost.workers)
        self._asked_to_close.difference_update(lost.workers)
        spent, again = self._losses.lose(lost, running), list[Places]()
        for places in running:
            if len(places) > 1 and not lost.planned:  # only one of them may be at fault
                self._losses.forget(places)
                again += [(place,) for place in places]
            elif places in spent:
                self._losses.forget(places)
                self._give_up(places[0], lost)
            else:
                again.append(places)
        if again:
            self.scheduler.put_first(batch := self._begin(again))
            batch.avoided = self.topology.workers_of(self.topology.node_of(lost.workers[0]))  # its host may be at fault
        self._losses.blame_hosts(self.pool)
        return super().lose(lost)

    def _take_back_unsaved(self, workers: Collection[int]) -> None:
        self._spoilt.difference_update(workers)
        if places := sorted(place for worker in workers for place in self._unsaved.pop(worker, ())):
            self.scheduler.put_first(self._begin(self._in_groups(places)))

    def _count_loss_in_closing(self, worker: int, lost: Lost) -> None:
        """No task is given up for such a loss, so it could repeat for ever."""
        self._lost_in_closing[worker] += 1
        if self._lost_in_closing[worker] > max(self._losses.max_restarts, 1):
            message = f"worker {worker} keeps being lost before it has closed its file. The last time, {lost.reason}"
            raise WorkerError(message, stage="data plane", node=self.topology.node_of(worker), worker=worker)

    def _give_up(self, place: int, lost: Lost) -> None:
        self._left -= 1
        failure = {"task_id": self._tasks.ids[place], "error": lost.reason, "traceback": lost.traceback or lost.reason}
        self._news.failures.append(failure)

    def take_news(self) -> News | None:
        news, self._news = self._news, News()
        news.is_last = not self._left
        return news if news.stored or news.files or news.failures or news.is_last else None
