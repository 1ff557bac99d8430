"""What many workers cost one learner: python -m benchmarks.scale [NAME ...], on an otherwise idle machine.

The real workers are 16 nodes of 16, with envs that sleep. Elsewhere a fragment has 32 CartPole steps. The 1,024
replayed workers are 32 nodes of 32, and each sends every 100 ms. Their nodes have real links, heartbeats and bundles,
but answer each credit with a recorded fragment. The learner has one core and those nodes have the other, unless a
figure says otherwise. It only takes batches, and trains on none.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import sys
import time
from unittest import mock

import distcollect as dc
from benchmarks.costs import Synthetic
from benchmarks.measure import batches, rate, ratios, spread
from distcollect.node import program as node
from distcollect.process import forkserver
from distcollect.transport.messages import Collect, Joined
from distcollect.util.memory import Recycler
from distcollect.worker.worker import Worker

ROUNDS, STEPS = 5, 32


def cartpole():
    return dc.GymEnv("CartPole-v1")


def local(factory, *, nodes, workers, steps=STEPS, sync=False, **options):
    frames = steps * workers * (nodes if sync else 1)
    options |= {"num_workers_per_collector": workers, "sync": sync, "launcher": "mp"}
    return dc.DistributedDataCollector([factory] * nodes, frames_per_batch=frames, **options)


def cpu_milliseconds(collector, count):
    """The learner's CPU time for a batch, in all its threads."""
    began = time.process_time()
    for _ in range(count):
        next(collector)
    return 1e3 * (time.process_time() - began) / count


def bundles():
    """The learner's CPU time for a sync batch with 32 CartPole steps from each worker."""
    few, many = (local(cartpole, nodes=4, workers=workers, sync=True) for workers in (1, 16))
    with few, many:
        rounds = [(cpu_milliseconds(few, 100), cpu_milliseconds(many, 20)) for _ in range(2 * ROUNDS)]
    of_few, of_many = zip(*rounds[1:], strict=True)
    print(f"4 nodes of 1: {spread(of_few)} ms; of 16: {spread(of_many)} ms; ratio {spread(ratios(of_many, of_few))}")


def real():
    """The rate of each worker, with envs that sleep 40 ms a step and 25 steps a fragment, against 2 nodes of 1."""

    def rates(nodes, workers):
        with local(lambda: Synthetic(0.04), nodes=nodes, workers=workers, steps=25) as collector:
            rate(batches(collector), 0.1, backlog=4 * nodes)
            return [rate(batches(collector), 15, backlog=0) / nodes / workers for _ in range(3)]

    print(f"16 nodes of 16: {spread(ratios(rates(16, 16), rates(2, 1)))} of linear")


class Replay:
    """Stands in for a node's workers. Each batch takes `seconds`, and gets fragments that a real worker recorded."""

    def __init__(self, spec, emit, seconds):
        self._emit, self._seconds, self._batch, self._previous, recorded = emit, seconds, None, {}, []
        worker = Worker(dataclasses.replace(spec, workers=spec.workers[:1]), recorded.append, Recycler().take)
        for serial in range(1 + len(spec.workers)):
            worker.send(Collect(worker=0, serial=serial, random=False, seeds=None))
        joined, first, *fragments = recorded
        self._fragments = {}
        for place, each in enumerate(spec.workers):  # each goes round the recording from a place of its own
            self._fragments[each.id] = itertools.chain([first], itertools.cycle(fragments[place:] + fragments[:place]))
            emit(Joined(worker=each.id, batch_size=joined.batch_size, partial_resets=True))

    def send(self, credit):
        if not isinstance(credit, Collect):
            return
        if credit.batch != self._batch:
            self._batch = credit.batch
            time.sleep(self._seconds)
        previous, self._previous[credit.worker] = self._previous.get(credit.worker), credit.serial
        changes = {"worker": credit.worker, "serial": credit.serial, "previous": previous}
        self._emit(dataclasses.replace(next(self._fragments[credit.worker]), **changes))

    def close(self):
        pass


def run_stand_in(seconds, cpus, *arguments):
    """A real node, with its link, heartbeats and bundles, whose workers are a `Replay`."""
    os.sched_setaffinity(0, cpus)
    node._Node._start_workers = lambda self: Replay(self._spec, self._bundler.emit, seconds)
    node.run(*arguments)


@contextlib.contextmanager
def stand_ins(*, nodes, workers, seconds, own_core=True):
    """With `own_core` the learner runs on one core, and the nodes on the others."""
    cpus = sorted(os.sched_getaffinity(0))
    of_learner, of_nodes = (cpus[:1], cpus[1:]) if own_core else (cpus, cpus)
    start = functools.partial(forkserver.Process, "benchmarks.scale:run_stand_in", seconds, of_nodes)
    patch = mock.patch.object(forkserver, "Process", lambda _, *arguments, **keywords: start(*arguments, **keywords))
    os.sched_setaffinity(0, of_learner)  # the threads that start from here on inherit it
    try:
        with patch, local(cartpole, nodes=nodes, workers=workers, min_nodes=nodes) as collector:
            rate(batches(collector), 3, backlog=1)
            yield collector
    finally:
        os.sched_setaffinity(0, cpus)


def thousand():
    """32 nodes of 32 stand-ins, each of which sends 32 CartPole steps every 100 ms."""
    for name, own_core in {"the learner on one core and the nodes on the rest": True, "all on all": False}.items():
        with stand_ins(nodes=32, workers=32, seconds=0.1, own_core=own_core) as collector:
            began = time.process_time(), time.perf_counter()
            shares = [rate(batches(collector), 5, backlog=0) / (1024 * STEPS / 0.1) for _ in range(ROUNDS)]
            cores = (time.process_time() - began[0]) / (time.perf_counter() - began[1])
        print(f"{name}: {spread(shares)} of linear, with the learner using {cores:.2f} cores")


def saturation():
    """The fragments that the learner takes in a second, on a core of its own, from stand-ins that never wait."""
    for workers in (2, 32):
        with stand_ins(nodes=8, workers=workers, seconds=0) as collector:
            rates = [rate(batches(collector), 3, backlog=0) / STEPS for _ in range(ROUNDS)]
            cost = cpu_milliseconds(collector, 500)
        print(f"8 nodes of {workers}: {spread(rates, 0)} fragments a second, and {cost:.2f} ms of CPU for each bundle")


if __name__ == "__main__":
    ALL = {each.__name__: each for each in (bundles, real, thousand, saturation)}
    logging.getLogger("distcollect").addFilter(lambda record: "the same frames" not in record.getMessage())  # replays
    with contextlib.closing(forkserver.Lease()):
        for chosen in sys.argv[1:] or ALL:
            print(f"\n{chosen}: {ALL[chosen].__doc__}", flush=True)
            ALL[chosen]()
