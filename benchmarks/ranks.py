"""What several learners deliver: python -m benchmarks.ranks [NAME ...], on an otherwise idle machine.

The ranks are processes on this machine, in a gloo group. Each has one local node of two workers, and pushes a small
policy before every batch. It trains on none.
"""

import contextlib
import functools
import sys
import time

import torch

import distcollect as dc
from benchmarks.costs import Synthetic
from benchmarks.measure import ratios, spread
from distcollect.process import forkserver
from tests.ranks import on_ranks, world

ROUNDS, WORKERS, STEPS, SECONDS = 5, 2, 25, 5


class Scores(torch.nn.Linear):
    def forward(self, observation):
        return super().forward(observation.float())


def seconds_for_a_batch(collector, count):
    for _ in range(2 * WORKERS):
        next(collector)
    began = time.perf_counter()
    for _ in range(count):
        next(collector)
    return (time.perf_counter() - began) / count


def rate_of_a_rank(rank, *, sleep, sync, is_joint):
    torch.set_num_threads(1)  # as torchrun does
    envs, policy = [functools.partial(Synthetic, sleep)], Scores(4, 2)
    options = {"num_workers_per_collector": WORKERS, "sync": sync, "launcher": "mp", "update_after_each_batch": True}
    options |= world() if is_joint else {}
    with dc.DistributedDataCollector(envs, policy, frames_per_batch=WORKERS * STEPS, **options) as collector:
        return WORKERS * STEPS / seconds_for_a_batch(collector, round(SECONDS / sleep / STEPS))


def scaling():
    """Four ranks' rate against four times that of one learner with no group, with 25 steps in a fragment."""
    for sleep in (0.01, 0.002):
        for sync in (True, False):
            measure = functools.partial(rate_of_a_rank, sleep=sleep, sync=sync)
            one, four = [], []
            for _ in range(ROUNDS):
                one.append(4 * on_ranks(1, functools.partial(measure, is_joint=False))[0])
                four.append(sum(on_ranks(4, functools.partial(measure, is_joint=True))))
            print(
                f"steps of {1e3 * sleep:g} ms, {'sync' if sync else 'async'}: {spread(ratios(four, one))}", flush=True
            )


def added_milliseconds(rank):
    torch.set_num_threads(1)
    joint, alone = (dc.SyncDataCollector(Synthetic(0), frames_per_batch=1, **options) for options in (world(), {}))
    return [1e3 * (seconds_for_a_batch(joint, 300) - seconds_for_a_batch(alone, 300)) for _ in range(ROUNDS)]


def agreement():
    """The time that a group adds to each batch, with in-process collectors and batches of one frame."""
    for count in (1, 2, 4):
        print(f"{count} ranks: {spread(on_ranks(count, added_milliseconds)[0])} ms", flush=True)


if __name__ == "__main__":
    ALL = {each.__name__: each for each in (scaling, agreement)}
    with contextlib.closing(forkserver.Lease()):
        for chosen in sys.argv[1:] or ALL:
            print(f"\n{chosen}: {ALL[chosen].__doc__}", flush=True)
            ALL[chosen]()
