"""Frames per second beside the bare loop and the peers. Run it on an otherwise idle machine.

It writes a table and a chart to `build/bench`, and takes about 30 minutes with `--rounds 5`. The subjects of a row take
turns, for 2 s each, and a cell is the median and range of the ratio within a round.

The bare loop is two processes, each pinned to a core, that step the envs, call the network itself under
`torch.inference_mode`, and store and send nothing. Its random actions are drawn beforehand. For EnvPool it is the
library's own loop, less its dummy steps.

async, sync and RPC are `DistributedDataCollector` and `RPCDataCollector` with two local nodes and default options. Only
whole delivered batches count, and `workloads.py` has the length of each row's fragments.

TorchRL is the faster of its `MultiAsyncCollector` and `MultiSyncCollector`, which use shared memory and no network,
over its fastest batched env. TorchRL distributed is its `DistributedCollector` in sync, with one thread for each node.
In async its learner polls without a pause, and so takes one of the two cores. gymnasium is the faster of
`SyncVectorEnv` and `AsyncVectorEnv` with all the envs, storing nothing.

The MLP is 64x64. The compiled actor is TorchRL's `ProbabilisticActor` around it, under `torch.compile` in every
subject, and the collectors push its weights on each batch.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.measure import ratios, settle, spread, write_atomically
from benchmarks.subjects import subjects
from benchmarks.workloads import WORKLOADS
from distcollect.process import forkserver

COLUMNS = {
    "async / bare": ("async", "bare loop"),
    "sync / async": ("sync", "async"),
    "RPC / async": ("RPC", "async"),
    "async / TorchRL": ("async", "TorchRL"),
    "async / TorchRL distributed": ("async", "TorchRL distributed"),
    "async / gymnasium": ("async", "gymnasium"),
}


def measure(workload, args):
    """Each subject's rate in each round. They take turns, so that the machine's drift hits all alike."""
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(each) for name, each in subjects(workload, not args.no_peers).items()}
        for subject in running.values():
            subject(0.2)
        rounds = [
            {name: settle() or subject(args.seconds) for name, subject in running.items()} for _ in range(args.rounds)
        ]
    best = {}
    for name in sorted(running, key=lambda name: statistics.median(each[name] for each in rounds)):
        best[name.partition(":")[0]] = rates = [each[name] for each in rounds]
        print(f"{workload.name}; {name}: {spread(rates, 0)}", file=sys.stderr, flush=True)
    return best


def table(results):
    lines = [["Workload, per node", "Bare loop, frames/s", *COLUMNS], ["---"] * (2 + len(COLUMNS))]
    for name, rates in results.items():
        cells = [spread(ratios(rates[a], rates[b])) if b in rates else "-" for a, b in COLUMNS.values()]
        lines.append([name, f"{statistics.median(rates['bare loop']):,.0f}", *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(results, path):
    figure = Figure(figsize=(8, 1.2 + 0.9 * len(results)), layout="constrained")
    axes = figure.subplots()
    colours = {"async": "#08519c", "sync": "#4292c6", "RPC": "#9ecae1", "TorchRL": "#e6550d", "gymnasium": "#969696"}
    for place, (subject, colour) in enumerate(colours.items()):
        rows = {
            i: ratios(rates[subject], rates["bare loop"])
            for i, rates in enumerate(results.values())
            if subject in rates
        }
        if rows:
            low, middle, high = np.percentile(list(rows.values()), [0, 50, 100], axis=1)
            label = f"distcollect {subject}" if place < 3 else subject
            at = np.array(list(rows)) + (place - 2) * 0.17
            axes.barh(at, middle, 0.16, xerr=[middle - low, high - middle], color=colour, label=label)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set(yticks=range(len(results)), yticklabels=list(results), xlabel="share of the bare loop (median and range)")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    multiprocessing.set_forkserver_preload(["benchmarks.subjects", "matplotlib.figure"])
    args.out.mkdir(parents=True, exist_ok=True)
    results = {}
    with contextlib.closing(forkserver.Lease()):
        for key in args.workloads:
            results[WORKLOADS[key].name] = measure(WORKLOADS[key], args)
            write_atomically(args.out / "throughput.md", table(results).encode())
            chart(results, args.out / "throughput.png")
    print(table(results), f"\nWritten to {args.out}.")


if __name__ == "__main__":
    main()
