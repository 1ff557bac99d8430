"""Everything but throughput and scale: python -m benchmarks.costs [NAME ...], on an otherwise idle machine."""

import contextlib
import statistics
import subprocess
import sys
import time
from dataclasses import replace

import gymnasium
import numpy as np
import psutil
import torch

import distcollect as dc
from benchmarks.measure import batches, rate, ratios, settle, spread
from benchmarks.workloads import WORKLOADS
from distcollect.process import forkserver

ROUNDS = 5


class Synthetic(gymnasium.Env):
    """Sleeps instead of computing, and shows noise."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, sleep, shape=(4,)):
        self.sleep, self.steps = sleep, 0
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self.noise = np.random.randint(256, size=(64, *shape), dtype=np.uint8)

    def reset(self, **_):
        return self.noise[0], {}

    def step(self, action):
        if self.sleep:
            time.sleep(self.sleep)
        self.steps += 1
        return self.noise[self.steps % 64], 0.0, False, False, {}


def local(factory, nodes, policy=None, **options):
    return dc.DistributedDataCollector([factory] * nodes, policy, launcher="mp", **options)


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def overlap():
    """Sync with lag 1 over lag 0, for a learner that sleeps as long as a batch takes to collect."""

    def training(collector, pause):
        def advance():
            frames = next(collector).numel()
            time.sleep(pause)
            collector.update_policy_weights_()
            return frames

        return rate(advance, 2, backlog=2)

    workload = WORKLOADS["cartpole-mlp"]
    with workload.collector(sync=True) as strict, workload.collector(sync=True, max_policy_lag=1) as lagging:
        gains = []
        for _ in range(ROUNDS):
            pause = strict.frames_per_batch / rate(batches(strict), 1)
            gains.append(training(lagging, pause) / training(strict, pause))
    print(f"lag 1 / lag 0: {spread(gains)}")


def wire():
    """Bytes received for each raw frame, with everything but TCP's own headers."""
    for game in ("Pong", "Breakout", "Riverraid", "MsPacman"):
        with replace(WORKLOADS["pong"], env_id=f"ALE/{game}-v5").collector(total_frames=8000, seed=0) as collector:
            frames = sum(batch.numel() for batch in collector)
        print(f"{game}: {collector.stats()['bytes_received'] / frames:.0f} bytes a frame")


def noise():
    """What compression="auto" costs on images that do not compress, from an env that takes no time."""
    auto, off = (
        local(lambda: Synthetic(0, (210, 160, 3)), 2, frames_per_batch=400, compression=mode) for mode in ("auto", None)
    )
    with auto, off:
        rates = [settle() or rate(batches(each), 0.7) for _ in range(3 * ROUNDS) for each in (auto, off)]
    print(f"auto / off: {spread(ratios(rates[::2], rates[1::2]))}")


def learner():
    """The CPU time of the learner's process, all threads together."""
    small = replace(WORKLOADS["cartpole"], steps=100)
    for name, workload, unit, count in (
        ("raw Pong frame", WORKLOADS["pong"], 400, 30),
        ("raw Pong frame without its next copy", WORKLOADS["pong-once"], 400, 30),
        ("small fragment", small, 1, 1000),
    ):
        with workload.collector() as collector:
            costs = []
            for _ in range(ROUNDS + 1):
                began = time.process_time()
                for _ in range(count):
                    next(collector)
                costs.append(1e6 * (time.process_time() - began) / count / unit)
        print(f"{name}: {spread(costs[1:], 0)} microseconds")


def weights():
    """A push of 100 MB to two nodes, one of them slow, against a copy into memory that is already mapped."""
    policy = torch.nn.Linear(4, 2)
    policy.register_buffer("ballast", torch.ones(25_000_000))
    spare, delays = torch.zeros_like(policy.ballast), [{"sleep": 0.01}, {"sleep": 3}]

    def policy_on_bytes(td):
        return td.set("action", policy(td["observation"].float()))

    with local(Synthetic, 2, policy_on_bytes, frames_per_batch=1, create_env_kwargs=delays) as collector:
        blocked, copies, memory = [], [], []
        for _ in range(60):
            next(collector)
            time.sleep(0.1)
            copies.append(seconds(lambda: spare.copy_(policy.ballast)))
            blocked.append(seconds(collector.update_policy_weights_))
            memory.append(
                [psutil.Process(pid).memory_info().rss / 1e6 for pid in (None, collector.stats()["nodes"][1]["pid"])]
            )
    print(
        f"push / copy: {spread(ratios(blocked, copies)[10:])}; a push takes {1e3 * statistics.median(blocked):.0f} ms"
    )
    for name, column in zip(("learner", "slow node"), zip(*memory, strict=True), strict=True):
        print(f"{name}: at most {max(column[:30]):.0f} MB in pushes 1-30, and {max(column[30:]):.0f} MB in 31-60")


def memory():
    """The learner and its nodes over a long run, and at ten times the batch size."""

    def megabytes(collector):
        pids = [None, *(node["pid"] for node in collector.stats()["nodes"])]
        return sum(psutil.Process(pid).memory_full_info().uss for pid in pids) / 1e6

    with WORKLOADS["pong"].collector() as collector:
        for number, _ in zip(range(1, 401), collector, strict=False):
            if number in (40, 400):
                print(f"after {number * 400:,} Pong frames: {megabytes(collector):.0f} MB")
    for steps in (1, 200, 2000):
        with replace(WORKLOADS["pong"], steps=steps).collector() as collector:
            speed = rate(batches(collector), 5, backlog=8)
            print(f"batches of {steps}: {1e3 * steps / speed:.1f} ms each, {megabytes(collector):.0f} MB")


START = """
import time, distcollect as dc
began = time.perf_counter()
make = lambda: dc.GymEnv("CartPole-v1")
collector = dc.DistributedSyncDataCollector([make] * 2, frames_per_batch=80, num_workers_per_collector=4, launcher="mp")
next(collector)
print(time.perf_counter() - began)
"""
IMPORT = "import time; began = time.perf_counter(); import torch, tensordict; print(time.perf_counter() - began)"


def startup():
    """From the constructor to the first batch of 2 nodes of 4 workers, over importing torch and tensordict."""
    first, imports = zip(
        *(
            [float(subprocess.check_output([sys.executable, "-c", code])) for code in (START, IMPORT)]
            for _ in range(ROUNDS)
        ),
        strict=True,
    )
    print(f"first batch / import: {spread(ratios(first, imports))}; it takes {statistics.median(first):.1f} s")


if __name__ == "__main__":
    ALL = {each.__name__: each for each in (overlap, wire, noise, learner, weights, memory, startup)}
    with contextlib.closing(forkserver.Lease()):
        for chosen in sys.argv[1:] or ALL:
            print(f"\n{chosen}: {ALL[chosen].__doc__}", flush=True)
            ALL[chosen]()
