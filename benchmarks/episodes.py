"""What whole episodes cost: python -m benchmarks.episodes [--rounds N] [--only NAME ...], on an idle machine.

Episodes and frames both come from two local nodes, sync with lag 0, with about two groups for each worker in a batch.
CartPole and HalfCheetah have an MLP. A figure is the median and range of 5 rounds in which the subjects take turns.

The bare loop is two processes that take every other group of the same run. They reset each env with the collector's
seed for it, call the network on all rows and step the running ones. They store nothing, and wait for nobody.

The busy share is that of eight workers with one sleeping env each, and episodes of 10 to 100 steps. The cost of a group
is that of `SyncDataCollector`, for groups of one CartPole episode.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib
import itertools
import statistics
import time

import gymnasium
import numpy as np
import torch

import distcollect as dc
from benchmarks import measure
from benchmarks.subjects import choose_actions, in_processes
from benchmarks.workloads import NODES, WORKLOADS, Workload
from distcollect.util.seeding import GROUP_STREAM, spawn_seeds

SUBJECTS = {
    "cheetah": WORKLOADS["cheetah"],
    "cartpole-mlp": WORKLOADS["cartpole-mlp"],
    "breakout": Workload("Breakout, 1 env, raw pixels", "ALE/Breakout-v5", 1, 400),
    "pool-cartpole": WORKLOADS["pool-cartpole"],
    "pool-breakout": dataclasses.replace(WORKLOADS["pool-pong"], name="EnvPool Breakout, 8 envs", env_id="Breakout-v5"),
}
#: Each worker gets about so many groups of a batch.
GROUPS = 2
SEED = 0


def bare_groups(workload, node):
    """A function that plays this node's next group, and returns its frames."""
    numbers, count = itertools.count(node, NODES), workload.envs
    envs = [] if workload.envpool else [workload.plain_env() for _ in range(count)]
    act = choose_actions(workload, (envs[0] if envs else workload.pool()).action_space, count)

    def next_seeds():
        _, seed = spawn_seeds(SEED, 2, key=(GROUP_STREAM, next(numbers) * count))
        return [seed] if count == 1 else spawn_seeds(seed, count)

    def play_in_envs():
        observations = np.stack([env.reset(seed=seed)[0] for env, seed in zip(envs, next_seeds(), strict=True)])
        running, frames = range(count), 0
        while running:
            actions, frames, still = act(observations), frames + len(running), []
            actions = actions.tolist() if actions.ndim == 1 else actions
            for i in running:
                observation, _, terminated, truncated, _ = envs[i].step(actions[i])
                if workload.mlp:
                    observations[i] = observation
                if not (terminated or truncated):
                    still.append(i)
            running = still
        return frames

    def play_in_a_pool():
        pool = workload.pool(seed=next_seeds())  # a pool's seeds are fixed when it is made
        observations, running, frames = pool.reset()[0], np.arange(count), 0
        while len(running):
            observation, _, terminated, truncated, _ = pool.step(act(observations)[running], running)
            if workload.mlp:
                observations[running] = observation
            running, frames = running[~(terminated | truncated)], frames + len(running)
        return frames

    return play_in_envs if envs else play_in_a_pool


@contextlib.contextmanager
def ours(workload, **options):
    """Frames per second without padding, from a sync run with lag 0, in which nothing is collected ahead."""

    def rate(seconds):
        before, began = collector.stats()["frames"], time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            next(collector)
        return (collector.stats()["frames"] - before) / elapsed

    with workload.collector(sync=True, seed=SEED, **options) as collector:
        yield rate


def compare(workload, *, rounds, seconds):
    """The rate of whole episodes over that of the bare loop, and over that of frames."""
    with (
        ours(workload, frames_per_batch=None, trajs_per_batch=GROUPS * NODES * workload.envs) as episodes,
        in_processes([functools.partial(bare_groups, workload, node) for node in range(NODES)]) as bare,
        ours(workload) as frames,
    ):
        rates = [[subject(each) for subject in (episodes, bare, frames)] for each in [0.2] + [seconds] * rounds]
    of_episodes, of_bare, of_frames = zip(*rates[1:], strict=True)
    ratios = [measure.spread(measure.ratios(of_episodes, others)) for others in (of_bare, of_frames)]
    return [f"{statistics.median(of_bare):,.0f}", *ratios]


def seconds_for_a_group(groups):
    with dc.SyncDataCollector(lambda: dc.GymEnv("CartPole-v1"), trajs_per_batch=groups, seed=SEED) as collector:
        began = time.perf_counter()
        next(collector)
        return (time.perf_counter() - began) / groups


def seconds_for_an_empty_batch():
    """What a sync batch costs whatever its episodes do: each of its groups is a single step."""
    options = {"frames_per_batch": None, "trajs_per_batch": GROUPS * NODES, "max_frames_per_traj": 1}
    with ours(WORKLOADS["cartpole"], **options) as rate:
        return [GROUPS * NODES / rate(1) for _ in range(6)][1:]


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
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--only", nargs="+", choices=[*SUBJECTS, "group", "busy"], default=[*SUBJECTS, "group", "busy"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    # An idle collector keeps the fork server warm.
    with dc.MultiSyncDataCollector([Sleeper], trajs_per_batch=1):
        print("| Workload, per node | Bare loop, frames/s | Episodes / bare | Episodes / frames |\n|---|---|---|---|")
        for workload in (SUBJECTS[name] for name in args.only if name in SUBJECTS):
            cells = compare(workload, rounds=args.rounds, seconds=args.seconds)
            print(f"| {' | '.join([workload.name, *cells])} |", flush=True)
        if "group" in args.only:
            print(
                f"A batch of one-step groups takes {measure.spread([1e3 * s for s in seconds_for_an_empty_batch()])} ms"
            )
            small, large = zip(*[map(seconds_for_a_group, (2000, 40_000)) for _ in range(3)], strict=True)
            ratio = measure.spread(measure.ratios(large, small))
            print(
                f"A group takes {1e3 * statistics.median(small):.2f} ms among 2,000, and {ratio} of that among 40,000"
            )
        for episodes_each in (1, 8) if "busy" in args.only else ():
            shares = busy_shares(workers=8, episodes_each=episodes_each, batches=10)
            print(f"Busy, with 8 workers and {episodes_each} episodes for each: {measure.spread(shares)}", flush=True)


if __name__ == "__main__":
    importlib.import_module("benchmarks.episodes").main()  # so that the bare loop's processes find it by name
