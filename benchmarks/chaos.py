"""Seeded kills, stops and network cuts on the test cluster, with every delivered step audited. Needs root."""

import argparse
import collections
import contextlib
import faulthandler
import gc
import os
import pickle
import random
import signal
import subprocess
import tempfile
import time

import psutil
from tensordict import TensorDict

import distcollect as dc
from tests.cluster.lab import SCRIPT, enter_lab
from tests.fakes import Const, Stamped
from tests.oracle import Ledger

HEARTBEAT_TIMEOUT = 3
FAULTS = ["kill worker", "kill node", "stop worker", "stop node", "cut"]


class Run:
    def __init__(self, collector, policy):
        self.collector, self.policy = collector, policy
        self.frames, self.record = 0, tempfile.TemporaryFile()  # noqa: SIM115 - on disk, not to pass for a leak
        self.stalls = collections.defaultdict(float)

    def train_until(self, condition, fault):
        while not condition():
            faulthandler.dump_traceback_later(120, exit=True)  # a hang
            began = time.perf_counter()
            batch = next(self.collector)
            self.stalls[fault] = max(self.stalls[fault], time.perf_counter() - began)
            self.frames += batch.numel()
            pickle.dump(batch.to_dict(), self.record)
            assert (batch["action"][..., 0] == batch["collector", "policy_version"]).all()
            self.policy.weight.data += 1
            self.collector.update_policy_weights_()

    def restarts(self):
        return self.collector.stats()["restarts"]

    def whole(self):
        return len(self.collector.call_env("pid")) == 6

    def strike(self, fault, rng):
        before, victim = self.restarts(), rng.randrange(6)
        node, worker = self.collector.stats()["nodes"][victim // 2], self.collector.call_env("pid")[victim]
        with contextlib.ExitStack() as mend:
            if fault == "cut":
                subprocess.run([SCRIPT, "cut", node["host"]], check=True)
                mend.callback(subprocess.run, [SCRIPT, "heal", node["host"]], check=True)
            else:
                os.kill(
                    worker if "worker" in fault else node["pid"], signal.SIGKILL if "kill" in fault else signal.SIGSTOP
                )
            self.train_until(lambda: self.restarts() > before, fault)
        self.train_until(self.whole, fault)

    def audit(self):
        """The number of different steps, once each has been checked."""
        ledger = Ledger()
        self.record.seek(0)
        while ledger.frames < self.frames:
            ledger.add(TensorDict(pickle.load(self.record), [3, 2, 2]))
        return len(ledger.stamps)

    def usage(self):
        gc.collect()
        me = psutil.Process()
        return {"threads": me.num_threads(), "files": me.num_fds(), "MB": round(me.memory_info().rss / 1e6, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rpc", action="store_true")
    args = parser.parse_args()
    rng, policy = random.Random(args.seed), Const()
    with (dc.RPCDataCollector if args.rpc else dc.DistributedDataCollector)(
        [lambda: Stamped(delay=0.05)] * 3,
        policy,
        frames_per_batch=12,
        sync=True,
        num_workers_per_collector=2,
        heartbeat_timeout=HEARTBEAT_TIMEOUT,
        slurm_kwargs={"cpus_per_task": 8},  # a host each, so that a cut leaves two
        seed=args.seed,
    ) as collector:
        run = Run(collector, policy)
        run.train_until(lambda: run.frames >= 120, "start")
        usages = [run.usage()]
        for number in range(1, args.faults + 1):
            run.strike(rng.choice(FAULTS), rng)
            if number % 10 == 0:
                usages.append(run.usage())
                print(f"after {number} faults and {run.frames} frames: {usages[-1]}", flush=True)
    faulthandler.cancel_dump_traceback_later()
    assert run.audit() == run.frames == collector.stats()["frames"]
    print(f"before the first fault: {usages[0]}")
    print(f"{run.restarts()} restarts, {run.frames} frames, none repeated; heartbeat_timeout={HEARTBEAT_TIMEOUT}")
    print("longest stall: " + ", ".join(f"{fault} {run.stalls[fault]:.2f} s" for fault in FAULTS))
    assert all(usages[-1][name] <= usages[0][name] for name in ("threads", "files")), "a leak"


if __name__ == "__main__":
    enter_lab("benchmarks.chaos")
    main()
