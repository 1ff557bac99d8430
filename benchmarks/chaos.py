"""Overlapping faults on the test cluster's hosts, with every delivered step audited. Needs root.

It deals 1,000 faults, in equal shares to sync and async runs, over gloo and over RPC, with and without policy servers.
A run has 3 nodes of 2 workers, `heartbeat_timeout=2`, and a push of 2 MB before every batch. The nodes are forked, and
report a time limit of 8 s, so that handovers fall among the faults. With `--slurm` each is a real job, which takes far
longer to replace.

Another process deals the faults, in bursts of 5 to 15. One counts only if it hits something that is running, while an
earlier fault is in force or a worker is still missing. A pause or a cut lasts up to 4 s, and the learner holds the GIL
for 3 s. After each burst the run must deliver 3 batches unaided. It must end with exactly `total_frames`, and every
step is audited, with the weights that chose its action.

A stall is the wait for a batch, less the learner's own pauses, so the faults of one burst share theirs. A node that
freezes before its link is up is given 30 s. The table leaves out each run's first fault, which hits its start-up.
"""

import argparse
import collections
import itertools
import math
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.chaos_faults import KINDS, Observer, Striker
from benchmarks.chaos_learner import FAULTS_ARE_ON, HURRY, Setting, learn
from tests.cluster.lab import enter_lab

HANG_SECONDS = 240
#: gloo waits 150 s for a node that died just as they were connecting, and keeps its threads for that long.
LINGER_SECONDS = 160
#: The allocator's own swings, which a run's second half may add to the learner's memory.
MEMORY_SLACK_MB = 10


