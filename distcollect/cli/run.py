"""Collect with a random policy."""

from __future__ import annotations

import argparse
import itertools
import math
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
from tensordict import TensorDictBase
from tqdm import tqdm

from distcollect import DistributedDataCollector, EnvCreator, GymEnv
from distcollect.cli import arguments
from distcollect.envs.libs.gym.backend import require_registered
from distcollect.launch.table import LAUNCHERS, NEEDS_A_DECORATOR

_USUAL_BATCH = 400  # frames


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, arguments.count
    launchers = [name for name in LAUNCHERS if name not in NEEDS_A_DECORATOR]
    add("env", metavar="ENV", help="a gymnasium id, such as CartPole-v1 or ALE/Pong-v5")
    add("--nodes", metavar="N", type=count, default=2, help="nodes to launch (default: 2)")
    add("--workers", metavar="W", type=count, default=1, help="processes on each node (default: 1)")
    add("--launcher", choices=launchers, default="submitit", help="(default: submitit)")
    add("--frames-per-batch", metavar="F", type=count, help=f"(default: near {_USUAL_BATCH}, and dividing the total)")
    add("--total-frames", metavar="T", type=count, default=20_000, help="(default: 20000)")
    add("--out", metavar="DIR", type=arguments.path, help="save each batch here, for TensorDict.load_memmap")
    arguments.add_cluster_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    _require_env(args.env)
    size = args.frames_per_batch or fitting_batch_size(args.total_frames, args.nodes * args.workers)
    total = math.ceil(args.total_frames / size) * size
    if args.out:
        _prepare(args.out)
    if total != args.total_frames:
        print(f"distcollect: collecting {total} frames, a whole number of batches of {size}", file=sys.stderr)
    collector = DistributedDataCollector(
        [EnvCreator(GymEnv, name=args.env)] * args.nodes,
        frames_per_batch=size,
        total_frames=total,
        num_workers_per_collector=args.workers,
        collector_class="async",
        launcher=args.launcher,
        **arguments.cluster_options(args),
    )
    with collector:
        first = next(collector)  # before the bar, which would count the wait and hide a launch error
        with tqdm(total=total, unit="frame") as bar:
            for number, batch in enumerate(itertools.chain([first], collector)):
                if args.out:
                    _save(batch, args.out / f"batch-{number:06d}")
                bar.update(size)
    _print_table(collector.stats())
    return 0


def _require_env(name: str) -> None:
    try:
        require_registered(name)
    except ValueError:
        # gymnasium suggests no id from another namespace, and Pong-v5 is ALE/Pong-v5.
        if meant := [known for known in gymnasium.registry if known.lower().endswith(f"/{name.lower()}")]:
            raise ValueError(f"unknown env {name!r}: did you mean {' or '.join(meant)}?") from None
        raise


def fitting_batch_size(total: int, workers: int) -> int:
    """The divisor of `total` nearest to the usual size, or to an equal share for each worker if that is less."""
    wanted = min(_USUAL_BATCH, max(1, total // workers))
    sizes = (size for size in range(1, 4 * wanted + 1) if total % size == 0)
    return min(sizes, key=lambda size: abs(math.log(size / wanted)))


def _prepare(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    if any(out.glob("batch-*")):
        raise FileExistsError(f"{out} already holds batches, and they are never overwritten: choose another --out")
    tempfile.TemporaryFile(dir=out).close()


def _save(batch: TensorDictBase, folder: Path) -> None:
    partial = folder.with_name(f".partial-{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        # A memory-mapped write to a full disk would be a bus error.
        if shutil.disk_usage(folder.parent).free < batch.bytes() + (1 << 20):
            raise OSError(f"{folder.parent} has no room for another batch; those saved so far are whole")
        batch.memmap(str(partial))
        partial.rename(folder)  # refuses a folder that has content
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _print_table(stats: dict[str, Any]) -> None:
    rows = [["node", "host", "job", "restarts", "frames", "frames/s"]]
    for node in [*stats["nodes"], {**stats, "node": "all", "host": "", "job_id": ""}]:
        cells = [node[name] for name in ("node", "host", "job_id", "restarts", "frames")]
        rows.append([*("-" if cell is None else str(cell) for cell in cells), f"{node['frames_per_second']:.0f}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(row, "<<<>>>", widths, strict=True)))
