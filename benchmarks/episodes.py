"""What whole episodes cost beside batches of frames: python -m benchmarks.episodes [--rounds N] [--only NAME ...].

Both kinds of batch come from two local nodes, sync with lag 0, with about two groups for each worker. A figure is the
median and range of 3 rounds of 3 s. CartPole and HalfCheetah have an MLP. The busy share is that of eight workers with
one sleeping env each, and episodes of 10 to 100 steps.
"""

import argparse
import dataclasses
import time

import gymnasium
import numpy as np

import distcollect as dc
from benchmarks import measure
from benchmarks.workloads import NODES, WORKLOADS, Workload

SUBJECTS = {
    "cheetah": WORKLOADS["cheetah"],
    "cartpole-mlp": WORKLOADS["cartpole-mlp"],
    "breakout": Workload("Breakout, 1 env, raw pixels", "ALE/Breakout-v5", 1, 400),
    "pool-cartpole": WORKLOADS["pool-cartpole"],
    "pool-breakout": dataclasses.replace(WORKLOADS["pool-pong"], name="EnvPool Breakout, 8 envs", env_id="Breakout-v5"),
}
#: Each worker gets about so many groups of a batch.
GROUPS = 2


def rate(workload, *, whole_episodes, seconds):
    """Frames per second without padding, from a sync run with lag 0, in which nothing is collected ahead."""
    options = {"frames_per_batch": None, "trajs_per_batch": GROUPS * NODES * workload.envs} if whole_episodes else {}
    with workload.collector(sync=True, seed=0, **options) as collector:
        next(collector)
        before, began = collector.stats()["frames"], time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            next(collector)
        return (collector.stats()["frames"] - before) / elapsed


class Sleeper(gymnasium.Env):
    """Its episodes last from 10 to 100 steps. Each step's reward is the time that it took."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps_left = self.np_random.integers(10, 101)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        began = time.perf_counter()
        time.sleep(0.005)
        self.steps_left -= 1
        return np.zeros(1, np.float32), time.perf_counter() - began, self.steps_left == 0, False, {}


def busy_shares(*, workers, episodes_each, batches):
    """For each batch of a sync run, the share of the time that the workers spent in their envs' steps."""
    shares = []
    with dc.DistributedSyncDataCollector(
        [Sleeper] * workers, trajs_per_batch=workers * episodes_each, launcher="mp", seed=0
    ) as collector:
        next(collector)
        for _ in range(batches):
            began = time.perf_counter()
            slept = next(collector)["next", "reward"].sum().item()
            shares.append(slept / (workers * (time.perf_counter() - began)))
    return shares


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--only", nargs="+", choices=[*SUBJECTS, "busy"], default=[*SUBJECTS, "busy"])
    args = parser.parse_args()
    # An idle collector keeps the fork server warm.
    with dc.MultiSyncDataCollector([Sleeper], trajs_per_batch=1):
        for workload in (SUBJECTS[name] for name in args.only if name in SUBJECTS):
            frames, episodes = [], []
            for _ in range(args.rounds):
                frames.append(rate(workload, whole_episodes=False, seconds=args.seconds))
                episodes.append(rate(workload, whole_episodes=True, seconds=args.seconds))
            ratio = measure.spread(measure.ratios(episodes, frames))
            print(f"| {workload.name} | {measure.spread(frames, 0)} | {ratio} |", flush=True)
        for episodes_each in (1, 8) if "busy" in args.only else ():
            shares = busy_shares(workers=8, episodes_each=episodes_each, batches=10)
            print(f"Busy, with 8 workers and {episodes_each} episodes for each: {measure.spread(shares)}", flush=True)


if __name__ == "__main__":
    main()
