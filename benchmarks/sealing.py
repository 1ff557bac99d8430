"""What encryption costs: python -m benchmarks.sealing [gloo] [rpc] [memory], on an idle machine.

Local nodes are sealed as those of a cluster are, and take 15 turns with unsealed ones. The CartPoles have an MLP, and a
push's CPU time is the learner's and one node's.
"""

import contextlib
import statistics
import sys
from unittest import mock

import torch

import distcollect as dc
from benchmarks.measure import batches, rate, ratios, settle, spread
from benchmarks.weights import Ballast, Tokens, cpu_seconds, memory
from benchmarks.workloads import WORKLOADS
from distcollect.launch.local import LocalLauncher
from distcollect.process import forkserver

CLASSES = {"gloo": dc.DistributedDataCollector, "rpc": dc.RPCDataCollector}
ROUNDS, SECONDS, PUSHES = 15, 2, 6


def sealing(is_sealed):
    return mock.patch.object(LocalLauncher, "is_sealed", is_sealed)


def in_turns(measure):
    """The sealed figures and the unsealed. Each has a collector of its own, since a process can have one for RPC."""
    figures = {True: [], False: []}
    for number in range(ROUNDS):
        for is_sealed in (True, False) if number % 2 else (False, True):
            settle()
            with sealing(is_sealed):
                figures[is_sealed].append(measure())
    return figures[True], figures[False]


def frames_a_second(cls, workload):
    with workload.collector(cls) as collector:
        return rate(batches(collector), SECONDS, backlog=12)


def seconds_for_a_push(cls):
    """CPU time of the learner and one node, from the push of 100 MB until the next batch."""
    policy, totals = Ballast(10**8, 100), []
    with cls([Tokens], policy, frames_per_batch=1, sync=True, launcher="mp") as collector:
        for _ in range(3 + PUSHES):
            policy.train_on()
            [before] = collector.call_env("cpu_seconds")
            in_learner = cpu_seconds(collector.update_policy_weights_) + cpu_seconds(collector.next)
            totals.append(in_learner + collector.call_env("cpu_seconds")[0] - before)
    return statistics.median(totals[3:])


def report(link):
    cls = CLASSES[link]
    sealed, unsealed = in_turns(lambda: seconds_for_a_push(cls))
    milliseconds = " over ".join(f"{1e3 * statistics.median(each):.0f} ms" for each in (sealed, unsealed))
    print(f"{link}, CPU time for a push of 100 MB: {spread(ratios(sealed, unsealed))}, {milliseconds}", flush=True)
    for workload in (WORKLOADS["pong"], WORKLOADS["cartpole-mlp"]):
        sealed, unsealed = in_turns(lambda workload=workload: frames_a_second(cls, workload))
        print(f"{link}, frames a second for {workload.name}: {spread(ratios(sealed, unsealed))}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)  # idle threads spin, which counts as CPU time
    with contextlib.closing(forkserver.Lease()):
        for chosen in sys.argv[1:] or [*CLASSES, "memory"]:
            if chosen == "memory":
                with sealing(True):
                    memory()
            else:
                report(chosen)
