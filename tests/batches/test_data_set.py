"""The ledger of a recording, with the real supervisor, under seeded schedules of faults."""

import dataclasses
import itertools
import json
import random

import pytest

from distcollect.arguments.options import CollectOptions, WorkerOptions
from distcollect.batches.data_set import DataSetBatches
from distcollect.batches.task_list import TaskList
from distcollect.transport.messages import CloseFiles, FilesClosed, Stored
from tests.supervise.simulation import Setting, Simulation


class Recording(Simulation):
    """Its workers keep their episodes in an open file, which they close after 5 s or when asked."""

    def __init__(self, setting, seed, *, count):
        super().__init__(dataclasses.replace(setting, groups=1, batches=1, sync=True, lag=0), seed)
        given = [{"env_kwargs": {"level": self.rng.randrange(3)}} for _ in range(count)]
        self.batches = DataSetBatches(
            topology=self.topology,
            options=CollectOptions.take({"trajs_per_batch": 1}),
            workers=WorkerOptions(max_restarts=setting.max_restarts),
            tasks=TaskList(given, count=count),
            stages=[range(3, count), range(3)],
        )
        self.batches.pool = self
        self.open_files, self.finished, self.failed, self.played = {}, [], [], []

    def take_batch(self):
        if not self.has_enough_nodes and self.batches.ready_nodes() >= (self.setting.min_nodes or self.setting.nodes):
            self.has_enough_nodes = True
            self.batches.request(0)
        if news := self.batches.take_news():
            self.finished += itertools.chain.from_iterable(map(json.loads, news.files))
            self.failed += [each["task_id"] for each in news.failures]
            self.delivered += [news] * news.is_last
        self.losses_since_a_batch = 0  # a run that gets nowhere still ends in "the run hangs"

    def ask(self):
        self.asked_at = self.now

    def send(self, command):
        if not isinstance(command, CloseFiles):
            super().send(command)
        elif (node := self.routes.get(self.topology.node_of(command.worker))) and command.worker in node.queues:
            self.after(0.01, self.close_file, node, command.worker, node.queues[command.worker])

    def transmit(self, node, function, *args):
        if function != self.receive_fragment:
            return super().transmit(node, function, *args)
        command = args[1]
        queue = node.queues[command.worker]  # it stands for this life of the worker
        _, file = self.open_files.setdefault(id(queue), (queue, []))
        if not file:
            self.after(5, self.close_file, node, command.worker, queue)
        file.append(command.group.first_task)
        self.played.append(command.group.first_task)
        figures = {"returns": [0], "lengths": [1], "busy_seconds": (0, 0, 0), "nan_warning": None}
        super().transmit(node, self.batches.hear, Stored(worker=command.worker, serial=command.serial, **figures))

    def close_file(self, node, worker, queue):
        if node.is_running and node.queues.get(worker) is queue and id(queue) in self.open_files:
            name = json.dumps(self.open_files.pop(id(queue))[1])
            self.transmit(node, self.batches.hear, FilesClosed(worker=worker, names=(name,)))


@pytest.mark.parametrize("seeds", [range(50), pytest.param(range(50, 700), marks=pytest.mark.full)])
def test_every_schedule_of_faults_finishes_or_gives_up_each_task_once(seeds):
    ended = 0
    for seed in seeds:
        rng = random.Random(seed)
        setting = dataclasses.replace(Setting.random(rng), fatal_task=rng.choice([None, 7]))
        run = Recording(setting, seed, count=40).run()
        settled = sorted(run.finished + run.failed)
        assert len(set(settled)) == len(settled) and setting.fatal_task not in run.finished, seed
        if run.failure is None:
            ended += 1
            assert settled == list(range(40)), seed
    assert ended > len(seeds) / 2


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("handover", [True, False])
def test_a_node_that_retires_first_closes_its_files(workers, handover):
    for seed in range(5):
        setting = Setting(workers=workers, time_limit=30, handover=handover, max_restarts=0)
        run = Recording(setting, seed, count=400).run()
        assert len(run.losses) >= 2 and sorted(run.played) == sorted(run.finished) == list(range(400))
