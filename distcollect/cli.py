"""The `distcollect` command."""

from __future__ import annotations

import argparse
import itertools
import math
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from tensordict import TensorDictBase
from tqdm import tqdm

from distcollect import DistributedDataCollector, EnvCreator, GymEnv, LaunchError, WorkerError, __version__, doctor
from distcollect.envs.gym_backend import require_registered
from distcollect.errors import summary


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _count(text: str) -> int:
    try:
        number = float(text)  # takes 1e6 and 100_000
    except ValueError:
        number = 0
    if not 1 <= number < 2**53 or number % 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1, such as 8000")
    return int(number)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="distcollect", description="Collect reinforcement-learning experience on a SLURM cluster.")
    parser.add_argument("--version", action="version", version=f"distcollect {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="collect with a random policy", description="Collect with a random policy.")
    run.add_argument("env", metavar="ENV", help="a gymnasium id, such as CartPole-v1 or ALE/Pong-v5")
    run.add_argument("--nodes", metavar="N", type=_count, default=2, help="nodes to launch (default: 2)")
    run.add_argument("--workers", metavar="W", type=_count, default=1, help="processes on each node (default: 1)")
    run.add_argument("--launcher", choices=["submitit", "srun", "mp"], default="submitit", help="(default: submitit)")
    run.add_argument("--frames-per-batch", metavar="F", type=_count, help="(default: near 400, and dividing the total)")
    run.add_argument("--total-frames", metavar="T", type=_count, default=20_000, help="(default: 20000)")
    run.add_argument("--out", metavar="DIR", type=Path, help="save each batch here, for TensorDict.load_memmap")
    check = commands.add_parser("doctor", help="check a cluster with one small job", description=doctor.__doc__)
    for command in (run, check):
        command.add_argument("--partition", metavar="P", help="the SLURM partition")
        command.add_argument(
            "--log-dir", metavar="DIR", default="distcollect-logs", help="a folder shared with the nodes"
        )
        command.add_argument("--master-addr", metavar="HOST", help="this host's address, if the one found is wrong")
    return parser


def fitting_batch_size(total: int, workers: int) -> int:
    """The divisor of `total` nearest to 400, or to an equal share for each worker if that is less."""
    wanted = min(400, max(1, total // workers))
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


def _run(args: argparse.Namespace, where: dict[str, Any]) -> int:
    require_registered(args.env)
    size = args.frames_per_batch or fitting_batch_size(args.total_frames, args.nodes * args.workers)
    total = -(-args.total_frames // size) * size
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
        **where,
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


def _print_table(stats: dict[str, Any]) -> None:
    rows = [["node", "host", "job", "restarts", "frames", "frames/s"]]
    for node in [*stats["nodes"], {**stats, "node": "all", "host": "", "job_id": ""}]:
        cells = [node[name] for name in ("node", "host", "job_id", "restarts", "frames")]
        rows.append([*("-" if cell is None else str(cell) for cell in cells), f"{node['frames_per_second']:.0f}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(row, "<<<>>>", widths, strict=True)))


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    where = {
        "slurm_kwargs": {"slurm_partition": args.partition},
        "log_dir": args.log_dir,
        "master_addr": args.master_addr,
    }
    try:
        return _run(args, where) if args.command == "run" else doctor.examine(where)
    except (LaunchError, WorkerError, MemoryError, OSError, ValueError) as error:
        print(f"distcollect: {summary(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("distcollect: interrupted; the nodes have been stopped", file=sys.stderr)
        return 130
