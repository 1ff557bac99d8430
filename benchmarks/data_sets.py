"""What recording costs: python -m benchmarks.data_sets [--rounds N] [--only NAME ...], on an idle machine.

A figure is the median and range of 5 rounds in which the subjects take turns. A recording is timed from when its nodes
are ready until its last file is on the disk and published.

- busy: Eight workers have one env each, whose steps sleep for 5 ms. The 160 episodes last from 10 to 1,000 steps,
  evenly on a log scale. The share is that of the time in steps, from the first step until the last task begins.
- cheetah, pong: Two local nodes record what `benchmarks.episodes` collects, with the same envs and policy.
- scale: A new learner records tasks with a text id and a seed, each of three steps, on two local nodes. Its memory is
  its peak, which includes the tasks and the `EpisodeDataset` that is returned.
"""

import argparse
import concurrent.futures
import contextlib
import importlib
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import torch

import distcollect as dc
from benchmarks import episodes, measure
from benchmarks.workloads import NODES, WORKLOADS
from distcollect.learner.data_set_run import DataSetRun


class Sleeper(gymnasium.Env):
    """It observes when its last step began and ended."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps_left = round(10 ** self.np_random.uniform(1, 3))
        return np.zeros(2), {}

    def step(self, action):
        began = time.monotonic()
        time.sleep(0.005)
        self.steps_left -= 1
        return np.array([began, time.monotonic()]), 0.0, self.steps_left == 0, False, {}


def busy_share(*, seed, workers=8):
    with tempfile.TemporaryDirectory() as folder:
        dataset = dc.record([Sleeper] * workers, episodes=20 * workers, seed=seed, **_within(folder))
        times = [episode["next", "observation"] for episode in dataset]
    first, last = min(each[0, 0] for each in times), max(each[0, 0] for each in times)
    return float(torch.cat(times).clamp(max=last).diff().sum() / (workers * (last - first)))


def _within(folder):
    return {"output": Path(folder, "set"), "log_dir": Path(folder, "logs"), "launcher": "mp"}


@contextlib.contextmanager
def timed_runs():
    """A list that gets the seconds of each recording."""
    seconds, run_tasks = [], DataSetRun.run_tasks
    with mock.patch.object(DataSetRun, "run_tasks", lambda run: seconds.append(timed(lambda: run_tasks(run)))):
        yield seconds


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def recorded(workload, *, groups):
    """Frames per second, and bytes on the disk for a frame."""
    with tempfile.TemporaryDirectory() as folder, timed_runs() as seconds:
        count = groups * NODES * workload.envs
        dataset = dc.record([workload.our_env] * NODES, workload.policy(), episodes=count, **_within(folder))
        frames = sum(dataset.summary["length"].to_pylist())
        return frames / seconds[0], sum(path.stat().st_size for path in dataset.path.rglob("*.parquet")) / frames


def compare(workload, *, groups, rounds):
    batch = {"frames_per_batch": None, "trajs_per_batch": episodes.GROUPS * NODES * workload.envs}
    with episodes.ours(workload, **batch) as collected:
        collected(0.2)
        of_record, sizes, of_collector = zip(
            *[(*recorded(workload, groups=groups), collected(10)) for _ in range(rounds)], strict=True
        )
    ratio = measure.spread(measure.ratios(of_record, of_collector))
    return (
        f"{workload.name}: {measure.spread(of_record, 0)} frames/s, {ratio} of collecting, "
        f"{statistics.median(sizes):,.0f} bytes a frame"
    )


class Short(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (4,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps_left = 3
        return self.np_random.random(4, np.float32), {}

    def step(self, action):
        self.steps_left -= 1
        return action, 1.0, self.steps_left == 0, False, {}


def many_tasks(count):
    """Seconds for a task, the peak of memory, and the seconds that a second call and reading one episode take."""

    def record(**options):
        tasks = ({"id": f"task-{seed}", "seed": seed} for seed in range(count))
        assert len(dc.record([Short] * NODES, tasks=tasks, **_within(folder) | options)) == count

    def read_one():
        assert dc.EpisodeDataset(Path(folder, "set"))[0]["id"][0] == "task-0"

    with tempfile.TemporaryDirectory() as folder, dc.MultiSyncDataCollector([Short], trajs_per_batch=1):
        with timed_runs() as seconds:
            record()
        peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
        again = timed(lambda: record(log_dir=Path(folder, "unused")))
        assert not Path(folder, "unused").exists(), "a job was started"
        for path in Path(folder, "set/episodes").iterdir():
            if "task-0" not in pq.read_table(path, columns=["task_id"])["task_id"].to_pylist():
                path.write_bytes(b"")  # to read it would now be an error
        return seconds[0] / count, peak, again, timed(read_one)


def scale(*, rounds, few=10_000, many=100_000):
    def in_a_new_process(count):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(many_tasks, count).result()

    small, large = np.array([[in_a_new_process(few), in_a_new_process(many)] for _ in range(rounds)]).transpose(1, 2, 0)
    return (
        f"A task takes {measure.spread(1e3 * small[0])} ms among {few:,}, and {measure.spread(large[0] / small[0])} of "
        f"that among {many:,}. Each adds {measure.spread((large[1] - small[1]) / (many - few), 0)} bytes. Then "
        f"a second call takes {measure.spread(large[2])} s, and opening and reading one {measure.spread(large[3])} s"
    )


def main():
    names = ["busy", "cheetah", "pong", "scale"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    torch.set_num_threads(1)
    # An idle collector keeps the fork server warm.
    with dc.MultiSyncDataCollector([Sleeper], trajs_per_batch=1):
        if "busy" in args.only:
            print(f"Busy: {measure.spread([busy_share(seed=seed) for seed in range(args.rounds)], 3)}", flush=True)
        for name in ("cheetah", "pong"):
            if name in args.only:
                print(compare(WORKLOADS[name], groups=6, rounds=args.rounds), flush=True)
    if "scale" in args.only:
        print(scale(rounds=args.rounds))


if __name__ == "__main__":
    importlib.import_module("benchmarks.data_sets").main()  # so that new processes find it by name