class Trial:
    """One run, from its start to its audit."""

    def __init__(self, setting):
        self.setting, self.rng, self.observer = setting, random.Random(setting.seed), Observer()
        self.learner = multiprocessing.get_context("fork").Process(target=learn, args=(setting,))
        # The mean gap between two faults, and the span of a node's life at which those on its start-up are aimed.
        self.pace = 2 if setting.on_slurm else 0.1
        self.striker = Striker(learner=self.learner, observer=self.observer, rng=self.rng, start_up_seconds=self.pace)

    def run(self, faults):
        """Deal `faults` faults that overlap. Returns what has grown in the learner."""
        self.learner.start()
        try:
            self.striker.deal("during start-up")
            first = self.usage_at_rest()
            self.deal_until(faults // 2)
            middle = self.usage_at_rest()
            self.deal_until(faults)
            last = self.usage_at_rest(expected=first)
            HURRY.touch()
            while len(self.observer.waits) < self.setting.batches:
                self.wait_for_batches(1)
            self.wait_for("the audit", lambda: self.observer.frames)
            self.wait_for("the learner's exit", lambda: not self.learner.is_alive())
            assert self.learner.exitcode == 0, f"the learner's exit code is {self.learner.exitcode}"
        finally:
            self.striker.wait_for_faults_to_end()
            self.learner.kill()
        print(f"  {self.observer.frames} frames, none repeated or missing, through {self.observer.restarts} restarts")
        print("  " + "; ".join(f"{name} {first[name]}, {middle[name]}, {last[name]}" for name in first), flush=True)
        grown = [name for name in ("threads", "descriptors") if last[name] > first[name]]
        return grown + ["memory"] * (last["MB"] > middle["MB"] + MEMORY_SLACK_MB)

    def overlapping(self):
        return sum(fault.overlaps for fault in self.striker.faults)

    def deal_until(self, count):
        FAULTS_ARE_ON.touch()
        while self.overlapping() < count:
            burst_ends_at = min(count, self.overlapping() + self.rng.randint(5, 15))
            while self.overlapping() < burst_ends_at:
                assert self.learner.is_alive(), "the learner has ended"
                self.striker.deal()
                time.sleep(self.rng.expovariate(1 / self.pace))
            # A fault could end a hang by chance, so the run has to get out of each burst by itself.
            self.wait_for_batches(3)
        FAULTS_ARE_ON.unlink()

    def wait_for_batches(self, count):
        self.observer.update()
        goal = min(len(self.observer.waits) + count, self.setting.batches)
        self.wait_for("a batch", lambda: len(self.observer.waits) >= goal)

    def wait_for(self, what, condition):
        deadline = time.monotonic() + HANG_SECONDS
        while True:
            is_alive = self.learner.is_alive()
            self.observer.update()
            if condition():
                return
            assert is_alive, "the learner has ended"
            if time.monotonic() > deadline:
                os.kill(self.learner.pid, signal.SIGQUIT)
                time.sleep(1)
                raise AssertionError(f"the run hangs: waited {HANG_SECONDS} s for {what}")
            time.sleep(0.02)

    def usage_at_rest(self, expected=None):
        """The learner's usage once every worker delivers again, and the links of lost nodes have had time to close."""
        self.striker.wait_for_faults_to_end()
        deadline = time.monotonic() + LINGER_SECONDS
        while True:
            now = time.monotonic()
            self.wait_for("every worker", lambda now=now: self.observer.all_delivered_since(now + 2))
            learner = psutil.Process(self.learner.pid)
            usage = {"threads": learner.num_threads(), "descriptors": learner.num_fds()}
            if expected is None or now > deadline or all(usage[name] <= expected[name] for name in usage):
                return usage | {"MB": round(learner.memory_info().rss / 1e6)}


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--faults", type=int, default=1000, help="how many must overlap an earlier one, over all the runs")
    add("--seed", type=int, default=0, help="for the choice of faults; their timing cannot be repeated")
    add("--links", nargs="+", choices=["gloo", "rpc"], default=["gloo", "rpc"], help="the data links to try")
    add("--rpc", dest="links", action="store_const", const=["rpc"], help="short for --links rpc")
    add("--modes", nargs="+", choices=["sync", "async"], default=["sync", "async"], help="each link runs in each")
    add("--inference", nargs="+", choices=["worker", "node"], default=["worker", "node"], help="and with each")
    add("--slurm", action="store_true", help="make each node a SLURM job, which takes far longer to replace")
    return parser.parse_args()


def main(args):
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"logs: {folder}")
    # At this rate a push to one node is in flight for 40 ms.
    throttle = ["tbf", "rate", "400mbit", "burst", "256kb", "latency", "200ms"]
    subprocess.run(["tc", "qdisc", "replace", "dev", "eth0", "root", *throttle], check=True)
    runs = list(itertools.product(args.links, args.modes, args.inference))
    share = math.ceil(args.faults / len(runs))
    stalls, overlapping, leaks = collections.defaultdict(list), 0, []
    for number, (link, mode, inference) in enumerate(runs):
        print(label := f"{link}-{mode}-{inference}", flush=True)
        (folder / label).mkdir()
        os.chdir(folder / label)
        batches = 500 + (5 if args.slurm else 3) * share
        seed = args.seed * len(runs) + number
        sync, served = mode == "sync", inference == "node"
        trial = Trial(Setting(link=link, sync=sync, served=served, on_slurm=args.slurm, batches=batches, seed=seed))
        leaks += [f"{name} ({label})" for name in trial.run(share)]
        print(f"  {len(trial.striker.faults)} faults, of which {trial.overlapping()} overlapped", flush=True)
        overlapping += trial.overlapping()
        for fault in trial.striker.faults[1:]:  # the wait after the first is the run's start-up
            stalls[fault.kind].append(trial.observer.stall_after(fault.time))
    print(f"{overlapping} faults overlapped an earlier one.\n{'':20} count  median stall  longest stall")
    for kind in filter(stalls.get, KINDS):
        print(f"{kind:20} {len(stalls[kind]):5} {statistics.median(stalls[kind]):11.1f} s {max(stalls[kind]):12.1f} s")
    assert not leaks, f"the learner has grown: {', '.join(leaks)}"


if __name__ == "__main__":
    arguments = parse()
    enter_lab("benchmarks.chaos")
    main(arguments)
