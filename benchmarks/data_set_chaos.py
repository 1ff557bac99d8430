"""A recording under faults: python -m benchmarks.data_set_chaos [--faults N] [--seed N].

Two local nodes have two workers and a policy server each. About every two seconds a worker, a node, a server or the
learner is killed, stopped for good, or stopped for a while. A learner that ends is started again, and so is one that
was stopped for good, which is resumed once the new one has taken over. Tasks are appended until all faults are dealt.

Meanwhile another process reads `episodes/` and `summary/` with plain pyarrow, and checks that each episode is there
once and whole. In the end each episode is compared with a plain loop's.
"""

import argparse
import collections
import contextlib
import importlib
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import torch

import distcollect as dc
from tests.dataset_fakes import assert_recorded
from tests.served_fakes import Drift, Pilot, tasks

HEARTBEAT_TIMEOUT = 3
ROLES = {"worker": 3, "node": 2, "server": 2, "learner": 1.5}
BLOWS = {"killed": 3, "stopped": 1, "stopped and resumed": 1}
MORE_TASKS = 1500
#: Workers and servers say here what they are, as lines of a role and an id.
ROLL = Path("roll")
#: Forked from this process, which has imported torch and runs no thread.
PROCESSES = multiprocessing.get_context("fork")


def announce(role, pid):
    with ROLL.open("a") as file:
        print(role, pid, file=file)


def make_env():
    announce("worker", os.getpid())
    return Drift(delay=0.03)


def make_policy():
    announce("server", os.getpid())
    return Pilot()


def learn(count):
    with open("learner.log", "a") as log:
        os.dup2(log.fileno(), 2)
    timeouts = {"heartbeat_timeout": HEARTBEAT_TIMEOUT, "step_timeout": HEARTBEAT_TIMEOUT, "startup_timeout": 15}
    nodes = {"launcher": "mp", "num_workers_per_collector": 2, "inference": "node"}
    dc.record([make_env] * 2, policy_factory=make_policy, tasks=tasks(count), output="out", **timeouts, **nodes)


def poll(looks, ends):
    """Exits with an error at a double, a part of an episode, or one that has gone."""
    seen = set()
    while not ends.wait(0.2):
        if not any(Path("out/summary").glob("*")):
            continue
        summarised = pq.read_table("out/summary", columns=["task_id"])["task_id"].to_pylist()
        rows = pq.read_table("out/episodes", columns=["task_id", "step", "next.done"])
        ids, steps, done = (column.to_numpy() for column in rows.columns)
        assert steps[0] == 0 and done[-1] and (steps[1:] == np.where(done[:-1], 0, steps[:-1] + 1)).all(), "a part"
        assert ((ids[1:] == ids[:-1]) | done[:-1]).all(), "a part"
        stored = ids[done].tolist()
        assert len(set(stored)) == len(stored) and len(set(summarised)) == len(summarised), "a double"
        assert seen <= set(stored) and set(summarised) <= set(stored), "a loss"
        seen, looks.value = set(stored), looks.value + 1


class Recording:
    """Calls `record` in a new process, again and again."""

    def __init__(self):
        self.count, self.exits, self.displaced = MORE_TASKS, collections.Counter(), []
        self.call()

    def call(self):
        ROLL.write_text("")
        self.learner = PROCESSES.Process(target=learn, args=(self.count,))
        self.learner.start()

    def go_on(self, *, with_more):
        """Returns whether the data set is finished."""
        if (code := self.learner.exitcode) is None:
            return False
        self.exits[code] += 1
        assert self.exits[1] < 20, "the calls keep raising"
        if code == 0 and not with_more:
            return True
        self.count += MORE_TASKS * (code == 0)
        self.call()
        return False

    def victims(self, role):
        if role == "learner":
            pids = [self.learner.pid] * bool(ROLL.read_text())  # once it has nodes
        elif role == "node":
            runs = [json.loads(path.read_bytes()) for path in Path().glob("distcollect-logs/*/status.json")]
            pids = [node["pid"] for run in runs if run["pid"] == self.learner.pid for node in run["stats"]["nodes"]]
        else:
            pids = [int(pid) for each, pid in map(str.split, ROLL.read_text().splitlines()) if each == role]
        own = {self.learner.pid, *(each.pid for each in psutil.Process(self.learner.pid).children(recursive=True))}
        alive = [psutil.Process(pid) for pid in sorted(own.intersection(pids))]
        return [each for each in alive if each.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)]

    def displace_the_learner(self):
        self.displaced.append(old := self.learner)
        [folder] = Path("out/staging").iterdir()
        self.call()
        while folder.exists() and self.learner.is_alive():
            time.sleep(0.1)
        os.kill(old.pid, signal.SIGCONT)


def deal(recording, rng):
    """Returns the fault's name if it hit a running process."""
    [role], [blow] = (rng.choices(list(each), list(each.values())) for each in (ROLES, BLOWS))
    with contextlib.suppress(psutil.NoSuchProcess):
        if victims := recording.victims(role):
            victim = rng.choice(victims)
            victim.send_signal(signal.SIGKILL if blow == "killed" else signal.SIGSTOP)
            if blow == "stopped and resumed":
                time.sleep(rng.uniform(0.1, 2 * HEARTBEAT_TIMEOUT))
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim.resume()
            elif (role, blow) == ("learner", "stopped") and any(Path("out").glob("staging/*")):
                recording.displace_the_learner()
            elif (role, blow) == ("learner", "stopped"):  # it had just finished
                victim.resume()
            return f"{role} {blow}"
    return None


def run(*, faults, seed):
    rng, dealt, began = random.Random(seed), collections.Counter(), time.monotonic()
    looks, ends = PROCESSES.Value("i"), PROCESSES.Event()
    (reader := PROCESSES.Process(target=poll, args=(looks, ends), daemon=True)).start()
    recording = Recording()
    while not recording.go_on(with_more=dealt.total() < faults):
        time.sleep(rng.uniform(0, 4))
        if dealt.total() < faults and (fault := deal(recording, rng)):
            dealt[fault] += 1
    ends.set()
    for process in (reader, *recording.displaced):
        process.join(60)
    assert reader.exitcode == 0, "the reader saw something wrong"
    assert all(each.exitcode for each in recording.displaced), "a displaced learner did not raise"
    print(f"{dealt.total()} faults in {time.monotonic() - began:.0f} s: {dict(sorted(dealt.items()))}")
    print(f"The calls' exit codes, with their counts: {dict(recording.exits)}; {len(recording.displaced)} displaced")
    assert faults < 100 or {fault.split()[0] for fault in dealt} == ROLES.keys(), "a role was never hit"
    assert_recorded(tasks(recording.count), exact=False)
    files = len(list(Path("out/episodes").iterdir()))
    print(f"All {recording.count:,} tasks are stored once, in {files} files, and equal a plain loop's episodes")
    print(f"In {looks.value:,} looks a plain reader saw no double and no part")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    sys.path.insert(0, os.getcwd())
    os.chdir(tempfile.mkdtemp(prefix="data-set-chaos-"))
    print(f"The data set and the logs are in {os.getcwd()}", flush=True)
    run(faults=args.faults, seed=args.seed)


if __name__ == "__main__":
    importlib.import_module("benchmarks.data_set_chaos").main()  # so that the workers find it by name
